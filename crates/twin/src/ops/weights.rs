//! Weights as tensor cores get them: `pack.rs` and `weights.cuh` in the CUDA back end.

use std::ops::Range;

use verbatim_program::{
    FP8_BLOCK, FloatType, Format, Matrix, NVFP4_GROUP, Result, Rows, affine_code, e2m1_value, e4m3_value,
};

use crate::grid::Grid;
use crate::hardware::{power_of_two, round_to_bf16};
use crate::vectors::vectorised;

/// The kernels widen these formats to their values over two to this power, which a row's factor makes up for.
const AFFINE_SHRINK: i32 = 32;
const GROUPED_SHRINK: i32 = 64;
const NVFP4_SHRINK: i32 = 20;

/// Some rows of a matrix.
pub struct Widened {
    /// Exact in bf16.
    pub weights: Grid,
    /// For each row, what multiplies its sums.
    pub factors: Vec<f32>,
}

impl Widened {
    pub fn read(matrix: &Matrix, rows: Range<usize>) -> Result<Self> {
        let (format, columns, mut stored) = (matrix.format(), matrix.columns(), Rows::default());
        matrix.read(rows.clone(), &mut stored)?;
        let mut widened = Self { weights: Grid::zeros(rows.len(), columns), factors: Vec::new() };
        for (index, codes) in stored.codes.chunks_exact(format.code_bytes(columns)).enumerate() {
            let groups = index * format.groups(columns)..(index + 1) * format.groups(columns);
            let row = StoredRow {
                format,
                codes,
                scales: &stored.scales[groups.clone()],
                biases: stored.biases.get(groups).unwrap_or_default(),
                row_scale: stored.row_scales.get(index).copied().unwrap_or(1.0),
            };
            vectorised(
                #[inline(always)]
                || row.widen(widened.weights.row_mut(index)),
            );
            widened.factors.push(row.factor());
        }
        Ok(widened)
    }
}

struct StoredRow<'a> {
    format: Format,
    codes: &'a [u8],
    scales: &'a [f32],
    biases: &'a [f32],
    row_scale: f32,
}

impl StoredRow<'_> {
    #[inline(always)]
    fn widen(&self, weights: &mut [f32]) {
        let Self { codes, scales, biases, .. } = *self;
        match self.format {
            Format::Float(FloatType::Bf16) => {
                for (weight, &code) in weights.iter_mut().zip(codes.as_chunks().0) {
                    *weight = f32::from_bits(u32::from(u16::from_le_bytes(code)) << 16);
                }
            }
            Format::Float(float) => {
                for (column, weight) in weights.iter_mut().enumerate() {
                    *weight = round_to_bf16(float.read(codes, column));
                }
            }
            Format::Affine { bits, group, scale_type } => {
                for (index, weights) in weights.chunks_exact_mut(group).enumerate() {
                    for (column, weight) in (index * group..).zip(weights) {
                        *weight = affine(affine_code(codes, bits, column), scales[index], biases[index], scale_type);
                    }
                }
            }
            Format::Grouped(format) => {
                let shrink = power_of_two(-GROUPED_SHRINK);
                for (index, weights) in weights.chunks_exact_mut(format.group).enumerate() {
                    // The card subtracts an offset where there is no bias, so a level of zero gives plus zero.
                    let bias = biases.get(index).map_or(0.0, |bias| bias * shrink);
                    for (column, weight) in (index * format.group..).zip(weights) {
                        let level = format.level(affine_code(codes, format.bits, column)) as f32;
                        *weight = round_to_bf16((level * shrink).mul_add(scales[index], bias));
                    }
                }
            }
            Format::Nvfp4 => {
                for (column, weight) in weights.iter_mut().enumerate() {
                    let scale = scales[column / NVFP4_GROUP] * power_of_two(-NVFP4_SHRINK);
                    *weight = if scale == 0.0 { 0.0 } else { e2m1_value(affine_code(codes, 4, column)) * scale };
                }
            }
            Format::Fp8 => weights.iter_mut().zip(codes).for_each(|(weight, &code)| *weight = e4m3_value(code)),
            Format::Fp8Block => {
                for (column, (weight, &code)) in weights.iter_mut().zip(codes).enumerate() {
                    *weight = round_to_bf16(e4m3_value(code) * scales[column / FP8_BLOCK]);
                }
            }
        }
    }

    /// The kernels' decoding has no NaN, so a row that holds one gets it as its factor.
    fn factor(&self) -> f32 {
        let (shrink, has_nan_code) = match self.format {
            Format::Float(_) => (0, false),
            Format::Affine { .. } => (AFFINE_SHRINK, false),
            Format::Grouped(_) => (GROUPED_SHRINK, false),
            Format::Nvfp4 => (NVFP4_SHRINK, false),
            Format::Fp8 | Format::Fp8Block => (0, self.codes.iter().any(|&code| e4m3_value(code).is_nan())),
        };
        let has_nan = has_nan_code || self.scales.iter().any(|scale| scale.is_nan());
        if has_nan { f32::NAN } else { self.row_scale * power_of_two(shrink) }
    }
}

/// `code * scale + bias`, shrunk. With bf16 scales the card rounds once, in a bf16 FMA; with others, first to f32.
#[inline(always)]
fn affine(code: u8, scale: f32, bias: f32, scale_type: FloatType) -> f32 {
    let (code, bias) = (f32::from(code) * power_of_two(-AFFINE_SHRINK), bias * power_of_two(-AFFINE_SHRINK));
    match scale_type {
        FloatType::Bf16 => multiply_add_bf16(code, scale, round_to_bf16(bias)),
        FloatType::F16 | FloatType::F32 => round_to_bf16(code.mul_add(scale, bias)),
    }
}

/// `a * b + c` for bf16 values, rounded once to bf16.
#[inline(always)]
fn multiply_add_bf16(a: f32, b: f32, c: f32) -> f32 {
    let near = a.mul_add(b, c);
    // A second rounding can go wrong only from halfway between two bf16. There, what the first one lost decides.
    if near.to_bits() & 0xffff != 0x8000 {
        return round_to_bf16(near);
    }
    let lost = (f64::from(a) * f64::from(b) - f64::from(near)) + f64::from(c);
    round_to_bf16(match lost {
        0.0 => near,
        ..0.0 => near.next_down(),
        _ => near.next_up(),
    })
}

#[cfg(test)]
mod tests {
    use super::multiply_add_bf16;

    #[test]
    fn a_tiny_addend_breaks_a_tie() {
        // 7 * 37 = 259 lies halfway between the bf16 values 258 and 260.
        assert_eq!([0.0, -1e-20, 1e-20].map(|c| multiply_add_bf16(7.0, 37.0, c)), [260.0, 258.0, 260.0]);
        assert_eq!([0.0, -1e-20, 1e-20].map(|c| multiply_add_bf16(-9.0, 29.0, c)), [-260.0, -262.0, -260.0]);
    }
}
