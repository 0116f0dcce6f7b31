//! Filters over streamed text. Each holds back only what later text could still change.

/// Bytes to text, replacing only bytes that no later byte could make valid.
#[derive(Debug, Clone, Default)]
pub(crate) struct Utf8 {
    tail: Vec<u8>,
}

impl Utf8 {
    pub(crate) fn push(&mut self, bytes: &[u8], out: &mut String) {
        self.tail.extend_from_slice(bytes);
        let mut unread = self.tail.len();
        for chunk in self.tail.utf8_chunks() {
            out.push_str(chunk.valid());
            unread -= chunk.valid().len();
            let invalid = chunk.invalid();
            let is_unfinished = || std::str::from_utf8(invalid).is_err_and(|error| error.error_len().is_none());
            if invalid.is_empty() || (invalid.len() == unread && is_unfinished()) {
                break;
            }
            out.push(char::REPLACEMENT_CHARACTER);
            unread -= invalid.len();
        }
        self.tail.drain(..self.tail.len() - unread);
    }

    pub(crate) fn is_inside_character(&self) -> bool {
        !self.tail.is_empty()
    }

    pub(super) fn finish(&mut self, out: &mut String) {
        if !std::mem::take(&mut self.tail).is_empty() {
            out.push(char::REPLACEMENT_CHARACTER);
        }
    }
}

/// Where in `text` one of `markers` first ends, as its start and its index. Failing that, where an unfinished one may
/// start: the length of `text` if none may.
pub(super) fn find_marker(text: &str, markers: &[&str]) -> (usize, Option<usize>) {
    let found = markers.iter().enumerate().filter_map(|(index, marker)| {
        let start = text.find(marker)?;
        Some((start + marker.len(), start, index))
    });
    if let Some((_, start, index)) = found.min() {
        return (start, Some(index));
    }
    let may_start = |&at: &usize| markers.iter().any(|marker| marker.starts_with(&text[at..]));
    (text.char_indices().map(|(at, _)| at).find(may_start).unwrap_or(text.len()), None)
}

pub(super) enum Prefix<'a> {
    /// With the text that follows it.
    Found(&'a str),
    /// The text is too short to tell.
    Undecided,
    Absent,
}

pub(super) fn prefix<'a>(text: &'a str, marker: &str) -> Prefix<'a> {
    match text.strip_prefix(marker) {
        Some(rest) => Prefix::Found(rest),
        None if marker.starts_with(text) => Prefix::Undecided,
        None => Prefix::Absent,
    }
}

/// Holds back trailing characters that are only framing if a marker comes next.
pub(super) struct Trailing {
    is_framing: fn(char) -> bool,
    held: String,
}

impl Trailing {
    pub(super) fn new(is_framing: fn(char) -> bool) -> Self {
        Self { is_framing, held: String::new() }
    }

    pub(super) fn push(&mut self, text: &str) -> String {
        let (body, framing) = text.split_at(text.trim_end_matches(self.is_framing).len());
        let ready = if body.is_empty() { String::new() } else { self.take() + body };
        self.held.push_str(framing);
        ready
    }

    pub(super) fn take(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

/// Appends `text` as the inside of a JSON string.
pub(super) fn push_escaped(out: &mut String, text: &str) {
    let quoted = serde_json::Value::from(text).to_string();
    out.push_str(&quoted[1..quoted.len() - 1]);
}

pub(super) fn push_quoted(out: &mut String, text: &str) {
    out.push('"');
    push_escaped(out, text);
    out.push('"');
}

/// `text` as JSON, with the name of its type, if it is a JSON value or Python's spelling of one. Only the syntax is
/// checked, so a number may be too large for a double.
pub(super) fn literal(text: &str) -> Option<(&str, &'static str)> {
    let text = match text.trim() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    serde_json::from_str::<serde::de::IgnoredAny>(text).ok()?;
    let kind = match text.chars().next()? {
        '{' => "object",
        '[' => "array",
        '"' => "string",
        't' | 'f' => "boolean",
        'n' => "null",
        _ => "number",
    };
    Some((text, kind))
}
