//! ggml's block types, each decoded to the grouped, affine or NVFP4 format with exactly the values that ggml gives it.
//!
//! Each decoder takes one block's bytes apart into a [`Block`]. Bit fields are read by [`add_fields`], whose `span` is the
//! number of bytes that hold neighbouring codes.

use std::io;
use std::ops::Range;

use half::f16;
use verbatim_program::{FloatType, Format, Grouped, Levels, Rows, Scales, e4m3_value};

use super::codebooks::{self, Codebook};
use crate::quantize::pack;
use crate::safetensors::{Tensor, e8m0_value};

const MOST_WEIGHTS: usize = 256;
/// Blocks are read about this many bytes at a time.
const BATCH_BYTES: usize = 1 << 16;

#[derive(Debug)]
pub(crate) struct BlockType {
    id: u32,
    pub name: &'static str,
    pub format: Format,
    weights: usize,
    bytes: usize,
    decode: fn(&[u8], &mut Block),
}

/// A block as [`Grouped::push_run`] takes it. Affine blocks have their scale and bias as `units`, and NVFP4's have E4M3
/// codes as `multiples`. The codes start as zeros.
struct Block {
    codes: [u8; MOST_WEIGHTS],
    units: [f32; 2],
    multiples: [[i16; 2]; 16],
}

const fn flat(bits: usize, levels: Levels) -> Format {
    Format::Grouped(Grouped { bits, group: 32, levels, scales: Scales::Floats(FloatType::F16) })
}

const fn nested(bits: usize, group: usize, levels: Levels, shift: usize) -> Format {
    Format::Grouped(Grouped { bits, group, levels, scales: Scales::Multiples { run: MOST_WEIGHTS, shift } })
}

const fn affine(bits: usize) -> Format {
    Format::Affine { bits, group: 32, scale_type: FloatType::F16 }
}

const IQ4: Levels = Levels::Table([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]);
// In these, a code is a codebook's entry, with a bit above it for the sign.
const IQ3_S: Levels = Levels::Table([1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15]);
const IQ3_XXS: Levels = Levels::Table([4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62]);
const IQ2: Levels = Levels::Table([8, 25, 43, 0, -8, -25, -43, 0, 0, 0, 0, 0, 0, 0, 0, 0]);
/// Eight times -1, 0 and 1, plus one, or with the sign bit minus one.
const IQ1: Levels = Levels::Table([-7, 1, 9, 0, -9, -1, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0]);

macro_rules! block_types {
    ($($id:literal $name:literal $weights:literal in $bytes:literal: $format:expr, $decode:expr;)*) => {
        [$(BlockType { id: $id, name: $name, format: $format, weights: $weights, bytes: $bytes, decode: $decode }),*]
    };
}

static TYPES: [BlockType; 21] = block_types![
    2  "Q4_0"     32 in  18: flat(4, Levels::Centred), q4_0;
    3  "Q4_1"     32 in  20: affine(4), q4_1;
    6  "Q5_0"     32 in  22: flat(5, Levels::Centred), q5_0;
    7  "Q5_1"     32 in  24: affine(5), q5_1;
    8  "Q8_0"     32 in  34: flat(8, Levels::Centred), q8_0;
    10 "Q2_K"    256 in  84: nested(2, 16, Levels::Biased, 0), q2_k;
    11 "Q3_K"    256 in 110: nested(3, 16, Levels::Centred, 0), q3_k;
    12 "Q4_K"    256 in 144: nested(4, 32, Levels::Biased, 0), q4_k;
    13 "Q5_K"    256 in 176: nested(5, 32, Levels::Biased, 0), q5_k;
    14 "Q6_K"    256 in 210: nested(6, 16, Levels::Centred, 0), q6_k;
    16 "IQ2_XXS" 256 in  66: nested(3, 32, IQ2, 3), iq2_xxs;
    17 "IQ2_XS"  256 in  74: nested(3, 16, IQ2, 3), iq2_xs;
    18 "IQ3_XXS" 256 in  98: nested(4, 32, IQ3_XXS, 2), iq3_xxs;
    19 "IQ1_S"   256 in  50: nested(3, 32, IQ1, 3), iq1_s;
    20 "IQ4_NL"   32 in  18: flat(4, IQ4), q4_0;
    21 "IQ3_S"   256 in 110: nested(4, 32, IQ3_S, 0), iq3_s;
    22 "IQ2_S"   256 in  82: nested(3, 16, IQ2, 3), iq2_s;
    23 "IQ4_XS"  256 in 136: nested(4, 32, IQ4, 0), iq4_xs;
    29 "IQ1_M"   256 in  56: nested(3, 16, IQ1, 3), iq1_m;
    39 "MXFP4"    32 in  17: Format::Grouped(Grouped::MXFP4), mxfp4;
    40 "NVFP4"    64 in  36: Format::Nvfp4, nvfp4;
];

/// The name of the type with this id, and the weights and the bytes in one of its blocks.
pub(super) fn describe(id: u32) -> Result<(&'static str, usize, usize), String> {
    if let Some(kind) = TYPES.iter().find(|kind| kind.id == id) {
        return Ok((kind.name, kind.weights, kind.bytes));
    }
    let unsupported = match id {
        0 => return Ok(("F32", 1, 4)),
        1 => return Ok(("F16", 1, 2)),
        30 => return Ok(("BF16", 1, 2)),
        9 => "Q8_1",
        15 => "Q8_K",
        24 => "I8",
        25 => "I16",
        26 => "I32",
        27 => "I64",
        28 => "F64",
        31..=33 => "a repacked Q4_0",
        34 => "TQ1_0",
        35 => "TQ2_0",
        41 => "Q1_0",
        42 => "Q2_0",
        43 => "F8_E4M3",
        _ => "unknown",
    };
    Err(format!("has type {id} ({unsupported}), which is not supported"))
}

impl BlockType {
    pub fn named(name: &str) -> Option<&'static Self> {
        TYPES.iter().find(|kind| kind.name == name)
    }

    /// The type of a tensor whose bytes are that type's blocks.
    pub fn of(tensor: &Tensor) -> Option<&'static Self> {
        // Only a GGUF's tensors are squeezed, and only theirs have had their sizes checked against these types.
        Self::named(&tensor.dtype).filter(|_| tensor.alterations.is_squeezed)
    }

    pub fn names() -> Vec<&'static str> {
        TYPES.iter().map(|kind| kind.name).collect()
    }

    /// Appends these of a tensor's `weights`, which are whole blocks. It leaves any row scales to the caller.
    pub fn append(&self, tensor: &Tensor, weights: Range<usize>, into: &mut Rows) -> io::Result<()> {
        let bytes = weights.start / self.weights * self.bytes..weights.end / self.weights * self.bytes;
        let (batch, mut stored) = (BATCH_BYTES.next_multiple_of(self.bytes), Vec::new());
        for start in bytes.clone().step_by(batch) {
            stored.clear();
            tensor.append_bytes(start..bytes.end.min(start + batch), &mut stored)?;
            self.decode_all(&stored, into);
        }
        Ok(())
    }

    fn decode_all(&self, stored: &[u8], into: &mut Rows) {
        let mut block = Block { codes: [0; MOST_WEIGHTS], units: [0.0; 2], multiples: [[1, 0]; 16] };
        let (mut codes, groups) = (Vec::new(), self.format.groups(self.weights));
        for bytes in stored.chunks_exact(self.bytes) {
            block.codes[..self.weights].fill(0);
            (self.decode)(bytes, &mut block);
            codes.extend_from_slice(&block.codes[..self.weights]);
            match self.format {
                Format::Grouped(format) => format.push_run(block.units, &block.multiples[..groups], into),
                Format::Nvfp4 => into.scales.extend(block.multiples[..groups].iter().map(|it| e4m3_value(it[0] as u8))),
                _ => {
                    into.scales.push(block.units[0]);
                    into.biases.push(block.units[1]);
                }
            }
        }
        pack(&codes, self.format.code_bits(), &mut into.codes);
    }
}

impl Block {
    /// From the f16 at the start of `bytes`.
    fn set_unit(&mut self, bytes: &[u8]) {
        self.units[0] = FloatType::F16.read(bytes, 0);
    }

    /// From the two f16 at the start of `bytes`.
    fn set_units(&mut self, bytes: &[u8]) {
        self.units = [0, 1].map(|index| FloatType::F16.read(bytes, index));
    }

    fn set_scales(&mut self, multiples: impl IntoIterator<Item = i16>) {
        self.multiples.iter_mut().zip(multiples).for_each(|(pair, multiple)| pair[0] = multiple);
    }

    /// Each four bits, `s`, stand for the multiple `2 s + 1`.
    fn set_odd_scales(&mut self, nibbles: &[u8]) {
        self.set_scales(nibbles.iter().flat_map(|byte| [byte & 15, byte >> 4]).map(|nibble| odd(nibble.into())));
    }

    /// Sets each eight codes from `entry`, which gives their codebook's entries and a sign bit for each. The bit goes to
    /// place `SIGN` in the code.
    #[inline(always)]
    fn set_eights<const SIGN: u32>(&mut self, entry: impl Fn(usize) -> ([u8; 8], u8)) {
        for (index, codes) in self.codes.as_chunks_mut::<8>().0.iter_mut().enumerate() {
            let (entries, signs) = entry(index);
            *codes = std::array::from_fn(|place| entries[place] | (signs >> place & 1) << SIGN);
        }
    }
}

/// Adds fields of `BITS` bits to `codes`, `up` bits up. Each `SPAN` bytes give their lowest fields to as many codes, then
/// their next fields to the next, and so on.
#[inline(always)]
fn add_fields<const BITS: usize, const SPAN: usize>(bytes: &[u8], up: usize, codes: &mut [u8]) {
    for (bytes, codes) in bytes.as_chunks::<SPAN>().0.iter().zip(codes.chunks_exact_mut(SPAN * 8 / BITS)) {
        for (field, codes) in codes.as_chunks_mut::<SPAN>().0.iter_mut().enumerate() {
            for (code, byte) in codes.iter_mut().zip(bytes) {
                *code |= (byte >> (field * BITS) & ((1 << BITS) - 1)) << up;
            }
        }
    }
}

fn odd(half: u32) -> i16 {
    2 * half as i16 + 1
}

/// Element `index` of little-endian words of `N` bytes.
fn word<const N: usize>(bytes: &[u8], index: usize) -> u32 {
    bytes[N * index..][..N].iter().rfold(0, |word, &byte| word << 8 | u32::from(byte))
}

/// Seven sign bits, and an eighth that makes their number even.
fn with_parity(bits: u32) -> u8 {
    (bits & 127 | ((bits & 127).count_ones() & 1) << 7) as u8
}

fn q4_0(bytes: &[u8], block: &mut Block) {
    block.set_unit(bytes);
    add_fields::<4, 16>(&bytes[2..], 0, &mut block.codes);
}

fn q4_1(bytes: &[u8], block: &mut Block) {
    block.set_units(bytes);
    add_fields::<4, 16>(&bytes[4..], 0, &mut block.codes);
}

fn q5_0(bytes: &[u8], block: &mut Block) {
    block.set_unit(bytes);
    add_fields::<1, 1>(&bytes[2..6], 4, &mut block.codes);
    add_fields::<4, 16>(&bytes[6..], 0, &mut block.codes);
}

fn q5_1(bytes: &[u8], block: &mut Block) {
    q5_0(&bytes[2..], block);
    block.set_units(bytes);
}

fn q8_0(bytes: &[u8], block: &mut Block) {
    block.set_unit(bytes);
    block.codes.iter_mut().zip(&bytes[2..]).for_each(|(code, signed)| *code = signed ^ 0x80);
}

fn q2_k(bytes: &[u8], block: &mut Block) {
    block.multiples = std::array::from_fn(|group| [bytes[group] & 15, bytes[group] >> 4].map(i16::from));
    add_fields::<2, 32>(&bytes[16..80], 0, &mut block.codes);
    block.set_units(&bytes[80..]);
}

fn q3_k(bytes: &[u8], block: &mut Block) {
    add_fields::<1, 32>(&bytes[..32], 2, &mut block.codes);
    add_fields::<2, 32>(&bytes[32..96], 0, &mut block.codes);
    let mut scales = [0; 16];
    add_fields::<4, 8>(&bytes[96..104], 0, &mut scales);
    add_fields::<2, 4>(&bytes[104..108], 4, &mut scales);
    block.set_scales(scales.map(|scale| i16::from(scale) - 32));
    block.set_unit(&bytes[108..]);
}

/// The first sixteen bytes of Q4_K and Q5_K. The first four groups have their six bits together. The others have four in
/// the last bytes, and two above those of the first groups.
fn six_bit_multiples(bytes: &[u8], block: &mut Block) {
    block.set_units(bytes);
    for group in 0..4 {
        let [scale, bias, low] = [4, 8, 12].map(|at| i16::from(bytes[at + group]));
        block.multiples[group] = [scale & 63, bias & 63];
        block.multiples[group + 4] = [low & 15 | scale >> 6 << 4, low >> 4 | bias >> 6 << 4];
    }
}

fn q4_k(bytes: &[u8], block: &mut Block) {
    six_bit_multiples(bytes, block);
    add_fields::<4, 32>(&bytes[16..], 0, &mut block.codes);
}

fn q5_k(bytes: &[u8], block: &mut Block) {
    six_bit_multiples(bytes, block);
    add_fields::<1, 32>(&bytes[16..48], 4, &mut block.codes);
    add_fields::<4, 32>(&bytes[48..], 0, &mut block.codes);
}

fn q6_k(bytes: &[u8], block: &mut Block) {
    add_fields::<4, 64>(&bytes[..128], 0, &mut block.codes);
    add_fields::<2, 32>(&bytes[128..192], 4, &mut block.codes);
    block.set_scales(bytes[192..208].iter().map(|&scale| i16::from(scale as i8)));
    block.set_unit(&bytes[208..]);
}

fn iq4_xs(bytes: &[u8], block: &mut Block) {
    block.set_unit(bytes);
    let mut scales = [0; 8];
    add_fields::<2, 1>(&bytes[2..4], 4, &mut scales);
    add_fields::<4, 1>(&bytes[4..8], 0, &mut scales);
    block.set_scales(scales.map(|scale| i16::from(scale) - 32));
    add_fields::<4, 16>(&bytes[8..], 0, &mut block.codes);
}

/// Each group is four indices, and a word of four times seven signs under its scale.
fn iq2_xxs(bytes: &[u8], block: &mut Block) {
    block.set_unit(bytes);
    let signs = |group: usize| word::<4>(&bytes[2..], 2 * group + 1);
    block.set_scales((0..8).map(|group| odd(signs(group) >> 28)));
    block.set_eights::<2>(|eight| {
        let index = bytes[2 + eight / 4 * 8 + eight % 4].into();
        (codebooks::IQ2_XXS.eight(index), with_parity(signs(eight / 4) >> (eight % 4 * 7)))
    });
}

fn iq2_xs(bytes: &[u8], block: &mut Block) {
    block.set_unit(bytes);
    block.set_eights::<2>(|eight| {
        let both = word::<2>(&bytes[2..], eight);
        (codebooks::IQ2_XS.eight(both & 511), with_parity(both >> 9))
    });
    block.set_odd_scales(&bytes[66..]);
}

fn iq2_s(bytes: &[u8], block: &mut Block) {
    block.set_unit(bytes);
    block.set_eights::<2>(|eight| {
        let high = u32::from(bytes[66 + eight / 4] >> (eight % 4 * 2) & 3);
        (codebooks::IQ2_S.eight(u32::from(bytes[2 + eight]) | high << 8), bytes[34 + eight])
    });
    block.set_odd_scales(&bytes[74..]);
}

/// Eight codes from two neighbouring indices.
fn two_fours(codebook: Codebook, eight: usize, index: impl Fn(usize) -> u32) -> [u8; 8] {
    bytemuck::cast([0, 1].map(|half| codebook.four(index(2 * eight + half))))
}

fn iq3_xxs(bytes: &[u8], block: &mut Block) {
    block.set_unit(bytes);
    let signs = |group: usize| word::<4>(&bytes[66..], group);
    block.set_scales((0..8).map(|group| odd(signs(group) >> 28)));
    block.set_eights::<3>(|eight| {
        let entries = two_fours(codebooks::IQ3_XXS, eight, |four| bytes[2 + four].into());
        (entries, with_parity(signs(eight / 4) >> (eight % 4 * 7)))
    });
}

fn iq3_s(bytes: &[u8], block: &mut Block) {
    block.set_unit(bytes);
    let index = |four: usize| u32::from(bytes[2 + four]) | u32::from(bytes[66 + four / 8] >> (four % 8) & 1) << 8;
    block.set_eights::<3>(|eight| (two_fours(codebooks::IQ3_S, eight, index), bytes[74 + eight]));
    block.set_odd_scales(&bytes[106..]);
}

/// Each group has a word with three more bits for each index, its scale, and one sign for all its offsets.
fn iq1_s(bytes: &[u8], block: &mut Block) {
    block.set_unit(bytes);
    let shared = |group: usize| word::<2>(&bytes[34..], group);
    block.set_scales((0..8).map(|group| odd(shared(group) >> 12 & 7)));
    block.set_eights::<2>(|eight| {
        let index = u32::from(bytes[2 + eight]) | (shared(eight / 4) >> (eight % 4 * 3) & 7) << 8;
        (codebooks::IQ1.eight(index), if shared(eight / 4) >> 15 == 1 { u8::MAX } else { 0 })
    });
}

/// Four words hold four scales each, and the unit in their top nibbles.
fn iq1_m(bytes: &[u8], block: &mut Block) {
    let scales = |index: usize| word::<2>(&bytes[48..], index);
    block.units[0] = f16::from_bits((0..4).map(|index| (scales(index) >> 12 << (4 * index)) as u16).sum()).to_f32();
    block.set_scales((0..16).map(|group| odd(scales(group / 4) >> (group % 4 * 3) & 7)));
    block.set_eights::<2>(|eight| {
        let nibble = u32::from(bytes[32 + eight / 2] >> (eight % 2 * 4));
        (codebooks::IQ1.eight(u32::from(bytes[eight]) | (nibble & 7) << 8), if nibble & 8 == 0 { 0 } else { u8::MAX })
    });
}

/// To ggml the largest exponent is a number like any other.
fn mxfp4(bytes: &[u8], block: &mut Block) {
    block.units[0] = if bytes[0] == 0 { e8m0_value(0) / 2.0 } else { e8m0_value(bytes[0] - 1) };
    add_fields::<4, 16>(&bytes[1..], 0, &mut block.codes);
}

/// To ggml a scale has no sign and no NaN, and a code has no minus zero.
fn nvfp4(bytes: &[u8], block: &mut Block) {
    block.set_scales(bytes[..4].iter().map(|&scale| i16::from(scale & 0x7f) % 0x7f));
    add_fields::<4, 8>(&bytes[4..], 0, &mut block.codes);
    block.codes[..64].iter_mut().filter(|code| **code == 8).for_each(|code| *code = 0);
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use sha2::{Digest, Sha256};
    use verbatim_program::{Format, Rows};

    use super::TYPES;

    /// Enough to meet every entry of every codebook, and units that are zero, subnormal or not finite.
    const WEIGHTS: usize = 1 << 19;

    /// `tools/goldens/gguf_blocks.py` makes the same bytes, and records what `gguf.quants.dequantize` makes of them.
    #[test]
    fn every_decoder_gives_its_oracles_bits() {
        let expected: BTreeMap<String, String> =
            serde_json::from_str(include_str!("../../../../testdata/gguf/blocks.json")).unwrap();
        assert_eq!(expected.len(), TYPES.len());
        for kind in &TYPES {
            let noise = (0_u32..).flat_map(|counter| Sha256::digest(counter.to_le_bytes()));
            let mut stored: Vec<u8> = noise.take(WEIGHTS / kind.weights * kind.bytes).collect();
            let mut rows = Rows::default();
            if kind.format == Format::Nvfp4 {
                stored.chunks_mut(kind.bytes).for_each(|block| block[..4].iter_mut().for_each(|scale| *scale &= 0x7f));
                rows.row_scales.push(1.0);
            }
            kind.decode_all(&stored, &mut rows);
            assert!(kind.format.check(WEIGHTS).is_ok() && rows.has_shape(kind.format, 1, WEIGHTS), "{}", kind.name);
            let mut weights = vec![0.0; WEIGHTS];
            rows.decode(kind.format, 0, &mut weights);
            weights.iter_mut().filter(|weight| weight.is_nan()).for_each(|weight| *weight = f32::INFINITY);
            let hash = const_hex::encode(Sha256::digest(bytemuck::cast_slice::<f32, u8>(&weights)));
            assert_eq!(hash, expected[kind.name], "{}", kind.name);
        }
    }
}
