//! The instructions of an H100 that are not IEEE arithmetic, as measured on the card.

pub mod panel;
mod quadratics;
pub mod special;
pub mod tensor_core;

use tensor_core::TensorCore;

pub const LARGEST_E4M3: f32 = 448.0;
/// The one NaN that the card's arithmetic gives.
pub const NAN: f32 = f32::from_bits(0x7fff_ffff);

/// The nearest bf16, ties to even.
#[inline(always)]
pub fn round_to_bf16(value: f32) -> f32 {
    let bits = value.to_bits();
    let rounded = f32::from_bits(bits.wrapping_add(0x7fff + (bits >> 16 & 1)) & 0xffff_0000);
    if value.is_nan() { f32::NAN } else { rounded }
}

/// The f32 next to `value` on the side of zero, or infinity from 2^128 on.
#[inline(always)]
fn toward_zero(value: f64) -> f32 {
    const EXTRA_BITS: u32 = f64::MANTISSA_DIGITS - f32::MANTISSA_DIGITS;
    let cut = f64::from_bits(value.to_bits() >> EXTRA_BITS << EXTRA_BITS) as f32;
    // A subnormal f32 has fewer bits still, and was rounded to the nearest.
    if cut.is_finite() && f64::from(cut).abs() > value.abs() { f32::from_bits(cut.to_bits() - 1) } else { cut }
}

/// Two to the power of `exponent`, which is from -126 to 127.
#[inline(always)]
pub const fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((127 + exponent) as u32) << 23)
}

/// The nearest E4M3, ties to even. What is too large becomes the largest: `cvt.rn.satfinite.e4m3x2.f32`.
pub fn round_to_e4m3(value: f32) -> f32 {
    let value = value.clamp(-LARGEST_E4M3, LARGEST_E4M3);
    if value.is_nan() {
        return value;
    }
    let spacing = power_of_two(TensorCore::Fp8.factor_exponent(value) - 3);
    (value / spacing).round_ties_even() * spacing
}
