//! The engine thread: it feeds commands to the scheduler and events to the sinks, and sleeps when there is no work.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::disk::IfBusy;
use crate::event::{DraftCounts, Event, Failure, Finish, Sink};
use crate::scheduler::Scheduler;
use crate::status::{Health, Statistics};
use crate::stream::{RequestId, SubmissionId};
use crate::terms::Terms;

/// How long an idle engine waits for a request before it saves the prompt cache, and then between parcels.
const PAUSE_BEFORE_SAVING: Duration = Duration::from_millis(100);
const PAUSE_BETWEEN_PARCELS: Duration = Duration::from_millis(2);

pub const ALL_CHOICES: Range<usize> = 0..usize::MAX;

pub enum Command {
    Add(Submission),
    Stop {
        request: RequestId,
        choices: Range<usize>,
    },
    /// End the thread once it is idle, or at the deadline.
    Drain {
        deadline: Option<Instant>,
    },
    /// Whether to build no more steps. Draining and suspending override it.
    Hold(bool),
    /// End the thread once it is idle, and hand back its scheduler.
    Suspend,
    /// Run this between two turns. An error ends the engine.
    Call(Task),
}

pub type Task = Box<dyn FnOnce(&mut Scheduler) -> verbatim_program::Result<()> + Send>;

/// What a thread that was suspended hands back.
pub type Remains = (Scheduler, Receiver<Command>);

/// Requests that arrive together.
pub struct Submission {
    pub id: SubmissionId,
    pub requests: Vec<(Terms, Sink)>,
    /// Whether it has just one choice in all.
    pub is_single: bool,
}

/// The choices that have been taken and have not ended.
#[derive(Debug, Default)]
pub struct OpenChoices {
    pub all: usize,
    /// Those that are the only one of their submission.
    pub singles: usize,
}

/// What handles and the thread share. Requests are sent while it is locked and `health` is `Serving`, so none can
/// arrive after the thread has emptied its channel for the last time.
#[derive(Debug)]
pub struct SharedStatus {
    pub health: Health,
    /// From when a suspension is asked for until a new thread runs.
    pub is_suspended: bool,
    pub statistics: Statistics,
    pub open: OpenChoices,
    pub next_submission: SubmissionId,
}

/// Every critical section leaves its data whole, so a poisoned lock is still good.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Who listens to one request.
struct Listener {
    sink: Sink,
    unfinished: BTreeSet<usize>,
    is_single: bool,
}

impl Listener {
    fn new(terms: &Terms, sink: Sink, is_single: bool) -> Self {
        Self { sink, unfinished: (0..terms.choices).collect(), is_single }
    }

    /// False if the sink panicked.
    fn send(&mut self, event: Event) -> bool {
        catch_unwind(AssertUnwindSafe(|| (self.sink)(event))).is_ok()
    }
}

pub struct Worker {
    scheduler: Scheduler,
    commands: Receiver<Command>,
    shared: Arc<Mutex<SharedStatus>>,
    listeners: HashMap<RequestId, Listener>,
    is_draining: bool,
    is_suspending: bool,
    is_held: bool,
    deadline: Option<Instant>,
}

impl Worker {
    pub fn new(scheduler: Scheduler, commands: Receiver<Command>, shared: Arc<Mutex<SharedStatus>>) -> Self {
        Self {
            scheduler,
            commands,
            shared,
            listeners: HashMap::new(),
            is_draining: false,
            is_suspending: false,
            is_held: false,
            deadline: None,
        }
    }

    /// The whole life of the thread.
    pub fn run(mut self) -> Option<Remains> {
        match catch_unwind(AssertUnwindSafe(|| self.serve())) {
            Ok(Ok(())) if !self.is_draining => {
                self.save_cache();
                return Some((self.scheduler, self.commands));
            }
            Ok(Ok(())) => self.stop(),
            Ok(Err(verbatim_program::Error::Rank(cause))) => self.die(cause, Failure::Rank),
            Ok(Err(error)) => self.die(error.to_string(), Failure::Engine),
            Err(_) => self.die("the engine thread panicked".to_owned(), Failure::Engine),
        }
        None
    }

    fn stop(&mut self) {
        lock(&self.shared).health = Health::Stopped;
        self.fail_everyone(&Failure::ShutDown);
        self.save_cache();
    }

    fn save_cache(&mut self) {
        if let Err(error) = self.scheduler.save_all() {
            tracing::warn!("the prompt cache was not saved: {error}");
        }
    }

    fn die(&mut self, cause: String, failure: fn(String) -> Failure) {
        tracing::error!("the engine stopped: {cause}");
        lock(&self.shared).health = Health::Dead(cause.clone());
        self.fail_everyone(&failure(cause));
    }

    /// Runs turns until it has drained or can be suspended, or its deadline has passed.
    fn serve(&mut self) -> verbatim_program::Result<()> {
        loop {
            if self.scheduler.is_idle() {
                let Some(command) = self.wait_for_command()? else { return Ok(()) };
                self.obey(command)?;
            } else if self.stands_still() {
                let Ok(command) = self.commands.recv() else { return Ok(()) };
                self.obey(command)?;
            }
            while let Ok(command) = self.commands.try_recv() {
                self.obey(command)?;
            }
            self.deliver_events();
            if self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Ok(());
            }
            if self.stands_still() {
                continue;
            }
            // What a turn had committed before it failed is still delivered.
            let turned = self.scheduler.turn();
            self.deliver_events();
            turned?;
        }
    }

    fn stands_still(&self) -> bool {
        self.is_held && !self.is_draining && !self.is_suspending
    }

    /// Saves the prompt cache and then sleeps, until a command comes. `None` if the thread should end.
    fn wait_for_command(&mut self) -> verbatim_program::Result<Option<Command>> {
        if self.is_draining || self.is_suspending {
            return Ok(None);
        }
        let mut has_more_to_save = self.scheduler.has_disk();
        let mut pause = PAUSE_BEFORE_SAVING;
        while has_more_to_save {
            match self.commands.recv_timeout(pause) {
                Err(RecvTimeoutError::Timeout) => has_more_to_save = self.scheduler.save_parcel(IfBusy::Skip)?,
                received => return Ok(received.ok()),
            }
            pause = PAUSE_BETWEEN_PARCELS;
        }
        Ok(self.commands.recv().ok())
    }

    fn obey(&mut self, command: Command) -> verbatim_program::Result<()> {
        match command {
            Command::Add(Submission { id: submission, requests, is_single }) => {
                for (index, (terms, sink)) in requests.into_iter().enumerate() {
                    let id = RequestId { submission, index };
                    self.listeners.insert(id, Listener::new(&terms, sink, is_single));
                    self.scheduler.add(id, terms);
                }
            }
            Command::Stop { request, choices } => self.scheduler.end_choices(request, choices, &Finish::Stopped),
            Command::Drain { deadline } => {
                self.is_draining = true;
                self.deadline = self.deadline.into_iter().chain(deadline).min();
            }
            Command::Hold(is_held) => self.is_held = is_held,
            Command::Suspend => self.is_suspending = true,
            Command::Call(task) => task(&mut self.scheduler)?,
        }
        Ok(())
    }

    /// Statistics and the queue's count come first, so that whoever hears of an event finds them up to date.
    fn deliver_events(&mut self) {
        // Delivering can make more events, by stopping a request whose sink has panicked.
        loop {
            lock(&self.shared).statistics = self.scheduler.statistics();
            let events = self.scheduler.take_events();
            if events.is_empty() {
                return;
            }
            for (id, event) in events {
                self.deliver(id, event);
            }
        }
    }

    fn deliver(&mut self, id: RequestId, event: Event) {
        let Some(listener) = self.listeners.get_mut(&id) else { return };
        if let Event::Finished { choice, .. } = &event {
            listener.unfinished.remove(choice);
            let open = &mut lock(&self.shared).open;
            open.all -= 1;
            open.singles -= usize::from(listener.is_single);
        }
        let was_heard = listener.send(event);
        if listener.unfinished.is_empty() {
            self.listeners.remove(&id);
        } else if !was_heard {
            self.scheduler.end_choices(id, ALL_CHOICES, &Finish::Stopped);
        }
    }

    /// Fails every open choice, those still in the channel too. It does not touch the scheduler, which may be broken.
    fn fail_everyone(&mut self, failure: &Failure) {
        let mut listeners: Vec<_> = self.listeners.drain().map(|(_, listener)| listener).collect();
        for command in self.commands.try_iter() {
            if let Command::Add(Submission { requests, is_single, .. }) = command {
                listeners.extend(requests.into_iter().map(|(terms, sink)| Listener::new(&terms, sink, is_single)));
            }
        }
        let failed: u64 = listeners.iter().map(|listener| listener.unfinished.len() as u64).sum();
        {
            let statistics = &mut lock(&self.shared).statistics;
            statistics.running = 0;
            statistics.waiting = 0;
            statistics.finished += failed;
            statistics.failed += failed;
        }
        for mut listener in listeners {
            for choice in std::mem::take(&mut listener.unfinished) {
                let reason = Finish::Failed(failure.clone());
                listener.send(Event::Finished { choice, reason, drafts: DraftCounts::default() });
            }
        }
    }
}
