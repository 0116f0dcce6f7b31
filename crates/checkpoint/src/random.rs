//! Seeded random weights, generated directly as codes.
//!
//! Each word is a hash of the tensor's name, the row and a counter, so any rows can be read in any order, and every
//! machine and back end sees the same weights.

use std::array;
use std::ops::Range;

use half::{bf16, f16};
use verbatim_program::{FloatType, Format, Grouped, Matrix, MatrixSource, Rows, Scales, e4m3_value};

use crate::Result;

/// Names the generator in digests, and seeds it. Change it when any weight would change.
pub(crate) const VERSION: &str = "random 1";

/// Root mean squares of the codes and scales that are drawn below.
const FLOAT_RMS: f32 = 2.4;
const E2M1_RMS: f32 = 2.93;
const E4M3_RMS: f32 = 74.0;
/// Of a unit, in grouped scales. Any will do.
const MULTIPLE: i16 = 37;

/// SplitMix64.
struct Words(u64);

impl Words {
    fn of_row(seed: u64, row: usize) -> Self {
        Self(Self(seed ^ row as u64).next())
    }

    #[inline]
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }
}

fn seed_of(name: &str) -> u64 {
    let hash = blake3::hash(format!("{VERSION} {name}").as_bytes());
    u64::from_le_bytes(hash.as_bytes().as_chunks().0[0])
}

/// Numbers spread evenly over `range`, each exact in `float`.
pub(crate) fn vector(name: &str, length: usize, range: Range<f32>, float: FloatType) -> Vec<f32> {
    let mut words = Words(seed_of(name));
    let step = (range.end - range.start) / 16_777_216.0;
    (0..length).map(|_| float.round(range.start + (words.next() >> 40) as f32 * step)).collect()
}

/// A matrix whose weights have a mean of 0 and a root mean square near `rms`.
pub(crate) fn matrix(name: &str, shape: [usize; 2], format: Format, rms: f32) -> Result<Matrix> {
    let (bytes, halves, words) = (0x0101_0101_0101_0101_u64, 0x0001_0001_0001_0001_u64, 0x0000_0001_0000_0001_u64);
    // A float has a random sign, and a magnitude from `least` to four times that.
    let least = rms / FLOAT_RMS;
    let (mask, offset) = match format {
        Format::Float(FloatType::Bf16) => (0x80ff * halves, u64::from(bf16::from_f32(least).to_bits()) * halves),
        Format::Float(FloatType::F16) => (0x87ff * halves, u64::from(f16::from_f32(least).to_bits()) * halves),
        Format::Float(FloatType::F32) => (0x80ff_ffff * words, u64::from(least.to_bits()) * words),
        Format::Fp8 | Format::Fp8Block => (0x8f * bytes, 0x60 * bytes),
        Format::Affine { .. } | Format::Grouped(_) | Format::Nvfp4 => (u64::MAX, 0),
    };
    let groups = array::from_fn(|choice| {
        let spread = 0.75 + choice as f32 / 32.0;
        match format {
            Format::Affine { bits, scale_type, .. } => {
                let levels = (1 << bits.min(8)) as f32;
                let sign = if choice % 2 == 0 { 1.0 } else { -1.0 };
                let scale = scale_type.round(sign * spread * rms * (12.0 / (levels * levels - 1.0)).sqrt());
                (scale, scale_type.round(-scale * (levels - 1.0) / 2.0))
            }
            Format::Grouped(format) => grouped_units(format, spread * rms),
            Format::Nvfp4 => (e4m3_value(0x60 + choice as u8), 0.0),
            _ => (spread * rms / E4M3_RMS, 0.0),
        }
    });
    let row_scale = rms / E4M3_RMS / if format == Format::Nvfp4 { E2M1_RMS } else { 1.0 };
    let source = Source { seed: seed_of(name), format, columns: shape[1], mask, offset, groups, row_scale };
    Ok(Matrix::new(name, shape, format, source)?)
}

/// The multiples of a group's scale and of its bias. A bias's puts zero in the middle of the levels.
fn grouped_multiples(format: Grouped) -> [i16; 2] {
    match format.scales {
        Scales::Floats(_) => [1, 1 << (format.bits - 1)],
        Scales::Multiples { .. } => [MULTIPLE; 2],
    }
}

/// The units that give weights this root mean square, with [`grouped_multiples`].
fn grouped_units(format: Grouped, rms: f32) -> (f32, f32) {
    let top = u8::MAX >> (8 - format.bits);
    let middle = if format.is_biased() { f32::from(top) / 2.0 } else { 0.0 };
    let squares = (0..=top).map(|code| format.level(code) as f32 - middle).map(|level| level * level);
    let scale = rms / (squares.sum::<f32>() / (f32::from(top) + 1.0)).sqrt();
    let (float, multiple) = (format.unit_type(), f32::from(grouped_multiples(format)[0]));
    let unit = float.round(scale / multiple / format.unit_factor());
    (unit, if format.listed_units() > 0 { float.round(scale * middle / multiple) } else { unit })
}

struct Source {
    seed: u64,
    format: Format,
    columns: usize,
    /// Eight bytes of codes are `(word & mask) + offset`.
    mask: u64,
    offset: u64,
    /// The scales and biases from which each group draws one pair. For grouped codes they are a run's units.
    groups: [(f32, f32); 16],
    row_scale: f32,
}

impl MatrixSource for Source {
    fn append(&self, rows: Range<usize>, into: &mut Rows) -> verbatim_program::Result<()> {
        let (row_bytes, groups) = (self.format.code_bytes(self.columns), self.format.groups(self.columns));
        let (mut codes, mut choices) = (vec![[0; 8]; row_bytes.div_ceil(8)], vec![[0; 8]; groups.div_ceil(8)]);
        into.codes.reserve(rows.len() * row_bytes);
        for row in rows {
            let mut words = Words::of_row(self.seed, row);
            codes.fill_with(|| (words.next() & self.mask).wrapping_add(self.offset).to_le_bytes());
            into.codes.extend_from_slice(&codes.as_flattened()[..row_bytes]);
            choices.fill_with(|| words.next().to_le_bytes());
            let chosen = || choices.as_flattened()[..groups].iter().map(|byte| self.groups[usize::from(byte & 15)]);
            if let Format::Grouped(format) = self.format {
                let multiples = &[grouped_multiples(format); 16][..format.run() / format.group];
                for (index, (unit, bias_unit)) in chosen().take(self.columns / format.run()).enumerate() {
                    // Levels are not quite symmetric, so every other run is mirrored.
                    let sign = if (row + index) % 2 == 0 { 1.0 } else { -1.0 };
                    format.push_run([sign * unit, sign * bias_unit], multiples, into);
                }
                continue;
            }
            into.scales.extend(chosen().map(|(scale, _)| scale));
            if self.format.has_biases() {
                into.biases.extend(chosen().map(|(_, bias)| bias));
            }
            if self.format.has_row_scales() {
                into.row_scales.push(self.row_scale);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use verbatim_program::{FloatType, Format};

    #[test]
    fn every_format_has_the_asked_spread_and_reads_alike_in_pieces() {
        let floats = [FloatType::Bf16, FloatType::F16, FloatType::F32].map(Format::Float);
        let affine = Format::AFFINE_BITS.map(|bits| Format::Affine { bits, group: 64, scale_type: FloatType::Bf16 });
        for format in floats.into_iter().chain(affine).chain([Format::Nvfp4, Format::Fp8, Format::Fp8Block]) {
            let matrix = super::matrix("w", [64, 320], format, 0.02).unwrap();
            let weights = matrix.decode(0..64).unwrap();
            let mean = |term: fn(&f32) -> f32| weights.iter().map(term).sum::<f32>() / weights.len() as f32;
            assert!(mean(|w| *w).abs() < 0.001, "{format}");
            assert!((0.018..0.022).contains(&mean(|w| w * w).sqrt()), "{format}");
            assert_eq!(matrix.decode(7..9).unwrap(), weights[7 * 320..9 * 320]);
            assert_ne!(super::matrix("v", [64, 320], format, 0.02).unwrap().decode(0..64).unwrap(), weights);
        }
    }
}
