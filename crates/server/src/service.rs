//! One model behind every API: its engine, its text side and its names.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex, PoisonError};

use serde_json::Value;
use verbatim_chat::{Chat, Conversation, Guide, Piece, Rules, SamplingDefaults};
use verbatim_engine::{Constraint, Engine, Request};

use crate::generation::Generation;
use crate::metrics::Metrics;
use crate::reply::PartKind;
use crate::{Error, Reply, Result, Settings};

/// Most names of ignored fields that are logged, and so remembered.
const MAX_IGNORED_FIELDS: usize = 256;

type WriteReceipt = dyn Fn(&Record) -> Value + Send + Sync;

/// What a receipt is written from: the first choice of a finished request.
pub struct Record<'a> {
    /// Without its constraint.
    pub request: &'a Request,
    /// What [`constraint`] rebuilds the constraint from, if there was one.
    pub rules: Option<&'a Rules>,
    pub token_ids: &'a [u32],
    pub logprobs: &'a [f32],
}

#[derive(Clone)]
pub struct Service {
    pub(crate) engine: Engine,
    pub(crate) chat: Arc<Chat>,
    pub(crate) name: String,
    pub(crate) fingerprint: String,
    pub(crate) sampling: SamplingDefaults,
    pub(crate) receipts: Option<Arc<WriteReceipt>>,
    pub(crate) metrics: Arc<Metrics>,
    ignored_fields: Arc<Mutex<HashSet<String>>>,
}

/// A request in terms of tokens.
pub(crate) struct Job {
    pub(crate) prompts: Vec<Vec<u32>>,
    pub(crate) branch_points: Vec<usize>,
    pub(crate) rules: Rules,
    pub(crate) settings: Settings,
}

impl Service {
    pub fn new(engine: Engine, chat: Chat, name: String, fingerprint: String) -> Self {
        Self {
            sampling: chat.sampling_defaults(),
            chat: Arc::new(chat.with_context(engine.facts().plan.context)),
            metrics: Arc::new(Metrics::new(engine.clone(), &name)),
            receipts: None,
            ignored_fields: Arc::default(),
            engine,
            name,
            fingerprint,
        }
    }

    pub fn with_receipts(self, write: impl Fn(&Record) -> Value + Send + Sync + 'static) -> Self {
        Self { receipts: Some(Arc::new(write)), ..self }
    }

    /// Puts these before the checkpoint's defaults. A request's own settings still come first.
    pub fn with_sampling(self, first: SamplingDefaults) -> Self {
        let sampling = SamplingDefaults {
            temperature: first.temperature.or(self.sampling.temperature),
            top_k: first.top_k.or(self.sampling.top_k),
            top_p: first.top_p.or(self.sampling.top_p),
            min_p: first.min_p.or(self.sampling.min_p),
            repetition_penalty: first.repetition_penalty.or(self.sampling.repetition_penalty),
        };
        Self { sampling, ..self }
    }

    /// Generates a reply as the server does, and shows `on_piece` the first choice as it comes. Breaking there ends the
    /// reply early. This blocks, so it must not be called from async code.
    pub fn converse(
        &self,
        conversation: &Conversation,
        settings: &Settings,
        mut on_piece: impl FnMut(&Piece) -> ControlFlow<()>,
    ) -> Result<Reply> {
        let job = self.job(conversation, settings.clone(), "messages")?;
        let mut generation = Generation::start(Arc::new(self.clone()), "", job)?;
        let mut interrupted = false;
        while !generation.is_done() {
            let update = generation.next_blocking()?;
            if update.choice > 0 || interrupted {
                continue;
            }
            let parts = &generation.reply.choices[0].parts;
            let mut pieces = update.deltas.into_iter().flat_map(|delta| match &parts[delta.part].kind {
                PartKind::Reasoning => [None, Some(Piece::Reasoning(delta.text))],
                PartKind::Text => [None, Some(Piece::Text(delta.text))],
                PartKind::Call { name, .. } => [
                    delta.opens.then(|| Piece::Call(name.clone())),
                    (!delta.text.is_empty()).then_some(Piece::Arguments(delta.text)),
                ],
            });
            interrupted = pieces.any(|piece| piece.is_some_and(|piece| on_piece(&piece).is_break()));
            if interrupted {
                generation.interrupt();
            }
        }
        Ok(std::mem::take(&mut generation.reply))
    }

    pub(crate) fn context(&self) -> usize {
        self.engine.facts().plan.context
    }

    /// `field` is the request's name for the messages.
    pub(crate) fn job(&self, conversation: &Conversation, settings: Settings, field: &str) -> Result<Job> {
        if conversation.messages.is_empty() {
            return Err(Error::invalid(field, "must not be empty"));
        }
        let prompt = self.chat.prompt(conversation).map_err(|error| self.refusal(error, field))?;
        Ok(Job { prompts: vec![prompt.tokens], branch_points: prompt.branch_points, rules: prompt.rules, settings })
    }

    /// Blames the field that the error is about, which is `text_field` unless it says otherwise.
    pub(crate) fn refusal(&self, error: verbatim_chat::Error, text_field: &str) -> Error {
        let field = match error {
            verbatim_chat::Error::TooLong { tokens } => {
                return Error::TooLong { prompt: tokens, context: self.context() };
            }
            verbatim_chat::Error::ReservedArgument(_) => "chat_template_kwargs",
            verbatim_chat::Error::Format(_) => "response_format",
            verbatim_chat::Error::Tool { .. } => "tools",
            verbatim_chat::Error::ToolChoice(_) => "tool_choice",
            _ => text_field,
        };
        Error::invalid(field, error)
    }

    pub(crate) fn note_ignored(&self, field: &str) {
        let field: String = field.chars().take(64).collect();
        let mut seen = self.ignored_fields.lock().unwrap_or_else(PoisonError::into_inner);
        if seen.len() < MAX_IGNORED_FIELDS && seen.insert(field.clone()) {
            tracing::info!("ignoring the request field {field:?}");
        }
    }
}

/// The engine's form of what enforces `rules`, or `None` if they leave the reply free.
pub fn constraint(chat: &Chat, rules: &Rules) -> verbatim_chat::Result<Option<Box<dyn Constraint>>> {
    Ok(chat.guide(rules)?.map(|guide| Box::new(Guided(guide)) as Box<dyn Constraint>))
}

struct Guided(Guide);

impl Constraint for Guided {
    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(Self(self.0.clone()))
    }

    fn allowed(&mut self) -> Result<Option<Arc<[u32]>>, String> {
        self.0.allowed()
    }

    fn consume(&mut self, token: u32) -> Result<(), String> {
        self.0.consume(token)
    }

    fn roll_back(&mut self, tokens: usize) -> Result<(), String> {
        self.0.roll_back(tokens)
    }

    fn forced(&mut self) -> Vec<u32> {
        self.0.forced()
    }
}
