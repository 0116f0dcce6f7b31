//! Picks tokens, as `verbatim_program`'s `pick` module defines them, without sorting the vocabulary.
//!
//! The admitted tokens are those above some logit. So the sampler runs the Gumbel race, asks whether the winner is
//! admitted, and if not, races again among the tokens above it. Each race discards a random share of the mass that is
//! left, so about `1 + ln(1 / top_p)` are needed.

use verbatim_program::{NoPick, Outcome, Pick, Sampler, noise_bits};

use super::Frame;
use super::math::{all_finite, exp, largest};
use super::select::Selection;
use crate::arithmetic::RUN;
use crate::faults::Fault;
use crate::isa::{Vectors, vectorised};
use crate::memory::with_scratch;
use crate::simd::{LANES, Simd};

/// Tokens whose noise is made together: a vector of Philox counters.
const NOISE_TOKENS: usize = 4 * LANES;

/// A pick has the noise of the position `ahead` of its row's.
pub fn run(frame: &Frame, ahead: usize) -> Vec<Outcome> {
    let position = |index: usize| {
        let row = frame.picked_rows[index];
        (if frame.has(Fault::NoiseByRow) { row } else { frame.positions[row] }).wrapping_add(ahead) as u32
    };
    if let Some(selection) = Selection::of(frame) {
        return selection.run(&position);
    }
    let picks: Vec<&Pick> = frame.segments.iter().flat_map(|(_, segment)| &segment.picks).collect();
    let logits = frame.grid(frame.pass.program.logits());
    frame.map(picks.len(), 4 * logits.shape.width, |index| {
        // SAFETY: the last kernel has ended.
        pick(frame.vectors, unsafe { logits.row(index) }, picks[index], position(index))
    })
}

fn pick(vectors: Vectors, logits: &[f32], pick: &Pick, position: u32) -> Outcome {
    if !vectorised!(vectors, _v => all_finite(logits)) {
        return Err(NoPick::NonFinite);
    }
    let padded = logits.len().next_multiple_of(NOISE_TOKENS);
    if pick.reports_processed() {
        return with_scratch(3 * padded, |scratch| pick_processed(vectors, logits, pick, position, scratch));
    }
    let peak = vectorised!(vectors, v => largest(v, logits, f32::MIN));
    let log_total = libm::log(vectorised!(vectors, v => total_mass(v, logits, peak))) as f32;
    let logprob = |token: u32| logits[token as usize] - peak - log_total;
    let token = if pick.sampler.temperature == 0.0 && pick.adjustments.is_empty() && pick.allowed.is_none() {
        likeliest(vectors, logits, 1)[0]
    } else {
        with_scratch(3 * padded, |scratch| {
            let (adjusted, scratch) = scratch.split_at_mut(padded);
            adjust(logits, pick, adjusted);
            choose(vectors, adjusted, &pick.sampler, position, scratch).map(|(token, _)| token)
        })?
    };
    Ok(pick.report(token, || likeliest(vectors, logits, pick.top_logprobs), logprob))
}

/// A pick with the logprobs of the distribution that it was drawn from. `scratch` is three padded rows.
fn pick_processed(vectors: Vectors, logits: &[f32], pick: &Pick, position: u32, scratch: &mut [f32]) -> Outcome {
    let (adjusted, scratch) = scratch.split_at_mut(scratch.len() / 3);
    adjust(logits, pick, adjusted);
    let (winner, race) = choose(vectors, adjusted, &pick.sampler, position, scratch)?;
    let Some(mut race) = race else {
        return Ok(pick.report(winner, || vec![winner], |token| if token == winner { 0.0 } else { f32::NEG_INFINITY }));
    };
    let edge = race.edge(vectors);
    race.drop_unadmitted(edge);
    let log_total = libm::log(vectorised!(vectors, v => race.mass_above(v, edge))) as f32;
    let logprob = |token: u32| match race.is_admitted(token as usize, edge) {
        true => (race.logits[token as usize] - race.peak) / race.temperature - log_total,
        false => f32::NEG_INFINITY,
    };
    Ok(pick.report(winner, || likeliest(vectors, race.logits, pick.top_logprobs), logprob))
}

/// The sum of `exp(logit - peak)`.
#[inline(always)]
fn total_mass<V: Simd>(v: V, logits: &[f32], peak: f32) -> f64 {
    let mut total = 0.0;
    for run in logits.chunks(RUN) {
        let mut sum = v.splat(0.0);
        for chunk in run.chunks(LANES) {
            sum = sum + exp(v, v.load_or(chunk, f32::NEG_INFINITY) - v.splat(peak));
        }
        total += f64::from(v.sum_lanes(sum));
    }
    total
}

fn adjust(logits: &[f32], pick: &Pick, adjusted: &mut [f32]) {
    adjusted[..logits.len()].copy_from_slice(logits);
    adjusted[logits.len()..].fill(f32::NEG_INFINITY);
    for adjustment in &pick.adjustments {
        let logit = &mut adjusted[adjustment.token as usize];
        *logit = if *logit > 0.0 { *logit / adjustment.repetition } else { *logit * adjustment.repetition };
        *logit += adjustment.offset;
    }
    let Some(allowed) = &pick.allowed else { return };
    for (index, logits) in adjusted.as_chunks_mut::<32>().0.iter_mut().enumerate() {
        let word = allowed.get(index).copied().unwrap_or(0);
        for (bit, logit) in logits.iter_mut().enumerate() {
            *logit = if word & 1 << bit == 0 { f32::NEG_INFINITY } else { *logit };
        }
    }
}

/// The lanes whose bits are set.
#[inline(always)]
fn lanes_of(mut mask: u16) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = mask.trailing_zeros() as usize;
        mask &= mask.wrapping_sub(1);
        (lane < LANES).then_some(lane)
    })
}

/// Up to `count` tokens above minus infinity, from the largest down, ties to the lower id.
pub(super) fn likeliest(vectors: Vectors, logits: &[f32], count: usize) -> Vec<u32> {
    if count == 0 {
        return Vec::new();
    }
    // Adding zero makes the two zeros equal.
    let order = |a: &u32, b: &u32| (logits[*b as usize] + 0.0).total_cmp(&(logits[*a as usize] + 0.0)).then(a.cmp(b));
    let (mut found, mut floor) = (Vec::new(), f32::NEG_INFINITY);
    vectorised!(vectors, v => for (index, chunk) in logits.chunks(LANES).enumerate() {
        let above = v.less_mask(v.splat(floor), v.load_or(chunk, f32::NEG_INFINITY));
        if above != 0 {
            found.extend(lanes_of(above).map(|lane| (index * LANES + lane) as u32));
            if found.len() / 2 >= count {
                floor = logits[*found.select_nth_unstable_by(count - 1, order).1 as usize];
                found.truncate(count);
            }
        }
    });
    found.sort_unstable_by(order);
    found.truncate(count);
    found
}

/// The token, and the race that it won unless it had no rival.
fn choose<'a>(
    vectors: Vectors,
    logits: &'a [f32],
    sampler: &Sampler,
    position: u32,
    scratch: &'a mut [f32],
) -> Result<(u32, Option<Race<'a>>), NoPick> {
    let top_k = Some(sampler.top_k as usize).filter(|&k| sampler.temperature > 0.0 && k > 0 && k < logits.len());
    let leaders = likeliest(vectors, logits, top_k.unwrap_or(1));
    let (Some(&first), Some(&last)) = (leaders.first(), leaders.last()) else { return Err(NoPick::NothingAllowed) };
    let peak = logits[first as usize];
    if sampler.temperature == 0.0 || peak == f32::INFINITY {
        return Ok((first, None));
    }
    let (masses, draws) = scratch.split_at_mut(logits.len());
    // Only tokens above the floor take part.
    let mut floor = if top_k.is_some() { logits[last as usize].next_down() } else { f32::NEG_INFINITY };
    let Sampler { temperature, top_p, min_p, .. } = *sampler;
    let mut race = Race { logits, masses, draws, peak, temperature, first_floor: floor, min_p, nucleus: None };
    vectorised!(vectors, v => race.prepare(v, floor, sampler, position));
    race.nucleus = (top_p < 1.0).then(|| f64::from(top_p) * vectorised!(vectors, v => race.mass_above(v, floor)));
    loop {
        let winner = vectorised!(vectors, v => race.winner(v, floor, first as usize));
        floor = logits[winner];
        if floor == peak || race.masses[winner] >= min_p && race.is_in_nucleus(vectors, floor) {
            return Ok((winner as u32, Some(race)));
        }
    }
}

/// The arrays are as long as each other, a multiple of [`NOISE_TOKENS`].
struct Race<'a> {
    logits: &'a [f32],
    /// `exp((logit - peak) / temperature)` above the first floor, and zero below.
    masses: &'a mut [f32],
    /// The `u` of each token's noise, wherever a token is above the first floor.
    draws: &'a mut [f32],
    peak: f32,
    temperature: f32,
    /// Top-k admits the logits above this.
    first_floor: f32,
    min_p: f32,
    /// The mass that top-p keeps, if it is on.
    nucleus: Option<f64>,
}

impl Race<'_> {
    fn is_in_nucleus(&self, vectors: Vectors, logit: f32) -> bool {
        self.nucleus.is_none_or(|mass| vectorised!(vectors, v => self.mass_above(v, logit)) < mass)
    }

    /// Top-k and top-p admit just the logits above this. It is found by bisection over the floats, in their order.
    fn edge(&self, vectors: Vectors) -> f32 {
        if self.nucleus.is_none() {
            return self.first_floor;
        }
        // This turns the bits of floats into integers of the same order, and back.
        let ordered = |bits: i32| bits ^ (bits >> 31 & i32::MAX);
        let float = |key: i32| f32::from_bits(ordered(key) as u32);
        let [mut outside, mut inside] = [self.first_floor, self.peak].map(|logit| ordered(logit.to_bits() as i32));
        while outside + 1 < inside {
            let middle = outside.midpoint(inside);
            if self.is_in_nucleus(vectors, float(middle)) { inside = middle } else { outside = middle }
        }
        // The two zeros are equal, and have different keys.
        float(outside).min(self.peak.next_down())
    }

    fn is_admitted(&self, token: usize, edge: f32) -> bool {
        self.logits[token] == self.peak || self.logits[token] > edge && self.masses[token] >= self.min_p
    }

    /// Takes away the mass of each token that is not admitted.
    fn drop_unadmitted(&mut self, edge: f32) {
        for token in 0..self.logits.len() {
            self.masses[token] = if self.is_admitted(token, edge) { self.masses[token] } else { 0.0 };
        }
    }

    #[inline(always)]
    fn prepare<V: Simd>(&mut self, v: V, floor: f32, sampler: &Sampler, position: u32) {
        let groups = self.logits.chunks(NOISE_TOKENS).zip(self.masses.chunks_mut(NOISE_TOKENS));
        for (index, ((logits, masses), draws)) in groups.zip(self.draws.as_chunks_mut().0).enumerate() {
            let mut entered = 0;
            for (logits, masses) in logits.as_chunks().0.iter().zip(masses.as_chunks_mut().0) {
                let logits = v.load(logits);
                let mass = exp(v, (logits - v.splat(self.peak)) / v.splat(self.temperature));
                v.store(v.if_less(v.splat(floor), logits, mass, v.splat(0.0)), masses);
                entered |= v.less_mask(v.splat(floor), logits);
            }
            if entered != 0 {
                draw(sampler, position, (index * LANES) as u32, draws);
            }
        }
    }

    /// Rounding is monotonic, so this never grows with `logit`, and the admitted tokens have no gaps.
    #[inline(always)]
    fn mass_above<V: Simd>(&self, v: V, logit: f32) -> f64 {
        let mut total = 0.0;
        for (logits, masses) in self.logits.chunks(RUN).zip(self.masses.chunks(RUN)) {
            let mut sum = v.splat(0.0);
            for (logits, masses) in logits.as_chunks().0.iter().zip(masses.as_chunks().0) {
                sum = sum + v.if_less(v.splat(logit), v.load(logits), v.load(masses), v.splat(0.0));
            }
            total += f64::from(v.sum_lanes(sum));
        }
        total
    }

    /// Noise is at most `-ln u`, so only a token whose mass exceeds `u * exp(best)` can win. Few do, and only they need
    /// logarithms. `leader` is any token above the floor.
    #[inline(always)]
    fn winner<V: Simd>(&self, v: V, floor: f32, leader: usize) -> usize {
        // Far wider than any rounding on either side of that bound.
        const MARGIN: f32 = 0.01;
        let (mut winner, mut best) = (leader, self.score(leader));
        let mut bar = libm::expf(best - MARGIN);
        let chunks = self.logits.as_chunks().0.iter().zip(self.masses.as_chunks().0).zip(self.draws.as_chunks().0);
        for (index, ((logits, masses), draws)) in chunks.enumerate() {
            let entered = v.less_mask(v.splat(floor), v.load(logits));
            for lane in lanes_of(entered & v.less_mask(v.load(draws) * v.splat(bar), v.load(masses))) {
                let (token, score) = (index * LANES + lane, self.score(index * LANES + lane));
                if score > best || score == best && token < winner {
                    (winner, best, bar) = (token, score, libm::expf(score - MARGIN));
                }
            }
        }
        winner
    }

    fn score(&self, token: usize) -> f32 {
        (self.logits[token] - self.peak) / self.temperature + gumbel(self.draws[token])
    }
}

/// The `u` of sixteen quads of tokens. The first loop is shaped for the compiler to vectorise across quads.
#[inline(always)]
fn draw(sampler: &Sampler, position: u32, first_quad: u32, draws: &mut [f32; NOISE_TOKENS]) {
    let mut words = [[0; 4]; LANES];
    for (quad, words) in words.iter_mut().enumerate() {
        *words = noise_bits(sampler.seed, sampler.choice, position, first_quad.wrapping_add(quad as u32));
    }
    for (draw, &word) in draws.iter_mut().zip(words.as_flattened()) {
        *draw = uniform(word);
    }
}

#[inline(always)]
pub(super) fn uniform(word: u32) -> f32 {
    ((word as f32 + 0.5) / 4_294_967_296.0).min(1f32.next_down())
}

pub(super) fn gumbel(uniform: f32) -> f32 {
    -libm::logf(-libm::log1pf(-uniform))
}
