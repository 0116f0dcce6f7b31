//! The rule by which a tensor core adds products to an f32. [`panel`](super::panel) applies it quickly.

use super::toward_zero;

/// Terms are aligned to no lower exponent than this.
const LOWEST_EXPONENT: i32 = -133;

/// One instruction of the tensor cores, by the type of its factors.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TensorCore {
    /// `mma.sync.m16n8k16` and `wgmma.m64nNk16`.
    Bf16,
    /// `wgmma.m64nNk32` on E4M3.
    Fp8,
}

impl TensorCore {
    /// Products that one instruction adds to a sum.
    pub const fn depth(self) -> usize {
        match self {
            Self::Bf16 => 16,
            Self::Fp8 => 32,
        }
    }

    /// Bits that each term keeps below the largest exponent among the terms.
    pub const fn kept_bits(self) -> i32 {
        match self {
            Self::Bf16 => 25,
            Self::Fp8 => 13,
        }
    }

    /// Clears the bits of an f32 that a result does not keep.
    #[inline(always)]
    pub const fn shorten(self, sum: f32) -> f32 {
        match self {
            Self::Bf16 => sum,
            Self::Fp8 => f32::from_bits(sum.to_bits() & !0x3ff),
        }
    }

    /// A factor's exponent as its own type stores it.
    #[inline(always)]
    pub fn factor_exponent(self, factor: f32) -> i32 {
        match self {
            Self::Bf16 => exponent(factor),
            Self::Fp8 => exponent(factor).max(-6),
        }
    }

    /// One output of the instruction: `sum` plus the products of up to [`depth`](Self::depth) pairs of factors.
    ///
    /// Every term is cut toward zero at one binary place, the terms are added exactly, and their total is cut toward
    /// zero. A product is not normalised first: its exponent is the sum of its factors' exponents.
    pub fn multiply_add(self, sum: f32, factors: impl Iterator<Item = (f32, f32)> + Clone) -> f32 {
        let product = |(a, b)| (f64::from(a) * f64::from(b), self.factor_exponent(a) + self.factor_exponent(b));
        let terms = factors.map(product).chain([(f64::from(sum), exponent(sum))]).filter(|&(term, _)| term != 0.0);
        let largest = terms.clone().map(|(_, exponent)| exponent).fold(LOWEST_EXPONENT, i32::max);
        let unit = f64::from_bits(((1023 + largest - self.kept_bits()) as u64) << 52);
        // An f64 holds every such total exactly, and carries infinities and NaN as the card does.
        let total = terms.fold(0.0, |total, (term, _)| total + (term / unit).trunc()) * unit;
        // The card gives no minus zero.
        self.shorten(toward_zero(total) + 0.0)
    }
}

/// An f32's exponent as it is stored, where a subnormal has that of the smallest normal number.
#[inline(always)]
pub fn exponent(value: f32) -> i32 {
    (value.to_bits() >> 23 & 0xff).max(1) as i32 - 127
}

#[cfg(test)]
mod tests {
    use super::TensorCore::{Bf16, Fp8};
    use crate::hardware::power_of_two;

    #[test]
    fn each_term_is_cut_before_the_terms_are_added() {
        // The large products cancel. They still set the place of the cut, which the smallest product is below.
        let terms = |last: f32| [(16.0, 16.0), (-16.0, 16.0), (last, 1.0), (last, 0.5)].into_iter();
        for (core, last) in [(Bf16, power_of_two(8 - 25)), (Fp8, power_of_two(8 - 13))] {
            assert_eq!([last, -last].map(|last| core.multiply_add(0.0, terms(last))), [last, -last]);
        }
    }

    #[test]
    fn a_sum_overflows_to_infinity_and_underflows_to_plus_zero() {
        let sum = |sum: f32, a: f32, b: f32| Bf16.multiply_add(sum, [(a, b)].into_iter());
        assert_eq!(sum(f32::MAX, power_of_two(103), 1.0), f32::MAX);
        assert_eq!(sum(f32::MAX, power_of_two(104), 1.0), f32::INFINITY);
        assert_eq!(sum(-0.0, -1.5 * power_of_two(-75), power_of_two(-75)).to_bits(), 0);
    }
}
