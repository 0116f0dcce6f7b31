//! A request in terms of tokens.

use std::sync::Arc;

use verbatim_chat::{PromptImage, Rules};
use verbatim_engine::{Identity, PromptPicture, Scored};

use crate::{Sent, Settings};

/// Most prompts in one request.
pub const MAX_PROMPTS: usize = 1024;

/// A request in terms of tokens, as a [`Profile`](crate::Profile) makes it. The caller then fills in `scope`,
/// `adapter`, `shown` and `sent`.
#[derive(Debug, Default)]
pub struct Job {
    pub prompts: Vec<Prompt>,
    pub rules: Rules,
    pub settings: Settings,
    pub scope: Scope,
    /// The name of one of the profile's [`adapters`](crate::Profile::adapters).
    pub adapter: Option<String>,
    pub shown: Shown,
    /// Receipts need it.
    pub sent: Option<Sent>,
    /// The index of each prompt's first choice. With it, one choice of an earlier request can be made again alone.
    pub first_choice: u32,
    /// The time that the template was given, if it can print the time.
    pub(crate) clock: Option<i64>,
    /// Prompt lengths at which a later request may well go another way.
    pub(crate) branch_points: Vec<usize>,
    /// Whether the reply continues raw text, so that each token has a place in it.
    pub(crate) is_completion: bool,
}

impl Job {
    pub(crate) fn images(&self) -> impl Iterator<Item = &PromptImage> {
        self.prompts.iter().flat_map(|prompt| &prompt.images)
    }
}

/// One prompt of a completion, as its caller has it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Input {
    Text(String),
    Tokens(Vec<u32>),
}

#[derive(Debug, Clone, Default)]
pub struct Prompt {
    pub tokens: Vec<u32>,
    /// Files that are yet to be decoded. In a reply, `pictures` have taken their place.
    pub images: Vec<PromptImage>,
    pub pictures: Arc<[PromptPicture]>,
    /// Present if the reply repeats the prompt.
    pub echo: Option<Echo>,
    /// In a reply, if they were asked for: of each token after the first.
    pub scores: Vec<Scored>,
}

/// A prompt's text, as a reply repeats it.
#[derive(Debug, Clone, Default)]
pub struct Echo {
    pub text: String,
    /// If the prompt is scored: where each token begins in `text`, in characters.
    pub offsets: Vec<u32>,
    /// The length of `text`.
    pub characters: u32,
}

impl Echo {
    pub(crate) fn new(text: String, offsets: &[usize]) -> Self {
        let offsets = offsets.iter().map(|&offset| offset as u32).collect();
        Self { characters: text.chars().count() as u32, text, offsets }
    }
}

/// Whose prompt cache a request uses. Requests of different scopes share no entry, so neither `cached_tokens` nor
/// timing tells one what the other has sent. The default is that of a request with no key and no salt.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Scope(pub(crate) Identity);

impl Scope {
    /// The scope of an API key, which `salt` divides further.
    pub fn new(key: Option<&[u8]>, salt: Option<&str>) -> Self {
        let of_key = key.map_or_else(Identity::default, |key| Identity::default().within("api key", key));
        Self(salt.map_or(of_key, |salt| of_key.within("cache salt", salt.as_bytes())))
    }
}

/// What the caller will write of a reply, beside its text. The reply's size is bounded from this.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Shown {
    pub logprobs: bool,
    /// Whether each choice repeats its prompt's ids.
    pub prompt_ids: bool,
}

#[cfg(test)]
mod tests {
    use super::Scope;

    #[test]
    fn no_salt_reaches_the_scope_of_another_key() {
        let pairs = [
            (None, None),
            (None, Some("")),
            (None, Some("ab")),
            (Some(""), None),
            (Some("a"), None),
            (Some("a"), Some("")),
            (Some("a"), Some("b")),
            (Some("ab"), None),
        ];
        let scopes = pairs.map(|(key, salt)| Scope::new(key.map(str::as_bytes), salt));
        for (index, scope) in scopes.iter().enumerate() {
            assert!(!scopes[..index].contains(scope), "{:?}", pairs[index]);
        }
    }
}
