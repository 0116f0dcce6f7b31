//! A record of one reply, with everything that decided it.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use verbatim_chat::{Chat, Rules};
use verbatim_engine::{Penalties, Request};
use verbatim_program::{Pick, Sampler};

use crate::grammar::constraint;
use crate::plan::JobPlan;
use crate::{Reply, sha256};

const VERSION: u64 = 2;
/// No stream holds more tokens.
const MAX_COUNT: usize = 1 << 24;

/// The load settings that change the weights.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Load {
    pub bits: Option<usize>,
    pub group_size: Option<usize>,
    pub random_weights: bool,
}

/// What all the receipts of one loaded model share.
#[derive(Debug, Clone, Default)]
pub struct Provenance {
    pub model: String,
    pub load: Load,
    pub weights: String,
    pub arithmetic: String,
}

/// An unknown field is refused: it might be a setting that this version would ignore.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Receipt {
    pub version: u64,
    /// A Hugging Face id or a folder.
    pub model: String,
    pub load: Load,
    pub weights_digest: String,
    pub arithmetic: String,
    pub prompt_token_ids: Vec<u32>,
    sampling: Sampling,
    /// The grammar and the thinking budget, if they limit the reply.
    pub rules: Option<Rules>,
    seed: u64,
    pub token_ids: Vec<u32>,
    /// Of the reply's logprobs as little-endian f32.
    pub logprobs_sha256: String,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Sampling {
    temperature: f32,
    top_k: u32,
    top_p: f32,
    min_p: f32,
    repetition_penalty: f32,
    presence_penalty: f32,
    frequency_penalty: f32,
    logit_bias: Vec<(u32, f32)>,
    end_token_ids: Vec<u32>,
    choice: u32,
}

pub fn logprobs_digest(logprobs: impl IntoIterator<Item = f32>) -> String {
    sha256(logprobs.into_iter().map(f32::to_le_bytes))
}

impl Receipt {
    pub(crate) fn new(plan: &JobPlan, reply: &Reply, choice: usize) -> Self {
        let (provenance, tokens) = (&plan.profile.provenance, &reply.choices[choice].tokens);
        let request = plan.request(choice / plan.choices_per_prompt, &reply.prompt_of(choice).tokens);
        let Sampler { temperature, top_k, top_p, min_p, seed, .. } = request.sampler;
        let Penalties { repetition, presence, frequency } = request.penalties;
        Self {
            version: VERSION,
            model: provenance.model.clone(),
            load: provenance.load,
            weights_digest: provenance.weights.clone(),
            arithmetic: provenance.arithmetic.clone(),
            prompt_token_ids: request.prompt.tokens.to_vec(),
            sampling: Sampling {
                temperature,
                top_k,
                top_p,
                min_p,
                repetition_penalty: repetition,
                presence_penalty: presence,
                frequency_penalty: frequency,
                logit_bias: request.logit_bias.to_vec(),
                end_token_ids: request.end_tokens.clone(),
                choice: (choice % plan.choices_per_prompt) as u32,
            },
            rules: plan.rules.is_binding().then(|| Rules::clone(&plan.rules)),
            seed,
            token_ids: tokens.iter().map(|scored| scored.token).collect(),
            logprobs_sha256: logprobs_digest(tokens.iter().map(|scored| scored.logprob)),
        }
    }

    /// Reads a receipt, or a whole API reply that holds one.
    pub fn parse(text: &str) -> Result<Self, String> {
        let json: Value = serde_json::from_str(text).map_err(|error| format!("it is not JSON: {error}"))?;
        let json = json.pointer("/verbatim/receipt").unwrap_or(&json);
        match json.get("version").and_then(Value::as_u64) {
            Some(1..=VERSION) => Self::deserialize(json).map_err(|error| error.to_string()),
            Some(other) => Err(format!("it has version {other}, and this program reads up to version {VERSION}")),
            None => Err("it has no version".to_owned()),
        }
    }

    /// What the sampler was asked for each reply token. Each also scores the recorded token. Only rules need `chat`.
    pub fn picks(&self, vocabulary: usize, chat: Option<&Chat>) -> Result<Vec<Pick>, String> {
        let (reply, length) = (&self.token_ids, self.prompt_token_ids.len() + self.token_ids.len());
        if length > MAX_COUNT {
            return Err(format!("the receipt has {length} tokens, and no stream holds more than {MAX_COUNT}"));
        }
        if let Some(index) = reply.iter().position(|&token| token as usize >= vocabulary) {
            let token = reply[index];
            return Err(format!(
                "token {index} differs: the receipt has {token}, and the vocabulary ends at {vocabulary}"
            ));
        }
        let mut request = self.request();
        if let Some(index) = reply.iter().position(|token| request.end_tokens.contains(token))
            && index + 1 < reply.len()
        {
            return Err(format!("token {index} ends the reply, but the receipt goes on"));
        }
        if let Some(rules) = &self.rules {
            let chat = chat.ok_or("its rules need a tokenizer")?;
            request.constraint = constraint(chat, rules).map_err(|error| error.to_string())?;
        }
        let picks = verbatim_engine::picks_along(request, reply, vocabulary);
        let picks = picks.map_err(|refusal| format!("the receipt is invalid: {refusal}"))?;
        Ok(picks.into_iter().zip(reply).map(|(pick, &token)| Pick { score: Some(token), ..pick }).collect())
    }

    /// The request that was answered, less its constraint.
    fn request(&self) -> Request {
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
            ..Request::new(self.prompt_token_ids.clone())
        }
    }
}
