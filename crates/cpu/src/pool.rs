//! A persistent pool of threads for many short parallel loops.
//!
//! Each thread has a share of a loop's tasks, which it takes from the front, so that it streams through adjacent
//! memory. When it runs out it takes from the back of the others' shares. The caller works too, and waits only for
//! tasks that have begun: a thread that is asleep, or has lost its core, holds nothing up.

use std::any::Any;
use std::hint::spin_loop;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use verbatim_program::{Error, Result};

use crate::subnormals;

/// How long a waiting thread keeps its core. Most gaps between loops are shorter.
const SPIN: Duration = Duration::from_micros(50);
/// How long an idle worker stays awake, offering its core to others. It spans the gap between two steps.
const LINGER: Duration = Duration::from_micros(500);

type Body<'a> = &'a (dyn Fn(usize) + Sync);

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// Held for the length of a loop: executors that share the pool take turns.
    caller: Mutex<()>,
}

struct Shared {
    shares: Vec<Share>,
    /// Points to the caller's [`Body`]. Valid while `unfinished` is not zero.
    body: AtomicPtr<()>,
    unfinished: Padded<AtomicUsize>,
    /// Counts loops.
    round: Padded<AtomicUsize>,
    started: Signal,
    finished: Signal,
    stopping: AtomicBool,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

/// Alone in a pair of cache lines.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

/// A range of tasks: its start in the low half of the word and its end in the high half.
#[derive(Default)]
struct Share(Padded<AtomicU64>);

impl Share {
    fn set(&self, start: usize, end: usize) {
        self.0.0.store((end as u64) << 32 | start as u64, Ordering::Release);
    }

    fn take(&self, from_front: bool) -> Option<usize> {
        let shrink = |range: u64| {
            (range & 0xffff_ffff < range >> 32).then(|| if from_front { range + 1 } else { range - (1 << 32) })
        };
        let range = self.0.0.fetch_update(Ordering::Acquire, Ordering::Relaxed, shrink).ok()?;
        Some(if from_front { range & 0xffff_ffff } else { (range >> 32) - 1 } as usize)
    }
}

/// A condition variable that costs one load while nobody sleeps. Conditions must use sequentially consistent atomics.
#[derive(Default)]
struct Signal {
    sleepers: AtomicUsize,
    lock: Mutex<()>,
    condition: Condvar,
}

impl Signal {
    fn sleep_until(&self, ready: impl Fn() -> bool) {
        self.sleepers.fetch_add(1, Ordering::SeqCst);
        drop(self.condition.wait_while(lock(&self.lock), |()| !ready()));
        self.sleepers.fetch_sub(1, Ordering::SeqCst);
    }

    fn notify(&self) {
        if self.sleepers.load(Ordering::SeqCst) > 0 {
            drop(lock(&self.lock));
            self.condition.notify_all();
        }
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether `ready` came true within `patience`.
fn poll(patience: Duration, pause: fn(), ready: impl Fn() -> bool) -> bool {
    let mut start = None;
    loop {
        for _ in 0..16 {
            if ready() {
                return true;
            }
            pause();
        }
        if start.get_or_insert_with(Instant::now).elapsed() > patience {
            return false;
        }
    }
}

impl Pool {
    /// `threads` counts the caller.
    pub fn new(threads: usize) -> Result<Self> {
        let shared = Arc::new(Shared {
            shares: (0..threads).map(|_| Share::default()).collect(),
            body: AtomicPtr::default(),
            unfinished: Padded::default(),
            round: Padded::default(),
            started: Signal::default(),
            finished: Signal::default(),
            stopping: AtomicBool::new(false),
            panic: Mutex::new(None),
        });
        let mut pool = Self { shared, workers: Vec::new(), caller: Mutex::new(()) };
        for index in 1..threads {
            let shared = Arc::clone(&pool.shared);
            let worker =
                thread::Builder::new().name(format!("verbatim-cpu-{index}")).spawn(move || shared.serve(index));
            pool.workers
                .push(worker.map_err(|cause| Error::Device(format!("cannot start {threads} threads: {cause}")))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.shared.shares.len()
    }

    /// Calls `body` once for each task below `tasks`, and returns when all have ended. `body` must not use the pool.
    /// Tasks flush subnormal numbers if the caller does.
    pub fn run(&self, tasks: usize, body: Body) {
        if subnormals::are_flushed() {
            self.share_out(tasks, &|task| subnormals::flushing(&mut || body(task)));
        } else {
            self.share_out(tasks, body);
        }
    }

    fn share_out(&self, tasks: usize, body: Body) {
        let (shared, threads) = (&*self.shared, self.threads());
        if tasks <= 1 || threads == 1 {
            return (0..tasks).for_each(body);
        }
        assert!(u32::try_from(tasks).is_ok(), "{tasks} tasks in one loop");
        let _turn = lock(&self.caller);
        shared.body.store((&raw const body).cast_mut().cast(), Ordering::Relaxed);
        shared.unfinished.0.store(tasks, Ordering::Relaxed);
        for (index, share) in shared.shares.iter().enumerate() {
            share.set((tasks * index).div_ceil(threads), (tasks * (index + 1)).div_ceil(threads));
        }
        shared.begin_round();
        shared.work(0);
        // The caller never yields: beside a busy neighbour, that would cost a time slice for each loop.
        let finished = || shared.unfinished.0.load(Ordering::SeqCst) == 0;
        if !poll(SPIN * 4, spin_loop, finished) {
            shared.finished.sleep_until(finished);
        }
        if let Some(panic) = lock(&shared.panic).take() {
            resume_unwind(panic);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.stopping.store(true, Ordering::SeqCst);
        self.shared.begin_round();
        for worker in self.workers.drain(..) {
            // A task's panic has already been passed to its caller.
            drop(worker.join());
        }
    }
}

impl Shared {
    fn begin_round(&self) {
        self.round.0.fetch_add(1, Ordering::SeqCst);
        self.started.notify();
    }

    fn serve(&self, index: usize) {
        let mut seen = 0;
        while !self.stopping.load(Ordering::SeqCst) {
            let started = || self.round.0.load(Ordering::SeqCst) != seen;
            if !poll(SPIN, spin_loop, started) && !poll(LINGER, thread::yield_now, started) {
                self.started.sleep_until(started);
            }
            seen = self.round.0.load(Ordering::SeqCst);
            self.work(index);
        }
    }

    fn work(&self, index: usize) {
        let mut done = 0;
        for owner in (index..self.shares.len()).chain(0..index) {
            while let Some(task) = self.shares[owner].take(owner == index) {
                // SAFETY: the share was set after the pointer, and the caller, which owns the body, does not return
                // until this task is taken from `unfinished`.
                let body = unsafe { *self.body.load(Ordering::Relaxed).cast::<Body>() };
                if let Err(panic) = catch_unwind(AssertUnwindSafe(|| body(task))) {
                    *lock(&self.panic) = Some(panic);
                }
                done += 1;
            }
        }
        if done > 0 && self.unfinished.0.fetch_sub(done, Ordering::SeqCst) == done {
            self.finished.notify();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::sync::atomic::{AtomicUsize, Ordering};
    use std::thread;
    use std::time::Duration;

    use super::Pool;

    #[test]
    fn every_task_runs_once_for_callers_that_share_a_crowded_pool() {
        let pool = Pool::new(7).unwrap();
        let call = || {
            for tasks in (0..2000).map(|round| round % 41) {
                let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                pool.run(tasks, &|task| _ = runs[task].fetch_add(1, Ordering::Relaxed));
                assert!(runs.iter().all(|count| count.load(Ordering::Relaxed) == 1));
            }
        };
        thread::scope(|scope| drop([scope.spawn(call), scope.spawn(call)]));
    }

    #[test]
    fn idle_workers_sleep_and_wake_for_work() {
        let pool = Pool::new(3).unwrap();
        while pool.shared.started.sleepers.load(Ordering::SeqCst) < 2 {
            thread::sleep(Duration::from_millis(1));
        }
        // No task ends until all three have begun.
        let barrier = std::sync::Barrier::new(3);
        let leaders = AtomicUsize::new(0);
        pool.run(3, &|_| _ = leaders.fetch_add(usize::from(barrier.wait().is_leader()), Ordering::Relaxed));
        assert_eq!(leaders.into_inner(), 1);
    }

    #[test]
    fn a_panic_reaches_the_caller_and_spares_the_pool() {
        let pool = Pool::new(3).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(9, &|task| assert_ne!(task, 8)))).is_err());
        pool.run(9, &|_| ());
    }
}
