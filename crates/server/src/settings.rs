//! How to generate, apart from what the prompt says.

use std::hash::{BuildHasher, RandomState};

use verbatim_engine::{Penalties, Request};
use verbatim_program::Sampler;

use crate::{Error, Result, Service};

const MAX_STOPS: usize = 256;
const MAX_STOP_BYTES: usize = 1024;

/// Sampling settings that are left out come from the server's own, or the checkpoint's `generation_config.json`, or
/// else are neutral.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Settings {
    /// A fresh one if left out.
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
    /// The rest of the context if left out.
    pub max_tokens: Option<usize>,
    pub stop: Vec<String>,
    /// End tokens beside the model's own.
    pub stop_tokens: Vec<u32>,
    pub ignore_end: bool,
    pub show_special_tokens: bool,
    /// How many of the likeliest tokens to report with each one.
    pub top_logprobs: usize,
    pub score_prompt: bool,
    pub no_drafts: bool,
    pub no_cache: bool,
    pub receipt: bool,
}

/// Below 2^53, so that it survives clients that read every number as a double.
pub(crate) fn fresh_seed() -> u64 {
    RandomState::new().hash_one(()) >> 11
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
        Ok(())
    }

    pub(crate) fn request(&self, service: &Service, prompt: Vec<u32>, seed: u64) -> Request {
        let defaults = service.sampling;
        let own_end_tokens = if self.ignore_end { &[] } else { service.chat.end_tokens() };
        Request {
            sampler: Sampler {
                temperature: self.temperature.or(defaults.temperature).unwrap_or(1.0),
                top_k: self.top_k.or(defaults.top_k).unwrap_or(0),
                top_p: self.top_p.or(defaults.top_p).unwrap_or(1.0),
                min_p: self.min_p.or(defaults.min_p).unwrap_or(0.0),
                seed,
                choice: 0,
            },
            penalties: Penalties {
                repetition: self.repetition_penalty.or(defaults.repetition_penalty).unwrap_or(1.0),
                presence: self.presence_penalty,
                frequency: self.frequency_penalty,
            },
            logit_bias: self.logit_bias.clone(),
            choices: self.choices.unwrap_or(1),
            max_tokens: self.max_tokens,
            end_tokens: [own_end_tokens, &self.stop_tokens].concat(),
            top_logprobs: self.top_logprobs,
            prompt_logprobs: self.score_prompt.then_some(self.top_logprobs),
            drafts: !self.no_drafts,
            read_cache: !self.no_cache,
            ..Request::new(prompt)
        }
    }
}
