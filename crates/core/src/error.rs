//! Why a request has no reply.

use verbatim_engine::Refusal;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a request has no reply. The first three kinds are the request's own fault, so sending it again cannot help.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// `field` has the name that OpenAI's API gives it. A grammar may also turn out to be invalid during the reply.
    #[error("{field}: {problem}")]
    Invalid { field: String, problem: String },
    /// The prompt leaves no room for a reply. `index` says which one, if the request lists several.
    #[error(
        "This model's maximum context length is {context} tokens, including the reply. However, {} has {prompt} tokens.",
        index.map_or_else(|| "the prompt".to_owned(), |index| format!("prompt[{index}]"))
    )]
    TooLong { prompt: usize, context: usize, index: Option<usize> },
    /// The start of a name that is neither the model's nor an adapter's.
    #[error("there is no model or adapter named {0:?}")]
    UnknownModel(String),
    /// Other requests hold what this one needs, so it may be sent again shortly.
    #[error("the server is busy: {0}")]
    Busy(String),
    /// The service takes no more requests, or was shut down during this one.
    #[error("{0}")]
    Unavailable(String),
    /// The model or the device failed, after the request was taken.
    #[error("{0}")]
    Failed(String),
}

impl Error {
    pub fn invalid(field: impl Into<String>, problem: impl ToString) -> Self {
        Self::Invalid { field: field.into(), problem: problem.to_string() }
    }

    pub fn unknown_model(name: &str) -> Self {
        const QUOTED_CHARACTERS: usize = 128;
        Self::UnknownModel(name.chars().take(QUOTED_CHARACTERS).collect())
    }

    /// The field of the request that is at fault, if one is.
    pub fn field(&self) -> Option<&str> {
        match self {
            Self::Invalid { field, .. } => Some(field),
            Self::UnknownModel(_) => Some("model"),
            Self::TooLong { .. } | Self::Busy(_) | Self::Unavailable(_) | Self::Failed(_) => None,
        }
    }

    /// Says which of a request's `count` prompts is at fault, unless there is only one.
    pub(crate) fn of_prompt(self, index: usize, count: usize) -> Self {
        match self {
            Self::Invalid { field, problem } if count > 1 => Self::invalid(format!("{field}[{index}]"), problem),
            Self::TooLong { prompt, context, .. } if count > 1 => Self::TooLong { prompt, context, index: Some(index) },
            other => other,
        }
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Invalid { field, problem } => Self::invalid(field, problem),
            Refusal::TooLong { prompt, context } => Self::TooLong { prompt, context, index: None },
            Refusal::QueueFull { .. } => Self::Busy(refusal.to_string()),
            Refusal::Suspended | Refusal::ShuttingDown | Refusal::Dead(_) => Self::Unavailable(refusal.to_string()),
        }
    }
}
