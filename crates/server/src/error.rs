//! Why a request gets no reply, and with which status.

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Request(#[from] verbatim_core::Error),
    /// By HTTP's rules, before any API saw the request.
    #[error("{problem}")]
    Rejected { status: u16, problem: String },
}

impl Error {
    pub(crate) fn invalid(field: impl Into<String>, problem: impl ToString) -> Self {
        verbatim_core::Error::invalid(field, problem).into()
    }

    pub(crate) fn rejected(status: u16, problem: impl Into<String>) -> Self {
        Self::Rejected { status, problem: problem.into() }
    }

    pub(crate) fn busy(cause: impl Into<String>) -> Self {
        verbatim_core::Error::Busy(cause.into()).into()
    }

    pub(crate) fn internal(what: &str) -> Self {
        verbatim_core::Error::Failed(format!("internal error: {what}")).into()
    }

    pub(crate) fn is_too_long(&self) -> bool {
        matches!(self, Self::Request(verbatim_core::Error::TooLong { .. }))
    }

    /// The field of the request that is at fault, if one is.
    pub(crate) fn field(&self) -> Option<&str> {
        match self {
            Self::Request(error) => error.field(),
            Self::Rejected { .. } => None,
        }
    }

    pub fn status(&self) -> u16 {
        use verbatim_core::Error::{Busy, Failed, Invalid, TooLong, Unavailable, UnknownModel};
        match self {
            Self::Request(Invalid { .. } | TooLong { .. }) => 400,
            Self::Request(UnknownModel(_)) => 404,
            Self::Request(Busy(_)) => 429,
            Self::Request(Failed(_)) => 500,
            Self::Request(Unavailable(_)) => 503,
            Self::Rejected { status, .. } => *status,
        }
    }
}
