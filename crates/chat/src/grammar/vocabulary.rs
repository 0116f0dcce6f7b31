//! The tokens as grammars see them.

use std::sync::Arc;

use llguidance::toktrie::{TokRxInfo, TokTrie, TokenizerEnv};

use crate::tokenizer::Tokenizer;
use crate::{Chat, Error, Result};

pub(super) struct Vocabulary {
    pub(super) tokenizer: Arc<Tokenizer>,
    pub(super) trie: TokTrie,
    pub(super) all_but_end: Arc<[u32]>,
    pub(super) line_breaks: Vec<u32>,
    /// What opens reasoning. Empty unless the template has reasoning, and the marker begins with a token of its own.
    pub(super) opening: Vec<u32>,
    pub(super) reasoning_close: &'static str,
    /// What ends reasoning when its budget is spent. Never empty.
    pub(super) closing: Vec<u32>,
}

impl Vocabulary {
    pub(super) fn new(chat: &Chat) -> Result<Self> {
        let tokenizer = chat.tokenizer.clone().ok_or(Error::NoTokenizer)?;
        let (size, end_tokens) = (tokenizer.vocabulary() as u32, chat.end_tokens());
        let &first_end = end_tokens.first().ok_or(Error::Format("the model names no end token".into()))?;
        let word = |token: u32| match chat.is_visible(token) && !end_tokens.contains(&token) {
            true => tokenizer.bytes(token).to_vec(),
            false => [&[TokTrie::SPECIAL_TOKEN_MARKER], tokenizer.bytes(token)].concat(),
        };
        let words: Vec<Vec<u8>> = (0..size).map(word).collect();
        let mut all_but_end = vec![u32::MAX; words.len().div_ceil(32)];
        end_tokens.iter().for_each(|&token| all_but_end[token as usize / 32] &= !(1 << (token % 32)));
        let mut vocabulary = Self {
            trie: TokTrie::from(&TokRxInfo::new(size, first_end), &words).with_eos_tokens(end_tokens),
            all_but_end: all_but_end.into(),
            line_breaks: (0..size).filter(|&token| matches!(tokenizer.bytes(token), b"\n" | b"\n\n")).collect(),
            opening: Vec::new(),
            reasoning_close: chat.dialect.reasoning.close,
            closing: Vec::new(),
            tokenizer,
        };
        let opener = vocabulary.tokenizer.id(chat.dialect.reasoning_opener());
        let opening = vocabulary.tokenize(chat.dialect.reasoning.open);
        // In Harmony every header begins with that token.
        if chat.dialect.reasons && !chat.dialect.is_harmony() && opening.first() == opener.as_ref() {
            vocabulary.opening = opening;
        }
        vocabulary.closing = vocabulary.tokenize(&format!("\n{}", vocabulary.reasoning_close));
        if vocabulary.closing.is_empty() {
            return Err(Error::Format("the tokenizer cannot spell ASCII text".into()));
        }
        Ok(vocabulary)
    }
}

impl TokenizerEnv for Vocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// The tokenizer's own cut where it spells exactly these bytes, which it may not for a fragment.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        let spells = |tokens: &Vec<u32>| tokens.iter().flat_map(|&token| self.trie.token(token)).eq(bytes);
        let own = std::str::from_utf8(bytes).ok().and_then(|text| self.tokenizer.encode(text, false).ok());
        own.filter(spells).unwrap_or_else(|| self.trie.greedy_tokenize(bytes))
    }
}
