//! The codebooks that define ggml's IQ1, IQ2 and IQ3 types. `tools/goldens/gguf_blocks.py` writes them from the `gguf`
//! package, one after another.

/// Each entry is a little-endian u16: eight codes of two bits, or four of three, from the low bits up.
static ENTRIES: &[u8; 2 * 4608] = include_bytes!("codebooks.bin");

/// The number of its first entry.
#[derive(Clone, Copy)]
pub struct Codebook(u32);

pub const IQ2_XXS: Codebook = Codebook(0);
pub const IQ2_XS: Codebook = IQ2_XXS.after(256);
pub const IQ2_S: Codebook = IQ2_XS.after(512);
pub const IQ3_XXS: Codebook = IQ2_S.after(1024);
pub const IQ3_S: Codebook = IQ3_XXS.after(256);
pub const IQ1: Codebook = IQ3_S.after(512);

impl Codebook {
    const fn after(self, entries: u32) -> Self {
        Self(self.0 + entries)
    }

    #[inline]
    pub fn eight(self, index: u32) -> [u8; 8] {
        self.codes::<8, 2>(index)
    }

    #[inline]
    pub fn four(self, index: u32) -> [u8; 4] {
        self.codes::<4, 3>(index)
    }

    #[inline]
    fn codes<const COUNT: usize, const BITS: usize>(self, index: u32) -> [u8; COUNT] {
        let entry = u16::from_le_bytes(ENTRIES.as_chunks().0[(self.0 + index) as usize]);
        std::array::from_fn(|place| (entry >> (place * BITS) & ((1 << BITS) - 1)) as u8)
    }
}
