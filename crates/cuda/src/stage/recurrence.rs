//! Linear recurrences: gated DeltaNet, with one decay for a head or one for each key, and Mamba-2. See `kernels/recur.cu`.

use verbatim_program::{Error, FoldSpec, Program, Recur, RecurRule, RecurrenceOrder, Result, RowSet};

use super::{Grid, Launch, LaunchContext, Stage};
use crate::kernel::argument::Pointer;
use crate::kernel::entries::{RECUR, RecurArguments};
use crate::kernel::source::Defines;
use crate::layout::scratch::Floats;
use crate::layout::state::{RECURRENCE_THREADS, StreamState, slab_columns};

/// A wider key's state would not fit in registers.
const WIDEST_KEY: usize = 256;
/// Keys and values move in loads of this many floats.
const LOAD_FLOATS: usize = 4;
/// The segments that run side by side. A block takes any more in turn, and fetches each while it computes the one before.
const SEGMENTS_AT_ONCE: usize = 11;
/// The rows that are staged at a time, for short segments and for long ones. Each batch costs a barrier.
const SHORT_BATCH_ROWS: usize = 8;
const LONG_BATCH_ROWS: usize = 16;
/// The blocks that fit a processor's registers, up to this width of key and past it.
const NARROW_KEY: usize = 128;
const MOST_BLOCKS_EACH: usize = 4;
const FEWEST_BLOCKS_EACH: usize = 2;

/// A recurrence's inputs, all whole: none is in planes.
#[derive(Debug, Clone, Copy)]
pub struct RecurrenceInputs {
    pub query: Floats,
    pub key: Floats,
    pub value: Floats,
    pub log_decay: Floats,
    pub strength: Floats,
}

pub struct Recurrence {
    defines: Defines,
    /// For each segment: one for each slab of each value head.
    blocks: usize,
    most_blocks_each: usize,
    /// One row's inputs in shared memory: `Staged` in the kernel.
    staged_row_bytes: usize,
    inputs: RecurrenceInputs,
    state: Pointer<f32>,
    slot_floats: u64,
    output: Floats,
}

impl Recurrence {
    pub fn new(
        state: &StreamState,
        program: &Program,
        recur: &Recur,
        order: RecurrenceOrder,
        inputs: RecurrenceInputs,
        output: Floats,
    ) -> Result<Self> {
        let FoldSpec::Recur { key_heads, key_width, value_heads, value_width, decays } = program.folds()[recur.fold.0]
        else {
            unreachable!("the builder gives a recurrence its own kind of state");
        };
        if key_width > WIDEST_KEY || !key_width.is_multiple_of(LOAD_FLOATS) || !value_width.is_multiple_of(LOAD_FLOATS)
        {
            return Err(Error::Unsupported(format!("recurrent heads of {key_width} x {value_width} on CUDA")));
        }
        let defines = Defines::default()
            .flag("DELTA", recur.rule == RecurRule::Delta)
            .with("KEY_HEADS", key_heads)
            .with("KEY", key_width)
            .with("VALUE_HEADS", value_heads)
            .with("VALUE", value_width)
            .with("DECAYS", decays)
            .with("LANES", order.lanes)
            .with("JOURNAL_ROWS", state.rings.journal_rows());
        let slab = slab_columns(order.lanes);
        Ok(Self {
            defines,
            blocks: value_heads * value_width.div_ceil(slab),
            most_blocks_each: if key_width <= NARROW_KEY { MOST_BLOCKS_EACH } else { FEWEST_BLOCKS_EACH },
            staged_row_bytes: (2 * key_width + slab + (decays + 1).next_multiple_of(LOAD_FLOATS)) * size_of::<f32>(),
            inputs,
            state: state.fold(recur.fold),
            slot_floats: state.slot_floats(),
            output,
        })
    }
}

impl Stage for Recurrence {
    fn rows(&self) -> RowSet {
        RowSet::All
    }

    fn launches(&self, context: &LaunchContext) -> Vec<Launch> {
        let RecurrenceInputs { query, key, value, log_decay, strength } = self.inputs;
        let LaunchContext { shape, gpu, .. } = context;
        // A long segment takes as long as the busiest processor, and blocks go wherever there is room first. So they
        // ask for enough shared memory that no processor can take more than its share.
        let (batch_rows, blocks_each, spreading_bytes) = if shape.has_long_segment() {
            let share = self.blocks.div_ceil(gpu.processors).clamp(FEWEST_BLOCKS_EACH, self.most_blocks_each);
            (LONG_BATCH_ROWS, share, gpu.shared_bytes / (share + 1))
        } else {
            (SHORT_BATCH_ROWS, self.most_blocks_each, 0)
        };
        let grid = Grid {
            blocks: [self.blocks, shape.rows.min(SEGMENTS_AT_ONCE)],
            threads: RECURRENCE_THREADS,
            shared_bytes: spreading_bytes.max(2 * batch_rows * self.staged_row_bytes),
        };
        let defines =
            self.defines.clone().with("BATCH", format_args!("{batch_rows}u")).with("BLOCKS_EACH", blocks_each);
        let arguments = RecurArguments {
            queries: query.first,
            query_stride: query.stride,
            keys: key.first,
            key_stride: key.stride,
            values: value.first,
            value_stride: value.stride,
            log_decays: log_decay.first,
            decay_stride: log_decay.stride,
            strengths: strength.first,
            strength_stride: strength.stride,
            slots: self.state,
            slot_floats: self.slot_floats,
            output: self.output.first,
            output_stride: self.output.stride,
        };
        vec![Launch::new(RECUR, &defines, grid, arguments)]
    }
}
