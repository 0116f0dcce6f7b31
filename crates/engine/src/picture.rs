//! Pictures in a prompt, and the keys by which the prompt cache knows their rows.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use verbatim_program::{Patches, Pixels, Places, Tower};

/// No token has this bit, so a picture's key equals none.
const PICTURE_KEY: u32 = 1 << 31;
const LAST_KEY_OF_PICTURE: u32 = 1 << 30;
/// Each key has 30 bits of the picture's digest, and this many make a collision as unlikely as that of a file's name.
pub const TELLING_KEYS: usize = 5;

/// One input of a tower at its final size: a whole resized image, or one tile of it.
#[derive(PartialEq, Eq)]
pub struct Picture {
    width: usize,
    height: usize,
    rgb: Vec<u8>,
    digest: [u8; 32],
}

impl Picture {
    /// `rgb` has a byte of red, green and blue for each pixel, in reading order.
    pub fn new(width: usize, height: usize, rgb: Vec<u8>) -> Self {
        let mut hasher = blake3::Hasher::new_derive_key("verbatim picture 1");
        hasher.update([width, height].map(|side| (side as u64).to_le_bytes()).as_flattened()).update(&rgb);
        Self { width, height, rgb, digest: hasher.finalize().into() }
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub fn height(&self) -> usize {
        self.height
    }

    pub fn rgb(&self) -> &[u8] {
        &self.rgb
    }

    /// Of its size and its pixels.
    pub fn digest(&self) -> [u8; 32] {
        self.digest
    }

    pub fn pixels(&self) -> Pixels<'_> {
        Pixels { width: self.width, height: self.height, rgb: &self.rgb }
    }
}

impl fmt::Debug for Picture {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "Picture({} x {})", self.width, self.height)
    }
}

/// A picture whose rows take the place of a run of placeholder tokens. Nothing else marks those, so a placeholder that
/// is only quoted is an ordinary token.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PromptPicture {
    /// The position of the first placeholder.
    pub start: usize,
    pub picture: Arc<Picture>,
}

/// A prompt's pictures, which are known to fit it and the tower.
#[derive(Debug, Clone, Default)]
pub struct PictureLayout {
    /// In ascending order, each with the positions of its rows.
    pub pictures: Vec<(Range<usize>, Arc<Picture>)>,
    pub places: Places,
}

/// What a tower takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PictureLimits {
    pub patches: Patches,
    /// Of one picture.
    pub most_rows: usize,
    pub is_two_way: bool,
}

impl From<&Tower> for PictureLimits {
    fn from(tower: &Tower) -> Self {
        Self { patches: tower.patches, most_rows: tower.most_rows, is_two_way: tower.is_two_way }
    }
}

impl PictureLayout {
    /// For a prompt of `tokens` tokens. The error says what is wrong with the prompt.
    pub fn new(pictures: &[PromptPicture], tokens: usize, limits: Option<PictureLimits>) -> Result<Self, String> {
        let (mut placed, mut grids, mut end) = (Vec::new(), Vec::new(), 0);
        for (number, PromptPicture { start, picture }) in (1..).zip(pictures) {
            let PictureLimits { patches, most_rows, .. } =
                limits.ok_or("has a picture, and the model reads only text")?;
            let grid @ [lines, columns] = patches
                .blocks_of(picture.pixels())
                .map_err(|cause| format!("has a picture, number {number}, that the model cannot take: {cause}"))?;
            let rows = lines * columns;
            if rows > most_rows {
                return Err(format!("has a picture, number {number}, of {rows} tokens, and the most is {most_rows}"));
            }
            // The last token's row is run as a reply's are.
            if *start < end || start.saturating_add(rows) >= tokens {
                return Err(format!("has a picture, number {number}, that overlaps another or has no token after it"));
            }
            end = start + rows;
            placed.push((*start..end, Arc::clone(picture)));
            grids.push((*start, grid));
        }
        Ok(Self { pictures: placed, places: Places::among(grids) })
    }

    /// The pictures that have a row at `position` or after it.
    pub fn at_or_after(&self, position: usize) -> &[(Range<usize>, Arc<Picture>)] {
        &self.pictures[self.pictures.partition_point(|(rows, _)| rows.end <= position)..]
    }

    /// The rows of the picture that a cut before `position` would divide.
    pub fn divided_at(&self, position: usize) -> Option<&Range<usize>> {
        self.at_or_after(position).first().map(|(rows, _)| rows).filter(|rows| rows.start < position)
    }

    /// `tokens`, with a key from its picture's digest in place of each placeholder. Every row of a picture depends on all
    /// of its pixels, and no earlier row does.
    pub(crate) fn keys(&self, tokens: &[u32]) -> Vec<u32> {
        let mut keys = tokens.to_vec();
        for (rows, picture) in &self.pictures {
            // A model may read a placeholder's id too.
            let mut hasher = blake3::Hasher::new_keyed(&picture.digest);
            tokens[rows.clone()].iter().for_each(|token| _ = hasher.update(&token.to_le_bytes()));
            let digest: [u8; 32] = hasher.finalize().into();
            for (key, &word) in keys[rows.clone()].iter_mut().zip(digest.as_chunks().0.iter().cycle()) {
                *key = PICTURE_KEY | u32::from_le_bytes(word) >> 2;
            }
            keys[rows.end - 1] |= LAST_KEY_OF_PICTURE;
        }
        keys
    }

    /// The digests of the pictures that have too few rows for their keys to tell them from others.
    pub(crate) fn untold_digests(&self) -> impl Iterator<Item = &[u8; 32]> {
        self.pictures.iter().filter(|(rows, _)| rows.len() < TELLING_KEYS).map(|(_, picture)| &picture.digest)
    }
}

/// Whether this key is that of a picture's row, other than its last.
pub fn has_more_of_its_picture(key: u32) -> bool {
    key & (PICTURE_KEY | LAST_KEY_OF_PICTURE) == PICTURE_KEY
}
