//! A reply in [Harmony](crate::harmony), where each message's header says what its body is.

use super::call::{Found, MAX_NAME_BYTES};
use super::named_call::Arguments;
use super::text::{Prefix, find_marker, prefix};
use super::{Piece, Reader, State};
use crate::harmony::{BODY, CHANNEL, CONSTRAIN, END, FUNCTIONS, RECIPIENT, START};

const HEADER_STARTS: [&str; 5] = [START, CHANNEL, RECIPIENT, CONSTRAIN, BODY];
const MAX_HEADER_BYTES: usize = 2 * MAX_NAME_BYTES;

impl Reader {
    /// Text that is no header is the answer.
    pub(super) fn read_header(&mut self, text: &mut &str, out: &mut Vec<Piece>) -> bool {
        let may_be_header = |start| !matches!(prefix(text.trim_start(), start), Prefix::Absent);
        let (end, body) = find_marker(text, &[BODY]);
        if end > MAX_HEADER_BYTES || !HEADER_STARTS.into_iter().any(may_be_header) {
            self.state = State::Answer;
            return true;
        }
        if body.is_none() {
            return false;
        }
        let (header, rest) = text.split_at(end + BODY.len());
        *text = rest;
        self.pass_unprinted(header.as_bytes(), out);
        if self.is_stopped() {
            return false;
        }
        let recipient = word_after(header, RECIPIENT).filter(|&name| name != "assistant" && !self.tools.is_empty());
        let name = recipient.map(|name| name.strip_prefix(FUNCTIONS).unwrap_or(name)).filter(|name| !name.is_empty());
        self.state = if let Some(name) = name {
            self.emit_call(Found { name: Some(name.to_owned()), ..Found::default() }, out);
            State::Call { parser: Box::new(Arguments::until(END)), unnamed: None }
        } else if word_after(header, CHANNEL) == Some("analysis") {
            State::ReasoningStart
        } else {
            if self.has_text {
                self.emit_text("\n", out);
            }
            State::Answer
        };
        true
    }

    /// The body of a message for the user.
    pub(super) fn read_message(&mut self, text: &mut &str, out: &mut Vec<Piece>) -> bool {
        let (start, end) = find_marker(text, &[END]);
        self.emit_text(&text[..start], out);
        *text = &text[start..];
        end.is_some() && self.skip_marker(text, END, State::Header, out)
    }

    /// The reply has ended with `rest` where a header was expected.
    pub(super) fn flush_header(&mut self, rest: &str, out: &mut Vec<Piece>) {
        if !HEADER_STARTS.iter().any(|start| rest.trim_start().starts_with(start)) {
            self.emit_text(rest, out);
        }
    }
}

fn word_after<'a>(header: &'a str, mark: &str) -> Option<&'a str> {
    header.split_once(mark)?.1.split(|character: char| character == '<' || character.is_whitespace()).next()
}
