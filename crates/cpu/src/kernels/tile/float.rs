//! Float and FP8 weights: `sum = fma(weight, input, sum)` for each column in order, all in f32.

use std::array;
use std::ops::Range;

use super::{Chain, Tile};
use crate::panels::{Panels, fp8_run};
use crate::simd::{LANES, Simd, VECTOR_BYTES};

/// Columns in one turn of the inner loop.
const UNROLL: usize = 4;

/// A way to store the sixteen weights of a column.
trait Column {
    const BYTES: usize;
    /// Whether runs of columns start with a vector of scales.
    const SCALED: bool = false;

    /// # Safety
    /// `BYTES` must be readable at `column`.
    unsafe fn load<V: Simd>(v: V, column: *const u8) -> V::Floats;
}

macro_rules! column {
    ($name:ident, $load:ident, $bytes:literal each $(, scaled: $scaled:literal)?) => {
        pub struct $name;

        impl Column for $name {
            const BYTES: usize = LANES * $bytes;
            $(const SCALED: bool = $scaled;)?

            #[inline(always)]
            unsafe fn load<V: Simd>(v: V, column: *const u8) -> V::Floats {
                // SAFETY: the caller's promise. Panels are aligned for every element type.
                v.$load(unsafe { &*column.cast() })
            }
        }
    };
}

column!(Bf16, load_bf16, 2 each);
column!(F16, load_f16, 2 each);
column!(F32, load, 4 each);
column!(Fp8, load_e4m3, 1 each, scaled: true);

impl<C: Column> Chain for C {
    const INTEGER: bool = false;

    #[inline(always)]
    unsafe fn extend<V: Simd, const R: usize, const P: usize>(
        v: V,
        tile: &Tile,
        panels: [*const u8; P],
        sums: &mut [[V::Floats; P]; R],
    ) {
        let run = if C::SCALED { fp8_run(tile.format, tile.columns) } else { tile.columns };
        let (mut ahead, inputs) = (tile.ahead, array::from_fn(|r| tile.inputs[r]));
        let (mut weights, mut scales) = (panels, [v.splat(1.0); P]);
        let mut column = 0;
        // SAFETY: the reads follow the layout of a panel, and end with the tile's last column.
        unsafe {
            while column < tile.columns {
                if C::SCALED {
                    for p in 0..P {
                        scales[p] = F32::load(v, weights[p]);
                        weights[p] = weights[p].add(VECTOR_BYTES);
                    }
                    ahead.fetch(v, panels, 1);
                }
                let end = tile.columns.min(column.wrapping_add(run));
                for _ in 0..end.wrapping_sub(column) / UNROLL {
                    ahead.fetch(v, panels, UNROLL * C::BYTES / VECTOR_BYTES);
                    for _ in 0..UNROLL {
                        add_column::<V, C, R, P>(v, &mut weights, scales, inputs, &mut column, sums);
                    }
                }
                while column < end {
                    add_column::<V, C, R, P>(v, &mut weights, scales, inputs, &mut column, sums);
                }
            }
        }
    }
}

/// Adds one column's products, and moves on to the next.
#[inline(always)]
unsafe fn add_column<V: Simd, C: Column, const R: usize, const P: usize>(
    v: V,
    weights: &mut [*const u8; P],
    scales: [V::Floats; P],
    inputs: [*const f32; R],
    column: &mut usize,
    sums: &mut [[V::Floats; P]; R],
) {
    // SAFETY: the caller passes a column of the tile.
    unsafe {
        for p in 0..P {
            let stored = C::load(v, weights[p]);
            let weight = if C::SCALED { stored * scales[p] } else { stored };
            for r in 0..R {
                sums[r][p] = v.fma(weight, v.splat(*inputs[r].add(*column)), sums[r][p]);
            }
            weights[p] = weights[p].add(C::BYTES);
        }
    }
    *column = column.wrapping_add(1);
}

/// Writes some columns of an FP8 panel as an f32 panel, of the very weights that a tile would multiply. The columns
/// must start a run, or lie inside one.
#[inline(always)]
pub fn widen_fp8<V: Simd>(v: V, matrix: &Panels, panel: &[u8], columns: Range<usize>, widened: &mut [f32]) {
    let run = fp8_run(matrix.format, matrix.columns);
    let widened = &mut widened.as_chunks_mut().0[..columns.len()];
    for (start, widened) in columns.step_by(run).zip(widened.chunks_mut(run)) {
        let (scales, codes) = panel[start / run * (VECTOR_BYTES + run * LANES)..].split_at(VECTOR_BYTES);
        let scales = v.as_floats(v.load_ints(&scales.as_chunks().0[0]));
        for (codes, weights) in codes.as_chunks().0[start % run..].iter().zip(widened) {
            v.store(v.load_e4m3(codes) * scales, weights);
        }
    }
}
