//! Cuts a step into slices that the scratch can hold.

use std::ops::Range;

use verbatim_program::{Error, Imagery, Pick, Result, Segment};

use crate::plan::Capacity;

/// Some consecutive rows of a segment.
#[derive(Debug, Clone)]
pub struct Part<'a> {
    pub segment: &'a Segment,
    pub rows: Range<usize>,
}

#[derive(Debug, Default)]
pub struct Slice<'a> {
    pub parts: Vec<Part<'a>>,
    pub rows: usize,
    pub picks: usize,
    /// The rows and the picks of the slices before it.
    pub first_row: usize,
    pub first_pick: usize,
}

/// Where a segment may be cut. None is cut among its tentative rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cuts {
    /// An earlier pass of a tower has stored all the keys.
    Anywhere,
    /// A row in a two-way run needs the keys of the later ones.
    OutsidePictures,
    /// A draft pass's rows may see any later ones.
    Nowhere,
}

impl Cuts {
    /// The last row up to `row` before which the segment may be cut.
    fn last_up_to(self, segment: &Segment, row: usize) -> usize {
        let row = row.min(segment.tokens.len() - segment.tentative);
        match self {
            Self::Anywhere => row,
            Self::OutsidePictures => {
                segment.imagery.two_way_run(segment.start + row).map_or(row, |run| run.start - segment.start)
            }
            Self::Nowhere => 0,
        }
    }
}

impl Slice<'_> {
    /// Each row's position, after what its segment says of pictures.
    pub fn each_row(&self) -> impl Iterator<Item = (&Imagery, usize)> {
        self.parts.iter().flat_map(|part| part.positions().map(|position| (&part.segment.imagery, position)))
    }
}

impl Part<'_> {
    pub fn positions(&self) -> Range<usize> {
        self.segment.start + self.rows.start..self.segment.start + self.rows.end
    }

    /// Its positions, and any later ones whose keys its rows see.
    pub fn reach(&self) -> Range<usize> {
        self.positions().start..self.segment.imagery.end_of_two_way_sight(self.positions().end - 1)
    }

    /// One for each of its last rows.
    pub fn picks(&self) -> &[Pick] {
        let unpicked = self.segment.tokens.len() - self.segment.picks.len();
        &self.segment.picks[self.rows.start.saturating_sub(unpicked)..self.rows.end.saturating_sub(unpicked)]
    }

    pub fn tentative(&self) -> usize {
        if self.rows.end == self.segment.tokens.len() { self.segment.tentative } else { 0 }
    }

    /// The rows to take from the slot's journal.
    pub fn kept(&self) -> usize {
        self.segment.folded.filter(|_| self.rows.start == 0).map_or(0, |folded| folded.kept)
    }
}

pub fn cut<'a>(segments: &'a [Segment], capacity: &Capacity, cuts: Cuts) -> Result<Vec<Slice<'a>>> {
    let (mut slices, mut slice) = (Vec::new(), Slice::default());
    for segment in segments {
        let length = segment.tokens.len();
        let mut start = 0;
        while start < length {
            let first_picked = start.max(length - segment.picks.len());
            let room = (start + capacity.rows - slice.rows).min(first_picked + capacity.picks - slice.picks);
            let end = if room >= length { length } else { cuts.last_up_to(segment, room) };
            if end > start {
                let part = Part { segment, rows: start..end };
                (slice.rows, slice.picks, start) = (slice.rows + end - start, slice.picks + part.picks().len(), end);
                slice.parts.push(part);
            } else if slice.parts.is_empty() {
                return Err(Error::InvalidStep(format!(
                    "more rows must run together than the {} that fit, or more than {} of them are picked",
                    capacity.rows, capacity.picks
                )));
            }
            if start < length {
                let (first_row, first_pick) = (slice.first_row + slice.rows, slice.first_pick + slice.picks);
                let next = Slice { first_row, first_pick, ..Slice::default() };
                slices.push(std::mem::replace(&mut slice, next));
            }
        }
    }
    slices.push(slice);
    Ok(slices)
}

#[cfg(test)]
mod tests {
    use verbatim_program::{Folded, Pick, Segment, Token};

    use super::{Cuts, cut};
    use crate::plan::Capacity;

    #[test]
    fn tentative_rows_stay_together_and_the_journal_is_read_once() {
        let segment = |rows: usize, picks: usize, tentative: usize| Segment {
            tokens: vec![Token::Known(0); rows],
            picks: vec![Pick::default(); picks],
            folded: Some(Folded { slot: 0, kept: 2 }),
            tentative,
            ..Segment::default()
        };
        let (segments, capacity) =
            ([segment(11, 1, 0), segment(6, 6, 4)], Capacity { rows: 8, picks: 4, summaries: 8 });
        let slices = cut(&segments, &capacity, Cuts::OutsidePictures).unwrap();
        let parts = slices.iter().flat_map(|slice| slice.parts.iter().map(move |part| (slice.first_pick, part)));
        let listing: Vec<_> =
            parts.map(|(first, it)| (first, it.rows.clone(), it.picks().len(), it.tentative(), it.kept())).collect();
        assert_eq!(listing, [(0, 0..8, 0, 0, 2), (0, 8..11, 1, 0, 0), (0, 0..2, 2, 0, 2), (3, 2..6, 4, 4, 0)]);
        assert!(cut(&segments, &capacity, Cuts::Nowhere).is_err());
    }

    #[test]
    fn only_a_tower_cuts_a_picture() {
        let mut segment = Segment { start: 100, tokens: vec![Token::Known(0); 20], ..Segment::default() };
        segment.imagery.two_way = vec![103..110, 110..118];
        let parts = |rows: usize, cuts: Cuts| {
            let slices =
                cut(std::slice::from_ref(&segment), &Capacity { rows, picks: 1, summaries: rows }, cuts).ok()?;
            Some(
                slices.iter().map(|slice| (slice.parts[0].positions(), slice.parts[0].reach().end)).collect::<Vec<_>>(),
            )
        };
        let whole = [(100..103, 103), (103..110, 110), (110..118, 118), (118..120, 120)];
        assert_eq!(parts(8, Cuts::OutsidePictures).unwrap(), whole);
        assert_eq!(parts(7, Cuts::OutsidePictures), None);
        assert_eq!(parts(8, Cuts::Anywhere).unwrap(), [(100..108, 110), (108..116, 118), (116..120, 120)]);
    }
}
