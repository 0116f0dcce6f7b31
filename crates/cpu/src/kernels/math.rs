//! Elementary functions on vectors. The system's maths library differs between machines, so it is never used.

use std::f32::consts::LOG2_E;

use verbatim_program::{Activation, ERFC_SERIES, ERFC_SLOPE};

use crate::isa::{Vectors, vectorised};
use crate::simd::{LANES, Simd};

/// Adding this rounds a small float to the nearest even integer, and leaves that integer in the low bits.
pub const ROUNDER: f32 = 12_582_912.0;

/// Sets each vector of `$into` to `$value`, computed from the same columns of some slices.
macro_rules! map_columns {
    ($v:ident, $into:expr, ($($name:ident = $from:expr),*) => $value:expr) => {
        for at in (0..$into.len()).step_by($crate::simd::LANES) {
            $(let $name = $v.load_or(&$from[at..], 0.0);)*
            $v.store_some($value, &mut $into[at..]);
        }
    };
}

pub(crate) use map_columns;

/// The polynomial with these coefficients, highest power first.
#[inline(always)]
fn horner<V: Simd, const N: usize>(v: V, x: V::Floats, coefficients: [f32; N]) -> V::Floats {
    let mut value = v.splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        value = v.fma(value, x, v.splat(coefficient));
    }
    value
}

/// Within one unit in the last place; zero below -87, so never subnormal, and infinite above 88.
#[inline(always)]
pub fn exp<V: Simd>(v: V, x: V::Floats) -> V::Floats {
    // ln 2, in a part whose multiples are exact and the rest.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let rounded = v.fma(x, v.splat(LOG2_E), v.splat(ROUNDER + 127.0));
    let power = rounded - v.splat(ROUNDER + 127.0);
    let rest = v.fma(power, v.splat(-LN_2[1]), v.fma(power, v.splat(-LN_2[0]), x));
    let series = horner(v, rest, [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0]);
    let value = series * v.as_floats(v.shift_left(v.as_ints(rounded), 23));
    v.if_less(x, v.splat(-87.0), v.splat(0.0), v.if_less(v.splat(88.0), x, v.splat(f32::INFINITY), value))
}

/// `numerator * sigmoid(x)`.
#[inline(always)]
fn times_sigmoid<V: Simd>(v: V, numerator: V::Floats, x: V::Floats) -> V::Floats {
    numerator / (v.splat(1.0) + exp(v, v.splat(0.0) - x))
}

#[inline(always)]
fn tanh<V: Simd>(v: V, x: V::Floats) -> V::Floats {
    // Near zero the quotient below cancels, so the Taylor series takes over.
    const SERIES: [f32; 6] =
        [21844.0 / 6_081_075.0, -1382.0 / 155_925.0, 62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0];
    let (one, square) = (v.splat(1.0), x * x);
    let near = v.fma(x * square, horner(v, square, SERIES), x);
    let far = one - v.splat(2.0) / (exp(v, x + x) + one);
    v.if_less(square, v.splat(0.16), near, far)
}

#[inline(always)]
fn gelu_erf<V: Simd>(v: V, x: V::Floats) -> V::Floats {
    let (zero, one) = (v.splat(0.0), v.splat(1.0));
    let t = one / v.fma(v.if_less(x, zero, zero - x, x), v.splat(ERFC_SLOPE), one);
    let tail = t * horner(v, t, ERFC_SERIES) * exp(v, x * x * v.splat(-0.5));
    x * v.if_less(x, zero, tail, one - tail)
}

pub fn activate(vectors: Vectors, function: Activation, values: &mut [f32]) {
    vectorised!(vectors, v => apply(v, function, values));
}

#[inline(always)]
fn apply<V: Simd>(v: V, function: Activation, values: &mut [f32]) {
    match function {
        Activation::Silu => map_columns!(v, values, (x = values) => times_sigmoid(v, x, x)),
        Activation::Swish { slope } => map_columns!(v, values, (x = values) => times_sigmoid(v, x, v.splat(slope) * x)),
        Activation::Sigmoid => map_columns!(v, values, (x = values) => times_sigmoid(v, v.splat(1.0), x)),
        Activation::GeluTanh => {
            // (1 + tanh(u)) / 2 is sigmoid(2u).
            const TWICE_ROOT: f32 = 1.595_769_2;
            let (cubic, linear) = (v.splat(TWICE_ROOT * 0.044_715), v.splat(TWICE_ROOT));
            map_columns!(v, values, (x = values) => times_sigmoid(v, x, x * v.fma(x * x, cubic, linear)));
        }
        Activation::GeluErf => map_columns!(v, values, (x = values) => gelu_erf(v, x)),
        Activation::ReluSquared => map_columns!(v, values, (x = values) => {
            let positive = v.max(v.splat(0.0), x);
            positive * positive
        }),
        Activation::Softplus => values.iter_mut().for_each(|x| *x = softplus(*x)),
        Activation::SoftCap(cap) => map_columns!(v, values, (x = values) => v.splat(cap) * tanh(v, x / v.splat(cap))),
        Activation::SignedRoot(floor) => values.iter_mut().for_each(|x| *x = signed_root(*x, floor)),
        Activation::Clamp { low, high } => {
            map_columns!(v, values, (x = values) => v.min(v.splat(high), v.max(v.splat(low), x)));
        }
    }
}

#[inline(always)]
fn signed_root(x: f32, floor: f32) -> f32 {
    if x.abs() > 0.0 { x.abs().max(floor).sqrt().copysign(x) } else { x }
}

/// Scalar: models apply it to one number for each head.
fn softplus(x: f32) -> f32 {
    let tail = libm::log1pf(libm::expf(-x.abs()));
    if x > 0.0 { x + tail } else { tail }
}

/// Column `i` joins the chain of lane `i % 16`.
#[inline(always)]
pub fn dot<V: Simd>(v: V, left: &[f32], right: &[f32]) -> f32 {
    let mut sums = v.splat(0.0);
    for (left, right) in left.chunks(LANES).zip(right.chunks(LANES)) {
        sums = v.fma(v.load_or(left, 0.0), v.load_or(right, 0.0), sums);
    }
    v.sum_lanes(sums)
}

/// The largest of `floor` and `values`, ignoring NaN.
#[inline(always)]
pub fn largest<V: Simd>(v: V, values: &[f32], floor: f32) -> f32 {
    let mut largest = v.splat(floor);
    for chunk in values.chunks(LANES) {
        largest = v.max(v.load_or(chunk, floor), largest);
    }
    v.max_lane(largest)
}

/// Whether no value is infinite or NaN.
#[inline(always)]
pub fn all_finite(values: &[f32]) -> bool {
    values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest)) < f32::INFINITY.to_bits()
}

#[cfg(test)]
mod tests {
    use super::{exp, tanh};
    use crate::simd::Simd;
    use crate::simd::scalar::{Floats, Scalar};

    fn worst_error(function: fn(Scalar, Floats) -> Floats, truth: fn(f64) -> f64, bound: f32) -> f64 {
        let error = |step: i32| {
            let x = (step as f32 + 0.5) / 20_000.0 * bound;
            (f64::from(Scalar.lanes(function(Scalar, Scalar.splat(x)))[0]) / truth(f64::from(x)) - 1.0).abs()
        };
        (-20_000..20_000).map(error).fold(0.0, f64::max) / f64::from(f32::EPSILON)
    }

    #[test]
    fn functions_are_accurate() {
        assert!(worst_error(exp, f64::exp, 87.0) < 1.0);
        assert!(worst_error(tanh, f64::tanh, 3.0) < 3.0);
    }

    #[test]
    fn exp_keeps_its_limits() {
        let exp = |x| Scalar.lanes(exp(Scalar, Scalar.splat(x)))[0];
        assert_eq!([f32::NEG_INFINITY, f32::MIN, 0.0, f32::MAX].map(exp), [0.0, 0.0, 1.0, f32::INFINITY]);
        assert!(exp(f32::NAN).is_nan());
    }
}
