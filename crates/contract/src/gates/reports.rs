//! Processed logprobs, and the logprobs of listed tokens.

use std::collections::HashMap;

use verbatim_program::{MAX_LISTED_TOKENS, Outcome, Pick, Picked, Step};

use super::sampler::{describe, requests};
use crate::operands::Random;
use crate::reference::sampler::{Processed, processed};
use crate::report::{Checked, Failure};
use crate::rounding::{ULP, sum_error};
use crate::trial::Trial;

/// Neither changes a pick. A listed token has the bits that it has when it is scored or among the likeliest, and
/// processed logprobs are those of the reference.
pub fn processed_and_listed(trial: &mut Trial) -> Checked {
    let (step, vocabulary) = (requests(trial), trial.program.vocabulary());
    let raw = trial.rig.executor.run(&step)?.into_picks();
    let logits = trial.rig.executor.logits()?;
    for is_processed in [false, true] {
        let step = with_picks(&step, |_, pick| Pick { processed: is_processed, ..pick.clone() });
        let unlisted = trial.rig.executor.run(&step)?.into_picks();
        let listing = with_picks(&step, |index, pick| Pick {
            listed: Some(tokens_to_list(pick, &unlisted[index], vocabulary).into()),
            ..pick.clone()
        });
        let listed = trial.rig.executor.run(&listing)?.into_picks();
        for (index, (segment, logits)) in listing.segments.iter().zip(logits.chunks(vocabulary)).enumerate() {
            let verdict = match (&raw[index], &unlisted[index], &listed[index]) {
                (Ok(raw), Ok(unlisted), Ok(listed)) => judge(logits, &segment.picks[0], [raw, unlisted, listed]),
                (raw, unlisted, listed) if raw == unlisted && raw == listed => Ok(()),
                outcomes => Err(format!("the outcomes differ: {outcomes:?}")),
            };
            verdict.map_err(|cause| Failure(format!("{}, processed {is_processed}: {cause}", describe(segment))))?;
        }
    }
    Ok(())
}

/// The step with another pick for each of its segments, which is given with its index.
fn with_picks(step: &Step, change: impl Fn(usize, &Pick) -> Pick) -> Step {
    let mut step = step.clone();
    for (index, segment) in step.segments.iter_mut().enumerate() {
        segment.picks[0] = change(index, &segment.picks[0]);
    }
    step
}

/// Those that `outcome` reports, and then random ones up to the limit.
fn tokens_to_list(pick: &Pick, outcome: &Outcome, vocabulary: usize) -> Vec<u32> {
    let mut tokens: Vec<u32> = outcome.iter().flat_map(|picked| reported(pick, picked)).map(|entry| entry.0).collect();
    tokens.extend(Random::new(pick.sampler.seed).tokens(MAX_LISTED_TOKENS - tokens.len(), vocabulary));
    tokens
}

fn reported(pick: &Pick, picked: &Picked) -> Vec<(u32, f32)> {
    [(picked.token, picked.logprob)]
        .into_iter()
        .chain(pick.score.zip(picked.scored))
        .chain(picked.top.clone())
        .collect()
}

/// `pick` gave `listed`. Without its list it gave `unlisted`, and as a raw pick `raw`.
fn judge(logits: &[f32], pick: &Pick, [raw, unlisted, listed]: [&Picked; 3]) -> Result<(), String> {
    if unlisted.token != raw.token || (Picked { top: unlisted.top.clone(), ..listed.clone() }) != *unlisted {
        return Err(format!("asking changed the pick: {raw:?}, {unlisted:?}, token {}", listed.token));
    }
    let is_as_listed = listed.top.iter().map(|entry| &entry.0).eq(pick.listed.as_deref().unwrap_or_default());
    if !is_as_listed || !listed.top.starts_with(&reported(pick, unlisted)) {
        return Err(format!("listed as {:?}, and reported as {unlisted:?}", listed.top));
    }
    if !pick.reports_processed() {
        return if unlisted == raw { Ok(()) } else { Err(format!("{unlisted:?} is not the raw {raw:?}")) };
    }
    let reference = processed(logits, pick);
    let likeliest = reference.exponents.iter().map(|entry| entry.0).take(unlisted.top.len());
    let is_long_enough = unlisted.top.len() >= reference.certain.min(pick.top_logprobs);
    if !is_long_enough || unlisted.top.len() > pick.top_logprobs || !unlisted.top.iter().map(|it| it.0).eq(likeliest) {
        return Err(format!("the likeliest are not {:?}", unlisted.top));
    }
    judge_values(&reference, &listed.top)
}

fn judge_values(Processed { exponents, certain }: &Processed, got: &[(u32, f32)]) -> Result<(), String> {
    let log_total = |count: usize| exponents[..count].iter().map(|entry| entry.1.exp()).sum::<f64>().ln();
    let [least_total, most_total] = [*certain, exponents.len()].map(log_total);
    let places: HashMap<u32, usize> = exponents.iter().enumerate().map(|(place, entry)| (entry.0, place)).collect();
    for &(token, logprob) in got {
        let is_right = match places.get(&token) {
            None => logprob == f32::NEG_INFINITY,
            Some(place) if logprob == f32::NEG_INFINITY => place >= certain,
            Some(&place) => {
                let exponent = exponents[place].1;
                let bound = sum_error(exponents.len()) + 8.0 * ULP * (1.0 + exponent.abs() + most_total);
                (exponent - most_total - bound..=exponent - least_total + bound).contains(&f64::from(logprob))
            }
        };
        if !is_right {
            let wanted = places.get(&token).map(|&place| exponents[place].1 - least_total);
            return Err(format!("token {token} has logprob {logprob:e}, wanted {wanted:?}"));
        }
    }
    Ok(())
}
