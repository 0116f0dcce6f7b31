//! Where a back end rounds, and numbers that carry a bound on what that rounding can do.

use std::ops::{Add, Mul};

use verbatim_program::{Arithmetic, Backend, FloatType, Multiplier};

/// The spacing of f32 at 1: twice the error of one rounded operation.
pub(crate) const ULP: f64 = f32::EPSILON as f64;
/// The largest relative error of rounding to bf16.
pub(crate) const BF16_ERROR: f64 = 1.0 / 256.0;

/// What is lost where a factor underflows to zero before it meets a large one.
const UNDERFLOW: f64 = 1e-33;

/// Where a back end is narrower than f32. Everything else is held to a few f32 roundings.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rounding {
    /// Cached keys and values.
    pub bf16_cache: bool,
    /// Weights, inputs of products, and attention's queries and probabilities.
    pub bf16_operands: bool,
    /// Inputs of products with quantised weights, scaled so that the largest of each 32 is 127.
    pub int8_inputs: bool,
    /// Inputs and sums of a linear op whose FP8 matrix wants FP8 inputs.
    pub fp8_inputs: bool,
}

impl Rounding {
    pub const NONE: Self = Self { bf16_cache: false, bf16_operands: false, int8_inputs: false, fp8_inputs: false };

    /// A back end that states no rules is allowed nothing.
    pub fn of(backend: &dyn Backend) -> Self {
        backend.rules().map_or(Self::NONE, Self::from)
    }
}

impl From<Arithmetic> for Rounding {
    fn from(rules: Arithmetic) -> Self {
        let (bf16_operands, int8_inputs) = match rules.multiplier {
            Multiplier::Fma { .. } => (false, true),
            Multiplier::TensorCores { .. } => (true, false),
        };
        Self { bf16_cache: true, bf16_operands, int8_inputs, fp8_inputs: rules.fp8_inputs }
    }
}

pub(crate) type Row = Vec<Bounded>;

/// A true value, and how far a back end may be from it. A bound that is not finite says that nothing is known.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Bounded {
    pub value: f64,
    pub bound: f64,
}

impl Bounded {
    pub fn exact(value: impl Into<f64>) -> Self {
        Self { value: value.into(), bound: 0.0 }
    }

    pub fn widened(self, by: f64) -> Self {
        Self { value: self.value, bound: self.bound + by }
    }

    /// After `count` more f32 operations.
    pub fn rounded(self, count: f64) -> Self {
        self.widened(count * ULP * self.value.abs() + UNDERFLOW)
    }

    /// Through a smooth function.
    pub fn map(self, function: impl Fn(f64) -> f64) -> Self {
        let value = function(self.value);
        let reach = |offset: f64| (function(self.value + offset) - value).abs();
        Self {
            value,
            bound: if self.bound.is_finite() { reach(self.bound).max(reach(-self.bound)) } else { self.bound },
        }
    }

    /// Where the whole interval rounds to one bf16 the result is known exactly, which keeps chains of ops tight.
    pub fn to_bf16(self) -> Self {
        let (low, high) = (bf16(self.value - self.bound), bf16(self.value + self.bound));
        let value = bf16(self.value);
        Self { value, bound: if self.bound.is_finite() { (high - value).max(value - low) } else { self.bound } }
    }
}

impl Add for Bounded {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { value: self.value + other.value, bound: self.bound + other.bound }.rounded(1.0)
    }
}

impl Mul for Bounded {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        let bound = self.bound * (other.value.abs() + other.bound) + self.value.abs() * other.bound;
        Self { value: self.value * other.value, bound }.rounded(1.0)
    }
}

pub(crate) fn bf16(value: f64) -> f64 {
    f64::from(FloatType::Bf16.round(value as f32))
}

/// The error of an f32 sum of `terms` terms in any order, over the sum of their magnitudes. Rounding errors grow with
/// the square root of their number; the worst case, which is linear, would hide a dropped term.
pub(crate) fn sum_error(terms: usize) -> f64 {
    (4.0 + 2.0 * (terms as f64).sqrt()) * ULP
}

/// Adds up errors of unrelated sign, each at most the size given.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Spread {
    worst: f64,
    squares: f64,
}

impl Spread {
    #[inline(always)]
    pub fn include(&mut self, error: f64) {
        self.worst += error;
        self.squares += error * error;
    }

    /// The worst case, or if that is less, more than eight standard deviations of uniform errors.
    pub fn bound(self) -> f64 {
        self.worst.min(5.0 * self.squares.sqrt())
    }
}
