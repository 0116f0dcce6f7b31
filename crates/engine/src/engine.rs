//! The handle through which any thread uses the engine.

use std::fmt;
use std::ops::Range;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle, ThreadId};
use std::time::{Duration, Instant};

use verbatim_program::{Adapter, AdapterId, Backend, Progress};

use crate::adapters::{AdapterPlaces, LoadedAdapter};
use crate::clock::wall_clock;
use crate::event::{Finish, Sink};
use crate::options::{Options, Programs, StartError};
use crate::reply::Reply;
use crate::request::{Refusal, Request};
use crate::scheduler::Scheduler;
use crate::status::{Facts, Health, Statistics};
use crate::stream::{RequestId, SubmissionId};
use crate::suspension::{Keep, Reloader};
use crate::terms::{Terms, Validator};
use crate::worker::{ALL_CHOICES, Command, OpenChoices, Remains, SharedStatus, Submission, Worker, lock};

/// A loaded model and the thread that runs it. The thread ends when the last clone and the last [`Ticket`] are dropped.
#[derive(Debug, Clone)]
pub struct Engine(Arc<Inner>);

struct Inner {
    facts: Facts,
    /// Most choices that are open at once: those that could run, and the queue.
    capacity: usize,
    commands: Sender<Command>,
    shared: Arc<Mutex<SharedStatus>>,
    adapters: AdapterPlaces,
    /// Locked for as long as a suspension, a change of weights or a shutdown takes.
    life: Mutex<Life>,
    thread_id: Mutex<ThreadId>,
}

struct Life {
    stage: Stage,
    reloader: Reloader,
}

enum Stage {
    Running(JoinHandle<Option<Remains>>),
    /// Commands wait in the channel for the next thread.
    Suspended(Receiver<Command>),
    Ended,
}

impl Engine {
    /// Sizes the pools, loads the weights, runs the row check and starts the engine thread.
    pub fn start(
        backend: &dyn Backend,
        programs: Programs,
        options: &Options,
        progress: Progress,
    ) -> Result<Self, StartError> {
        let (scheduler, facts) = Scheduler::load(backend, programs, options, progress, wall_clock())?;
        let shared = SharedStatus {
            health: Health::Serving,
            is_suspended: false,
            statistics: scheduler.statistics(),
            open: OpenChoices::default(),
            next_submission: 0,
        };
        let shared = Arc::new(Mutex::new(shared));
        let (commands, inbox) = mpsc::channel();
        let thread = spawn(Worker::new(scheduler, inbox, shared.clone()))?;
        Ok(Self(Arc::new(Inner {
            capacity: facts.plan.parallel.saturating_add(options.max_queue),
            commands,
            shared,
            adapters: AdapterPlaces::default(),
            thread_id: Mutex::new(thread.thread().id()),
            life: Mutex::new(Life { stage: Stage::Running(thread), reloader: Reloader::new(options, &facts) }),
            facts,
        })))
    }

    /// Queues a request. It does not block.
    pub fn submit(&self, request: Request, sink: Sink) -> Result<Ticket, Refusal> {
        self.submit_all(vec![(request, sink)]).map(|mut tickets| tickets.remove(0))
    }

    /// Queues all of the requests, or none. They count as one client when the seats are shared out.
    ///
    /// The queue holds [`Options::max_queue`] choices beyond those that can run. So that large submissions cannot lock
    /// others out, one of a single choice counts only against its like. One of any size is taken if nothing is open.
    pub fn submit_all(&self, requests: Vec<(Request, Sink)>) -> Result<Vec<Ticket>, Refusal> {
        let facts = &self.0.facts;
        let mut validator = Validator::new(facts.vocabulary, facts.plan.context, facts.pictures);
        let mut accepted = Vec::with_capacity(requests.len());
        for (request, sink) in requests {
            accepted.push((validator.accept(request)?, sink));
        }
        let count = accepted.len();
        let submission = self.0.enqueue(accepted)?;
        Ok((0..count).map(|index| Ticket { engine: self.clone(), request: RequestId { submission, index } }).collect())
    }

    /// Runs a request and waits for all of its reply.
    pub fn complete(&self, request: Request) -> Result<Reply, Refusal> {
        let (sender, events) = mpsc::channel();
        let _ticket = self.submit(request, Box::new(move |event| drop(sender.send(event))))?;
        let mut reply = Reply::default();
        for event in events {
            reply.record(event);
        }
        Ok(reply)
    }

    pub fn facts(&self) -> &Facts {
        &self.0.facts
    }

    pub fn statistics(&self) -> Statistics {
        lock(&self.0.shared).statistics
    }

    pub fn health(&self) -> Health {
        lock(&self.0.shared).health.clone()
    }

    /// Refuses new requests from now on, and lets those that were taken finish. It does not block.
    pub fn drain(&self) {
        self.0.drain(None);
    }

    /// Drains, fails whatever is left after `grace`, and waits for the engine thread to save the prompt cache and end.
    pub fn shutdown(&self, grace: Duration) {
        self.0.shutdown(grace);
    }
}

/// Changes to a running engine. Each waits until it has taken effect.
impl Engine {
    /// Loads an adapter, for a target that [takes them](verbatim_program::Program::with_adapters). `digest` names its
    /// weights. A suspended engine loads it when it resumes.
    pub fn load_adapter(&self, adapter: Adapter, digest: &str) -> verbatim_program::Result<LoadedAdapter> {
        let (places, commands) = (self.0.adapters.clone(), self.0.commands.clone());
        // The place may have been taken again by the time that the thread hears of this, so it looks for itself.
        let on_free = move |id: AdapterId| {
            let places = places.clone();
            let free = move |scheduler: &mut Scheduler| {
                if places.get(id).is_none() {
                    // A back end that had refused the adapter has nothing to free.
                    drop(scheduler.set_adapter(id, None));
                }
                Ok(())
            };
            drop(commands.send(Command::Call(Box::new(free))));
        };
        let loaded = self.0.adapters.take(adapter, digest, on_free)?;
        let (id, adapter) = (loaded.id(), self.0.adapters.get(loaded.id()));
        self.0.call(move |scheduler| Ok(scheduler.set_adapter(id, adapter.as_deref()))).transpose()?;
        Ok(loaded)
    }

    /// Empties the prompt cache. Running streams keep their own state.
    pub fn clear_cache(&self) {
        self.0.call(|scheduler| {
            scheduler.clear_cache();
            Ok(())
        });
    }

    /// Ends every choice that has been taken, with [`Finish::Aborted`].
    pub fn abort_all(&self) {
        self.0.call(|scheduler| {
            scheduler.end_all(&Finish::Aborted);
            Ok(())
        });
    }

    /// Stops the open requests where they are, or lets them go on. A suspension lets them go on too.
    pub fn hold(&self, is_held: bool) {
        if !lock(&self.0.shared).is_suspended {
            self.0.tell(Command::Hold(is_held));
            self.0.call(Scheduler::collect);
        }
    }

    /// Waits until no choice is open.
    pub fn wait_until_idle(&self) {
        const POLL: Duration = Duration::from_millis(2);
        while self.0.call(|scheduler| Ok(scheduler.is_idle())) == Some(false) {
            thread::sleep(POLL);
        }
    }

    /// Refuses new requests, lets the open ones finish, and frees the device's memory but for what it is told to `keep`.
    /// The prompt cache is lost. It may be called again, to keep less.
    pub fn suspend(&self, keep: Keep) -> Result<(), StartError> {
        let mut life = lock(&self.0.life);
        if let Some(thread) = life.take_thread() {
            lock(&self.0.shared).is_suspended = true;
            self.0.tell(Command::Suspend);
            if let Ok(Some((scheduler, inbox))) = thread.join() {
                life.reloader.retire(scheduler);
                life.stage = Stage::Suspended(inbox);
            }
        }
        Ok(life.suspended()?.release(keep)?)
    }

    /// Gives a suspended engine the weights of `programs`, which have the structure of its own. After a failure it has
    /// the old ones, or else reads them again when it resumes. `disk_name` is their [`DiskCache::weights`].
    ///
    /// [`DiskCache::weights`]: crate::DiskCache::weights
    pub fn replace_weights(
        &self,
        backend: &dyn Backend,
        programs: Programs,
        disk_name: &str,
        progress: Progress,
    ) -> Result<(), StartError> {
        lock(&self.0.life).suspended()?.replace_weights(backend, programs, disk_name, progress)
    }

    /// Ends a suspension. `programs` are those whose weights the engine was last given. After a failure it is still
    /// suspended.
    pub fn resume(&self, backend: &dyn Backend, programs: Programs, progress: Progress) -> Result<(), StartError> {
        let mut life = lock(&self.0.life);
        let scheduler = life.suspended()?.reload(backend, programs, &self.0.adapters, self.statistics(), progress)?;
        let Stage::Suspended(inbox) = std::mem::replace(&mut life.stage, Stage::Ended) else {
            unreachable!("it was suspended, and is locked");
        };
        lock(&self.0.shared).statistics = scheduler.statistics();
        let thread = spawn(Worker::new(scheduler, inbox, self.0.shared.clone()))?;
        *lock(&self.0.thread_id) = thread.thread().id();
        life.stage = Stage::Running(thread);
        lock(&self.0.shared).is_suspended = false;
        Ok(())
    }
}

fn spawn(worker: Worker) -> Result<JoinHandle<Option<Remains>>, StartError> {
    let thread = thread::Builder::new().name("engine".to_owned()).spawn(move || worker.run());
    thread.map_err(|error| StartError::Thread(error.to_string()))
}

impl Life {
    /// The thread, if one runs. The engine then counts as ended.
    fn take_thread(&mut self) -> Option<JoinHandle<Option<Remains>>> {
        match std::mem::replace(&mut self.stage, Stage::Ended) {
            Stage::Running(thread) => Some(thread),
            other => {
                self.stage = other;
                None
            }
        }
    }

    fn suspended(&mut self) -> Result<&mut Reloader, StartError> {
        match self.stage {
            Stage::Suspended(_) => Ok(&mut self.reloader),
            Stage::Running(_) | Stage::Ended => Err(StartError::NotSuspended),
        }
    }
}

impl fmt::Debug for Inner {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("Inner").field("facts", &self.facts).finish_non_exhaustive()
    }
}

impl Inner {
    /// Runs `task` on the engine thread, and waits for it. `None` if no thread runs, or if the task ended the engine.
    fn call<T: Send + 'static>(
        &self,
        task: impl FnOnce(&mut Scheduler) -> verbatim_program::Result<T> + Send + 'static,
    ) -> Option<T> {
        let (sender, answer) = mpsc::channel();
        let task = move |scheduler: &mut Scheduler| task(scheduler).map(|result| drop(sender.send(result)));
        {
            let shared = lock(&self.shared);
            if shared.is_suspended || shared.health != Health::Serving {
                return None;
            }
            self.tell(Command::Call(Box::new(task)));
        }
        answer.recv().ok()
    }

    /// Hands requests to the engine thread, if it is serving and has room for them.
    fn enqueue(&self, requests: Vec<(Terms, Sink)>) -> Result<SubmissionId, Refusal> {
        let choices: usize = requests.iter().map(|(terms, _)| terms.choices).sum();
        let is_single = choices == 1;
        let mut shared = lock(&self.shared);
        match &shared.health {
            Health::Serving if shared.is_suspended => return Err(Refusal::Suspended),
            Health::Serving => {}
            Health::Draining | Health::Stopped => return Err(Refusal::ShuttingDown),
            Health::Dead(cause) => return Err(Refusal::Dead(cause.clone())),
        }
        let rivals = if is_single { shared.open.singles } else { shared.open.all };
        if rivals > 0 && rivals + choices > self.capacity {
            return Err(Refusal::QueueFull { waiting: shared.open.all.saturating_sub(shared.statistics.running) });
        }
        let id = shared.next_submission;
        shared.next_submission += 1;
        shared.open.all += choices;
        shared.open.singles += usize::from(is_single);
        let submission = Submission { id, requests, is_single };
        self.commands.send(Command::Add(submission)).map_err(|_| Refusal::ShuttingDown)?;
        Ok(id)
    }

    fn drain(&self, deadline: Option<Instant>) {
        let mut shared = lock(&self.shared);
        if shared.health == Health::Serving {
            shared.health = Health::Draining;
        }
        self.tell(Command::Drain { deadline });
    }

    fn shutdown(&self, grace: Duration) {
        self.drain(Instant::now().checked_add(grace));
        // A sink may own the last handle, and a thread cannot wait for itself.
        if thread::current().id() == *lock(&self.thread_id) {
            return;
        }
        let mut life = lock(&self.life);
        match life.take_thread() {
            Some(thread) => drop(thread.join()),
            None if life.suspended().is_ok() => lock(&self.shared).health = Health::Stopped,
            None => {}
        }
        life.stage = Stage::Ended;
    }

    /// Sends a command. A thread that has ended has nothing left to be told about.
    fn tell(&self, command: Command) {
        drop(self.commands.send(command));
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.shutdown(Duration::ZERO);
    }
}

/// A request that was taken. Dropping it stops every choice that has not finished.
#[derive(Debug)]
#[must_use = "dropping a ticket stops its request"]
pub struct Ticket {
    engine: Engine,
    request: RequestId,
}

impl Ticket {
    /// Ends a choice after the step that is running. Its tokens may still arrive until its `Finished` does, so a caller
    /// that has found a stop string discards them.
    pub fn stop(&self, choice: usize) {
        self.stop_all(choice..choice.saturating_add(1));
    }

    fn stop_all(&self, choices: Range<usize>) {
        self.engine.0.tell(Command::Stop { request: self.request, choices });
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.stop_all(ALL_CHOICES);
    }
}
