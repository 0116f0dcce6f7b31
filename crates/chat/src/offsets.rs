//! Where tokens stand in their text. An offset counts characters, and is that of the character which holds the token's
//! first byte. A token that prints nothing has the offset of the text that follows it.

use crate::Chat;
use crate::reader::Utf8;

/// Follows the tokens of a completion, as a [`Reader`](crate::Reader) prints them.
#[derive(Debug, Clone)]
pub struct TextOffsets {
    characters: usize,
    show_special: bool,
    utf8: Utf8,
}

impl TextOffsets {
    /// For a text that comes after `start` characters.
    pub fn new(start: usize, show_special: bool) -> Self {
        Self { characters: start, show_special, utf8: Utf8::default() }
    }

    /// The offset of the next token. Those of a stop string lie at or past the end of the text, which it is cut from.
    pub fn push(&mut self, chat: &Chat, token: u32) -> usize {
        let bytes = chat.token_bytes(token);
        let Some((&first, rest)) = bytes.split_first().filter(|_| self.show_special || chat.is_visible(token)) else {
            return self.characters;
        };
        let mut text = String::new();
        self.utf8.push(&[first], &mut text);
        let offset = self.characters + text.chars().count() - usize::from(!self.utf8.is_inside_character());
        self.utf8.push(rest, &mut text);
        self.characters += text.chars().count();
        offset
    }
}

impl Chat {
    /// The offsets in `text` of `tokens`, which [`encode_with`](Self::encode_with) made from it.
    pub fn text_offsets(&self, text: &str, tokens: &[u32]) -> Vec<usize> {
        let (own_tokens, starts) = self.tokenizer().and_then(|tokenizer| tokenizer.locate(text)).unwrap_or_default();
        let added = tokens.len().saturating_sub(own_tokens.len());
        let added_before = (0..added).find(|&count| tokens[count..].starts_with(&own_tokens)).unwrap_or(added);
        let mut offsets = [vec![0; added_before], starts].concat();
        offsets.resize(tokens.len(), text.chars().count());
        offsets
    }

    /// The text that [`decode`](Self::decode) gives, and the offset of each token in it.
    pub fn decode_with_offsets(&self, tokens: &[u32]) -> (String, Vec<usize>) {
        let text = self.decode(tokens);
        let length = text.chars().count();
        let dropped = tokens.first().map_or(0, |&first| self.dropped_spaces(first));
        let mut counter = TextOffsets::new(0, true);
        let offsets = tokens.iter().map(|&token| counter.push(self, token).saturating_sub(dropped).min(length));
        (text, offsets.collect())
    }
}
