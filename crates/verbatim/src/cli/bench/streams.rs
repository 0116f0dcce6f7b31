//! Streams on a bare executor. Each has a fixed run of pages and a slot, so nothing is allocated while steps are timed.

use std::ops::Range;

use verbatim_program::{Folded, PageId, PageTable, Pick, Program, Segment, SlotId, Token, Transfer};

pub struct Stream<'a> {
    program: &'a Program,
    /// Position `p` lies in page `first_page + p / PAGE_TOKENS` of every page group.
    first_page: usize,
    slot: SlotId,
    /// Of the next row.
    pub position: usize,
}

impl<'a> Stream<'a> {
    pub fn new(program: &'a Program, first_page: usize, slot: usize) -> Self {
        Self { program, first_page, slot: slot as SlotId, position: 0 }
    }

    /// The stream's next rows, of which the last `tentative` are then taken back.
    pub fn segment(&mut self, tokens: Vec<u32>, tentative: usize, picks: Vec<Pick>) -> Segment {
        let positions = self.position..self.position + tokens.len();
        self.position = positions.end - tentative;
        Segment {
            start: positions.start,
            tokens: tokens.into_iter().map(Token::Known).collect(),
            pages: self.page_tables(positions),
            folded: self.has_slot().then_some(Folded { slot: self.slot, kept: 0 }),
            tentative,
            picks,
            ..Segment::default()
        }
    }

    /// Takes up where `original` is, once the transfers have run.
    pub fn copy_of(&mut self, original: &Self) -> Vec<Transfer> {
        self.position = original.position;
        let [from, to] = [original, &*self].map(|stream| stream.page_tables(self.position..self.position));
        let mut transfers = Vec::new();
        for (group, (from, to)) in from.into_iter().zip(to).enumerate() {
            transfers.extend(from.pages.into_iter().zip(to.pages).map(|(from, to)| Transfer::Page { group, from, to }));
        }
        if self.has_slot() {
            transfers.push(Transfer::Slot { from: original.slot, to: self.slot });
        }
        transfers
    }

    fn page_tables(&self, positions: Range<usize>) -> Vec<PageTable> {
        let needed = self.program.page_groups().iter().map(|group| group.pages_for(positions.clone()));
        let page = |index: usize| (self.first_page + index) as PageId;
        needed.map(|indices| PageTable { first: indices.start, pages: indices.map(page).collect() }).collect()
    }

    fn has_slot(&self) -> bool {
        !self.program.folds().is_empty()
    }
}
