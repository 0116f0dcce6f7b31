//! Weight formats, and the one layout in which loaders hand each of them to back ends.

use std::fmt;

use half::{bf16, f16};

use crate::Grouped;

/// Columns that share one E4M3 scale in NVFP4.
pub const NVFP4_GROUP: usize = 16;
/// Columns that share one scale in block FP8.
pub const FP8_BLOCK: usize = 128;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum FloatType {
    Bf16,
    F16,
    F32,
}

impl FloatType {
    pub const fn bytes(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }

    /// Element `index` of little-endian `bytes`.
    #[inline]
    pub fn read(self, bytes: &[u8], index: usize) -> f32 {
        let at = &bytes[index * self.bytes()..];
        match self {
            Self::Bf16 => bf16::from_le_bytes([at[0], at[1]]).to_f32(),
            Self::F16 => f16::from_le_bytes([at[0], at[1]]).to_f32(),
            Self::F32 => f32::from_le_bytes([at[0], at[1], at[2], at[3]]),
        }
    }

    /// Appends `value`, rounded to nearest even, as little-endian bytes.
    #[inline]
    pub fn append(self, value: f32, bytes: &mut Vec<u8>) {
        match self {
            Self::Bf16 => bytes.extend(bf16::from_f32(value).to_le_bytes()),
            Self::F16 => bytes.extend(f16::from_f32(value).to_le_bytes()),
            Self::F32 => bytes.extend(value.to_le_bytes()),
        }
    }

    /// The nearest value of this type.
    #[inline]
    pub fn round(self, value: f32) -> f32 {
        match self {
            Self::Bf16 => bf16::from_f32(value).to_f32(),
            Self::F16 => f16::from_f32(value).to_f32(),
            Self::F32 => value,
        }
    }
}

impl fmt::Display for FloatType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
            Self::F32 => "f32",
        })
    }
}

/// How a matrix's weights are stored. The comments give a weight in terms of [`Rows`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Format {
    /// `codes` holds little-endian floats.
    Float(FloatType),
    /// `scale * code + bias`, with a scale and a bias for each `group` columns, both exact in `scale_type`.
    /// A row of `codes` is one little-endian stream of unsigned `bits`-wide codes.
    Affine { bits: usize, group: usize, scale_type: FloatType },
    /// `scale * level(code) + bias`, with fewer bytes for the scales than the affine format spends.
    Grouped(Grouped),
    /// `e2m1(code) * scale * row_scale`, with a scale, exact in E4M3, for each [`NVFP4_GROUP`] columns.
    /// The even column is in the low nibble.
    Nvfp4,
    /// `e4m3(code) * row_scale`: scaled per tensor or per channel.
    Fp8,
    /// `e4m3(code) * scale`, with an f32 scale for each [`FP8_BLOCK`] columns. The last block may be short.
    Fp8Block,
}

impl Format {
    pub const AFFINE_BITS: [usize; 6] = [2, 3, 4, 5, 6, 8];
    pub const AFFINE_GROUPS: [usize; 3] = [32, 64, 128];

    /// Why rows of `columns` weights cannot have this format, if they cannot.
    pub fn check(self, columns: usize) -> Result<(), String> {
        match self {
            Self::Affine { bits, .. } if !Self::AFFINE_BITS.contains(&bits) => {
                Err(format!("{bits}-bit codes are not supported (2, 3, 4, 5, 6 and 8 are)"))
            }
            Self::Affine { group, .. } if !Self::AFFINE_GROUPS.contains(&group) => {
                Err(format!("groups of {group} are not supported (32, 64 and 128 are)"))
            }
            Self::Affine { group, .. } if !columns.is_multiple_of(group) => {
                Err(format!("{columns} columns do not divide into groups of {group}"))
            }
            Self::Grouped(grouped) => grouped.check(columns),
            Self::Nvfp4 if !columns.is_multiple_of(NVFP4_GROUP) => {
                Err(format!("{columns} columns do not divide into groups of {NVFP4_GROUP}"))
            }
            _ => Ok(()),
        }
    }

    pub const fn code_bits(self) -> usize {
        match self {
            Self::Float(float) => float.bytes() * 8,
            Self::Affine { bits, .. } | Self::Grouped(Grouped { bits, .. }) => bits,
            Self::Nvfp4 => 4,
            Self::Fp8 | Self::Fp8Block => 8,
        }
    }

    /// Bytes of [`Rows::codes`] in one row.
    pub const fn code_bytes(self, columns: usize) -> usize {
        columns * self.code_bits() / 8
    }

    /// Columns that share an entry of [`Rows::scales`], if the format has any.
    pub const fn group(self) -> Option<usize> {
        match self {
            Self::Float(_) | Self::Fp8 => None,
            Self::Affine { group, .. } | Self::Grouped(Grouped { group, .. }) => Some(group),
            Self::Nvfp4 => Some(NVFP4_GROUP),
            Self::Fp8Block => Some(FP8_BLOCK),
        }
    }

    /// Entries of [`Rows::scales`] in one row.
    pub fn groups(self, columns: usize) -> usize {
        self.group().map_or(0, |group| columns.div_ceil(group))
    }

    pub const fn has_biases(self) -> bool {
        match self {
            Self::Affine { .. } => true,
            Self::Grouped(grouped) => grouped.is_biased(),
            Self::Float(_) | Self::Nvfp4 | Self::Fp8 | Self::Fp8Block => false,
        }
    }

    /// Entries of [`Rows::units`] in one row.
    pub const fn units(self, columns: usize) -> usize {
        if let Self::Grouped(grouped) = self { columns / grouped.run() * grouped.listed_units() } else { 0 }
    }

    pub const fn has_row_scales(self) -> bool {
        matches!(self, Self::Nvfp4 | Self::Fp8)
    }

    /// Bytes of one row in a checkpoint, scales shared between rows aside: the least that a product must read.
    pub fn stored_bytes(self, columns: usize) -> usize {
        let group_bytes = match self {
            Self::Affine { scale_type, .. } => 2 * scale_type.bytes(),
            Self::Grouped(grouped) => return self.code_bytes(columns) + grouped.scale_bits(columns).div_ceil(8),
            Self::Nvfp4 => 1,
            Self::Float(_) | Self::Fp8 | Self::Fp8Block => 0,
        };
        self.code_bytes(columns) + self.groups(columns) * group_bytes
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(float) => float.fmt(f),
            Self::Affine { bits, group, .. } => write!(f, "affine {bits}-bit/{group}"),
            Self::Grouped(grouped) => grouped.fmt(f),
            Self::Nvfp4 => f.write_str("nvfp4"),
            Self::Fp8 => f.write_str("fp8"),
            Self::Fp8Block => f.write_str("fp8 block"),
        }
    }
}

/// Some rows of a matrix, each array row-major. A format leaves the arrays that it does not use empty.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Rows {
    pub codes: Vec<u8>,
    pub scales: Vec<f32>,
    pub biases: Vec<f32>,
    pub row_scales: Vec<f32>,
    /// What grouped scales and biases are [multiples](crate::Scales::Multiples) of. They change no weight.
    pub units: Vec<f32>,
}

impl Rows {
    pub fn clear(&mut self) {
        self.codes.clear();
        self.scales.clear();
        self.biases.clear();
        self.row_scales.clear();
        self.units.clear();
    }

    /// Whether the arrays have the lengths of a `rows` x `columns` matrix in `format`.
    pub fn has_shape(&self, format: Format, rows: usize, columns: usize) -> bool {
        let groups = rows * format.groups(columns);
        self.codes.len() == rows * format.code_bytes(columns)
            && self.scales.len() == groups
            && self.biases.len() == if format.has_biases() { groups } else { 0 }
            && self.row_scales.len() == if format.has_row_scales() { rows } else { 0 }
            && self.units.len() == rows * format.units(columns)
    }

    /// The weights of row `row`, which has `weights.len()` columns, each rounded once to f32.
    pub fn decode(&self, format: Format, row: usize, weights: &mut [f32]) {
        let columns = weights.len();
        let codes = &self.codes[row * format.code_bytes(columns)..][..format.code_bytes(columns)];
        let first_group = row * format.groups(columns);
        for (column, weight) in weights.iter_mut().enumerate() {
            *weight = match format {
                Format::Float(float) => float.read(codes, column),
                Format::Affine { bits, group, .. } => {
                    let at = first_group + column / group;
                    self.scales[at].mul_add(f32::from(affine_code(codes, bits, column)), self.biases[at])
                }
                Format::Grouped(grouped) => {
                    let at = first_group + column / grouped.group;
                    let level = grouped.level(affine_code(codes, grouped.bits, column)) as f32;
                    // Adding minus zero changes no bit.
                    self.scales[at].mul_add(level, self.biases.get(at).copied().unwrap_or(-0.0))
                }
                Format::Nvfp4 => {
                    let scale = self.scales[first_group + column / NVFP4_GROUP];
                    e2m1_value(affine_code(codes, 4, column)) * scale * self.row_scales[row]
                }
                Format::Fp8 => e4m3_value(codes[column]) * self.row_scales[row],
                Format::Fp8Block => e4m3_value(codes[column]) * self.scales[first_group + column / FP8_BLOCK],
            };
        }
    }
}

/// Code `index` of a little-endian stream of `bits`-wide codes, for `bits` up to 8.
#[inline]
pub fn affine_code(stream: &[u8], bits: usize, index: usize) -> u8 {
    let (byte, shift) = (index * bits / 8, index * bits % 8);
    let next = if shift + bits > 8 { stream[byte + 1] } else { 0 };
    ((u16::from_le_bytes([stream[byte], next]) >> shift) & ((1 << bits) - 1)) as u8
}

#[inline]
pub fn e2m1_value(code: u8) -> f32 {
    let magnitude = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(code & 7)];
    if code & 8 == 0 { magnitude } else { -magnitude }
}

/// The "fn" variant: no infinities, and NaN where all seven low bits are set.
#[inline]
pub fn e4m3_value(code: u8) -> f32 {
    let magnitude = match code & 0x7f {
        0x7f => f32::NAN,
        subnormal @ 0..8 => f32::from(subnormal) / 512.0,
        normal => f32::from_bits((u32::from(normal) << 20) + (120 << 23)),
    };
    if code & 0x80 == 0 { magnitude } else { -magnitude }
}

#[cfg(test)]
mod tests {
    use super::{affine_code, e4m3_value};

    #[test]
    fn codes_cross_byte_boundaries() {
        let stream = [0b1000_1000, 0b1100_0110, 0b1111_1010];
        assert_eq!((0..8).map(|i| affine_code(&stream, 3, i)).collect::<Vec<_>>(), [0, 1, 2, 3, 4, 5, 6, 7]);
    }

    #[test]
    fn e4m3_landmarks() {
        assert_eq!([0x01, 0x08, 0x38, 0x7e, 0xb8].map(e4m3_value), [1.0 / 512.0, 1.0 / 64.0, 1.0, 448.0, -1.0]);
        assert!(e4m3_value(0xff).is_nan());
    }
}
