//! How to generate, apart from what the prompt says.

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const MAX_STOPS: usize = 256;
const MAX_STOP_BYTES: usize = 1024;
/// Each is looked for at every token.
const MAX_BAD_WORDS: usize = 1024;

/// Sampling settings that are left out come from the server's own, or the checkpoint's `generation_config.json`, or
/// else are neutral.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// If left out, each prompt gets a fresh one.
    pub seed: Option<u64>,
    /// 0 is greedy.
    pub temperature: Option<f32>,
    /// 0 is off.
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub logit_bias: Vec<(u32, f32)>,
    /// One if left out.
    pub choices: Option<usize>,
    /// If left out, the rest of the context, or as much of it as the limit on a reply's size allows.
    pub max_tokens: Option<usize>,
    /// No end token is picked, and no stop string counts, until the reply has this many tokens.
    pub min_tokens: usize,
    /// Unless it is empty, no token but these is picked.
    pub allowed_tokens: Vec<u32>,
    /// The tokens of each, as it is tokenised with and without a space before it, are never picked in a row.
    pub bad_words: Vec<String>,
    pub stop: Vec<String>,
    /// Whether the text ends after its stop string, and not before it.
    pub include_stop: bool,
    /// End tokens beside the model's own.
    pub stop_tokens: Vec<u32>,
    pub ignore_end: bool,
    pub show_special_tokens: bool,
    /// How many of the likeliest tokens to report with each one.
    pub top_logprobs: usize,
    /// Unless it is empty, the tokens to report in place of the likeliest.
    pub logprob_tokens: Vec<u32>,
    /// Whether a reply's logprobs are those of the distribution that was sampled. If left out, they are raw.
    pub processed_logprobs: Option<bool>,
    pub score_prompt: bool,
    pub no_drafts: bool,
    pub no_cache: bool,
    pub receipt: bool,
}

/// A random number below 2^53, so that it survives clients that read every number as a double.
pub fn fresh_seed() -> u64 {
    getrandom::u64().expect("the operating system gives random bytes") >> 11
}

impl Settings {
    /// The engine checks the rest.
    pub(crate) fn check(&self, vocabulary: usize) -> Result<()> {
        if self.stop_tokens.len() > MAX_STOPS || self.stop_tokens.iter().any(|&token| token as usize >= vocabulary) {
            return Err(Error::invalid("stop_token_ids", format!("takes up to {MAX_STOPS} ids below {vocabulary}")));
        }
        for (field, penalty) in
            [("presence_penalty", self.presence_penalty), ("frequency_penalty", self.frequency_penalty)]
        {
            if !(-2.0..=2.0).contains(&penalty) {
                return Err(Error::invalid(field, "must be from -2 to 2"));
            }
        }
        if self.stop.len() > MAX_STOPS || self.stop.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
            return Err(Error::invalid(
                "stop",
                format!("takes up to {MAX_STOPS} strings of up to {MAX_STOP_BYTES} bytes"),
            ));
        }
        let is_unfit = |word: &String| word.trim_start().is_empty() || word.len() > MAX_STOP_BYTES;
        if self.bad_words.len() > MAX_BAD_WORDS || self.bad_words.iter().any(is_unfit) {
            let limits = format!("takes up to {MAX_BAD_WORDS} words of up to {MAX_STOP_BYTES} bytes, and no blank one");
            return Err(Error::invalid("bad_words", limits));
        }
        Ok(())
    }
}
