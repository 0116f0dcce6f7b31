//! The vector layer: sixteen lanes on every instruction set.
//!
//! Each float operation is one IEEE operation in each lane, and each integer sum is exact, so a kernel written over
//! [`Simd`] has the same bits everywhere. Only the sign and payload of a NaN may differ.
//!
//! Code that uses vectors must be `#[inline(always)]` down from [`Simd::enter`], closures included. Otherwise it is
//! compiled without the instruction set, and every operation becomes a call.

use std::mem::transmute_copy;
use std::ops::{Add, BitAnd, BitOr, Div, Mul, Sub};

/// Implements operators on a vector made of `$register`s, from one intrinsic each.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! operators {
    ($vector:ident: $($operator:ident::$method:ident = $intrinsic:ident),+) => {$(
        impl std::ops::$operator for $vector {
            type Output = Self;

            #[inline(always)]
            fn $method(mut self, other: Self) -> Self {
                for part in 0..self.0.len() {
                    // SAFETY: vectors are made only through the token of their instruction set.
                    self.0[part] = unsafe { $intrinsic(self.0[part], other.0[part]) };
                }
                self
            }
        }
    )+};
}

#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod scalar;

pub const LANES: usize = 16;
/// The size of a vector, and of a cache line.
pub const VECTOR_BYTES: usize = 64;
/// [`Simd::load_e4m3`] gives values divided by this.
pub const E4M3_SHRINK: f32 = 256.0;

/// Where lane `lane` lies among 16 stored bf16. The middle two runs of four change places, so that widening moves nothing
/// from one 128-bit half to the other.
pub const fn bf16_slot(lane: usize) -> usize {
    lane & 3 | (lane & 4) << 1 | (lane & 8) >> 1
}

/// A token that proves that the processor has an instruction set.
///
/// # Safety
/// `Floats` and `Ints` must each be exactly sixteen 32-bit lanes in order, valid for any bits.
pub unsafe trait Simd: Copy {
    type Floats: Copy
        + Add<Output = Self::Floats>
        + Sub<Output = Self::Floats>
        + Mul<Output = Self::Floats>
        + Div<Output = Self::Floats>;
    type Ints: Copy + Add<Output = Self::Ints> + BitAnd<Output = Self::Ints> + BitOr<Output = Self::Ints>;

    /// How many vectors fit in registers. It decides the shapes of tiles.
    const REGISTERS: usize;
    /// Whether [`dot_small`](Self::dot_small) keeps two 16-bit sums in each lane.
    const SHORT_SUMS: bool = false;
    /// Whether [`dot_bytes`](Self::dot_bytes) takes 128 from each code.
    const CENTRES_BYTES: bool = false;
    /// Whether integer products of many rows were measured to be faster in tiles that keep their sums in the cache.
    const HAS_TALL_TILES: bool = false;

    /// Runs `kernel` in a function of its own, compiled for this instruction set.
    fn enter<T>(self, kernel: impl FnOnce() -> T) -> T;

    fn splat_int(self, value: i32) -> Self::Ints;
    /// `a * b + c`, rounded once.
    fn fma(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// `if a < b { then } else { otherwise }`.
    fn if_less(self, a: Self::Floats, b: Self::Floats, then: Self::Floats, otherwise: Self::Floats) -> Self::Floats;
    /// Bit `i` says whether `a < b` in lane `i`.
    fn less_mask(self, a: Self::Floats, b: Self::Floats) -> u16;
    fn to_floats(self, ints: Self::Ints) -> Self::Floats;
    fn shift_left(self, ints: Self::Ints, bits: usize) -> Self::Ints;
    /// Shifts zeros in.
    fn shift_right(self, ints: Self::Ints, bits: usize) -> Self::Ints;
    /// Replaces each byte, which is below 16, by that entry of `table`.
    fn look_up(self, table: [u8; 16], bytes: Self::Ints) -> Self::Ints;

    /// Adds the products of each lane's four `codes`, below 128, and four signed `inputs` to a partial sum, which
    /// starts at zero and ends in [`widen`](Self::widen).
    fn dot_small(self, partial: Self::Ints, codes: Self::Ints, inputs: Self::Ints) -> Self::Ints;
    /// Adds the products of each lane's four unsigned `codes` and four `inputs`, within ±127, to a 32-bit sum.
    fn dot_bytes(self, sum: Self::Ints, codes: Self::Ints, inputs: Self::Ints) -> Self::Ints;

    /// The lanes of two vectors, which are within ±127, as bytes.
    fn to_bytes(self, ints: [Self::Ints; 2]) -> [i8; 2 * LANES];

    /// Widens bf16, ordered by [`bf16_slot`].
    fn load_bf16(self, bytes: &[u8; 32]) -> Self::Floats;
    fn load_f16(self, bytes: &[u8; 32]) -> Self::Floats;
    fn load_i8(self, bytes: &[u8; 16]) -> Self::Floats;
    /// Widens E4M3 by way of f16, which divides it by [`E4M3_SHRINK`]. The NaN codes come out finite.
    fn load_e4m3(self, bytes: &[u8; 16]) -> Self::Floats;

    /// Asks for a cache line. Any address will do.
    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

    /// Asks for a cache line that will be read before the first-level cache could lose it.
    #[inline(always)]
    fn prefetch_near(self, address: *const u8) {
        self.prefetch(address);
    }

    /// Asks for a cache line that is about to be written.
    #[inline(always)]
    fn prefetch_for_writing(self, _address: *mut f32) {}

    #[inline(always)]
    fn widen(self, partial: Self::Ints) -> Self::Ints {
        partial
    }

    /// `if a > b { a } else { b }`: a NaN in `a` is ignored, and one in `b` is kept.
    #[inline(always)]
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        self.if_less(b, a, a, b)
    }

    /// `if a < b { a } else { b }`.
    #[inline(always)]
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        self.if_less(a, b, a, b)
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Floats {
        self.as_floats(self.splat_int(value.to_bits() as i32))
    }

    #[inline(always)]
    fn as_floats(self, bits: Self::Ints) -> Self::Floats {
        // SAFETY: both are 64 plain bytes.
        unsafe { transmute_copy(&bits) }
    }

    #[inline(always)]
    fn as_ints(self, floats: Self::Floats) -> Self::Ints {
        // SAFETY: both are 64 plain bytes.
        unsafe { transmute_copy(&floats) }
    }

    #[inline(always)]
    fn load_ints(self, bytes: &[u8; VECTOR_BYTES]) -> Self::Ints {
        // SAFETY: both are 64 plain bytes.
        unsafe { bytes.as_ptr().cast::<Self::Ints>().read_unaligned() }
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Self::Floats {
        // SAFETY: both are 64 plain bytes.
        unsafe { values.as_ptr().cast::<Self::Floats>().read_unaligned() }
    }

    #[inline(always)]
    fn store(self, floats: Self::Floats, into: &mut [f32; LANES]) {
        // SAFETY: both are 64 plain bytes.
        unsafe { into.as_mut_ptr().cast::<Self::Floats>().write_unaligned(floats) }
    }

    #[inline(always)]
    fn lanes(self, floats: Self::Floats) -> [f32; LANES] {
        let mut lanes = [0.0; LANES];
        self.store(floats, &mut lanes);
        lanes
    }

    /// The first sixteen `values`, with `fill` in the lanes past their end.
    #[inline(always)]
    fn load_or(self, values: &[f32], fill: f32) -> Self::Floats {
        match values.first_chunk() {
            Some(whole) => self.load(whole),
            None => self.load(&padded(values, fill)),
        }
    }

    /// Stores as many lanes as fit.
    #[inline(always)]
    fn store_some(self, floats: Self::Floats, into: &mut [f32]) {
        match into.first_chunk_mut() {
            Some(whole) => self.store(floats, whole),
            None => copy_some(&self.lanes(floats), into),
        }
    }

    /// Adds lanes `i` and `i + 8`, then `i` and `i + 4`, and so on.
    #[inline(always)]
    fn sum_lanes(self, floats: Self::Floats) -> f32 {
        fold_lanes(self.lanes(floats), |a, b| a + b)
    }

    /// The largest lane, of which none may be NaN.
    #[inline(always)]
    fn max_lane(self, floats: Self::Floats) -> f32 {
        fold_lanes(self.lanes(floats), |a, b| if a > b { a } else { b })
    }
}

/// Makes the compiler align the calling function's frame. It does not for spilled vectors, which then straddle lines.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn align_stack() {
    #[repr(align(64))]
    struct Line {
        _bytes: [u8; VECTOR_BYTES],
    }
    std::hint::black_box(&mut std::mem::MaybeUninit::<Line>::uninit());
}

#[cold]
fn padded(values: &[f32], fill: f32) -> [f32; LANES] {
    let mut lanes = [fill; LANES];
    lanes[..values.len()].copy_from_slice(values);
    lanes
}

#[cold]
fn copy_some(lanes: &[f32; LANES], into: &mut [f32]) {
    into.copy_from_slice(&lanes[..into.len()]);
}

#[inline(always)]
fn fold_lanes(mut lanes: [f32; LANES], join: impl Fn(f32, f32) -> f32) -> f32 {
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = join(lanes[lane], lanes[lane + half]);
        }
    }
    lanes[0]
}
