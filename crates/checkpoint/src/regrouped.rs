//! Float tensors whose rows a converter has cut up or reordered, such as the kernel that embeds an image's patches.

use std::io;
use std::sync::Arc;

use crate::safetensors::{Alterations, Tensor};
use crate::shard::Shard;
use crate::shuffle::Shuffle;
use crate::{Error, Result, TensorBytes};

/// The tensor of this `shape`, each of whose rows is that row of every one of `parts`, joined and then unshuffled. The
/// parts must all have the shape `stored`, and `shuffle` counts elements.
pub(crate) fn regrouped(parts: Vec<Tensor>, stored: &[usize], shuffle: Shuffle, shape: &[usize]) -> Result<Tensor> {
    let (name, dtype, float) = (parts[0].name.clone(), parts[0].dtype.clone(), parts[0].float()?);
    parts.iter().try_for_each(|part| part.expect(&dtype, stored))?;
    let part_row_bytes = parts[0].bytes / stored[0];
    if !shuffle.fits(parts.len() * part_row_bytes / float.bytes()) {
        return Err(Error::tensor(&name, format!("has shape {stored:?}, which cannot be made {shape:?}")));
    }
    let source = Regrouped { parts, part_row_bytes, shuffle: shuffle.in_bytes(float.bytes()) };
    let (bytes, shard) = (source.size(), Arc::new(Shard::held(&name, Arc::new(source))));
    Ok(Tensor { name, dtype, shape: shape.to_vec(), bytes, start: 0, shard, alterations: Alterations::default() })
}

/// The pieces of a row may be single elements, so rows are read whole and put in order in memory.
#[derive(Debug)]
struct Regrouped {
    parts: Vec<Tensor>,
    part_row_bytes: usize,
    shuffle: Shuffle,
}

impl TensorBytes for Regrouped {
    fn size(&self) -> usize {
        self.parts.len() * self.parts[0].bytes
    }

    fn read_at(&self, into: &mut [u8], offset: usize) -> io::Result<()> {
        let row_bytes = self.parts.len() * self.part_row_bytes;
        let (mut stored, mut filled) = (Vec::new(), 0);
        while filled < into.len() {
            let (row, first) = ((offset + filled) / row_bytes, (offset + filled) % row_bytes);
            stored.clear();
            for part in &self.parts {
                part.append_bytes(row * self.part_row_bytes..(row + 1) * self.part_row_bytes, &mut stored)?;
            }
            for run in self.shuffle.stored_runs(first..row_bytes.min(first + into.len() - filled)) {
                into[filled..][..run.len()].copy_from_slice(&stored[run.clone()]);
                filled += run.len();
            }
        }
        Ok(())
    }
}
