//! Deliberate faults that the kernel contract must catch. Only [`Cpu::controls`] can switch one on.

use std::sync::atomic::{AtomicU32, Ordering};

use half::bf16;
use verbatim_program::{Backend, Format};

use crate::Cpu;
use crate::isa::Vectors;
use crate::kernels::tile::Tile;
use crate::simd::LANES;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    DroppedTail,
    HalfPrecisionSum,
    SplitByRowCount,
    SplitByHistory,
    FusedRounding,
    UnmaskedKey,
    MaskByZero,
    WideWindow,
    SharedSink,
    StaleSlot,
    FoldedDraft,
    ForgottenDrafts,
    ShortCopy,
    TieToHigherExpert,
    NoiseByRow,
    SharedAdapter,
    SharedDecay,
    UnbalancedGates,
    ShiftedOffsets,
    EarlyBlockKey,
    TieToLaterBlock,
    UnchosenKeys,
    UnhiddenKey,
    CausalPicture,
    FirstOfBlock,
}

/// Each fault, its name, and the cases that must catch it.
const CONTROLS: [(Fault, &str, &str); 25] = [
    (Fault::CausalPicture, "a picture that sees no later key", "picture/two-way/window20"),
    (Fault::FirstOfBlock, "a block's first patch recalled for all", "tower/pooled"),
    (Fault::DroppedTail, "a dropped last column", "linear/bf16/50x72/accuracy"),
    (Fault::HalfPrecisionSum, "a half-precision sum", "integers/bf16/wide-sums"),
    (Fault::SplitByRowCount, "a split chosen by row count", "linear/bf16/63x1024/width"),
    (Fault::SplitByHistory, "a split that changes from run to run", "linear/bf16/50x72/repeat"),
    (Fault::FusedRounding, "a fused product that rounds differently", "gated/bf16+bf16/fusion"),
    (Fault::UnmaskedKey, "an unmasked key", "attend/2x3x64/full/width"),
    (Fault::MaskByZero, "a mask that multiplies by zero", "attend/2x3x64/full/non-finite"),
    (Fault::WideWindow, "a window one key too wide", "attend/2x2x64/window20/accuracy"),
    (Fault::SharedSink, "one sink for the heads that share keys", "attend/sinks/window128/accuracy"),
    (Fault::StaleSlot, "a slot that is not cleared", "recur/delta/2x32x4x16/stale"),
    (Fault::FoldedDraft, "tentative rows folded at once", "recur/delta/2x32x4x16/rollback"),
    (Fault::ForgottenDrafts, "kept rows forgotten", "conv/50x2/rollback"),
    (Fault::ShortCopy, "a page copied in part", "attend/2x3x64/full/transfer"),
    (Fault::TieToHigherExpert, "routing ties to the higher expert", "route/"),
    (Fault::NoiseByRow, "noise keyed by the row in the step", "/pick-invariance"),
    (Fault::SharedAdapter, "the first row's adapter for all", "gated/bf16+bf16/adapters"),
    (Fault::SharedDecay, "one decay for all of a head's channels", "recur/channels/2x32x2x32/accuracy"),
    (Fault::UnbalancedGates, "gates balanced one round too few", "branch-gates/2x528/2/accuracy"),
    (Fault::ShiftedOffsets, "a short pool that takes the first offsets", "pool/4x128/accuracy"),
    (Fault::EarlyBlockKey, "a block's key kept by its first row", "choose/3x24/9x16/accuracy"),
    (Fault::TieToLaterBlock, "an indexer's ties to the later block", "choose/4x128/40x4/accuracy"),
    (Fault::UnchosenKeys, "the first keys in place of the chosen", "attend-chosen/pairs/2x3x64/5x4/accuracy"),
    (Fault::UnhiddenKey, "a hidden key in sight", "draft/attend-chosen/latent"),
];

impl Cpu {
    /// This back end with one deliberate fault each, as (the fault, a filter for the contract's cases that must fail,
    /// the back end). They are for checking the checks: none shares the real arithmetic's id.
    pub fn controls(&self) -> Vec<(&'static str, &'static str, Box<dyn Backend>)> {
        let faulty = |fault| Box::new(Self { fault: Some(fault), ..self.clone() }) as Box<dyn Backend>;
        CONTROLS.into_iter().map(|(fault, name, cases)| (name, cases, faulty(fault))).collect()
    }
}

impl Fault {
    fn splits(self, rows: usize) -> bool {
        static CALLS: AtomicU32 = AtomicU32::new(0);
        match self {
            // The parity of a counter's bits never settles into a period.
            Self::SplitByHistory => CALLS.fetch_add(1, Ordering::Relaxed).count_ones() % 2 == 1,
            _ => rows > 16,
        }
    }

    /// [`Tile::multiply`] with this fault, if it is one of float products, in a step of `rows` rows.
    ///
    /// # Safety
    /// As for [`Tile::multiply`].
    pub unsafe fn multiply(self, tile: &Tile, vectors: Vectors, rows: usize) {
        // SAFETY: the caller's promise. Every tile below is this one, or a run of its columns.
        unsafe {
            let Format::Float(float) = tile.format else { return tile.multiply(vectors) };
            let run = |start: usize, end: usize, resume: bool| {
                let weights = tile.weights.add(start * LANES * float.bytes());
                let inputs = tile.inputs.map(|input| input.wrapping_add(start));
                Tile { weights, inputs, columns: end - start, resume, ..*tile }.multiply(vectors);
            };
            let sums = || {
                let row = |row: usize| tile.output.add(row * tile.output_stride);
                (0..tile.rows).map(row).flat_map(|row| std::slice::from_raw_parts_mut(row, tile.panels * LANES))
            };
            match self {
                Self::DroppedTail => run(0, tile.columns - 1, tile.resume),
                Self::HalfPrecisionSum => {
                    for start in (0..tile.columns).step_by(LANES) {
                        run(start, tile.columns.min(start + LANES), tile.resume || start > 0);
                        sums().for_each(|sum| *sum = bf16::from_f32(*sum).to_f32());
                    }
                }
                Self::SplitByRowCount | Self::SplitByHistory if self.splits(rows) => {
                    run(0, tile.columns / 2, tile.resume);
                    let first: Vec<f32> = sums().map(|sum| *sum).collect();
                    run(tile.columns / 2, tile.columns, false);
                    sums().zip(first).for_each(|(sum, first)| *sum += first);
                }
                _ => tile.multiply(vectors),
            }
        }
    }
}
