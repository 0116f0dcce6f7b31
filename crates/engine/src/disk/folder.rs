//! The cache's files: private to the user, whole or absent, and bounded in size. Other files are left alone.

use std::collections::{HashMap, HashSet};
use std::fs::{self, DirBuilder, File, Metadata, OpenOptions};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::time::SystemTime;

use super::format::{FileName, HEADER_BYTES, Owner};
use crate::options::DiskCache;

/// Ends the name of a file that is being written.
const PARTIAL: &str = ".verbatim-partial";

/// The permission bits that let the group or others write.
const WRITABLE_BY_OTHERS: u32 = 0o022;

pub struct NewFile {
    pub name: FileName,
    pub payload: Vec<u8>,
}

struct FileFacts {
    bytes: u64,
    modified: SystemTime,
}

pub struct Folder {
    path: PathBuf,
    pub owner: Owner,
    pub max_bytes: u64,
    user: u32,
    /// The cache's files, of any owner, and their size together.
    files: HashMap<FileName, FileFacts>,
    bytes: u64,
    /// Files that may go, the first to go last.
    spare: Vec<FileName>,
    /// Whether the last write failed.
    pub failing: bool,
}

impl Folder {
    /// Creates the folder if need be, and removes what a killed process had half written.
    pub fn open(options: &DiskCache, owner: Owner) -> io::Result<Self> {
        let DiskCache { folder: path, max_bytes, .. } = options.clone();
        DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
        let mut files = HashMap::new();
        for file in fs::read_dir(&path)? {
            let file = file?;
            let text = file.file_name().into_string().unwrap_or_default();
            if text.ends_with(PARTIAL) {
                drop(fs::remove_file(file.path()));
            } else if let (Some(name), Some(facts)) =
                (FileName::parse(&text), file.metadata().ok().filter(Metadata::is_file))
            {
                files.insert(name, FileFacts { bytes: facts.len(), modified: facts.modified()? });
            }
        }
        let bytes = files.values().map(|file| file.bytes).sum();
        Ok(Self { path, owner, max_bytes, user: own_user()?, files, bytes, spare: Vec::new(), failing: false })
    }

    pub fn has(&self, name: &FileName) -> bool {
        self.files.contains_key(name)
    }

    pub fn entries(&self) -> Vec<FileName> {
        self.files.keys().copied().filter(|name| name.is_entry).collect()
    }

    /// Gives a file's payload to `parse`. If either fails, it warns and removes the file.
    pub fn read<T>(&mut self, name: FileName, parse: impl FnOnce(&[u8]) -> Result<T, String>) -> Option<T> {
        let file = self.contents(name).map_err(|error| error.to_string());
        let parsed = file.and_then(|file| parse(name.payload(&file)?));
        if let Err(cause) = &parsed {
            tracing::warn!("skipping {} in the prompt cache: {cause}", self.path_of(name).display());
            self.remove(name);
        }
        parsed.ok()
    }

    fn contents(&self, name: FileName) -> io::Result<Vec<u8>> {
        if !self.has(&name) {
            return Err(io::Error::other("it is missing"));
        }
        let mut file = File::open(self.path_of(name))?;
        let facts = file.metadata()?;
        // State that someone else could have written could change replies.
        if facts.uid() != self.user || facts.mode() & WRITABLE_BY_OTHERS != 0 {
            return Err(io::Error::other("another user could have written it"));
        }
        if facts.len() > self.max_bytes {
            return Err(io::Error::other("it is larger than the whole cache may be"));
        }
        let mut contents = Vec::new();
        file.read_to_end(&mut contents)?;
        Ok(contents)
    }

    /// Lets all other files go: this owner's at the next [`sweep`](Self::sweep), and others' when room is needed.
    pub fn want(&mut self, wanted: &HashSet<FileName>) {
        self.spare = self.files.keys().copied().filter(|name| !wanted.contains(name)).collect();
        // An entry goes before its state, so that none is left without it.
        self.spare.sort_by_cached_key(|name| (name.owner != self.owner, !name.is_entry, self.files[name].modified));
        self.spare.reverse();
    }

    /// Writes files in order. It stops at the first failure, such as a full disk, since an entry comes after its state.
    pub fn write(&mut self, files: &[NewFile]) {
        let written = files.iter().try_for_each(|file| self.write_one(file.name, &file.payload));
        if let Err(error) = &written
            && !self.failing
        {
            tracing::warn!("cannot save the prompt cache in {}: {error}", self.path.display());
        }
        self.failing = written.is_err();
    }

    /// Writes a file under another name, and renames it. There is no `fsync`: a file that a power cut has damaged
    /// fails its checksum.
    fn write_one(&mut self, name: FileName, payload: &[u8]) -> io::Result<()> {
        let bytes = (HEADER_BYTES + payload.len()) as u64;
        if !self.make_room(bytes) {
            return Err(io::Error::other("it has reached its size"));
        }
        let partial = self.path.join(format!("{name}.{}{PARTIAL}", std::process::id()));
        let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&partial)?;
        let written = file.write_all(&name.header(payload)).and_then(|()| file.write_all(payload));
        written
            .and_then(|()| fs::rename(&partial, self.path_of(name)))
            .inspect_err(|_| drop(fs::remove_file(&partial)))?;
        self.files.insert(name, FileFacts { bytes, modified: SystemTime::now() });
        self.bytes += bytes;
        Ok(())
    }

    /// Removes spare files until `bytes` more would fit. False if they do not.
    fn make_room(&mut self, bytes: u64) -> bool {
        while self.bytes + bytes > self.max_bytes {
            let Some(name) = self.spare.pop() else { return false };
            self.remove(name);
        }
        true
    }

    /// Removes this owner's spare files, and others' while the folder is too large.
    pub fn sweep(&mut self) {
        while let Some(name) = self.spare.pop_if(|name| name.owner == self.owner) {
            self.remove(name);
        }
        self.make_room(0);
    }

    fn remove(&mut self, name: FileName) {
        if let Some(file) = self.files.remove(&name) {
            self.bytes -= file.bytes;
            drop(fs::remove_file(self.path_of(name)));
        }
    }

    fn path_of(&self, name: FileName) -> PathBuf {
        self.path.join(name.to_string())
    }
}

/// The effective user id. The standard library has no `geteuid`, but a new pipe belongs to that user.
fn own_user() -> io::Result<u32> {
    Ok(File::from(OwnedFd::from(io::pipe()?.0)).metadata()?.uid())
}
