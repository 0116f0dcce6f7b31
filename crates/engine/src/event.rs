//! What the engine tells a caller about a request that it has taken.

use verbatim_program::NoPick;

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

/// A token with its logprob, which is raw unless the request asks otherwise: before temperature, penalties and masks.
#[derive(Debug, Clone, PartialEq)]
pub struct Scored {
    pub token: u32,
    pub logprob: f32,
    /// Likeliest first, or else the tokens that the request lists.
    pub top: Vec<(u32, f32)>,
    /// Whether a draft had proposed it. Unlike the other fields, this may depend on timing.
    pub drafted: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Finish {
    /// The last token is one of [`Request::end_tokens`](crate::Request::end_tokens).
    EndToken,
    /// `max_tokens`, or the end of the context.
    Length,
    /// By [`Ticket::stop`](crate::Ticket::stop), or by dropping the ticket.
    Stopped,
    /// By [`Engine::abort_all`](crate::Engine::abort_all).
    Aborted,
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
    /// The device failed, or the engine or a constraint panicked.
    #[error("the engine failed: {0}")]
    Engine(String),
    /// One of the model's ranks failed, hung or went away.
    #[error("the model has lost a rank: {0}")]
    Rank(String),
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
