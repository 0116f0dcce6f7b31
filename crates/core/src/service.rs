//! One model behind every caller.

use std::ops::ControlFlow;
use std::sync::{Arc, Mutex, Weak};

use async_channel::{Receiver, Sender};
use verbatim_chat::{Conversation, Piece};
use verbatim_engine::{Constraint, Engine};

use crate::door::{Door, Entry, Knock, Pass};
use crate::grammar::constraint;
use crate::pictures::PictureCache;
use crate::plan::JobPlan;
use crate::reading::ReadingThread;
use crate::size::Budget;
use crate::workers::{GRAMMARS, IMAGES, Workers};
use crate::{Delta, Error, Generation, Job, PartKind, Profile, Reply, Reservation, Result, Sent, Settings, lock};

/// A model that takes requests, from any number of threads. Clones share everything.
#[derive(Clone)]
pub struct Service {
    engine: Engine,
    profile: Arc<Mutex<Arc<Profile>>>,
    door: Arc<Door>,
    budget: Budget,
    pictures: PictureCache,
    decoders: Workers,
    compilers: Workers,
    reading: ReadingThread,
}

/// Leave to submit one job. The weights that its profile names stay until that job has run.
pub struct Admission {
    service: Service,
    profile: Arc<Profile>,
    pass: Pass,
}

/// A request that was taken, and may still be waiting for its pictures or its grammar. Dropping it abandons the
/// request.
pub struct Pending {
    started: Receiver<Result<Generation>>,
    /// The only strong hold on a request that waits, so that an abandoned one takes no memory and is never compiled.
    _waiting: Arc<Waiting>,
}

type Waiting = Mutex<Option<Taken>>;

/// A request that the engine does not have yet.
struct Taken {
    plan: JobPlan,
    reservation: Reservation,
    _pass: Pass,
}

/// Takes a request through the steps that it needs, each on that step's threads: images, grammar, engine.
#[derive(Clone)]
struct Launch {
    service: Service,
    /// Where the request is between steps.
    waiting: Weak<Waiting>,
    started: Sender<Result<Generation>>,
}

impl Service {
    /// The requests in flight may take [`MAX_REPLY_BYTES`](crate::MAX_REPLY_BYTES) together.
    pub fn new(engine: Engine, profile: Profile) -> Result<Self> {
        let budget = Budget::new(0);
        Ok(Self {
            engine,
            profile: Arc::new(Mutex::new(Arc::new(profile))),
            door: Door::new(),
            pictures: PictureCache::new(budget.limit()),
            budget,
            decoders: Workers::start(&IMAGES)?,
            compilers: Workers::start(&GRAMMARS)?,
            reading: ReadingThread::start()?,
        })
    }

    /// Lets the requests in flight take this much together, if that is more. Recent pictures may take as much again.
    pub fn with_reply_memory(self, bytes: usize) -> Self {
        let budget = Budget::new(bytes);
        Self { pictures: PictureCache::new(budget.limit()), budget, ..self }
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// As it is now. A job that is to run is made under the profile of its [`Admission`].
    pub fn profile(&self) -> Arc<Profile> {
        lock(&self.profile).clone()
    }

    /// For the requests that are admitted from now on. If it names other weights, none may have been admitted since the
    /// engine had the old ones.
    pub fn set_profile(&self, profile: Profile) {
        *lock(&self.profile) = Arc::new(profile);
    }

    /// Says what becomes of new requests. Unless they are let in, it waits until the engine has all that were admitted.
    pub fn set_entry(&self, entry: Entry) {
        self.door.set(entry);
    }

    /// Refuses new requests for good, and those that were queued. The engine finishes its own. It does not block.
    pub fn drain(&self) {
        self.door.lock_shut("the engine is shutting down");
        self.engine.drain();
    }

    /// Waits while new requests are [queued](Entry::Queued).
    pub async fn admit(&self) -> Result<Admission> {
        loop {
            match self.door.knock()? {
                Knock::In(pass) => return Ok(self.admission(pass)),
                Knock::Wait(change) => _ = change.recv().await,
            }
        }
    }

    /// As [`admit`](Self::admit), on any thread.
    pub fn admit_blocking(&self) -> Result<Admission> {
        loop {
            match self.door.knock()? {
                Knock::In(pass) => return Ok(self.admission(pass)),
                Knock::Wait(change) => _ = change.recv_blocking(),
            }
        }
    }

    fn admission(&self, pass: Pass) -> Admission {
        Admission { service: self.clone(), profile: self.profile(), pass }
    }

    /// Generates a reply, and shows `on_piece` the first choice as it comes. Breaking there ends the reply early. This
    /// blocks its thread, which may be one of an async runtime.
    pub fn converse(
        &self,
        conversation: &Conversation,
        settings: &Settings,
        mut on_piece: impl FnMut(&Piece) -> ControlFlow<()>,
    ) -> Result<Reply> {
        let admission = self.admit_blocking()?;
        let mut job = admission.profile.chat_job(conversation, settings.clone(), "messages")?;
        job.sent = settings.receipt.then(|| Sent::of_library(conversation, settings));
        let mut generation = admission.submit(job)?.start_blocking()?;
        let mut interrupted = false;
        while !generation.is_done() {
            let update = generation.next_blocking()?;
            if update.choice > 0 || interrupted {
                continue;
            }
            let parts = &generation.reply().choices[0].parts;
            let mut pieces = update.deltas.into_iter().flat_map(|delta| pieces(&parts[delta.part].kind, delta));
            interrupted = pieces.any(|piece| on_piece(&piece).is_break());
            if interrupted {
                generation.interrupt();
            }
        }
        let mut reply = generation.finish_blocking()?;
        reply.receipt = reply.receipts.first().and_then(|receipt| serde_json::from_str(receipt.get()).ok());
        Ok(reply)
    }
}

impl Admission {
    pub fn profile(&self) -> &Arc<Profile> {
        &self.profile
    }

    /// Under another profile of the same weights.
    pub fn with_profile(self, profile: Profile) -> Self {
        Self { profile: Arc::new(profile), ..self }
    }

    /// Checks a job and queues it. This waits for nothing, and its work is in proportion to the job's size.
    pub fn submit(self, job: Job) -> Result<Pending> {
        let Self { service, profile, pass } = self;
        let plan = JobPlan::new(profile, job)?;
        let taken = Taken { reservation: service.budget.reserve(plan.size.reserved)?, plan, _pass: pass };
        let ((sender, started), waiting) = (async_channel::bounded(1), Arc::default());
        Launch { service, waiting: Arc::downgrade(&waiting), started: sender }.advance(taken)?;
        Ok(Pending { started, _waiting: waiting })
    }
}

impl Launch {
    /// Queues the request's next step, or starts it if it needs none.
    fn advance(&self, taken: Taken) -> Result<()> {
        let JobPlan { job, rules, size, .. } = &taken.plan;
        if job.images().next().is_some() {
            self.queue(&self.service.decoders, self.service.pictures.work(job), taken, Self::decode)
        } else if rules.is_binding() {
            self.queue(&self.service.compilers, size.rules, taken, Self::compile)
        } else {
            self.start(taken, None)
        }
    }

    fn queue(&self, workers: &Workers, size: usize, taken: Taken, step: fn(&Self, Taken) -> Result<()>) -> Result<()> {
        let Some(waiting) = self.waiting.upgrade() else { return Ok(()) };
        *lock(&waiting) = Some(taken);
        let launch = self.clone();
        workers.queue(size, move || {
            let taken = launch.waiting.upgrade().and_then(|waiting| lock(&waiting).take());
            if let Some(Err(error)) = taken.map(|taken| step(&launch, taken)) {
                _ = launch.started.try_send(Err(error));
            }
        })
    }

    fn decode(&self, mut taken: Taken) -> Result<()> {
        self.service.pictures.fill(&mut taken.plan.job, || self.started.is_closed())?;
        self.advance(taken)
    }

    fn compile(&self, taken: Taken) -> Result<()> {
        let JobPlan { profile, rules, .. } = &taken.plan;
        let compiled = constraint(&profile.chat, rules).map_err(|error| profile.refusal(error, "prompt"))?;
        self.start(taken, compiled)
    }

    fn start(&self, Taken { plan, reservation, _pass }: Taken, constraint: Option<Box<dyn Constraint>>) -> Result<()> {
        if !self.started.is_closed() {
            let Service { engine, reading, .. } = &self.service;
            _ = self.started.try_send(Ok(Generation::start(engine.clone(), reading, plan, constraint, reservation)?));
        }
        Ok(())
    }
}

fn pieces(kind: &PartKind, delta: Delta) -> Vec<Piece> {
    match kind {
        PartKind::Reasoning => vec![Piece::Reasoning(delta.text)],
        PartKind::Text => vec![Piece::Text(delta.text)],
        PartKind::Call { name, .. } => {
            let call = delta.opens.then(|| Piece::Call(name.clone()));
            let arguments = (!delta.text.is_empty()).then_some(Piece::Arguments(delta.text));
            call.into_iter().chain(arguments).collect()
        }
    }
}

impl Pending {
    /// Waits until the engine has taken the request.
    pub async fn start(self) -> Result<Generation> {
        self.started.recv().await.unwrap_or_else(|_| Err(worker_fault()))
    }

    /// As [`start`](Self::start), on any thread.
    pub fn start_blocking(self) -> Result<Generation> {
        self.started.recv_blocking().unwrap_or_else(|_| Err(worker_fault()))
    }
}

fn worker_fault() -> Error {
    Error::Failed("the request's grammar or images could not be prepared".to_owned())
}
