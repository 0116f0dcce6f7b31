use std::sync::Mutex;
use std::thread;

use verbatim_program::Result;

/// Runs `work` on every item, on as many threads as there are cores, and stops at the first error.
/// Each thread has its own `State`, for buffers that are worth keeping between items.
pub fn for_each<Item: Send, State: Default>(
    items: Vec<Item>,
    work: impl Fn(&mut State, Item) -> Result<()> + Sync,
) -> Result<()> {
    let threads = thread::available_parallelism().map_or(1, usize::from).min(items.len());
    let queue = Mutex::new(items.into_iter());
    let pending = || queue.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    let worker = || {
        let mut state = State::default();
        let outcome = std::iter::from_fn(|| pending().next()).try_for_each(|item| work(&mut state, item));
        outcome.inspect_err(|_| pending().by_ref().for_each(drop))
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(worker)).collect();
        workers
            .into_iter()
            .try_for_each(|worker| worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}
