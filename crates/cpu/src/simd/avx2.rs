//! AVX2 with FMA and F16C: a vector is two registers.

use std::arch::x86_64::{
    __m256, __m256i, _CMP_LT_OQ, _MM_HINT_T0, _MM_HINT_T1, _mm_add_ps, _mm_cvtsi32_si128, _mm_cvtss_f32,
    _mm_loadl_epi64, _mm_loadu_si128, _mm_max_ps, _mm_movehdup_ps, _mm_movehl_ps, _mm_prefetch, _mm256_abs_epi8,
    _mm256_add_epi16, _mm256_add_epi32, _mm256_add_ps, _mm256_and_si256, _mm256_blendv_ps, _mm256_broadcastsi128_si256,
    _mm256_castps256_ps128, _mm256_castsi256_si128, _mm256_cmp_ps, _mm256_cvtepi8_epi16, _mm256_cvtepi8_epi32,
    _mm256_cvtepi32_ps, _mm256_cvtph_ps, _mm256_div_ps, _mm256_extractf128_ps, _mm256_extracti128_si256,
    _mm256_fmadd_ps, _mm256_loadu_si256, _mm256_madd_epi16, _mm256_maddubs_epi16, _mm256_max_ps, _mm256_min_ps,
    _mm256_movemask_ps, _mm256_mul_ps, _mm256_or_si256, _mm256_packs_epi16, _mm256_packs_epi32,
    _mm256_permutevar8x32_epi32, _mm256_set1_epi8, _mm256_set1_epi16, _mm256_set1_epi32, _mm256_setr_epi32,
    _mm256_shuffle_epi8, _mm256_sign_epi8, _mm256_sll_epi32, _mm256_slli_epi16, _mm256_srl_epi32, _mm256_sub_ps,
    _mm256_unpackhi_epi16, _mm256_unpacklo_epi16, _mm256_xor_si256,
};

use super::Simd;

#[derive(Debug, Clone, Copy)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }

    /// Sixteen E4M3 codes as f16, 256 times too small.
    #[inline(always)]
    pub(super) fn e4m3_to_f16(self, bytes: &[u8; 16]) -> __m256i {
        // SAFETY: `self` proves the instruction set, and the load reads exactly `bytes`.
        unsafe {
            let signed = _mm256_cvtepi8_epi16(_mm_loadu_si128(bytes.as_ptr().cast()));
            _mm256_and_si256(_mm256_slli_epi16::<7>(signed), _mm256_set1_epi16(!0x4000))
        }
    }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Floats([__m256; 2]);

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Ints([__m256i; 2]);

operators!(Floats: Add::add = _mm256_add_ps, Sub::sub = _mm256_sub_ps, Mul::mul = _mm256_mul_ps, Div::div = _mm256_div_ps);
operators!(Ints: Add::add = _mm256_add_epi32, BitAnd::bitand = _mm256_and_si256, BitOr::bitor = _mm256_or_si256);

/// Evaluates intrinsics for each register of a vector.
macro_rules! each {
    ($half:ident => $value:expr) => {
        // SAFETY: used only in methods of the token, which proves the instruction set. Loads stay inside their arrays.
        unsafe {
            [
                {
                    let $half = 0;
                    $value
                },
                {
                    let $half = 1;
                    $value
                },
            ]
        }
    };
}

/// Joins the lanes of a vector in the order of [`Simd::sum_lanes`].
macro_rules! fold_lanes {
    ($floats:ident, $join_eight:ident, $join_four:ident) => {
        // SAFETY: used only in methods of the token, which proves the instruction set.
        unsafe {
            let eight = $join_eight($floats.0[0], $floats.0[1]);
            let four = $join_four(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = $join_four(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32($join_four(two, _mm_movehdup_ps(two)))
        }
    };
}

#[target_feature(enable = "avx2,fma,f16c")]
#[inline(never)]
fn with_features<T>(kernel: impl FnOnce() -> T) -> T {
    super::align_stack();
    kernel()
}

/// Hides a sum from the optimiser, which would otherwise regroup integer additions into a tree and spill its leaves.
#[target_feature(enable = "avx2")]
#[inline]
fn pinned(mut sum: __m256i) -> __m256i {
    // SAFETY: the assembly is empty.
    unsafe { std::arch::asm!("/* {0} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

// SAFETY: both vectors are two 256-bit registers.
unsafe impl Simd for Avx2 {
    type Floats = Floats;
    type Ints = Ints;

    const REGISTERS: usize = 8;
    const SHORT_SUMS: bool = true;
    const CENTRES_BYTES: bool = true;
    const HAS_TALL_TILES: bool = true;

    #[inline(always)]
    fn enter<T>(self, kernel: impl FnOnce() -> T) -> T {
        // SAFETY: `self` proves the instruction set.
        unsafe { with_features(kernel) }
    }

    #[inline(always)]
    fn splat_int(self, value: i32) -> Ints {
        Ints(each!(_i => _mm256_set1_epi32(value)))
    }

    #[inline(always)]
    fn fma(self, a: Floats, b: Floats, c: Floats) -> Floats {
        Floats(each!(i => _mm256_fmadd_ps(a.0[i], b.0[i], c.0[i])))
    }

    #[inline(always)]
    fn if_less(self, a: Floats, b: Floats, then: Floats, otherwise: Floats) -> Floats {
        Floats(each!(i => _mm256_blendv_ps(otherwise.0[i], then.0[i], _mm256_cmp_ps::<_CMP_LT_OQ>(a.0[i], b.0[i]))))
    }

    #[inline(always)]
    fn max(self, a: Floats, b: Floats) -> Floats {
        Floats(each!(i => _mm256_max_ps(a.0[i], b.0[i])))
    }

    #[inline(always)]
    fn min(self, a: Floats, b: Floats) -> Floats {
        Floats(each!(i => _mm256_min_ps(a.0[i], b.0[i])))
    }

    #[inline(always)]
    fn less_mask(self, a: Floats, b: Floats) -> u16 {
        u16::from_le_bytes(each!(i => _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_LT_OQ>(a.0[i], b.0[i])) as u8))
    }

    #[inline(always)]
    fn to_floats(self, ints: Ints) -> Floats {
        Floats(each!(i => _mm256_cvtepi32_ps(ints.0[i])))
    }

    #[inline(always)]
    fn shift_left(self, ints: Ints, bits: usize) -> Ints {
        Ints(each!(i => _mm256_sll_epi32(ints.0[i], _mm_cvtsi32_si128(bits as i32))))
    }

    #[inline(always)]
    fn shift_right(self, ints: Ints, bits: usize) -> Ints {
        Ints(each!(i => _mm256_srl_epi32(ints.0[i], _mm_cvtsi32_si128(bits as i32))))
    }

    #[inline(always)]
    fn look_up(self, table: [u8; 16], bytes: Ints) -> Ints {
        let table = table.as_ptr().cast();
        Ints(each!(i => _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table)), bytes.0[i])))
    }

    #[inline(always)]
    fn dot_small(self, partial: Ints, codes: Ints, inputs: Ints) -> Ints {
        Ints(each!(i => pinned(_mm256_add_epi16(partial.0[i], _mm256_maddubs_epi16(codes.0[i], inputs.0[i])))))
    }

    #[inline(always)]
    fn widen(self, partial: Ints) -> Ints {
        Ints(each!(i => _mm256_madd_epi16(partial.0[i], _mm256_set1_epi16(1))))
    }

    /// Two products of whole bytes would saturate 16 bits. Centred, with its sign moved to the input, a code is at
    /// most 128, and they just fit.
    #[inline(always)]
    fn dot_bytes(self, sum: Ints, codes: Ints, inputs: Ints) -> Ints {
        Ints(each!(i => {
            let centred = _mm256_xor_si256(codes.0[i], _mm256_set1_epi8(i8::MIN));
            let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(centred), _mm256_sign_epi8(inputs.0[i], centred));
            pinned(_mm256_add_epi32(sum.0[i], _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))))
        }))
    }

    #[inline(always)]
    fn sum_lanes(self, floats: Floats) -> f32 {
        fold_lanes!(floats, _mm256_add_ps, _mm_add_ps)
    }

    #[inline(always)]
    fn max_lane(self, floats: Floats) -> f32 {
        fold_lanes!(floats, _mm256_max_ps, _mm_max_ps)
    }

    #[inline(always)]
    fn to_bytes(self, ints: [Ints; 2]) -> [i8; 32] {
        let [low, high] = each!(i => _mm256_packs_epi32(ints[i].0[0], ints[i].0[1]));
        // SAFETY: `self` proves the instruction set, and a register is 32 plain bytes.
        unsafe {
            // Packing keeps the 128-bit halves apart, which leaves runs of four out of order.
            let order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
            std::mem::transmute(_mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), order))
        }
    }

    #[inline(always)]
    fn load_bf16(self, bytes: &[u8; 32]) -> Floats {
        self.as_floats(Ints(each!(i => {
            let words = _mm256_loadu_si256(bytes.as_ptr().cast());
            let zeros = _mm256_set1_epi16(0);
            if i == 0 { _mm256_unpacklo_epi16(zeros, words) } else { _mm256_unpackhi_epi16(zeros, words) }
        })))
    }

    #[inline(always)]
    fn load_f16(self, bytes: &[u8; 32]) -> Floats {
        Floats(each!(i => _mm256_cvtph_ps(_mm_loadu_si128(bytes.as_ptr().add(16 * i).cast()))))
    }

    #[inline(always)]
    fn load_i8(self, bytes: &[u8; 16]) -> Floats {
        self.to_floats(Ints(each!(i => _mm256_cvtepi8_epi32(_mm_loadl_epi64(bytes.as_ptr().add(8 * i).cast())))))
    }

    #[inline(always)]
    fn load_e4m3(self, bytes: &[u8; 16]) -> Floats {
        let halves = self.e4m3_to_f16(bytes);
        Floats(each!(i => {
            _mm256_cvtph_ps(if i == 0 { _mm256_castsi256_si128(halves) } else { _mm256_extracti128_si256::<1>(halves) })
        }))
    }

    /// Only as far as the second-level cache, which leaves the first and its miss buffers to the tile's own reads.
    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }

    /// Integer tiles take so many instructions for a line that too few of their reads overlap to hide the second-level cache.
    #[inline(always)]
    fn prefetch_near(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }

    #[inline(always)]
    fn prefetch_for_writing(self, address: *mut f32) {
        // SAFETY: a prefetch never faults, and the few processors with AVX2 that lack this one ignore it.
        unsafe { std::arch::asm!("prefetchw [{0}]", in(reg) address, options(readonly, nostack, preserves_flags)) }
    }
}
