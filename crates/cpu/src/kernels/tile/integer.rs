//! Affine and NVFP4 weights times int8 activations.
//!
//! Under one pair of scales, the products of codes are summed exactly, as integers. One f32 chain then takes
//! `sum = fma(integer, weight scale * input scale, sum)` in order, and `fma(bias, sum of inputs, sum)` after each
//! affine group.

use std::ops::Range;

use verbatim_program::{FloatType, Format};

use super::{Chain, Tile};
use crate::arithmetic::BLOCK;
use crate::kernels::quantise::{Block, E2M1_OFFSET};
use crate::panels::{NVFP4_BLOCK_BYTES, Panels, Plane, QUADS, planes};
use crate::simd::{LANES, Simd, VECTOR_BYTES};

/// Twice each E2M1 value, plus [`E2M1_OFFSET`].
const E2M1_CODES: [u8; 16] = [12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0];

/// A way to store the codes of a block.
pub(super) trait Codes: Copy {
    const LARGEST: usize;

    /// # Safety
    /// A block's codes must be readable at `block`.
    unsafe fn quad<V: Simd>(self, v: V, block: *const u8, quad: usize) -> V::Ints;
}

/// Codes of `BITS` bits, of which each takes `STORED`: as many, or a byte after [`unpack`].
#[derive(Clone, Copy)]
pub struct Affine<const BITS: usize, const STORED: usize = BITS>;

#[derive(Clone, Copy)]
pub struct Nvfp4;

impl<const BITS: usize, const STORED: usize> Codes for Affine<BITS, STORED> {
    const LARGEST: usize = (1 << BITS) - 1;

    #[inline(always)]
    unsafe fn quad<V: Simd>(self, v: V, block: *const u8, quad: usize) -> V::Ints {
        let [low, high] = const { planes(STORED) };
        // SAFETY: both planes lie in the block.
        unsafe {
            if const { STORED.is_power_of_two() } {
                field(v, block, low, quad)
            } else {
                field(v, block, low, quad) | field(v, block, high, quad)
            }
        }
    }
}

impl Codes for Nvfp4 {
    const LARGEST: usize = 2 * E2M1_OFFSET as usize;

    #[inline(always)]
    unsafe fn quad<V: Simd>(self, v: V, block: *const u8, quad: usize) -> V::Ints {
        // SAFETY: the codes lie as affine ones do.
        v.look_up(E2M1_CODES, unsafe { Affine::<4>.quad(v, block, quad) })
    }
}

/// A plane's bits of a quad, moved to their place in the codes.
#[inline(always)]
unsafe fn field<V: Simd>(v: V, block: *const u8, plane: Plane, quad: usize) -> V::Ints {
    let (vector, shift) = plane.locate(quad);
    // SAFETY: the caller passes a plane of the block.
    let packed = v.load_ints(unsafe { &*block.add(vector * VECTOR_BYTES).cast() });
    let moved =
        v.shift_left(v.shift_right(packed, shift.saturating_sub(plane.first)), plane.first.saturating_sub(shift));
    moved & v.splat_int((plane.mask() << plane.first) as i32)
}

/// The integer sums of a tile, over some quads of one block.
pub(super) struct Dots<V: Simd, C, const R: usize, const P: usize> {
    coding: C,
    whole: [[V::Ints; P]; R],
    partial: [[V::Ints; P]; R],
}

impl<V: Simd, C: Codes, const R: usize, const P: usize> Dots<V, C, R, P> {
    #[inline(always)]
    pub fn new(v: V, coding: C, inputs: [&Block; R], correction: Option<usize>) -> Self {
        let zeros = [[v.splat_int(0); P]; R];
        let mut whole = zeros;
        if let Some(index) = correction {
            for r in 0..R {
                whole[r] = [v.splat_int(inputs[r].corrections[index]); P];
            }
        }
        Self { coding, whole, partial: zeros }
    }

    /// Adds four quads, from `FIRST` on.
    #[inline(always)]
    pub unsafe fn add_half<const FIRST: usize>(&mut self, v: V, codes: [*const u8; P], inputs: [&Block; R]) {
        // SAFETY: the caller passes blocks of codes.
        unsafe {
            self.add_quad(v, codes, inputs, FIRST);
            self.add_quad(v, codes, inputs, FIRST + 1);
            if const { V::SHORT_SUMS && C::LARGEST < 128 && !fits_short(C::LARGEST, 4) } {
                self.widen(v);
            }
            self.add_quad(v, codes, inputs, FIRST + 2);
            self.add_quad(v, codes, inputs, FIRST + 3);
            if const { V::SHORT_SUMS && C::LARGEST < 128 && !fits_short(C::LARGEST, 8) } {
                self.widen(v);
            }
        }
    }

    #[inline(always)]
    unsafe fn add_quad(&mut self, v: V, codes: [*const u8; P], inputs: [&Block; R], quad: usize) {
        for p in 0..P {
            // SAFETY: the caller passes blocks of codes, and a quad below eight.
            unsafe {
                let weights = self.coding.quad(v, codes[p], quad);
                for r in 0..R {
                    let four = v.splat_int(inputs[r].codes.as_ptr().cast::<i32>().add(quad).read_unaligned());
                    if const { V::SHORT_SUMS && C::LARGEST < 128 } {
                        self.partial[r][p] = v.dot_small(self.partial[r][p], weights, four);
                    } else if const { C::LARGEST < 128 } {
                        self.whole[r][p] = v.dot_small(self.whole[r][p], weights, four);
                    } else {
                        self.whole[r][p] = v.dot_bytes(self.whole[r][p], weights, four);
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn widen(&mut self, v: V) {
        for r in 0..R {
            for p in 0..P {
                self.whole[r][p] = self.whole[r][p] + v.widen(self.partial[r][p]);
                self.partial[r][p] = v.splat_int(0);
            }
        }
    }

    #[inline(always)]
    pub fn scale_into(mut self, v: V, scales: [V::Floats; P], inputs: [&Block; R], sums: &mut [[V::Floats; P]; R]) {
        if const { V::SHORT_SUMS && fits_short(C::LARGEST, 8) } {
            self.widen(v);
        }
        for r in 0..R {
            for p in 0..P {
                sums[r][p] = v.fma(v.to_floats(self.whole[r][p]), scales[p] * v.splat(inputs[r].scale), sums[r][p]);
            }
        }
    }
}

/// Whether 16 bits hold the sum of two products from each of `quads` quads.
const fn fits_short(largest_code: usize, quads: usize) -> bool {
    2 * quads * largest_code * 127 <= i16::MAX as usize
}

/// Block `index` of each of the tile's rows.
#[inline(always)]
pub(super) unsafe fn input_blocks<'a, const R: usize>(
    inputs: [*const f32; super::MAX_ROWS],
    index: usize,
) -> [&'a Block; R] {
    // SAFETY: the caller passes a block of the tile.
    unsafe {
        let mut blocks = [&*inputs[0].cast::<Block>(); R];
        for r in 0..R {
            blocks[r] = &*inputs[r].cast::<Block>().add(index);
        }
        blocks
    }
}

/// Sixteen floats at `offset` from each pointer.
#[inline(always)]
pub(super) unsafe fn load_each<V: Simd, const P: usize>(
    v: V,
    float: FloatType,
    from: [*const u8; P],
    offset: usize,
) -> [V::Floats; P] {
    let mut loaded = [v.splat(0.0); P];
    for p in 0..P {
        // SAFETY: the caller passes the place of such floats in a panel.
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
pub(super) fn advanced<const P: usize>(mut pointers: [*const u8; P], bytes: usize) -> [*const u8; P] {
    for pointer in &mut pointers {
        *pointer = pointer.wrapping_add(bytes);
    }
    pointers
}

impl<const BITS: usize, const STORED: usize> Chain for Affine<BITS, STORED> {
    const INTEGER: bool = true;

    #[inline(always)]
    unsafe fn extend<V: Simd, const R: usize, const P: usize>(
        v: V,
        tile: &Tile,
        panels: [*const u8; P],
        sums: &mut [[V::Floats; P]; R],
    ) {
        let Format::Affine { group, scale_type, .. } = tile.format else { unreachable!("an affine tile") };
        let is_unpacked = STORED > BITS;
        let scale_type = if is_unpacked { FloatType::F32 } else { scale_type };
        let (header, correction) = (LANES * scale_type.bytes(), (BITS == 8 && V::CENTRES_BYTES).then_some(0));
        let (mut ahead, inputs, mut at, mut block) = (tile.ahead, tile.inputs, panels, 0);
        // SAFETY: the reads follow the layout of a panel, and end with the tile's last block.
        unsafe {
            while block < tile.columns / BLOCK {
                let (start, scales) = (at, load_each(v, scale_type, at, 0));
                at = advanced(at, 2 * header);
                if !is_unpacked {
                    ahead.fetch(v, panels, 1);
                    if scale_type == FloatType::F32 {
                        ahead.fetch(v, panels, 1);
                    }
                }
                for _ in 0..group / BLOCK {
                    let blocks = input_blocks::<R>(inputs, block);
                    ahead.fetch(v, panels, if is_unpacked { 1 } else { BITS });
                    let mut dots = Dots::new(v, Self, blocks, correction);
                    dots.add_half::<0>(v, at, blocks);
                    dots.add_half::<4>(v, at, blocks);
                    dots.scale_into(v, scales, blocks, sums);
                    (at, block) = (advanced(at, STORED * VECTOR_BYTES), block.wrapping_add(1));
                }
                let (biases, last) =
                    (load_each(v, scale_type, start, header), input_blocks::<R>(inputs, block.wrapping_sub(1)));
                for r in 0..R {
                    for p in 0..P {
                        sums[r][p] = v.fma(biases[p], v.splat(last[r].group_sums[0]), sums[r][p]);
                    }
                }
            }
        }
    }
}

/// The vectors that a group takes after [`unpack`]: its scales, its biases, and one for each quad.
pub const fn unpacked_vectors(group: usize) -> usize {
    2 + group / BLOCK * QUADS
}

/// Writes some whole groups of an affine panel in the layout of one with 8 bits and f32 scales.
#[inline(always)]
pub fn unpack<V: Simd>(v: V, matrix: &Panels, panel: &[u8], columns: Range<usize>, into: &mut [f32]) {
    let Format::Affine { bits, group, scale_type } = matrix.format else { unreachable!("an affine matrix") };
    let packed = &panel[matrix.offset_of_column(columns.start)..matrix.offset_of_column(columns.end)];
    match bits {
        2 => unpack_groups::<V, 2>(v, group, scale_type, packed, into),
        3 => unpack_groups::<V, 3>(v, group, scale_type, packed, into),
        4 => unpack_groups::<V, 4>(v, group, scale_type, packed, into),
        5 => unpack_groups::<V, 5>(v, group, scale_type, packed, into),
        6 => unpack_groups::<V, 6>(v, group, scale_type, packed, into),
        _ => unreachable!("codes of {bits} bits are not packed"),
    }
}

#[inline(always)]
fn unpack_groups<V: Simd, const BITS: usize>(v: V, group: usize, float: FloatType, packed: &[u8], into: &mut [f32]) {
    let (header, blocks) = (LANES * float.bytes(), group / BLOCK);
    let groups = packed.chunks_exact(2 * header + blocks * BITS * VECTOR_BYTES);
    for (packed, into) in groups.zip(into.as_chunks_mut().0.chunks_exact_mut(unpacked_vectors(group))) {
        let (floats, quads) = into.split_at_mut(2);
        for (index, into) in floats.iter_mut().enumerate() {
            // SAFETY: a group starts with its scales and its biases.
            v.store(unsafe { load_each(v, float, [packed.as_ptr()], index * header) }[0], into);
        }
        for (block, into) in
            packed[2 * header..].chunks_exact(BITS * VECTOR_BYTES).zip(quads.as_chunks_mut::<QUADS>().0)
        {
            for quad in 0..QUADS {
                // SAFETY: that is a whole block.
                v.store(v.as_floats(unsafe { Affine::<BITS>.quad(v, block.as_ptr(), quad) }), &mut into[quad]);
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
        let (mut ahead, inputs, mut at) = (tile.ahead, tile.inputs, panels);
        // SAFETY: the reads follow the layout of a panel, and end with its row scales.
        unsafe {
            for block in 0..tile.columns.div_ceil(BLOCK) {
                let blocks = input_blocks::<R>(inputs, block);
                // A block is four and a half lines.
                ahead.fetch(v, panels, 5);
                ahead.offset = ahead.offset.wrapping_sub(ahead.step / 2);
                add_nvfp4_group::<V, R, P, 0>(v, at, blocks, sums);
                add_nvfp4_group::<V, R, P, 4>(v, at, blocks, sums);
                at = advanced(at, NVFP4_BLOCK_BYTES);
            }
            let row_scales = load_each(v, FloatType::F32, at, 0);
            for r in 0..R {
                for p in 0..P {
                    sums[r][p] = sums[r][p] * row_scales[p];
                }
            }
        }
    }
}

/// Adds the half of a block that starts at quad `FIRST`.
#[inline(always)]
unsafe fn add_nvfp4_group<V: Simd, const R: usize, const P: usize, const FIRST: usize>(
    v: V,
    weights: [*const u8; P],
    inputs: [&Block; R],
    sums: &mut [[V::Floats; P]; R],
) {
    let (mut dots, mut scales) = (Dots::new(v, Nvfp4, inputs, Some(FIRST / 4)), [v.splat(0.0); P]);
    // SAFETY: the caller passes blocks of NVFP4 panels.
    unsafe {
        dots.add_half::<FIRST>(v, advanced(weights, 2 * LANES), inputs);
        for p in 0..P {
            scales[p] = v.load_e4m3(&*weights[p].add(FIRST / 4 * LANES).cast());
        }
    }
    dots.scale_into(v, scales, inputs, sums);
}
