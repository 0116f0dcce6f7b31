//! An image in memory.

use std::fmt;

/// Red, green and blue.
pub(crate) const CHANNELS: usize = 3;

/// In pixels.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Size {
    pub width: usize,
    pub height: usize,
}

impl Size {
    pub const fn new(width: usize, height: usize) -> Self {
        Self { width, height }
    }

    pub const fn square(side: usize) -> Self {
        Self::new(side, side)
    }

    pub const fn area(self) -> usize {
        self.width * self.height
    }

    pub(crate) const fn transposed(self) -> Self {
        Self::new(self.height, self.width)
    }
}

impl fmt::Display for Size {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} x {}", self.width, self.height)
    }
}

/// Rows from the top, each from the left, with a byte each for red, green and blue.
pub struct Pixels {
    pub size: Size,
    pub rgb: Vec<u8>,
}

impl Pixels {
    /// From 1 to 4 `channels`: grey or RGB, and then perhaps alpha, which is laid over white.
    pub(crate) fn from_samples(size: Size, channels: usize, samples: Vec<u8>) -> Self {
        fn convert<const N: usize>(samples: &[u8], pixel: impl Fn([u8; N]) -> [u8; CHANNELS]) -> Vec<u8> {
            samples.as_chunks().0.iter().copied().map(pixel).collect::<Vec<_>>().into_flattened()
        }
        assert_eq!(samples.len(), size.area() * channels);
        let rgb = match channels {
            1 => convert(&samples, |[grey]| [grey; CHANNELS]),
            2 => convert(&samples, |[grey, alpha]| [over_white(grey, alpha); CHANNELS]),
            3 => samples,
            _ => convert(&samples, |[red, green, blue, alpha]| [red, green, blue].map(|own| over_white(own, alpha))),
        };
        Self { size, rgb }
    }

    pub(crate) fn row_bytes(&self) -> usize {
        self.size.width * CHANNELS
    }

    /// The square with this `side` that is in this `row` and `column` of such squares.
    pub(crate) fn tile(&self, row: usize, column: usize, side: usize) -> Self {
        let rows = self.rgb.chunks_exact(self.row_bytes()).skip(row * side).take(side);
        let parts: Vec<&[u8]> = rows.map(|row| &row[column * side * CHANNELS..][..side * CHANNELS]).collect();
        Self { size: Size::square(side), rgb: parts.concat() }
    }
}

fn over_white(colour: u8, alpha: u8) -> u8 {
    let (colour, alpha) = (u16::from(colour), u16::from(alpha));
    ((colour * alpha + 255 * (255 - alpha) + 127) / 255) as u8
}
