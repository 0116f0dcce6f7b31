//! Who holds each *unit* of one executor: each page and each slot.

use verbatim_program::{Folded, Footprint, PAGE_TOKENS, PageGroup, PageTable, Pools, Program, Transfer};

use super::state::{Holder, StreamState};

/// The references to one unit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
struct References {
    streams: u32,
    entries: u32,
}

impl References {
    fn of(&mut self, holder: Holder) -> &mut u32 {
        match holder {
            Holder::Stream => &mut self.streams,
            Holder::Cache => &mut self.entries,
        }
    }

    fn total(self) -> u32 {
        self.streams + self.entries
    }
}

/// Reference counts for the pages of one group, or for the slots.
#[derive(Debug)]
pub struct Pool {
    size: usize,
    pub unit_bytes: usize,
    /// By id. It grows only when `free` is empty, so that untouched memory stays untouched.
    references: Vec<References>,
    free: Vec<u32>,
    /// How many units some stream holds.
    running: usize,
}

impl Pool {
    fn new(size: usize, unit_bytes: usize) -> Self {
        Self { size, unit_bytes, references: Vec::new(), free: Vec::new(), running: 0 }
    }

    /// How many units are free, or would be if the cache let go of them.
    pub fn available(&self) -> usize {
        self.size - self.running
    }

    /// How many units nobody holds.
    pub fn unused(&self) -> usize {
        self.available() - self.cached()
    }

    /// How many units only the cache holds.
    fn cached(&self) -> usize {
        self.references.len() - self.free.len() - self.running
    }

    /// The id of an unused unit, which `holder` then holds.
    pub fn take(&mut self, holder: Holder) -> Option<u32> {
        if self.free.is_empty() && self.references.len() < self.size {
            self.free.push(self.references.len() as u32);
            self.references.push(References::default());
        }
        let id = self.free.pop()?;
        self.hold(id, holder);
        Some(id)
    }

    fn hold(&mut self, id: u32, holder: Holder) {
        let references = &mut self.references[id as usize];
        *references.of(holder) += 1;
        if holder == Holder::Stream && references.streams == 1 {
            self.running += 1;
        }
    }

    pub fn release(&mut self, id: u32, holder: Holder) {
        let references = &mut self.references[id as usize];
        *references.of(holder) -= 1;
        if holder == Holder::Stream && references.streams == 0 {
            self.running -= 1;
        }
        if references.total() == 0 {
            self.free.push(id);
        }
    }

    pub fn is_shared(&self, id: u32) -> bool {
        self.references[id as usize].total() > 1
    }
}

/// Bytes of the pools: in all, held by streams, and held only by the prompt cache.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Usage {
    pub total: usize,
    pub running: usize,
    pub cached: usize,
}

/// The pools of one executor.
///
/// A unit may be given out again as soon as it is released, even with steps in flight: steps run in order, and so do
/// the transfers at the start of each.
#[derive(Debug)]
pub struct Ledger {
    pub groups: Vec<PageGroup>,
    pub has_folded_state: bool,
    /// One for each page group, and then the slots.
    pub pools: Vec<Pool>,
    /// The copies that the next step must begin with.
    pub transfers: Vec<Transfer>,
}

impl Ledger {
    pub fn new(program: &Program, pools: &Pools, footprint: &Footprint) -> Self {
        let pages = pools.pages.iter().zip(&footprint.page).map(|(&size, &bytes)| Pool::new(size, bytes));
        Self {
            groups: program.page_groups().to_vec(),
            has_folded_state: !program.folds().is_empty(),
            pools: pages.chain([Pool::new(pools.slots, footprint.slot)]).collect(),
            transfers: Vec::new(),
        }
    }

    /// The index of the slots among the pools.
    pub fn slot_pool(&self) -> usize {
        self.groups.len()
    }

    /// Whether every prefix of a state is a state too, as when all layers use full attention.
    pub fn cuts_anywhere(&self) -> bool {
        !self.has_folded_state && self.groups.iter().all(|group| group.window.is_none())
    }

    /// Whether a stream could go on from the first `length` rows of `state`.
    pub fn can_resume(&self, state: &StreamState, length: usize) -> bool {
        let has_rows = if self.has_folded_state { length == state.length } else { length <= state.length };
        let mut tables = self.groups.iter().zip(&state.tables);
        has_rows && tables.all(|(group, table)| table.first <= group.first_visible(length) / PAGE_TOKENS)
    }

    /// New references to what it takes to go on from the first `length` rows, at which `state` [can resume](Self::can_resume).
    pub fn share(&mut self, state: &StreamState, length: usize, holder: Holder) -> StreamState {
        debug_assert!(self.can_resume(state, length));
        let mut tables = Vec::with_capacity(self.groups.len());
        for ((group, table), pool) in self.groups.iter().zip(&state.tables).zip(&mut self.pools) {
            let wanted = group.pages_for(length..length);
            let pages = table.pages[wanted.start - table.first..wanted.end - table.first].to_vec();
            pages.iter().for_each(|&page| pool.hold(page, holder));
            tables.push(PageTable { first: wanted.start, pages });
        }
        if let Some(Folded { slot, .. }) = state.folded {
            self.pools[self.groups.len()].hold(slot, holder);
        }
        StreamState { holder, length, tentative: 0, tables, folded: state.folded }
    }

    pub fn release(&mut self, state: StreamState) {
        for (table, pool) in state.tables.iter().zip(&mut self.pools) {
            table.pages.iter().rev().for_each(|&page| pool.release(page, state.holder));
        }
        if let Some(Folded { slot, .. }) = state.folded {
            self.pools[self.groups.len()].release(slot, state.holder);
        }
    }

    /// Releases the pages that have slid out of their window.
    pub fn slide(&mut self, state: &mut StreamState) {
        for ((group, table), pool) in self.groups.iter().zip(&mut state.tables).zip(&mut self.pools) {
            let first = group.first_visible(state.length) / PAGE_TOKENS;
            table.pages.drain(..first - table.first).for_each(|page| pool.release(page, state.holder));
            table.first = first;
        }
    }

    pub fn usage(&self) -> Usage {
        let bytes = |count: fn(&Pool) -> usize| self.pools.iter().map(|pool| count(pool) * pool.unit_bytes).sum();
        Usage { total: bytes(|pool| pool.size), running: bytes(|pool| pool.running), cached: bytes(Pool::cached) }
    }

    /// Panics unless the counts are exactly those of `states`.
    #[cfg(test)]
    pub fn audit<'a>(&self, states: impl Iterator<Item = &'a StreamState>) {
        let mut expected: Vec<_> =
            self.pools.iter().map(|pool| vec![References::default(); pool.references.len()]).collect();
        for state in states {
            let pages = state.tables.iter().enumerate().flat_map(|(i, table)| table.pages.iter().map(move |&p| (i, p)));
            for (pool, id) in pages.chain(state.folded.map(|folded| (self.slot_pool(), folded.slot))) {
                *expected[pool][id as usize].of(state.holder) += 1;
            }
        }
        for (pool, expected) in self.pools.iter().zip(expected) {
            assert_eq!(pool.references, expected);
            assert_eq!(pool.running, expected.iter().filter(|references| references.streams > 0).count());
            let mut free = pool.free.clone();
            free.sort_unstable();
            assert!(free.into_iter().eq((0..expected.len() as u32).filter(|&id| expected[id as usize].total() == 0)));
        }
    }
}
