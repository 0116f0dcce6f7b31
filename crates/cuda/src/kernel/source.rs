//! The text that is compiled for one kernel: the `#define`s that specialise it, and the `#include` of its file.

use std::fmt::{Display, Write};
use std::sync::Arc;

use verbatim_program::Activation;

/// A translation unit, and the one kernel in it that is wanted.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Kernel {
    pub entry: &'static str,
    pub source: Arc<str>,
}

#[derive(Debug, Clone, Default)]
pub struct Defines(String);

impl Defines {
    pub fn with(mut self, name: &str, value: impl Display) -> Self {
        let _ = writeln!(self.0, "#define {name} {value}");
        self
    }

    /// Defines `name` as 1 or 0.
    pub fn flag(self, name: &str, on: bool) -> Self {
        self.with(name, u8::from(on))
    }

    /// The kernel named `entry`, which is in `file` or in the text `after` it.
    pub fn kernel(&self, file: &str, after: &str, entry: &'static str) -> Kernel {
        Kernel { entry, source: format!("{}#include \"{file}\"\n{after}", self.0).into() }
    }
}

/// A float as source text, to the bit.
pub fn float_literal(value: f32) -> String {
    format!("__uint_as_float({:#x}u)", value.to_bits())
}

/// The expression that applies `function` to `x`; see `kernels/maths.cuh`.
pub fn activation_call(function: Activation, x: &str) -> String {
    match function {
        Activation::Silu => format!("silu({x})"),
        Activation::Swish { slope } => format!("swish({x}, {})", float_literal(slope)),
        Activation::GeluTanh => format!("gelu_tanh({x})"),
        Activation::GeluErf => format!("gelu_erf({x})"),
        Activation::Sigmoid => format!("sigmoid({x})"),
        Activation::ReluSquared => format!("relu_squared({x})"),
        Activation::Softplus => format!("softplus({x})"),
        Activation::SoftCap(cap) => format!("soft_cap({x}, {})", float_literal(cap)),
        Activation::SignedRoot(floor) => format!("signed_root({x}, {})", float_literal(floor)),
        Activation::Clamp { low, high } => format!("clamp({x}, {}, {})", float_literal(low), float_literal(high)),
    }
}
