//! Results kept between runs. Losing them costs time and nothing else, so errors here are ignored.

use std::path::PathBuf;
use std::{env, fs};

use etcetera::BaseStrategy;

use crate::digest;

/// `$VERBATIM_CACHE`, or `verbatim` in the user's cache folder.
fn folder() -> Option<PathBuf> {
    match env::var_os("VERBATIM_CACHE") {
        Some(folder) if !folder.is_empty() => Some(folder.into()),
        _ => Some(etcetera::choose_base_strategy().ok()?.cache_dir().join("verbatim")),
    }
}

/// For compiled GPU kernels.
#[allow(dead_code)]
pub fn kernels() -> Option<PathBuf> {
    Some(folder()?.join("kernels-v1"))
}

pub fn digests() -> Option<PathBuf> {
    Some(folder()?.join("digests"))
}

/// An empty file that says that the row check passed. A failure is never remembered.
pub struct RowCheckMark(Option<PathBuf>);

impl RowCheckMark {
    /// The mark holds for one build of this program, and for everything that `circumstances` names.
    pub fn new(circumstances: &str) -> Self {
        let name = digest::sha256([circumstances, env!("VERBATIM_BUILD")]);
        Self(folder().map(|folder| folder.join("row-checks-1").join(name)))
    }

    pub fn is_set(&self) -> bool {
        self.0.as_ref().is_some_and(|path| path.is_file())
    }

    pub fn set(&self) {
        if let Some(path) = &self.0 {
            let _ = path.parent().map(fs::create_dir_all);
            let _ = fs::write(path, []);
        }
    }
}
