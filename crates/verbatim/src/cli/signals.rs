//! Ending on a signal. The kernel drops a signal for a container's first process unless it has a handler.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use signal_hook::consts::{SIGINT, SIGTERM};

/// While this lives, SIGTERM and SIGINT end the process at once, with the status that a shell gives them.
pub struct ExitOnSignal(Arc<AtomicBool>);

impl ExitOnSignal {
    /// Does nothing in any other process, where the signals already end it.
    pub fn if_first_process() -> Result<Self> {
        let is_armed = Arc::new(AtomicBool::new(true));
        if std::process::id() == 1 {
            for signal in [SIGTERM, SIGINT] {
                signal_hook::flag::register_conditional_shutdown(signal, 128 + signal, is_armed.clone())?;
            }
        }
        Ok(Self(is_armed))
    }
}

impl Drop for ExitOnSignal {
    fn drop(&mut self) {
        self.0.store(false, Ordering::SeqCst);
    }
}
