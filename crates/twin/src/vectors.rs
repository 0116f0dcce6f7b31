//! Lets the compiler use vector instructions in plain loops. They change speed, never bits.

/// Runs `work`, compiled for AVX2 and FMA if this processor has them. Other architectures' baselines are enough.
///
/// Only inlined code gains, so `work` and what it calls are marked `#[inline(always)]`.
#[allow(unsafe_code)]
pub fn vectorised<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        #[target_feature(enable = "avx2,fma")]
        fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: the processor has both features.
        return unsafe { with_avx2(work) };
    }
    work()
}

/// Goes in the body of an outer loop, so that the compiler makes vectors of the inner one. It would otherwise unroll
/// that, and gather each vector from several turns of the outer loop, which is several times slower.
#[inline(always)]
pub fn keep_turns_apart() {
    std::hint::black_box(());
}
