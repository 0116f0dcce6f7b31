//! A hidden folder in which a checkpoint is written, until it is complete and moves to its place.

use std::fs::{self, File};
use std::io;
use std::path::{self, Path, PathBuf};

use tempfile::TempDir;

use crate::error::At;
use crate::files::CONFIG;
use crate::{Error, ModelFiles, Result};

const PREFIX: &str = ".verbatim-partial-";
/// The folder that is filled. A temporary folder is private; one made inside it has the user's usual permissions.
const CONTENTS: &str = "model";

/// Fails unless a checkpoint can be written to the folder `out`, which must be absent or empty.
/// It removes what killed runs left in `out` and beside it, and changes nothing else.
pub fn check_destination(out: &Path) -> Result<()> {
    let out = path::absolute(out).at(out)?;
    out.ancestors().take(2).for_each(remove_abandoned);
    check_vacant(&out, None)?;
    let nearest = out.ancestors().find(|place| place.symlink_metadata().is_ok()).unwrap_or(&out);
    // The library's own error would name the temporary file.
    tempfile::tempfile_in(nearest).map(drop).map_err(|error| io::Error::from(error.kind())).at(nearest)
}

/// Dropping it removes the folder. Its lock tells other runs that it is in use, and ends with the process.
pub(crate) struct Staging {
    // Closed before the folder is removed, which NFS requires.
    _lock: File,
    scratch: TempDir,
    out: PathBuf,
}

impl Staging {
    /// Makes one beside `out`, or inside it if it exists: it may then be a mount point, which nothing can be renamed to.
    pub fn new(out: &Path) -> Result<Self> {
        check_destination(out)?;
        let out = path::absolute(out).at(out)?;
        let parent = out.parent().filter(|_| !out.is_dir()).unwrap_or(&out);
        fs::create_dir_all(parent).at(parent)?;
        let scratch = tempfile::Builder::new().prefix(PREFIX).tempdir_in(parent).at(parent)?;
        let lock = open_lock(scratch.path()).at(scratch.path())?;
        // Where this fails for want of locks, so does every other run's attempt, and nothing is taken for abandoned.
        let _ = lock.lock();
        let staging = Self { _lock: lock, scratch, out };
        fs::create_dir(staging.folder()).at(&staging.folder())?;
        Ok(staging)
    }

    pub fn folder(&self) -> PathBuf {
        self.scratch.path().join(CONTENTS)
    }

    /// Flushes the files to the disk, and moves them to their place.
    pub fn finish(self) -> Result<()> {
        let (folder, out) = (self.folder(), &self.out);
        for path in ModelFiles::open(&folder)?.names().iter().map(|name| folder.join(name)) {
            File::open(&path).and_then(|file| file.sync_all()).at(&path)?;
        }
        if !self.scratch.path().starts_with(out) {
            return fs::rename(&folder, out).at(out);
        }
        check_vacant(out, Some(self.scratch.path()))?;
        let mut entries = fs::read_dir(&folder).and_then(Iterator::collect::<io::Result<Vec<_>>>).at(&folder)?;
        // Without its config a folder is no model.
        entries.sort_by_key(|entry| entry.file_name() == CONFIG);
        entries.iter().try_for_each(|entry| fs::rename(entry.path(), out.join(entry.file_name())).at(out))
    }
}

/// Fails if `out` exists and is anything but a folder that holds nothing, `own` aside.
fn check_vacant(out: &Path, own: Option<&Path>) -> Result<()> {
    if out.symlink_metadata().is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
        return Ok(());
    }
    for entry in fs::read_dir(out).at(out)? {
        let entry = entry.at(out)?;
        // The root of a fresh disk has a `lost+found`.
        if Some(entry.path().as_path()) != own && entry.file_name() != "lost+found" {
            return Err(Error::file(out, format!("already exists and is not empty: it holds {:?}", entry.file_name())));
        }
    }
    Ok(())
}

fn remove_abandoned(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(PREFIX) && is_abandoned(&entry.path()) {
            // It may be another user's, and is then left.
            let _ = fs::remove_dir_all(entry.path());
        }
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
        let stage = |name: &str| Staging::new(&parent.path().join(name)).unwrap();
        let (first, second) = (stage("first"), stage("second"));
        assert!(!left.exists() && first.folder().is_dir() && second.folder().is_dir());
        drop((first, second));
        let names: Vec<_> = fs::read_dir(&parent).unwrap().map(|entry| entry.unwrap().path()).collect();
        assert_eq!(names, [unrelated]);
    }
}
