//! The chains of affine and NVFP4 weights, whose scales lie among their blocks of codes.

use verbatim_program::{FloatType, Format};

use super::codes::{Packed, Table};
use super::dots::{Dots, Factors};
use super::{Chain, Tile};
use crate::arithmetic::BLOCK;
use crate::panels::NVFP4_BLOCK_BYTES;
use crate::simd::{LANES, Simd, VECTOR_BYTES};

/// Twice each E2M1 value, plus [`E2M1_OFFSET`](crate::kernels::quantise::E2M1_OFFSET).
const E2M1_CODES: Table<4, false> = Table([12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0]);

pub struct Affine<const BITS: usize>;

pub struct Nvfp4;

/// Sixteen floats at `offset` from each pointer.
///
/// # Safety
/// Such floats must be readable there, and aligned.
#[inline(always)]
pub unsafe fn load_each<V: Simd, const P: usize>(
    v: V,
    float: FloatType,
    from: [*const u8; P],
    offset: usize,
) -> [V::Floats; P] {
    let mut loaded = [v.splat(0.0); P];
    for p in 0..P {
        // SAFETY: the caller's promise.
        loaded[p] = unsafe {
            let at = from[p].add(offset);
            match float {
                FloatType::Bf16 => v.load_bf16(&*at.cast()),
                FloatType::F16 => v.load_f16(&*at.cast()),
                FloatType::F32 => v.load(&*at.cast()),
            }
        };
    }
    loaded
}

#[inline(always)]
pub fn advanced<const P: usize>(mut pointers: [*const u8; P], bytes: usize) -> [*const u8; P] {
    for pointer in &mut pointers {
        *pointer = pointer.wrapping_add(bytes);
    }
    pointers
}

impl<const BITS: usize> Chain for Affine<BITS> {
    const INTEGER: bool = true;

    #[inline(always)]
    unsafe fn extend<V: Simd, const R: usize, const P: usize>(
        v: V,
        tile: &Tile,
        panels: [*const u8; P],
        sums: &mut [[V::Floats; P]; R],
    ) {
        let Format::Affine { group, scale_type, .. } = tile.format else { unreachable!("an affine tile") };
        let (dots, float_bytes) = (Dots::new(v, Packed::<BITS, false>, tile), LANES * scale_type.bytes());
        let (mut ahead, mut at, mut block) = (tile.ahead, panels, 0);
        // SAFETY: the reads follow the layout of a panel, and end with the tile's last block.
        unsafe {
            while block < tile.columns / BLOCK {
                let (scales, biases) = (load_each(v, scale_type, at, 0), load_each(v, scale_type, at, float_bytes));
                at = advanced(at, 2 * float_bytes);
                ahead.fetch_codes::<V, R, P>(v, panels, 1);
                if scale_type == FloatType::F32 {
                    ahead.fetch_codes::<V, R, P>(v, panels, 1);
                }
                for later_blocks in (0..group / BLOCK).rev() {
                    ahead.fetch_codes::<V, R, P>(v, panels, BITS);
                    let factors = Factors { scales: &scales, biases: (later_blocks == 0).then_some(&biases) };
                    dots.add_block(block, at, factors, sums);
                    (at, block) = (advanced(at, BITS * VECTOR_BYTES), block + 1);
                }
            }
        }
    }
}

impl Chain for Nvfp4 {
    const INTEGER: bool = true;

    #[inline(always)]
    unsafe fn extend<V: Simd, const R: usize, const P: usize>(
        v: V,
        tile: &Tile,
        panels: [*const u8; P],
        sums: &mut [[V::Floats; P]; R],
    ) {
        let (dots, mut ahead, mut at) = (Dots::new(v, E2M1_CODES, tile), tile.ahead, panels);
        // SAFETY: the reads follow the layout of a panel, and end with its row scales.
        unsafe {
            for block in 0..tile.columns.div_ceil(BLOCK) {
                // A block is four and a half lines.
                ahead.fetch_codes::<V, R, P>(v, panels, 5);
                ahead.offset = ahead.offset.wrapping_sub(ahead.step / 2);
                let codes = advanced(at, 2 * LANES);
                dots.add_half::<0, P>(block, codes, Factors { scales: &e4m3_scales(v, at, 0), biases: None }, sums);
                dots.add_half::<1, P>(block, codes, Factors { scales: &e4m3_scales(v, at, 1), biases: None }, sums);
                at = advanced(at, NVFP4_BLOCK_BYTES);
            }
            let row_scales = load_each(v, FloatType::F32, at, 0);
            for r in 0..tile.height::<R>() {
                for p in 0..P {
                    sums[r][p] = sums[r][p] * row_scales[p];
                }
            }
        }
    }
}

/// # Safety
/// Blocks of NVFP4 panels must be readable at `blocks`.
#[inline(always)]
unsafe fn e4m3_scales<V: Simd, const P: usize>(v: V, blocks: [*const u8; P], half: usize) -> [V::Floats; P] {
    let mut scales = [v.splat(0.0); P];
    for p in 0..P {
        // SAFETY: a block starts with the scales of its halves.
        scales[p] = v.load_e4m3(unsafe { &*blocks[p].add(half * LANES).cast() });
    }
    scales
}
