//! Picks and logprobs: `sample.cu`, `report.cu` and `picking.cuh`.

use std::cmp::Reverse;

use verbatim_program::{NoPick, Outcome, Pick, Sampler, SamplerOrder, noise_bits};

use crate::hardware::power_of_two;
use crate::maths::{dealt_sum, exponential, largest, logarithm, logarithm_1p, ordered, tree_sum};

/// The pick that will stand at `position`.
pub fn pick(logits: &[f32], pick: &Pick, position: usize, order: SamplerOrder) -> Outcome {
    if logits.iter().any(|logit| !logit.is_finite()) {
        return Err(NoPick::NonFinite);
    }
    let peak = largest(logits);
    let masses: Vec<f32> = logits.chunks(order.run_tokens).map(|run| run_mass(run, peak, order)).collect();
    let log_mass = logarithm_1p(tree_sum(&masses) - 1.0);
    let logprob = |token: u32| (logits[token as usize] + 0.0 - peak) - log_mass;

    let candidates = candidates(logits, pick);
    let best = candidates.iter().min_by_key(|candidate| candidate.rank()).ok_or(NoPick::NothingAllowed)?;
    let race = (pick.sampler.temperature != 0.0).then(|| Race::new(pick.sampler, position, best.logit));
    let token = race.as_ref().map_or(best.token, |race| race.winner(candidates.clone()));
    let likeliest = |all| first_ranked(all, pick.top_logprobs).iter().map(|candidate| candidate.token).collect();
    if !pick.reports_processed() {
        return Ok(pick.report(token, || likeliest(numbered(logits).collect()), logprob));
    }
    let mut logprobs = vec![f32::NEG_INFINITY; logits.len()];
    match race {
        None => logprobs[token as usize] = 0.0,
        Some(race) => race.write_logprobs(&race.admitted(candidates.clone()), &mut logprobs),
    }
    Ok(pick.report(token, || likeliest(candidates), |token| logprobs[token as usize]))
}

/// A run's share of the softmax's sum. It is summed against its own peak, and then rescaled to the row's.
fn run_mass(logits: &[f32], row_peak: f32, order: SamplerOrder) -> f32 {
    let peak = largest(logits);
    let masses: Vec<f32> = logits.iter().map(|logit| exponential(logit - peak)).collect();
    dealt_sum(&masses, order.lanes, order.neighbours) * exponential(peak - row_peak)
}

#[derive(Clone, Copy)]
struct Candidate {
    token: u32,
    logit: f32,
}

impl Candidate {
    /// Larger logits come first, and then lower tokens.
    fn rank(&self) -> (Reverse<u32>, u32) {
        (Reverse(ordered(self.logit)), self.token)
    }
}

fn numbered(logits: &[f32]) -> impl Iterator<Item = Candidate> {
    (0..).zip(logits).map(|(token, &logit)| Candidate { token, logit })
}

/// The first `count` candidates by rank, in order.
fn first_ranked(mut candidates: Vec<Candidate>, count: usize) -> Vec<Candidate> {
    if count < candidates.len() {
        candidates.select_nth_unstable_by_key(count, Candidate::rank);
        candidates.truncate(count);
    }
    candidates.sort_unstable_by_key(Candidate::rank);
    candidates
}

/// The tokens that may be picked, with their adjusted logits.
fn candidates(logits: &[f32], pick: &Pick) -> Vec<Candidate> {
    let mut adjusted = logits.to_vec();
    for by in &pick.adjustments {
        let logit = &mut adjusted[by.token as usize];
        let penalised = if *logit > 0.0 { *logit / by.repetition } else { *logit * by.repetition };
        *logit = (penalised + by.offset).min(f32::MAX);
    }
    let is_allowed = |token: u32| {
        let word = pick.allowed.as_ref().map_or(u32::MAX, |words| words.get(token as usize / 32).copied().unwrap_or(0));
        word >> (token % 32) & 1 == 1
    };
    numbered(&adjusted).filter(|candidate| candidate.logit > f32::NEG_INFINITY && is_allowed(candidate.token)).collect()
}

/// The Gumbel-max race of one row.
struct Race {
    sampler: Sampler,
    position: u32,
    /// The largest adjusted logit.
    peak: f32,
    inverse_temperature: f32,
}

impl Race {
    fn new(sampler: Sampler, position: usize, peak: f32) -> Self {
        Self { sampler, position: position as u32, peak, inverse_temperature: (1.0 / sampler.temperature).min(3e38) }
    }

    fn log_weight(&self, candidate: &Candidate) -> f32 {
        (candidate.logit - self.peak) * self.inverse_temperature
    }

    /// For top-p, which sums integers.
    fn mass(&self, candidate: &Candidate) -> u64 {
        (exponential(self.log_weight(candidate)) * power_of_two(31)).round_ties_even() as u64
    }

    /// The candidate's log weight plus its noise.
    fn score(&self, candidate: &Candidate) -> f32 {
        let words = noise_bits(self.sampler.seed, self.sampler.choice, self.position, candidate.token / 4);
        let uniform = ((words[candidate.token as usize % 4] as f32 + 0.5) * power_of_two(-32)).min(1f32.next_down());
        self.log_weight(candidate) - logarithm(-logarithm_1p(-uniform))
    }

    /// The candidates that pass top-k, top-p and min-p.
    fn admitted(&self, candidates: Vec<Candidate>) -> Vec<Candidate> {
        let Sampler { top_k, top_p, min_p, .. } = self.sampler;
        let mut ranked = first_ranked(candidates, usize::MAX);
        if let Some(&last) = (top_k as usize).checked_sub(1).and_then(|last| ranked.get(last)) {
            ranked.retain(|candidate| candidate.logit >= last.logit);
        }
        let mass_of = |candidates: &[Candidate]| candidates.iter().map(|candidate| self.mass(candidate)).sum::<u64>();
        let nucleus = f64::from(top_p) * mass_of(&ranked) as f64;
        let (mut admitted, mut above) = (Vec::new(), 0);
        for equals in ranked.chunk_by(|a, b| a.logit == b.logit) {
            if top_p >= 1.0 || above == 0 || (above as f64) < nucleus {
                admitted.extend(equals);
            }
            above += mass_of(equals);
        }
        let floor = logarithm(min_p).min(0.0);
        admitted.retain(|candidate| self.log_weight(candidate) >= floor);
        admitted
    }

    /// The total is a sum of integers, in units of 2^-40 of the largest mass.
    fn write_logprobs(&self, admitted: &[Candidate], logprobs: &mut [f32]) {
        let mass = |candidate| (exponential(self.log_weight(candidate)) * power_of_two(40)).round_ties_even() as u64;
        let beside_the_largest = admitted.iter().map(mass).sum::<u64>() - (1 << 40);
        let log_total = logarithm_1p(beside_the_largest as f32 * power_of_two(-40));
        for candidate in admitted {
            logprobs[candidate.token as usize] = (self.log_weight(candidate) + 0.0) - log_total;
        }
    }

    fn winner(&self, mut candidates: Vec<Candidate>) -> u32 {
        let Sampler { top_k, top_p, min_p, .. } = self.sampler;
        if let Some(&last) = first_ranked(candidates.clone(), top_k as usize).last() {
            candidates.retain(|candidate| candidate.logit >= last.logit);
        }
        let masses: Vec<_> = candidates.iter().map(|candidate| (candidate.logit, self.mass(candidate))).collect();
        let mass_above = |logit: f32| masses.iter().filter(|other| other.0 > logit).map(|other| other.1).sum::<u64>();
        let nucleus = f64::from(top_p) * mass_above(f32::NEG_INFINITY) as f64;
        let floor = logarithm(min_p).min(0.0);
        candidates.retain(|candidate| self.log_weight(candidate) >= floor);
        let mut runners: Vec<_> = candidates.iter().map(|candidate| (self.score(candidate), candidate)).collect();
        loop {
            let first = runners.iter().min_by_key(|(score, candidate)| (Reverse(ordered(*score)), candidate.token));
            let &(_, winner) = first.expect("the largest logit passes every filter");
            let above = mass_above(winner.logit);
            if top_p >= 1.0 || above == 0 || (above as f64) < nucleus {
                return winner.token;
            }
            // What top-p says of this winner, it says of all that are no larger.
            runners.retain(|(_, candidate)| candidate.logit > winner.logit);
        }
    }
}
