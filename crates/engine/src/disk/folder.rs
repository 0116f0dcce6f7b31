//! The cache's files: private to the user, whole or absent, and bounded in size. Other files are left alone.

use std::collections::{HashMap, HashSet};
use std::fs::{self, DirBuilder, File, Metadata, OpenOptions};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::time::SystemTime;

use super::format::{HEADER_BYTES, Name, Owner};
use crate::DiskCache;

/// Ends the name of a file that is being written.
const PARTIAL: &str = ".verbatim-partial";

pub struct Folder {
    path: PathBuf,
    pub owner: Owner,
    pub max_bytes: u64,
    user: u32,
    /// Sizes and times, of any owner's files.
    files: HashMap<Name, (u64, SystemTime)>,
    bytes: u64,
    /// Files that may go, the first to go last.
    spare: Vec<Name>,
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
                (Name::parse(&text), file.metadata().ok().filter(Metadata::is_file))
            {
                files.insert(name, (facts.len(), facts.modified()?));
            }
        }
        let (user, bytes) = (own_user()?, files.values().map(|(bytes, _)| bytes).sum());
        Ok(Self { path, owner, max_bytes, user, files, bytes, spare: Vec::new(), failing: false })
    }

    pub fn has(&self, name: &Name) -> bool {
        self.files.contains_key(name)
    }

    pub fn entries(&self) -> Vec<Name> {
        self.files.keys().copied().filter(|name| name.is_entry).collect()
    }

    /// Gives a file's payload to `parse`. If either fails, it warns and removes the file.
    pub fn read<T>(&mut self, name: Name, parse: impl FnOnce(&[u8]) -> Result<T, String>) -> Option<T> {
        let file = self.contents(name).map_err(|error| error.to_string());
        let parsed = file.and_then(|file| parse(name.payload(&file)?));
        if let Err(cause) = &parsed {
            tracing::warn!("skipping {} in the prompt cache: {cause}", self.path_of(name).display());
            self.remove(name);
        }
        parsed.ok()
    }

    fn contents(&self, name: Name) -> io::Result<Vec<u8>> {
        if !self.has(&name) {
            return Err(io::Error::other("it is missing"));
        }
        let (mut file, mut contents) = (File::open(self.path_of(name))?, Vec::new());
        let facts = file.metadata()?;
        // State that someone else could have written could change replies.
        if facts.uid() != self.user || facts.mode() & 0o022 != 0 {
            return Err(io::Error::other("another user could have written it"));
        }
        if facts.len() > self.max_bytes {
            return Err(io::Error::other("it is larger than the whole cache may be"));
        }
        file.read_to_end(&mut contents).map(|_| contents)
    }

    /// Lets all other files go: this owner's at the next [`sweep`](Self::sweep), and others' when room is needed.
    pub fn want(&mut self, wanted: &HashSet<Name>) {
        self.spare = self.files.keys().copied().filter(|name| !wanted.contains(name)).collect();
        // An entry goes before its state, so that none is left without it.
        self.spare.sort_by_cached_key(|name| (name.owner != self.owner, !name.is_entry, self.files[name].1));
        self.spare.reverse();
    }

    /// Stops at the first failure, such as a full disk, since an entry comes after its state.
    pub fn write(&mut self, files: &[(Name, Vec<u8>)]) {
        let written = files.iter().try_for_each(|(name, payload)| self.write_one(*name, payload));
        if let (Err(error), false) = (&written, self.failing) {
            tracing::warn!("cannot save the prompt cache in {}: {error}", self.path.display());
        }
        self.failing = written.is_err();
    }

    /// There is no `fsync`: a file that a power cut has damaged fails its checksum.
    fn write_one(&mut self, name: Name, payload: &[u8]) -> io::Result<()> {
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
        self.files.insert(name, (bytes, SystemTime::now()));
        self.bytes += bytes;
        Ok(())
    }

    fn make_room(&mut self, bytes: u64) -> bool {
        while self.bytes + bytes > self.max_bytes {
            let Some(name) = self.spare.pop() else { return false };
            self.remove(name);
        }
        true
    }

    pub fn sweep(&mut self) {
        while let Some(name) = self.spare.pop_if(|name| name.owner == self.owner) {
            self.remove(name);
        }
        self.make_room(0);
    }

    fn remove(&mut self, name: Name) {
        if let Some((bytes, _)) = self.files.remove(&name) {
            self.bytes -= bytes;
            drop(fs::remove_file(self.path_of(name)));
        }
    }

    fn path_of(&self, name: Name) -> PathBuf {
        self.path.join(name.to_string())
    }
}

/// The standard library has no `geteuid`, but a new pipe belongs to that user.
fn own_user() -> io::Result<u32> {
    Ok(File::from(OwnedFd::from(io::pipe()?.0)).metadata()?.uid())
}
