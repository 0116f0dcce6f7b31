//! AVX-512: a vector is one register. Without VNNI, as on Skylake, bytes are multiplied as in AVX2.

use std::arch::x86_64::{
    __m512, __m512i, _CMP_LT_OQ, _mm_cvtsi32_si128, _mm_loadu_si128, _mm256_loadu_si256, _mm512_abs_epi8,
    _mm512_add_epi16, _mm512_add_epi32, _mm512_add_ps, _mm512_and_si512, _mm512_broadcast_i32x4,
    _mm512_broadcast_i64x4, _mm512_cmp_ps_mask, _mm512_cvtepi8_epi32, _mm512_cvtepi32_epi8, _mm512_cvtepi32_ps,
    _mm512_cvtph_ps, _mm512_div_ps, _mm512_dpbusd_epi32, _mm512_fmadd_ps, _mm512_madd_epi16, _mm512_maddubs_epi16,
    _mm512_mask_blend_ps, _mm512_mask_sub_epi8, _mm512_max_ps, _mm512_min_ps, _mm512_movepi8_mask, _mm512_mul_ps,
    _mm512_or_si512, _mm512_set1_epi8, _mm512_set1_epi16, _mm512_set1_epi32, _mm512_shuffle_epi8, _mm512_sll_epi32,
    _mm512_srl_epi32, _mm512_sub_ps, _mm512_xor_si512,
};

use super::avx2::Avx2;
use super::{LANES, Simd, VECTOR_BYTES, bf16_slot};

#[derive(Debug, Clone, Copy)]
pub struct Avx512<const VNNI: bool>(Avx2);

impl<const VNNI: bool> Avx512<VNNI> {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && (!VNNI || is_x86_feature_detected!("avx512vnni"));
        Avx2::detect().filter(|_| present).map(Self)
    }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Floats([__m512; 1]);

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Ints([__m512i; 1]);

operators!(Floats: Add::add = _mm512_add_ps, Sub::sub = _mm512_sub_ps, Mul::mul = _mm512_mul_ps, Div::div = _mm512_div_ps);
operators!(Ints: Add::add = _mm512_add_epi32, BitAnd::bitand = _mm512_and_si512, BitOr::bitor = _mm512_or_si512);

/// Evaluates intrinsics for the one register of a vector.
macro_rules! one {
    ($value:expr) => {
        // SAFETY: used only in methods of the token, which proves the instruction set. Loads stay inside their arrays.
        unsafe { [$value] }
    };
}

/// The byte shuffle that widens sixteen bf16, given in both halves of a register. A set top bit makes a zero.
const WIDEN_BF16: [u8; VECTOR_BYTES] = {
    let mut shuffle = [0x80; VECTOR_BYTES];
    let mut lane = 0;
    while lane < LANES {
        let source = (bf16_slot(lane) * 2 % 16) as u8;
        (shuffle[4 * lane + 2], shuffle[4 * lane + 3]) = (source, source + 1);
        lane += 1;
    }
    shuffle
};

#[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
#[inline(never)]
fn with_vnni<T>(kernel: impl FnOnce() -> T) -> T {
    super::align_stack();
    kernel()
}

#[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")]
#[inline(never)]
fn without_vnni<T>(kernel: impl FnOnce() -> T) -> T {
    super::align_stack();
    kernel()
}

/// Hides a sum from the optimiser, for the reason that AVX2's does.
#[target_feature(enable = "avx512f")]
#[inline]
fn pinned(mut sum: __m512i) -> __m512i {
    // SAFETY: the assembly is empty.
    unsafe { std::arch::asm!("/* {0} */", inout(zmm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

// SAFETY: both vectors are one 512-bit register.
unsafe impl<const VNNI: bool> Simd for Avx512<VNNI> {
    type Floats = Floats;
    type Ints = Ints;

    const REGISTERS: usize = 32;
    const SHORT_SUMS: bool = !VNNI;
    const CENTRES_BYTES: bool = !VNNI;

    #[inline(always)]
    fn enter<T>(self, kernel: impl FnOnce() -> T) -> T {
        // SAFETY: `self` proves the instruction set.
        unsafe { if VNNI { with_vnni(kernel) } else { without_vnni(kernel) } }
    }

    #[inline(always)]
    fn splat_int(self, value: i32) -> Ints {
        Ints(one!(_mm512_set1_epi32(value)))
    }

    #[inline(always)]
    fn fma(self, a: Floats, b: Floats, c: Floats) -> Floats {
        Floats(one!(_mm512_fmadd_ps(a.0[0], b.0[0], c.0[0])))
    }

    #[inline(always)]
    fn if_less(self, a: Floats, b: Floats, then: Floats, otherwise: Floats) -> Floats {
        let less = self.less_mask(a, b);
        Floats(one!(_mm512_mask_blend_ps(less, otherwise.0[0], then.0[0])))
    }

    #[inline(always)]
    fn max(self, a: Floats, b: Floats) -> Floats {
        Floats(one!(_mm512_max_ps(a.0[0], b.0[0])))
    }

    #[inline(always)]
    fn min(self, a: Floats, b: Floats) -> Floats {
        Floats(one!(_mm512_min_ps(a.0[0], b.0[0])))
    }

    #[inline(always)]
    fn less_mask(self, a: Floats, b: Floats) -> u16 {
        // SAFETY: `self` proves the instruction set.
        unsafe { _mm512_cmp_ps_mask::<_CMP_LT_OQ>(a.0[0], b.0[0]) }
    }

    #[inline(always)]
    fn to_floats(self, ints: Ints) -> Floats {
        Floats(one!(_mm512_cvtepi32_ps(ints.0[0])))
    }

    #[inline(always)]
    fn shift_left(self, ints: Ints, bits: usize) -> Ints {
        Ints(one!(_mm512_sll_epi32(ints.0[0], _mm_cvtsi32_si128(bits as i32))))
    }

    #[inline(always)]
    fn shift_right(self, ints: Ints, bits: usize) -> Ints {
        Ints(one!(_mm512_srl_epi32(ints.0[0], _mm_cvtsi32_si128(bits as i32))))
    }

    #[inline(always)]
    fn look_up(self, table: [u8; 16], bytes: Ints) -> Ints {
        Ints(one!(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), bytes.0[0])))
    }

    #[inline(always)]
    fn dot_small(self, partial: Ints, codes: Ints, inputs: Ints) -> Ints {
        if VNNI {
            return self.dot_bytes(partial, codes, inputs);
        }
        Ints(one!(pinned(_mm512_add_epi16(partial.0[0], _mm512_maddubs_epi16(codes.0[0], inputs.0[0])))))
    }

    #[inline(always)]
    fn widen(self, partial: Ints) -> Ints {
        if VNNI { partial } else { Ints(one!(_mm512_madd_epi16(partial.0[0], _mm512_set1_epi16(1)))) }
    }

    #[inline(always)]
    fn dot_bytes(self, sum: Ints, codes: Ints, inputs: Ints) -> Ints {
        if VNNI {
            return Ints(one!(_mm512_dpbusd_epi32(sum.0[0], codes.0[0], inputs.0[0])));
        }
        let pairs = Ints(one!({
            let (centred, zero) = (_mm512_xor_si512(codes.0[0], _mm512_set1_epi8(i8::MIN)), _mm512_set1_epi8(0));
            let signed = _mm512_mask_sub_epi8(inputs.0[0], _mm512_movepi8_mask(centred), zero, inputs.0[0]);
            _mm512_maddubs_epi16(_mm512_abs_epi8(centred), signed)
        }));
        Ints(one!(pinned((sum + self.widen(pairs)).0[0])))
    }

    #[inline(always)]
    fn sum_lanes(self, floats: Floats) -> f32 {
        self.0.sum_lanes(self.0.load(&self.lanes(floats)))
    }

    #[inline(always)]
    fn max_lane(self, floats: Floats) -> f32 {
        self.0.max_lane(self.0.load(&self.lanes(floats)))
    }

    #[inline(always)]
    fn to_bytes(self, [low, high]: [Ints; 2]) -> [i8; 32] {
        // SAFETY: `self` proves the instruction set, and two 128-bit registers are 32 plain bytes.
        unsafe { std::mem::transmute([_mm512_cvtepi32_epi8(low.0[0]), _mm512_cvtepi32_epi8(high.0[0])]) }
    }

    #[inline(always)]
    fn load_bf16(self, bytes: &[u8; 32]) -> Floats {
        let (words, shuffle) = (bytes.as_ptr().cast(), self.load_ints(&WIDEN_BF16));
        self.as_floats(Ints(one!(_mm512_shuffle_epi8(_mm512_broadcast_i64x4(_mm256_loadu_si256(words)), shuffle.0[0]))))
    }

    #[inline(always)]
    fn load_f16(self, bytes: &[u8; 32]) -> Floats {
        Floats(one!(_mm512_cvtph_ps(_mm256_loadu_si256(bytes.as_ptr().cast()))))
    }

    #[inline(always)]
    fn load_i8(self, bytes: &[u8; 16]) -> Floats {
        self.to_floats(Ints(one!(_mm512_cvtepi8_epi32(_mm_loadu_si128(bytes.as_ptr().cast())))))
    }

    #[inline(always)]
    fn load_e4m3(self, bytes: &[u8; 16]) -> Floats {
        Floats(one!(_mm512_cvtph_ps(self.0.e4m3_to_f16(bytes))))
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        self.0.prefetch(address);
    }

    #[inline(always)]
    fn prefetch_for_writing(self, address: *mut f32) {
        self.0.prefetch_for_writing(address);
    }
}
