//! The handle through which any thread uses the engine.

use std::ops::Range;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle, ThreadId};
use std::time::{Duration, Instant};

use verbatim_program::{Backend, Progress};

use crate::clock::wall_clock;
use crate::event::Sink;
use crate::options::{Options, Programs, StartError};
use crate::reply::Reply;
use crate::request::{Refusal, Request};
use crate::scheduler::Scheduler;
use crate::status::{Facts, Health, Statistics};
use crate::stream::{RequestId, SubmissionId};
use crate::terms::{Terms, Validator};
use crate::worker::{ALL_CHOICES, Command, OpenChoices, SharedStatus, Submission, Worker, lock};

/// A loaded model and the thread that runs it. The thread ends when the last clone and the last [`Ticket`] are dropped.
#[derive(Debug, Clone)]
pub struct Engine(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    facts: Facts,
    /// Most choices that are open at once: those that could run, and the queue.
    capacity: usize,
    commands: Sender<Command>,
    shared: Arc<Mutex<SharedStatus>>,
    thread: Mutex<Option<JoinHandle<()>>>,
    thread_id: ThreadId,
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
            statistics: scheduler.statistics(),
            open: OpenChoices::default(),
            next_submission: 0,
        };
        let shared = Arc::new(Mutex::new(shared));
        let (commands, inbox) = mpsc::channel();
        let worker = Worker::new(scheduler, inbox, shared.clone());
        let thread = thread::Builder::new().name("engine".to_owned()).spawn(move || worker.run());
        let thread = thread.map_err(|error| StartError::Thread(error.to_string()))?;
        Ok(Self(Arc::new(Inner {
            capacity: facts.plan.parallel.saturating_add(options.max_queue),
            facts,
            commands,
            shared,
            thread_id: thread.thread().id(),
            thread: Mutex::new(Some(thread)),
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
        let mut validator = Validator::new(facts.vocabulary, facts.plan.context);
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

impl Inner {
    /// Hands requests to the engine thread, if it is serving and has room for them.
    fn enqueue(&self, requests: Vec<(Terms, Sink)>) -> Result<SubmissionId, Refusal> {
        let choices: usize = requests.iter().map(|(terms, _)| terms.choices).sum();
        let is_single = choices == 1;
        let mut shared = lock(&self.shared);
        match &shared.health {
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
        if thread::current().id() != self.thread_id
            && let Some(thread) = lock(&self.thread).take()
        {
            drop(thread.join());
        }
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
