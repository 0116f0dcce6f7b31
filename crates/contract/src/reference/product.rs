//! Ops that read a matrix.

use std::ops::Range;

use verbatim_program::{Format, Matrix, Result, Rows};

use super::fp8;
use crate::rounding::{Bounded, Rounding, Row, Spread, ULP, bf16, sum_error};

const INT8_BLOCK: usize = 32;

#[derive(Clone, Copy)]
struct Weight {
    value: f64,
    /// How far from `value` the back end's weight may be.
    bound: f64,
    /// The size of the terms that make it up. Affine scales and biases may be summed apart, and cancel only then.
    magnitude: f64,
}

/// Rows of a matrix, as a back end sees them.
pub struct Weights {
    weights: Vec<Weight>,
    format: Format,
    rounding: Rounding,
}

impl Weights {
    pub fn read(matrix: &Matrix, rounding: Rounding) -> Result<Self> {
        let format = matrix.format();
        let mut weights = decode(matrix, 0..matrix.rows())?;
        if rounding.bf16_operands {
            for weight in &mut weights {
                let rounded = bf16(weight.value);
                match format {
                    Format::Float(_) | Format::Affine { .. } | Format::Grouped(_) => weight.value = rounded,
                    // Their f32 scale may be applied to the weight, which rounds, or to the sum, which does not.
                    Format::Nvfp4 | Format::Fp8 | Format::Fp8Block => weight.bound = (rounded - weight.value).abs(),
                }
            }
        }
        let fp8_inputs = rounding.fp8_inputs && format == Format::Fp8 && matrix.wants_fp8_inputs();
        if fp8_inputs {
            // Tensor cores take the codes as they are.
            weights.iter_mut().for_each(|weight| weight.bound = 0.0);
        }
        Ok(Self { weights, format, rounding: Rounding { fp8_inputs, ..rounding } })
    }

    pub fn times(&self, input: &[Bounded], bias: Option<&[f32]>) -> Row {
        let input = self.narrow(input);
        let output = self
            .weights
            .chunks(input.len())
            .map(|weights| dot(weights, &input).widened(self.cutting_error(weights, &input)));
        match bias {
            Some(bias) => output.zip(bias).map(|(sum, &bias)| sum + Bounded::exact(bias)).collect(),
            None => output.collect(),
        }
    }

    /// Each of `heads` runs of the rows, times its run of the input.
    pub fn times_by_head(&self, input: &[Bounded], heads: usize) -> Row {
        let mut output = Row::new();
        for (weights, input) in self.weights.chunks(self.weights.len() / heads).zip(input.chunks(input.len() / heads)) {
            let input = self.narrow(input);
            output.extend(weights.chunks(input.len()).map(|weights| dot(weights, &input)));
        }
        output
    }

    fn cutting_error(&self, weights: &[Weight], input: &[Bounded]) -> f64 {
        if !self.rounding.fp8_inputs {
            return 0.0;
        }
        fp8::cutting_error(&weights.iter().zip(input).map(|(weight, x)| (weight.value, x.value)).collect::<Vec<_>>())
    }

    fn narrow(&self, input: &[Bounded]) -> Row {
        if self.rounding.fp8_inputs {
            fp8::round_inputs(&input.iter().map(|x| x.to_bf16()).collect::<Row>())
        } else if self.rounding.bf16_operands {
            input.iter().map(|x| x.to_bf16()).collect()
        } else if self.rounding.int8_inputs && !matches!(self.format, Format::Float(_)) {
            input.chunks(INT8_BLOCK).flat_map(allow_int8).collect()
        } else {
            input.to_vec()
        }
    }
}

pub fn embed(table: &Matrix, token: usize, rounding: Rounding) -> Result<Row> {
    let decoding = if matches!(table.format(), Format::Float(_)) { 0.0 } else { ULP };
    let embedded = |Weight { value, magnitude, .. }| {
        let narrowing = if rounding.bf16_operands && value.is_finite() { (bf16(value) - value).abs() } else { 0.0 };
        Bounded { value, bound: narrowing + if value.is_finite() { decoding * magnitude } else { 0.0 } }
    };
    Ok(decode(table, token..token + 1)?.into_iter().map(embedded).collect())
}

fn decode(matrix: &Matrix, rows: Range<usize>) -> Result<Vec<Weight>> {
    let mut stored = Rows::default();
    matrix.read(rows.clone(), &mut stored)?;
    let group = matrix.format().group().unwrap_or(1);
    let weight = |(index, value): (usize, f32)| {
        let (value, bias) = (f64::from(value), f64::from(stored.biases.get(index / group).copied().unwrap_or(0.0)));
        Weight { value, bound: 0.0, magnitude: (value - bias).abs() + bias.abs() }
    };
    Ok(matrix.decode(rows)?.into_iter().enumerate().map(weight).collect())
}

/// Widens each bound by the distance to the block's grid, or by half a step if the inputs are not known exactly.
fn allow_int8(block: &[Bounded]) -> Row {
    let largest = block.iter().map(|x| x.value.abs() + x.bound).fold(f64::MIN_POSITIVE, f64::max);
    let (step, known) = (largest / 127.0, block.iter().all(|x| x.bound == 0.0));
    let distance = |x: f64| if known { (x - (x / step).round() * step).abs() } else { step / 2.0 };
    block.iter().map(|x| x.widened(distance(x.value) + 4.0 * ULP * largest)).collect()
}

fn dot(weights: &[Weight], input: &[Bounded]) -> Bounded {
    let (mut value, mut magnitude, mut spread) = (0.0, 0.0, Spread::default());
    for (weight, x) in weights.iter().zip(input) {
        value += weight.value * x.value;
        magnitude += weight.magnitude * x.value.abs();
        spread.include(weight.value.abs() * x.bound + weight.bound * x.value.abs());
    }
    Bounded { value, bound: spread.bound() + magnitude * sum_error(input.len()) }
}
