//! One model's stream state: a ledger of pages and slots, and the prompt cache that keeps what streams leave behind.
//!
//! A partly filled page may be shared with the one stream that is filling it, because the others read only the rows
//! before their own end. Any other stream that wants to write on from there takes a copy.

mod cache;
mod image;
mod ledger;
mod state;

use std::ops::Range;

use verbatim_program::{Folded, Footprint, PAGE_TOKENS, PageTable, Pools, Program, Segment, Step, Transfer};

use cache::Cache;
pub use cache::Found;
pub use image::{Image, Part};
pub use ledger::Usage;
use ledger::{Holder, Ledger};
pub use state::State;

pub fn common_prefix(left: &[u32], right: &[u32]) -> usize {
    left.iter().zip(right).take_while(|(left, right)| left == right).count()
}

/// The room that a new stream needs.
#[derive(Debug, Clone, Copy, Default)]
pub struct Room {
    /// Pages that do not slide are taken at once for this many rows, so that a prompt that starts can finish.
    pub rows: usize,
    /// Pages of each group to leave for the streams that already run.
    pub spare_pages: usize,
}

#[derive(Debug)]
pub struct Store {
    ledger: Ledger,
    cache: Cache,
    cache_bytes: usize,
}

impl Store {
    pub fn new(program: &Program, pools: &Pools, footprint: &Footprint, cache_bytes: usize) -> Self {
        Self { ledger: Ledger::new(program, pools, footprint), cache: Cache::default(), cache_bytes }
    }

    pub fn folds(&self) -> bool {
        self.ledger.folds
    }

    pub fn usage(&self) -> Usage {
        self.ledger.usage()
    }

    pub fn evictions(&self) -> u64 {
        self.cache.evictions
    }

    pub fn find(&self, tokens: &[u32]) -> Found {
        self.cache.find(tokens, &self.ledger)
    }

    /// A new stream's state: what [`find`](Self::find) has just found, which may be nothing. `None` if it lacks room.
    pub fn open(&mut self, found: &Found, room: Room) -> Option<State> {
        let state = self.cache.share(found, &mut self.ledger);
        let empty = || State { tables: vec![PageTable::default(); self.ledger.groups.len()], ..State::default() };
        self.settle(state.unwrap_or_else(empty), room)
    }

    /// A new stream's state: the first `length` rows of another's. `None` if those are gone or it lacks room.
    pub fn fork(&mut self, state: &State, length: usize, room: Room) -> Option<State> {
        let state = self.ledger.reaches(state, length).then(|| self.ledger.share(state, length, Holder::Stream))?;
        self.settle(state, room)
    }

    fn settle(&mut self, mut state: State, room: Room) -> Option<State> {
        let groups = 0..self.ledger.groups.len();
        let settled = groups.clone().all(|group| self.has_room(&state, group, room))
            && self.own_slot(&mut state)
            && groups.clone().all(|group| self.own_last_page(&mut state, group))
            && groups.into_iter().all(|group| {
                self.ledger.groups[group].window.is_some() || self.reserve_in(&mut state, group, room.rows)
            });
        if !settled {
            self.ledger.release(state);
            return None;
        }
        Some(state)
    }

    /// Checked before anything is evicted.
    fn has_room(&self, state: &State, group: usize, room: Room) -> bool {
        let window = self.ledger.groups[group].window;
        let rows = window.map_or(room.rows, |window| room.rows.min(window + PAGE_TOKENS));
        let missing = rows.div_ceil(PAGE_TOKENS).saturating_sub(state.tables[group].pages.len());
        let copies = usize::from(!state.length.is_multiple_of(PAGE_TOKENS));
        missing + copies + room.spare_pages <= self.ledger.pools[group].available()
    }

    fn own_slot(&mut self, state: &mut State) -> bool {
        let pool = self.ledger.slot_pool();
        match &mut state.folded {
            Some(folded) => self.unshare(pool, &mut folded.slot, state.holder),
            None if self.ledger.folds => {
                state.folded = self.take(pool).map(|slot| Folded { slot, kept: 0 });
                state.folded.is_some()
            }
            None => true,
        }
    }

    fn own_last_page(&mut self, state: &mut State, group: usize) -> bool {
        let partial = state.tables[group].pages.last_mut().filter(|_| !state.length.is_multiple_of(PAGE_TOKENS));
        partial.is_none_or(|page| self.unshare(group, page, state.holder))
    }

    /// Makes `id` the holder's alone: by a copy, or by evicting the others that hold it.
    fn unshare(&mut self, pool: usize, id: &mut u32, holder: Holder) -> bool {
        while self.ledger.pools[pool].is_shared(*id) {
            if let Some(to) = self.ledger.pools[pool].take(holder) {
                let from = std::mem::replace(id, to);
                let is_slot = pool == self.ledger.slot_pool();
                let copy = if is_slot { Transfer::Slot { from, to } } else { Transfer::Page { group: pool, from, to } };
                self.ledger.transfers.push(copy);
                self.ledger.pools[pool].release(from, holder);
            } else if !self.cache.evict(&mut self.ledger) {
                return false;
            }
        }
        true
    }

    fn take(&mut self, pool: usize) -> Option<u32> {
        loop {
            let id = self.ledger.pools[pool].take(Holder::Stream);
            if id.is_some() || self.ledger.pools[pool].available() == 0 || !self.cache.evict(&mut self.ledger) {
                return id;
            }
        }
    }

    /// Gets pages for the rows before `end`, evicting as needed. False if running streams hold too many.
    ///
    /// It first releases what has slid out of the window, so the state must have no segment in the step being built.
    pub fn reserve(&mut self, state: &mut State, end: usize) -> bool {
        self.ledger.slide(state);
        (0..self.ledger.groups.len()).all(|group| self.reserve_in(state, group, end))
    }

    fn reserve_in(&mut self, state: &mut State, group: usize, end: usize) -> bool {
        let table = &mut state.tables[group];
        let missing = end.div_ceil(PAGE_TOKENS).saturating_sub(table.first + table.pages.len());
        if missing > self.ledger.pools[group].available() {
            return false;
        }
        table.pages.extend((0..missing).map(|_| self.take(group).expect("what no stream holds can be evicted")));
        true
    }

    pub fn step(&mut self, segments: Vec<Segment>) -> Step {
        Step { transfers: std::mem::take(&mut self.ledger.transfers), segments }
    }

    /// Where a chunk must end for a snapshot to be taken: folded state exists only at the end of a segment.
    pub fn next_cut(&self, state: &State, marks: &[usize]) -> Option<usize> {
        marks.iter().copied().find(|&mark| self.ledger.folds && self.cache_bytes > 0 && mark > state.length)
    }

    /// Caches the state at each of the `marks` that the submitted `rows` have brought it to, then slides its windows.
    pub fn passed(&mut self, state: &mut State, tokens: &[u32], rows: Range<usize>, marks: &[usize]) {
        for &mark in marks.iter().filter(|&&mark| rows.start < mark && mark <= rows.end) {
            let has_slot = !self.ledger.folds || self.ledger.pools[self.ledger.slot_pool()].available() > 0;
            if has_slot && self.ledger.reaches(state, mark) && self.is_new(&tokens[..mark]) {
                let mut snapshot = self.ledger.share(state, mark, Holder::Cache);
                if self.own_slot(&mut snapshot) {
                    self.cache.insert(&tokens[..mark], snapshot, &mut self.ledger);
                } else {
                    self.ledger.release(snapshot);
                }
            }
        }
        self.ledger.slide(state);
        self.shrink_cache();
    }

    /// Ends a stream, and caches its rows as the state of the first of `tokens`.
    pub fn close(&mut self, mut state: State, tokens: &[u32]) {
        state.keep(0);
        let tokens = &tokens[..state.length];
        // A snapshot is large, and a request for one token has just left one.
        let is_near = !self.ledger.cuts_anywhere() && self.find(tokens).length + 1 == tokens.len();
        if !is_near && self.is_new(tokens) {
            let entry = self.ledger.share(&state, tokens.len(), Holder::Cache);
            self.cache.insert(tokens, entry, &mut self.ledger);
        }
        self.discard(state);
    }

    /// Ends a stream, and caches nothing.
    pub fn discard(&mut self, state: State) {
        self.ledger.release(state);
        self.shrink_cache();
    }

    fn is_new(&mut self, tokens: &[u32]) -> bool {
        self.cache_bytes > 0 && !tokens.is_empty() && !self.cache.refresh(tokens, &self.ledger)
    }

    fn shrink_cache(&mut self) {
        while self.ledger.usage().cached > self.cache_bytes && self.cache.evict(&mut self.ledger) {}
    }

    pub fn clear_cache(&mut self) {
        while self.cache.evict(&mut self.ledger) {}
    }

    /// Panics unless the ledger counts exactly these streams and the cache, and each stream holds no more of a sliding
    /// group than its window and `step_rows`.
    #[cfg(test)]
    pub fn audit<'a>(&'a self, streams: impl Iterator<Item = &'a State> + Clone, step_rows: usize) {
        self.ledger.audit(streams.clone().chain(self.cache.states()));
        for state in streams.chain(self.cache.states()) {
            for (group, table) in self.ledger.groups.iter().zip(&state.tables) {
                assert!(group.window.is_none_or(|window| table.pages.len() <= (window + step_rows) / PAGE_TOKENS + 2));
            }
        }
    }
}
