//! What one model has computed for one run of tokens.

use verbatim_program::{Folded, PAGE_TOKENS, PageTable, Pick, Segment, Token};

use super::ledger::Holder;

/// References to pages and a slot, which must go back to the ledger. It counts rows as soon as they are in a segment,
/// without waiting for the step: whatever uses them runs later.
#[derive(Debug, Default)]
pub struct State {
    pub(super) holder: Holder,
    pub(super) length: usize,
    pub(super) tentative: usize,
    pub(super) tables: Vec<PageTable>,
    pub(super) folded: Option<Folded>,
}

impl State {
    /// Rows that will not be taken back.
    pub fn length(&self) -> usize {
        self.length
    }

    /// Rows after those, which wait for [`keep`](Self::keep).
    pub fn tentative(&self) -> usize {
        self.tentative
    }

    /// The next rows, for which pages must be reserved. Only tentative rows can follow tentative ones, and only
    /// without folded state, whose journal holds a single segment.
    pub fn advance(&mut self, tokens: Vec<Token>, tentative: usize, picks: Vec<Pick>) -> Segment {
        debug_assert!(self.tentative == 0 || (self.folded.is_none() && tentative == tokens.len()));
        let (start, folded) = (self.length + self.tentative, self.folded);
        self.length += tokens.len() - tentative;
        self.tentative += tentative;
        if let Some(folded) = &mut self.folded {
            folded.kept = 0;
        }
        Segment { start, tokens, pages: self.tables.clone(), folded, tentative, picks }
    }

    /// Rows of a draft pass from `start` on, which the state does not count. `None` unless pages are reserved for them.
    pub fn beyond(&self, start: usize, tokens: Vec<Token>, picks: Vec<Pick>) -> Option<Segment> {
        debug_assert!(start >= self.length);
        let covers = |table: &PageTable| start + tokens.len() <= (table.first + table.pages.len()) * PAGE_TOKENS;
        let pages = self.tables.iter().all(covers).then(|| self.tables.clone())?;
        Some(Segment { start, tokens, pages, folded: None, tentative: 0, picks })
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
}
