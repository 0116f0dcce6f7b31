//! Where a row's codes lie in one packed block, which every format shares.

use crate::kernel::constants::WARPGROUP;

/// Outputs in a tile, and inputs in a block. A block that meets FP8 inputs has twice as many.
pub const TILE: usize = 64;

/// The four threads that hold a row, and which of their two rows it is.
#[derive(Clone, Copy)]
pub struct Owner {
    pub quad: usize,
    pub half: usize,
}

impl Owner {
    /// Of the row at `place` in a tile.
    #[inline]
    pub fn of(place: usize) -> Self {
        Self { quad: place / 16 * 8 + place % 8, half: place / 8 % 2 }
    }

    /// Where word `word` of the quad's thread `t` lies in a plane with `words` for each thread.
    #[inline]
    pub fn place_of_word(self, words: usize, t: usize, word: usize) -> usize {
        (word / 4 * WARPGROUP + 4 * self.quad + t) * words.min(4) + word % 4
    }

    /// Writes `WIDTH` bits of each code, from bit `lowest`.
    pub fn write_plane<const WIDTH: usize>(self, codes: &[u16; TILE], lowest: usize, plane: &mut [u32]) {
        let mask = ((1u32 << WIDTH) - 1) * 0x1_0001;
        self.write_pairs::<WIDTH>(codes, plane, |pair, index| (pair >> lowest & mask) << (index * WIDTH));
    }

    /// A thread has `WORDS` words. `arrange` gets two codes, one in each half, and their index in their word.
    pub fn write_pairs<const WORDS: usize>(
        self,
        codes: &[u16; TILE],
        plane: &mut [u32],
        arrange: impl Fn(u32, usize) -> u32,
    ) {
        let per_word = 16 / WORDS;
        for t in 0..4 {
            for eighth in 0..8 {
                let (pair, column) = (2 * eighth + self.half, 8 * eighth + 2 * t);
                let at = self.place_of_word(WORDS, t, pair / per_word);
                plane[at] |= arrange(u32::from(codes[column]) | u32::from(codes[column + 1]) << 16, pair % per_word);
            }
        }
    }
}

/// The inverse of the kernel's `e2m1_pair`.
pub fn e2m1_bits(pair: u32, index: usize) -> u32 {
    let bits = |mask: u32| pair & (mask * 0x1_0001);
    if index < 3 { (bits(8) << 12 | bits(7) << 6) >> (3 * index) } else { bits(12) << 11 | bits(3) << 10 }
}

pub fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((127 + exponent) as u32) << 23)
}
