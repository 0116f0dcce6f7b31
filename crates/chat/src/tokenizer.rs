//! Text to ids through the checkpoint's tokenizer, and ids to bytes through a table.

use std::cell::Cell;
use std::collections::HashMap;
use std::ops::Range;

use tokenizers::{Model, OffsetReferential, OffsetType, PreTokenizer};

use crate::{Error, Result};

/// Stands inside a control token's text to keep it from being read as that token, and is removed before the text is
/// split into words. Two in a row stand for the character itself, which Unicode reserves for internal use.
pub(crate) const GUARD: char = '\u{FDD0}';

/// Longer texts are first counted in slices of this size.
const SLICE_BYTES: usize = 1 << 18;

pub(crate) struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// For each id of the model's vocabulary; empty where the tokenizer has no such token.
    bytes: Vec<Box<[u8]>>,
    special: Vec<bool>,
    /// Texts that only the template may turn into tokens, sorted, and the characters that they begin with.
    control: Vec<String>,
    control_starts: Vec<char>,
    /// What the tokenizer puts before raw text.
    first_token: Option<u32>,
}

impl Tokenizer {
    /// Added tokens that `template` prints count as control tokens.
    pub(crate) fn new(inner: tokenizers::Tokenizer, vocabulary: usize, template: &str) -> Self {
        let mut bytes = token_bytes(&inner, vocabulary);
        let mut special = vec![false; vocabulary];
        let mut control = Vec::new();
        for (id, token) in inner.get_added_tokens_decoder() {
            let is_tag = token.content.starts_with(['<', '[']) && token.content.ends_with(['>', ']']);
            if (id as usize) < vocabulary {
                special[id as usize] = token.special;
                bytes[id as usize] = token.content.as_bytes().into();
            }
            if token.content.chars().nth(1).is_some() && (token.special || is_tag && template.contains(&token.content))
            {
                control.push(token.content);
            }
        }
        control.sort_unstable();
        let mut control_starts: Vec<char> = control.iter().filter_map(|text| text.chars().next()).collect();
        control_starts.dedup();
        let first_token = inner.encode_fast("", true).ok().and_then(|empty| empty.get_ids().first().copied());
        Self { inner, bytes, special, control, control_starts, first_token }
    }

    pub(crate) fn vocabulary(&self) -> usize {
        self.bytes.len()
    }

    pub(crate) fn id(&self, text: &str) -> Option<u32> {
        self.inner.token_to_id(text)
    }

    pub(crate) fn bytes(&self, token: u32) -> &[u8] {
        self.bytes.get(token as usize).map_or(&[], |bytes| bytes)
    }

    pub(crate) fn is_special(&self, token: u32) -> bool {
        self.special.get(token as usize).is_some_and(|&special| special)
    }

    /// Raw text. With `add_special`, it begins with the tokenizer's start token once, whether or not the text has it.
    pub(crate) fn encode(&self, text: &str, add_special: bool) -> Result<Vec<u32>> {
        let mut ids = self.inner.encode_fast(text, add_special).map_err(tokenize_error)?.get_ids().to_vec();
        if add_special && self.first_token.is_some_and(|first| ids.starts_with(&[first, first])) {
            ids.remove(0);
        }
        Ok(ids)
    }

    /// The tokens of raw text with nothing added, and the offset in characters at which each begins.
    pub(crate) fn locate(&self, text: &str) -> Result<(Vec<u32>, Vec<usize>)> {
        let encoding = self.inner.encode_char_offsets(text, false).map_err(tokenize_error)?;
        // Some tokenizers leave a token's leading space out of its span, so it begins where the one before it ended.
        let mut covered = 0;
        let starts = encoding.get_offsets().iter().map(|&(start, end)| {
            let start = start.min(covered);
            covered = covered.max(end);
            start
        });
        Ok((encoding.get_ids().to_vec(), starts.collect()))
    }

    /// Refuses a text that is far over `limit` tokens, before it costs a hundred times its size in memory.
    pub(crate) fn check_length(&self, text: &str, limit: usize) -> Result<()> {
        let (mut read, mut tokens) = (0, 0);
        // Prompts that are likely to fit are not read twice.
        while text.len() / 16 > limit && text.len() - read > SLICE_BYTES {
            let end = text.floor_char_boundary(read + SLICE_BYTES);
            tokens += self.encode(&text[read..end], false)?.len();
            read = end;
            if tokens / 2 > limit {
                return Err(Error::TooLong { tokens: tokens * text.len() / read });
            }
        }
        Ok(())
    }

    pub(crate) fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.inner.decode(tokens, false).map_err(tokenize_error)
    }

    /// Makes `text` safe to pass through a template to [`encode_guarded`](Self::encode_guarded). Control tokens for
    /// which `acts` holds are left to act.
    pub(crate) fn guard(&self, text: &str, acts: &dyn Fn(&str) -> bool) -> String {
        self.guard_part(text, 0..text.len(), acts)
    }

    /// The same for a part of `text`. A template may put the parts together, so a control token may end after this one.
    pub(crate) fn guard_part(&self, text: &str, part: Range<usize>, acts: &dyn Fn(&str) -> bool) -> String {
        let (mut guarded, text) = (String::with_capacity(part.len()), &text[part.start..]);
        for (at, character) in text[..part.len()].char_indices() {
            guarded.push(character);
            if character == GUARD || self.control_at(&text[at..], character).is_some_and(|control| !acts(control)) {
                guarded.push(GUARD);
            }
        }
        guarded
    }

    pub(crate) fn holds_control(&self, text: &str) -> bool {
        text.char_indices().any(|(at, character)| self.control_at(&text[at..], character).is_some())
    }

    /// The shortest control token that `text` begins with.
    fn control_at(&self, text: &str, first: char) -> Option<&str> {
        if !self.control_starts.contains(&first) {
            return None;
        }
        let mut candidates = &self.control[..];
        for (at, byte) in text.bytes().enumerate() {
            let from = candidates.partition_point(|control| control.as_bytes()[at] < byte);
            let to = candidates.partition_point(|control| control.as_bytes()[at] <= byte);
            candidates = &candidates[from..to];
            if candidates.first()?.len() == at + 1 {
                return Some(&candidates[0]);
            }
        }
        None
    }

    /// A rendered prompt, with nothing added: the tokenizer's own stages, with the guards removed after the first.
    pub(crate) fn encode_guarded(&self, text: &str) -> Result<Vec<u32>> {
        let mut pieces = self.inner.get_added_vocabulary().extract_and_normalize(self.inner.get_normalizer(), text);
        if text.contains(GUARD) {
            let remove_guards = |piece: &mut tokenizers::NormalizedString| {
                piece.filter(unguarded());
                Ok(())
            };
            pieces.normalize(remove_guards).map_err(tokenize_error)?;
        }
        if let Some(pre_tokenizer) = self.inner.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut pieces).map_err(tokenize_error)?;
        }
        pieces.tokenize(|word| self.inner.get_model().tokenize(word.get())).map_err(tokenize_error)?;
        let words = pieces.get_splits(OffsetReferential::Normalized, OffsetType::None);
        Ok(words.into_iter().filter_map(|(_, _, tokens)| tokens.as_ref()).flatten().map(|token| token.id).collect())
    }
}

/// A filter over a text's characters, in order, that undoes [`Tokenizer::guard`].
pub(crate) fn unguarded() -> impl Fn(char) -> bool {
    let after_guard = Cell::new(false);
    move |character| {
        after_guard.set(character == GUARD && !after_guard.get());
        !after_guard.get()
    }
}

fn tokenize_error(error: tokenizers::Error) -> Error {
    Error::Tokenize(error.to_string())
}

/// The bytes of the model's own tokens, which are spelled either in GPT-2's byte alphabet or as SentencePiece does.
fn token_bytes(tokenizer: &tokenizers::Tokenizer, vocabulary: usize) -> Vec<Box<[u8]>> {
    let byte_level = serde_json::to_string(&tokenizer.get_decoder()).is_ok_and(|json| json.contains("\"ByteLevel\""));
    let alphabet = byte_alphabet();
    let spell = |text: String| -> Box<[u8]> {
        if byte_level {
            let bytes: Option<Box<[u8]>> = text.chars().map(|letter| alphabet.get(&letter).copied()).collect();
            return bytes.unwrap_or_else(|| text.as_bytes().into());
        }
        let hex = text.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
        match hex.and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
            Some(byte) => [byte].into(),
            None => text.replace('▁', " ").as_bytes().into(),
        }
    };
    (0..vocabulary as u32).map(|id| tokenizer.get_model().id_to_token(id).map(spell).unwrap_or_default()).collect()
}

/// Printable Latin-1 bytes stand for themselves, and the others, in order, are the characters from U+0100 on.
fn byte_alphabet() -> HashMap<char, u8> {
    let (printable, others): (Vec<u8>, Vec<u8>) =
        (0..=u8::MAX).partition(|byte| matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..=0xFF));
    printable.into_iter().map(|byte| (char::from(byte), byte)).chain(('\u{100}'..).zip(others)).collect()
}
