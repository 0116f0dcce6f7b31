//! A reply, as every wire format sees it. Only its timings and draft counts depend on how the engine got there.

use serde_json::Value;
use sha2::{Digest, Sha256};
use verbatim_chat::{Call, Message, Summary};
use verbatim_engine::{DraftCounts, Scored};

#[derive(Debug, Clone, Default)]
pub struct Reply {
    /// One, except for a batch of completions.
    pub prompts: Vec<ScoredPrompt>,
    /// Each prompt's choices in turn.
    pub choices: Vec<Choice>,
    pub seed: u64,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub drafts: DraftCounts,
    /// In seconds, from when the request was submitted.
    pub time_to_first_token: f64,
    /// Of the tokens after the first.
    pub tokens_per_second: f64,
    pub receipt: Option<Value>,
}

#[derive(Debug, Clone, Default)]
pub struct ScoredPrompt {
    pub tokens: Vec<u32>,
    /// If they were asked for: of each token after the first.
    pub scores: Vec<Scored>,
}

#[derive(Debug, Clone)]
pub struct Choice {
    /// As it would go into the next request's history. Filled in when the choice finishes.
    pub message: Message,
    /// As they were picked, markup and end token included.
    pub tokens: Vec<Scored>,
    pub finish: Option<Finish>,
    pub(crate) parts: Vec<Part>,
    pub(crate) summary: Summary,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Finish {
    /// By an end token or a stop string.
    Complete,
    /// Complete, with calls that await their results.
    Calls,
    /// By `max_tokens`, or by the caller.
    Limit,
    ContextFull,
}

/// A run of one kind of text.
#[derive(Debug, Clone)]
pub(crate) struct Part {
    pub(crate) kind: PartKind,
    pub(crate) text: String,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum PartKind {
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
        let message = Message::assistant("");
        Self { message, tokens: Vec::new(), finish: None, parts: Vec::new(), summary: Summary::default() }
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

    pub(crate) fn is_cut_off(&self) -> bool {
        matches!(self.finish, Some(Finish::Limit | Finish::ContextFull))
    }
}

impl Reply {
    pub fn completion_tokens(&self) -> usize {
        self.choices.iter().map(|choice| choice.tokens.len()).sum()
    }

    pub(crate) fn prompt_of(&self, choice: usize) -> &ScoredPrompt {
        &self.prompts[choice / (self.choices.len() / self.prompts.len())]
    }

    pub(crate) fn reasoning_tokens(&self) -> usize {
        self.choices.iter().map(|choice| choice.summary.reasoning_tokens).sum()
    }

    /// Of the first choice's ids, as little-endian `u32`.
    pub fn token_sha256(&self) -> String {
        let tokens = self.choices.first().into_iter().flat_map(|choice| &choice.tokens);
        sha256(tokens.map(|scored| scored.token.to_le_bytes()))
    }
}

pub(crate) fn sha256(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    let digest = parts.into_iter().fold(Sha256::new(), Digest::chain_update).finalize();
    digest.iter().map(|byte| format!("{byte:02x}")).collect()
}
