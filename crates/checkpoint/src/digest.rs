//! A digest of every byte of the weights, and a memo that saves reading them twice.

use std::fs::{self, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use blake3::{Hash, Hasher};
use rayon::prelude::{IntoParallelRefIterator, ParallelIterator};
use tempfile::NamedTempFile;

use crate::error::At;
use crate::safetensors::Shard;
use crate::{Checkpoint, Result, quantize, random};

/// Names the way that files are hashed, and the format of the memo.
const VERSION: &str = "verbatim weights 1";
/// Files are hashed in pieces of this size, in and then the pieces' hashes are.
const PIECE_BYTES: u64 = 1 << 20;
/// File times are coarse, so a file this fresh could change again without its times changing.
const SETTLED: Duration = Duration::from_secs(2);

impl Checkpoint {
    /// Names the weight files, or the generator, and the quantiser's arithmetic. Which matrix has which format is left
    /// to the caller, who has the program.
    ///
    /// With a `memo` folder, a file is read again only if its device, inode, size or times have changed. That misses
    /// damage beneath the file system, so pass `None` for an audit.
    pub fn digest(&self, memo: Option<&Path>) -> Result<[u8; 32]> {
        let mut hasher = Hasher::new_derive_key(VERSION);
        let Some(stored) = &self.stored else {
            return Ok(hasher.update(random::VERSION.as_bytes()).finalize().into());
        };
        for shard in &stored.shards.files {
            hasher.update(remembered_hash(shard, memo)?.as_bytes());
        }
        if self.quantization.is_some() {
            hasher.update(quantize::VERSION.as_bytes());
        }
        Ok(hasher.finalize().into())
    }
}

fn remembered_hash(shard: &Shard, memo: Option<&Path>) -> Result<Hash> {
    let metadata = shard.file.metadata().at(&shard.path)?;
    let note = memo.map(|folder| Note::of(folder, &metadata));
    if let Some(hash) = note.as_ref().and_then(Note::read) {
        return Ok(hash);
    }
    let is_settled = metadata.modified().is_ok_and(|time| time.elapsed().is_ok_and(|age| age > SETTLED));
    let hash = hash_file(shard, metadata.len())?;
    if is_settled && let Some(note) = note {
        // A memo that cannot be written costs only time.
        let _ = note.write(hash);
    }
    Ok(hash)
}

fn hash_file(shard: &Shard, size: u64) -> Result<Hash> {
    let starts: Vec<u64> = (0..size).step_by(PIECE_BYTES as usize).collect();
    let pieces = starts.par_iter().map_init(Vec::new, |piece, &start| {
        piece.resize(PIECE_BYTES.min(size - start) as usize, 0);
        shard.file.read_exact_at(piece, start).at(&shard.path)?;
        Ok(*blake3::hash(piece).as_bytes())
    });
    Ok(blake3::hash(pieces.collect::<Result<Vec<_>>>()?.as_flattened()))
}

/// The memo's entry for one file: the file's identity, then its hash.
struct Note {
    path: PathBuf,
    identity: String,
}

impl Note {
    fn of(folder: &Path, file: &Metadata) -> Self {
        let times = [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()];
        let path = folder.join(format!("{:x}-{:x}.digest", file.dev(), file.ino()));
        Self { path, identity: format!("{VERSION}\n{} {times:?}\n", file.len()) }
    }

    fn read(&self) -> Option<Hash> {
        fs::read_to_string(&self.path).ok()?.strip_prefix(&self.identity)?.trim_end().parse().ok()
    }

    fn write(&self, hash: Hash) -> io::Result<()> {
        let folder = self.path.parent().unwrap_or(&self.path);
        fs::create_dir_all(folder)?;
        let mut file = NamedTempFile::new_in(folder)?;
        writeln!(file, "{}{hash}", self.identity)?;
        file.persist(&self.path)?;
        Ok(())
    }
}
