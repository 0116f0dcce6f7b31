//! An indexer, and attention over the keys that it chooses. Each row has keys of its own, so rows share no work.

pub mod attend;
pub mod choose;
pub mod pool;

use super::Frame;

/// Items whose parts are held at once, for each thread. It is enough to keep threads busy, and bounds the memory.
const ITEMS_A_THREAD: usize = 4;

/// Computes every part of each of `items` items as a task of its own, so that a single row uses all the threads, and then
/// hands each item's parts to `finish`, in order.
fn in_parts(
    frame: &Frame,
    items: usize,
    count_parts: impl Fn(usize) -> usize,
    compute: impl Fn(usize, usize) -> Vec<f32> + Sync,
    finish: impl Fn(usize, &[Vec<f32>]) + Sync,
) {
    let batch = ITEMS_A_THREAD * frame.pool.threads();
    for first in (0..items).step_by(batch) {
        let (mut tasks, mut tasks_of_item) = (Vec::new(), Vec::new());
        for item in first..items.min(first + batch) {
            let start = tasks.len();
            tasks.extend((0..count_parts(item)).map(|part| (item, part)));
            tasks_of_item.push(start..tasks.len());
        }
        let parts = frame.map(tasks.len(), usize::MAX, |task| compute(tasks[task].0, tasks[task].1));
        frame.pool.run(tasks_of_item.len(), &|index| finish(first + index, &parts[tasks_of_item[index].clone()]));
    }
}
