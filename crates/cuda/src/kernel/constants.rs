//! The numbers that the host and the kernels share. Those that fix bits come from [`ARITHMETIC`].

use verbatim_program::{
    AdapterOrder, Arithmetic, MAX_ADAPTER_RANK, MAX_ADAPTERS, Multiplier, NormOrder, NormRule, PAGE_TOKENS, RunTotal,
    SplitRule,
};

pub const ARITHMETIC: Arithmetic = Arithmetic::CUDA_1;

/// Threads in a warp, and in the four warps that one `wgmma` takes.
pub const WARP: usize = 32;
pub const WARPGROUP: usize = 4 * WARP;
/// The neighbouring columns of a row that one thread of a row-wise kernel holds. Rows of f32 are padded to these.
pub const OCTET: usize = 8;
/// A panel is this many columns of bf16 rows, laid out as tensor cores read them; see `kernels/common.cuh`.
pub const PANEL_COLUMNS: usize = 64;
pub const PANEL_ROW_BYTES: usize = 2 * PANEL_COLUMNS;
/// A panel's layout repeats after this many rows, so a flat copy must start at a multiple of it.
pub const SWIZZLE_ROWS: usize = 8;
/// An index that names nothing.
pub const NONE: u32 = u32::MAX;

const SPLIT: SplitRule = ARITHMETIC.split.expect("the kernels split sums");
/// The parts of a split product's sums.
pub const SPLIT_PARTS: usize = SPLIT.parts;

/// The parts of the sums of an adapter's first product.
pub const SHRINK_PARTS: usize = match ARITHMETIC.adapters {
    AdapterOrder::Continued { down_parts } => down_parts,
    AdapterOrder::Added => panic!("the kernels go on from a product's own sums"),
};

/// The columns that a thread sums for a hyper-connection's gates, and the threads whose sums one tree adds.
pub const GATE_RUN_COLUMNS: usize = 4;
pub const GATE_RUNS: usize = match ARITHMETIC.branch_gates {
    NormOrder::Runs { columns: GATE_RUN_COLUMNS, tree } => tree,
    NormOrder::Runs { .. } | NormOrder::Strided { .. } => panic!("the kernel gives each thread one load"),
};

/// The logits that one block of the sampler surveys, and the threads that it has.
pub const CHUNK: usize = ARITHMETIC.sampler.run_tokens;
pub const SURVEYORS: usize = ARITHMETIC.sampler.lanes;
/// The threads of the block that finishes a pick. Each takes one chunk's summary.
pub const DECIDERS: usize = match ARITHMETIC.sampler.runs {
    RunTotal::Tree(runs) => runs,
    RunTotal::ChainInF64 | RunTotal::Integers { .. } => panic!("the kernels add chunks by a tree"),
};

/// The values of an [`OutcomeRecord`](super::records::OutcomeRecord)'s status.
pub const PICKED: u32 = 0;
pub const NON_FINITE: u32 = 1;
pub const NOTHING_ALLOWED: u32 = 2;

// The rules that no constant carries to the kernels, because an instruction or a layout fixes them.
const _: () = {
    assert!(matches!(ARITHMETIC.multiplier, Multiplier::TensorCores { step: 16 }) && SPLIT.block == PANEL_COLUMNS);
    assert!(matches!(ARITHMETIC.norm, NormRule::Runs { columns: OCTET, widest_tree: WARP }));
    assert!(ARITHMETIC.attention.tile_keys == PAGE_TOKENS && ARITHMETIC.attention.mass_lanes == 4);
    assert!(ARITHMETIC.attention.span_keys.is_multiple_of(PAGE_TOKENS));
    assert!(ARITHMETIC.recurrence.chains == 4 && ARITHMETIC.sampler.neighbours == 4);
    assert!(ARITHMETIC.router_lanes == WARP && ARITHMETIC.indexer_lanes == 4);
    assert!(MAX_ADAPTERS <= WARP);
};

/// The text of `constants.cuh`.
pub fn header() -> String {
    macro_rules! declare {
        ($($name:ident),*) => { [$(format!("constexpr u32 {} = {}u;\n", stringify!($name), $name)),*].concat() };
    }
    let sizes = declare!(WARPGROUP, PAGE_TOKENS, PANEL_COLUMNS, PANEL_ROW_BYTES, MAX_ADAPTER_RANK, NONE);
    let orders = declare!(SPLIT_PARTS, SHRINK_PARTS, CHUNK, SURVEYORS, DECIDERS);
    sizes + &orders + &declare!(PICKED, NON_FINITE, NOTHING_ALLOWED)
}
