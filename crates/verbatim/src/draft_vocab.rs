//! Draft vocabularies: the tokens that a drafter scores, as a JSON file.

use std::cmp::Reverse;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use verbatim_checkpoint::{Config, ModelFiles, TextFile};

use crate::digest;

const VERSION: u32 = 1;

#[derive(Serialize)]
pub struct DraftVocabulary {
    verbatim_draft_vocab: u32,
    /// Of `tokenizer.json`, as [`digest::of_text`] reads it.
    tokenizer_sha256: String,
    /// Of the tokens, as little-endian u32.
    pub sha256: String,
    /// In ascending order.
    pub tokens: Vec<u32>,
}

impl DraftVocabulary {
    /// The `size` tokens with the largest `counts`. Ties go to the lower id, which in a
    /// byte-pair vocabulary is the commoner token.
    pub fn of_commonest(counts: &[u64], size: usize, files: &ModelFiles) -> Result<Self> {
        let mut tokens: Vec<u32> = (0..counts.len() as u32).collect();
        tokens.sort_by_key(|&token| Reverse(counts[token as usize]));
        tokens.truncate(size);
        tokens.sort_unstable();
        Ok(Self {
            verbatim_draft_vocab: VERSION,
            tokenizer_sha256: tokenizer_hash(files)?,
            sha256: hash(&tokens),
            tokens,
        })
    }

    fn parse(text: &TextFile, files: &ModelFiles, vocabulary: usize) -> Result<Self> {
        let fields = Config::parse(text)?;
        let version: u32 =
            fields.optional("verbatim_draft_vocab")?.context("`verbatim draft-vocab` did not write it")?;
        ensure!(version == VERSION, "it has version {version}, and this Verbatim reads version {VERSION}");
        let file = Self {
            verbatim_draft_vocab: version,
            tokenizer_sha256: fields.get("tokenizer_sha256")?,
            sha256: fields.get("sha256")?,
            tokens: fields.get("tokens")?,
        };
        ensure!(file.sha256 == hash(&file.tokens), "its tokens do not have the SHA-256 that it records");
        ensure!(file.tokenizer_sha256 == tokenizer_hash(files)?, "it was built with another tokenizer");
        let fits = file.tokens.last().is_some_and(|&last| (last as usize) < vocabulary);
        ensure!(fits && file.tokens.is_sorted_by(|a, b| a < b), "its tokens are not ascending ids below {vocabulary}");
        Ok(file)
    }
}

/// The tokens in the file at `path`, checked against the model's tokenizer.
pub fn read(path: &Path, files: &ModelFiles, vocabulary: usize) -> Result<Arc<[u32]>> {
    let file = DraftVocabulary::parse(&TextFile::read(path)?, files, vocabulary);
    Ok(file.with_context(|| format!("cannot use the draft vocabulary {}", path.display()))?.tokens.into())
}

fn hash(tokens: &[u32]) -> String {
    digest::sha256(tokens.iter().map(|token| token.to_le_bytes()))
}

fn tokenizer_hash(files: &ModelFiles) -> Result<String> {
    Ok(digest::of_text(&*files.text("tokenizer.json")?.context("the model has no tokenizer.json")?))
}
