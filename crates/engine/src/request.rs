//! What a caller asks of the engine, and why it may be refused.

use std::sync::Arc;

use verbatim_program::Sampler;

use crate::adapters::LoadedAdapter;
use crate::prompt::Prompt;

/// Token ids in. The reply's tokens and logprobs depend only on the fields from `prompt` to `constraint`.
pub struct Request {
    pub prompt: Prompt,
    /// Its rows differ from any other adapter's, so the engine keeps their cached state apart.
    pub adapter: Option<LoadedAdapter>,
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
    pub bans: Bans,
    /// Whether generated tokens have [processed](verbatim_program::Pick::processed) logprobs. A prompt's are raw.
    pub processed_logprobs: bool,
    pub constraint: Option<Box<dyn Constraint>>,
    /// How many of the likeliest tokens to report with each generated one.
    pub top_logprobs: usize,
    /// The tokens to report in their place.
    pub listed_tokens: Option<Arc<[u32]>>,
    /// Scores each prompt token after the first, with this many of the likeliest tokens.
    pub prompt_logprobs: Option<usize>,
    /// Prompt lengths from which a later request may go another way: the end of the system block, the start of the last
    /// user message and of the generation prompt. Recurrent and sliding state is saved there. Any order.
    pub snapshots: Vec<usize>,
    /// Whether drafts may be used, and cached state and scores. Neither changes a bit of the reply.
    pub drafts: bool,
    pub read_cache: bool,
}

impl Request {
    /// One greedy choice with no limit, using drafts and the cache.
    pub fn new(prompt: impl Into<Prompt>) -> Self {
        Self {
            prompt: prompt.into(),
            adapter: None,
            sampler: Sampler::GREEDY,
            penalties: Penalties::NONE,
            logit_bias: Arc::default(),
            choices: 1,
            max_tokens: None,
            end_tokens: Vec::new(),
            bans: Bans::default(),
            processed_logprobs: false,
            constraint: None,
            top_logprobs: 0,
            listed_tokens: None,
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

/// Tokens that a reply may not have. The default bans none.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Bans {
    /// No end token is picked until the reply has this many others.
    pub min_tokens: usize,
    /// Unless it is empty, no token but these is picked.
    pub allowed_tokens: Arc<[u32]>,
    /// The last token of each is not picked where the reply ends with the rest.
    pub sequences: Arc<[Vec<u32>]>,
}

/// Limits a reply's tokens, as a grammar does.
///
/// Its answers, errors included, must depend only on the tokens that it has consumed. It runs on a thread of its own, so
/// a slow one holds up only its own choice, and an error or a panic fails only that choice.
pub trait Constraint: Send {
    /// An independent copy that has consumed the same tokens. Each choice has one, and drafts are tried on one.
    fn fork(&self) -> Box<dyn Constraint>;

    /// The tokens that may come next, as [`Pick::allowed`](verbatim_program::Pick::allowed); `None` allows all. To end
    /// the reply, allow only end tokens.
    fn allowed(&mut self) -> Result<Option<Arc<[u32]>>, String>;

    /// Consumes a token that [`allowed`](Self::allowed) allows, whether or not it was asked. Never an end token.
    fn consume(&mut self, token: u32) -> Result<(), String>;

    /// Tokens that are likely to be the only way on. They become drafts, so a wrong guess costs only time.
    fn forced(&mut self) -> Vec<u32> {
        Vec::new()
    }

    /// Whether drafts are worth the [`fork`](Self::fork) that each round of them takes.
    fn takes_drafts(&self) -> bool {
        true
    }
}

/// Why a request was not taken. Nothing ran and nothing was evicted.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Refusal {
    /// `field` has the name that the OpenAI API gives it.
    #[error("{field} {problem}")]
    Invalid { field: &'static str, problem: String },
    /// The prompt leaves no room for a token. A `max_tokens` that passes the context is not refused: the reply ends
    /// there, with [`Finish::Length`](crate::Finish::Length).
    #[error("the prompt has {prompt} tokens, and the context holds {context} with the reply")]
    TooLong { prompt: usize, context: usize },
    #[error("{waiting} replies are already waiting")]
    QueueFull { waiting: usize },
    #[error("the engine is asleep")]
    Suspended,
    #[error("the engine is shutting down")]
    ShuttingDown,
    #[error("the engine stopped: {0}")]
    Dead(String),
}
