//! The size to which each family brings an image. The publishers compute it in f64, where a quotient may fall just
//! short of a whole number, so each formula here has their operations in their order.
//!
//! `side` is that of the square of pixels which one token stands for.

use crate::Size;

/// SmolVLM's first resize goes no further, whatever its settings say.
const MAX_TILED_SIDE: usize = 4096;

fn each_side(size: Size, change: impl Fn(f64) -> usize) -> Size {
    Size::new(change(size.width as f64), change(size.height as f64))
}

/// Applies a rule that is written for images at least as wide as they are high. It is given the long side, and a
/// function from any long side to the short one that keeps the aspect.
fn long_side_first(size: Size, rule: impl Fn(usize, &dyn Fn(usize) -> usize) -> Size) -> Size {
    let aspect = size.width as f64 / size.height as f64;
    if size.width >= size.height {
        rule(size.width, &|long| (long as f64 / aspect) as usize)
    } else {
        rule(size.height, &|long| (long as f64 * aspect) as usize).transposed()
    }
}

/// Qwen: the nearest multiples of `side`, unless their area is out of bounds. With it, whether the image was too large.
pub(crate) fn within_areas(size: Size, side: usize, least: usize, most: usize) -> (Size, bool) {
    let (unit, area) = (side as f64, size.area() as f64);
    let nearest = each_side(size, |length| (length / unit).round_ties_even() as usize * side);
    if nearest.area() > most {
        let excess = (area / most as f64).sqrt();
        (each_side(size, |length| ((length / excess / unit) as usize).max(1) * side), true)
    } else if nearest.area() < least {
        let growth = (least as f64 / area).sqrt();
        (each_side(size, |length| (length * growth / unit).ceil() as usize * side), false)
    } else {
        (nearest, false)
    }
}

/// Gemma: the largest multiples of `side` with about the same aspect and at most this many `tokens`.
pub(crate) fn filling_tokens(size: Size, side: usize, tokens: usize) -> Size {
    let scale = ((tokens * side * side) as f64 / size.area() as f64).sqrt();
    match each_side(size, |length| (scale * length / side as f64) as usize * side) {
        Size { width: 0, height: 0 } => Size::square(side),
        Size { height: 0, .. } => Size::new((size.width / size.height).min(tokens) * side, side),
        Size { width: 0, .. } => Size::new(side, (size.height / size.width).min(tokens) * side),
        floored => floored,
    }
}

/// SmolVLM's first resize: the long side becomes `long`, and the short one even.
pub(crate) fn with_long_side(size: Size, long: usize) -> Size {
    let scaled = long_side_first(size, |_, short| Size::new(long, short(long).next_multiple_of(2).max(1)));
    if long <= MAX_TILED_SIDE {
        return scaled;
    }
    long_side_first(scaled, |_, short| Size::new(MAX_TILED_SIDE, short(MAX_TILED_SIDE).max(1)))
}

/// SmolVLM's second: each side is stretched to whole tiles.
pub(crate) fn in_whole_tiles(size: Size, tile_side: usize) -> Size {
    long_side_first(size, |long, short| {
        let long = long.next_multiple_of(tile_side);
        Size::new(long, short(long).max(1).next_multiple_of(tile_side))
    })
}
