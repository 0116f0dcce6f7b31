//! What one model has computed for one run of tokens.

use verbatim_program::{Folded, PAGE_TOKENS, PageTable, Pick, Segment, Token};

/// Who holds a reference to a page or a slot. What only the cache holds can be evicted.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Holder {
    #[default]
    Stream,
    Cache,
}

/// References to the pages and the slot that hold a stream's rows, or a cache entry's. They must go back to the ledger.
///
/// It counts rows as soon as they are in a segment, without waiting for the step, since steps run in order.
#[derive(Debug, Default)]
pub struct StreamState {
    pub(super) holder: Holder,
    pub(super) length: usize,
    pub(super) tentative: usize,
    /// One for each page group.
    pub(super) tables: Vec<PageTable>,
    pub(super) folded: Option<Folded>,
}

impl StreamState {
    /// The number of rows that will not be taken back.
    pub fn length(&self) -> usize {
        self.length
    }

    /// The number of rows after those, which wait for [`keep`](Self::keep).
    pub fn tentative(&self) -> usize {
        self.tentative
    }

    /// Counts `tokens` as the next rows, the last `tentative` of them tentatively, and returns their segment.
    ///
    /// Pages must be reserved for them. Only tentative rows can follow tentative ones, and only without folded state,
    /// whose journal holds a single segment.
    pub fn advance(&mut self, tokens: Vec<Token>, tentative: usize, picks: Vec<Pick>) -> Segment {
        debug_assert!(self.tentative == 0 || (self.folded.is_none() && tentative == tokens.len()));
        let start = self.length + self.tentative;
        self.length += tokens.len() - tentative;
        self.tentative += tentative;
        let pages = self.tables.clone();
        let segment = Segment { start, tokens, pages, folded: self.folded, tentative, picks, ..Segment::default() };
        // The segment folds in the rows that were kept.
        if let Some(folded) = &mut self.folded {
            folded.kept = 0;
        }
        segment
    }

    /// The segment of a draft pass from `start` on, whose rows the state does not count. `None` if it lacks their pages.
    pub fn draft_segment(&self, start: usize, tokens: Vec<Token>, picks: Vec<Pick>) -> Option<Segment> {
        debug_assert!(start >= self.length);
        let end = start + tokens.len();
        let has_pages = self.tables.iter().all(|table| end <= (table.first + table.pages.len()) * PAGE_TOKENS);
        has_pages.then(|| Segment { start, tokens, pages: self.tables.clone(), picks, ..Segment::default() })
    }

    /// Keeps the first `rows` tentative rows and forgets the others.
    pub fn keep(&mut self, rows: usize) {
        debug_assert!(rows <= self.tentative);
        self.length += rows;
        self.tentative = 0;
        if let Some(folded) = &mut self.folded {
            folded.kept += rows;
        }
    }

    /// The number of kept rows that are still in the slot's journal.
    pub(super) fn journaled(&self) -> usize {
        self.folded.map_or(0, |folded| folded.kept)
    }

    pub(super) fn ends_inside_a_page(&self) -> bool {
        !self.length.is_multiple_of(PAGE_TOKENS)
    }
}
