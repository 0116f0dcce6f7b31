//! The portable GPU back end's sampler, in plain code: its `sample.wgsl`, which sums masses as integers.

use verbatim_program::{Arithmetic, NoPick, Outcome, Pick, RunTotal, Sampler, noise_bits};

use super::math::{all_finite, exp, map_columns};
use super::sample::{gumbel, likeliest, uniform};
use crate::isa::{Vectors, vectorised};
use crate::simd::Simd;

/// The mass of the likeliest token.
const UNIT: u64 = match Arithmetic::PORTABLE_1.sampler.runs {
    RunTotal::Integers { fraction_bits } => 1 << fraction_bits,
    RunTotal::ChainInF64 | RunTotal::Tree(_) => panic!("masses are summed as integers"),
};

/// The pick that will stand at `position`.
pub fn pick(vectors: Vectors, logits: &[f32], pick: &Pick, position: u32) -> Outcome {
    if !all_finite(logits) {
        return Err(NoPick::NonFinite);
    }
    let adjusted = adjusted(logits, pick);
    let &best = likeliest(vectors, &adjusted, 1).first().ok_or(NoPick::NothingAllowed)?;
    let inverse_temperature = pick.sampler.inverse_temperature().filter(|_| adjusted[best as usize].is_finite());
    let sampled =
        inverse_temperature.map(|inverse| Distribution::new(vectors, &adjusted, inverse).truncated(&pick.sampler));
    let token = sampled.as_ref().map_or(best, |sampled| sampled.race(&pick.sampler, position));
    let reported = match sampled {
        _ if !pick.reports_processed() => Distribution::new(vectors, logits, 1.0),
        Some(sampled) => sampled,
        None => {
            return Ok(pick.report(
                token,
                || vec![token],
                |other| if other == token { 0.0 } else { f32::NEG_INFINITY },
            ));
        }
    };
    let log_total = reported.log_total();
    let logprob = |token: u32| match reported.is_admitted[token as usize] {
        true => reported.log_weights[token as usize] - log_total,
        false => f32::NEG_INFINITY,
    };
    Ok(pick.report(token, || likeliest(vectors, reported.logits, pick.top_logprobs), logprob))
}

fn adjusted(logits: &[f32], pick: &Pick) -> Vec<f32> {
    let mut adjusted = logits.to_vec();
    for by in &pick.adjustments {
        let logit = logits[by.token as usize];
        adjusted[by.token as usize] =
            if logit > 0.0 { logit / by.repetition } else { logit * by.repetition } + by.offset;
    }
    for (token, logit) in adjusted.iter_mut().enumerate() {
        let word = pick.allowed.as_ref().map_or(u32::MAX, |words| words.get(token / 32).copied().unwrap_or(0));
        if word >> (token % 32) & 1 == 0 || logit.is_nan() {
            *logit = f32::NEG_INFINITY;
        }
    }
    adjusted
}

/// Each array has an entry for each token.
struct Distribution<'a> {
    logits: &'a [f32],
    peak: f32,
    log_weights: Vec<f32>,
    weights: Vec<f32>,
    is_admitted: Vec<bool>,
}

impl<'a> Distribution<'a> {
    fn new(vectors: Vectors, logits: &'a [f32], inverse_temperature: f32) -> Self {
        // Adding zero makes the two zeros equal.
        let peak = logits.iter().copied().fold(f32::MIN, f32::max) + 0.0;
        let log_weights: Vec<f32> = logits.iter().map(|logit| (logit + 0.0 - peak) * inverse_temperature).collect();
        let mut weights = vec![0.0; logits.len()];
        vectorised!(vectors, v => map_columns!(v, weights, (x = log_weights) => exp(v, x)));
        Self { logits, peak, log_weights, weights, is_admitted: logits.iter().map(|logit| logit.is_finite()).collect() }
    }

    fn admitted(&self) -> impl Iterator<Item = usize> {
        (0..self.logits.len()).filter(|&token| self.is_admitted[token])
    }

    fn mass(&self, token: usize) -> u64 {
        (self.weights[token] * UNIT as f32) as u64
    }

    fn total_mass(&self) -> u64 {
        self.admitted().map(|token| self.mass(token)).sum()
    }

    fn truncated(mut self, sampler: &Sampler) -> Self {
        if sampler.top_k > 0 {
            self.keep_leaders(sampler.top_k.into(), |_, _| 1);
        }
        if let Some(fraction) = sampler.top_p_fraction() {
            let nucleus = (u128::from(self.total_mass()) * u128::from(fraction)) >> 32;
            self.keep_leaders((nucleus as u64).max(1), Self::mass);
        }
        for token in 0..self.logits.len() {
            self.is_admitted[token] &= self.logits[token] == self.peak || self.weights[token] >= sampler.min_p;
        }
        self
    }

    /// Keeps the fewest of the largest logits whose measures add up to `wanted`, and any that equal the last of them.
    fn keep_leaders(&mut self, wanted: u64, measure: fn(&Self, usize) -> u64) {
        let mut ranked: Vec<usize> = self.admitted().collect();
        ranked.sort_unstable_by(|&a, &b| self.logits[b].total_cmp(&self.logits[a]));
        let mut total = 0;
        let last = ranked.iter().find(|&&token| {
            total += measure(self, token);
            total >= wanted
        });
        if let Some(edge) = last.map(|&token| self.logits[token]) {
            ranked.into_iter().for_each(|token| self.is_admitted[token] = self.logits[token] >= edge);
        }
    }

    fn race(&self, sampler: &Sampler, position: u32) -> u32 {
        let (mut winner, mut best) = (0, f32::NEG_INFINITY);
        // No noise makes up for a weight of zero.
        for token in self.admitted().filter(|&token| self.weights[token] > 0.0) {
            let word = noise_bits(sampler.seed, sampler.choice, position, token as u32 / 4)[token % 4];
            let score = self.log_weights[token] + gumbel(uniform(word));
            if score > best {
                (winner, best) = (token as u32, score);
            }
        }
        winner
    }

    fn log_total(&self) -> f32 {
        let others = self.total_mass() - UNIT;
        libm::log1pf(((others >> 32) as f32).mul_add(4_294_967_296.0, others as u32 as f32) / UNIT as f32)
    }
}
