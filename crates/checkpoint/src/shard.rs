//! An open weight file, which gives the bytes that it had when it was opened, or an error.
//!
//! Weights are read more than once: to be hashed, and to be loaded. Every read is followed by a look at the file's size
//! and times, so a file that is overwritten in between is never served under the digest of what it held before.

use std::fs::{File, Metadata};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use std::{io, thread};

use crate::error::At;
use crate::{Result, TensorBytes};

/// Twice the longest tick of the clock that Linux stamps files with.
const FINE_TICK: Duration = Duration::from_millis(20);
/// The tick of FAT, the coarsest of the file systems that keep whole seconds.
const COARSE_TICK: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(crate) struct Shard {
    pub path: PathBuf,
    contents: Contents,
}

#[derive(Debug)]
enum Contents {
    File {
        file: File,
        opened: Metadata,
    },
    /// One tensor that is in a caller's memory, or is put together from others.
    Held(Arc<dyn TensorBytes>),
}

impl Shard {
    pub fn open(path: PathBuf) -> Result<Self> {
        let file = File::open(&path).at(&path)?;
        Ok(Self { contents: Contents::File { opened: file.metadata().at(&path)?, file }, path })
    }

    pub fn held(name: &str, bytes: Arc<dyn TensorBytes>) -> Self {
        Self { path: name.into(), contents: Contents::Held(bytes) }
    }

    fn opened(&self) -> Option<&Metadata> {
        if let Contents::File { opened, .. } = &self.contents { Some(opened) } else { None }
    }

    pub fn size(&self) -> u64 {
        match &self.contents {
            Contents::File { opened, .. } => opened.len(),
            Contents::Held(bytes) => bytes.size() as u64,
        }
    }

    pub fn read_at(&self, into: &mut [u8], offset: u64) -> io::Result<()> {
        self.read_each([(into, offset)])
    }

    /// Fills each buffer from its offset.
    pub fn read_each<'a>(&self, pieces: impl IntoIterator<Item = (&'a mut [u8], u64)>) -> io::Result<()> {
        let mut pieces = pieces.into_iter();
        let (file, before) = match &self.contents {
            Contents::File { file, opened } => (file, opened),
            Contents::Held(bytes) => return pieces.try_for_each(|(into, offset)| bytes.read_at(into, offset as usize)),
        };
        let outcome = pieces.try_for_each(|(into, offset)| file.read_exact_at(into, offset));
        let now = file.metadata()?;
        // Deleting or replacing the file moves its change time too, and leaves what is open here as it was.
        let is_relinked = now.nlink() != before.nlink();
        if contents_stamp(&now) != contents_stamp(before) || (changed(&now) != changed(before) && !is_relinked) {
            return Err(io::Error::other(format!("{} changed while it was being read", self.path.display())));
        }
        outcome
    }

    /// Names the file on this machine, whatever it holds.
    pub fn identity(&self) -> String {
        self.opened().map(|file| format!("{:x}-{:x}", file.dev(), file.ino())).unwrap_or_default()
    }

    /// Text that changes whenever the file does.
    pub fn stamp(&self) -> String {
        self.opened().map(|file| format!("{:?} {:?}", contents_stamp(file), changed(file))).unwrap_or_default()
    }

    /// Whether the file was written so lately that its writer may not have finished. Memory always counts as fresh, so
    /// that its digest is never remembered.
    pub fn is_fresh(&self) -> bool {
        let age = self.opened().and_then(|file| file.modified().ok()?.elapsed().ok());
        age.is_none_or(|age| age <= COARSE_TICK)
    }

    /// Waits out the clock's tick in which the file last changed. Until then a write could leave its times as they are.
    pub fn settle(&self) {
        let Some((seconds, nanoseconds)) = self.opened().map(changed) else { return };
        let tick = if nanoseconds == 0 { COARSE_TICK } else { FINE_TICK };
        let changed = Duration::new(seconds.max(0) as u64, nanoseconds as u32);
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        thread::sleep(tick.saturating_sub(now.saturating_sub(changed)));
    }
}

/// The size, and the time of the last write, which any program may set back.
fn contents_stamp(file: &Metadata) -> (u64, i64, i64) {
    (file.len(), file.mtime(), file.mtime_nsec())
}

/// The time of the last change of any kind, which no program can set.
fn changed(file: &Metadata) -> (i64, i64) {
    (file.ctime(), file.ctime_nsec())
}
