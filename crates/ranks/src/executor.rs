//! Gives each call to every rank's executor, and turns any rank's failure into one error.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use verbatim_program::{Error, Exchange, Executor, Footprint, Result, StateUnit, Step, StepOutput};

use crate::no_thread;
use crate::patience::{lateness, patiently};

type Job = Box<dyn FnOnce(&mut dyn Executor) + Send>;

/// The thread that owns one rank's executor. It ends when `jobs` is dropped.
struct Worker {
    jobs: Sender<Job>,
    thread: JoinHandle<()>,
}

pub struct RanksExecutor {
    workers: Vec<Worker>,
    footprints: Vec<Footprint>,
    exchange: Arc<dyn Exchange>,
    patience: Duration,
    /// Once a rank has failed, the ranks' states differ, so every call gives this.
    failure: Option<Error>,
}

impl RanksExecutor {
    /// `executors` and `footprints` are in order of rank, and `exchange` is any end of theirs.
    pub fn start(
        executors: Vec<Box<dyn Executor>>,
        footprints: Vec<Footprint>,
        exchange: Arc<dyn Exchange>,
        patience: Duration,
    ) -> Result<Self> {
        let mut workers = Vec::new();
        for (rank, mut executor) in executors.into_iter().enumerate() {
            let (jobs, inbox) = mpsc::channel::<Job>();
            let serve = move || inbox.into_iter().for_each(|job| job(&mut *executor));
            let thread =
                thread::Builder::new().name(format!("verbatim-rank-{rank}")).spawn(serve).map_err(no_thread)?;
            workers.push(Worker { jobs, thread });
        }
        Ok(Self { workers, footprints, exchange, patience, failure: None })
    }

    /// Runs `work` on every rank at once, and returns what each gave, in order.
    fn on_each<T: Send + 'static>(
        &mut self,
        work: impl Fn(usize, &mut dyn Executor) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Vec<T>> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let (work, (sender, answers)) = (Arc::new(work), mpsc::channel());
        for (rank, worker) in self.workers.iter().enumerate() {
            let (work, sender) = (Arc::clone(&work), sender.clone());
            let job: Job = Box::new(move |executor: &mut dyn Executor| {
                let answer = catch_unwind(AssertUnwindSafe(|| work(rank, executor)));
                drop(sender.send((rank, answer.unwrap_or_else(|_| Err(Error::Device("it panicked".to_owned()))))));
            });
            // A worker that has gone is found when it does not answer.
            drop(worker.jobs.send(job));
        }
        drop(sender);
        match self.wait_for(&answers) {
            Ok(answers) => answers.into_iter().collect(),
            Err(cause) => {
                self.exchange.abort(&cause);
                Err(self.failure.insert(Error::Device(cause)).clone())
            }
        }
    }

    /// Every rank's answer, if all did the work or all refused it as invalid. Otherwise, what went wrong first.
    fn wait_for<T>(&self, answers: &Receiver<(usize, Result<T>)>) -> std::result::Result<Vec<Result<T>>, String> {
        let mut arrived: Vec<Option<Result<T>>> = self.workers.iter().map(|_| None).collect();
        for count in 0..arrived.len() {
            // A step takes as long as it takes. Only falling behind the other ranks is bounded.
            let answer = match count {
                0 => answers.recv().ok(),
                _ => patiently(self.patience, |slice| answers.recv_timeout(slice).ok()),
            };
            match answer.ok_or_else(|| lateness(&arrived, self.patience))? {
                (rank, answer @ (Ok(_) | Err(Error::InvalidStep(_)))) => arrived[rank] = Some(answer),
                (rank, Err(cause)) => return Err(format!("rank {rank} failed: {cause}")),
            }
        }
        let answers: Vec<_> = arrived.into_iter().flatten().collect();
        if answers.iter().any(|answer| answer.is_ok() != answers[0].is_ok()) {
            return Err("the ranks are out of step: only some of them refused a call".to_owned());
        }
        Ok(answers)
    }
}

/// Every rank ends a step with all of the logits and makes the same picks, so the first speaks for all.
impl Executor for RanksExecutor {
    fn submit(&mut self, step: &Step) -> Result<()> {
        let step = step.clone();
        self.on_each(move |_, executor| executor.submit(&step)).map(drop)
    }

    fn collect(&mut self) -> Result<StepOutput> {
        Ok(self.on_each(|_, executor| executor.collect())?.swap_remove(0))
    }

    fn logits(&mut self) -> Result<Vec<f32>> {
        Ok(self.on_each(|_, executor| executor.logits())?.swap_remove(0))
    }

    /// Each rank's bytes in turn, which only as many ranks can restore.
    fn save(&mut self, unit: StateUnit) -> Result<Vec<u8>> {
        Ok(self.on_each(move |_, executor| executor.save(unit))?.concat())
    }

    fn restore(&mut self, unit: StateUnit, bytes: &[u8]) -> Result<()> {
        let size = |footprint: &Footprint| match unit {
            StateUnit::Page { group, .. } => footprint.page.get(group).copied().unwrap_or(0),
            StateUnit::Slot(_) => footprint.slot,
        };
        let total: usize = self.footprints.iter().map(size).sum();
        if total != bytes.len() {
            return Err(Error::InvalidStep(format!("{} bytes for {unit:?}, which holds {total}", bytes.len())));
        }
        let (mut rest, mut parts) = (bytes, Vec::new());
        for footprint in &self.footprints {
            let (own, later) = rest.split_at(size(footprint));
            parts.push(own.to_vec());
            rest = later;
        }
        self.on_each(move |rank, executor| executor.restore(unit, &parts[rank])).map(drop)
    }

    fn runs_ahead(&self) -> bool {
        false
    }
}

impl Drop for RanksExecutor {
    /// Waits for the ranks' memory to be freed, unless one of them may never return.
    fn drop(&mut self) {
        for Worker { jobs, thread } in self.workers.drain(..) {
            drop(jobs);
            if self.failure.is_none() {
                drop(thread.join());
            }
        }
    }
}
