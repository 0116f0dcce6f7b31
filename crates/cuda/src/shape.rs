//! The few facts about a step that choose its kernels and grids. All else is data that kernels read, so steps with
//! one shape replay one graph.

use verbatim_program::{Limits, RowSet};

/// Up to this many rows, a product has too little work to fill the device unless its sums are split across blocks.
pub const MOST_SPLIT_ROWS: usize = 256;
/// Each is the height of a tensor-core tile.
const NARROW_BUCKETS: [usize; 9] = [0, 8, 16, 32, 64, 96, 128, 192, MOST_SPLIT_ROWS];
const WIDE_ROW_STEP: usize = 128;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Shape {
    /// The step's rows and picks, each rounded up by [`bucket`]. Panels of activations have this many rows.
    pub rows: usize,
    pub picks: usize,
    /// Attention runs the kernel that folds spans itself.
    pub folds: bool,
    /// Some attention was split across blocks.
    pub merges: bool,
    /// Some pick is not greedy.
    pub draws: bool,
}

pub fn bucket(count: usize) -> usize {
    NARROW_BUCKETS.into_iter().find(|&bucket| bucket >= count).unwrap_or(count.next_multiple_of(WIDE_ROW_STEP))
}

impl Shape {
    /// The shape that launches every kernel and uses every buffer to the full.
    pub fn largest(limits: &Limits) -> Self {
        Self { rows: bucket(limits.rows), picks: bucket(limits.picks), folds: true, merges: true, draws: true }
    }

    /// Shapes that between them use every kernel that a step within `limits` can.
    pub fn covering(limits: &Limits) -> impl Iterator<Item = Self> {
        let largest = Self::largest(limits);
        let buckets = std::iter::successors(Some(bucket(1)), |&rows| Some(bucket(rows + 1)));
        buckets.take_while(move |&rows| rows <= largest.rows).flat_map(move |rows| {
            [false, true].map(|folds| Self { rows, picks: rows.min(largest.picks), folds, ..largest })
        })
    }

    pub fn count(&self, rows: RowSet) -> usize {
        match rows {
            RowSet::All => self.rows,
            RowSet::Picked => self.picks,
        }
    }

    /// Whether products over these rows leave their partial sums for the reader to add.
    pub fn splits(&self, rows: RowSet) -> bool {
        self.count(rows) <= MOST_SPLIT_ROWS
    }
}
