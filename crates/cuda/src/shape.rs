//! The few facts about a step that choose its kernels and grids. All else is data that kernels read, so steps with
//! one shape replay one graph.

use verbatim_program::{Limits, RowSet};

/// Up to this many rows, a product has too little work to fill the GPU unless the parts of its sums go to different
/// blocks.
pub const MOST_SPLIT_ROWS: usize = 256;
/// The counts that few rows are rounded up to. Each is the height of a tensor-core tile.
const SMALL_BUCKETS: [usize; 9] = [0, 8, 16, 32, 64, 96, 128, 192, MOST_SPLIT_ROWS];
/// More rows are rounded up to a multiple of this.
const LARGE_BUCKET_STEP: usize = 128;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct StepShape {
    /// The step's rows and picks, each rounded up by [`bucket`]. Panels have this many rows.
    pub rows: usize,
    pub picks: usize,
    /// Whether the step has just one row, which meets too few of a mixture's experts to fill the GPU.
    pub is_one_row: bool,
    pub attention: AttentionMode,
    /// Whether some query's keys were divided between blocks, so that the merge kernel must run.
    pub merges: bool,
    /// Whether some pick is not greedy, so that the draw kernel must run.
    pub draws: bool,
    /// Whether some pick lists tokens or wants processed logprobs, so that the report kernel must run.
    pub reports: bool,
    /// Whether some row has an adapter.
    pub is_adapted: bool,
}

/// Which form of the attention kernel a step runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum AttentionMode {
    /// For few queries. A block keeps the sums of one span, and leaves each span's result to the merge kernel.
    SpanBySpan,
    /// For many queries. A block merges its spans itself, which takes a second set of sums.
    MergeInPlace,
}

/// Rounds a count of rows up, so that steps of about one size have one shape.
pub fn bucket(count: usize) -> usize {
    SMALL_BUCKETS.into_iter().find(|&bucket| bucket >= count).unwrap_or(count.next_multiple_of(LARGE_BUCKET_STEP))
}

impl StepShape {
    /// The shape that launches every kernel and uses every buffer to the full.
    pub fn largest(limits: &Limits) -> Self {
        let (rows, picks) = (bucket(limits.rows), bucket(limits.picks));
        Self {
            rows,
            picks,
            is_one_row: false,
            attention: AttentionMode::MergeInPlace,
            merges: true,
            draws: true,
            reports: true,
            is_adapted: true,
        }
    }

    /// Shapes that between them use every kernel that a step within `limits` can.
    pub fn covering(limits: &Limits) -> Vec<Self> {
        let largest = Self::largest(limits);
        let mut shapes = Vec::new();
        let mut rows = bucket(1);
        while rows <= largest.rows {
            // No kernel depends on both of these.
            for (attention, is_adapted) in [(AttentionMode::SpanBySpan, false), (AttentionMode::MergeInPlace, true)] {
                shapes.push(Self { rows, picks: rows.min(largest.picks), attention, is_adapted, ..largest });
            }
            rows = bucket(rows + 1);
        }
        shapes.extend([shapes[0], shapes[1]].map(|shortest| Self { is_one_row: true, ..shortest }));
        shapes
    }

    /// Whether the step is likely to hold a run of prompt rows.
    pub fn has_long_segment(&self) -> bool {
        self.attention == AttentionMode::MergeInPlace
    }

    /// The rounded number of these rows.
    pub fn count(&self, rows: RowSet) -> usize {
        match rows {
            RowSet::All => self.rows,
            RowSet::Picked => self.picks,
        }
    }

    /// How many of these rows a rank sends to the others, where they need not be a whole tile.
    pub fn sent(&self, rows: RowSet) -> usize {
        if self.is_one_row { 1 } else { self.count(rows) }
    }

    /// Whether a split product over these rows leaves the parts of its sums for its reader to add.
    pub fn leaves_parts(&self, rows: RowSet) -> bool {
        self.count(rows) <= MOST_SPLIT_ROWS
    }
}
