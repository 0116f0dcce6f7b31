//! Cuts a step into slices that the scratch can hold.

use std::ops::Range;

use verbatim_program::{Error, Pick, Result, Segment};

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

impl Part<'_> {
    pub fn positions(&self) -> Range<usize> {
        self.segment.start + self.rows.start..self.segment.start + self.rows.end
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

/// A segment is cut only before its tentative rows, and not at all if `are_whole`: a draft pass's rows may see later ones.
pub fn cut<'a>(segments: &'a [Segment], capacity: &Capacity, are_whole: bool) -> Result<Vec<Slice<'a>>> {
    let (mut slices, mut slice) = (Vec::new(), Slice::default());
    for segment in segments {
        let length = segment.tokens.len();
        let last_cut = if are_whole { 0 } else { length - segment.tentative };
        let mut start = 0;
        while start < length {
            let first_picked = start.max(length - segment.picks.len());
            let room = (start + capacity.rows - slice.rows).min(first_picked + capacity.picks - slice.picks);
            let end = if room >= length { length } else { room.min(last_cut) };
            if end > start {
                let part = Part { segment, rows: start..end };
                (slice.rows, slice.picks, start) = (slice.rows + end - start, slice.picks + part.picks().len(), end);
                slice.parts.push(part);
            } else if slice.parts.is_empty() {
                return Err(Error::InvalidStep(format!(
                    "a segment of {length} draft rows, over the limit of {}",
                    capacity.picks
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

    use super::cut;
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
        let slices = cut(&segments, &capacity, false).unwrap();
        let parts = slices.iter().flat_map(|slice| slice.parts.iter().map(move |part| (slice.first_pick, part)));
        let listing: Vec<_> =
            parts.map(|(first, it)| (first, it.rows.clone(), it.picks().len(), it.tentative(), it.kept())).collect();
        assert_eq!(listing, [(0, 0..8, 0, 0, 2), (0, 8..11, 1, 0, 0), (0, 0..2, 2, 0, 2), (3, 2..6, 4, 4, 0)]);
        assert!(cut(&segments, &capacity, true).is_err());
    }
}
