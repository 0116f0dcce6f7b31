//! How to generate: the fields that mean the same on every route, under the names that other servers give them too.

use std::collections::BTreeMap;

use verbatim_core::{Profile, Settings};
use verbatim_program::MAX_TOP_LOGPROBS;

use super::json::Limit;
use super::{Fields, Node};
use crate::Result;

/// The first that is given counts, after the route's own.
const LIMIT_NAMES: [&str; 6] =
    ["max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens", "n_predict", "num_predict"];

/// `own_limit` is the route's name for the token limit, and `usual_limit` holds if neither the request, by any name, nor
/// the server has one.
pub(crate) fn settings(
    profile: &Profile,
    body: &mut Fields,
    own_limit: &str,
    usual_limit: Option<usize>,
) -> Result<Settings> {
    let limit_names = [&[own_limit][..], &LIMIT_NAMES].concat();
    let Limit(max_tokens) =
        body.setting("max_tokens", &limit_names)?.unwrap_or(Limit(profile.sampling.max_tokens.or(usual_limit)));
    // Opening these refuses whatever in them would change the reply.
    body.object("options")?;
    body.object("prompt_cache_options")?;
    let top_k = body.take::<Limit>("top_k")?.map(|Limit(count)| count.unwrap_or(0).try_into().unwrap_or(u32::MAX));
    let (temperature, is_greedy) = (body.take("temperature")?, body.take("do_sample")? == Some(false));
    Ok(Settings {
        seed: seed(body, profile.sampling.seed)?,
        temperature: if is_greedy { Some(0.0) } else { temperature },
        top_p: body.take("top_p")?,
        min_p: body.take("min_p")?,
        repetition_penalty: body.setting("repetition_penalty", &["repetition_penalty", "repeat_penalty"])?,
        presence_penalty: body.or_default("presence_penalty")?,
        frequency_penalty: body.or_default("frequency_penalty")?,
        logit_bias: body.or_default::<BTreeMap<u32, f32>>("logit_bias")?.into_iter().collect(),
        stop: stops(body)?,
        stop_tokens: body.or_default("stop_token_ids")?,
        show_special_tokens: body.take("skip_special_tokens")? == Some(false),
        no_drafts: body.take("draft")? == Some(false),
        no_cache: body.first_of(&["cache", "cache_prompt"])? == Some(false),
        receipt: body.or_default("receipt")?,
        top_k,
        max_tokens,
        ignore_end: body.or_default("ignore_eos")?,
        min_tokens: body.setting("min_tokens", &["min_tokens", "min_new_tokens"])?.unwrap_or(0),
        include_stop: body.or_default("include_stop_str_in_output")?,
        allowed_tokens: body.or_default("allowed_token_ids")?,
        bad_words: body.list("bad_words")?.iter().map(Node::get).collect::<Result<_>>()?,
        processed_logprobs: processed_logprobs(body)?,
        ..Settings::default()
    })
}

/// vLLM's names for its own flag work too.
fn processed_logprobs(body: &mut Fields) -> Result<Option<bool>> {
    match body.take::<String>("logprobs_mode")?.as_deref() {
        None => Ok(None),
        Some("raw" | "raw_logprobs") => Ok(Some(false)),
        Some("processed" | "processed_logprobs") => Ok(Some(true)),
        Some(_) => Err(body.invalid("logprobs_mode", "must be raw or processed")),
    }
}

fn stops(body: &mut Fields) -> Result<Vec<String>> {
    let mut stops = Vec::new();
    for given in [body.node("stop"), body.node("stop_sequences")].into_iter().flatten() {
        given.stands_for("stop");
        for stop in given.one_or_more()? {
            stops.push(stop.get()?);
        }
    }
    Ok(stops)
}

/// Other servers take -1 to ask for a fresh seed. Any other negative one counts by its 64 bits.
fn seed(body: &mut Fields, usual: Option<u64>) -> Result<Option<u64>> {
    match body.first_of::<i128>(&["seed", "sampling_seed", "random_seed"])? {
        None => Ok(usual),
        Some(-1) => Ok(None),
        Some(seed) if (i64::MIN.into()..=u64::MAX.into()).contains(&seed) => Ok(Some(seed as u64)),
        Some(_) => Err(body.invalid("seed", "must fit in 64 bits")),
    }
}

/// How many of the likeliest tokens the field `name` asks for.
pub(crate) fn top_logprobs(body: &mut Fields, name: &str) -> Result<Option<usize>> {
    match body.take(name)? {
        Some(count) if count > MAX_TOP_LOGPROBS => {
            Err(body.invalid(name, format_args!("must be at most {MAX_TOP_LOGPROBS}")))
        }
        count => Ok(count),
    }
}
