//! A record of one reply, with everything that decided it.

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use verbatim_chat::{Chat, Rules};
use verbatim_engine::{Penalties, Request};
use verbatim_program::{Pick, Sampler};
use verbatim_server::Record;

use crate::options::MAX_COUNT;
use crate::{WeightOptions, digest};

const VERSION: u64 = 1;

/// What all the receipts of one loaded model share.
pub struct Provenance {
    pub model: String,
    pub load: WeightOptions,
    pub weights: String,
    pub arithmetic: String,
}

/// An unknown field is refused: it might be a setting that this version would ignore.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Receipt {
    version: u64,
    /// A Hugging Face id or a folder.
    pub model: String,
    pub load: WeightOptions,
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
    digest::sha256(logprobs.into_iter().map(f32::to_le_bytes))
}

impl Receipt {
    pub(crate) fn new(provenance: &Provenance, record: &Record) -> Self {
        let request = &record.request;
        let Sampler { temperature, top_k, top_p, min_p, seed, choice } = request.sampler;
        let Penalties { repetition, presence, frequency } = request.penalties;
        Self {
            version: VERSION,
            model: provenance.model.clone(),
            load: provenance.load.clone(),
            weights_digest: provenance.weights.clone(),
            arithmetic: provenance.arithmetic.clone(),
            prompt_token_ids: request.prompt.clone(),
            sampling: Sampling {
                temperature,
                top_k,
                top_p,
                min_p,
                repetition_penalty: repetition,
                presence_penalty: presence,
                frequency_penalty: frequency,
                logit_bias: request.logit_bias.clone(),
                end_token_ids: request.end_tokens.clone(),
                choice,
            },
            rules: record.rules.cloned(),
            seed,
            token_ids: record.token_ids.to_vec(),
            logprobs_sha256: logprobs_digest(record.logprobs.iter().copied()),
        }
    }

    /// By way of text, where an f32 has its shortest digits: 0.8 and not 0.800000011920929.
    pub fn to_json(&self) -> Value {
        serde_json::to_string(self).and_then(|text| serde_json::from_str(&text)).expect("a receipt is plain data")
    }

    /// Reads a receipt, or a whole API reply that holds one.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let text = verbatim_checkpoint::decode_text(bytes).context("it is not UTF-8 text")?;
        let json: Value = serde_json::from_str(&text).context("it is not JSON")?;
        let json = json.pointer("/verbatim/receipt").unwrap_or(&json);
        match json.get("version").and_then(Value::as_u64) {
            Some(VERSION) => Ok(Self::deserialize(json)?),
            Some(other) => bail!("it has version {other}, and this program reads version {VERSION}"),
            None => bail!("it has no version"),
        }
    }

    /// What the sampler was asked for each reply token. Each also scores the recorded token. Only rules need `chat`.
    pub fn picks(&self, vocabulary: usize, chat: Option<&Chat>) -> Result<Vec<Pick>> {
        let (reply, length) = (&self.token_ids, self.prompt_token_ids.len() + self.token_ids.len());
        ensure!(length <= MAX_COUNT, "the receipt has {length} tokens, and no stream holds more than {MAX_COUNT}");
        if let Some(index) = reply.iter().position(|&token| token as usize >= vocabulary) {
            bail!("token {index} differs: the receipt has {}, and the vocabulary ends at {vocabulary}", reply[index]);
        }
        let mut request = self.request();
        if let Some(index) = reply.iter().position(|token| request.end_tokens.contains(token)) {
            ensure!(index + 1 == reply.len(), "token {index} ends the reply, but the receipt goes on");
        }
        if let Some(rules) = &self.rules {
            request.constraint = verbatim_server::constraint(chat.context("its rules need a tokenizer")?, rules)?;
        }
        let picks = verbatim_engine::picks_along(request, reply, vocabulary).context("the receipt is invalid")?;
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
            logit_bias: self.sampling.logit_bias.clone(),
            end_tokens: self.sampling.end_token_ids.clone(),
            ..Request::new(self.prompt_token_ids.clone())
        }
    }
}
