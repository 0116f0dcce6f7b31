//! What becomes of one image.

use crate::resample::{Filter, resize};
use crate::{Image, Pixels, Result, Size};

/// How an image becomes pictures, each of which is one input of a tower. Equal files and layouts give equal pictures.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Layout {
    pub(crate) filter: Filter,
    /// The sizes that the image takes, one after another. There is at least one.
    pub(crate) resizes: Vec<Size>,
    /// If it is then cut into squares: their side. The whole image, shrunk to one more square, follows them.
    pub(crate) tile_side: Option<usize>,
}

impl Layout {
    pub(crate) fn resized(&self) -> Size {
        self.resizes[self.resizes.len() - 1]
    }

    /// The rows and columns of tiles, if the image is cut.
    pub fn tiles(&self) -> Option<(usize, usize)> {
        self.tile_side.map(|side| (self.resized().height / side, self.resized().width / side))
    }

    /// Those of the [pictures](Self::pictures).
    pub fn sizes(&self) -> Vec<Size> {
        match self.tile_side.zip(self.tiles()) {
            Some((side, (rows, columns))) => vec![Size::square(side); rows * columns + 1],
            None => vec![self.resized()],
        }
    }

    /// The pixels of all the pictures.
    pub fn area(&self) -> usize {
        self.sizes().into_iter().map(Size::area).sum()
    }

    /// Decodes and resizes `image`, on rayon's threads. Any tiles come first, in reading order.
    pub fn pictures(&self, image: &Image) -> Result<Vec<Pixels>> {
        let whole = self.resizes.iter().fold(image.decode()?, |pixels, &size| resize(pixels, size, self.filter));
        let Some((side, (rows, columns))) = self.tile_side.zip(self.tiles()) else { return Ok(vec![whole]) };
        let mut pictures: Vec<Pixels> =
            (0..rows * columns).map(|index| whole.tile(index / columns, index % columns, side)).collect();
        pictures.push(resize(whole, Size::square(side), self.filter));
        Ok(pictures)
    }
}
