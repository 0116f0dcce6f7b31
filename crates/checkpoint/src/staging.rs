//! A hidden folder in which a checkpoint is written, until it is complete and takes its name.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::Result;
use crate::error::At;

const PREFIX: &str = ".verbatim-partial-";
/// The folder that is filled. A temporary folder is private; one made inside it has the user's usual permissions.
const CONTENTS: &str = "model";

/// Dropping it removes the folder. Its lock tells other runs that it is in use, and ends with the process.
pub(crate) struct Staging {
    // Closed before the folder is removed, which NFS requires.
    _lock: File,
    scratch: TempDir,
}

impl Staging {
    /// Makes one in `parent`, after removing those that killed runs left there.
    pub fn new(parent: &Path) -> Result<Self> {
        fs::create_dir_all(parent).at(parent)?;
        for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
            if entry.file_name().to_string_lossy().starts_with(PREFIX) && is_abandoned(&entry.path()) {
                // It may be another user's, and is then left.
                let _ = fs::remove_dir_all(entry.path());
            }
        }
        let scratch = tempfile::Builder::new().prefix(PREFIX).tempdir_in(parent).at(parent)?;
        let lock = open_lock(scratch.path()).at(scratch.path())?;
        // Where this fails for want of locks, so does every other run's attempt, and nothing is taken for abandoned.
        let _ = lock.lock();
        let staging = Self { _lock: lock, scratch };
        fs::create_dir(staging.folder()).at(&staging.folder())?;
        Ok(staging)
    }

    pub fn folder(&self) -> PathBuf {
        self.scratch.path().join(CONTENTS)
    }
}

fn open_lock(scratch: &Path) -> io::Result<File> {
    File::options().create(true).append(true).open(scratch.join("lock"))
}

/// A run makes the inner folder only once it holds the lock.
fn is_abandoned(scratch: &Path) -> bool {
    !scratch.is_symlink()
        && scratch.join(CONTENTS).is_dir()
        && open_lock(scratch).is_ok_and(|lock| lock.try_lock().is_ok())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::Staging;

    #[test]
    fn what_a_killed_run_left_is_removed_and_what_a_live_one_has_is_not() {
        let parent = tempfile::tempdir().unwrap();
        let (left, unrelated) = (parent.path().join(".verbatim-partial-x"), parent.path().join(".other"));
        for folder in [&left, &unrelated] {
            fs::create_dir_all(folder.join("model")).unwrap();
            fs::write(folder.join("model/model.safetensors"), "half").unwrap();
        }
        let (first, second) = (Staging::new(parent.path()).unwrap(), Staging::new(parent.path()).unwrap());
        assert!(!left.exists() && first.folder().is_dir() && second.folder().is_dir());
        drop((first, second));
        let names: Vec<_> = fs::read_dir(&parent).unwrap().map(|entry| entry.unwrap().path()).collect();
        assert_eq!(names, [unrelated]);
    }
}
