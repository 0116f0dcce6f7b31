//! The cache layout that Hugging Face's tools share:
//! `models--OWNER--NAME/{blobs/HASH, snapshots/COMMIT/FILE, refs/REVISION}`, with each file a link to its blob.
//! An empty `.no_exist/COMMIT/FILE` says that the commit has no such file.
//!
//! Every part of a path here has been checked, so nothing that a user or a hub says can lead outside the cache.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use crate::error::At;
use crate::{ModelFiles, Result};

pub(super) struct Repository {
    /// `owner/name`.
    pub id: String,
    pub revision: String,
    folder: PathBuf,
    locks: PathBuf,
}

pub(super) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
}

fn is_word(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    !text.is_empty() && !text.starts_with('.') && text.bytes().all(is_allowed)
}

impl Repository {
    pub fn parse(cache: &Path, model: &str) -> Option<Self> {
        let (id, revision) = model.split_once('@').unwrap_or((model, "main"));
        let (owner, name) = id.split_once('/')?;
        let is_valid = is_word(owner) && is_word(name) && !id.contains("--") && revision.split('/').all(is_word);
        let folder = format!("models--{owner}--{name}");
        is_valid.then(|| Self {
            id: id.to_owned(),
            revision: revision.to_owned(),
            folder: cache.join(&folder),
            locks: cache.join(".locks").join(&folder),
        })
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn blob(&self, hash: &str) -> PathBuf {
        self.folder.join("blobs").join(hash)
    }

    fn reference(&self) -> PathBuf {
        self.folder.join("refs").join(&self.revision)
    }

    pub fn files(&self, commit: &str) -> Result<ModelFiles> {
        Ok(ModelFiles::open(&self.snapshot(commit))?.at_commit(commit))
    }

    /// Where the revision was last found. Its snapshot may be incomplete.
    pub fn cached_commit(&self) -> Option<String> {
        let commit = fs::read_to_string(self.reference()).unwrap_or_else(|_| self.revision.clone());
        is_hex(commit.trim(), 40).then(|| commit.trim().to_owned())
    }

    /// Says where a usable copy was looked for.
    pub fn describe_miss(&self) -> String {
        match self.cached_commit().map(|commit| self.snapshot(&commit)).filter(|snapshot| snapshot.is_dir()) {
            Some(snapshot) => format!("{} lacks the config or some of the weights", snapshot.display()),
            None => format!("{} holds no copy of revision {}", self.folder.display(), self.revision),
        }
    }

    fn absence(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(name)
    }

    /// Whether the file `name` is in the snapshot, or is known not to exist.
    pub fn accounts_for(&self, commit: &str, name: &str) -> bool {
        self.snapshot(commit).join(name).exists() || self.absence(commit, name).is_file()
    }

    /// A note that cannot be written costs only a request at the next start.
    pub fn note_absent(&self, commit: &str, name: &str) {
        let path = self.absence(commit, name);
        let _ = create_parent(&path).map(|_| File::create(&path));
    }

    pub fn point_at(&self, commit: &str) -> Result<()> {
        if self.cached_commit().as_deref() == Some(commit) {
            return Ok(());
        }
        let path = self.reference();
        let folder = create_parent(&path)?;
        let readable = fs::Permissions::from_mode(0o666);
        let mut file = tempfile::Builder::new().permissions(readable).tempfile_in(folder).at(folder)?;
        file.write_all(commit.as_bytes()).at(&path)?;
        file.persist(&path).map(drop).map_err(|failure| failure.error).at(&path)
    }

    /// Waits until no other process is writing this blob. The lock ends with the file, or with the process.
    /// Some network and cluster file systems have no locks, and there this does not wait.
    pub fn lock(&self, hash: &str) -> Result<File> {
        let path = self.locks.join(format!("{hash}.lock"));
        create_parent(&path)?;
        create_parent(&self.blob(hash))?;
        let file = File::options().create(true).append(true).open(&path).at(&path)?;
        match file.lock() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => self.lock(hash),
            Ok(()) | Err(_) => Ok(file),
        }
    }

    /// Makes a blob appear in a snapshot. The caller has taken the blob's lock.
    pub fn link(&self, commit: &str, name: &str, hash: &str) -> Result<()> {
        let up = "../".repeat(2 + name.matches('/').count());
        let (path, target) = (self.snapshot(commit).join(name), Path::new(&up).join("blobs").join(hash));
        create_parent(&path)?;
        if fs::read_link(&path).is_ok_and(|current| current == target) {
            return Ok(());
        }
        if path.symlink_metadata().is_ok() {
            fs::remove_file(&path).at(&path)?;
        }
        // Some file systems have no links. The blob is moved there instead, as Hugging Face's tools do.
        symlink(&target, &path).or_else(|_| fs::rename(self.blob(hash), &path)).at(&path)
    }
}

fn create_parent(path: &Path) -> Result<&Path> {
    let parent = path.parent().unwrap_or(path);
    fs::create_dir_all(parent).at(parent)?;
    Ok(parent)
}
