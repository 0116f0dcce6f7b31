//! Ops that read one row and no matrix.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use verbatim_program::{Activation, Places, Rotary};

use crate::rounding::{Bounded, Row, ULP, sum_error};

pub fn add(left: &[Bounded], right: &[Bounded]) -> Row {
    left.iter().zip(right).map(|(&a, &b)| a + b).collect()
}

pub fn mul(left: &[Bounded], right: &[Bounded]) -> Row {
    left.iter().zip(right.iter().cycle()).map(|(&a, &b)| a * b).collect()
}

/// In any order.
pub fn sum(terms: impl Iterator<Item = Bounded>) -> Bounded {
    let (mut total, mut magnitude, mut count) = (Bounded::default(), 0.0, 0);
    for term in terms {
        total = Bounded { value: total.value + term.value, bound: total.bound + term.bound };
        magnitude += term.value.abs();
        count += 1;
    }
    total.widened(magnitude * sum_error(count))
}

pub fn group_sum(input: &[Bounded], group: usize) -> Row {
    input.chunks(group).flat_map(|run| vec![sum(run.iter().copied()); group]).collect()
}

pub fn norm(input: &[Bounded], group: usize, epsilon: f32, weight: Option<&[f32]>) -> Row {
    let mut weights = weight.unwrap_or(&[1.0]).iter().cycle().copied().map(Bounded::exact);
    let mut output = Row::new();
    for run in input.chunks(group) {
        let mean = |part: fn(Bounded) -> f64| run.iter().map(|&x| part(x * x)).sum::<f64>() / group as f64;
        let square = Bounded { value: mean(|x| x.value), bound: mean(|x| x.bound) };
        let square = square.widened(square.value * sum_error(group)) + Bounded::exact(epsilon);
        let factor = square.map(|square| square.max(f64::MIN_POSITIVE).sqrt().recip()).rounded(4.0);
        let factor = if square.value.is_nan() { square } else { factor };
        output.extend(run.iter().zip(&mut weights).map(|(&x, weight)| x * factor * weight));
    }
    output
}

pub fn activate(input: &[Bounded], function: Activation) -> Row {
    input.iter().map(|&x| activation(x, function)).collect()
}

pub fn activation(x: Bounded, function: Activation) -> Bounded {
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    // Rounding the argument of an exponential costs as many ulps as the argument is large.
    let exponential_ulps = 8.0 + 2.0 * x.value.abs();
    // `1 + tanh`, `1 - 2 / (1 + e^x)` and `ln(1 + e^x)` cancel, so their error is absolute.
    let cancelled = 8.0 * ULP;
    match function {
        Activation::Silu => x.map(|x| x * sigmoid(x)).rounded(exponential_ulps),
        Activation::Swish { slope } => {
            let slope = f64::from(slope);
            x.map(|x| x * sigmoid(slope * x)).rounded(8.0 + 3.0 * (slope * x.value).abs())
        }
        Activation::Sigmoid => x.map(sigmoid).rounded(exponential_ulps),
        Activation::GeluTanh => x
            .map(|x| x / 2.0 * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh()))
            .widened(cancelled * x.value.abs()),
        Activation::GeluErf => x.map(|x| x / 2.0 * libm::erfc(-x * FRAC_1_SQRT_2)).widened(cancelled * x.value.abs()),
        Activation::ReluSquared => x.map(|x| if x < 0.0 { 0.0 } else { x * x }).rounded(1.0),
        Activation::Softplus => x.map(|x| x.max(0.0) + (-x.abs()).exp().ln_1p()).rounded(8.0).widened(cancelled),
        Activation::SoftCap(cap) => {
            let cap = f64::from(cap);
            x.map(|x| cap * (x / cap).tanh()).widened(cancelled * cap)
        }
        Activation::SignedRoot(floor) => {
            let root = |x: f64| if x == 0.0 { 0.0 } else { x.signum() * x.abs().max(floor.into()).sqrt() };
            x.map(root).rounded(4.0)
        }
        Activation::Clamp { low, high } => x.map(|x| x.clamp(low.into(), high.into())),
    }
}

pub fn rope(input: &[Bounded], rotary: &Rotary, position: usize, places: &Places) -> Row {
    let mut output = input.to_vec();
    let (pairs, magnitude) = (rotary.frequencies.len(), f64::from(rotary.magnitude_at(position)));
    for (index, angle) in rotary.angles(position, places).enumerate() {
        let (sine, cosine) = f64::from(angle).sin_cos();
        let [sine, negated, cosine] =
            [sine, -sine, cosine].map(|x| Bounded { value: x * magnitude, bound: 3.0 * ULP * magnitude });
        for head in output.chunks_mut(rotary.head_width) {
            let (first, second) = (head[index], head[index + pairs]);
            head[index] = first * cosine + second * negated;
            head[index + pairs] = second * cosine + first * sine;
        }
    }
    output
}
