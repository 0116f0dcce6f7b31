//! Indexers, and attention over the keys that they choose.
//!
//! A stream has only 61 different rows, one of them all zeros, so many blocks tie.

use std::sync::Arc;

use verbatim_program::{CacheId, CacheKind, Result, Rotary, Value};

use super::drafts::ADVANCING;
use super::rowwise::rotary;
use super::sketch::Sketch;
use super::stateful::sharp;
use super::subject::Subject;
use crate::gate::Gate;

/// The width of an indexer's heads, where the indexer is not what is tried.
const INDEX_WIDTH: usize = 16;

pub fn subjects() -> Vec<Subject> {
    let (pairs, latent) = (CacheKind::Pairs, CacheKind::Latent);
    vec![
        pool(4, 128),
        pool(2, 24),
        pool(16, 40),
        Subject { length: 600, ..choose([4, 128], [4, 40], false) },
        Subject { length: 1100, ..choose([1, 8], [1, 512], false) },
        choose([3, 24], [16, 9], true),
        choose([32, 128], [4, 8], true).brief(),
        choose([64, 256], [2, 8], true).brief(),
        near_ties(),
        attend(pairs, [2, 3, 64], [4, 5]),
        attend(pairs, [1, 2, 80], [16, 3]),
        attend(latent, [1, 5, 96], [2, 17]),
        Subject { length: 1100, ..attend(pairs, [1, 2, 32], [4, 150]) },
        Subject { length: 600, ..attend(latent, [1, 2, 64], [4, 64]) },
        attend(pairs, [2, 12, 256], [4, 8]).brief(),
        attend(latent, [1, 64, 512], [4, 4]).brief(),
        as_plain(),
        whole_indexer(),
        drafted(pairs, [2, 2, 64]),
        drafted(latent, [1, 4, 128]),
    ]
}

fn pool(window: usize, width: usize) -> Subject {
    Subject::new(format!("pool/{window}x{width}"), move |s| {
        let [gate, value] = s.inputs([width; 2])?;
        Ok(s.pool([gate, value], window))
    })
    .stateful()
}

fn choose([heads, width]: [usize; 2], [block, budget]: [usize; 2], weighted: bool) -> Subject {
    Subject::new(format!("choose/{heads}x{width}/{budget}x{block}"), move |s| {
        let [query, key, weights] = s.inputs([heads * width, width, heads])?;
        let index = s.builder.new_cache(CacheKind::Index { block }, [1, width], None);
        s.builder.keep(index, key, None);
        Ok(s.builder.choose(query, weighted.then_some(weights), index, budget))
    })
    .stateful()
}

/// The last 16 heads cancel the first 16, so every score is what rounding left, and the recorded bits pin the heads' order.
fn near_ties() -> Subject {
    Subject::new("choose/near-ties", |s| {
        let [query, weights, key] = s.inputs([16 * 8, 16, 8])?;
        let [query, weights] = [query, weights].map(|half| s.builder.mix(half, None, [1, 2]));
        let weights = s.builder.scale_columns(weights, [[1.0; 16], [-1.0; 16]].as_flattened().into());
        let index = s.builder.new_cache(CacheKind::Index { block: 4 }, [1, 8], None);
        s.builder.keep(index, key, None);
        Ok(s.builder.choose(query, Some(weights), index, 8))
    })
    .only(&[Gate::Width, Gate::Batch])
}

/// Sparse attention whose indexer has two heads and pools nothing.
#[derive(Clone, Copy)]
struct Layer {
    kind: CacheKind,
    /// `sharing` query heads read each of `heads` cache heads.
    heads: usize,
    sharing: usize,
    width: usize,
    block: usize,
    budget: usize,
}

impl Layer {
    fn new(kind: CacheKind, [heads, sharing, width]: [usize; 3], [block, budget]: [usize; 2]) -> Self {
        Self { kind, heads, sharing, width, block, budget }
    }

    fn name(self) -> String {
        let Self { kind, heads, sharing, width, block, budget } = self;
        format!("attend-chosen/{kind:?}/{heads}x{sharing}x{width}/{budget}x{block}").to_lowercase()
    }

    /// The index, and the cache of keys.
    fn caches(self, s: &mut Sketch) -> [CacheId; 2] {
        let index = s.builder.new_cache(CacheKind::Index { block: self.block }, [1, INDEX_WIDTH], None);
        [index, s.builder.new_cache(self.kind, [self.heads, self.width], None)]
    }

    /// The attention's output, and its query, key and value.
    fn apply(self, s: &mut Sketch, [index, cache]: [CacheId; 2], hidden: usize) -> Result<(Value, [Value; 3])> {
        let keys = self.heads * self.width;
        let [index_query, index_key, query, value, key] =
            s.inputs([2 * INDEX_WIDTH, INDEX_WIDTH, self.sharing * keys, keys, keys])?;
        s.builder.keep(index, index_key, None);
        let chosen = s.builder.choose(index_query, None, index, self.budget);
        s.builder.keep(cache, key, (self.kind == CacheKind::Pairs).then_some(value));
        Ok((s.builder.attend_chosen([query, chosen], cache, sharp(self.width), hidden), [query, key, value]))
    }
}

fn attend(kind: CacheKind, heads: [usize; 3], selection: [usize; 2]) -> Subject {
    let layer = Layer::new(kind, heads, selection);
    Subject::new(layer.name(), move |s| {
        let caches = layer.caches(s);
        Ok(layer.apply(s, caches, 0)?.0)
    })
    .stateful()
}

/// Within its budget, sparse attention less plain attention is exactly zero.
fn as_plain() -> Subject {
    let layer = Layer::new(CacheKind::Pairs, [1, 2, 64], [4, 100]);
    Subject::new("attend-chosen/as-plain", move |s| {
        let caches = layer.caches(s);
        let (sparse, inputs) = layer.apply(s, caches, 0)?;
        let (plain, _) = s.builder.attend(inputs, layer.width, None, sharp(layer.width));
        let negated = s.builder.scale(plain, -1.0);
        Ok(s.builder.add(sparse, negated))
    })
    .only(&[Gate::WideSums])
}

/// Keys as a family makes them, and two layers that attend by one choice.
fn whole_indexer() -> Subject {
    Subject::new("indexer", |s| {
        let [index_query, gate, raw_key, query, first, second] = s.inputs([64, 32, 32, 128, 64, 64])?;
        let pooled = s.pool([gate, raw_key], 4);
        let [index_query, index_key] = [(index_query, 0), (pooled, 3)].map(|(input, lag)| {
            let normed = s.norm(input, 32);
            s.builder.rope(normed, Arc::new(Rotary { lag, ..Arc::unwrap_or_clone(rotary(32, 8, 1.0)) }))
        });
        let index = s.builder.new_cache(CacheKind::Index { block: 4 }, [1, 32], None);
        s.builder.keep(index, index_key, None);
        let chosen = s.builder.choose(index_query, None, index, 4);
        let [first, second] = [first, second].map(|latent| {
            let (normed, cache) = (s.norm(latent, 64), s.builder.new_cache(CacheKind::Latent, [1, 64], None));
            s.builder.keep(cache, normed, None);
            s.builder.attend_chosen([query, chosen], cache, 0.125, 0)
        });
        Ok(s.builder.add(first, second))
    })
    .stateful()
    .fusable()
    .also(&[Gate::Reload])
}

/// The target fills the caches, and the pass goes on with them.
fn drafted(kind: CacheKind, heads: [usize; 3]) -> Subject {
    let layer = Layer::new(kind, heads, [4, 6]);
    Subject::new(format!("draft/{}", layer.name()), move |s| {
        let caches = layer.caches(s);
        let (_, [logits, ..]) = layer.apply(s, caches, 0)?;
        s.draft_pass(ADVANCING, |s| Ok(layer.apply(s, caches, 1)?.0))?;
        Ok(logits)
    })
    .only(&[Gate::DraftAccuracy])
}

impl Sketch {
    fn pool(&mut self, [gate, value]: [Value; 2], window: usize) -> Value {
        let width = self.builder.width(value);
        let cache = self.builder.new_cache(CacheKind::Pairs, [1, width], Some(window));
        self.builder.keep(cache, gate, Some(value));
        self.builder.pool(cache, self.random.vector(window * width, -1.0, 1.0))
    }
}
