//! The library's error.

use std::{fmt, io};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model could not be loaded, or a conversation has no reply. Its message names the cause in full.
///
/// ```
/// use verbatim::{ErrorKind, Model, Options};
///
/// let error = Model::load("./no/such/folder", &Options::default()).err().unwrap();
/// assert_eq!(error.kind(), ErrorKind::Checkpoint);
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    field: Option<String>,
    message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The back end that was asked for cannot be used.
    Device,
    /// The model's files, or its drafter's, cannot be found, fetched or understood.
    Checkpoint,
    /// The model cannot start with these options, most often for lack of memory.
    Start,
    /// The conversation or the settings are wrong. [`Error::field`] says where.
    InvalidRequest,
    /// The prompt has `prompt` tokens, and with its reply must fit in `context`.
    TooLong { prompt: usize, context: usize },
    /// Other requests hold what this one needs, so it may be sent again shortly.
    Busy,
    /// The model takes no more requests.
    Unavailable,
    /// The model or the device failed during the reply.
    Failed,
    /// Of the caller's own input or output, passed on with `?`.
    Io(io::ErrorKind),
}

impl Error {
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The setting that is at fault, under the name that it has in the HTTP API.
    pub fn field(&self) -> Option<&str> {
        self.field.as_deref()
    }

    pub(crate) fn about(self, subject: &str) -> Self {
        Self { message: format!("{subject}: {}", self.message), ..self }
    }
}

impl ErrorKind {
    /// An error of this kind, whose message is the whole chain of `cause`.
    pub(crate) fn of(self, cause: anyhow::Error) -> Error {
        Error { kind: self, field: None, message: format!("{cause:#}") }
    }
}

impl From<verbatim_core::Error> for Error {
    fn from(error: verbatim_core::Error) -> Self {
        let kind = match error {
            verbatim_core::Error::Invalid { .. } | verbatim_core::Error::UnknownModel(_) => ErrorKind::InvalidRequest,
            verbatim_core::Error::TooLong { prompt, context, .. } => ErrorKind::TooLong { prompt, context },
            verbatim_core::Error::Busy(_) => ErrorKind::Busy,
            verbatim_core::Error::Unavailable(_) => ErrorKind::Unavailable,
            verbatim_core::Error::Failed(_) => ErrorKind::Failed,
        };
        Self { kind, field: error.field().map(str::to_owned), message: error.to_string() }
    }
}

impl From<verbatim_server::Error> for Error {
    fn from(error: verbatim_server::Error) -> Self {
        match error {
            verbatim_server::Error::Request(error) => error.into(),
            other if other.status() < 500 => ErrorKind::InvalidRequest.of(other.into()),
            other => ErrorKind::Failed.of(other.into()),
        }
    }
}

impl From<verbatim_image::Error> for Error {
    fn from(error: verbatim_image::Error) -> Self {
        ErrorKind::InvalidRequest.of(error.into())
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        ErrorKind::Io(error.kind()).of(error.into())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

/// The message comes first, because this is what a `main` that returns the error prints.
impl fmt::Debug for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} ({:?})", self.message, self.kind)
    }
}

impl std::error::Error for Error {}
