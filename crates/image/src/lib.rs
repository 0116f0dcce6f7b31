//! From an image file to the pixels that a vision tower takes, with the same bytes on every machine.
//!
//! An [`Image`] is a file whose header has been checked. From its size alone, a model's [`Preprocessor`] gives a
//! [`Layout`], which says how many tokens the image takes. Only [`Layout::pictures`] decodes it. This crate knows no
//! tokens and no engine.

mod decode;
mod error;
mod file;
mod layout;
mod orientation;
mod pixels;
mod preprocessor;
mod resample;
mod sizing;

pub use self::error::{Error, Result};
pub use self::file::{Image, MAX_FILE_BYTES, MAX_PIXELS, MAX_SIDE};
pub use self::layout::Layout;
pub use self::pixels::{Pixels, Size};
pub use self::preprocessor::{Detail, Family, Preprocessor};

/// Names the decoders and the resampler, in fingerprints. It rises if any file would get other pixels.
pub const REVISION: u32 = 1;
