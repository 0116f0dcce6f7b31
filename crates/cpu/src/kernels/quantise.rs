//! Rounds activations to int8, with a scale for each row and each 32 columns.

use bytemuck::{Pod, Zeroable};
use verbatim_program::{Format, NVFP4_GROUP};

use super::math::ROUNDER;
use crate::arithmetic::BLOCK;
use crate::isa::{Vectors, vectorised};
use crate::panels::QUADS;
use crate::panels::grouped::KernelCodes;
use crate::simd::{LANES, Simd};

/// What the NVFP4 kernel adds to twice an E2M1 value, to make it an unsigned code.
pub const E2M1_OFFSET: i32 = 12;
/// A block with nothing larger is taken as zero, because the inverse of its scale would overflow.
const NEGLIGIBLE: f32 = 1e-36;

/// The weights that blocks are made for. Matrices of one kind share the blocks of their input.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum BlockKind {
    Affine { group: usize },
    Grouped { group: usize, codes: KernelCodes },
    Nvfp4,
}

impl BlockKind {
    /// `None` if the format multiplies floats.
    pub fn of(format: Format) -> Option<Self> {
        match format {
            Format::Affine { group, .. } => Some(Self::Affine { group }),
            Format::Grouped(format) => Some(Self::Grouped { group: format.group, codes: KernelCodes::of(format) }),
            Format::Nvfp4 => Some(Self::Nvfp4),
            Format::Float(_) | Format::Fp8 | Format::Fp8Block => None,
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Block {
    /// The codes, four to a word.
    pub quads: [i32; QUADS],
    /// NaN if any input is not finite.
    pub scale: f32,
    /// The sum of the rounded inputs from the start of the weights' group to the end of this block. Biases multiply it.
    /// The second is used only by groups of half a block, which have one each.
    pub group_sums: [f32; 2],
    /// What integer sums start from, to undo a shift of the weights' codes. Affine: 128 times the sum of the codes,
    /// for centred bytes. NVFP4: minus [`E2M1_OFFSET`] times the sum of each half. Grouped: minus the codes' offset
    /// times the sum of the block, or of each half if that is a group.
    pub corrections: [i32; 2],
}

/// The room, in floats, for the blocks of `columns` activations.
pub fn quantised_width(columns: usize) -> usize {
    columns.div_ceil(BLOCK) * size_of::<Block>() / size_of::<f32>()
}

pub fn quantise(vectors: Vectors, kind: BlockKind, input: &[f32], output: &mut [f32]) {
    vectorised!(vectors, v => quantise_row(v, kind, input, bytemuck::cast_slice_mut(output)));
}

/// In two passes, so that the processor can overlap the long latencies of many blocks.
#[inline(always)]
fn quantise_row<V: Simd>(v: V, kind: BlockKind, input: &[f32], blocks: &mut [Block]) {
    for (input, block) in input.chunks(BLOCK).zip(blocks.iter_mut()) {
        block.scale = largest_magnitude(v, halves(v, input));
    }
    let (group, correction) = match kind {
        BlockKind::Affine { group } => (group, 128),
        BlockKind::Grouped { group, codes } if codes.are_wide && V::CENTRES_BYTES => (group, 128 - codes.offset),
        BlockKind::Grouped { group, codes } => (group, -codes.offset),
        BlockKind::Nvfp4 => (NVFP4_GROUP, -E2M1_OFFSET),
    };
    let mut group_sum = 0.0;
    for (index, (input, block)) in input.chunks(BLOCK).zip(blocks).enumerate() {
        let ([low, high], largest) = (halves(v, input), block.scale);
        let mut codes = [v.splat(0.0); 2];
        if largest >= NEGLIGIBLE {
            let (inverse, rounder) = (v.splat(127.0 / largest), v.splat(ROUNDER));
            let rounded = [low * inverse + rounder, high * inverse + rounder];
            let unshift = v.splat_int(-(ROUNDER.to_bits() as i32));
            block.quads =
                bytemuck::cast(v.to_bytes([v.as_ints(rounded[0]) + unshift, v.as_ints(rounded[1]) + unshift]));
            codes = [rounded[0] - rounder, rounded[1] - rounder];
        } else {
            block.quads = [0; QUADS];
        }
        block.scale = largest / 127.0;
        if group < BLOCK {
            let sums = [v.sum_lanes(codes[0]), v.sum_lanes(codes[1])];
            block.group_sums = [block.scale * sums[0], block.scale * sums[1]];
            block.corrections = [correction * sums[0] as i32, correction * sums[1] as i32];
        } else {
            let (sum, starts_group) = (v.sum_lanes(codes[0] + codes[1]), (index * BLOCK) & (group - 1) == 0);
            group_sum = block.scale * sum + if starts_group { 0.0 } else { group_sum };
            (block.group_sums, block.corrections) = ([group_sum, 0.0], [correction * sum as i32, 0]);
        }
    }
}

#[inline(always)]
fn halves<V: Simd>(v: V, block: &[f32]) -> [V::Floats; 2] {
    [v.load_or(block, 0.0), v.load_or(block.get(LANES..).unwrap_or(&[]), 0.0)]
}

/// NaN if any value is not finite.
#[inline(always)]
fn largest_magnitude<V: Simd>(v: V, [low, high]: [V::Floats; 2]) -> f32 {
    let (unsigned, infinity) = (v.splat_int(i32::MAX), v.splat(f32::INFINITY));
    let (low, high) = (v.as_floats(v.as_ints(low) & unsigned), v.as_floats(v.as_ints(high) & unsigned));
    let finite = v.less_mask(low, infinity) & v.less_mask(high, infinity) == u16::MAX;
    if finite { v.max_lane(v.max(low, high)) } else { f32::NAN }
}
