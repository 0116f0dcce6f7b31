//! Context lookup: finds where the text's last tokens have stood before, and predicts what followed them there.

use std::ops::Range;

/// The suffix lengths that are indexed, ascending.
const SUFFIX_LENGTHS: [usize; 6] = [1, 2, 3, 5, 8, 16];
/// Matches are measured up to this length when they are found. They grow past it as they are followed.
const LONGEST_MEASURED: usize = 32;
/// Twice the suffixes that a token adds, so that most keep their cell.
const CELLS_PER_TOKEN: usize = 2 * SUFFIX_LENGTHS.len();
const FEWEST_CELLS: usize = 64;
const MOST_CELLS: usize = 1 << 21;
/// Of a long prompt that comes from the cache all at once, only this many last tokens are indexed at once.
const RECENT: usize = 4096;
/// Arbitrary odd words: the first digits of pi, and of the golden ratio.
const HASH_SEED: u64 = 0x243F_6A88_85A3_08D3;
const HASH_MULTIPLIER: u64 = 0x9E37_79B9_7F4A_7C15;

/// A stream's tokens, with drafts after them.
#[derive(Debug, Clone, Copy)]
pub struct DraftedText<'a> {
    pub known: &'a [u32],
    pub drafts: &'a [u32],
}

impl DraftedText<'_> {
    fn len(&self) -> usize {
        self.known.len() + self.drafts.len()
    }

    pub fn at(&self, position: usize) -> u32 {
        self.known.get(position).copied().unwrap_or_else(|| self.drafts[position - self.known.len()])
    }

    /// The indexed suffixes of the first `end` tokens, shortest first.
    fn suffixes(&self, end: usize) -> impl Iterator<Item = Suffix> {
        let mut suffix = Suffix { length: 0, hash: HASH_SEED };
        SUFFIX_LENGTHS.into_iter().take_while(move |&length| length <= end).map(move |length| {
            while suffix.length < length {
                suffix.length += 1;
                let token = u64::from(self.at(end - suffix.length));
                suffix.hash = (suffix.hash.rotate_left(23) ^ token).wrapping_mul(HASH_MULTIPLIER);
            }
            suffix
        })
    }
}

#[derive(Debug, Clone, Copy)]
struct Suffix {
    length: usize,
    hash: u64,
}

/// The `length` tokens before position `next` equal the text's last ones.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Match {
    pub next: usize,
    pub length: usize,
}

/// Maps each suffix to the position after its latest occurrence, in constant time a token. Cells hold no keys: a
/// candidate is compared with the text, so a collision loses a match and no input can make it slow.
#[derive(Debug)]
pub struct Lookup {
    /// `1 << bits` positions, allocated on first use. 0 is empty.
    cells: Vec<u32>,
    bits: u32,
    /// The positions whose suffixes are in the cells.
    indexed: Range<usize>,
}

impl Lookup {
    pub fn new(expected_tokens: usize) -> Self {
        let cells = (expected_tokens * CELLS_PER_TOKEN).clamp(FEWEST_CELLS, MOST_CELLS).next_power_of_two();
        Self { cells: Vec::new(), bits: cells.ilog2(), indexed: 0..0 }
    }

    /// The number of tokens that have been given to [`index`](Self::index).
    pub fn len(&self) -> usize {
        self.indexed.end
    }

    /// Indexes the tokens that are new since the last call.
    pub fn index(&mut self, known: &[u32]) {
        if self.cells.is_empty() {
            self.cells = vec![0; 1 << self.bits];
            let start = known.len().saturating_sub(RECENT);
            self.indexed = start..start;
        }
        self.insert(known, self.indexed.end..known.len());
        self.indexed.end = known.len();
    }

    /// Indexes up to `most` of the tokens that were left for later, and returns how many.
    pub fn index_older(&mut self, known: &[u32], most: usize) -> usize {
        let older = self.indexed.start.saturating_sub(most)..self.indexed.start;
        self.indexed.start = older.start;
        self.insert(known, older.clone());
        older.len()
    }

    fn insert(&mut self, known: &[u32], positions: Range<usize>) {
        let text = DraftedText { known, drafts: &[] };
        for position in positions {
            for suffix in text.suffixes(position) {
                let cell = self.cell_of(suffix);
                self.cells[cell] = self.cells[cell].max(position as u32);
            }
        }
    }

    fn cell_of(&self, suffix: Suffix) -> usize {
        (suffix.hash >> (u64::BITS - self.bits)) as usize
    }

    /// The longest match of `text`, which must hold all that is indexed. `before` is that of the text without its
    /// last token, and is followed for as long as nothing is better.
    pub fn find(&self, text: DraftedText, before: Option<Match>) -> Option<Match> {
        let end = text.len();
        let followed = before.filter(|before| text.at(before.next) == text.at(end - 1));
        let mut best = followed.map(|Match { next, length }| Match { next: next + 1, length: length + 1 });
        if best.is_some_and(|best| best.length >= SUFFIX_LENGTHS[SUFFIX_LENGTHS.len() - 1]) {
            return best;
        }
        for suffix in text.suffixes(end) {
            let best_length = best.map_or(0, |best| best.length);
            if suffix.length > best_length {
                let next = *self.cells.get(self.cell_of(suffix))? as usize;
                let same = |back: &usize| text.at(next - back) == text.at(end - back);
                let length = (1..=next.min(LONGEST_MEASURED)).take_while(same).count();
                if length > best_length {
                    best = Some(Match { next, length });
                }
            }
        }
        best
    }
}

#[cfg(test)]
mod tests {
    use super::{DraftedText, Lookup, Match};

    fn find(known: &[u32], drafts: &[u32], before: Option<Match>) -> Option<Match> {
        let mut lookup = Lookup::new(1000);
        lookup.index(known);
        lookup.find(DraftedText { known, drafts }, before)
    }

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        assert_eq!(find(&[1, 2, 3, 7, 9, 3, 8, 1, 2, 3], &[], None), Some(Match { next: 3, length: 3 }));
        assert_eq!(find(&[3, 7, 9, 3, 8, 3], &[], None), Some(Match { next: 4, length: 1 }));
        assert_eq!(find(&[1, 2, 3], &[], None), None);
    }

    #[test]
    fn the_start_of_a_long_prompt_is_found_a_little_later() {
        let known: Vec<u32> = (0..10_000).chain(20..40).collect();
        let (mut lookup, text) = (Lookup::new(known.len()), DraftedText { known: &known, drafts: &[] });
        lookup.index(&known);
        assert_eq!(lookup.find(text, None), None);
        while lookup.index_older(&known, 1000) > 0 {}
        assert_eq!(lookup.find(text, None), Some(Match { next: 40, length: 20 }));
    }

    #[test]
    fn a_loop_is_followed_into_the_drafts() {
        let before = Some(Match { next: 2, length: 2 });
        assert_eq!(find(&[5, 5], &[5, 5], before), Some(Match { next: 3, length: 3 }));
    }
}
