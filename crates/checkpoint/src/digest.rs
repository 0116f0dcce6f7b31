//! A digest of a model's tensors by name, and a memo that saves reading them twice.
//!
//! What is hashed is what a back end is given. So it does not count how the tensors are spread over files, what else
//! the files hold, or whether a matrix was quantised beforehand or on the way.

use std::fs;
use std::io::{self, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use blake3::{Hash, Hasher};
use bytemuck::cast_slice;
use rayon::prelude::{IntoParallelRefIterator, ParallelIterator};
use tempfile::NamedTempFile;
use verbatim_program::{Matrix, Rows};

use crate::checkpoint::Used;
use crate::safetensors::Shards;
use crate::{Checkpoint, Result, quantize, random};

/// Names the way that tensors are hashed, and the format of the memo.
const VERSION: &str = "verbatim weights 2";
/// A matrix is hashed in pieces of whole rows with about this many weights, in parallel, and then the pieces' hashes are.
const PIECE_WEIGHTS: usize = 1 << 18;

const _: () = assert!(cfg!(target_endian = "little"), "floats are hashed as they lie in memory");

impl Checkpoint {
    /// Names the weights that were handed out: the name, shape, format and values of each.
    ///
    /// With a `memo` folder, matrices are read again only if a file's device, inode, size or times have changed. That
    /// misses damage beneath the file system, so pass `None` for an audit.
    pub fn digest(&self, memo: Option<&Path>) -> Result<[u8; 32]> {
        let mut used: Vec<&Used> = self.used.iter().collect();
        used.sort_by(|a, b| a.name().cmp(b.name()));
        let (mut hasher, mut layout, mut matrices) = (Hasher::new_derive_key(VERSION), Hasher::new(), Vec::new());
        for weight in used {
            match weight {
                Used::Vector { name, shape, values, .. } => {
                    hasher.update(format!("{name} {shape:?}\n").as_bytes()).update(cast_slice(&values[..]));
                }
                Used::Integers { name, values } => {
                    hasher.update(format!("{name} {values:?}\n").as_bytes());
                }
                Used::Matrices { module, members, .. } => {
                    for matrix in members {
                        let sizes = [matrix.rows(), matrix.columns(), matrix.stored_bytes()];
                        let inputs = if matrix.wants_fp8_inputs() { " with fp8 inputs" } else { "" };
                        layout.update(format!("{module} {sizes:?} {}{inputs}\n", matrix.format()).as_bytes());
                        if let Some((order, _)) = matrix.input_order() {
                            layout.update(cast_slice(&order[..]));
                        }
                    }
                    matrices.extend(members);
                }
            }
        }
        let layout = layout.finalize();
        let values = match &self.stored {
            None => blake3::hash(random::VERSION.as_bytes()),
            Some(stored) => remembered_hash(&matrices, layout, &stored.shards, memo)?,
        };
        Ok(hasher.update(layout.as_bytes()).update(values.as_bytes()).finalize().into())
    }
}

fn remembered_hash(matrices: &[&Matrix], layout: Hash, shards: &Shards, memo: Option<&Path>) -> Result<Hash> {
    let note = memo.map(|folder| Note::of(folder, layout, shards));
    if let Some(hash) = note.as_ref().and_then(Note::read) {
        return Ok(hash);
    }
    let is_lasting = !shards.files.iter().any(|shard| shard.is_fresh());
    shards.files.iter().for_each(|shard| shard.settle());
    let hash = hash_matrices(matrices)?;
    if is_lasting && let Some(note) = note {
        // A memo that cannot be written costs only time.
        let _ = note.write(hash);
    }
    Ok(hash)
}

fn hash_matrices(matrices: &[&Matrix]) -> Result<Hash> {
    let mut pieces: Vec<(&Matrix, Range<usize>)> = Vec::new();
    for &matrix in matrices {
        let (rows, step) = (matrix.rows(), PIECE_WEIGHTS.div_ceil(matrix.columns()));
        pieces.extend((0..rows).step_by(step).map(|first| (matrix, first..rows.min(first + step))));
    }
    let hashes = pieces.par_iter().map_init(Rows::default, |read, (matrix, rows)| {
        matrix.read(rows.clone(), read)?;
        let Rows { codes, scales, biases, row_scales, units: _ } = &*read;
        let parts = [&codes[..], cast_slice(scales), cast_slice(biases), cast_slice(row_scales)];
        Ok(parts.map(|part| *blake3::hash(part).as_bytes()))
    });
    Ok(blake3::hash(hashes.collect::<Result<Vec<_>>>()?.as_flattened().as_flattened()))
}

/// The memo's entry for one way of loading some files: the state of the files, then the hash of the matrices.
struct Note {
    path: PathBuf,
    heading: String,
}

impl Note {
    fn of(folder: &Path, layout: Hash, shards: &Shards) -> Self {
        let (mut name, mut heading) = (Hasher::new(), format!("{VERSION}\n{}\n", quantize::VERSION));
        for shard in &shards.files {
            name.update(shard.identity().as_bytes()).update(b"\n");
            heading += &format!("{}\n", shard.stamp());
        }
        // Where two files hold a tensor, the index chooses, and may choose anew while the files stay as they are.
        for tensor in shards.tensors.values() {
            name.update(tensor.shard.identity().as_bytes());
        }
        Self { path: folder.join(format!("{}.digest", name.update(layout.as_bytes()).finalize())), heading }
    }

    fn read(&self) -> Option<Hash> {
        fs::read_to_string(&self.path).ok()?.strip_prefix(&self.heading)?.trim_end().parse().ok()
    }

    fn write(&self, hash: Hash) -> io::Result<()> {
        let folder = self.path.parent().unwrap_or(&self.path);
        fs::create_dir_all(folder)?;
        let mut file = NamedTempFile::new_in(folder)?;
        writeln!(file, "{}{hash}", self.heading)?;
        file.persist(&self.path)?;
        Ok(())
    }
}
