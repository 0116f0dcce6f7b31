//! What a caller asks of the engine, and what it is told.

use std::sync::Arc;

use verbatim_program::{NoPick, Sampler};

use crate::prompt::Prompt;

/// Token ids in. The reply's tokens and logprobs depend only on the fields from `prompt` to `constraint`.
pub struct Request {
    pub prompt: Prompt,
    /// Choice `i` samples with [`Sampler::choice`] plus `i`.
    pub sampler: Sampler,
    pub penalties: Penalties,
    /// Added to these tokens' logits. Requests that have the same bias can share it.
    pub logit_bias: Arc<[(u32, f32)]>,
    /// How many replies to sample from one prefill.
    pub choices: usize,
    /// `None` runs to the end of the context, and 0 only reads the prompt.
    pub max_tokens: Option<usize>,
    /// Tokens that end a choice, and are reported as its last. Empty to ignore the end of sequence.
    pub end_tokens: Vec<u32>,
    pub constraint: Option<Box<dyn Constraint>>,
    /// How many of the likeliest tokens to report with each generated one.
    pub top_logprobs: usize,
    /// Scores each prompt token after the first, with this many of the likeliest tokens. It does not read the cache.
    pub prompt_logprobs: Option<usize>,
    /// Prompt lengths from which a later request may go another way: the end of the system block, the start of the last
    /// user message and of the generation prompt. Recurrent and sliding state is saved there. Any order.
    pub snapshots: Vec<usize>,
    pub drafts: bool,
    pub read_cache: bool,
}

impl Request {
    /// One greedy choice with no limit, using drafts and the cache.
    pub fn new(prompt: impl Into<Prompt>) -> Self {
        Self {
            prompt: prompt.into(),
            sampler: Sampler::GREEDY,
            penalties: Penalties::NONE,
            logit_bias: Arc::default(),
            choices: 1,
            max_tokens: None,
            end_tokens: Vec::new(),
            constraint: None,
            top_logprobs: 0,
            prompt_logprobs: None,
            snapshots: Vec::new(),
            drafts: true,
            read_cache: true,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Penalties {
    /// Divides the positive logits, and multiplies the others, of tokens in the prompt or the reply. 1 is off.
    pub repetition: f32,
    /// Subtracted from the logits of tokens in the reply.
    pub presence: f32,
    /// Subtracted once for each time that a token is in the reply.
    pub frequency: f32,
}

impl Penalties {
    pub const NONE: Self = Self { repetition: 1.0, presence: 0.0, frequency: 0.0 };
}

/// Limits a reply's tokens, as a grammar does. Its answers must depend only on the tokens that it has consumed.
///
/// It runs on the engine thread, so its work must be bounded. An error or a panic fails only its own choice.
pub trait Constraint: Send {
    /// An independent copy, for another choice.
    fn fork(&self) -> Box<dyn Constraint>;

    /// The tokens that may come next, as [`Pick::allowed`](verbatim_program::Pick::allowed); `None` allows all. To end
    /// the reply, allow only end tokens.
    fn allowed(&mut self) -> Result<Option<Arc<[u32]>>, String>;

    /// Consumes a token that [`allowed`](Self::allowed) has allowed, which may be a draft. Never an end token.
    fn consume(&mut self, token: u32) -> Result<(), String>;

    /// Forgets the last `tokens` consumed, at least one.
    fn roll_back(&mut self, tokens: usize) -> Result<(), String>;

    /// Tokens that are likely to be the only way on. They become drafts, so a wrong guess costs only time.
    fn forced(&mut self) -> Vec<u32> {
        Vec::new()
    }
}

/// Receives a request's events on the engine thread, so it must not block. It is dropped after the last one.
pub type Sink = Box<dyn FnMut(Event) + Send>;

/// `Started` comes first, then all `PromptScores`, then the choices' tokens. Each choice ends with exactly one
/// `Finished`, whatever happens; a request that ends while it waits has no other event.
#[derive(Debug, Clone, PartialEq)]
pub enum Event {
    Started {
        /// Prompt tokens taken from the cache.
        cached_tokens: usize,
    },
    /// The next run of prompt tokens, beginning with the prompt's second.
    PromptScores(Vec<Scored>),
    /// What one step added to a choice.
    Tokens {
        choice: usize,
        tokens: Vec<Scored>,
    },
    Finished {
        choice: usize,
        reason: Finish,
        drafts: DraftCounts,
    },
}

/// A token with its raw logprob: before temperature, penalties and masks.
#[derive(Debug, Clone, PartialEq)]
pub struct Scored {
    pub token: u32,
    pub logprob: f32,
    /// Likeliest first.
    pub top: Vec<(u32, f32)>,
    /// Whether a draft had proposed it. Unlike the other fields, this may depend on timing.
    pub drafted: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Finish {
    /// The last token is one of [`Request::end_tokens`].
    EndToken,
    /// `max_tokens`, or the end of the context.
    Length,
    /// By [`Ticket::stop`](crate::Ticket::stop), or by dropping the ticket.
    Stopped,
    Failed(Failure),
}

/// Why a choice could not go on, and whose fault that is.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Failure {
    /// That no token is allowed is the fault of the request, and a non-finite logit that of the model.
    #[error(transparent)]
    NoPick(#[from] NoPick),
    /// The request's own fault: sent again, it would fail at the same token.
    #[error("the output constraint failed: {0}")]
    Constraint(String),
    #[error("the engine was shut down")]
    ShutDown,
    /// The device failed, or the engine did.
    #[error("the engine stopped: {0}")]
    Engine(String),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct DraftCounts {
    /// Steps that verified at least one draft.
    pub rounds: u64,
    pub drafted: u64,
    pub accepted: u64,
}

impl std::ops::AddAssign for DraftCounts {
    fn add_assign(&mut self, other: Self) {
        self.rounds += other.rounds;
        self.drafted += other.drafted;
        self.accepted += other.accepted;
    }
}

/// Why a request was not taken. Nothing ran and nothing was evicted.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Refusal {
    /// `field` has the name that the OpenAI API gives it.
    #[error("{field} {problem}")]
    Invalid { field: &'static str, problem: String },
    /// The prompt leaves no room for a token. A `max_tokens` that passes the context is not refused: the reply ends
    /// there, with [`Finish::Length`].
    #[error("the prompt has {prompt} tokens, and the context holds {context} with the reply")]
    TooLong { prompt: usize, context: usize },
    #[error("{waiting} requests are already waiting")]
    QueueFull { waiting: usize },
    #[error("the engine is shutting down")]
    ShuttingDown,
    #[error("the engine stopped: {0}")]
    Dead(String),
}
