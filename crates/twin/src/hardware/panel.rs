//! Chains of [`TensorCore::multiply_add`], sixteen outputs at a time. This is where a twin spends its time.
//!
//! While the largest exponent of a sum's terms is ordinary, the rule can be followed in 32-bit lanes: a product of two
//! factors is exact in f32, a power of two scales it to the unit of the cut, and conversion to an integer cuts it. Any
//! other sum goes to the rule itself.

// The loops run over the lanes of several arrays at once, in the form that the compiler turns into vectors.
#![allow(clippy::needless_range_loop)]

use super::tensor_core::{self, TensorCore};
use super::{power_of_two, round_to_bf16};
use crate::vectors::{keep_turns_apart, vectorised};

/// Vectors in a panel.
pub const LANES: usize = 16;

/// Up to this exponent, of either sign, no product overflows an f32, and one that underflows is cut to zero anyway.
const ORDINARY: i16 = 100;
/// Stands for the exponent of zero. A product with it is below every real term.
const ZERO: i16 = -8000;
/// Stands for the exponent of an infinity or a NaN. A product with it is never ordinary, even with zero.
const NOT_FINITE: i16 = 16000;

/// [`LANES`] vectors, column by column, padded with zeros to whole instructions.
pub type Panel = Vec<Column>;

/// One element of each of a panel's vectors.
#[repr(align(32))]
pub struct Column {
    values: [f32; LANES],
    exponents: [i16; LANES],
}

/// The panel of the up to [`LANES`] vectors of `length` elements that lie one after another in `vectors`. They are
/// rounded to bf16, which changes no E4M3 value.
pub fn pack(core: TensorCore, vectors: &[f32], length: usize) -> Panel {
    vectorised(
        #[inline(always)]
        || {
            let padded = length.next_multiple_of(core.depth());
            let mut panel = Vec::with_capacity(padded);
            for index in 0..padded {
                let mut column = Column { values: [0.0; LANES], exponents: [0; LANES] };
                if index < length {
                    for lane in 0..LANES {
                        column.values[lane] = vectors.get(lane * length + index).copied().unwrap_or(0.0);
                    }
                }
                for lane in 0..LANES {
                    let value = round_to_bf16(column.values[lane]);
                    (column.values[lane], column.exponents[lane]) = (value, marked(value, core.factor_exponent(value)));
                }
                panel.push(column);
            }
            panel
        },
    )
}

#[inline(always)]
fn marked(value: f32, exponent: i32) -> i16 {
    let finite = if value == 0.0 { ZERO } else { exponent as i16 };
    if value.is_finite() { finite } else { NOT_FINITE }
}

/// Adds the product of vector `i` of `left` and vector `j` of `right` to `sums[i][j]`, an instruction at a time.
pub fn multiply_add(core: TensorCore, sums: &mut [[f32; LANES]], left: &[Column], right: &[Column]) {
    assert!(sums.len() <= LANES && left.len() == right.len(), "the panels do not fit the sums");
    vectorised(
        #[inline(always)]
        // Each arm is compiled with its own constants.
        || match core {
            TensorCore::Bf16 => chain(TensorCore::Bf16, sums, left, right),
            TensorCore::Fp8 => chain(TensorCore::Fp8, sums, left, right),
        },
    );
}

#[inline(always)]
fn chain(core: TensorCore, sums: &mut [[f32; LANES]], left: &[Column], right: &[Column]) {
    for first in (0..left.len()).step_by(core.depth()) {
        let instruction =
            Instruction { core, left: &left[first..][..core.depth()], right: &right[first..][..core.depth()] };
        for (row, sums) in (0..LANES).zip(&mut *sums) {
            match instruction.in_lanes(sums, row) {
                Some(next) => *sums = next,
                None => instruction.by_the_rule(sums, row),
            }
        }
    }
}

/// The columns that one instruction takes. Its methods add one `row` of the left times every lane of the right.
#[derive(Clone, Copy)]
struct Instruction<'a> {
    core: TensorCore,
    left: &'a [Column],
    right: &'a [Column],
}

impl Instruction<'_> {
    #[cold]
    fn by_the_rule(self, sums: &mut [f32; LANES], row: usize) {
        for lane in 0..LANES {
            let factors = self.left.iter().zip(self.right).map(|(left, right)| (left.values[row], right.values[lane]));
            sums[lane] = self.core.multiply_add(sums[lane], factors);
        }
    }

    /// The next sums, or `None` if one of them does not fit 32-bit lanes.
    #[inline(always)]
    #[allow(unsafe_code)]
    fn in_lanes(self, sums: &[f32; LANES], row: usize) -> Option<[f32; LANES]> {
        let Self { core, left, right } = self;
        let mut largest = [0; LANES];
        for lane in 0..LANES {
            largest[lane] = marked(sums[lane], tensor_core::exponent(sums[lane]));
        }
        for column in 0..core.depth() {
            for lane in 0..LANES {
                largest[lane] = largest[lane].max(left[column].exponents[row] + right[column].exponents[lane]);
            }
            keep_turns_apart();
        }
        let mut fits = true;
        for lane in 0..LANES {
            // Terms that are all zero give zero in any unit.
            largest[lane] = if largest[lane] < ZERO / 2 { 0 } else { largest[lane] };
            fits &= largest[lane].abs() <= ORDINARY;
        }
        if !fits {
            return None;
        }

        let mut per_unit = [0.0; LANES];
        for lane in 0..LANES {
            per_unit[lane] = power_of_two(core.kept_bits() - i32::from(largest[lane]));
        }
        // SAFETY: every term is finite and under 2^(largest + 2), so it has fewer than 2^27 units.
        let units = |term: f32, lane: usize| unsafe { (term * per_unit[lane]).to_int_unchecked::<i32>() };
        let mut products = [0; LANES];
        for column in 0..core.depth() {
            for lane in 0..LANES {
                products[lane] += units(left[column].values[row] * right[column].values[lane], lane);
            }
            keep_turns_apart();
        }
        let (mut next, mut overflows) = ([0.0; LANES], 0);
        for lane in 0..LANES {
            // An instruction's products always fit an i32, but with the sum they may not.
            let earlier = units(sums[lane], lane);
            let total = products[lane].wrapping_add(earlier);
            overflows |= (total ^ products[lane]) & (total ^ earlier) | total.wrapping_abs();
            next[lane] = core.shorten(toward_zero(total)) * power_of_two(i32::from(largest[lane]) - core.kept_bits());
        }
        (overflows >= 0).then_some(next)
    }
}

/// The f32 next to `value` on the side of zero. With the bit after the first 24 cleared, the nearest is that one.
#[inline(always)]
fn toward_zero(value: i32) -> f32 {
    let magnitude = value.wrapping_abs();
    ((magnitude & !(magnitude >> 24)) as f32).copysign(value as f32)
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use verbatim_program::noise_bits;

    use super::{Instruction, LANES, TensorCore, multiply_add, pack};
    use crate::hardware::round_to_e4m3;

    /// Vectors of numbers of either sign with stored exponents in `exponents`. One number in four is zero.
    fn vectors(key: [u32; 3], length: usize, exponents: &Range<u32>) -> Vec<f32> {
        let number = |index: usize| {
            let [bits, exponent, zero, _] = noise_bits(key[0].into(), key[1], key[2], index as u32);
            let exponent = exponents.start + exponent % (exponents.end - exponents.start);
            f32::from_bits(if zero % 4 == 0 { bits & 1 << 31 } else { bits & 0x807f_ffff | exponent << 23 })
        };
        (0..LANES * length).map(number).collect()
    }

    /// Returns how many rows the lanes took.
    fn compare(core: TensorCore, sums: &[f32], left: &[f32], right: &[f32]) -> usize {
        let [left, right] = [left, right].map(|vectors| pack(core, vectors, core.depth()));
        let instruction = Instruction { core, left: &left, right: &right };
        let mut sums = sums.as_chunks().0.to_vec();
        let taken = (0..LANES).filter(|&row| instruction.in_lanes(&sums[row], row).is_some()).count();
        let mut wanted = sums.clone();
        (0..LANES).for_each(|row| instruction.by_the_rule(&mut wanted[row], row));
        multiply_add(core, &mut sums, &left, &right);
        for (got, wanted) in sums.as_flattened().iter().zip(wanted.as_flattened()) {
            assert!(got.to_bits() == wanted.to_bits() || got.is_nan() && wanted.is_nan(), "{got:e}, not {wanted:e}");
        }
        taken
    }

    #[test]
    fn lanes_follow_the_rule_at_every_scale() {
        let scales = [0..1, 0..40, 60..80, 74..80, 116..123, 120..130, 100..150, 172..178, 170..200, 240..256, 0..256];
        for core in [TensorCore::Bf16, TensorCore::Fp8] {
            let in_type = |value: f32| if core == TensorCore::Fp8 { round_to_e4m3(value) } else { value };
            let (mut rows, mut taken) = (0, 0);
            for (index, left) in (0..).zip(&scales) {
                for (other, right) in (0..).zip(&scales) {
                    for (case, sums) in (0..).zip(&scales) {
                        let key = |operand: u32| [index * 100 + other, case, operand];
                        let factors = |operand, scale| -> Vec<f32> {
                            vectors(key(operand), core.depth(), scale).into_iter().map(in_type).collect()
                        };
                        taken += compare(core, &vectors(key(0), LANES, sums), &factors(1, left), &factors(2, right));
                        rows += LANES;
                    }
                }
            }
            assert!(taken > rows / 10 && taken < rows * 9 / 10, "{core:?}: the lanes took {taken} of {rows} rows");
        }
    }

    #[test]
    fn a_total_past_an_i32_is_left_to_the_rule() {
        let all = |value: f32| [value; LANES * LANES];
        let largest = 255.0 / 128.0;
        assert_eq!(compare(TensorCore::Bf16, &all(0.25), &all(largest), &all(largest)), LANES);
        assert_eq!(compare(TensorCore::Bf16, &all(1.75), &all(largest), &all(largest)), 0);
        assert_eq!(compare(TensorCore::Bf16, &all(-1.75), &all(-largest), &all(largest)), 0);
    }
}
