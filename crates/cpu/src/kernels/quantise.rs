//! Rounds activations to int8, with a scale for each row and each 32 columns.

use bytemuck::{Pod, Zeroable};
use verbatim_program::Format;

use super::math::ROUNDER;
use crate::isa::{Vectors, vectorised};
use crate::panels::BLOCK;

/// What the NVFP4 kernel adds to twice an E2M1 value, to make it an unsigned code.
pub const E2M1_OFFSET: i32 = 12;
/// A block with nothing larger is taken as zero, because the inverse of its scale would overflow.
const NEGLIGIBLE: f32 = 1e-36;

/// The weights that blocks are made for. Matrices of one kind share the blocks of their input.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum BlockKind {
    Affine { group: usize },
    Nvfp4,
}

impl BlockKind {
    /// `None` if the format multiplies floats.
    pub fn of(format: Format) -> Option<Self> {
        match format {
            Format::Affine { group, .. } => Some(Self::Affine { group }),
            Format::Nvfp4 => Some(Self::Nvfp4),
            Format::Float(_) | Format::Fp8 | Format::Fp8Block => None,
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Block {
    pub codes: [i8; BLOCK],
    /// NaN if any input is not finite.
    pub scale: f32,
    /// The sum of the rounded inputs from the start of the affine group to the end of this block. Biases multiply it.
    pub group_sum: f32,
    /// What integer sums start from, to undo a shift of the weights' codes. Affine: 128 times the sum of the codes,
    /// for centred bytes. NVFP4: minus [`E2M1_OFFSET`] times the sum of each half.
    pub corrections: [i32; 2],
}

/// The room, in floats, for the blocks of `columns` activations.
pub fn quantised_width(columns: usize) -> usize {
    columns.div_ceil(BLOCK) * size_of::<Block>() / size_of::<f32>()
}

pub fn quantise(vectors: Vectors, kind: BlockKind, input: &[f32], output: &mut [f32]) {
    vectorised!(vectors, _v => quantise_row(kind, input, bytemuck::cast_slice_mut(output)));
}

#[inline(always)]
fn quantise_row(kind: BlockKind, input: &[f32], blocks: &mut [Block]) {
    let (whole, rest) = input.as_chunks::<BLOCK>();
    let mut last = [0.0; BLOCK];
    last[..rest.len()].copy_from_slice(rest);
    let mut group_sum = 0.0;
    for (index, block) in blocks.iter_mut().enumerate() {
        let halves = round_block(whole.get(index).unwrap_or(&last), block);
        match kind {
            BlockKind::Affine { group } => {
                let (sum, starts_group) = (halves[0] + halves[1], (index * BLOCK) & (group - 1) == 0);
                group_sum = block.scale * sum as f32 + if starts_group { 0.0 } else { group_sum };
                (block.group_sum, block.corrections) = (group_sum, [128 * sum, 0]);
            }
            BlockKind::Nvfp4 => block.corrections = [-E2M1_OFFSET * halves[0], -E2M1_OFFSET * halves[1]],
        }
    }
}

/// Sets the codes and the scale, and returns the sum of each half of the codes. Its reductions are of integers, so the
/// compiler may vectorise them in any order.
#[inline(always)]
fn round_block(input: &[f32; BLOCK], block: &mut Block) -> [i32; 2] {
    let mut largest = 0;
    for value in input {
        largest = largest.max(value.abs().to_bits());
    }
    let largest = f32::from_bits(largest);
    if !(NEGLIGIBLE..f32::INFINITY).contains(&largest) {
        (block.codes, block.scale) = ([0; BLOCK], if largest < NEGLIGIBLE { 0.0 } else { f32::NAN });
        return [0; 2];
    }
    let inverse = 127.0 / largest;
    let mut codes = [0; BLOCK];
    for (code, value) in codes.iter_mut().zip(input) {
        *code = (value * inverse + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
    }
    let mut halves = [0i32; 2];
    for (column, code) in codes.into_iter().enumerate() {
        block.codes[column] = code as i8;
        halves[column / (BLOCK / 2)] = halves[column / (BLOCK / 2)].wrapping_add(code);
    }
    block.scale = largest / 127.0;
    halves
}
