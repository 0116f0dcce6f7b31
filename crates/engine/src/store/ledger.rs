//! Who holds each page and slot of one executor.

use verbatim_program::{Folded, Footprint, PAGE_TOKENS, PageGroup, PageTable, Pools, Program, Transfer};

use super::State;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Holder {
    #[default]
    Stream,
    Cache,
}

/// Reference counts for the pages of one group, or for the slots.
#[derive(Debug)]
pub struct Pool {
    size: usize,
    pub unit_bytes: usize,
    /// By id and [`Holder`]. It grows only when `free` is empty, so that untouched memory stays untouched.
    counts: Vec<[u32; 2]>,
    free: Vec<u32>,
    /// Ids that some stream holds.
    running: usize,
}

impl Pool {
    fn new(size: usize, unit_bytes: usize) -> Self {
        Self { size, unit_bytes, counts: Vec::new(), free: Vec::new(), running: 0 }
    }

    /// Ids that are free, or would be if the cache let go of them.
    pub fn available(&self) -> usize {
        self.size - self.running
    }

    pub fn unused(&self) -> usize {
        self.available() - self.cached()
    }

    fn cached(&self) -> usize {
        self.counts.len() - self.free.len() - self.running
    }

    pub fn take(&mut self, holder: Holder) -> Option<u32> {
        if self.free.is_empty() && self.counts.len() < self.size {
            self.free.push(self.counts.len() as u32);
            self.counts.push([0, 0]);
        }
        let id = self.free.pop()?;
        self.hold(id, holder);
        Some(id)
    }

    fn hold(&mut self, id: u32, holder: Holder) {
        let count = &mut self.counts[id as usize][holder as usize];
        *count += 1;
        self.running += usize::from(holder == Holder::Stream && *count == 1);
    }

    pub fn release(&mut self, id: u32, holder: Holder) {
        let counts = &mut self.counts[id as usize];
        counts[holder as usize] -= 1;
        self.running -= usize::from(holder == Holder::Stream && counts[holder as usize] == 0);
        if *counts == [0, 0] {
            self.free.push(id);
        }
    }

    pub fn is_shared(&self, id: u32) -> bool {
        self.counts[id as usize].iter().sum::<u32>() > 1
    }
}

/// Bytes of the pools: in all, held by streams, and held only by the prompt cache.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Usage {
    pub total: usize,
    pub running: usize,
    pub cached: usize,
}

/// An id may be given out again as soon as it is released, even with steps in flight: steps run in order, and so do
/// the transfers at the start of each.
#[derive(Debug)]
pub struct Ledger {
    pub groups: Vec<PageGroup>,
    pub folds: bool,
    /// One for each page group, and then the slots.
    pub pools: Vec<Pool>,
    /// For the next step.
    pub transfers: Vec<Transfer>,
}

impl Ledger {
    pub fn new(program: &Program, pools: &Pools, footprint: &Footprint) -> Self {
        let pages = pools.pages.iter().zip(&footprint.page).map(|(&size, &bytes)| Pool::new(size, bytes));
        Self {
            groups: program.page_groups().to_vec(),
            folds: !program.folds().is_empty(),
            pools: pages.chain([Pool::new(pools.slots, footprint.slot)]).collect(),
            transfers: Vec::new(),
        }
    }

    pub fn slot_pool(&self) -> usize {
        self.groups.len()
    }

    /// Whether every prefix of a state is a state too, as when all layers use full attention.
    pub fn cuts_anywhere(&self) -> bool {
        !self.folds && self.groups.iter().all(|group| group.window.is_none())
    }

    /// Whether a stream could go on from the first `length` rows of `state`.
    pub fn reaches(&self, state: &State, length: usize) -> bool {
        let mut tables = self.groups.iter().zip(&state.tables);
        let has_window = tables.all(|(group, table)| table.first <= group.first_visible(length) / PAGE_TOKENS);
        has_window && if self.folds { length == state.length } else { length <= state.length }
    }

    /// New references to what it takes to go on from the first `length` rows, which `state` must reach.
    pub fn share(&mut self, state: &State, length: usize, holder: Holder) -> State {
        debug_assert!(self.reaches(state, length));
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
        State { holder, length, tentative: 0, tables, folded: state.folded }
    }

    pub fn release(&mut self, state: State) {
        for (table, pool) in state.tables.iter().zip(&mut self.pools) {
            table.pages.iter().rev().for_each(|&page| pool.release(page, state.holder));
        }
        if let Some(Folded { slot, .. }) = state.folded {
            self.pools[self.groups.len()].release(slot, state.holder);
        }
    }

    /// Releases the pages that have slid out of their window.
    pub fn slide(&mut self, state: &mut State) {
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
    pub fn audit<'a>(&self, states: impl Iterator<Item = &'a State>) {
        let mut expected: Vec<_> = self.pools.iter().map(|pool| vec![[0, 0]; pool.counts.len()]).collect();
        for state in states {
            let pages = state.tables.iter().enumerate().flat_map(|(i, table)| table.pages.iter().map(move |&p| (i, p)));
            for (pool, id) in pages.chain(state.folded.map(|folded| (self.slot_pool(), folded.slot))) {
                expected[pool][id as usize][state.holder as usize] += 1;
            }
        }
        for (pool, expected) in self.pools.iter().zip(expected) {
            assert_eq!(pool.counts, expected);
            assert_eq!(pool.running, expected.iter().filter(|counts| counts[0] > 0).count());
            let mut free = pool.free.clone();
            free.sort_unstable();
            assert!(free.into_iter().eq((0..expected.len() as u32).filter(|&id| expected[id as usize] == [0, 0])));
        }
    }
}
