//! Refuses, before it is queued, any request that an executor would not run.

use verbatim_program::{MAX_TOP_LOGPROBS, Sampler};

use crate::{Penalties, Refusal, Request};

const MAX_CHOICES: usize = 1024;

pub fn validate(request: &Request, vocabulary: usize, context: usize) -> Result<(), Refusal> {
    let Sampler { temperature, top_p, min_p, .. } = request.sampler;
    let Penalties { repetition, presence, frequency } = request.penalties;
    let most_top = request.top_logprobs.max(request.prompt_logprobs.unwrap_or(0));
    let rules = [
        ("prompt", !request.prompt.tokens.is_empty(), "must not be empty".to_owned()),
        ("temperature", temperature.is_finite() && temperature >= 0.0, "must be 0 or more".to_owned()),
        ("top_p", (0.0..=1.0).contains(&top_p), "must be from 0 to 1".to_owned()),
        ("min_p", (0.0..=1.0).contains(&min_p), "must be from 0 to 1".to_owned()),
        ("repetition_penalty", repetition.is_finite() && repetition > 0.0, "must be above 0".to_owned()),
        ("presence_penalty", presence.is_finite(), "must be finite".to_owned()),
        ("frequency_penalty", frequency.is_finite(), "must be finite".to_owned()),
        ("logit_bias", request.logit_bias.iter().all(|(_, bias)| bias.is_finite()), "must be finite".to_owned()),
        ("n", (1..=MAX_CHOICES).contains(&request.choices), format!("must be from 1 to {MAX_CHOICES}")),
        ("top_logprobs", most_top <= MAX_TOP_LOGPROBS, format!("must be at most {MAX_TOP_LOGPROBS}")),
    ];
    if let Some((field, _, problem)) = rules.into_iter().find(|(_, holds, _)| !holds) {
        return Err(Refusal::Invalid { field, problem });
    }
    let biased = request.logit_bias.iter().map(|&(token, _)| ("logit_bias", token));
    let mut tokens = request.prompt.tokens.iter().map(|&token| ("prompt", token)).chain(biased);
    if let Some((field, token)) = tokens.find(|&(_, token)| token as usize >= vocabulary) {
        let problem = format!("has token {token}, and the model has {vocabulary} tokens");
        return Err(Refusal::Invalid { field, problem });
    }
    // The plan's context is what the pools hold, so whatever passes here can run, if need be alone.
    let prompt = request.prompt.tokens.len();
    if prompt + usize::from(request.max_tokens != Some(0)) > context {
        return Err(Refusal::TooLong { prompt, context });
    }
    Ok(())
}
