//! The elementary functions of `maths.cuh` in the CUDA kernels, operation for operation, and their trees of sums.

use std::f32::consts::{LN_2, LOG2_E};

use verbatim_program::{Activation, ERFC_SERIES, ERFC_SLOPE};

use crate::hardware::NAN;
use crate::hardware::special::{ex2, lg2, rcp};

pub fn exponential(x: f32) -> f32 {
    ex2(x * LOG2_E)
}

pub fn logarithm(x: f32) -> f32 {
    lg2(x) * LN_2
}

/// `ln(1 + x)`, which near zero is `2 atanh(x / (2 + x))` by its series.
pub fn logarithm_1p(x: f32) -> f32 {
    let s = x * rcp(2.0 + x);
    if s.abs() < 0.25 {
        let terms = [2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0];
        s * terms.into_iter().fold(2.0 / 11.0, |tail: f32, term| tail.mul_add(s * s, term))
    } else {
        logarithm(1.0 + x)
    }
}

pub fn sigmoid(x: f32) -> f32 {
    rcp(1.0 + exponential(-x))
}

pub fn activate(function: Activation, x: f32) -> f32 {
    /// `2 sqrt(2 / pi)`, since `(1 + tanh z) / 2` is `sigmoid(2 z)`.
    const GELU_SLOPE: f32 = 1.595_769_2;
    let rectified = if x < 0.0 { 0.0 } else { x };
    match function {
        Activation::Silu => x * sigmoid(x),
        Activation::Swish { slope } => x * sigmoid(slope * x),
        Activation::GeluTanh => x * sigmoid(GELU_SLOPE * (0.044715 * x).mul_add(x * x, x)),
        Activation::GeluErf => gelu_erf(x),
        Activation::Sigmoid => sigmoid(x),
        Activation::ReluSquared => rectified * rectified,
        Activation::Softplus => rectified + logarithm_1p(exponential(-x.abs())),
        Activation::SoftCap(cap) => cap * tanh(x / cap),
        Activation::SignedRoot(_) if x == 0.0 => 0.0,
        Activation::SignedRoot(floor) => (if x.abs() < floor { floor } else { x.abs() }).sqrt().copysign(x),
        Activation::Clamp { low, .. } if x < low => low,
        Activation::Clamp { high, .. } if x > high => high,
        Activation::Clamp { .. } => x,
    }
}

fn gelu_erf(x: f32) -> f32 {
    let t = rcp(x.abs().mul_add(ERFC_SLOPE, 1.0));
    let series = ERFC_SERIES[1..].iter().fold(ERFC_SERIES[0], |sum, &coefficient| sum.mul_add(t, coefficient));
    let tail = t * series * exponential(x * x * -0.5);
    x * if x < 0.0 { tail } else { 1.0 - tail }
}

/// Near zero it is a Padé approximant.
fn tanh(z: f32) -> f32 {
    let square = z * z;
    if square < 0.5 {
        z * (square + 105.0).mul_add(square, 945.0) / 15f32.mul_add(square, 420.0).mul_add(square, 945.0)
    } else {
        let decay = exponential(-2.0 * z.abs());
        ((1.0 - decay) / (1.0 + decay)).copysign(z)
    }
}

/// The largest value that is not NaN.
pub fn largest(values: &[f32]) -> f32 {
    values.iter().copied().fold(f32::NEG_INFINITY, f32::max)
}

/// An integer with the same order as the float, and one value for both zeros.
pub fn ordered(value: f32) -> u32 {
    // The card's NaN is positive, whichever sign this processor gives it.
    let bits = if value.is_nan() { NAN } else { value + 0.0 }.to_bits();
    if bits >> 31 == 1 { !bits } else { bits | 1 << 31 }
}

/// The sum as a warp or a block makes it from one value in each thread: neighbours, then neighbouring pairs, and so on.
pub fn tree_sum(values: &[f32]) -> f32 {
    match values {
        [] => 0.0,
        [only] => *only,
        _ => {
            let (low, high) = values.split_at(values.len().next_power_of_two() / 2);
            tree_sum(low) + tree_sum(high)
        }
    }
}

/// The sum in order, from zero.
pub fn chain_sum(values: impl IntoIterator<Item = f32>) -> f32 {
    values.into_iter().fold(0.0, |sum, value| sum + value)
}

/// Deals `values` in turn to `lanes` chains, `neighbours` at a time, and adds the chains by a tree.
pub fn dealt_sum(values: &[f32], lanes: usize, neighbours: usize) -> f32 {
    let chain = |lane: usize| chain_sum(values.chunks(neighbours).skip(lane).step_by(lanes).flatten().copied());
    tree_sum(&(0..lanes).map(chain).collect::<Vec<_>>())
}
