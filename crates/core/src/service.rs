//! One model behind every caller.

use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};

use async_channel::Receiver;
use verbatim_chat::{Conversation, Piece};
use verbatim_engine::Engine;

use crate::compiling::Compilers;
use crate::grammar::constraint;
use crate::plan::JobPlan;
use crate::reading::ReadingThread;
use crate::size::Budget;
use crate::{Delta, Error, Generation, Job, PartKind, Profile, Reply, Reservation, Result, Sent, Settings, lock};

/// A model that takes requests, from any number of threads. Clones share everything.
#[derive(Clone)]
pub struct Service {
    engine: Engine,
    profile: Arc<Profile>,
    budget: Budget,
    compilers: Compilers,
    reading: ReadingThread,
}

/// A request that was taken, and may still be waiting for its grammar. Dropping it abandons the request.
pub struct Pending {
    started: Receiver<Result<Generation>>,
    /// The only strong hold on a request that waits, so that an abandoned one takes no memory and is never compiled.
    _waiting: Arc<Waiting>,
}

type Waiting = Mutex<Option<(JobPlan, Reservation)>>;

impl Service {
    /// The requests in flight may take [`MAX_REPLY_BYTES`](crate::MAX_REPLY_BYTES) together.
    pub fn new(engine: Engine, profile: Profile) -> Result<Self> {
        let (compilers, reading) = (Compilers::start()?, ReadingThread::start()?);
        Ok(Self { engine, profile: Arc::new(profile), budget: Budget::new(0), compilers, reading })
    }

    /// Lets the requests in flight take this much together, if that is more.
    pub fn with_reply_memory(self, bytes: usize) -> Self {
        Self { budget: Budget::new(bytes), ..self }
    }

    /// The same engine and limits, under another profile of the same model.
    pub fn with_profile(&self, profile: Profile) -> Self {
        Self { profile: Arc::new(profile), ..self.clone() }
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    pub fn profile(&self) -> &Arc<Profile> {
        &self.profile
    }

    /// Checks a job and queues it. This waits for nothing, and its work is in proportion to the job's size.
    pub fn submit(&self, job: Job) -> Result<Pending> {
        let plan = JobPlan::new(self.profile.clone(), job)?;
        let reservation = self.budget.reserve(plan.size.reserved)?;
        let (sender, started) = async_channel::bounded(1);
        if !plan.rules.is_binding() {
            let generation = Generation::start(self.engine.clone(), &self.reading, plan, None, reservation)?;
            _ = sender.try_send(Ok(generation));
            return Ok(Pending { started, _waiting: Arc::default() });
        }

        let bytes = plan.size.rules;
        let waiting = Arc::new(Mutex::new(Some((plan, reservation))));
        let (request, engine, reading) = (Arc::downgrade(&waiting), self.engine.clone(), self.reading.clone());
        self.compilers.queue(bytes, move || {
            let Some((plan, reservation)) = request.upgrade().and_then(|request| lock(&request).take()) else { return };
            let compiled = constraint(&plan.profile.chat, &plan.rules);
            let compiled = compiled.map_err(|error| plan.profile.refusal(error, "prompt"));
            if !sender.is_closed() {
                let start = |constraint| Generation::start(engine, &reading, plan, constraint, reservation);
                _ = sender.try_send(compiled.and_then(start));
            }
        })?;
        Ok(Pending { started, _waiting: waiting })
    }

    /// Generates a reply, and shows `on_piece` the first choice as it comes. Breaking there ends the reply early. This
    /// blocks its thread, which may be one of an async runtime.
    pub fn converse(
        &self,
        conversation: &Conversation,
        settings: &Settings,
        mut on_piece: impl FnMut(&Piece) -> ControlFlow<()>,
    ) -> Result<Reply> {
        let mut job = self.profile.chat_job(conversation, settings.clone(), "messages")?;
        job.sent = settings.receipt.then(|| Sent::of_library(conversation, settings));
        let mut generation = self.submit(job)?.start_blocking()?;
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
        self.started.recv().await.unwrap_or_else(|_| Err(compiler_fault()))
    }

    /// As [`start`](Self::start), on any thread.
    pub fn start_blocking(self) -> Result<Generation> {
        self.started.recv_blocking().unwrap_or_else(|_| Err(compiler_fault()))
    }
}

fn compiler_fault() -> Error {
    Error::Failed("the grammar's compiler failed".to_owned())
}
