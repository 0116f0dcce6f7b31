//! One model's stream state: a ledger of pages and slots, and the prompt cache that keeps what streams leave behind.
//!
//! A stream's state is [opened](Store::open) from the cache or [forked](Store::fork) from another's, grows as pages are
//! [reserved](Store::reserve), and is [closed](Store::close) into the cache.
//!
//! A partly filled page may be shared with the one stream that is filling it, because the others read only the rows
//! before their own end. Any other stream that wants to write on from there takes a copy.

mod cache;
mod index;
mod labels;
mod ledger;
mod saving;
mod scores;
mod state;

use std::ops::Range;

use verbatim_program::{Folded, Footprint, PAGE_TOKENS, PageTable, Pools, Program, Segment, Step, Transfer};

use crate::prompt::Prefix;
pub use cache::CacheHit;
use cache::PromptCache;
pub use labels::{EntryLabel, UnitLabel};
use ledger::Ledger;
pub use ledger::Usage;
pub use scores::{ScoreCache, ScoreList};
use state::Holder;
pub use state::StreamState;

/// The room that a new stream needs.
#[derive(Debug, Clone, Copy, Default)]
pub struct PageRoom {
    /// Pages that do not slide are taken at once for this many rows, so that a prompt that starts can finish.
    pub rows: usize,
    /// Pages of each group to leave for the streams that already run.
    pub spare_pages: usize,
}

#[derive(Debug)]
pub struct Store {
    ledger: Ledger,
    cache: PromptCache,
    /// Most bytes that only the cache may hold.
    cache_bytes: usize,
}

impl Store {
    pub fn new(program: &Program, pools: &Pools, footprint: &Footprint, cache_bytes: usize) -> Self {
        Self { ledger: Ledger::new(program, pools, footprint), cache: PromptCache::default(), cache_bytes }
    }

    pub fn has_folded_state(&self) -> bool {
        self.ledger.has_folded_state
    }

    /// Whether a cached state serves every prompt that shares any of it, with no snapshot where they part.
    pub fn cuts_anywhere(&self) -> bool {
        self.ledger.cuts_anywhere()
    }

    pub fn has_cache(&self) -> bool {
        self.cache_bytes > 0
    }

    pub fn usage(&self) -> Usage {
        self.ledger.usage()
    }

    pub fn evictions(&self) -> u64 {
        self.cache.evictions
    }

    pub fn find(&self, prompt: Prefix) -> CacheHit {
        self.cache.find(prompt, &self.ledger)
    }

    /// A new stream's state: what [`find`](Self::find) has just found, which may be nothing. `None` if it lacks room.
    pub fn open(&mut self, hit: &CacheHit, room: PageRoom) -> Option<StreamState> {
        let state = self.cache.share(hit, &mut self.ledger).unwrap_or_else(|| {
            let tables = vec![PageTable::default(); self.ledger.groups.len()];
            StreamState { tables, ..StreamState::default() }
        });
        self.make_writable(state, room)
    }

    /// A new stream's state: the first `length` rows of another's. `None` if those are gone or it lacks room.
    pub fn fork(&mut self, state: &StreamState, length: usize, room: PageRoom) -> Option<StreamState> {
        if !self.ledger.can_resume(state, length) {
            return None;
        }
        let state = self.ledger.share(state, length, Holder::Stream);
        self.make_writable(state, room)
    }

    /// Gives a state of shared references all that it needs to go on, or else releases it.
    fn make_writable(&mut self, mut state: StreamState, room: PageRoom) -> Option<StreamState> {
        let groups = self.ledger.groups.len();
        // Room is checked first, so that a stream that cannot start evicts nothing.
        let is_writable = (0..groups).all(|group| self.has_room(&state, group, room))
            && self.own_slot(&mut state)
            && (0..groups).all(|group| self.own_last_page(&mut state, group))
            && (0..groups).all(|group| self.slides(group) || self.reserve_in(&mut state, group, room.rows));
        if !is_writable {
            self.ledger.release(state);
            return None;
        }
        Some(state)
    }

    fn slides(&self, group: usize) -> bool {
        self.ledger.groups[group].window.is_some()
    }

    fn has_room(&self, state: &StreamState, group: usize, room: PageRoom) -> bool {
        let window = self.ledger.groups[group].window;
        let rows = window.map_or(room.rows, |window| room.rows.min(window + PAGE_TOKENS));
        let missing = rows.div_ceil(PAGE_TOKENS).saturating_sub(state.tables[group].pages.len());
        let copies = usize::from(state.ends_inside_a_page());
        missing + copies + room.spare_pages <= self.ledger.pools[group].available()
    }

    /// Gives the state a slot that nobody else holds, if the model needs one. False if there is none to be had.
    fn own_slot(&mut self, state: &mut StreamState) -> bool {
        let pool = self.ledger.slot_pool();
        match &mut state.folded {
            Some(folded) => self.unshare(pool, &mut folded.slot, state.holder),
            None if self.ledger.has_folded_state => {
                state.folded = self.take_evicting(pool).map(|slot| Folded { slot, kept: 0 });
                state.folded.is_some()
            }
            None => true,
        }
    }

    /// Likewise for the state's last page, if it is partly filled.
    fn own_last_page(&mut self, state: &mut StreamState, group: usize) -> bool {
        let is_partial = state.ends_inside_a_page();
        match state.tables[group].pages.last_mut() {
            Some(page) if is_partial => self.unshare(group, page, state.holder),
            _ => true,
        }
    }

    /// Makes the unit `id` the holder's alone: by a copy, which changes `id`, or by evicting the others that hold it.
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

    /// A unit for a stream, evicting entries until one is free. `None` if streams hold them all.
    fn take_evicting(&mut self, pool: usize) -> Option<u32> {
        loop {
            if let Some(id) = self.ledger.pools[pool].take(Holder::Stream) {
                return Some(id);
            }
            if self.ledger.pools[pool].available() == 0 || !self.cache.evict(&mut self.ledger) {
                return None;
            }
        }
    }

    /// Gets pages for the rows before `end`, evicting as needed. False if running streams hold too many.
    ///
    /// It first releases what has slid out of the window, so the state must have no segment in the step being built.
    pub fn reserve(&mut self, state: &mut StreamState, end: usize) -> bool {
        self.ledger.slide(state);
        (0..self.ledger.groups.len()).all(|group| self.reserve_in(state, group, end))
    }

    fn reserve_in(&mut self, state: &mut StreamState, group: usize, end: usize) -> bool {
        let table = &mut state.tables[group];
        let missing = end.div_ceil(PAGE_TOKENS).saturating_sub(table.first + table.pages.len());
        if missing > self.ledger.pools[group].available() {
            return false;
        }
        for _ in 0..missing {
            table.pages.push(self.take_evicting(group).expect("what no stream holds can be evicted"));
        }
        true
    }

    /// The step that runs these segments, after the copies that have been ordered since the last step.
    pub fn step(&mut self, segments: Vec<Segment>) -> Step {
        Step { transfers: std::mem::take(&mut self.ledger.transfers), segments }
    }

    /// Whether any copies are waiting for a step.
    pub fn has_transfers(&self) -> bool {
        !self.ledger.transfers.is_empty()
    }

    /// The next of the `marks` at which a chunk must end for its snapshot to be taken. Only folded state needs that,
    /// since it exists only at the end of a segment.
    pub fn next_cut(&self, state: &StreamState, marks: &[usize]) -> Option<usize> {
        if !self.has_folded_state() || !self.has_cache() {
            return None;
        }
        marks.iter().copied().find(|&mark| mark > state.length)
    }

    /// Caches the state at each of the `marks` that the submitted `rows` of `prompt` have come to, and then slides its
    /// windows.
    pub fn cache_at_marks(&mut self, state: &mut StreamState, prompt: Prefix, rows: Range<usize>, marks: &[usize]) {
        for &mark in marks {
            if rows.start < mark && mark <= rows.end {
                self.snapshot(state, prompt.first(mark));
            }
        }
        self.ledger.slide(state);
        self.shrink_cache();
    }

    /// Caches the rows of `prefix` from a stream that goes on, if there is room.
    fn snapshot(&mut self, state: &StreamState, prefix: Prefix) {
        let has_slot = !self.has_folded_state() || self.ledger.pools[self.ledger.slot_pool()].available() > 0;
        if !has_slot || !self.ledger.can_resume(state, prefix.len()) || !self.wants_entry(prefix) {
            return;
        }
        let mut snapshot = self.ledger.share(state, prefix.len(), Holder::Cache);
        if self.own_slot(&mut snapshot) {
            self.cache.insert(prefix, snapshot, &mut self.ledger);
        } else {
            self.ledger.release(snapshot);
        }
    }

    /// Ends a stream whose tokens are `text`, and caches its rows.
    pub fn close(&mut self, mut state: StreamState, text: Prefix) {
        state.keep(0);
        let computed = text.first(state.length);
        // A snapshot is large, and a request for one token has just left one a row earlier.
        let has_near_snapshot = !self.ledger.cuts_anywhere() && self.find(computed).length + 1 == computed.len();
        if !has_near_snapshot && self.wants_entry(computed) {
            let entry = self.ledger.share(&state, computed.len(), Holder::Cache);
            self.cache.insert(computed, entry, &mut self.ledger);
        }
        self.discard(state);
    }

    /// Ends a stream, and caches nothing.
    pub fn discard(&mut self, state: StreamState) {
        self.ledger.release(state);
        self.shrink_cache();
    }

    /// Whether the cache is on and has nothing as good as an entry for `prefix`.
    fn wants_entry(&mut self, prefix: Prefix) -> bool {
        self.has_cache() && !prefix.tokens.is_empty() && !self.cache.touch_if_covered(prefix, &self.ledger)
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
    pub fn audit<'a>(&'a self, streams: impl Iterator<Item = &'a StreamState>, step_rows: usize) {
        let states: Vec<_> = streams.chain(self.cache.most_recent_first().map(|(_, state)| state)).collect();
        self.ledger.audit(states.iter().copied());
        for state in states {
            for (group, table) in self.ledger.groups.iter().zip(&state.tables) {
                assert!(group.window.is_none_or(|window| table.pages.len() <= (window + step_rows) / PAGE_TOKENS + 2));
            }
        }
    }
}
