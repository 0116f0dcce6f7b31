//! The constants that fix this back end's bits, all taken from one [`Arithmetic`].

use verbatim_program::{Arithmetic, AttentionOrder, Multiplier, NormOrder, Order, RecurrenceOrder, RunTotal};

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

// The rules that belong to no node, and that the width of a vector fixes.
const _: () = {
    assert!(!RULES.fp8_inputs && BLOCK == 2 * LANES && RULES.sampler.lanes == LANES && RULES.sampler.neighbours == 1);
    assert!(matches!(RULES.sampler.runs, RunTotal::ChainInF64));
};

/// Whether the kernels add in the order that a node is stamped with. Each kind of op has a kernel for one order, which
/// the width of a vector or the shape of a loop fixes.
pub fn has_kernel_for(order: Order) -> bool {
    match order {
        Order::AsWritten => true,
        Order::Product { parts } => parts == 1,
        Order::Norm(order) => order == NormOrder::Strided { lanes: LANES },
        Order::Attention(order) => order == AttentionOrder { span_keys: SPAN, tile_keys: SPAN, mass_lanes: LANES },
        Order::Recurrence(order) => order == RecurrenceOrder { lanes: 1, chains: 1 },
        Order::Router { lanes } | Order::Indexer { lanes } => lanes == 1,
    }
}
