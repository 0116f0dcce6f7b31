//! A reply, as every wire format sees it. Only its timings and draft counts depend on how the engine got there.

use serde_json::Value;
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};
use verbatim_chat::{Call, Message, Summary};
use verbatim_engine::{DraftCounts, Scored};

use crate::Prompt;

#[derive(Debug, Clone, Default)]
pub struct Reply {
    /// One, except for a batch of completions.
    pub prompts: Vec<Prompt>,
    /// Each prompt's choices in turn.
    pub choices: Vec<Choice>,
    /// Of the first choice. [`seeds`](Self::seeds) has them all.
    pub seed: u64,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub drafts: DraftCounts,
    /// In seconds, from when the request was submitted.
    pub time_to_first_token: f64,
    /// Of the tokens after the first.
    pub tokens_per_second: f64,
    /// If they were asked for: one for each choice, as a line of JSON.
    pub receipts: Vec<Box<RawValue>>,
    /// The first of `receipts` as a value, in the reply to a conversation of the library.
    pub receipt: Option<Value>,
}

#[derive(Debug, Clone)]
pub struct Choice {
    /// As it would go into the next request's history. Filled in when the choice finishes.
    pub message: Message,
    /// As they were picked, markup and end token included.
    pub tokens: Vec<Scored>,
    pub finish: Option<Finish>,
    pub seed: u64,
    /// Of a completion that shows logprobs: where each token begins in the choice's text, in characters.
    pub offsets: Vec<u32>,
    /// The message so far, in the order in which it was written.
    pub parts: Vec<Part>,
    pub summary: Summary,
    /// Whether the caller ended it.
    pub(crate) interrupted: bool,
    pub(crate) aborted: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Finish {
    /// By an end token or a stop string.
    Complete,
    /// Complete, with calls that await their results.
    Calls,
    /// By `max_tokens`, by the caller, or by [an abort](Choice::is_aborted).
    Limit,
    ContextFull,
}

/// A run of one kind of text.
#[derive(Debug, Clone)]
pub struct Part {
    pub kind: PartKind,
    pub text: String,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum PartKind {
    Reasoning,
    Text,
    /// The part's text is the arguments.
    Call {
        index: usize,
        id: String,
        name: String,
    },
}

impl Default for Choice {
    fn default() -> Self {
        Self {
            message: Message::assistant(""),
            tokens: Vec::new(),
            finish: None,
            seed: 0,
            offsets: Vec::new(),
            parts: Vec::new(),
            summary: Summary::default(),
            interrupted: false,
            aborted: false,
        }
    }
}

impl Choice {
    pub(crate) fn gather_message(&mut self) {
        for Part { kind, text } in &self.parts {
            match kind {
                PartKind::Reasoning => self.message.reasoning.push_str(text),
                PartKind::Text => self.message.text.push_str(text),
                PartKind::Call { id, name, .. } => {
                    self.message.calls.push(Call { id: id.clone(), name: name.clone(), arguments: text.clone() });
                }
            }
        }
    }

    /// Whether it was ended from outside, when the model was paused, put to sleep or given new weights.
    pub fn is_aborted(&self) -> bool {
        self.aborted
    }

    /// Why it ended, in the words of OpenAI's and vLLM's APIs.
    pub fn finish_reason(&self) -> Option<&'static str> {
        self.finish.map(|finish| match finish {
            Finish::Complete => "stop",
            Finish::Calls => "tool_calls",
            Finish::Limit if self.aborted => "abort",
            Finish::Limit | Finish::ContextFull => "length",
        })
    }

    pub fn is_cut_off(&self) -> bool {
        matches!(self.finish, Some(Finish::Limit | Finish::ContextFull))
    }
}

impl Reply {
    pub fn completion_tokens(&self) -> usize {
        self.choices.iter().map(|choice| choice.tokens.len()).sum()
    }

    /// The seed of each choice. The choices of one prompt share theirs, and differ by their index.
    pub fn seeds(&self) -> Vec<u64> {
        self.choices.iter().map(|choice| choice.seed).collect()
    }

    pub fn prompt_of(&self, choice: usize) -> &Prompt {
        &self.prompts[choice / (self.choices.len() / self.prompts.len())]
    }

    pub fn reasoning_tokens(&self) -> usize {
        self.choices.iter().map(|choice| choice.summary.reasoning_tokens).sum()
    }

    /// Of the first choice's ids, as little-endian `u32`.
    pub fn token_sha256(&self) -> String {
        let tokens = self.choices.first().into_iter().flat_map(|choice| &choice.tokens);
        sha256(tokens.map(|scored| scored.token.to_le_bytes()))
    }
}

/// The SHA-256 of `parts`, one after another, in hex.
pub fn sha256(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    const_hex::encode(parts.into_iter().fold(Sha256::new(), Digest::chain_update).finalize())
}
