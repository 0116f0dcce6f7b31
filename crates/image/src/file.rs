//! An image file, and its form in JSON.

use std::fmt;
use std::sync::Arc;

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use sha2::{Digest, Sha256};

use crate::decode::{Format, Header};
use crate::{Error, Pixels, Result, Size};

/// A little more than the 9248 x 6936 of a 64-megapixel camera. Decoding takes up to about 10 bytes for each.
pub const MAX_PIXELS: usize = 1 << 26;
/// The most that JPEG and GIF can state.
pub const MAX_SIDE: usize = 65_535;
pub const MAX_FILE_BYTES: usize = 256 << 20;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// A PNG, JPEG, WebP or GIF file whose header is sound and within the limits. Clones share its bytes, and two are equal
/// if their bytes are. In JSON it is a `data:` URL.
#[derive(Clone)]
pub struct Image {
    bytes: Arc<Vec<u8>>,
    digest: [u8; 32],
    format: Format,
    header: Header,
    name: Option<Arc<str>>,
}

impl Image {
    /// Takes the bytes of a file, and reads only its header.
    pub fn new(bytes: impl Into<Vec<u8>>) -> Result<Self> {
        let bytes = bytes.into();
        if bytes.len() > MAX_FILE_BYTES {
            return Err(Error::TooManyBytes);
        }
        let format = Format::of(&bytes)?;
        let header = format.header(&bytes)?;
        Ok(Self { digest: Sha256::digest(&bytes).into(), bytes: Arc::new(bytes), format, header, name: None })
    }

    /// Takes `data:TYPE;base64,DATA`, whatever type it names. No other kind of URL is opened.
    pub fn from_data_url(url: &str) -> Result<Self> {
        Self::from_base64(after_data_prefix(url).ok_or(Error::NotData)?)
    }

    /// Takes base64 in either alphabet, with or without padding, line breaks and the start of a `data:` URL.
    pub fn from_base64(text: &str) -> Result<Self> {
        let text = after_data_prefix(text).unwrap_or(text);
        let tidied = || -> Vec<u8> {
            let standard = |byte| match byte {
                b'-' => b'+',
                b'_' => b'/',
                other => other,
            };
            text.bytes().filter(|byte| !byte.is_ascii_whitespace()).map(standard).collect()
        };
        Self::new(BASE64.decode(text).or_else(|_| BASE64.decode(tidied())).map_err(|_| Error::Base64)?)
    }

    /// The same image, which later errors call `name`: a path, say, or its place in a request.
    #[must_use]
    pub fn named(self, name: &str) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    /// As it is displayed, after any EXIF orientation.
    pub fn size(&self) -> Size {
        self.header.orientation.displayed_size(self.header.stored_size)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The SHA-256 of the file.
    pub fn digest(&self) -> [u8; 32] {
        self.digest
    }

    /// The image as it is displayed on white.
    pub fn decode(&self) -> Result<Pixels> {
        Ok(self.header.orientation.apply(self.format.decode(&self.bytes, self.header.stored_size)?))
    }

    pub fn to_data_url(&self) -> String {
        let mut url = format!("data:{};base64,", self.format.media_type());
        BASE64.encode_string(self.bytes(), &mut url);
        url
    }
}

fn after_data_prefix(url: &str) -> Option<&str> {
    let (scheme, rest) = url.trim_start().split_at_checked("data:".len())?;
    Some(scheme.eq_ignore_ascii_case("data:").then_some(rest)?.split_once(',')?.1)
}

impl PartialEq for Image {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}

impl Eq for Image {}

impl fmt::Debug for Image {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Image({} {}, {} bytes)", self.size(), self.format.name(), self.bytes.len())
    }
}

impl Serialize for Image {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.to_data_url())
    }
}

impl<'a> Deserialize<'a> for Image {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_data_url(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}
