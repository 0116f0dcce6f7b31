//! The cache layout that Hugging Face's tools share:
//! `models--OWNER--NAME/{blobs/HASH, snapshots/COMMIT/FILE, refs/REVISION}`, with each file a link to its blob.
//! An empty `.no_exist/COMMIT/FILE` says that the commit has no such file, and `trees/COMMIT.json` lists those it has.
//!
//! Every part of a path here has been checked, so nothing that a user or a hub says can lead outside the cache.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use crate::error::At;
use crate::{Config, ModelFiles, Result, TextFile};

pub(super) struct Repository {
    /// `owner/name`.
    pub id: String,
    /// What chooses among its GGUF files.
    pub tag: Option<String>,
    pub revision: String,
    pub folder: PathBuf,
    locks: PathBuf,
    uses_links: bool,
}

pub(super) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
}

pub(super) fn is_word(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    !text.is_empty() && !text.starts_with('.') && text.bytes().all(is_allowed)
}

impl Repository {
    pub fn parse(cache: &Path, model: &str, uses_links: bool) -> Option<Self> {
        let (id, revision) = model.split_once('@').unwrap_or((model, "main"));
        let (id, tag) = id.split_once(':').map_or((id, None), |(id, tag)| (id, Some(tag)));
        let (owner, name) = id.split_once('/')?;
        let mut words = [owner, name].into_iter().chain(tag).chain(revision.split('/'));
        let is_valid = words.all(is_word) && !id.contains("--");
        let folder = format!("models--{owner}--{name}");
        is_valid.then(|| Self {
            id: id.to_owned(),
            tag: tag.map(str::to_owned),
            revision: revision.to_owned(),
            folder: cache.join(&folder),
            locks: cache.join(".locks").join(&folder),
            uses_links,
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
        Ok(ModelFiles::list(&self.snapshot(commit))?.at_commit(commit))
    }

    /// The model that starts with the file `first`.
    pub fn gguf(&self, commit: &str, first: &str) -> Result<ModelFiles> {
        Ok(ModelFiles::open(&self.snapshot(commit).join(first))?.at_commit(commit))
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

    /// The names of the commit's files, if `huggingface_hub` has kept them here.
    pub fn kept_listing(&self, commit: &str) -> Option<Vec<String>> {
        let file = TextFile::read(&self.folder.join("trees").join(format!("{commit}.json"))).ok()?;
        let tree = Config::parse(&file).ok().filter(|tree| tree.value("format_version").is_some_and(|it| *it == 1))?;
        Some(tree.value("files")?.as_object()?.keys().cloned().collect())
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
    /// Some network and cluster file systems have no locks, and in a shared cache the lock file may be another user's.
    /// Then this does not wait, which may cost a second download and nothing else.
    pub fn lock(&self, hash: &str) -> Option<File> {
        let path = self.locks.join(format!("{hash}.lock"));
        create_parent(&path).ok()?;
        let file = File::options().create(true).append(true).open(&path).ok()?;
        match file.lock() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => self.lock(hash),
            outcome => outcome.ok().map(|()| file),
        }
    }

    /// Makes a blob appear in a snapshot. The caller has taken the blob's lock, and says whether it just fetched it.
    pub fn link(&self, commit: &str, name: &str, hash: &str, is_new: bool) -> Result<()> {
        let up = "../".repeat(2 + name.matches('/').count());
        let (path, target) = (self.snapshot(commit).join(name), Path::new(&up).join("blobs").join(hash));
        create_parent(&path)?;
        if fs::read_link(&path).is_ok_and(|current| current == target) {
            return Ok(());
        }
        if path.symlink_metadata().is_ok() {
            fs::remove_file(&path).at(&path)?;
        }
        if self.uses_links && symlink(&target, &path).is_ok() {
            return Ok(());
        }
        // Some file systems have no links. A blob that other snapshots may link to must stay where it is.
        let blob = self.blob(hash);
        if is_new { fs::rename(&blob, &path) } else { copy_whole(&blob, &path) }.at(&path)
    }
}

/// `to` appears only once it is complete.
fn copy_whole(from: &Path, to: &Path) -> io::Result<()> {
    let partial = from.with_extension("incomplete");
    fs::copy(from, &partial)?;
    fs::rename(partial, to)
}

pub(super) fn create_parent(path: &Path) -> Result<&Path> {
    let parent = path.parent().unwrap_or(path);
    fs::create_dir_all(parent).at(parent)?;
    Ok(parent)
}
