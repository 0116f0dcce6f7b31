//! The one kind of work that an executor does. Prefill, decode and verify differ only in their numbers.

mod check;

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{AdapterId, Imagery, Outcome, PAGE_TOKENS, Pick};

/// The version of the layout of pages and slots, as [`Executor::save`](crate::Executor::save) gives them. State that
/// was saved under another version is not read, so any change to [`PAGE_TOKENS`] or to a back end's layout raises it.
pub const STATE_LAYOUT: u32 = 2;

/// A page in one page group's pool. A page handed to a stream may hold anything that an earlier stream left.
pub type PageId = u32;
/// A slot in the pool of folded state. It too may hold anything: a segment that starts at position 0 ignores it.
pub type SlotId = u32;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Step {
    /// Done in order, after all earlier steps and before any segment. A step may hold nothing else.
    pub transfers: Vec<Transfer>,
    /// At most one for each stream. No segment reads a page that another one writes.
    pub segments: Vec<Segment>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Transfer {
    /// Copies a page in every cache of a group, so that a stream can write on from a shared, partly filled page.
    Page { group: usize, from: PageId, to: PageId },
    /// Copies all folded state, with its journal: the copy takes the same [`Folded::kept`] as the original would.
    Slot { from: SlotId, to: SlotId },
}

/// Consecutive rows of one stream.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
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
    /// The [loaded](crate::Executor::set_adapter) adapter that changes these rows' products.
    pub adapter: Option<AdapterId>,
    pub imagery: Imagery,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Token {
    Known(u32),
    /// The pick with this index in the step submitted just before, of either pass, which the host need not have seen yet.
    Picked(usize),
}

/// A stream's pages from index `first` on. It covers at least [`PageGroup::pages_for`](crate::PageGroup::pages_for)
/// the segment's [`reach`](Segment::reach).
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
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

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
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

    /// Its positions, and any later ones whose keys its rows see.
    pub fn reach(&self) -> Range<usize> {
        self.start..self.imagery.two_way.iter().map(|run| run.end).fold(self.positions().end, usize::max)
    }

    /// The positions of the rows that want a pick.
    pub fn picked_positions(&self) -> Range<usize> {
        self.positions().end - self.picks.len()..self.positions().end
    }
}

impl Step {
    pub fn rows(&self) -> usize {
        self.segments.iter().map(|segment| segment.tokens.len()).sum()
    }

    pub fn picks(&self) -> usize {
        self.segments.iter().map(|segment| segment.picks.len()).sum()
    }

    /// The number of picks of each segment.
    pub fn pick_counts(&self) -> Vec<usize> {
        self.segments.iter().map(|segment| segment.picks.len()).collect()
    }
}

/// What a step gives back.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct StepOutput {
    /// One for each of the step's segments, in order.
    pub segments: Vec<SegmentOutput>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SegmentOutput {
    /// One for each of the segment's picks, in order.
    pub picks: Vec<Outcome>,
}

impl StepOutput {
    /// Deals the outcomes of all of a step's picks to its segments, by their [`Step::pick_counts`].
    pub fn new(pick_counts: &[usize], outcomes: impl IntoIterator<Item = Outcome>) -> Self {
        let mut outcomes = outcomes.into_iter();
        let segment = |&count: &usize| SegmentOutput { picks: outcomes.by_ref().take(count).collect() };
        Self { segments: pick_counts.iter().map(segment).collect() }
    }

    /// The outcomes of all segments in a row, as [`Token::Picked`] counts them.
    pub fn into_picks(self) -> Vec<Outcome> {
        self.segments.into_iter().flat_map(|segment| segment.picks).collect()
    }
}
