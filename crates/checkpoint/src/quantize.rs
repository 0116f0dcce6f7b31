//! The affine quantiser. It works a row at a time, with IEEE operations in a fixed order, so that loading with a
//! [`Quantization`] and saving with it give the same weights on every machine.

use std::ops::Range;

use verbatim_program::{FloatType, Format, Matrix, MatrixSource, Rows};

use crate::safetensors::append_widened;
use crate::{Error, Result, names};

/// Names the quantiser's arithmetic in remembered digests. Change it when any code, scale or bias would change.
pub(crate) const VERSION: &str = "affine 2";
/// Float weights read at a time, so that they are still in the cache when they are quantised.
const BATCH_WEIGHTS: usize = 1 << 16;
const LANES: usize = 8;

/// How to quantise a float checkpoint.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Quantization {
    pub bits: usize,
    /// A matrix whose rows do not divide into such groups gets the largest smaller group that fits, or stays float.
    pub group: usize,
    /// Widths for the modules that match a pattern, where 0 keeps floats and the last match wins. A pattern is a run
    /// of a name's dot-separated parts, with `*` for any text: `lm_head`, `layers.0`, `mlp.*_proj`.
    pub overrides: Vec<(String, usize)>,
}

impl Quantization {
    pub fn new(bits: usize, group: usize) -> Self {
        Self { bits, group, overrides: Vec::new() }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let own = self.overrides.iter().map(|(_, bits)| *bits).filter(|&bits| bits != 0);
        own.chain([self.bits]).try_for_each(|bits| {
            let format = Format::Affine { bits, group: self.group, scale_type: FloatType::Bf16 };
            format.check(self.group).map_err(Error::Quantization)
        })
    }

    /// The format for a module known by any of `aliases`, whose weights are of type `float`.
    /// A `delicate` one stays as it is unless an override ends with its own name.
    pub(crate) fn format(&self, aliases: &[&str], columns: usize, float: FloatType, delicate: bool) -> Format {
        let applies = |pattern: &str, name: &str| {
            names::matches(&names::plain(pattern), name)
                && (!delicate || pattern.rsplit('.').next() == name.rsplit('.').next())
        };
        let own = self.overrides.iter().rfind(|(pattern, _)| aliases.iter().any(|name| applies(pattern, name)));
        let bits = own.map_or(if delicate { 0 } else { self.bits }, |(_, bits)| *bits);
        match Format::AFFINE_GROUPS.into_iter().rfind(|&group| group <= self.group && columns.is_multiple_of(group)) {
            Some(group) if bits != 0 => Format::Affine { bits, group, scale_type: float },
            _ => Format::Float(float),
        }
    }
}

/// The float matrix `source` in an affine `format`, quantised as it is read. Any other pairing gives `source` back.
pub(crate) fn quantized(source: Matrix, format: Format) -> Result<Matrix> {
    let (Format::Float(float), Format::Affine { bits, group, .. }) = (source.format(), format) else {
        return Ok(source);
    };
    let (name, shape) = (source.name().to_owned(), [source.rows(), source.columns()]);
    Ok(Matrix::new(name, shape, format, Quantizer { source, float, bits, group })?)
}

struct Quantizer {
    source: Matrix,
    float: FloatType,
    bits: usize,
    group: usize,
}

impl MatrixSource for Quantizer {
    fn append(&self, rows: Range<usize>, into: &mut Rows) -> verbatim_program::Result<()> {
        let batch = BATCH_WEIGHTS.div_ceil(self.source.columns());
        let (mut stored, mut weights, mut codes) = (Rows::default(), Vec::new(), Vec::new());
        for first in rows.clone().step_by(batch) {
            self.source.read(first..rows.end.min(first + batch), &mut stored)?;
            weights.clear();
            append_widened(self.float, &stored.codes, &mut weights);
            if !weights.iter().fold(true, |finite, weight| finite & weight.is_finite()) {
                let (name, cause) = (self.source.name().to_owned(), "it holds infinity or NaN".to_owned());
                return Err(verbatim_program::Error::Read { name, cause });
            }
            codes.resize(weights.len(), 0);
            for (weights, codes) in weights.chunks_exact(self.group).zip(codes.chunks_exact_mut(self.group)) {
                let (scale, bias) = self.quantize_group(weights, codes);
                into.scales.push(scale);
                into.biases.push(bias);
            }
            pack(&codes, self.bits, &mut into.codes);
        }
        Ok(())
    }
}

impl Quantizer {
    /// Spreads the codes over the group's range, and picks each against the scale and bias as they will be stored.
    fn quantize_group(&self, weights: &[f32], codes: &mut [u8]) -> (f32, f32) {
        let top = f32::from(u8::MAX >> (8 - self.bits));
        let (low, high) = extremes(weights);
        // The bias is exact, so it goes to the end with the weight that matters most.
        let (bias, far) = if high > -low { (high, low) } else { (low, high) };
        let step = far / top - bias / top;
        // Zero gets a code of its own. That raises the squared error of the weights, but lowers that of the logits.
        let to_zero = (bias / step).round_ties_even();
        let scale = self.float.round(if to_zero.is_normal() { bias / to_zero } else { step });
        let inverse = if scale.is_normal() { scale.recip() } else { 0.0 };
        for (code, weight) in codes.iter_mut().zip(weights) {
            let steps = (weight - bias) * inverse;
            // Adding 2^23 leaves the nearest integer in the low bits.
            *code = ((if steps < top { steps } else { top }) + 8_388_608.0).to_bits() as u8;
        }
        (scale, bias)
    }
}

fn extremes(weights: &[f32]) -> (f32, f32) {
    let (lesser, greater) = (|a: f32, b: f32| if a < b { a } else { b }, |a: f32, b: f32| if a > b { a } else { b });
    let (mut low, mut high) = ([f32::INFINITY; LANES], [f32::NEG_INFINITY; LANES]);
    for lanes in weights.as_chunks::<LANES>().0 {
        for lane in 0..LANES {
            low[lane] = lesser(low[lane], lanes[lane]);
            high[lane] = greater(high[lane], lanes[lane]);
        }
    }
    (low.into_iter().fold(f32::INFINITY, lesser), high.into_iter().fold(f32::NEG_INFINITY, greater))
}

/// Appends `codes` as a little-endian stream, in which each eight take `bits` bytes.
pub(crate) fn pack(codes: &[u8], bits: usize, into: &mut Vec<u8>) {
    let (start, length) = (into.len(), codes.len() / 8 * bits);
    // Whole words are stored, each overwriting the spare bytes of the one before.
    into.resize(start + length + 8, 0);
    for (index, &eight) in codes.as_chunks().0.iter().enumerate() {
        let word = u64::from_le_bytes(eight);
        let pairs = (word & 0x00ff_00ff_00ff_00ff) | ((word & 0xff00_ff00_ff00_ff00) >> (8 - bits));
        let quads = (pairs & 0x0000_ffff_0000_ffff) | ((pairs & 0xffff_0000_ffff_0000) >> (16 - 2 * bits));
        let packed = (quads & 0xffff_ffff) | ((quads >> 32) << (4 * bits));
        into[start + index * bits..][..8].copy_from_slice(&packed.to_le_bytes());
    }
    into.truncate(start + length);
}

#[cfg(test)]
mod tests {
    use verbatim_program::{FloatType, Format, Matrix};

    use super::{Quantization, quantized};

    fn round_trip(values: &[f32], bits: usize, group: usize) -> verbatim_program::Result<Vec<f32>> {
        let shape = [values.len() / 128, 128];
        let source = Matrix::from_values("w", shape, FloatType::F32, values).unwrap();
        quantized(source, Format::Affine { bits, group, scale_type: FloatType::F32 }).unwrap().decode(0..shape[0])
    }

    #[test]
    fn every_weight_lands_within_a_step_and_most_much_closer() {
        let values: Vec<f32> =
            (0..128 * 600_u32).map(|i| (i.wrapping_mul(2_654_435_761) >> 22) as f32 - 512.0).collect();
        for (bits, group) in Format::AFFINE_BITS.into_iter().flat_map(|b| Format::AFFINE_GROUPS.map(|g| (b, g))) {
            let step = 1024.0 / ((1 << bits) - 1) as f32;
            let decoded = round_trip(&values, bits, group).unwrap();
            let errors: Vec<f32> = values.iter().zip(decoded).map(|(a, b)| (a - b).abs() / step).collect();
            assert!(errors.iter().all(|&error| error <= 1.0), "{bits} bits in {group}");
            assert!(errors.iter().sum::<f32>() < 0.3 * errors.len() as f32, "{bits} bits in {group}");
        }
    }

    #[test]
    fn constant_groups_are_exact_and_nan_is_refused() {
        for value in [0.0, -3.5, 1e-42] {
            assert_eq!(round_trip(&[value; 128], 4, 64).unwrap(), [value; 128]);
        }
        assert!(round_trip(&[f32::NAN; 128], 4, 64).unwrap_err().to_string().contains("tensor w"));
    }

    #[test]
    fn overrides_and_groups_are_chosen_per_module() {
        let overrides = vec![("mlp".to_owned(), 6), ("layers.1.mlp.up_proj".to_owned(), 0)];
        let settings = Quantization { bits: 4, group: 128, overrides };
        let format = |name, columns, delicate| settings.format(&[name], columns, FloatType::Bf16, delicate).to_string();
        assert_eq!(format("lm_head", 960, false), "affine 4-bit/64");
        assert_eq!(format("lm_head", 48, false), "bf16");
        assert_eq!(format("model.layers.0.mlp.up_proj", 256, false), "affine 6-bit/128");
        assert_eq!(format("model.layers.1.mlp.up_proj", 256, false), "bf16");
        assert_eq!(format("model.layers.0.mlp.gate", 256, true), "bf16");
    }
}
