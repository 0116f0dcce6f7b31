use serde::{Deserialize, Serialize};

/// Why a program could not be built, loaded or run.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Error {
    /// Shapes that do not fit together.
    #[error("invalid model: {0}")]
    InvalidProgram(String),
    /// A valid program that this back end has no kernel for.
    #[error("unsupported: {0}")]
    Unsupported(String),
    #[error("cannot read tensor {name}: {cause}")]
    Read { name: String, cause: String },
    /// A step outside the executor's limits. Nothing ran, and the executor is still usable.
    #[error("invalid step: {0}")]
    InvalidStep(String),
    #[error("out of memory: {0}")]
    OutOfMemory(String),
    /// The machine has no device of this kind, so there is nothing for its user to mend.
    #[error("{0}")]
    NoDevice(String),
    /// The device or its compiler failed. The executor is no longer usable.
    #[error("{0}")]
    Device(String),
    /// Ranks cannot meet, or one has failed, hung or gone. Their executors are no longer usable.
    #[error("{0}")]
    Rank(String),
}

pub type Result<T> = std::result::Result<T, Error>;
