//! The one way in which converters reorder a tensor's rows or columns.

use std::iter;
use std::ops::Range;

/// From `start` on, each `outer * inner` pieces of `piece` places were a table `[outer][inner]`, and are stored as
/// `[inner][outer]`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Shuffle {
    pub start: usize,
    pub outer: usize,
    pub inner: usize,
    pub piece: usize,
}

impl Shuffle {
    /// Whether `length` places end with a whole table.
    pub fn fits(self, length: usize) -> bool {
        let table = self.outer.checked_mul(self.inner).and_then(|pieces| pieces.checked_mul(self.piece));
        table.is_some_and(|table| table > 0 && length >= self.start && (length - self.start).is_multiple_of(table))
    }

    /// The same in bytes, for places of `bytes` each.
    pub fn in_bytes(self, bytes: usize) -> Self {
        Self { start: self.start * bytes, piece: self.piece * bytes, ..self }
    }

    /// Where the `wanted` places of the original are stored, in their order.
    pub fn stored_runs(self, mut wanted: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let Self { start, outer, inner, piece } = self;
        iter::from_fn(move || {
            let (first, length) = match wanted.start.checked_sub(start) {
                _ if wanted.is_empty() => return None,
                None => (wanted.start, start - wanted.start),
                Some(place) => {
                    let (index, within) = (place / piece % (outer * inner), place % piece);
                    let stored = index % inner * outer + index / inner;
                    (wanted.start - index * piece + stored * piece, piece - within)
                }
            };
            let length = length.min(wanted.len());
            wanted.start += length;
            Some(first..first + length)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Shuffle;

    #[test]
    fn any_range_finds_its_places() {
        let shuffle = Shuffle { start: 3, outer: 2, inner: 3, piece: 2 };
        let all = [0, 1, 2, 3, 4, 7, 8, 11, 12, 5, 6, 9, 10, 13, 14, 15, 16, 19, 20];
        for wanted in [0..19, 2..4, 4..10, 7..7] {
            assert_eq!(shuffle.stored_runs(wanted.clone()).flatten().collect::<Vec<_>>(), all[wanted]);
        }
        assert!(shuffle.fits(27) && !shuffle.fits(21) && !shuffle.fits(2));
    }
}
