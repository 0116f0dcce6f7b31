//! Why a grammar cannot be enforced, in the request's own terms. llguidance's messages speak of its settings, of Rust
//! types, and of places in the Lark that this crate writes.

use std::fmt;

use serde_json::Value;

use crate::schema::{escaped, pointer_of};

pub(super) const NO_WAY_ON: &str = "no text can complete it";
pub(super) const TOO_AMBIGUOUS: &str = "one token takes too much work to check, as it can be parsed in too many ways \
    at once; look for ambiguous or right-recursive rules, endless forced text, or very many alternatives";
const TOO_INTRICATE: &str =
    "a regular expression in it takes too much work to follow; look for nested or very large repetitions";
pub(super) const TOO_LARGE: &str = "it is too large to compile";

/// Phrases of llguidance's, and what they mean.
const CAUSES: [(&str, &str); 21] = [
    ("Too many items", TOO_AMBIGUOUS),
    ("Current row has", TOO_AMBIGUOUS),
    ("too many expressions", TOO_INTRICATE),
    ("too many states", TOO_INTRICATE),
    ("fuel exhausted", TOO_INTRICATE),
    ("lexer precomputation failed", TOO_INTRICATE),
    ("Unable to determine if regex is empty", TOO_INTRICATE),
    ("too big (limit", TOO_LARGE),
    ("schema too large", TOO_LARGE),
    ("CSymIdx out of range", TOO_LARGE),
    ("u16::MAX", TOO_LARGE),
    ("Unimplemented keys", "it is not supported"),
    ("oneOf constraints are not supported", "a value could match two of its branches; give each a tag, or use anyOf"),
    ("Expected f64", "it must be a number"),
    ("Expected positive integer", "it must be a whole number from 0"),
    ("Failed to generate regex for", "the number is too large"),
    ("lookarounds not supported", "word boundaries, and anchors that are not at an end, are not supported"),
    ("is not present in a registry", "it names a document that is not part of this schema, and nothing is fetched"),
    ("Regex is empty", "no text matches it"),
    ("circular references with sibling keys", "a recursive \"$ref\" cannot have other constraints beside it"),
    ("panic: ", "the grammar compiler cannot handle it"),
];

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Fault {
    pub(super) place: Option<Place>,
    pub(super) reason: String,
}

/// A keyword of a JSON schema.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Place {
    /// The JSON pointer of the subschema that has it.
    pub(super) pointer: String,
    pub(super) keyword: String,
}

impl Fault {
    pub(super) fn at(pointer: &str, keyword: &str, reason: impl Into<String>) -> Self {
        Self { place: Some(Place { pointer: pointer.to_owned(), keyword: keyword.to_owned() }), reason: reason.into() }
    }

    /// Of a keyword of `schema`, which is a part of `root`.
    pub(super) fn within(root: &Value, schema: &Value, keyword: &str, reason: impl Into<String>) -> Self {
        match pointer_of(root, schema) {
            Some(pointer) => Self::at(&pointer, keyword, reason),
            None => format!("`{keyword}`: {}", reason.into()).into(),
        }
    }

    /// A fault of a rewritten schema, at its place in the schema that was `written`. `None` if that has no such place.
    pub(super) fn placed_in(mut self, written: &Value) -> Option<Self> {
        let Some(place) = &mut self.place else { return Some(self) };
        let mut pointer = String::new();
        for step in place.pointer.split('/').skip(1) {
            let was_renamed = step == "anyOf" && written.pointer(&pointer)?.get(step).is_none();
            pointer = format!("{pointer}/{}", if was_renamed { "oneOf" } else { step });
        }
        written.pointer(&pointer)?;
        place.pointer = pointer;
        Some(self)
    }
}

impl From<String> for Fault {
    fn from(reason: String) -> Self {
        Self { place: None, reason }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        if let Some(Place { pointer, keyword }) = &self.place {
            write!(out, "`{keyword}` at #{pointer}/{}: ", escaped(keyword))?;
        }
        out.write_str(&self.reason)
    }
}

/// The cause that one of llguidance's messages gives, without its place.
pub(super) fn in_plain_words(message: &str) -> String {
    // A regular expression's fault comes last, under a copy of the expression.
    if message.contains("regex parse error")
        && let Some(reason) = message.lines().rev().find_map(|line| line.strip_prefix("error: "))
    {
        return reason.to_owned();
    }
    let mut line = message.lines().next().unwrap_or_default();
    if let Some((_, meaning)) = CAUSES.iter().find(|(phrase, _)| line.contains(phrase)) {
        return (*meaning).to_owned();
    }
    while let Some((_, _, rest)) = split_place(line) {
        line = rest;
    }
    line.trim_start_matches("failed to compile JSON schema: ").to_owned()
}

/// As [`in_plain_words`], for a grammar that the request wrote, where the place helps.
pub(super) fn with_line_and_column(message: &str) -> String {
    match split_place(message) {
        Some((line, column, _)) => format!("line {line}, column {column}: {}", in_plain_words(message)),
        None => in_plain_words(message),
    }
}

/// Reads `at LINE(COLUMN): REST`, in which the first word may be missing.
fn split_place(message: &str) -> Option<(u32, u32, &str)> {
    let (place, rest) = message.trim_start_matches("at ").split_once("): ")?;
    let (line, column) = place.split_once('(')?;
    Some((line.parse().ok()?, column.parse().ok()?, rest))
}
