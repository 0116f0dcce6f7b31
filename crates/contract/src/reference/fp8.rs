//! Products whose inputs are rounded to FP8, and whose sums FP8 tensor cores keep in fewer bits than f32 has.

use crate::rounding::{Bounded, Row, Spread};

const LARGEST_CODE: f32 = 448.0;
/// 2^-100.
const SMALLEST_SCALE: f32 = 7.888_609e-31;
/// Products that one instruction adds to a sum.
const STEP: usize = 32;
/// The instruction cuts its terms and their total toward zero, at this fraction of the largest.
const CUT: f64 = 1.0 / 8192.0;

/// A row of bf16 as its codes times its scale. Where a value's whole interval rounds to one code, that code is known.
pub fn round_inputs(row: &[Bounded]) -> Row {
    if row.iter().any(|x| !x.value.is_finite()) {
        return vec![Bounded::exact(f64::NAN); row.len()];
    }
    let scale_at = |side: f64| {
        let largest = row.iter().map(|x| x.value.abs() + side * x.bound).fold(0.0, f64::max);
        (largest as f32 / LARGEST_CODE).max(SMALLEST_SCALE)
    };
    let [lowest, scale, highest] = [-1.0, 0.0, 1.0].map(scale_at);
    let code = |x: f64, scale: f32| nearest_e4m3(f64::from(x as f32 * scale.recip()));
    let rounded = |x: &Bounded| {
        let middle = code(x.value, scale);
        let ends = [x.value - x.bound, x.value + x.bound].map(|end| [code(end, lowest), code(end, highest)]);
        let reach = ends.as_flattened().iter().map(|end| (end - middle).abs()).fold(0.0, f64::max);
        let bound = reach * f64::from(highest) + middle.abs() * f64::from(highest - lowest);
        Bounded { value: middle * f64::from(scale), bound }
    };
    row.iter().map(rounded).collect()
}

/// Ties go to even, and what is too large becomes the largest.
fn nearest_e4m3(value: f64) -> f64 {
    let spacing = (value.abs().log2().floor().max(-6.0) - 3.0).exp2();
    ((value / spacing).round_ties_even() * spacing).clamp(-f64::from(LARGEST_CODE), f64::from(LARGEST_CODE))
}

/// How far the cuts can move a sum of these pairs' products, wherever it is divided into parts.
///
/// Each product is cut toward zero, so their errors have unrelated signs. Those of the running sum do not.
pub fn cutting_error(pairs: &[(f64, f64)]) -> f64 {
    let (mut sum, mut lowest, mut highest) = (0f64, 0f64, 0f64);
    let (mut of_sums, mut of_products) = (0.0, Spread::default());
    for step in pairs.chunks(STEP) {
        let before = (sum - lowest).max(highest - sum);
        sum += step.iter().map(|(weight, x)| weight * x).sum::<f64>();
        (lowest, highest) = (lowest.min(sum), highest.max(sum));
        let after = (sum - lowest).max(highest - sum);
        let (weight, x) =
            step.iter().fold((0f64, 0f64), |most, pair| (most.0.max(pair.0.abs()), most.1.max(pair.1.abs())));
        let unit = CUT * before.max(weight * x);
        of_sums += unit + CUT * after;
        step.iter().for_each(|_| of_products.include(unit));
    }
    of_sums + of_products.bound()
}

#[cfg(test)]
mod tests {
    use verbatim_program::e4m3_value;

    use super::nearest_e4m3;

    #[test]
    fn halfway_between_two_codes_goes_to_the_even_one() {
        for code in 0..0x7e {
            let [low, high, even] = [code, code + 1, (code + 1) & !1].map(|code| f64::from(e4m3_value(code)));
            let around = [0.499, 0.5, 0.501].map(|share| nearest_e4m3(low + share * (high - low)));
            assert_eq!(around, [low, even, high]);
        }
        assert_eq!(nearest_e4m3(-1e9), -448.0);
    }
}
