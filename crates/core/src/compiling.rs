//! The threads that compile grammars. Large grammars have threads of their own, so that they hold up neither small ones
//! nor requests that have none.

use std::panic::{AssertUnwindSafe, catch_unwind};

use async_channel::Sender;

use crate::{Error, Result, spawn};

/// Rules of more JSON than this are large. A usual schema or regular expression is a tenth of it.
const LARGE_BYTES: usize = 16 << 10;
/// Most grammars that wait, of each size.
const MAX_WAITING: usize = 1024;

type Task = Box<dyn FnOnce() + Send>;

/// The threads end when the last clone is dropped.
#[derive(Clone)]
pub(crate) struct Compilers {
    small: Sender<Task>,
    large: Sender<Task>,
}

impl Compilers {
    pub(crate) fn start() -> Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Ok(Self { small: start_threads((cores / 2).clamp(2, 8))?, large: start_threads((cores / 4).clamp(1, 4))? })
    }

    /// Queues `task`, which compiles rules of `bytes` bytes.
    pub(crate) fn queue(&self, bytes: usize, task: impl FnOnce() + Send + 'static) -> Result<()> {
        let queue = if bytes > LARGE_BYTES { &self.large } else { &self.small };
        queue.try_send(Box::new(task)).map_err(|_| Error::Busy(format!("{MAX_WAITING} grammars are already waiting")))
    }
}

fn start_threads(count: usize) -> Result<Sender<Task>> {
    let (queue, tasks) = async_channel::bounded::<Task>(MAX_WAITING);
    for _ in 0..count {
        let tasks = tasks.clone();
        spawn("verbatim-grammar", move || {
            while let Ok(task) = tasks.recv_blocking() {
                // A task that panics drops its channel, which tells its request.
                _ = catch_unwind(AssertUnwindSafe(task));
            }
        })?;
    }
    Ok(queue)
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, RwLock, mpsc};
    use std::time::Duration;

    use super::{Compilers, LARGE_BYTES};

    #[test]
    fn a_small_grammar_does_not_wait_for_large_ones() {
        let (compilers, gate) = (Compilers::start().unwrap(), Arc::new(RwLock::new(())));
        let _closed = gate.write().unwrap();
        for _ in 0..64 {
            let gate = gate.clone();
            compilers.queue(LARGE_BYTES + 1, move || drop(gate.read())).unwrap();
        }
        let (done, outcome) = mpsc::channel();
        compilers.queue(LARGE_BYTES, move || done.send(()).unwrap()).unwrap();
        outcome.recv_timeout(Duration::from_secs(20)).unwrap();
    }
}
