//! Ending on a signal. The kernel drops a signal for a container's first process unless it has a handler.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use signal_hook::consts::{SIGINT, SIGTERM};

/// While this lives, SIGTERM and SIGINT end the process at once, with the status that a shell gives them.
pub struct ExitOnSignal {
    on_terminate: Arc<AtomicBool>,
    on_interrupt: Arc<AtomicBool>,
}

impl ExitOnSignal {
    /// Does nothing in any other process, where the signals already end it.
    pub fn if_first_process() -> Result<Self> {
        let [on_terminate, on_interrupt] = [true; 2].map(|is_armed| Arc::new(AtomicBool::new(is_armed)));
        if std::process::id() == 1 {
            for (signal, is_armed) in [(SIGTERM, &on_terminate), (SIGINT, &on_interrupt)] {
                signal_hook::flag::register_conditional_shutdown(signal, 128 + signal, is_armed.clone())?;
            }
        }
        Ok(Self { on_terminate, on_interrupt })
    }

    /// Leaves SIGINT to another handler.
    pub fn spare_interrupt(&self) {
        self.on_interrupt.store(false, Ordering::SeqCst);
    }
}

impl Drop for ExitOnSignal {
    fn drop(&mut self) {
        self.on_terminate.store(false, Ordering::SeqCst);
        self.spare_interrupt();
    }
}
