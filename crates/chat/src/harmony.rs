//! The marks of Harmony, gpt-oss's format.
//!
//! A reply is a run of messages, each a header and a body. The header names a channel, and for a call a recipient.
//! The prompt has written the first message's [`NEXT_TURN`], and an end token takes the place of the last one's [`END`].
//!
//! ```text
//! <|channel|>analysis<|message|>REASONING<|end|>
//! <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS<|call|>
//! ```

pub(crate) const START: &str = "<|start|>";
pub(crate) const CHANNEL: &str = "<|channel|>";
pub(crate) const CONSTRAIN: &str = "<|constrain|>";
/// Ends a header.
pub(crate) const BODY: &str = "<|message|>";
/// Ends a message that another follows.
pub(crate) const END: &str = "<|end|>";
pub(crate) const END_TOKENS: [&str; 2] = ["<|return|>", "<|call|>"];

pub(crate) const NEXT_TURN: &str = "<|start|>assistant";
pub(crate) const RECIPIENT: &str = "to=";
/// Comes before the name of one of the request's tools.
pub(crate) const FUNCTIONS: &str = "functions.";

/// The headers of reasoning, of text that announces a call, and of the answer.
pub(crate) const ANALYSIS: &str = "<|channel|>analysis<|message|>";
pub(crate) const PREAMBLE: &str = "<|channel|>commentary<|message|>";
pub(crate) const FINAL: &str = "<|channel|>final<|message|>";
