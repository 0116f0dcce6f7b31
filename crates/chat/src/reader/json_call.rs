//! `{"name": …, "arguments": …}`, tagged or bare. The arguments pass through as the model wrote them.

use std::sync::Arc;

use super::call::{CallParser, Found, Progress};
use super::text::push_escaped;
use crate::Tool;

#[derive(Default)]
pub(super) struct JsonCall {
    /// With no tag to mark it, an object is a call only if it names one of these.
    only: Option<Arc<[Tool]>>,
    /// Whether the bracket that opens a list of calls may still come.
    opens_list: bool,
    depth: usize,
    in_string: bool,
    escaped: bool,
    /// The key of the outer object whose value is being read.
    key: Option<String>,
    /// What has been read of the current key or value and not yet passed on.
    field: String,
    /// Arguments that came before the name.
    early_arguments: String,
    named: bool,
    has_arguments: bool,
    streaming: bool,
    whole: bool,
}

impl JsonCall {
    pub(super) fn bare(tools: Arc<[Tool]>) -> Self {
        Self { only: Some(tools), ..Self::default() }
    }

    pub(super) fn first_of_list() -> Self {
        Self { opens_list: true, ..Self::default() }
    }

    fn in_arguments(&self) -> bool {
        matches!(self.key.as_deref(), Some("arguments" | "parameters"))
    }

    fn read_in_string(&mut self, character: char) {
        // Models write raw line breaks in strings, which JSON forbids.
        if character < ' ' && !self.escaped {
            push_escaped(&mut self.field, character.encode_utf8(&mut [0; 4]));
        } else {
            self.field.push(character);
        }
        self.in_string = self.escaped || character != '"';
        self.escaped = !self.escaped && character == '\\';
    }

    /// Whether the call goes on.
    fn read_structure(&mut self, character: char, found: &mut Found) -> bool {
        match (character, self.depth) {
            (_, 0 | 1) if character.is_whitespace() => {}
            ('{', 0) => self.depth = 1,
            (':', 1) => {
                self.key = serde_json::from_str(&std::mem::take(&mut self.field)).ok();
                let is_known = self.in_arguments() || matches!(self.key.as_deref(), Some("name" | "type"));
                return self.named || self.only.is_none() || is_known;
            }
            (',', 1) => return self.end_field(found),
            ('}', 1) => {
                self.end_object(found);
                return false;
            }
            _ => {
                self.streaming |= self.named && self.in_arguments() && self.depth == 1 && character == '{';
                self.in_string = character == '"';
                self.field.push(character);
                match character {
                    '{' | '[' => self.depth += 1,
                    '}' | ']' if self.depth > 1 => self.depth -= 1,
                    _ => {}
                }
            }
        }
        true
    }

    fn end_field(&mut self, found: &mut Found) -> bool {
        let value = std::mem::take(&mut self.field);
        if self.in_arguments() && value != "null" {
            // Some models write the object inside a string.
            let arguments = serde_json::from_str::<String>(&value).ok().filter(|_| !self.streaming).unwrap_or(value);
            self.has_arguments |= self.streaming || !arguments.is_empty();
            (if self.named { &mut found.arguments } else { &mut self.early_arguments }).push_str(&arguments);
        } else if self.key.as_deref() == Some("name") && !self.named {
            let is_offered = |name: &String| self.only.iter().all(|tools| tools.iter().any(|tool| tool.name == *name));
            let name = serde_json::from_str::<String>(&value).ok().filter(|name| !name.trim().is_empty());
            let Some(name) = name.filter(is_offered) else { return false };
            self.named = true;
            found.name = Some(name);
            found.arguments.push_str(&std::mem::take(&mut self.early_arguments));
        }
        (self.key, self.streaming) = (None, false);
        true
    }

    fn end_object(&mut self, found: &mut Found) {
        self.whole = self.end_field(found) && self.named;
        if self.whole && !self.has_arguments {
            found.arguments.push_str("{}");
        }
    }
}

impl CallParser for JsonCall {
    fn step(&mut self, text: &mut &str, found: &mut Found) -> Progress {
        let Some(character) = text.chars().next() else { return Progress::NeedsMore };
        if self.depth == 0 && character == '[' && std::mem::take(&mut self.opens_list) {
            *text = &text[1..];
            return Progress::Moved;
        }
        let is_no_object = self.depth == 0 && character != '{' && !character.is_whitespace();
        // The closing tag, with a brace left out.
        if is_no_object || (character == '<' && !self.in_string) {
            if self.depth == 1 {
                self.end_object(found);
            }
            return Progress::Ended;
        }
        *text = &text[character.len_utf8()..];
        if self.in_string {
            self.read_in_string(character);
        } else if !self.read_structure(character, found) {
            return Progress::Ended;
        }
        if self.streaming {
            found.arguments.push_str(&self.field);
            self.field.clear();
            self.whole = self.depth == 1;
        }
        Progress::Moved
    }

    fn cut_off(&mut self, _rest: &str, found: &mut Found) {
        if self.in_arguments() {
            found.arguments.push_str(&self.field);
        }
    }

    fn is_whole(&self) -> bool {
        self.whole
    }
}
