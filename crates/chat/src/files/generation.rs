//! `generation_config.json`. Each key with which transformers would pick other tokens is honoured or refused.
//!
//! Limits on a reply's length or time, and the number of replies, are the request's to give, and are passed over.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Settings;
use crate::Result;

/// The keys that are not supported, each with the value at which it does nothing. Null, false and an empty list do
/// nothing for any of them.
const UNSUPPORTED: [(&str, Option<f64>); 25] = [
    ("begin_suppress_tokens", None),
    ("constraints", None),
    ("diversity_penalty", Some(0.0)),
    ("dola_layers", None),
    ("encoder_no_repeat_ngram_size", Some(0.0)),
    ("encoder_repetition_penalty", Some(1.0)),
    ("epsilon_cutoff", Some(0.0)),
    ("eta_cutoff", Some(0.0)),
    ("exponential_decay_length_penalty", None),
    ("force_words_ids", None),
    ("forced_bos_token_id", None),
    ("forced_eos_token_id", None),
    ("guidance_scale", Some(1.0)),
    ("min_length", Some(0.0)),
    ("min_new_tokens", Some(0.0)),
    ("no_repeat_ngram_size", Some(0.0)),
    ("num_beam_groups", Some(1.0)),
    ("num_beams", Some(1.0)),
    ("penalty_alpha", Some(0.0)),
    ("sequence_bias", None),
    ("stop_strings", None),
    ("token_healing", None),
    ("top_h", None),
    ("typical_p", Some(1.0)),
    ("watermarking_config", None),
];

/// The other keys that transformers or the publishers' servers know. Those that are not read here change no token.
const KNOWN: &str = "temperature top_k top_p min_p repetition_penalty do_sample suppress_tokens bad_words_ids \
    eos_token_id bos_token_id pad_token_id decoder_start_token_id max_length max_new_tokens max_time \
    num_return_sequences early_stopping length_penalty renormalize_logits remove_invalid_values low_memory use_cache \
    cache_implementation cache_config max_cache_len prefill_chunk_size compile_config disable_compile \
    continuous_batching_config output_attentions output_hidden_states output_scores output_logits \
    return_dict_in_generate return_legacy_cache use_mtp is_assistant speculation_type num_assistant_tokens \
    num_assistant_tokens_schedule assistant_confidence_threshold assistant_early_exit assistant_lookbehind \
    assistant_ensemble_weight target_lookbehind prompt_lookup_num_tokens max_matching_ngram_size \
    attn_implementation transformers_version trust_remote_code";

/// The publisher's sampling settings.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SamplingDefaults {
    pub temperature: Option<f32>,
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    /// Only a server's own flags set this and those below.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub processed_logprobs: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seed: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_tokens: Option<usize>,
}

/// A bad value is refused here, or else every request would be refused for it.
pub(crate) fn sampling_defaults(settings: &Settings) -> Result<SamplingDefaults> {
    for (key, neutral) in UNSUPPORTED {
        let value = settings.get(key);
        let is_off = value.is_null() || *value == false || value.as_array().is_some_and(Vec::is_empty);
        if !is_off && neutral.is_none_or(|neutral| value.as_f64() != Some(neutral)) {
            return Err(settings.unsupported(key));
        }
    }
    let number = |key: &str, range: &str, holds: fn(f32) -> bool| match settings.get(key) {
        Value::Null => Ok(None),
        value => {
            let number = value.as_f64().map(|number| number as f32).filter(|&n| n.is_finite() && holds(n));
            number.map(Some).ok_or_else(|| settings.invalid(key, &format!("a number {range}")))
        }
    };
    let temperature = number("temperature", "from 0", |value| value >= 0.0)?;
    Ok(SamplingDefaults {
        temperature: if settings.flag("do_sample")? == Some(false) { Some(0.0) } else { temperature },
        // The cast makes -1, which some write for no limit, into 0.
        top_k: number("top_k", "from -1", |value| value >= -1.0)?.map(|count| count as u32),
        top_p: number("top_p", "from 0 to 1", |value| (0.0..=1.0).contains(&value))?,
        min_p: number("min_p", "from 0 to 1", |value| (0.0..=1.0).contains(&value))?,
        repetition_penalty: number("repetition_penalty", "above 0", |value| value > 0.0)?,
        ..SamplingDefaults::default()
    })
}

/// Names the keys that nothing here knows, which transformers passes over too.
pub(super) fn unknown_keys_warning(settings: &Settings) -> Option<String> {
    let unsupported = UNSUPPORTED.iter().map(|&(key, _)| key);
    let known: Vec<&str> = KNOWN.split_whitespace().chain(unsupported).collect();
    let keys = settings.entries.keys().map(String::as_str);
    let unknown: Vec<&str> = keys.filter(|key| !key.starts_with('_') && !known.contains(key)).collect();
    (!unknown.is_empty()).then(|| format!("{}: ignoring unknown settings {unknown:?}", settings.path.display()))
}

/// The tokens of the vocabulary that are never to be picked, sorted.
pub(crate) fn suppressed_tokens(settings: &Settings, vocabulary: usize) -> Result<Vec<u32>> {
    let mut tokens: Vec<u32> = settings.parse("suppress_tokens", "a list of token ids")?.unwrap_or_default();
    for word in settings.parse::<Vec<Vec<u32>>>("bad_words_ids", "a list of lists of token ids")?.unwrap_or_default() {
        let [token] = word[..] else { return Err(settings.unsupported("bad_words_ids")) };
        tokens.push(token);
    }
    tokens.retain(|&token| (token as usize) < vocabulary);
    tokens.sort_unstable();
    tokens.dedup();
    Ok(tokens)
}
