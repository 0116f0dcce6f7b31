use std::io;
use std::path::{Path, PathBuf};

/// Why a checkpoint could not be fetched, read or written.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
    /// A file or folder that does not hold what its name promises.
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: String },
    /// A missing, invalid or unsupported setting. `cause` reads on from the key.
    #[error("{file}: {key} {cause}")]
    Setting { file: String, key: String, cause: String },
    /// A missing, extra or misshapen tensor. `cause` reads on from the name.
    #[error("tensor {name} {cause}")]
    Tensor { name: String, cause: String },
    #[error("the checkpoint is already quantised, and only float weights can be quantised")]
    AlreadyQuantized,
    #[error("cannot quantise: {0}")]
    Quantization(String),
    #[error("stopped before it was complete, and nothing was written")]
    Stopped,
    #[error("cannot fetch {model}: {cause}")]
    Hub { model: String, cause: String },
    #[error("cannot remove {model}: {cause}")]
    Removal { model: String, cause: String },
    #[error(transparent)]
    Program(#[from] verbatim_program::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn file(path: &Path, cause: impl Into<String>) -> Self {
        Self::File { path: path.to_owned(), cause: cause.into() }
    }

    pub(crate) fn tensor(name: &str, cause: impl Into<String>) -> Self {
        Self::Tensor { name: name.escape_debug().to_string(), cause: cause.into() }
    }
}

/// Adds the path to an I/O error, and explains a dangling link.
pub(crate) trait At<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|cause| match path.read_link() {
            Ok(target) if cause.kind() == io::ErrorKind::NotFound => {
                Error::file(path, format!("it is a link to {}, which does not exist", target.display()))
            }
            _ => Error::Io { path: path.to_owned(), cause },
        })
    }
}
