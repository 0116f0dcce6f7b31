use std::num::NonZero;
use std::panic::resume_unwind;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use crate::Result;

/// Runs `work` on every job, on all cores, and returns the results in order. An error stops the jobs not yet begun.
/// Each thread keeps one `Scratch` for all its jobs.
pub(crate) fn map<Job: Sync, Scratch: Default, Output: Send>(
    jobs: &[Job],
    work: impl Fn(&Job, &mut Scratch) -> Result<Output> + Sync,
) -> Result<Vec<Output>> {
    let next = AtomicUsize::new(0);
    let worker = || -> Result<Vec<(usize, Output)>> {
        let (mut scratch, mut done) = (Scratch::default(), Vec::new());
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(job) = jobs.get(index) else { return Ok(done) };
            done.push((index, work(job, &mut scratch).inspect_err(|_| next.store(jobs.len(), Ordering::Relaxed))?));
        }
    };
    let threads = thread::available_parallelism().map_or(1, NonZero::get).min(jobs.len());
    let shares: Result<Vec<_>> = thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(worker)).collect();
        workers.into_iter().map(|worker| worker.join().unwrap_or_else(|panic| resume_unwind(panic))).collect()
    });
    let mut outputs: Vec<_> = shares?.into_iter().flatten().collect();
    outputs.sort_by_key(|(index, _)| *index);
    Ok(outputs.into_iter().map(|(_, output)| output).collect())
}
