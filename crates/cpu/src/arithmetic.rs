//! The constants that fix this back end's bits, all taken from one [`Arithmetic`].
//!
//! None of its rules reads a node's shape, so the kernels need no stamps.

use verbatim_program::{Arithmetic, Multiplier, NormRule, RunTotal};

use crate::simd::LANES;

pub const RULES: Arithmetic = Arithmetic::CPU_1;

/// The columns of an input that are rounded to int8 with one scale.
pub const BLOCK: usize = match RULES.multiplier {
    Multiplier::Fma { int8_block } => int8_block,
    Multiplier::TensorCores { .. } => panic!("the kernels multiply by FMAs"),
};
/// The positions in a span of attention, which has a softmax of its own.
pub const SPAN: usize = RULES.attention.span_keys;
/// The tokens whose masses are summed in f32 before they join the total in f64.
pub const RUN: usize = RULES.sampler.run_tokens;

// The rules that the width of a vector, or the shape of a loop, fixes.
const _: () = {
    assert!(RULES.split.is_none() && BLOCK == 2 * LANES && RULES.router_lanes == 1);
    assert!(matches!(RULES.norm, NormRule::Strided { lanes: LANES }));
    assert!(RULES.attention.tile_keys == SPAN && RULES.attention.mass_lanes == LANES);
    assert!(RULES.recurrence.most_lanes == 1 && RULES.recurrence.chains == 1);
    assert!(RULES.sampler.lanes == LANES && RULES.sampler.neighbours == 1);
    assert!(matches!(RULES.sampler.runs, RunTotal::ChainInF64));
};
