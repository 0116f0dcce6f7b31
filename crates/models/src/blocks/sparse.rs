//! Attention over the keys that an indexer chooses. The family makes the queries and keys; this keeps their state.

use verbatim_checkpoint::{Config, Result};
use verbatim_program::{CacheId, CacheKind, PAGE_TOKENS, Value, Vector};

use super::layers::layers_of_kind;
use super::{MAX_HEAD_WIDTH, Net};

/// The most positions that an indexer may choose.
const MAX_BUDGET: usize = 1 << 16;
/// What publishers, transformers and mlx-vlm call a layer with an indexer.
const SPARSE_LAYERS: [&str; 4] =
    ["full_attention", "indexed_attention", "deepseek_sparse_attention", "qwen_sparse_attention"];

/// For each layer, whether it is recurrent. Without `layer_types`, every `interval`th is sparse attention instead.
pub(crate) fn recurrent_layers(config: &Config, interval: usize) -> Result<Vec<bool>> {
    let by_interval = |layer: usize| !(layer + 1).is_multiple_of(interval);
    layers_of_kind(config, "layer_types", "linear_attention", &SPARSE_LAYERS, by_interval)
}

/// The settings that all of a model's indexers share.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Indexing {
    pub heads: usize,
    pub width: usize,
    /// The positions that share one key.
    pub block: usize,
    /// In blocks.
    budget: usize,
}

impl Indexing {
    /// From the family's names for these settings. Its budget counts positions.
    pub fn read(config: &Config, [heads, width, block, budget]: [&str; 4]) -> Result<Self> {
        let (block_size, positions) = (config.size(block)?, config.size_up_to(budget, MAX_BUDGET)?);
        if !PAGE_TOKENS.is_multiple_of(block_size) {
            return Err(config.wrong(block, format!("but must divide {PAGE_TOKENS}")));
        }
        if !positions.is_multiple_of(block_size) {
            return Err(config.wrong(budget, format!("but must be a multiple of {block}")));
        }
        let (heads, width) = (config.size(heads)?, config.size_up_to(width, MAX_HEAD_WIDTH)?);
        Ok(Self { heads, width, block: block_size, budget: positions / block_size })
    }

    /// The indexer of the attention `at`, with new caches.
    pub fn indexer(self, net: &mut Net, at: &str) -> Indexer {
        net.declared.sizes(at, "indexing", &[self.heads, self.width, self.block, self.budget]);
        let latest = net.ops.new_cache(CacheKind::Pairs, [1, self.width], Some(self.block));
        let index = net.ops.new_cache(CacheKind::Index { block: self.block }, [1, self.width], None);
        Indexer { budget: self.budget, latest, index }
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Indexer {
    budget: usize,
    /// The gates and raw keys of the last block's worth of positions.
    latest: CacheId,
    index: CacheId,
}

impl Indexer {
    /// The keys of the block that ends at each row, weighted by the softmax of `gate + offsets` along the block.
    pub fn pool(&self, net: &mut Net, key: Value, gate: Value, offsets: Vector) -> Value {
        net.ops.keep(self.latest, gate, Some(key));
        net.ops.pool(self.latest, offsets)
    }

    /// Adds each block's `key` to the index, and chooses among the finished blocks.
    /// A positive factor of all the scores changes no choice, so families leave theirs out.
    pub fn choose(&self, net: &mut Net, query: Value, weights: Option<Value>, key: Value) -> Value {
        net.ops.keep(self.index, key, None);
        net.ops.choose(query, weights, self.index, self.budget)
    }
}

/// The keys of one layer, among which an indexer chooses.
#[derive(Debug, Clone, Copy)]
pub(crate) struct SparseKeys {
    pub cache: CacheId,
    pub scale: f32,
    /// How many of the first keys mean nothing.
    pub hidden: usize,
}

impl SparseKeys {
    /// Keeps the rows' keys, and attends over the `chosen` ones. Latents have no `value`.
    pub fn attend(&self, net: &mut Net, [query, chosen]: [Value; 2], key: Value, value: Option<Value>) -> Value {
        net.ops.keep(self.cache, key, value);
        net.ops.attend_chosen([query, chosen], self.cache, self.scale, self.hidden)
    }
}
