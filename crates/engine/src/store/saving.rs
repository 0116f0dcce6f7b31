//! The prompt cache's entries as lists of units, for copying them out of an executor and back in.

use verbatim_program::{Folded, PAGE_TOKENS, PageTable, StateUnit};

use super::Store;
use super::labels::{EntryLabel, UnitLabel};
use super::state::{Holder, StreamState};

impl Store {
    /// Changes whenever the cache gains or loses an entry.
    pub fn cache_version(&self) -> u64 {
        self.cache.version
    }

    /// The cache's entries, the most recently used first.
    pub fn entry_labels(&self) -> impl Iterator<Item = EntryLabel> {
        let entries = self.cache.most_recent_first();
        entries.map(|(prompt, state)| EntryLabel { prompt: prompt.clone(), journaled: state.journaled() })
    }

    /// The units that an entry consists of: the pages of each group in order, and then the slot.
    pub fn unit_labels(&self, entry: &EntryLabel) -> Vec<UnitLabel> {
        let length = entry.prompt.tokens.len();
        let mut labels = Vec::new();
        for (pool, group) in self.ledger.groups.iter().enumerate() {
            let bytes = self.ledger.pools[pool].unit_bytes;
            for page in group.pages_for(length..length) {
                labels.push(UnitLabel { pool, tokens: length.min((page + 1) * PAGE_TOKENS), journaled: 0, bytes });
            }
        }
        if self.has_folded_state() {
            let pool = self.ledger.slot_pool();
            let bytes = self.ledger.pools[pool].unit_bytes;
            labels.push(UnitLabel { pool, tokens: length, journaled: entry.journaled, bytes });
        }
        labels
    }

    /// Where those units are, in the same order, if the entry is still cached. They lack the copies that await a step.
    pub fn units(&self, entry: &EntryLabel) -> Option<Vec<StateUnit>> {
        let state = self.cache.get(entry.prompt.as_prefix()).filter(|state| state.journaled() == entry.journaled)?;
        let mut units = Vec::new();
        for (group, table) in state.tables.iter().enumerate() {
            units.extend(table.pages.iter().map(|&page| StateUnit::Page { group, page }));
        }
        units.extend(state.folded.map(|folded| StateUnit::Slot(folded.slot)));
        Some(units)
    }

    /// Takes a unit for each label, if the cache has room for all without evicting. Each must be
    /// [given back](Self::give_back).
    pub fn take_units(&mut self, labels: &[UnitLabel]) -> Option<Vec<StateUnit>> {
        let bytes: usize = labels.iter().map(|label| label.bytes).sum();
        let wanted_of = |pool| labels.iter().filter(|label| label.pool == pool).count();
        let pools_have_room =
            self.ledger.pools.iter().enumerate().all(|(index, pool)| wanted_of(index) <= pool.unused());
        if !pools_have_room || self.usage().cached + bytes > self.cache_bytes {
            return None;
        }
        let take = |&UnitLabel { pool, .. }: &UnitLabel| {
            let id = self.ledger.pools[pool].take(Holder::Cache).expect("they were counted");
            let is_slot = pool == self.ledger.slot_pool();
            if is_slot { StateUnit::Slot(id) } else { StateUnit::Page { group: pool, page: id } }
        };
        Some(labels.iter().map(take).collect())
    }

    pub fn give_back(&mut self, unit: StateUnit) {
        let (pool, id) = match unit {
            StateUnit::Page { group, page } => (group, page),
            StateUnit::Slot(slot) => (self.ledger.slot_pool(), slot),
        };
        self.ledger.pools[pool].release(id, Holder::Cache);
    }

    /// Caches an entry that has been restored into units that were [taken](Self::take_units). It takes references of its own to them.
    pub fn adopt(&mut self, entry: &EntryLabel, units: &[StateUnit]) {
        let prompt = entry.prompt.as_prefix();
        let length = prompt.len();
        let first_pages = self.ledger.groups.iter().map(|group| group.pages_for(length..length).start);
        let tables = first_pages.map(|first| PageTable { first, pages: Vec::new() }).collect();
        let mut restored = StreamState { length, tables, ..StreamState::default() };
        for &unit in units {
            match unit {
                StateUnit::Page { group, page } => restored.tables[group].pages.push(page),
                StateUnit::Slot(slot) => restored.folded = Some(Folded { slot, kept: entry.journaled }),
            }
        }
        if self.wants_entry(prompt) {
            let state = self.ledger.share(&restored, length, Holder::Cache);
            self.cache.insert(prompt, state, &mut self.ledger);
        }
    }
}
