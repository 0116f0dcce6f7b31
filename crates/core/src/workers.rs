//! The threads that do a request's slow work before the engine has it. Large tasks have threads of their own, so that
//! they hold up neither small ones nor requests that have none.

use std::panic::{AssertUnwindSafe, catch_unwind};

use async_channel::Sender;

use crate::{Error, Result, spawn};

/// Most tasks that wait, of each kind and size.
const MAX_WAITING: usize = 1024;

/// A kind of work.
pub(crate) struct Work {
    thread_name: &'static str,
    /// What its tasks are called.
    plural: &'static str,
    /// The size above which a task is large.
    large: usize,
}

/// A size is that of the rules as JSON. A usual schema or regular expression is a tenth of a large one.
pub(crate) const GRAMMARS: Work = Work { thread_name: "verbatim-grammar", plural: "grammars", large: 16 << 10 };
/// A size counts the pixels that are read and written. A few screenshots are not large, and a camera's photo is.
pub(crate) const IMAGES: Work = Work { thread_name: "verbatim-image", plural: "requests with images", large: 12 << 20 };

type Task = Box<dyn FnOnce() + Send>;

/// The threads end when the last clone is dropped.
#[derive(Clone)]
pub(crate) struct Workers {
    work: &'static Work,
    small: Sender<Task>,
    large: Sender<Task>,
}

impl Workers {
    pub(crate) fn start(work: &'static Work) -> Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let start = |count| start_threads(work.thread_name, count);
        Ok(Self { work, small: start((cores / 2).clamp(2, 8))?, large: start((cores / 4).clamp(1, 4))? })
    }

    pub(crate) fn queue(&self, size: usize, task: impl FnOnce() + Send + 'static) -> Result<()> {
        let queue = if size > self.work.large { &self.large } else { &self.small };
        let busy = |_| Error::Busy(format!("{MAX_WAITING} {} are already waiting", self.work.plural));
        queue.try_send(Box::new(task)).map_err(busy)
    }
}

fn start_threads(name: &str, count: usize) -> Result<Sender<Task>> {
    let (queue, tasks) = async_channel::bounded::<Task>(MAX_WAITING);
    for _ in 0..count {
        let tasks = tasks.clone();
        spawn(name, move || {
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

    use super::{GRAMMARS, Workers};

    #[test]
    fn a_small_grammar_does_not_wait_for_large_ones() {
        let (compilers, gate) = (Workers::start(&GRAMMARS).unwrap(), Arc::new(RwLock::new(())));
        let _closed = gate.write().unwrap();
        for _ in 0..64 {
            let gate = gate.clone();
            compilers.queue(GRAMMARS.large + 1, move || drop(gate.read())).unwrap();
        }
        let (done, outcome) = mpsc::channel();
        compilers.queue(GRAMMARS.large, move || done.send(()).unwrap()).unwrap();
        outcome.recv_timeout(Duration::from_secs(20)).unwrap();
    }
}
