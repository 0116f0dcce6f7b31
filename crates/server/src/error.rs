pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("{field}: {problem}")]
    Invalid { field: String, problem: String },
    #[error(
        "This model's maximum context length is {context} tokens, including the reply. However, the prompt has \
         {prompt} tokens."
    )]
    TooLong { prompt: usize, context: usize },
    #[error("the server is busy: {0}")]
    Busy(String),
    #[error("{0}")]
    Unavailable(String),
    /// After the request was taken.
    #[error("{0}")]
    Failed(String),
    /// By HTTP's rules, before any API saw the request.
    #[error("{problem}")]
    Rejected { status: u16, problem: String },
}

impl Error {
    pub(crate) fn invalid(field: impl Into<String>, problem: impl ToString) -> Self {
        Self::Invalid { field: field.into(), problem: problem.to_string() }
    }

    pub(crate) fn rejected(status: u16, problem: impl Into<String>) -> Self {
        Self::Rejected { status, problem: problem.into() }
    }

    pub(crate) fn status(&self) -> u16 {
        match self {
            Self::Invalid { .. } | Self::TooLong { .. } => 400,
            Self::Busy(_) => 429,
            Self::Failed(_) => 500,
            Self::Unavailable(_) => 503,
            Self::Rejected { status, .. } => *status,
        }
    }
}

impl From<verbatim_core::Error> for Error {
    fn from(error: verbatim_core::Error) -> Self {
        match error {
            verbatim_core::Error::Invalid { field, problem } => Self::Invalid { field, problem },
            verbatim_core::Error::TooLong { prompt, context, .. } => Self::TooLong { prompt, context },
            verbatim_core::Error::Busy(problem) => Self::Busy(problem),
            verbatim_core::Error::Unavailable(problem) => Self::Unavailable(problem),
            verbatim_core::Error::Failed(problem) => Self::Failed(problem),
        }
    }
}
