//! How weights lie in memory. A panel is sixteen rows of a matrix, transposed, so that a lane is an output.
//!
//! | Format | A panel is a sequence of |
//! |---|---|
//! | Float | for each column, 16 weights |
//! | FP8 | for each run of columns with one scale: 16 f32 scales, then 16 codes for each column |
//! | Affine | for each group: 16 scales, 16 biases, then its blocks of codes |
//! | Grouped | for each stretch of 256 columns: a header with all its scales, then its blocks of codes; see [`grouped`] |
//! | NVFP4 | for each block: two sets of 16 E4M3 scales and the codes; at the end, 16 f32 row scales |
//!
//! A block is 32 columns, or eight quads. Unpacked, a quad is one vector, with four codes in the bytes of each lane.
//! Packed, it takes a bit field from every byte of one or two vectors: see [`planes`].

pub mod grouped;

use half::f16;
use verbatim_program::{FP8_BLOCK, FloatType, Format, Matrix, NVFP4_GROUP, Rows, e2m1_value, e4m3_value};

use crate::arithmetic::BLOCK;
use crate::simd::{E4M3_SHRINK, LANES, VECTOR_BYTES, bf16_slot};

pub const QUADS: usize = BLOCK / 4;
pub const NVFP4_BLOCK_BYTES: usize = 2 * LANES + 4 * VECTOR_BYTES;
/// The kernel multiplies by twice each E2M1 value, which is whole, and by shrunk scales. Row scales make up for both.
const NVFP4_ROW_FACTOR: f32 = E4M3_SHRINK / 2.0;

/// Some bits of all the codes of a block, in `width` vectors.
#[derive(Clone, Copy)]
pub struct Plane {
    /// The lowest of these bits in a code, and also the plane's first vector in the block.
    pub first: usize,
    pub width: usize,
}

impl Plane {
    /// The vector that holds a quad, and the lowest bit of its field.
    #[inline(always)]
    pub const fn locate(self, quad: usize) -> (usize, usize) {
        (self.first + quad * self.width / 8, quad * self.width % 8)
    }

    /// The low `width` bits of every byte.
    #[inline(always)]
    pub const fn mask(self) -> u32 {
        ((1 << self.width) - 1) * 0x0101_0101
    }
}

/// Splits codes into two widths that divide a byte. The second may be empty.
#[inline(always)]
pub const fn planes(bits: usize) -> [Plane; 2] {
    let low = 1 << bits.ilog2();
    [Plane { first: 0, width: low }, Plane { first: low, width: bits - low }]
}

/// Columns that share a scale in an FP8 panel.
pub fn fp8_run(format: Format, columns: usize) -> usize {
    if format == Format::Fp8Block { FP8_BLOCK } else { columns }
}

const fn affine_group_bytes(bits: usize, group: usize, scale_type: FloatType) -> usize {
    2 * LANES * scale_type.bytes() + group / BLOCK * bits * VECTOR_BYTES
}

/// The bytes of a panel's first `columns` columns, with their scales.
fn column_bytes(format: Format, columns: usize) -> usize {
    match format {
        _ if columns == 0 => 0,
        Format::Float(float) => columns * LANES * float.bytes(),
        Format::Affine { bits, group, scale_type } => columns / group * affine_group_bytes(bits, group, scale_type),
        Format::Grouped(format) => grouped::column_bytes(format, columns),
        Format::Nvfp4 => columns.div_ceil(BLOCK) * NVFP4_BLOCK_BYTES,
        Format::Fp8 | Format::Fp8Block => columns.div_ceil(fp8_run(format, columns)) * VECTOR_BYTES + columns * LANES,
    }
}

/// A packed matrix.
#[derive(Debug, Clone, Copy)]
pub struct Panels {
    /// In the region of weights.
    pub offset: usize,
    pub format: Format,
    pub rows: usize,
    pub columns: usize,
    pub panel_bytes: usize,
}

impl Panels {
    pub fn new(matrix: &Matrix, offset: usize) -> Self {
        let (format, columns) = (matrix.format(), matrix.columns());
        let bytes = column_bytes(format, columns) + if format == Format::Nvfp4 { VECTOR_BYTES } else { 0 };
        Self { offset, format, rows: matrix.rows(), columns, panel_bytes: bytes.next_multiple_of(VECTOR_BYTES) }
    }

    /// The whole panels that hold these rows.
    pub fn covering(&self, rows: std::ops::Range<usize>) -> Self {
        let first = rows.start / LANES;
        Self { offset: self.offset_of(first), rows: rows.end - first * LANES, ..*self }
    }

    pub fn count(&self) -> usize {
        self.rows.div_ceil(LANES)
    }

    pub fn bytes(&self) -> usize {
        self.count() * self.panel_bytes
    }

    pub fn offset_of(&self, panel: usize) -> usize {
        self.offset + panel * self.panel_bytes
    }

    /// Where a column starts in a panel. It must start a group, a block, a stretch or a run of one scale.
    pub fn offset_of_column(&self, column: usize) -> usize {
        column_bytes(self.format, column)
    }

    /// Writes up to sixteen rows into a zeroed panel.
    pub fn pack(&self, rows: &Rows, panel: &mut [u8]) {
        let row_bytes = self.format.code_bytes(self.columns);
        match self.format {
            Format::Float(FloatType::Bf16) => transpose::<2>(&rows.codes, row_bytes, 0..row_bytes, bf16_slot, panel),
            Format::Float(FloatType::F16) => transpose::<2>(&rows.codes, row_bytes, 0..row_bytes, |lane| lane, panel),
            Format::Float(FloatType::F32) => transpose::<4>(&rows.codes, row_bytes, 0..row_bytes, |lane| lane, panel),
            Format::Affine { bits, group, scale_type } => {
                let pack = match bits {
                    2 => Self::pack_affine::<2>,
                    3 => Self::pack_affine::<3>,
                    4 => Self::pack_affine::<4>,
                    5 => Self::pack_affine::<5>,
                    6 => Self::pack_affine::<6>,
                    _ => Self::pack_affine::<8>,
                };
                pack(self, rows, group, scale_type, panel);
            }
            Format::Grouped(format) => grouped::pack(format, self.columns, rows, panel),
            Format::Nvfp4 => self.pack_nvfp4(rows, panel),
            Format::Fp8 | Format::Fp8Block => self.pack_fp8(rows, panel),
        }
    }

    fn pack_affine<const BITS: usize>(&self, rows: &Rows, group: usize, scale_type: FloatType, panel: &mut [u8]) {
        let groups = self.columns / group;
        for (index, into) in panel.chunks_exact_mut(affine_group_bytes(BITS, group, scale_type)).enumerate() {
            let (scales, rest) = into.split_at_mut(LANES * scale_type.bytes());
            let (biases, blocks) = rest.split_at_mut(scales.len());
            for lane in 0..rows.scales.len() / groups {
                let at = lane * groups + index;
                write_lane(scale_type, rows.scales[at], lane, scales);
                write_lane(scale_type, rows.biases[at], lane, biases);
                let codes = rows.codes[at * group * BITS / 8..].chunks_exact(BLOCK * BITS / 8);
                for (block, codes) in blocks.chunks_exact_mut(BITS * VECTOR_BYTES).zip(codes) {
                    pack_block::<BITS>(codes, lane, block);
                }
            }
        }
    }

    fn pack_nvfp4(&self, rows: &Rows, panel: &mut [u8]) {
        let groups = self.columns / NVFP4_GROUP;
        let (blocks, row_scales) = panel.split_at_mut(self.columns.div_ceil(BLOCK) * NVFP4_BLOCK_BYTES);
        for (lane, (codes, scales)) in rows.codes.chunks(self.columns / 2).zip(rows.scales.chunks(groups)).enumerate() {
            let sources = codes.chunks(BLOCK / 2).zip(scales.chunks(2));
            for (block, (codes, scales)) in blocks.chunks_exact_mut(NVFP4_BLOCK_BYTES).zip(sources) {
                for (half, scale) in scales.iter().enumerate() {
                    let bits = f16::from_f32(scale / E4M3_SHRINK).to_bits();
                    block[half * LANES + lane] = (bits >> 7 & 0x7f | bits >> 8 & 0x80) as u8;
                }
                let mut whole = [0; BLOCK / 2];
                whole[..codes.len()].copy_from_slice(codes);
                pack_block::<4>(&whole, lane, &mut block[2 * LANES..]);
            }
            // The kernel cannot widen a NaN scale, so the row's scale carries it.
            let row_scale = if scales.iter().any(|scale| scale.is_nan()) { f32::NAN } else { rows.row_scales[lane] };
            write_lane(FloatType::F32, row_scale * NVFP4_ROW_FACTOR, lane, row_scales);
        }
    }

    fn pack_fp8(&self, rows: &Rows, panel: &mut [u8]) {
        let run = fp8_run(self.format, self.columns);
        let runs = self.columns.div_ceil(run);
        let scales = if self.format == Format::Fp8 { &rows.row_scales } else { &rows.scales };
        for (index, into) in panel.chunks_mut(VECTOR_BYTES + run * LANES).take(runs).enumerate() {
            let columns = index * run..self.columns.min((index + 1) * run);
            for (lane, codes) in rows.codes.chunks_exact(self.columns).enumerate() {
                // The kernel cannot widen a NaN code, so the scale carries it.
                let has_nan = codes[columns.clone()].iter().fold(false, |found, code| found | (code & 0x7f == 0x7f));
                let scale = if has_nan { f32::NAN } else { scales[lane * runs + index] };
                write_lane(FloatType::F32, scale * E4M3_SHRINK, lane, into);
            }
            transpose::<1>(&rows.codes, self.columns, columns, |lane| lane, &mut into[VECTOR_BYTES..]);
        }
    }

    /// The weights in one lane of a panel, as [`Rows::decode`] gives them. This lets a tied head serve as embedding.
    #[inline(always)]
    pub fn decode(&self, panel: &[u8], lane: usize, weights: &mut [f32]) {
        match self.format {
            Format::Float(float) => {
                for (weight, column) in weights.iter_mut().zip(panel.chunks_exact(LANES * float.bytes())) {
                    *weight = read_lane(float, column, lane);
                }
            }
            Format::Affine { bits, group, scale_type } => {
                let header = LANES * scale_type.bytes();
                let groups = panel.chunks_exact(affine_group_bytes(bits, group, scale_type));
                for (weights, packed) in weights.chunks_mut(group).zip(groups) {
                    let [scale, bias] = [0, header].map(|at| read_lane(scale_type, &packed[at..], lane));
                    let blocks = packed[2 * header..].chunks_exact(bits * VECTOR_BYTES);
                    for (weights, block) in weights.chunks_mut(BLOCK).zip(blocks) {
                        for (weight, code) in weights.iter_mut().zip(unpack_block(block, bits, lane)) {
                            *weight = scale.mul_add(f32::from(code), bias);
                        }
                    }
                }
            }
            Format::Grouped(format) => grouped::decode(format, panel, lane, weights),
            Format::Nvfp4 => {
                let (blocks, row_scales) = panel.split_at(self.columns.div_ceil(BLOCK) * NVFP4_BLOCK_BYTES);
                let row_scale = read_lane(FloatType::F32, row_scales, lane) / NVFP4_ROW_FACTOR;
                for (weights, block) in weights.chunks_mut(BLOCK).zip(blocks.chunks_exact(NVFP4_BLOCK_BYTES)) {
                    let codes = unpack_block(&block[2 * LANES..], 4, lane);
                    for (column, weight) in weights.iter_mut().enumerate() {
                        let scale = e4m3_value(block[column / NVFP4_GROUP * LANES + lane]);
                        *weight = e2m1_value(codes[column]) * scale * row_scale;
                    }
                }
            }
            Format::Fp8 | Format::Fp8Block => {
                let run = fp8_run(self.format, self.columns);
                for (weights, packed) in weights.chunks_mut(run).zip(panel.chunks(VECTOR_BYTES + run * LANES)) {
                    let scale = read_lane(FloatType::F32, packed, lane) / E4M3_SHRINK;
                    for (column, weight) in weights.iter_mut().enumerate() {
                        *weight = e4m3_value(packed[VECTOR_BYTES + column * LANES + lane]) * scale;
                    }
                }
            }
        }
    }
}

fn slot(float: FloatType, lane: usize) -> usize {
    if float == FloatType::Bf16 { bf16_slot(lane) } else { lane }
}

#[inline]
fn read_lane(float: FloatType, vector: &[u8], lane: usize) -> f32 {
    float.read(vector, slot(float, lane))
}

/// `value` must be exact in `float`.
#[inline]
fn write_lane(float: FloatType, value: f32, lane: usize, vector: &mut [u8]) {
    let into = &mut vector[slot(float, lane) * float.bytes()..];
    match float {
        FloatType::Bf16 => into[..2].copy_from_slice(&value.to_le_bytes()[2..]),
        FloatType::F16 => into[..2].copy_from_slice(&f16::from_f32(value).to_le_bytes()),
        FloatType::F32 => into[..4].copy_from_slice(&value.to_le_bytes()),
    }
}

/// Moves the `SIZE`-byte elements in bytes `part` of each row to the row's slot in successive runs of sixteen.
#[inline]
fn transpose<const SIZE: usize>(
    rows: &[u8],
    row_bytes: usize,
    part: std::ops::Range<usize>,
    slot: impl Fn(usize) -> usize,
    into: &mut [u8],
) {
    // A cache line of each row at a time: rows a power of two apart would evict each other.
    let into = into.as_chunks_mut::<SIZE>().0.as_chunks_mut::<LANES>().0;
    for (start, into) in part.clone().step_by(VECTOR_BYTES).zip(into.chunks_mut(VECTOR_BYTES / SIZE)) {
        for (lane, row) in rows.chunks_exact(row_bytes).enumerate() {
            let slot = slot(lane) % LANES;
            let line = &row[start..part.end.min(start + VECTOR_BYTES)];
            for (column, element) in into.iter_mut().zip(line.as_chunks::<SIZE>().0) {
                column[slot] = *element;
            }
        }
    }
}

/// Writes 32 codes of a little-endian stream into one lane of a block.
#[inline(always)]
fn pack_block<const BITS: usize>(stream: &[u8], lane: usize, block: &mut [u8]) {
    let mut words = [0u32; BITS];
    for pair in 0..QUADS / 2 {
        let mut eight = [0; 8];
        eight[..BITS].copy_from_slice(&stream[pair * BITS..][..BITS]);
        let codes = spread::<BITS>(u64::from_le_bytes(eight));
        for (quad, codes) in [(2 * pair, codes as u32), (2 * pair + 1, (codes >> 32) as u32)] {
            for plane in planes(BITS) {
                if plane.width > 0 {
                    let (vector, shift) = plane.locate(quad);
                    words[vector] |= (codes >> plane.first & plane.mask()) << shift;
                }
            }
        }
    }
    for (vector, word) in block.chunks_exact_mut(VECTOR_BYTES).zip(words) {
        vector[4 * lane..][..4].copy_from_slice(&word.to_le_bytes());
    }
}

/// Gives each of eight adjacent codes a byte, by halving runs three times.
#[inline(always)]
fn spread<const BITS: usize>(mut codes: u64) -> u64 {
    for (run, starts) in [(4, 1), (2, 0x0000_0001_0000_0001), (1, 0x0001_0001_0001_0001)] {
        let mask = ((1u64 << (run * BITS)) - 1) * starts;
        codes = codes & mask | (codes >> (run * BITS) & mask) << (run * 8);
    }
    codes
}

/// The codes in one lane of a block.
fn unpack_block(block: &[u8], bits: usize, lane: usize) -> [u8; BLOCK] {
    let mut quads = [0; QUADS];
    for plane in planes(bits).into_iter().filter(|plane| plane.width > 0) {
        for (quad, codes) in quads.iter_mut().enumerate() {
            let (vector, shift) = plane.locate(quad);
            let word = u32::from_le_bytes(block.as_chunks().0[vector * LANES + lane]);
            *codes |= (word >> shift & plane.mask()) << plane.first;
        }
    }
    bytemuck::cast(quads.map(u32::to_le_bytes))
}
