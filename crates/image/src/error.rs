//! Why an image cannot be used.

use crate::{MAX_FILE_BYTES, MAX_PIXELS, MAX_SIDE, Size};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an image cannot be used. The caller knows which image it is, and puts that before the message.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("no URL is fetched and no path is opened; send the image's bytes, as in data:image/png;base64,...")]
    NotData,
    #[error("the image is not valid base64")]
    Base64,
    /// With what the file seems to be.
    #[error("the file is {0}; send a PNG, JPEG, WebP or GIF")]
    Format(&'static str),
    #[error("the {format} is damaged, or of a kind that is not supported: {cause}")]
    Damaged { format: &'static str, cause: String },
    #[error("the file is over the limit of {} MiB", MAX_FILE_BYTES >> 20)]
    TooManyBytes,
    #[error("the image is {0}, and the limits are {MAX_PIXELS} pixels in all and {MAX_SIDE} a side")]
    TooManyPixels(Size),
    #[error("the image is {size}, and this model takes none with one side over {most} times the other")]
    TooNarrow { size: Size, most: usize },
    #[error("the image is {size}, and may not be shrunk to the {shrunk} that this model takes")]
    Oversized { size: Size, shrunk: Size },
}
