//! The constants that fix this back end's bits, all taken from one [`Arithmetic`].

use verbatim_program::{Arithmetic, Error, Multiplier, Program, Result, RunTotal};

pub const RULES: Arithmetic = Arithmetic::PORTABLE_1;

/// The lanes of a norm's or a softmax's sum, and the outputs in a panel.
pub const LANES: usize = 16;
/// The columns of an input that are rounded to int8 with one scale.
pub const BLOCK: usize = match RULES.multiplier {
    Multiplier::Fma { int8_block } => int8_block,
    Multiplier::TensorCores { .. } => panic!("the kernels multiply by FMAs"),
};
/// The positions in a span of attention, which has a softmax of its own.
pub const SPAN: usize = RULES.attention.span_keys;

const _: () = {
    assert!(RULES.flushes_subnormals && !RULES.fp8_inputs && BLOCK == 32 && RULES.attention.mass_lanes == LANES);
    assert!(matches!(RULES.sampler.runs, RunTotal::Integers { fraction_bits: 40 }));
};

/// Refuses a pass of which some node is stamped with another order than the CPU's, which the kernels follow.
pub fn require_kernels(program: &Program) -> Result<()> {
    let (stamped, followed) = (RULES.stamp(program), Arithmetic::CPU_1.stamp(program));
    match program.values().find(|&(value, _)| stamped.of(value) != followed.of(value)) {
        Some((value, node)) => Err(unsupported(format!("{} in the order {:?}", node.op.name(), stamped.of(value)))),
        None => Ok(()),
    }
}

pub fn unsupported(what: impl std::fmt::Display) -> Error {
    Error::Unsupported(format!("{what} on the Vulkan and Metal back end"))
}
