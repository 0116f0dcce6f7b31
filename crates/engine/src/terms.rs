//! A request that has been validated, in the form that its choices share.

use std::sync::Arc;

use verbatim_program::{Adjustment, MAX_LISTED_TOKENS, MAX_TOP_LOGPROBS, Pick, Sampler};

use crate::adapters::LoadedAdapter;
use crate::bans::{Banner, ReplySoFar};
use crate::masks::{HeavyWork, Mask, SharedConstraint};
use crate::picture::{PictureLayout, PictureLimits};
use crate::prompt::{CacheKey, Prompt};
use crate::request::{Penalties, Refusal, Request};

const MAX_CHOICES: usize = 1024;

type Bias = Arc<[(u32, f32)]>;

/// What all choices of a request share. An executor can run it. Fields are as in [`Request`].
pub struct Terms {
    pub tokens: Arc<[u32]>,
    pub pictures: PictureLayout,
    pub key: CacheKey,
    pub adapter: Option<LoadedAdapter>,
    pub choices: usize,
    /// Most tokens, prompt and reply together.
    pub limit: usize,
    pub sampler: Sampler,
    pub penalties: Penalties,
    /// In strictly ascending order of token.
    pub logit_bias: Bias,
    pub end_tokens: Vec<u32>,
    pub banner: Banner,
    pub processed_logprobs: bool,
    pub constraint: Option<SharedConstraint>,
    pub top_logprobs: usize,
    pub listed_tokens: Option<Arc<[u32]>>,
    pub prompt_logprobs: Option<usize>,
    pub snapshots: Vec<usize>,
    pub drafts: bool,
    pub read_cache: bool,
}

impl Terms {
    pub fn prompt_length(&self) -> usize {
        self.tokens.len()
    }

    /// The sampler of one choice.
    pub fn sampler_of(&self, choice: usize) -> Sampler {
        Sampler { choice: self.sampler.choice.wrapping_add(choice as u32), ..self.sampler }
    }

    /// The pick of one choice's token after `reply`, from what its penalties and its constraint say of that token.
    pub fn pick(&self, choice: usize, reply: ReplySoFar, adjustments: Vec<Adjustment>, mask: Mask) -> Pick {
        Pick {
            sampler: self.sampler_of(choice),
            adjustments: self.banner.ban(reply, adjustments),
            allowed: self.banner.narrow(mask),
            top_logprobs: self.top_logprobs,
            score: None,
            listed: self.listed_tokens.clone(),
            processed: self.processed_logprobs,
        }
    }
}

/// Turns the requests of one submission into terms.
pub struct Validator {
    vocabulary: usize,
    /// What the pools hold, so that whatever is accepted can run, if need be alone.
    context: usize,
    pictures: Option<PictureLimits>,
    /// The last request's bias, and its sorted form. The prompts of a list all have one bias, which may be large.
    last_bias: Option<(Bias, Bias)>,
    heavy_work: HeavyWork,
}

impl Validator {
    pub fn new(vocabulary: usize, context: usize, pictures: Option<PictureLimits>) -> Self {
        Self { vocabulary, context, pictures, last_bias: None, heavy_work: HeavyWork::default() }
    }

    pub fn accept(&mut self, request: Request) -> Result<Terms, Refusal> {
        check_settings(&request)?;
        self.check_tokens("prompt", request.prompt.tokens.iter().copied())?;
        self.check_tokens("allowed_token_ids", request.bans.allowed_tokens.iter().copied())?;
        self.check_tokens("bad_words", request.bans.sequences.iter().flatten().copied())?;
        self.check_tokens("logprob_token_ids", request.listed_tokens.as_deref().unwrap_or_default().iter().copied())?;
        let logit_bias = self.sorted_bias(request.logit_bias)?;
        let prompt_length = request.prompt.tokens.len();
        let wants_reply = request.max_tokens != Some(0);
        if prompt_length + usize::from(wants_reply) > self.context {
            return Err(Refusal::TooLong { prompt: prompt_length, context: self.context });
        }
        let constraint = request.constraint.filter(|_| wants_reply);
        let Prompt { tokens, pictures, mut identity } = request.prompt;
        let pictures = PictureLayout::new(&pictures, tokens.len(), self.pictures)
            .map_err(|problem| Refusal::Invalid { field: "prompt", problem })?;
        // Such a picture must be in one step, which has too few picks for all of its rows.
        let has_two_way_rows = !pictures.pictures.is_empty() && self.pictures.is_some_and(|limits| limits.is_two_way);
        let can_score = !has_two_way_rows || request.prompt_logprobs.is_none();
        require("prompt_logprobs", can_score, "cannot be had with pictures from this model")?;
        if let Some(adapter) = &request.adapter {
            identity = identity.within("adapter", adapter.digest().as_bytes());
        }
        let identity = pictures.untold_digests().fold(identity, |identity, digest| identity.within("picture", digest));
        let keys = if pictures.pictures.is_empty() { tokens.clone() } else { pictures.keys(&tokens).into() };
        Ok(Terms {
            tokens,
            pictures,
            key: CacheKey { tokens: keys, identity },
            adapter: request.adapter,
            choices: request.choices,
            limit: prompt_length.saturating_add(request.max_tokens.unwrap_or(usize::MAX)).min(self.context),
            sampler: request.sampler,
            penalties: request.penalties,
            logit_bias,
            banner: Banner::new(request.bans, &request.end_tokens, self.vocabulary),
            end_tokens: request.end_tokens,
            processed_logprobs: request.processed_logprobs,
            constraint: constraint.map(|start| SharedConstraint::new(start, self.heavy_work.clone())),
            top_logprobs: request.top_logprobs,
            listed_tokens: request.listed_tokens,
            prompt_logprobs: request.prompt_logprobs,
            snapshots: request.snapshots,
            drafts: request.drafts,
            read_cache: request.read_cache,
        })
    }

    fn check_tokens(&self, field: &'static str, mut tokens: impl Iterator<Item = u32>) -> Result<(), Refusal> {
        let Some(token) = tokens.find(|&token| token as usize >= self.vocabulary) else { return Ok(()) };
        let problem = format!("has token {token}, and the model has {} tokens", self.vocabulary);
        Err(Refusal::Invalid { field, problem })
    }

    /// Checks a bias and sorts it, adding up the values of a token that is given twice.
    fn sorted_bias(&mut self, given: Bias) -> Result<Bias, Refusal> {
        if let Some((last_given, sorted)) = &self.last_bias
            && Arc::ptr_eq(last_given, &given)
        {
            return Ok(sorted.clone());
        }
        require("logit_bias", given.iter().all(|(_, bias)| bias.is_finite()), "must be finite")?;
        self.check_tokens("logit_bias", given.iter().map(|&(token, _)| token))?;
        let mut pairs = given.to_vec();
        pairs.sort_by_key(|&(token, _)| token);
        let of_each_token = pairs.chunk_by(|left, right| left.0 == right.0);
        let add_up = |same: &[(u32, f32)]| (same[0].0, same.iter().fold(0.0, |sum, (_, bias)| sum + bias));
        let sorted: Bias = of_each_token.map(add_up).collect();
        self.last_bias = Some((given, sorted.clone()));
        Ok(sorted)
    }
}

fn check_settings(request: &Request) -> Result<(), Refusal> {
    let Sampler { temperature, top_p, min_p, .. } = request.sampler;
    let Penalties { repetition, presence, frequency } = request.penalties;
    let top_logprobs = request.top_logprobs.max(request.prompt_logprobs.unwrap_or(0));
    require("prompt", !request.prompt.tokens.is_empty(), "must not be empty")?;
    require("temperature", temperature.is_finite() && temperature >= 0.0, "must be 0 or more")?;
    require("top_p", (0.0..=1.0).contains(&top_p), "must be from 0 to 1")?;
    require("min_p", (0.0..=1.0).contains(&min_p), "must be from 0 to 1")?;
    require("repetition_penalty", repetition.is_finite() && repetition > 0.0, "must be above 0")?;
    require("presence_penalty", presence.is_finite(), "must be finite")?;
    require("frequency_penalty", frequency.is_finite(), "must be finite")?;
    require("n", (1..=MAX_CHOICES).contains(&request.choices), format_args!("must be from 1 to {MAX_CHOICES}"))?;
    let listed = request.listed_tokens.as_ref().map_or(0, |listed| listed.len());
    require("logprob_token_ids", listed <= MAX_LISTED_TOKENS, format_args!("takes up to {MAX_LISTED_TOKENS} ids"))?;
    require("top_logprobs", top_logprobs <= MAX_TOP_LOGPROBS, format_args!("must be at most {MAX_TOP_LOGPROBS}"))
}

fn require(field: &'static str, holds: bool, problem: impl ToString) -> Result<(), Refusal> {
    if holds { Ok(()) } else { Err(Refusal::Invalid { field, problem: problem.to_string() }) }
}
