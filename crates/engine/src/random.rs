//! Reproducible filler for checks and scripts. Sampling does not use it.

/// Folds `word` into `hash`, so that every bit of both moves every bit of the result.
pub fn mix(hash: u64, word: u64) -> u64 {
    let mut x = (hash ^ word).wrapping_add(0x9E37_79B9_7F4A_7C15);
    x = (x ^ (x >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    x ^ (x >> 31)
}

pub fn tokens(seed: u64, count: usize, vocabulary: usize) -> Vec<u32> {
    (0..count as u64).map(|index| (mix(mix(0, seed), index) % vocabulary as u64) as u32).collect()
}
