//! What the parsers of the call syntaxes have in common.

use super::text::{Prefix, prefix};

pub(super) const MAX_NAME_BYTES: usize = 256;

/// What a parser has found since the reader last looked.
#[derive(Default)]
pub(super) struct Found {
    pub(super) name: Option<String>,
    /// The next part of the arguments, as JSON text. None comes before the name.
    pub(super) arguments: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Progress {
    /// Some text was consumed, or the state changed.
    Moved,
    NeedsMore,
    /// The call has ended, or if it has no name yet, was not one.
    Ended,
}

/// Reads one call's body, from after the opening marker to before the closing one.
pub(super) trait CallParser: Send {
    /// Consumes what it can from the front of `text`.
    fn step(&mut self, text: &mut &str, found: &mut Found) -> Progress;

    /// The reply ends inside the call, with `rest` unconsumed. Reports what was held back, and closes nothing.
    fn cut_off(&mut self, rest: &str, found: &mut Found);

    /// Whether the arguments were written to their end.
    fn is_whole(&self) -> bool;
}

/// Reads `open NAME close` after any white space, or says why not.
pub(super) fn read_name<'a>(text: &mut &'a str, open: &str, close: char) -> Result<&'a str, Progress> {
    *text = text.trim_start();
    let rest = match prefix(text, open) {
        Prefix::Found(rest) => rest,
        Prefix::Undecided => return Err(Progress::NeedsMore),
        Prefix::Absent => return Err(Progress::Ended),
    };
    let name = rest.split(close).next().unwrap_or_default();
    if name.len() > MAX_NAME_BYTES || name.contains('\n') {
        return Err(Progress::Ended);
    }
    let after = rest[name.len()..].strip_prefix(close).ok_or(Progress::NeedsMore)?;
    if name.trim().is_empty() {
        return Err(Progress::Ended);
    }
    *text = after;
    Ok(name.trim())
}
