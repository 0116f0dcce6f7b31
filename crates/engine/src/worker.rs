//! The engine thread: it feeds commands to the scheduler and events to the sinks, and sleeps when there is no work.

use std::collections::HashMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::scheduler::Scheduler;
use crate::stream::RequestId;
use crate::{DraftCounts, Event, Failure, Finish, Health, Request, Sink, Statistics};

/// How long an idle engine waits for a request before it saves the prompt cache, and then between batches.
const SAVING_PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_millis(2)];

pub enum Command {
    /// Requests that arrive together.
    Add(Vec<(RequestId, Request, Sink)>),
    Stop {
        request: RequestId,
        choices: Range<usize>,
    },
    /// End the thread once it is idle, or at the deadline.
    Drain {
        deadline: Option<Instant>,
    },
}

/// What handles and the thread share. Requests are sent while it is locked and `health` is `Serving`, so none can
/// arrive after the thread has emptied its channel for the last time.
#[derive(Debug)]
pub struct Shared {
    pub health: Health,
    pub statistics: Statistics,
    /// Requests that were taken and have not ended.
    pub open: usize,
    pub next_request: RequestId,
}

/// Every critical section leaves its data whole, so a poisoned lock is still good.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Client {
    sink: Sink,
    unfinished: Vec<usize>,
}

impl Client {
    /// False if the sink panicked.
    fn send(&mut self, event: Event) -> bool {
        catch_unwind(AssertUnwindSafe(|| (self.sink)(event))).is_ok()
    }
}

pub struct Worker {
    scheduler: Scheduler,
    commands: Receiver<Command>,
    shared: Arc<Mutex<Shared>>,
    clients: HashMap<RequestId, Client>,
    draining: bool,
    deadline: Option<Instant>,
}

impl Worker {
    pub fn new(scheduler: Scheduler, commands: Receiver<Command>, shared: Arc<Mutex<Shared>>) -> Self {
        Self { scheduler, commands, shared, clients: HashMap::new(), draining: false, deadline: None }
    }

    pub fn run(mut self) {
        let death = match catch_unwind(AssertUnwindSafe(|| self.serve())) {
            Ok(served) => served.err().map(|error| error.to_string()),
            Err(_) => Some("the engine thread panicked".to_owned()),
        };
        if let Some(cause) = &death {
            tracing::error!("the engine stopped: {cause}");
        }
        lock(&self.shared).health = death.clone().map_or(Health::Stopped, Health::Dead);
        self.fail_everyone(&death.clone().map_or(Failure::ShutDown, Failure::Engine));
        if death.is_none()
            && let Err(error) = self.scheduler.save_all()
        {
            tracing::warn!("the prompt cache was not saved: {error}");
        }
    }

    fn serve(&mut self) -> verbatim_program::Result<()> {
        loop {
            if self.scheduler.is_idle() {
                let Some(command) = self.wait()? else { return Ok(()) };
                self.obey(command);
            }
            while let Ok(command) = self.commands.try_recv() {
                self.obey(command);
            }
            self.deliver();
            if self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Ok(());
            }
            let turned = self.scheduler.turn();
            self.deliver();
            turned?;
        }
    }

    /// Saves the prompt cache and then sleeps, until a command comes. `None` if the thread should end.
    fn wait(&mut self) -> verbatim_program::Result<Option<Command>> {
        if self.draining {
            return Ok(None);
        }
        let [first, later] = SAVING_PAUSES;
        let mut pause = self.scheduler.has_disk().then_some(first);
        while let Some(duration) = pause {
            match self.commands.recv_timeout(duration) {
                Err(RecvTimeoutError::Timeout) => pause = self.scheduler.save_some(false)?.then_some(later),
                received => return Ok(received.ok()),
            }
        }
        Ok(self.commands.recv().ok())
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Add(requests) => {
                for (id, request, sink) in requests {
                    self.clients.insert(id, Client { sink, unfinished: (0..request.choices).collect() });
                    self.scheduler.add(id, request);
                }
            }
            Command::Stop { request, choices } => self.scheduler.end(request, choices, &Finish::Stopped),
            Command::Drain { deadline } => {
                self.draining = true;
                self.deadline = self.deadline.into_iter().chain(deadline).min();
            }
        }
    }

    /// Statistics and the queue's count come first, so that whoever hears of an event finds them up to date.
    fn deliver(&mut self) {
        loop {
            lock(&self.shared).statistics = self.scheduler.statistics();
            let events = self.scheduler.take_events();
            if events.is_empty() {
                return;
            }
            events.into_iter().for_each(|(id, event)| self.deliver_one(id, event));
        }
    }

    fn deliver_one(&mut self, id: RequestId, event: Event) {
        let Some(client) = self.clients.get_mut(&id) else { return };
        if let Event::Finished { choice, .. } = &event {
            client.unfinished.retain(|other| other != choice);
        }
        if client.unfinished.is_empty() {
            lock(&self.shared).open -= 1;
            client.send(event);
            self.clients.remove(&id);
        } else if !client.send(event) {
            self.scheduler.end(id, 0..usize::MAX, &Finish::Stopped);
        }
    }

    /// Does not touch the scheduler, which may be broken.
    fn fail_everyone(&mut self, failure: &Failure) {
        let mut clients: Vec<_> = self.clients.drain().map(|(_, client)| client).collect();
        for command in self.commands.try_iter() {
            if let Command::Add(requests) = command {
                let client =
                    |(_, request, sink): (_, Request, _)| Client { sink, unfinished: (0..request.choices).collect() };
                clients.extend(requests.into_iter().map(client));
            }
        }
        let failed = clients.iter().map(|client| client.unfinished.len() as u64).sum::<u64>();
        {
            let statistics = &mut lock(&self.shared).statistics;
            (statistics.running, statistics.waiting) = (0, 0);
            statistics.finished += failed;
            statistics.failed += failed;
        }
        for mut client in clients {
            for choice in std::mem::take(&mut client.unfinished) {
                let reason = Finish::Failed(failure.clone());
                client.send(Event::Finished { choice, reason, drafts: DraftCounts::default() });
            }
        }
    }
}
