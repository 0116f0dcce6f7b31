//! EXIF's orientation: how a file's stored pixels are turned and mirrored for display.

use exif::{In, Reader, Tag};
use rayon::iter::{IndexedParallelIterator, ParallelIterator};
use rayon::slice::ParallelSliceMut;

use crate::pixels::CHANNELS;
use crate::{Pixels, Size};

/// Rows that are written together. In a turned image they are neighbours in each stored row, and share cache lines.
const BAND_ROWS: usize = 32;

/// Where a displayed pixel is stored: its coordinates are first swapped, and then counted from the far sides.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Orientation {
    is_transposed: bool,
    from_right: bool,
    from_bottom: bool,
}

impl Orientation {
    /// Viewers show a file as it is stored if its EXIF data is broken, and so does this.
    pub(crate) fn from_exif(data: &[u8]) -> Self {
        // JPEG's prefix, which some writers copy into the other formats.
        let data = data.strip_prefix(b"Exif\0\0").unwrap_or(data);
        let exif = Reader::new().continue_on_error(true).read_raw(data.to_vec());
        let exif = exif.or_else(|error| error.distill_partial_result(drop)).ok();
        let code = exif.and_then(|exif| exif.get_field(Tag::Orientation, In::PRIMARY)?.value.get_uint(0));
        Self {
            is_transposed: matches!(code, Some(5..=8)),
            from_right: matches!(code, Some(2 | 3 | 7 | 8)),
            from_bottom: matches!(code, Some(3 | 4 | 6 | 7)),
        }
    }

    pub(crate) fn displayed_size(self, stored: Size) -> Size {
        if self.is_transposed { stored.transposed() } else { stored }
    }

    pub(crate) fn apply(self, stored: Pixels) -> Pixels {
        if self == Self::default() {
            return stored;
        }
        let (size, source) = (self.displayed_size(stored.size), stored.rgb.as_chunks::<CHANNELS>().0);
        let stored_at = |x: usize, y: usize| {
            let (x, y) = if self.is_transposed { (y, x) } else { (x, y) };
            let x = if self.from_right { stored.size.width - 1 - x } else { x };
            let y = if self.from_bottom { stored.size.height - 1 - y } else { y };
            y * stored.size.width + x
        };
        let mut displayed = vec![[0; CHANNELS]; size.area()];
        displayed.par_chunks_mut(BAND_ROWS * size.width).enumerate().for_each(|(index, band)| {
            let rows = band.len() / size.width;
            for x in 0..size.width {
                for row in 0..rows {
                    band[row * size.width + x] = source[stored_at(x, index * BAND_ROWS + row)];
                }
            }
        });
        Pixels { size, rgb: displayed.into_flattened() }
    }
}
