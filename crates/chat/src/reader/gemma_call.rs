//! `call:NAME{key:value}`: JSON with bare keys, and with raw strings between quote tokens.

use super::call::{CallParser, Found, Progress, read_name};
use super::text::{Prefix, find_marker, literal, prefix, push_escaped, push_quoted};
use crate::dialect::GEMMA_QUOTE;

#[derive(Default)]
pub(super) struct GemmaCall {
    named: bool,
    /// The brackets that are open.
    open: Vec<char>,
    in_string: bool,
    in_key: bool,
    /// A bare key or value.
    word: String,
}

impl GemmaCall {
    fn string(&mut self, text: &mut &str, found: &mut Found) -> Progress {
        let (end, quote) = find_marker(text, &[GEMMA_QUOTE]);
        push_escaped(&mut found.arguments, &text[..end]);
        *text = &text[end..];
        if quote.is_none() {
            return Progress::NeedsMore;
        }
        self.quote(text, found)
    }

    fn quote(&mut self, text: &mut &str, found: &mut Found) -> Progress {
        *text = &text[GEMMA_QUOTE.len()..];
        self.in_string = !self.in_string;
        found.arguments.push('"');
        Progress::Moved
    }

    fn end_word(&mut self, found: &mut Found) {
        let word = std::mem::take(&mut self.word);
        match literal(&word).filter(|&(_, kind)| !self.in_key || kind == "string") {
            Some((json, _)) => found.arguments.push_str(json),
            None if word.trim().is_empty() => {}
            None => push_quoted(&mut found.arguments, word.trim()),
        }
    }

    fn structure(&mut self, character: char, found: &mut Found) {
        if !(matches!(character, '{' | '[' | '}' | ']' | ',') || (character == ':' && self.in_key)) {
            return self.word.push(character);
        }
        self.end_word(found);
        found.arguments.push(character);
        match character {
            '{' | '[' => self.open.push(character),
            '}' | ']' => _ = self.open.pop(),
            _ => found.arguments.push(' '),
        }
        self.in_key = matches!(character, '{' | ',') && self.open.last() == Some(&'{');
    }
}

impl CallParser for GemmaCall {
    fn step(&mut self, text: &mut &str, found: &mut Found) -> Progress {
        if !self.named {
            match read_name(text, "call:", '{') {
                Ok(name) => found.name = Some(name.to_owned()),
                Err(progress) => return progress,
            }
            self.named = true;
            self.structure('{', found);
        }
        if self.in_string {
            return self.string(text, found);
        }
        match (prefix(text, GEMMA_QUOTE), prefix(text, "<tool_call|>")) {
            (Prefix::Found(_), _) => return self.quote(text, found),
            (_, Prefix::Found(_)) => {
                self.end_word(found);
                return Progress::Ended;
            }
            (Prefix::Absent, Prefix::Absent) => {}
            _ => return Progress::NeedsMore,
        }
        let mut characters = text.chars();
        characters.next().into_iter().for_each(|character| self.structure(character, found));
        *text = characters.as_str();
        if self.open.is_empty() { Progress::Ended } else { Progress::Moved }
    }

    fn cut_off(&mut self, rest: &str, found: &mut Found) {
        push_escaped(&mut found.arguments, if self.in_string { rest } else { &self.word });
    }

    fn is_whole(&self) -> bool {
        self.named && self.open.is_empty()
    }
}
