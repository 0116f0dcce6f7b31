//! Calls whose name is outside their JSON: Mistral's `NAME[ARGS]{…}`, and the body of one of Harmony's. The arguments
//! pass through as the model wrote them.

use super::call::{CallParser, Found, MAX_NAME_BYTES, Progress};
use super::text::{Prefix, find_marker, prefix, push_escaped};
use crate::dialect::{MISTRAL_ARGUMENTS, MISTRAL_CALLS, MISTRAL_ID};

/// One JSON object. Anything else runs up to `until`, and is never whole.
pub(super) struct Arguments {
    /// What follows a call, and so ends one whose braces are not closed.
    until: &'static str,
    /// Known from the first character.
    is_object: Option<bool>,
    depth: usize,
    in_string: bool,
    escaped: bool,
    whole: bool,
}

impl Arguments {
    pub(super) fn until(until: &'static str) -> Self {
        Self { until, is_object: None, depth: 0, in_string: false, escaped: false, whole: false }
    }

    fn read_object(&mut self, character: char, arguments: &mut String) {
        // Models write raw line breaks in strings, which JSON forbids.
        if self.in_string && character < ' ' && !self.escaped {
            return push_escaped(arguments, character.encode_utf8(&mut [0; 4]));
        }
        arguments.push(character);
        match character {
            _ if self.escaped => self.escaped = false,
            '"' => self.in_string = !self.in_string,
            _ if self.in_string => self.escaped = character == '\\',
            '{' => self.depth += 1,
            '}' => self.depth -= 1,
            _ => {}
        }
        self.whole = self.depth == 0;
    }
}

impl CallParser for Arguments {
    fn step(&mut self, text: &mut &str, found: &mut Found) -> Progress {
        if self.is_object.is_none() {
            *text = text.trim_start();
        }
        let Some(character) = text.chars().next() else { return Progress::NeedsMore };
        match prefix(text, self.until) {
            Prefix::Undecided if !self.in_string => return Progress::NeedsMore,
            Prefix::Found(_) if !self.in_string => {
                if self.is_object.is_none() {
                    self.whole = true;
                    found.arguments.push_str("{}");
                }
                return Progress::Ended;
            }
            _ => *text = &text[character.len_utf8()..],
        }
        if *self.is_object.get_or_insert(character == '{') {
            self.read_object(character, &mut found.arguments);
        } else {
            found.arguments.push(character);
        }
        if self.whole { Progress::Ended } else { Progress::Moved }
    }

    fn cut_off(&mut self, rest: &str, found: &mut Found) {
        found.arguments.push_str(rest);
    }

    fn is_whole(&self) -> bool {
        self.whole
    }
}

/// The model's own id for the call is dropped.
#[derive(Default)]
pub(super) struct MistralCall {
    /// Once the name has been read.
    arguments: Option<Arguments>,
}

impl CallParser for MistralCall {
    fn step(&mut self, text: &mut &str, found: &mut Found) -> Progress {
        if let Some(arguments) = &mut self.arguments {
            return arguments.step(text, found);
        }
        let (end, marker) = find_marker(text, &[MISTRAL_ARGUMENTS]);
        let head = &text[..end];
        if head.len() > MAX_NAME_BYTES || head.contains('\n') || head.contains(MISTRAL_CALLS) {
            return Progress::Ended;
        }
        if marker.is_none() {
            return Progress::NeedsMore;
        }
        let name = head.split(MISTRAL_ID).next().unwrap_or_default().trim();
        if name.is_empty() {
            return Progress::Ended;
        }
        found.name = Some(name.to_owned());
        (*text, self.arguments) = (&text[end + MISTRAL_ARGUMENTS.len()..], Some(Arguments::until(MISTRAL_CALLS)));
        Progress::Moved
    }

    fn cut_off(&mut self, rest: &str, found: &mut Found) {
        found.arguments.push_str(rest);
    }

    fn is_whole(&self) -> bool {
        self.arguments.as_ref().is_some_and(Arguments::is_whole)
    }
}
