//! NEON with the dot product extension: a vector is four registers.

use std::arch::aarch64::{
    float32x4_t, int32x4_t, uint16x4_t, vaddq_f32, vaddq_s32, vaddvq_u32, vand_u16, vandq_s32, vandq_u32, vbslq_f32,
    vcltq_f32, vcombine_s16, vcvtq_f32_s32, vdivq_f32, vdup_n_u16, vdupq_n_s32, veorq_s32, vfmaq_f32, vget_high_s16,
    vget_low_s16, vget_low_u16, vld1_s8, vld1_u8, vld1q_u8, vld1q_u32, vmovl_s8, vmovl_s16, vmovn_s16, vmovn_s32,
    vmulq_f32, vorrq_s32, vqtbl1q_u8, vreinterpret_u16_s16, vreinterpret_u16_u8, vreinterpretq_s32_u8,
    vreinterpretq_s32_u32, vreinterpretq_u8_s32, vreinterpretq_u16_u8, vreinterpretq_u32_s32, vshll_high_n_u16,
    vshll_n_s8, vshll_n_u16, vshlq_s32, vshlq_u32, vsubq_f32,
};
use std::arch::{asm, is_aarch64_feature_detected};

use super::Simd;

#[derive(Debug, Clone, Copy)]
pub struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Floats([float32x4_t; 4]);

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Ints([int32x4_t; 4]);

operators!(Floats: Add::add = vaddq_f32, Sub::sub = vsubq_f32, Mul::mul = vmulq_f32, Div::div = vdivq_f32);
operators!(Ints: Add::add = vaddq_s32, BitAnd::bitand = vandq_s32, BitOr::bitor = vorrq_s32);

/// Evaluates intrinsics for each register of a vector.
macro_rules! each {
    ($part:ident => $value:expr) => {
        // SAFETY: used only in methods of the token, which proves the instruction set. Loads stay inside their arrays.
        unsafe {
            [
                {
                    let $part = 0;
                    $value
                },
                {
                    let $part = 1;
                    $value
                },
                {
                    let $part = 2;
                    $value
                },
                {
                    let $part = 3;
                    $value
                },
            ]
        }
    };
}

#[target_feature(enable = "neon,dotprod")]
#[inline(never)]
fn with_features<T>(kernel: impl FnOnce() -> T) -> T {
    kernel()
}

/// Assembly, because the intrinsic is not stable.
#[target_feature(enable = "neon,dotprod")]
#[inline]
fn signed_dot(mut sum: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction touches only these registers.
    unsafe {
        asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
            inout(vreg) sum, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

#[target_feature(enable = "neon")]
#[inline]
fn widen_f16(halves: uint16x4_t) -> float32x4_t {
    let floats;
    // SAFETY: the instruction touches only these registers.
    unsafe {
        asm!(
            "fcvtl {0:v}.4s, {1:v}.4h",
            lateout(vreg) floats, in(vreg) halves,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    floats
}

// SAFETY: both vectors are four 128-bit registers.
unsafe impl Simd for Neon {
    type Floats = Floats;
    type Ints = Ints;

    const REGISTERS: usize = 8;
    const CENTRES_BYTES: bool = true;

    #[inline(always)]
    fn enter<T>(self, kernel: impl FnOnce() -> T) -> T {
        // SAFETY: `self` proves the instruction set.
        unsafe { with_features(kernel) }
    }

    #[inline(always)]
    fn splat_int(self, value: i32) -> Ints {
        Ints(each!(_i => vdupq_n_s32(value)))
    }

    #[inline(always)]
    fn fma(self, a: Floats, b: Floats, c: Floats) -> Floats {
        Floats(each!(i => vfmaq_f32(c.0[i], a.0[i], b.0[i])))
    }

    #[inline(always)]
    fn if_less(self, a: Floats, b: Floats, then: Floats, otherwise: Floats) -> Floats {
        Floats(each!(i => vbslq_f32(vcltq_f32(a.0[i], b.0[i]), then.0[i], otherwise.0[i])))
    }

    #[inline(always)]
    fn less_mask(self, a: Floats, b: Floats) -> u16 {
        let bits = [1, 2, 4, 8];
        let parts = each!(i => vaddvq_u32(vandq_u32(vcltq_f32(a.0[i], b.0[i]), vld1q_u32(bits.as_ptr()))) << (4 * i));
        (parts[0] | parts[1] | parts[2] | parts[3]) as u16
    }

    #[inline(always)]
    fn to_floats(self, ints: Ints) -> Floats {
        Floats(each!(i => vcvtq_f32_s32(ints.0[i])))
    }

    #[inline(always)]
    fn shift_left(self, ints: Ints, bits: usize) -> Ints {
        Ints(each!(i => vshlq_s32(ints.0[i], vdupq_n_s32(bits as i32))))
    }

    #[inline(always)]
    fn shift_right(self, ints: Ints, bits: usize) -> Ints {
        Ints(
            each!(i => vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(ints.0[i]), vdupq_n_s32(-(bits as i32))))),
        )
    }

    #[inline(always)]
    fn look_up(self, table: [u8; 16], bytes: Ints) -> Ints {
        Ints(each!(i => vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), vreinterpretq_u8_s32(bytes.0[i])))))
    }

    #[inline(always)]
    fn dot_small(self, partial: Ints, codes: Ints, inputs: Ints) -> Ints {
        Ints(each!(i => signed_dot(partial.0[i], codes.0[i], inputs.0[i])))
    }

    #[inline(always)]
    fn dot_bytes(self, sum: Ints, codes: Ints, inputs: Ints) -> Ints {
        let top_bits = i32::from_le_bytes([0x80; 4]);
        Ints(each!(i => signed_dot(sum.0[i], veorq_s32(codes.0[i], vdupq_n_s32(top_bits)), inputs.0[i])))
    }

    #[inline(always)]
    fn to_bytes(self, ints: [Ints; 2]) -> [i8; 32] {
        let eights = each!(i => {
            let (parts, first) = (ints[i >> 1].0, 2 * (i & 1));
            vmovn_s16(vcombine_s16(vmovn_s32(parts[first]), vmovn_s32(parts[first + 1])))
        });
        // SAFETY: four 64-bit registers are 32 plain bytes.
        unsafe { std::mem::transmute(eights) }
    }

    #[inline(always)]
    fn load_bf16(self, bytes: &[u8; 32]) -> Floats {
        self.as_floats(Ints(each!(i => {
            let words = vreinterpretq_u16_u8(vld1q_u8(bytes.as_ptr().add(16 * (i & 1))));
            vreinterpretq_s32_u32(if i < 2 { vshll_n_u16::<16>(vget_low_u16(words)) } else { vshll_high_n_u16::<16>(words) })
        })))
    }

    #[inline(always)]
    fn load_f16(self, bytes: &[u8; 32]) -> Floats {
        Floats(each!(i => widen_f16(vreinterpret_u16_u8(vld1_u8(bytes.as_ptr().add(8 * i))))))
    }

    #[inline(always)]
    fn load_i8(self, bytes: &[u8; 16]) -> Floats {
        self.to_floats(Ints(each!(i => {
            let eight = vmovl_s8(vld1_s8(bytes.as_ptr().add(8 * (i >> 1)).cast()));
            vmovl_s16(if i & 1 == 0 { vget_low_s16(eight) } else { vget_high_s16(eight) })
        })))
    }

    #[inline(always)]
    fn load_e4m3(self, bytes: &[u8; 16]) -> Floats {
        Floats(each!(i => {
            let eight = vshll_n_s8::<7>(vld1_s8(bytes.as_ptr().add(8 * (i >> 1)).cast()));
            let four = if i & 1 == 0 { vget_low_s16(eight) } else { vget_high_s16(eight) };
            widen_f16(vand_u16(vreinterpret_u16_s16(four), vdup_n_u16(0xbfff)))
        }))
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { asm!("prfm pldl2keep, [{0}]", in(reg) address, options(readonly, nostack, preserves_flags)) }
    }
}
