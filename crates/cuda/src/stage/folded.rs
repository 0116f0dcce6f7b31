//! Folded state: where it lies in a slot, and the convolutions and recurrences that keep it.

use verbatim_program::{Activation, Conv, Error, FoldSpec, Limits, Program, Recur, RecurRule, Result, RowSet, Value};

use super::{Argument, Launch, Region, Setting, Stage, arguments};
use crate::plan::{Floats, Plan};
use crate::source::{Defines, Kernel};

const THREADS: usize = 128;
const WIDEST_KEY: usize = 256;
/// Segments that run side by side; a block takes more in turn.
const SEGMENTS_AT_ONCE: usize = 32;

/// The layout of a slot. A segment stores the inputs of its tentative rows, and of `history` rows before them, in rings
/// that are long enough to keep what it reads meanwhile.
pub struct Folds {
    /// The most earlier rows that a convolution reads.
    pub history: usize,
    tentative: usize,
    /// Each fold's offset in bytes, and then the end.
    offsets: Vec<usize>,
}

/// Threads that share a column of a recurrence's state. **This is part of the arithmetic.**
fn lanes(key_width: usize) -> usize {
    1 << (key_width / 4).trailing_zeros().min(3)
}

/// A block's columns.
fn slab(key_width: usize) -> usize {
    2 * THREADS / lanes(key_width)
}

impl Folds {
    pub fn new(program: &Program, limits: &Limits) -> Self {
        let history = |fold: &FoldSpec| if let FoldSpec::Conv { taps, .. } = fold { taps - 1 } else { 0 };
        let history = program.folds().iter().map(history).max().unwrap_or(0);
        let mut folds = Self { history, tentative: limits.tentative, offsets: vec![0] };
        for fold in program.folds() {
            folds.offsets.push(folds.slot_bytes() + (4 * folds.floats(fold)).next_multiple_of(128));
        }
        folds
    }

    pub fn slot_bytes(&self) -> usize {
        self.offsets[self.offsets.len() - 1]
    }

    fn conv_ring_rows(&self) -> usize {
        2 * self.history + self.tentative
    }

    fn journal_rows(&self) -> usize {
        if self.tentative == 0 { 0 } else { self.history + 2 * self.tentative }
    }

    fn floats(&self, fold: &FoldSpec) -> usize {
        match *fold {
            FoldSpec::Conv { channels, .. } => self.conv_ring_rows() * channels.next_multiple_of(8),
            FoldSpec::Recur { key_heads, key_width, value_heads, value_width } => {
                let entry = (key_heads * key_width + value_heads * (value_width + 2)).next_multiple_of(4);
                value_heads * value_width.next_multiple_of(slab(key_width)) * key_width + self.journal_rows() * entry
            }
        }
    }
}

/// Columns of a convolution from `start`, for a row-wise chain to compute.
#[derive(Debug, Clone, Copy)]
pub struct ConvWindow {
    pub input: Value,
    pub start: usize,
    pub activation: Option<Activation>,
    /// Padded to whole octets.
    pub channels: usize,
    pub taps: usize,
    pub ring_rows: usize,
    pub weights: Argument,
    pub state: Argument,
}

impl ConvWindow {
    pub fn new(plan: &mut Plan, conv: &Conv) -> Self {
        let (taps, channels) = (conv.taps, (conv.weight.len() / conv.taps).next_multiple_of(8));
        let mut by_tap = vec![0.0; (taps + 1) * channels];
        for (index, &weight) in conv.weight.iter().enumerate() {
            by_tap[index % taps * channels + index / taps] = weight;
        }
        if let Some(bias) = &conv.bias {
            by_tap[taps * channels..][..bias.len()].copy_from_slice(bias);
        }
        Self {
            input: conv.input,
            start: 0,
            activation: None,
            channels,
            taps,
            ring_rows: plan.folds.conv_ring_rows(),
            weights: plan.weights.constant(&by_tap),
            state: Argument::At(Region::Slots, plan.folds.offsets[conv.fold.0]),
        }
    }
}

pub struct Recurrence {
    kernel: Kernel,
    blocks: usize,
    arguments: Vec<Argument>,
}

impl Recurrence {
    /// `inputs` are the query, key, value, log decay and strength, none in parts.
    pub fn new(plan: &Plan, program: &Program, recur: &Recur, inputs: [Floats; 5], output: Floats) -> Result<Self> {
        let FoldSpec::Recur { key_heads, key_width, value_heads, value_width } = program.folds()[recur.fold.0] else {
            unreachable!("the builder gives a recurrence its own kind of state");
        };
        if !key_width.is_multiple_of(4) || key_width > WIDEST_KEY || !value_width.is_multiple_of(4) {
            return Err(Error::Unsupported(format!("recurrent heads of {key_width} x {value_width} on CUDA")));
        }
        let kernel = Defines::default()
            .flag("DELTA", recur.rule == RecurRule::Delta)
            .with("KEY_HEADS", key_heads)
            .with("KEY", key_width)
            .with("VALUE_HEADS", value_heads)
            .with("VALUE", value_width)
            .with("LANES", lanes(key_width))
            .with("JOURNAL_ROWS", plan.folds.journal_rows().max(1))
            .kernel("recur.cu", "recur");
        let mut arguments: Vec<_> = inputs.iter().flat_map(|input| [input.argument(), input.stride.into()]).collect();
        let state = Argument::At(Region::Slots, plan.folds.offsets[recur.fold.0]);
        arguments.extend(arguments![state, plan.slot_bytes / 4, output.argument(), output.stride]);
        Ok(Self { kernel, blocks: value_heads * value_width.div_ceil(slab(key_width)), arguments })
    }
}

impl Stage for Recurrence {
    fn rows(&self) -> RowSet {
        RowSet::All
    }

    fn launches(&self, setting: &Setting) -> Vec<Launch> {
        vec![Launch {
            label: "recur".to_owned(),
            kernel: self.kernel.clone(),
            grid: [self.blocks, setting.shape.rows.min(SEGMENTS_AT_ONCE)],
            threads: THREADS,
            shared_bytes: 0,
            arguments: self.arguments.clone(),
        }]
    }
}
