//! The one kind of work that an executor does. Prefill, decode and verify differ only in their numbers.

use std::collections::HashSet;
use std::ops::Range;

use crate::{Error, Limits, MAX_TOP_LOGPROBS, PAGE_TOKENS, Pick, Pools, Program, Result};

/// A page in one page group's pool. A page handed to a stream may hold anything that an earlier stream left.
pub type PageId = u32;
/// A slot in the pool of folded state. It too may hold anything: a segment that starts at position 0 ignores it.
pub type SlotId = u32;

#[derive(Debug, Clone, Default)]
pub struct Step {
    /// Done in order, after all earlier steps and before any segment. A step may hold nothing else.
    pub transfers: Vec<Transfer>,
    /// At most one for each stream. No segment reads a page that another one writes.
    pub segments: Vec<Segment>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Transfer {
    /// Copies a page in every cache of a group, so that a stream can write on from a shared, partly filled page.
    Page { group: usize, from: PageId, to: PageId },
    /// Copies all folded state, with its journal: the copy takes the same [`Folded::kept`] as the original would.
    Slot { from: SlotId, to: SlotId },
}

/// Consecutive rows of one stream.
#[derive(Debug, Clone, Default)]
pub struct Segment {
    /// The position of the first row. Paged state is rolled back just by starting earlier.
    pub start: usize,
    pub tokens: Vec<Token>,
    /// One for each of the program's page groups.
    pub pages: Vec<PageTable>,
    /// Present exactly if the program has folded state.
    pub folded: Option<Folded>,
    /// How many trailing rows may be taken back, up to all of them. Folded state journals these instead of folding.
    pub tentative: usize,
    /// One for each of the last `picks.len()` rows.
    pub picks: Vec<Pick>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Token {
    Known(u32),
    /// The pick with this index in the step submitted just before, of either pass, which the host need not have seen yet.
    Picked(usize),
}

/// A stream's pages from index `first` on. It covers at least [`PageGroup::pages_for`](crate::PageGroup::pages_for)
/// the segment's positions.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct PageTable {
    pub first: usize,
    pub pages: Vec<PageId>,
}

impl PageTable {
    /// The page that holds `position`.
    pub fn page_of(&self, position: usize) -> PageId {
        self.pages[position / PAGE_TOKENS - self.first]
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Folded {
    pub slot: SlotId,
    /// How many of the tentative rows of the slot's previous segment were kept. They are folded in first, from the
    /// journal, and the rest are forgotten.
    pub kept: usize,
}

impl Segment {
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.tokens.len()
    }

    /// The positions of the rows that want a pick.
    pub fn picked_positions(&self) -> Range<usize> {
        self.positions().end - self.picks.len()..self.positions().end
    }
}

macro_rules! require {
    ($holds:expr, $($message:tt)+) => {
        if !$holds {
            return Err(Error::InvalidStep(format!($($message)+)));
        }
    };
}

impl Step {
    pub fn rows(&self) -> usize {
        self.segments.iter().map(|segment| segment.tokens.len()).sum()
    }

    pub fn picks(&self) -> usize {
        self.segments.iter().map(|segment| segment.picks.len()).sum()
    }

    /// Checks every index and count that a kernel relies on to stay inside its buffers, and that no two segments write
    /// the same page or slot. Each executor calls this first. `previous_picks` is that of the step before.
    pub fn check(&self, program: &Program, limits: &Limits, pools: &Pools, previous_picks: usize) -> Result<()> {
        require!(self.rows() <= limits.rows, "{} rows, over the limit of {}", self.rows(), limits.rows);
        require!(self.picks() <= limits.picks, "{} picks, over the limit of {}", self.picks(), limits.picks);
        require!(self.segments.len() <= limits.segments, "more than {} segments", limits.segments);
        for transfer in &self.transfers {
            let (from, to, pool) = match *transfer {
                Transfer::Page { group, from, to } => (from, to, pools.pages.get(group).copied().unwrap_or(0)),
                Transfer::Slot { from, to } => (from, to, pools.slots),
            };
            require!(from != to && (from.max(to) as usize) < pool, "{transfer:?} in a pool of {pool}");
        }
        let (embedded, vocabulary) = (program.embedded_tokens(), program.vocabulary());
        let (mut written, takes_carry) = (Written::default(), program.takes_carry());
        for segment in &self.segments {
            let rows = segment.tokens.len();
            require!(rows > 0 && segment.picks.len() <= rows, "{} picks from {rows} rows", segment.picks.len());
            require!(segment.start.saturating_add(rows) <= limits.context, "a row past position {}", limits.context);
            require!(segment.tentative <= rows.min(limits.tentative), "{} tentative rows", segment.tentative);
            for token in &segment.tokens {
                match *token {
                    Token::Known(id) => require!((id as usize) < embedded && !takes_carry, "token {id} of {embedded}"),
                    Token::Picked(index) => {
                        require!(index < previous_picks && vocabulary <= embedded, "pick {index} is not a token")
                    }
                }
            }
            check_state(segment, program, limits, pools, &mut written)?;
            segment.picks.iter().try_for_each(|pick| check_pick(pick, vocabulary))?;
        }
        Ok(())
    }
}

#[derive(Default)]
struct Written {
    pages: HashSet<(usize, PageId)>,
    slots: HashSet<SlotId>,
}

fn check_state(segment: &Segment, program: &Program, limits: &Limits, pools: &Pools, seen: &mut Written) -> Result<()> {
    require!(segment.pages.len() == program.page_groups().len(), "{} page tables", segment.pages.len());
    for (index, (group, table)) in program.page_groups().iter().zip(&segment.pages).enumerate() {
        let needed = group.pages_for(segment.positions());
        let covered = table.first <= needed.start && needed.end - table.first <= table.pages.len();
        require!(covered, "a page table lacks some of pages {needed:?}");
        let pool = pools.pages.get(index).copied().unwrap_or(0);
        require!(table.pages.iter().all(|&page| (page as usize) < pool), "a page outside the pool of {pool}");
        for &page in &table.pages[segment.start / PAGE_TOKENS - table.first..needed.end - table.first] {
            require!(seen.pages.insert((index, page)), "page {page} is written twice");
        }
    }
    require!(segment.folded.is_none() == program.folds().is_empty(), "a slot goes with folded state, and only with it");
    if let Some(Folded { slot, kept }) = segment.folded {
        require!((slot as usize) < pools.slots && seen.slots.insert(slot), "slot {slot} is missing or used twice");
        require!(kept <= limits.tentative.min(segment.start), "{kept} kept rows");
    }
    Ok(())
}

fn check_pick(pick: &Pick, vocabulary: usize) -> Result<()> {
    require!(pick.top_logprobs <= MAX_TOP_LOGPROBS, "{} top logprobs", pick.top_logprobs);
    require!(pick.adjustments.is_sorted_by(|a, b| a.token < b.token), "adjustments out of order");
    for token in pick.adjustments.last().map(|adjustment| adjustment.token).into_iter().chain(pick.score) {
        require!((token as usize) < vocabulary, "token {token} of {vocabulary}");
    }
    let temperature = pick.sampler.temperature;
    require!((0.0..f32::INFINITY).contains(&temperature), "temperature {temperature}");
    Ok(())
}
