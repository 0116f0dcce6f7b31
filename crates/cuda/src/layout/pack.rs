//! Lays weights out as `kernels/weights.cuh` reads them: tiles of 64 outputs, each a run of blocks of 64 inputs, each
//! block in the order that a warpgroup's threads want it. A tile is then one flat stream.

use half::{bf16, f16};
use verbatim_program::{FloatType, Format, Matrix, NVFP4_GROUP, Result, Rows, Vector, affine_code};

pub use super::block::TILE;
use super::block::{Owner, e2m1_bits, power_of_two};
use super::grouped;
use crate::kernel::constants::WARPGROUP;
use crate::kernel::records::Finish;
use crate::kernel::source::Defines;

/// So few rows of a large model are still in a core's own cache when they have been read.
const BF16_ROWS_AT_ONCE: usize = 16;

#[derive(Debug, Clone, PartialEq)]
pub struct Member {
    pub matrix: Matrix,
    pub bias: Option<Vector>,
}

/// Matrices with one format and one input, packed as one.
#[derive(Debug, Clone, PartialEq)]
pub struct Pack {
    pub members: Vec<Member>,
    /// If set, members come in pairs of gate and up, whose rows alternate by eights so that one thread gets both.
    /// Either way each member is padded to whole tiles.
    pub interleaved: bool,
    /// Whether the weights are FP8 and meet FP8 inputs, so that tensor cores take them as they are.
    pub fp8_inputs: bool,
}

/// Buffers that one thread reuses from tile to tile.
#[derive(Default)]
pub struct Workspace {
    rows: Rows,
    codes: Vec<u16>,
}

impl Pack {
    pub fn stacked(matrices: impl IntoIterator<Item = Matrix>) -> Self {
        let members = matrices.into_iter().map(|matrix| Member { matrix, bias: None }).collect();
        Self { members, interleaved: false, fp8_inputs: false }
    }

    pub fn encoding(&self) -> Encoding {
        Encoding { format: self.members[0].matrix.format(), fp8_inputs: self.fp8_inputs }
    }

    pub fn tiles(&self) -> usize {
        self.members.iter().map(|member| member.matrix.rows().div_ceil(TILE)).sum()
    }

    pub fn blocks(&self) -> usize {
        self.members[0].matrix.columns().div_ceil(self.encoding().block_columns())
    }

    pub fn tile_bytes(&self) -> usize {
        self.blocks() * self.encoding().block_bytes()
    }

    /// Where the outputs' scales and biases follow the tiles.
    pub fn finishes_offset(&self) -> usize {
        self.tiles() * self.tile_bytes()
    }

    pub fn bytes(&self) -> usize {
        self.finishes_offset() + self.tiles() * TILE * size_of::<Finish>()
    }

    /// Fills one zeroed tile and its finishes. Returns the stored bytes that it read.
    pub fn write_tile(
        &self,
        mut tile: usize,
        work: &mut Workspace,
        words: &mut [u32],
        finishes: &mut [Finish],
    ) -> Result<usize> {
        let together = if self.interleaved { 2 } else { 1 };
        let mut read = 0;
        for members in self.members.chunks(together) {
            let count = members[0].matrix.rows();
            if let Some(later) = tile.checked_sub(count.div_ceil(TILE) * together) {
                tile = later;
                continue;
            }
            let rows = (tile * TILE / together).min(count)..((tile + 1) * TILE / together).min(count);
            for (side, Member { matrix, bias }) in members.iter().enumerate() {
                let place = |row: usize| ((row - rows.start) / 8 * together + side) * 8 + row % 8;
                let is_plain =
                    matrix.format() == Format::Float(FloatType::Bf16) && matrix.columns().is_multiple_of(TILE);
                if is_plain {
                    for first in rows.clone().step_by(BF16_ROWS_AT_ONCE) {
                        matrix.read(first..rows.end.min(first + BF16_ROWS_AT_ONCE), &mut work.rows)?;
                        write_bf16_rows(&work.rows.codes, matrix.columns(), |index| place(first + index), words);
                    }
                } else {
                    matrix.read(rows.clone(), &mut work.rows)?;
                }
                read += rows.len() * matrix.format().stored_bytes(matrix.columns());
                for (index, row) in rows.clone().enumerate() {
                    let scale = if is_plain {
                        1.0
                    } else {
                        self.encoding().write_row(work, index, matrix.columns(), place(row), words)
                    };
                    finishes[place(row)] = Finish { scale, bias: bias.as_ref().map_or(0.0, |bias| bias[row]) };
                }
            }
            break;
        }
        Ok(read)
    }
}

/// What [`Encoding::write_row`] makes of each of some rows of bf16 that fill whole blocks, with no copy between. A trainer
/// waits for this at every step.
fn write_bf16_rows(stored: &[u8], columns: usize, place: impl Fn(usize) -> usize, tile: &mut [u32]) {
    const WORDS: usize = TILE * TILE / 2;
    let block_rows: &[[[u8; 4]; TILE / 2]] = stored.as_chunks().0.as_chunks().0;
    for (block, words) in tile.as_chunks_mut::<WORDS>().0.iter_mut().enumerate() {
        for (index, pairs) in block_rows.iter().skip(block).step_by(columns / TILE).enumerate() {
            let owner = Owner::of(place(index) % TILE);
            for eighth in 0..8 {
                for t in 0..4 {
                    // The pair `2 * eighth + half`, in a form whose first part is constant.
                    words[owner.place_of_word(16, t, 2 * eighth) + owner.half] =
                        u32::from_le_bytes(pairs[4 * eighth + t]);
                }
            }
        }
    }
}

/// A format as it lies on the device. Floats of every type become bf16, which is what tensor cores multiply.
#[derive(Debug, Clone, Copy)]
pub struct Encoding {
    format: Format,
    fp8_inputs: bool,
}

impl Encoding {
    /// Whether tensor cores take the weights with no widening. Two FP8 weights then count as one code of 16 bits.
    fn is_direct(self) -> bool {
        self.fp8_inputs || matches!(self.format, Format::Float(_))
    }

    pub fn block_columns(self) -> usize {
        if self.fp8_inputs { 2 * TILE } else { TILE }
    }

    fn code_words(self) -> usize {
        WARPGROUP * if self.is_direct() { 16 } else { self.format.code_bits() }
    }

    /// Bytes of scales for the two rows that four threads share.
    fn record_bytes(self) -> usize {
        match self.format {
            Format::Float(_) | Format::Fp8 => 0,
            Format::Affine { group, scale_type, .. } => TILE.div_ceil(group) * 4 * scale_type.bytes(),
            Format::Grouped(format) => grouped::record_bytes(format),
            Format::Nvfp4 | Format::Fp8Block => 8,
        }
    }

    /// The kernel widens weights to their value over two to this power.
    fn shrink(self) -> i32 {
        match self.format {
            Format::Affine { .. } => 32,
            Format::Grouped(_) => grouped::SHRINK,
            Format::Nvfp4 => 20,
            Format::Float(_) | Format::Fp8 | Format::Fp8Block => 0,
        }
    }

    pub fn block_bytes(self) -> usize {
        4 * self.code_words() + WARPGROUP / 4 * self.record_bytes()
    }

    pub fn defines(self) -> Defines {
        let defines = Defines::default().with("BLOCK_BYTES", self.block_bytes());
        match self.format {
            Format::Float(_) => defines.with("FORMAT", "BF16"),
            Format::Affine { bits, group, scale_type } => defines
                .with("FORMAT", "AFFINE")
                .with("BITS", bits)
                .with("GROUPS", TILE.div_ceil(group))
                .with("SCALE_TYPE", scale_type.to_string().to_uppercase()),
            Format::Grouped(format) => grouped::define(format, defines),
            Format::Nvfp4 => defines.with("FORMAT", "NVFP4"),
            Format::Fp8 if self.fp8_inputs => defines.with("FORMAT", "BF16"),
            Format::Fp8 => defines.with("FORMAT", "FP8"),
            Format::Fp8Block => defines.with("FORMAT", "FP8_BLOCK"),
        }
    }

    /// Puts row `index` of the workspace's rows at `place` in a tile. Returns the factor of its sums.
    fn write_row(self, work: &mut Workspace, index: usize, columns: usize, place: usize, tile: &mut [u32]) -> f32 {
        let Workspace { rows, codes } = work;
        let stored = &rows.codes[index * self.format.code_bytes(columns)..][..self.format.code_bytes(columns)];
        self.unpack(stored, columns, codes);
        let groups = index * self.format.groups(columns)..(index + 1) * self.format.groups(columns);
        let (scales, biases) = (&rows.scales[groups.clone()], rows.biases.get(groups.clone()).unwrap_or_default());
        if self.format == Format::Nvfp4 {
            // The kernel's scales are positive.
            for (codes, &scale) in codes.chunks_mut(NVFP4_GROUP).zip(scales).filter(|(_, scale)| **scale <= 0.0) {
                codes.iter_mut().for_each(|code| *code = if scale == 0.0 { 0 } else { *code ^ 8 });
            }
        }
        let owner = Owner::of(place);
        let blocks = tile.chunks_exact_mut(self.block_bytes() / 4).zip(codes.as_chunks().0);
        for (block, (words, codes)) in blocks.enumerate() {
            let (planes, records) = words.split_at_mut(self.code_words());
            if let Format::Grouped(format) = self.format {
                grouped::write_codes(format, owner, codes, planes);
                let in_block = groups.start + block * TILE / format.group..groups.end;
                grouped::write_record(format, owner, rows, in_block, records);
            } else {
                self.write_codes(owner, codes, planes);
                let record = &mut records[owner.quad * self.record_bytes() / 4..][..self.record_bytes() / 4];
                self.write_scales(owner.half, block, scales, biases, record);
            }
        }
        // The kernel's decoding has no NaN, so a row that holds one gets it as its factor.
        let is_e4m3 = matches!(self.format, Format::Fp8 | Format::Fp8Block);
        if (is_e4m3 && stored.iter().any(|code| code & 0x7f == 0x7f)) || scales.iter().any(|scale| scale.is_nan()) {
            return f32::NAN;
        }
        rows.row_scales.get(index).unwrap_or(&1.0) * power_of_two(self.shrink())
    }

    /// One code for each column, padded with zeros to whole blocks.
    fn unpack(self, stored: &[u8], columns: usize, codes: &mut Vec<u16>) {
        codes.clear();
        match (self.format, self.format.code_bits()) {
            (Format::Float(FloatType::Bf16), _) => {
                codes.extend(stored.as_chunks().0.iter().map(|&pair| u16::from_le_bytes(pair)))
            }
            (Format::Float(float), _) => {
                codes.extend((0..columns).map(|at| bf16::from_f32(float.read(stored, at)).to_bits()))
            }
            _ if self.fp8_inputs => {
                codes.extend(stored.chunks(2).map(|two| u16::from_le_bytes([two[0], *two.get(1).unwrap_or(&0)])))
            }
            (_, 8) => codes.extend(stored.iter().map(|&code| u16::from(code))),
            (_, 4) => codes.extend(stored.iter().flat_map(|&pair| [u16::from(pair & 15), u16::from(pair >> 4)])),
            (_, bits) => codes.extend((0..columns).map(|at| u16::from(affine_code(stored, bits, at)))),
        }
        codes.resize(columns.div_ceil(self.block_columns()) * TILE, 0);
    }

    fn write_codes(self, owner: Owner, codes: &[u16; TILE], planes: &mut [u32]) {
        match (self.format, self.format.code_bits()) {
            _ if self.is_direct() => owner.write_plane::<16>(codes, 0, planes),
            (Format::Nvfp4, _) => owner.write_pairs::<4>(codes, planes, e2m1_bits),
            (_, 8) => owner.write_plane::<8>(codes, 0, planes),
            (_, bits) => {
                let low_bits = low_bits(bits);
                let (low, high) = planes.split_at_mut(low_bits * WARPGROUP);
                match low_bits {
                    4 => owner.write_plane::<4>(codes, 0, low),
                    _ => owner.write_plane::<2>(codes, 0, low),
                }
                match bits - low_bits {
                    2 => owner.write_plane::<2>(codes, low_bits, high),
                    1 => owner.write_plane::<1>(codes, low_bits, high),
                    _ => {}
                }
            }
        }
    }

    fn write_scales(self, half: usize, block: usize, scales: &[f32], biases: &[f32], record: &mut [u32]) {
        let Some(group) = self.format.group() else { return };
        let first = block * TILE / group;
        for (index, &scale) in scales[first..].iter().take(TILE.div_ceil(group)).enumerate() {
            let entry = 2 * index + half;
            match self.format {
                Format::Affine { bits, scale_type, .. } => {
                    let both = [scale, biases[first + index]];
                    let join = |[low, high]: [u16; 2]| u32::from(low) | u32::from(high) << 16;
                    match scale_type {
                        FloatType::Bf16 => {
                            let raise = if bits <= 4 { (half * low_bits(bits)) as i32 } else { 0 };
                            let moved = [
                                scale * power_of_two(133 - self.shrink() - raise),
                                both[1] * power_of_two(-self.shrink()),
                            ];
                            record[entry] = join(moved.map(|value| bf16::from_f32(value).to_bits()));
                        }
                        FloatType::F16 => record[entry] = join(both.map(|value| f16::from_f32(value).to_bits())),
                        FloatType::F32 => record[2 * entry..][..2].copy_from_slice(&both.map(f32::to_bits)),
                    }
                }
                Format::Nvfp4 => {
                    let bits = (scale * power_of_two(126 - self.shrink())).to_bits() >> 20 & 0xff;
                    record[index / 2] |= bits << (16 * half + 8 * (index % 2));
                }
                _ => record[entry] = scale.to_bits(),
            }
        }
    }
}

/// The width of the first plane of codes narrower than a byte.
fn low_bits(bits: usize) -> usize {
    if bits >= 4 { 4 } else { 2 }
}

#[cfg(test)]
mod tests {
    use verbatim_program::{FloatType, Matrix};

    use super::{Finish, Pack, TILE, Workspace};

    /// The same values as f32 take the general path.
    #[test]
    fn bf16_is_packed_as_any_float_is() {
        let shape = [TILE + 11, 3 * TILE];
        for interleaved in [false, true] {
            let packed = |float| {
                let values =
                    |first: u32| Vec::from_iter((first..).take(shape[0] * shape[1]).map(|at| f32::from_bits(at << 16)));
                let members =
                    [128, 16_000].map(|first| Matrix::from_values("w", shape, float, &values(first)).unwrap());
                let pack = Pack { interleaved, ..Pack::stacked(members) };
                let tile = |tile| {
                    let (mut words, mut finishes) = (vec![0; pack.tile_bytes() / 4], [Finish::default(); TILE]);
                    pack.write_tile(tile, &mut Workspace::default(), &mut words, &mut finishes).unwrap();
                    (words, finishes.map(|finish| finish.scale))
                };
                Vec::from_iter((0..pack.tiles()).map(tile))
            };
            assert!(packed(FloatType::Bf16) == packed(FloatType::F32), "{interleaved}");
        }
    }
}
