//! The prompt cache's entries as lists of pages and slots, for copying them out of an executor and back in.

use std::sync::Arc;

use verbatim_program::{Folded, PAGE_TOKENS, PageTable, StateUnit};

use super::ledger::Holder;
use super::{State, Store};

/// Says all that there is to say about an entry, but for the bytes of its units.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Image {
    pub tokens: Arc<[u32]>,
    /// Rows that are still in the slot's journal.
    pub kept: usize,
}

/// One unit of an entry. Units with equal parts and tokens can stand in for each other.
#[derive(Debug, Clone, Copy)]
pub struct Part {
    pub pool: usize,
    /// How many of the entry's tokens decide its contents.
    pub tokens: usize,
    pub kept: usize,
    pub bytes: usize,
}

impl Store {
    /// Changes whenever the cache gains or loses an entry.
    pub fn cache_version(&self) -> u64 {
        self.cache.version
    }

    /// The most recently used first.
    pub fn images(&self) -> impl Iterator<Item = Image> {
        self.cache.newest_first().map(|(tokens, state)| Image { tokens: tokens.clone(), kept: kept(state) })
    }

    /// The pages of each group in order, and then the slot.
    pub fn parts(&self, image: &Image) -> Vec<Part> {
        let length = image.tokens.len();
        let part = |pool, tokens, kept| Part { pool, tokens, kept, bytes: self.ledger.pools[pool].unit_bytes };
        let pages = self.ledger.groups.iter().enumerate().flat_map(|(pool, group)| {
            group.pages_for(length..length).map(move |page| part(pool, length.min((page + 1) * PAGE_TOKENS), 0))
        });
        pages.chain(self.ledger.folds.then(|| part(self.ledger.slot_pool(), length, image.kept))).collect()
    }

    /// Where an entry's [`parts`](Self::parts) are, if it is still cached. They lack the copies that await a step.
    pub fn units(&self, image: &Image) -> Option<Vec<StateUnit>> {
        let state = self.cache.get(&image.tokens).filter(|state| kept(state) == image.kept)?;
        let tables = state.tables.iter().enumerate();
        let pages =
            tables.flat_map(|(group, table)| table.pages.iter().map(move |&page| StateUnit::Page { group, page }));
        Some(pages.chain(state.folded.map(|folded| StateUnit::Slot(folded.slot))).collect())
    }

    pub fn has_transfers(&self) -> bool {
        !self.ledger.transfers.is_empty()
    }

    /// Takes a unit for each part, if the cache has room for all without evicting. They must be given back.
    pub fn claim(&mut self, parts: &[Part]) -> Option<Vec<StateUnit>> {
        let bytes: usize = parts.iter().map(|part| part.bytes).sum();
        let mut pools = self.ledger.pools.iter().enumerate();
        let fits = self.usage().cached + bytes <= self.cache_bytes
            && pools.all(|(index, pool)| parts.iter().filter(|part| part.pool == index).count() <= pool.unused());
        let claim = |&Part { pool, .. }: &Part| {
            let id = self.ledger.pools[pool].take(Holder::Cache).expect("they were counted");
            if pool == self.ledger.slot_pool() {
                StateUnit::Slot(id)
            } else {
                StateUnit::Page { group: pool, page: id }
            }
        };
        fits.then(|| parts.iter().map(claim).collect())
    }

    pub fn give_back(&mut self, unit: StateUnit) {
        let (pool, id) = match unit {
            StateUnit::Page { group, page } => (group, page),
            StateUnit::Slot(slot) => (self.ledger.slot_pool(), slot),
        };
        self.ledger.pools[pool].release(id, Holder::Cache);
    }

    /// Caches an entry whose parts are in these claimed units.
    pub fn adopt(&mut self, image: &Image, units: &[StateUnit]) {
        let length = image.tokens.len();
        let first_pages = self.ledger.groups.iter().map(|group| group.pages_for(length..length).start);
        let tables = first_pages.map(|first| PageTable { first, pages: Vec::new() }).collect();
        let mut state = State { length, tables, ..State::default() };
        for &unit in units {
            match unit {
                StateUnit::Page { group, page } => state.tables[group].pages.push(page),
                StateUnit::Slot(slot) => state.folded = Some(Folded { slot, kept: image.kept }),
            }
        }
        if self.is_new(&image.tokens) {
            let entry = self.ledger.share(&state, length, Holder::Cache);
            self.cache.insert(&image.tokens, entry, &mut self.ledger);
        }
    }
}

fn kept(state: &State) -> usize {
    state.folded.map_or(0, |folded| folded.kept)
}
