//! Gives each call to every rank's executor, and turns any rank's failure into one error.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use verbatim_program::{
    Adapter, AdapterId, Error, Exchange, Executor, Pools, Release, Result, StateUnit, Step, StepOutput,
};

use crate::alarm::{Alarm, blame};
use crate::exchange::ThreadExchange;
use crate::patience::{lateness, patiently};

type Job = Box<dyn FnOnce(&mut dyn Executor) + Send>;

/// What the executors that run on the same ranks have in common.
#[derive(Clone)]
pub struct Group {
    pub ranks: usize,
    pub patience: Duration,
    /// Once a rank has failed, the ranks' states differ, so every later call fails too.
    pub alarm: Alarm,
    turn: Arc<Mutex<()>>,
}

impl Group {
    pub fn new(ranks: usize, patience: Duration, alarm: Alarm) -> Self {
        Self { ranks, patience, alarm, turn: Arc::default() }
    }

    /// Held during a call, so that all ranks get calls in one order.
    pub fn take_turn(&self) -> MutexGuard<'_, ()> {
        self.turn.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The thread that owns one rank's executor. It ends when `jobs` is dropped.
struct Worker {
    jobs: Sender<Job>,
    thread: JoinHandle<()>,
}

/// No rank runs on the caller's thread, so none can keep the caller from reporting a failure.
pub struct RanksExecutor {
    group: Group,
    workers: Vec<Worker>,
    /// Any rank's end.
    exchange: Arc<dyn Exchange>,
    runs_ahead: bool,
}

impl RanksExecutor {
    /// Calls `load` for all ranks at once, each with its end of a new exchange.
    pub fn load(
        group: Group,
        load: impl Fn(usize, Arc<dyn Exchange>) -> Result<Box<dyn Executor>> + Sync,
    ) -> Result<Self> {
        let exchanges = ThreadExchange::connect(group.ranks, group.patience);
        let executors = {
            let _turn = group.take_turn();
            load_each(&exchanges, &group.alarm, load)?
        };
        let runs_ahead = executors[0].runs_ahead();
        let mut workers = Vec::new();
        for (rank, mut executor) in executors.into_iter().enumerate() {
            let (jobs, inbox) = mpsc::channel::<Job>();
            let serve = move || inbox.into_iter().for_each(|job| job(&mut *executor));
            workers.push(Worker { jobs, thread: spawn(format!("verbatim-rank-{rank}"), serve)? });
        }
        Ok(Self { group, workers, exchange: Arc::clone(&exchanges[0]), runs_ahead })
    }

    /// Runs `work` on every rank at once, and returns what each gave, in order.
    fn on_each<T: Send + 'static>(
        &self,
        work: impl Fn(usize, &mut dyn Executor) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Vec<T>> {
        let _turn = self.group.take_turn();
        self.group.alarm.check()?;
        let (work, (sender, answers)) = (Arc::new(work), mpsc::channel());
        for (rank, worker) in self.workers.iter().enumerate() {
            let (work, sender) = (Arc::clone(&work), sender.clone());
            let job: Job = Box::new(move |executor: &mut dyn Executor| {
                drop(sender.send((rank, without_panic(|| work(rank, executor)))));
            });
            // A worker that has gone is found when it does not answer.
            drop(worker.jobs.send(job));
        }
        drop(sender);
        self.wait_for(&answers).map_err(|cause| self.fail(&cause))?.into_iter().collect()
    }

    /// As [`on_each`](Self::on_each), for work that makes no exchange, and whose failure leaves an executor usable.
    fn try_on_each(&self, work: impl Fn(&mut dyn Executor) -> Result<()> + Send + Sync + 'static) -> Result<()> {
        let tried = self.on_each(move |_, executor| match work(executor) {
            Err(error @ (Error::Rank(_) | Error::Device(_))) => Err(error),
            result => Ok(result),
        });
        tried?.into_iter().collect()
    }

    /// Every rank's answer, if all did the work or all refused it as invalid. Otherwise, what went wrong first.
    fn wait_for<T>(&self, answers: &Receiver<(usize, Result<T>)>) -> std::result::Result<Vec<Result<T>>, String> {
        let patience = self.group.patience;
        let mut arrived: Vec<Option<Result<T>>> = self.workers.iter().map(|_| None).collect();
        for count in 0..arrived.len() {
            // A step takes as long as it takes. Only falling behind the other ranks is bounded.
            let answer = match count {
                0 => answers.recv().ok(),
                _ => patiently(patience, |slice| answers.recv_timeout(slice).ok()),
            };
            match answer.ok_or_else(|| lateness(&arrived, patience))? {
                (rank, answer @ (Ok(_) | Err(Error::InvalidStep(_)))) => arrived[rank] = Some(answer),
                (rank, Err(error)) => return Err(blame(rank, error)),
            }
        }
        let answers: Vec<_> = arrived.into_iter().flatten().collect();
        if answers.iter().any(|answer| answer.is_ok() != answers[0].is_ok()) {
            return Err("the ranks are out of step: only some of them refused a call".to_owned());
        }
        Ok(answers)
    }

    fn fail(&self, cause: &str) -> Error {
        self.exchange.abort(cause);
        self.group.alarm.raise(cause)
    }
}

fn load_each(
    exchanges: &[Arc<dyn Exchange>],
    alarm: &Alarm,
    load: impl Fn(usize, Arc<dyn Exchange>) -> Result<Box<dyn Executor>> + Sync,
) -> Result<Vec<Box<dyn Executor>>> {
    // The others may be waiting for a rank that fails.
    let load_or_abort = |rank: usize| {
        load(rank, Arc::clone(&exchanges[rank])).inspect_err(|error| {
            let cause = blame(rank, error.clone());
            exchanges[rank].abort(&cause);
            alarm.raise(cause);
        })
    };
    let loaded = thread::scope(|scope| -> Result<Vec<_>> {
        let start = |rank| thread::Builder::new().spawn_scoped(scope, move || load_or_abort(rank)).map_err(no_thread);
        let threads = (0..exchanges.len()).map(start).collect::<Result<Vec<_>>>()?;
        Ok(threads.into_iter().map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic))).collect())
    })?;
    // An error of this process's own keeps its kind, and comes before those that it caused.
    match loaded.iter().filter_map(|rank| rank.as_ref().err()).find(|error| !matches!(error, Error::Rank(_))) {
        Some(error) => Err(error.clone()),
        None => loaded.into_iter().collect(),
    }
}

pub fn without_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(Error::Device("it panicked".to_owned())))
}

pub fn spawn(name: String, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    thread::Builder::new().name(name).spawn(work).map_err(no_thread)
}

fn no_thread(cause: std::io::Error) -> Error {
    Error::Device(format!("cannot start a rank's thread: {cause}"))
}

/// Each pick's token and the bits of its logprob.
fn picked_bits(output: &StepOutput) -> impl Iterator<Item = Option<(u32, u32)>> {
    let outcomes = output.segments.iter().flat_map(|segment| &segment.picks);
    outcomes.map(|outcome| outcome.as_ref().ok().map(|picked| (picked.token, picked.logprob.to_bits())))
}

impl Executor for RanksExecutor {
    fn submit(&mut self, step: &Step) -> Result<()> {
        let step = step.clone();
        self.on_each(move |_, executor| executor.submit(&step)).map(drop)
    }

    fn submit_draft(&mut self, step: &Step, ahead: usize) -> Result<()> {
        let step = step.clone();
        self.on_each(move |_, executor| executor.submit_draft(&step, ahead)).map(drop)
    }

    /// Every rank ends a step with all of the logits, and reads its own picks in the next. So they must agree.
    fn collect(&mut self) -> Result<StepOutput> {
        let mut outputs = self.on_each(|_, executor| executor.collect())?;
        match outputs.iter().position(|output| picked_bits(output).ne(picked_bits(&outputs[0]))) {
            Some(rank) => Err(self.fail(&format!("rank {rank} made other picks than rank 0"))),
            None => Ok(outputs.swap_remove(0)),
        }
    }

    fn logits(&mut self) -> Result<Vec<f32>> {
        Ok(self.on_each(|rank, executor| if rank == 0 { executor.logits() } else { Ok(Vec::new()) })?.swap_remove(0))
    }

    /// Each rank's bytes after their count, which only as many ranks can restore.
    fn save(&mut self, unit: StateUnit) -> Result<Vec<u8>> {
        let mut saved = Vec::new();
        for part in self.on_each(move |_, executor| executor.save(unit))? {
            saved.extend((part.len() as u64).to_le_bytes());
            saved.extend(part);
        }
        Ok(saved)
    }

    fn restore(&mut self, unit: StateUnit, bytes: &[u8]) -> Result<()> {
        let misfit = || Error::InvalidStep(format!("{} bytes do not fit {unit:?}", bytes.len()));
        let (mut rest, mut parts) = (bytes, Vec::new());
        while let Some((length, later)) = rest.split_first_chunk() {
            let (part, later) = later.split_at_checked(u64::from_le_bytes(*length) as usize).ok_or_else(misfit)?;
            parts.push(part.to_vec());
            rest = later;
        }
        if !rest.is_empty() || parts.len() != self.workers.len() {
            return Err(misfit());
        }
        self.on_each(move |rank, executor| executor.restore(unit, &parts[rank])).map(drop)
    }

    fn set_adapter(&mut self, id: AdapterId, adapter: Option<&Adapter>) -> Result<()> {
        let adapter = adapter.cloned();
        let set = self.try_on_each(move |executor| executor.set_adapter(id, adapter.as_ref()));
        if set.is_err() {
            // Some ranks may have taken it, and no step must find it on only those.
            drop(self.try_on_each(move |executor| executor.set_adapter(id, None)));
        }
        set
    }

    fn release(&mut self, what: Release) -> Result<()> {
        self.try_on_each(move |executor| executor.release(what))
    }

    fn reclaim(&mut self, pools: &Pools) -> Result<()> {
        let pools = pools.clone();
        self.try_on_each(move |executor| executor.reclaim(&pools))
    }

    fn runs_ahead(&self) -> bool {
        self.runs_ahead
    }
}

impl Drop for RanksExecutor {
    /// Waits for the ranks' memory to be freed, unless one of them may never return.
    fn drop(&mut self) {
        let _turn = self.group.take_turn();
        // All are told before any is waited for, since freeing a share may need the other ranks to free theirs.
        let threads: Vec<_> = self.workers.drain(..).map(|worker| worker.thread).collect();
        if self.group.alarm.check().is_ok() {
            threads.into_iter().for_each(|thread| drop(thread.join()));
        }
    }
}
