//! The ops that only draft networks have, and the selector.

use verbatim_program::{Result, Sampler, Selector, UNSCORED_LOGIT};

use super::product;
use super::rowwise::sum;
use super::sampler::{CLEAR_LEAD, gumbel, ranked};
use crate::rounding::{Bounded, Rounding, Row, ULP, sum_error};

/// The output for the last of `inputs`, which are a segment's rows so far.
pub fn segment_conv(inputs: &[Row], dynamic: &[Bounded], taps: usize, base: &[f32]) -> Row {
    let (width, groups) = (base.len() / taps, dynamic.len() / taps);
    let channel = |channel: usize| {
        let tap = |(tap, input): (usize, &Row)| {
            let (fixed, moving) = (base[tap * width + channel], dynamic[tap * groups + channel / (width / groups)]);
            // The two weights may meet the input apart, and cancel only then.
            Bounded::exact(fixed) * input[channel] + moving * input[channel]
        };
        sum(inputs.iter().rev().take(taps).enumerate().map(tap))
    };
    (0..width).map(channel).collect()
}

pub fn spread(input: &[Bounded], tokens: &[u32], vocabulary: usize) -> Row {
    let mut output = vec![Bounded::exact(UNSCORED_LOGIT); vocabulary];
    tokens.iter().zip(input).for_each(|(&token, &logit)| output[token as usize] = logit);
    output
}

/// The tokens that a selector chooses among for one row, and their scores.
pub struct Candidates(Vec<(u32, Bounded)>);

impl Candidates {
    pub fn new(
        selector: &Selector,
        logits: &[f32],
        gates: &[Bounded],
        previous: u32,
        rounding: Rounding,
    ) -> Result<Self> {
        let predecessor = product::embed(&selector.predecessors, previous as usize, rounding)?;
        let score = |(token, logit): (u32, f32)| {
            let successor = product::embed(&selector.successors, token as usize, rounding)?;
            let terms =
                predecessor.iter().zip(gates).zip(successor).map(|((&before, &gate), after)| before * gate * after);
            Ok((token, sum(terms) + Bounded::exact(logit)))
        };
        ranked(logits).into_iter().take(selector.candidates).map(score).collect::<Result<_>>().map(Self)
    }

    /// The token that will stand at `position`, or `None` if rounding may decide it.
    pub fn pick(&self, sampler: &Sampler, position: usize) -> Option<u32> {
        let race = |&(token, score): &(u32, Bounded)| match f64::from(sampler.temperature) {
            0.0 => (token, score),
            temperature => (token, score.map(|x| x / temperature + gumbel(sampler, position, token))),
        };
        let times: Vec<_> = self.0.iter().map(race).collect();
        let &(winner, best) = times.iter().max_by(|a, b| a.1.value.total_cmp(&b.1.value))?;
        let trails = |time: Bounded| best.value - time.value > best.bound + time.bound + CLEAR_LEAD;
        times.iter().all(|&(token, time)| token == winner || trails(time)).then_some(winner)
    }

    /// `None` if the token is not a candidate.
    pub fn logprob(&self, token: u32) -> Option<Bounded> {
        let &(_, score) = self.0.iter().find(|candidate| candidate.0 == token)?;
        let most = |part: fn(Bounded) -> f64| self.0.iter().map(|entry| part(entry.1)).fold(f64::MIN, f64::max);
        let largest = most(|score| score.value);
        let log_total = largest + self.0.iter().map(|entry| (entry.1.value - largest).exp()).sum::<f64>().ln();
        let arithmetic = sum_error(self.0.len()) + 8.0 * ULP * (score.value.abs() + log_total.abs());
        Some(Bounded { value: score.value - log_total, bound: score.bound + most(|score| score.bound) + arithmetic })
    }
}
