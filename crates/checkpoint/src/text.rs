//! Text files, as editors and shells save them.

use std::borrow::Cow;
use std::fs;
use std::path::{Path, PathBuf};

use crate::error::At;
use crate::{Error, Result};

/// How the stand-in begins that a clone without Git LFS has in place of a large file.
pub(crate) const LFS_START: &str = "version https://git-lfs";
pub(crate) const LFS_ADVICE: &str = "a Git LFS pointer, not the file itself: run `git lfs pull`";

/// The text of `bytes`, which are UTF-8 unless a byte-order mark says UTF-16. The mark is no part of the text.
/// `None` if they are not valid.
pub fn decode_text(bytes: &[u8]) -> Option<Cow<'_, str>> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    (!is_malformed).then_some(text)
}

/// A file's text, with the path that errors name it by.
#[derive(Debug, Clone)]
pub struct TextFile {
    pub path: PathBuf,
    pub text: String,
}

impl TextFile {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = fs::read(path).at(path)?;
        let text = decode_text(&bytes).ok_or_else(|| Error::file(path, "it is not UTF-8 text"))?;
        Ok(Self { path: path.to_owned(), text: text.into_owned() })
    }
}
