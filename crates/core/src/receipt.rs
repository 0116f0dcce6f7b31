//! A record of one choice, with everything that decided it. `docs/receipts.md` describes the format.
//!
//! An unknown field is refused: it might be a setting that this version would ignore.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use verbatim_chat::{Call, Chat, Message, Rules, SamplingDefaults};
use verbatim_engine::{Bans, Penalties, PromptPicture, Request, Scored};
use verbatim_program::Sampler;

use crate::plan::JobPlan;
use crate::{Choice, Finish, Profile, Reply, sha256};

const VERSION: u64 = 2;
/// No stream holds more tokens.
const MAX_TOKENS: usize = 1 << 24;

/// What all the receipts of one loaded model say of it. None of it names a place on the machine.
#[derive(Debug, Clone, Default)]
pub struct Provenance {
    /// A Hugging Face id, or the last name of a folder.
    pub model: String,
    /// The commit that a Hugging Face id was resolved to.
    pub commit: Option<String>,
    pub load: Load,
    pub weights_digest: String,
    pub adapter: Option<RecordedAdapter>,
    pub arithmetic: String,
    /// The version of Verbatim, for its template engine, grammar compiler and parsers.
    pub release: String,
    /// Of each file that turns a request into ids and settings, or ids into text, by its name.
    pub text_digests: BTreeMap<String, String>,
}

/// The adapter that changed the weights.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RecordedAdapter {
    /// The last name of its folder.
    pub name: String,
    pub digest: String,
}

/// The load settings that change the weights.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Load {
    pub bits: Option<usize>,
    pub group_size: Option<usize>,
    pub random_weights: bool,
    /// Whether a model with LongRoPE took its frequencies for long streams.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub long_reach: bool,
}

/// A record of one choice. Version 1 has no `commit`, `adapter`, `setup`, `request`, `prompt_logprobs_sha256` or `reply`.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Receipt {
    pub version: u64,
    pub model: String,
    pub commit: Option<String>,
    pub load: Load,
    pub weights_digest: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adapter: Option<RecordedAdapter>,
    pub arithmetic: String,
    pub setup: Option<Setup>,
    pub request: Option<RecordedRequest>,
    pub prompt_token_ids: Vec<u32>,
    /// What the request's images became. Their files are in its body.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub prompt_pictures: Vec<RecordedPicture>,
    pub sampling: Sampling,
    /// The grammar and the thinking budget, if they limit the reply.
    pub rules: Option<Rules>,
    pub seed: u64,
    pub token_ids: Vec<u32>,
    pub logprobs_sha256: String,
    /// Present if the prompt was scored.
    pub prompt_logprobs_sha256: Option<String>,
    pub reply: Option<RecordedReply>,
}

/// One input of the vision tower: a resized image, or a tile of one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RecordedPicture {
    /// The position of its first placeholder in the prompt.
    pub start: usize,
    pub width: usize,
    pub height: usize,
    /// Of its size and its pixels.
    pub digest: String,
}

impl RecordedPicture {
    pub fn of(PromptPicture { start, picture }: &PromptPicture) -> Self {
        let digest = const_hex::encode(picture.digest());
        Self { start: *start, width: picture.width(), height: picture.height(), digest }
    }
}

/// All besides the weights that stood between the request and its reply.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Setup {
    pub fingerprint: String,
    pub release: String,
    pub context: usize,
    /// The server's own, which come before the checkpoint's.
    pub sampling_defaults: SamplingDefaults,
    pub text_digests: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RecordedRequest {
    pub route: String,
    /// JSON, kept as text so that no tool which saves the receipt can reorder it.
    pub body: String,
    /// Which of the request's prompts this is. `body` lists no other.
    pub prompt_index: usize,
    pub prompt_count: usize,
    /// The time that the template was given, in seconds since 1970, if it can print the time.
    pub clock: Option<i64>,
}

/// The settings of the picks, with every default filled in.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sampling {
    pub temperature: f32,
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub repetition_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub logit_bias: Vec<(u32, f32)>,
    pub end_token_ids: Vec<u32>,
    /// Which of its prompt's choices this is.
    pub choice: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub min_tokens: usize,
    #[serde(default, skip_serializing_if = "is_default")]
    pub allowed_token_ids: Vec<u32>,
    /// The tokens of the request's `bad_words`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub banned_sequences: Vec<Vec<u32>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub processed_logprobs: bool,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// What the tokens were read as.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RecordedReply {
    pub text: String,
    pub reasoning: String,
    pub calls: Vec<Call>,
    pub finish: RecordedFinish,
}

/// As [`Finish`], but telling the caller's interruption from the token limit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RecordedFinish {
    Complete,
    Calls,
    Limit,
    ContextFull,
    Interrupted,
    /// By the server's operator.
    Aborted,
}

/// The SHA-256 of the logprobs, as little-endian f32.
pub fn logprobs_digest(tokens: &[Scored]) -> String {
    sha256(tokens.iter().map(|scored| scored.logprob.to_le_bytes()))
}

impl RecordedFinish {
    pub fn of(choice: &Choice) -> Self {
        match choice.finish {
            Some(Finish::Complete) => Self::Complete,
            Some(Finish::Calls) => Self::Calls,
            Some(Finish::ContextFull) => Self::ContextFull,
            Some(Finish::Limit) if choice.is_aborted() => Self::Aborted,
            Some(Finish::Limit) if !choice.interrupted => Self::Limit,
            Some(Finish::Limit) | None => Self::Interrupted,
        }
    }
}

impl RecordedReply {
    pub fn of(choice: &Choice) -> Self {
        let Message { text, reasoning, calls, .. } = choice.message.clone();
        Self { text, reasoning, calls, finish: RecordedFinish::of(choice) }
    }
}

impl Receipt {
    pub(crate) fn new(plan: &JobPlan, reply: &Reply, index: usize) -> Self {
        let (profile, prompt_index) = (&plan.profile, index / plan.choices_per_prompt);
        let (prompt, choice) = (&reply.prompts[prompt_index], &reply.choices[index]);
        let request = plan.choice_request(index, prompt);
        let Provenance { model, commit, load, weights_digest, adapter, arithmetic, release, text_digests } =
            profile.provenance.clone();
        Self {
            version: VERSION,
            model,
            commit,
            load,
            weights_digest,
            adapter,
            arithmetic,
            setup: Some(Setup {
                fingerprint: profile.fingerprint.clone(),
                release,
                context: profile.context,
                sampling_defaults: profile.sampling,
                text_digests,
            }),
            request: plan.sent.as_ref().map(|sent| RecordedRequest {
                route: sent.route.clone(),
                body: sent.body(prompt_index),
                prompt_index,
                prompt_count: reply.prompts.len(),
                clock: plan.job.clock,
            }),
            prompt_token_ids: prompt.tokens.clone(),
            prompt_pictures: prompt.pictures.iter().map(RecordedPicture::of).collect(),
            sampling: Sampling::of(&request),
            rules: plan.rules.is_binding().then(|| Rules::clone(&plan.rules)),
            seed: choice.seed,
            token_ids: choice.tokens.iter().map(|scored| scored.token).collect(),
            logprobs_sha256: logprobs_digest(&choice.tokens),
            prompt_logprobs_sha256: plan.job.settings.score_prompt.then(|| logprobs_digest(&prompt.scores)),
            reply: Some(RecordedReply::of(choice)),
        }
    }

    /// Reads a receipt of any version so far. The error says what is wrong with it.
    pub fn from_json(json: &Value) -> Result<Self, String> {
        match json.get("version").and_then(Value::as_u64) {
            Some(1..=VERSION) => {}
            Some(other) => return Err(format!("it has version {other}, and this program reads up to {VERSION}")),
            None => return Err("it has no version".to_owned()),
        }
        let receipt = Self::deserialize(json).map_err(|error| error.to_string())?;
        let later_parts = [receipt.setup.is_some(), receipt.request.is_some(), receipt.reply.is_some()];
        if later_parts != [receipt.version > 1; 3] {
            return Err(
                "setup, request and reply are in every receipt of version 2, and in none of version 1".to_owned()
            );
        }
        let has_later_fields =
            receipt.commit.is_some() || receipt.adapter.is_some() || receipt.prompt_logprobs_sha256.is_some();
        if receipt.version == 1 && (has_later_fields || !receipt.prompt_pictures.is_empty()) {
            return Err("version 1 has no commit, no adapter, no pictures and no prompt_logprobs_sha256".to_owned());
        }
        let length = receipt.prompt_token_ids.len() + receipt.token_ids.len();
        if length.max(receipt.setup.as_ref().map_or(0, |setup| setup.context)) > MAX_TOKENS {
            return Err(format!("no stream holds more than {MAX_TOKENS} tokens"));
        }
        Ok(receipt)
    }

    /// The profile that wrote this receipt, if `chat` is that model's. `None` for version 1.
    pub fn profile(&self, chat: Arc<Chat>, vocabulary: usize) -> Option<Profile> {
        let Setup { fingerprint, release, context, sampling_defaults, text_digests } = self.setup.clone()?;
        Some(Profile {
            chat,
            name: self.model.clone(),
            fingerprint,
            context,
            vocabulary,
            sampling: sampling_defaults,
            clock: self.request.as_ref()?.clock,
            provenance: Provenance {
                model: self.model.clone(),
                commit: self.commit.clone(),
                load: self.load,
                weights_digest: self.weights_digest.clone(),
                adapter: self.adapter.clone(),
                arithmetic: self.arithmetic.clone(),
                release,
                text_digests,
            },
            adapter: None,
            adapters: None,
        })
    }

    /// What the engine was asked, by this receipt's own ids and settings, less the constraint.
    pub(crate) fn engine_request(&self) -> Request {
        let Sampling { temperature, top_k, top_p, min_p, choice, .. } = self.sampling;
        let Sampling { repetition_penalty, presence_penalty, frequency_penalty, .. } = self.sampling;
        Request {
            sampler: Sampler { temperature, top_k, top_p, min_p, seed: self.seed, choice },
            penalties: Penalties {
                repetition: repetition_penalty,
                presence: presence_penalty,
                frequency: frequency_penalty,
            },
            logit_bias: self.sampling.logit_bias.as_slice().into(),
            end_tokens: self.sampling.end_token_ids.clone(),
            bans: Bans {
                min_tokens: self.sampling.min_tokens,
                allowed_tokens: self.sampling.allowed_token_ids.as_slice().into(),
                sequences: self.sampling.banned_sequences.as_slice().into(),
            },
            processed_logprobs: self.sampling.processed_logprobs,
            ..Request::new(self.prompt_token_ids.clone())
        }
    }
}

impl Sampling {
    fn of(request: &Request) -> Self {
        let Sampler { temperature, top_k, top_p, min_p, choice, .. } = request.sampler;
        let Penalties { repetition, presence, frequency } = request.penalties;
        Self {
            temperature,
            top_k,
            top_p,
            min_p,
            repetition_penalty: repetition,
            presence_penalty: presence,
            frequency_penalty: frequency,
            logit_bias: request.logit_bias.to_vec(),
            end_token_ids: request.end_tokens.clone(),
            choice,
            min_tokens: request.bans.min_tokens,
            allowed_token_ids: request.bans.allowed_tokens.to_vec(),
            banned_sequences: request.bans.sequences.to_vec(),
            processed_logprobs: request.processed_logprobs,
        }
    }
}
