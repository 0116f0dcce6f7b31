//! Results kept between runs. Losing them costs time and nothing else, so errors here are ignored.

use std::fs;
use std::path::{Path, PathBuf};

use verbatim_core::RecordedAdapter;
use verbatim_host::cache_folder;

use crate::digest::{self, TextDigests};

pub fn digests() -> Option<PathBuf> {
    Some(cache_folder()?.join("digests"))
}

/// Links to the folders or files on this machine from which one model has been loaded. A receipt holds only a folder's last name,
/// and this is how `replay` finds the rest.
pub struct ModelFolders(Option<PathBuf>);

impl ModelFolders {
    pub fn new(name: &str, weights_digest: &str, text_digests: &TextDigests) -> Self {
        let model = digest::sha256([serde_json::json!([name, weights_digest, text_digests]).to_string()]);
        Self(cache_folder().map(|folder| folder.join("folders-1").join(model)))
    }

    pub fn of_adapter(adapter: &RecordedAdapter) -> Self {
        Self::new(&adapter.name, &adapter.digest, &TextDigests::new())
    }

    /// `model` is an absolute path.
    pub fn add(&self, model: &Path) {
        if let Some(links) = &self.0 {
            let _ = fs::create_dir_all(links);
            let _ =
                std::os::unix::fs::symlink(model, links.join(digest::sha256([model.as_os_str().as_encoded_bytes()])));
        }
    }

    /// The folder that was added last, of those that are still there.
    pub fn find(&self) -> Option<PathBuf> {
        let links = fs::read_dir(self.0.as_ref()?).ok()?.flatten().filter(|link| link.path().exists());
        fs::read_link(links.max_by_key(|link| link.metadata().and_then(|link| link.modified()).ok())?.path()).ok()
    }
}

/// An empty file that says that the row check passed. A failure is never remembered.
pub struct RowCheckMark(Option<PathBuf>);

impl RowCheckMark {
    /// The mark holds for one build of this program, and for everything that `circumstances` names.
    pub fn new(circumstances: &str) -> Self {
        let name = digest::sha256([circumstances, env!("VERBATIM_BUILD")]);
        Self(cache_folder().map(|folder| folder.join("row-checks-1").join(name)))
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
