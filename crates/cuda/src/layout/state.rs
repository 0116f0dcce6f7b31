//! The sizes of what a stream keeps between steps: caches in its pages, and folded state in its slot.
//!
//! Saved pages and slots are these bytes, so a change here must raise `verbatim_program::STATE_LAYOUT`.

use verbatim_program::{CacheId, CacheKind, CacheSpec, FoldId, FoldSpec, Limits, PAGE_TOKENS, Program, StateLayout};

use crate::kernel::argument::{Pointer, Region};
use crate::kernel::constants::{ARITHMETIC, OCTET, PANEL_COLUMNS, PANEL_ROW_BYTES};

/// One panel of one page's keys or values.
pub const PAGE_PANEL_BYTES: usize = PAGE_TOKENS * PANEL_ROW_BYTES;
/// The threads in a block of `kernels/recur.cu`, in whose order a recurrence's state is stored.
pub const RECURRENCE_THREADS: usize = 128;
/// The most rows that may wait in a recurrence's journal after they are sure to be kept. With many streams a step is
/// bound by moving their states, and a state that is folded only every few steps is not written in between. Each step goes
/// through the waiting rows again, and past this many that costs more than it saves.
pub const MOST_WAITING_ROWS: usize = 3;
/// Each cache, and each op's folded state, starts on a line of L2.
const ALIGNMENT: usize = 128;

/// An indexer's keys are padded to whole groups of this many columns; see `kernels/indexer.cu`.
const INDEX_GROUP_COLUMNS: usize = 32;

pub struct StreamState {
    pub layout: StateLayout,
    pub rings: Rings,
}

/// The lengths of a slot's rings of recent inputs. A segment stores the inputs of its tentative rows, and of `history`
/// rows before them, and a ring is long enough to keep what the segment reads meanwhile.
#[derive(Debug, Clone, Copy)]
pub struct Rings {
    /// The most earlier rows that any convolution reads.
    pub history: usize,
    /// The most tentative rows in a segment.
    tentative: usize,
}

impl StreamState {
    pub fn new(program: &Program, limits: &Limits) -> Self {
        let earlier_rows = |fold: &FoldSpec| match fold {
            FoldSpec::Conv { taps, .. } => taps - 1,
            FoldSpec::Recur { .. } => 0,
        };
        let history = program.folds().iter().map(earlier_rows).max().unwrap_or(0);
        let rings = Rings { history, tentative: limits.tentative };
        let fold_bytes = |fold: &FoldSpec| (rings.floats_of(fold) * size_of::<f32>()).next_multiple_of(ALIGNMENT);
        Self { layout: StateLayout::new(program, cache_bytes, fold_bytes), rings }
    }

    /// A cache's part of page 0. `group` is its page group.
    pub fn cache(&self, cache: CacheId, group: usize) -> Pointer<u8> {
        Pointer::new(Region::Pages { group }, self.layout.cache_offset(cache))
    }

    /// From one of a group's pages to the next.
    pub fn page_bytes(&self, group: usize) -> u64 {
        self.layout.page_bytes[group] as u64
    }

    /// An op's part of slot 0.
    pub fn fold(&self, fold: FoldId) -> Pointer<f32> {
        Pointer::new(Region::Slots, self.layout.fold_offset(fold))
    }

    /// From one slot to the next.
    pub fn slot_floats(&self) -> u64 {
        (self.layout.slot_bytes / size_of::<f32>()) as u64
    }
}

impl Rings {
    /// The rows in a convolution's ring.
    pub fn convolution_rows(&self) -> usize {
        2 * self.history + self.tentative
    }

    /// The rows in a recurrence's journal.
    pub fn journal_rows(&self) -> usize {
        MOST_WAITING_ROWS + self.history + 2 * self.tentative
    }

    fn floats_of(&self, fold: &FoldSpec) -> usize {
        match *fold {
            FoldSpec::Conv { channels, .. } => self.convolution_rows() * channels.next_multiple_of(OCTET),
            FoldSpec::Recur { key_heads, key_width, value_heads, value_width, decays } => {
                let slab = slab_columns(ARITHMETIC.recurrence.order(key_width).lanes);
                let state = value_heads * value_width.next_multiple_of(slab) * key_width;
                // A row's keys and values, and the decays and the strength of each head, in whole loads of 16 bytes.
                let journal_row =
                    (key_heads * key_width + value_heads * (value_width + decays + 1)).next_multiple_of(4);
                state + self.journal_rows() * journal_row
            }
        }
    }
}

/// The columns of a recurrence's state that one block holds, when `lanes` threads share each two.
pub fn slab_columns(lanes: usize) -> usize {
    2 * RECURRENCE_THREADS / lanes
}

/// One cache's part of a page.
fn cache_bytes(cache: &CacheSpec) -> usize {
    let plane_bytes = cache.heads * cache.head_width.div_ceil(PANEL_COLUMNS) * PAGE_PANEL_BYTES;
    match cache.kind {
        CacheKind::Pairs => 2 * plane_bytes,
        CacheKind::Latent => plane_bytes,
        CacheKind::Index { block } => {
            let entry_bytes = (cache.heads * cache.head_width).next_multiple_of(INDEX_GROUP_COLUMNS) * size_of::<u16>();
            (PAGE_TOKENS / block * entry_bytes).next_multiple_of(ALIGNMENT)
        }
    }
}
