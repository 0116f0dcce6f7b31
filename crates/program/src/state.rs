//! Where each cache lies in a page, and each op's folded state in a slot.

use crate::{CacheId, CacheSpec, FoldId, FoldSpec, Program};

/// A page holds all of its group's caches, and a slot all folded state, so that each is copied in one go.
/// The back end says how large each part is. Offsets are sums of sizes, so they keep the sizes' alignment.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StateLayout {
    cache_offsets: Vec<usize>,
    fold_offsets: Vec<usize>,
    /// For each page group.
    pub page_bytes: Vec<usize>,
    pub slot_bytes: usize,
}

impl StateLayout {
    pub fn new(
        program: &Program,
        cache_bytes: impl Fn(&CacheSpec) -> usize,
        fold_bytes: impl Fn(&FoldSpec) -> usize,
    ) -> Self {
        let page_bytes = vec![0; program.page_groups().len()];
        let mut layout = Self { cache_offsets: Vec::new(), fold_offsets: Vec::new(), page_bytes, slot_bytes: 0 };
        for cache in program.caches() {
            layout.cache_offsets.push(layout.page_bytes[cache.group]);
            layout.page_bytes[cache.group] += cache_bytes(cache);
        }
        for fold in program.folds() {
            layout.fold_offsets.push(layout.slot_bytes);
            layout.slot_bytes += fold_bytes(fold);
        }
        layout
    }

    /// In bytes from the start of a page of the cache's group.
    pub fn cache_offset(&self, cache: CacheId) -> usize {
        self.cache_offsets[cache.0]
    }

    /// In bytes from the start of a slot.
    pub fn fold_offset(&self, fold: FoldId) -> usize {
        self.fold_offsets[fold.0]
    }
}
