//! Picks a segment's tokens as a path, as [`Selector`] defines it.

use verbatim_program::{NoPick, Outcome, Picked, Sampler, Selector, noise_bits};

use super::Frame;
use super::math::{all_finite, dot};
use super::sample::{gumbel, likeliest, uniform};
use crate::isa::vectorised;
use crate::memory::with_scratch;
use crate::panels::Panels;

pub struct Selection<'a> {
    frame: &'a Frame<'a>,
    selector: &'a Selector,
    predecessors: Panels,
    successors: Panels,
}

/// A token and its score.
type Candidate = (u32, f32);

impl<'a> Selection<'a> {
    pub fn of(frame: &'a Frame) -> Option<Self> {
        let (selector, [predecessors, successors]) = frame.pass.program.selector().zip(frame.pass.codebooks)?;
        Some(Self { frame, selector, predecessors, successors })
    }

    /// `position` gives that of each pick's noise.
    pub fn run(&self, position: &(dyn Fn(usize) -> u32 + Sync)) -> Vec<Outcome> {
        let frame = self.frame;
        let candidates = frame.map(frame.picked_rows.len(), self.successors.rows, |index| self.candidates(index));
        let floats = self.selector.candidates * self.successors.columns;
        let paths = frame.map(frame.segments.len(), floats, |index| {
            let (first_row, segment) = frame.segments[index];
            let first_pick = frame.picked_rows.partition_point(|&row| row < first_row);
            let mut previous = frame.tokens[first_row];
            let path = (first_pick..).zip(&segment.picks).map(|(index, pick)| {
                let scored = self.rescore(&candidates[index], index, previous);
                let outcome = choose(&scored, &pick.sampler, position(index));
                previous = outcome.as_ref().map_or(0, |picked| picked.token);
                outcome
            });
            path.collect::<Vec<_>>()
        });
        paths.concat()
    }

    /// A pick's largest logits, in order of token. There are none if a logit is not finite.
    fn candidates(&self, pick: usize) -> Vec<Candidate> {
        // SAFETY: the last kernel has ended.
        let logits = unsafe { self.frame.grid(self.frame.pass.program.logits()).row(pick) };
        if !vectorised!(self.frame.vectors, _v => all_finite(logits)) {
            return Vec::new();
        }
        let mut tokens = likeliest(self.frame.vectors, logits, self.selector.candidates);
        tokens.sort_unstable();
        tokens.into_iter().map(|token| (token, logits[token as usize])).collect()
    }

    /// Adds to each candidate how well it follows `previous`.
    fn rescore(&self, candidates: &[Candidate], pick: usize, previous: u32) -> Vec<Candidate> {
        // SAFETY: the last kernel has ended.
        let (frame, gates) = (self.frame, unsafe { self.frame.grid(self.selector.gates).row(pick) });
        with_scratch(2 * gates.len(), |scratch| {
            let (gated, successor) = scratch.split_at_mut(gates.len());
            // An embedding may have more rows than the vocabulary, and any guess will do after one of those.
            frame.decode(&self.predecessors, (previous as usize).min(self.predecessors.rows - 1), gated);
            gated.iter_mut().zip(gates).for_each(|(factor, gate)| *factor *= gate);
            let rescore = |&(token, logit): &Candidate| {
                frame.decode(&self.successors, token as usize, successor);
                (token, logit + vectorised!(frame.vectors, v => dot(v, gated, successor)))
            };
            candidates.iter().map(rescore).collect()
        })
    }
}

fn choose(candidates: &[Candidate], sampler: &Sampler, position: u32) -> Outcome {
    if candidates.is_empty() || candidates.iter().any(|(_, score)| !score.is_finite()) {
        return Err(NoPick::NonFinite);
    }
    let peak = candidates.iter().fold(f32::MIN, |peak, &(_, score)| peak.max(score));
    let standing = |(token, score): Candidate| {
        if sampler.temperature == 0.0 {
            return score;
        }
        let word = noise_bits(sampler.seed, sampler.choice, position, token / 4)[token as usize % 4];
        (score - peak) / sampler.temperature + gumbel(uniform(word))
    };
    let (mut winner, mut best) = (candidates[0], f32::NEG_INFINITY);
    for (candidate, standing) in candidates.iter().map(|&candidate| (candidate, standing(candidate))) {
        if standing > best {
            (winner, best) = (candidate, standing);
        }
    }
    let total: f32 = candidates.iter().map(|(_, score)| libm::expf(score - peak)).sum();
    Ok(Picked { token: winner.0, logprob: winner.1 - peak - libm::logf(total), top: Vec::new(), scored: None })
}
