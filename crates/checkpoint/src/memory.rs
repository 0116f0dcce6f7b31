//! Tensors that a caller holds in memory, in place of a checkpoint's weight files.

use std::fmt::Debug;
use std::io;
use std::sync::Arc;

use crate::safetensors::{Entry, Shards, locate};
use crate::shard::Shard;
use crate::{Error, Result};

/// A tensor's bytes, as a safetensors file would hold them. They must not change while they can be read.
pub trait TensorBytes: Debug + Send + Sync {
    fn size(&self) -> usize;

    /// The range lies within the tensor. This fails once the owner has taken its memory back.
    fn read_at(&self, into: &mut [u8], offset: usize) -> io::Result<()>;
}

#[derive(Debug, Clone)]
pub struct HeldTensor {
    pub name: String,
    /// As safetensors spells it, such as `BF16`.
    pub dtype: String,
    pub shape: Vec<usize>,
    pub bytes: Arc<dyn TensorBytes>,
}

pub(crate) fn shards(tensors: Vec<HeldTensor>) -> Result<Shards> {
    let mut shards = Shards::default();
    for HeldTensor { name, dtype, shape, bytes } in tensors {
        let shard = Arc::new(Shard::held(&name, bytes));
        let entry = serde_json::json!(Entry { dtype, shape, data_offsets: [0, shard.size()] });
        let tensor = locate(&name, &entry, &shard, &(0..shard.size())).map_err(|cause| Error::tensor(&name, cause))?;
        if shards.tensors.insert(name.clone(), tensor).is_some() {
            return Err(Error::tensor(&name, "is given twice"));
        }
        shards.files.push(shard);
    }
    Ok(shards)
}
