//! The card's approximate instructions, bit for bit on every input.

use super::quadratics::{EX2, FRACTION_BITS, LG2, RCP};
use super::{NAN, power_of_two, toward_zero};

const FRACTION: u32 = (1 << FRACTION_BITS) - 1;
/// Bits after the binary point that a logarithm keeps before it becomes a float.
const LG2_BITS: u32 = 36;

/// `ex2.approx.ftz.f32`: two to the power of `x`, with zero for a subnormal result.
pub fn ex2(x: f32) -> f32 {
    if x.is_nan() {
        return NAN;
    }
    let magnitude = (x.abs() * power_of_two(FRACTION_BITS as i32)) as i32;
    let fixed = match (x < 0.0, magnitude as u32 & FRACTION) {
        (false, _) => magnitude,
        (true, 0) => -magnitude,
        // The unit negates a fraction by inverting its bits.
        (true, _) => !magnitude,
    };
    match fixed >> FRACTION_BITS {
        ..-126 => 0.0,
        128.. => f32::INFINITY,
        whole => float(EX2.at(fixed as u32 & FRACTION), EX2.fraction_bits) * power_of_two(whole),
    }
}

/// `rcp.approx.ftz.f32`: one over `x`, where a subnormal input or result is zero.
pub fn rcp(x: f32) -> f32 {
    if x.is_nan() {
        return NAN;
    }
    let magnitude = match parts(x) {
        (-127, _) => f32::INFINITY,
        (127.., _) | (126, 1..) => 0.0,
        (exponent, fraction) => float(RCP.at(fraction), RCP.fraction_bits) * power_of_two(-exponent),
    };
    magnitude.copysign(x)
}

/// `lg2.approx.f32`: the logarithm to base two.
pub fn lg2(x: f32) -> f32 {
    match x {
        0.0 => f32::NEG_INFINITY,
        1.0 => 0.0,
        f32::INFINITY => x,
        _ if x.is_nan() || x < 0.0 => NAN,
        // The unit takes no subnormal number, so the compiler puts these two operations around it.
        _ if x.is_subnormal() => lg2(x * power_of_two(24)) - 24.0,
        _ => {
            let (exponent, fraction) = parts(x);
            let fixed = (i64::from(exponent) << LG2_BITS) + (LG2.at(fraction) >> (LG2.fraction_bits - LG2_BITS));
            // The unit finds a negative number's magnitude by inverting its bits.
            if fixed < 0 { -float(!fixed, LG2_BITS) } else { float(fixed, LG2_BITS) }
        }
    }
}

/// The stored exponent less its bias, and the fraction.
fn parts(x: f32) -> (i32, u32) {
    ((x.abs().to_bits() >> FRACTION_BITS) as i32 - 127, x.to_bits() & FRACTION)
}

/// A number with `bits` after the binary point, cut to an f32.
fn float(fixed: i64, bits: u32) -> f32 {
    toward_zero(fixed as f64) * power_of_two(-(bits as i32))
}
