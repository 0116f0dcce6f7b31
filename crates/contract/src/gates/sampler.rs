//! Picks and logprobs, against the reference on the back end's own logits.

use verbatim_program::{Adjustment, MAX_TOP_LOGPROBS, Outcome, Pick, Picked, Sampler, Segment, Step, Token};

use crate::operands::{ALL_NAN, ONE_INFINITY, ONE_NAN, Random};
use crate::reference::sampler as reference;
use crate::report::{Checked, Failure};
use crate::rounding::{ULP, sum_error};
use crate::trial::Trial;

pub fn picks(trial: &mut Trial) -> Checked {
    let step = requests(trial);
    let outcomes = trial.rig.executor.run(&step)?.into_picks();
    let logits = trial.rig.executor.logits()?;
    let (mut clear, mut wrong) = (0, Vec::new());
    for ((segment, outcome), logits) in
        step.segments.iter().zip(&outcomes).zip(logits.chunks(trial.program.vocabulary()))
    {
        match judge(logits, &segment.picks[0], segment.start + 1, outcome) {
            Ok(was_clear) => clear += usize::from(was_clear),
            Err(cause) => wrong.push(format!("{}: {cause}", describe(segment))),
        }
    }
    let total = step.segments.len();
    if !wrong.is_empty() {
        return Err(Failure(format!(
            "{} of {total} picks wrong: {}",
            wrong.len(),
            wrong[..wrong.len().min(3)].join("; ")
        )));
    }
    require_most_judged(clear, total)
}

pub fn require_most_judged(clear: usize, total: usize) -> Checked {
    if 4 * clear < 3 * total { Err(Failure(format!("only {clear} of {total} picks could be judged"))) } else { Ok(()) }
}

/// A pick is the same alone as in company, and a token's logprob whatever else was asked.
pub fn invariance(trial: &mut Trial) -> Checked {
    let step = requests(trial);
    let together = trial.rig.executor.run(&step)?.into_picks();
    for (segment, wanted) in step.segments.iter().zip(together) {
        let mut alone =
            |segment: Segment| trial.rig.executor.run(&Step { transfers: Vec::new(), segments: vec![segment] });
        let got = alone(segment.clone())?.into_picks();
        if got != [wanted.clone()] {
            return Err(Failure(format!("{}: alone {got:?}, in a batch {wanted:?}", describe(segment))));
        }
        let Ok(Picked { token, logprob, .. }) = wanted else { continue };
        let scored = alone(Segment { picks: vec![Pick { score: Some(token), ..Pick::default() }], ..segment.clone() })?
            .into_picks();
        if !matches!(&scored[..], [Ok(picked)] if picked.scored == Some(logprob)) {
            return Err(Failure(format!("{}: token {token} picked at {logprob:e}, but {scored:?}", describe(segment))));
        }
    }
    Ok(())
}

/// Whether the reference could tell which token is right.
pub fn judge(logits: &[f32], pick: &Pick, position: usize, got: &Outcome) -> Result<bool, String> {
    match (got, reference::pick(logits, pick, position)) {
        (Err(got), Err(wanted)) if *got == wanted => Ok(true),
        (Ok(got), Ok(wanted)) if wanted.is_none_or(|token| token == got.token) => {
            judge_logprobs(logits, pick, got).map(|()| wanted.is_some())
        }
        (got, wanted) => Err(format!("got {:?}, wanted {wanted:?}", got.as_ref().map(|picked| picked.token))),
    }
}

fn judge_logprobs(logits: &[f32], pick: &Pick, got: &Picked) -> Result<(), String> {
    let ids = |list: &[(u32, f32)], count: usize| list.iter().take(count).map(|entry| entry.0).collect::<Vec<_>>();
    let top = if pick.top_logprobs == 0 { Vec::new() } else { ids(&reference::ranked(logits), pick.top_logprobs) };
    if ids(&got.top, usize::MAX) != top || got.scored.is_some() != pick.score.is_some() {
        return Err(format!("got top {:?} and score {:?}, wanted tokens {top:?}", got.top, got.scored));
    }
    let log_total = reference::log_total(logits);
    let reported: Vec<_> =
        got.top.iter().copied().chain([(got.token, got.logprob)]).chain(pick.score.zip(got.scored)).collect();
    for &(token, logprob) in &reported {
        let logit = f64::from(*logits.get(token as usize).ok_or_else(|| format!("token {token} does not exist"))?);
        let (wanted, bound) =
            (logit - log_total, sum_error(logits.len()) + 8.0 * ULP * (logit.abs() + log_total.abs()));
        if !logprob.is_finite() || (f64::from(logprob) - wanted).abs() > bound {
            return Err(format!("token {token} has logprob {logprob:e}, wanted {wanted:.7e} within {bound:.1e}"));
        }
        if reported.iter().any(|other| other.0 == token && other.1.to_bits() != logprob.to_bits()) {
            return Err(format!("token {token} is reported with two logprobs"));
        }
    }
    Ok(())
}

pub fn describe(segment: &Segment) -> String {
    let Pick { sampler, adjustments, allowed, .. } = &segment.picks[0];
    let (row, mask) = (segment.tokens[0], allowed.as_ref().map(|words| words.len()));
    format!("{row:?} at {}, {sampler:?}, {} adjustments, mask words {mask:?}", segment.start, adjustments.len())
}

/// One step of one-row segments with every mix of settings; fewer where the reference is slow.
pub fn requests(trial: &Trial) -> Step {
    let vocabulary = trial.program.vocabulary();
    let mut random = Random::new(vocabulary as u64);
    let clean = random.tokens((6_000_000 / vocabulary).clamp(24, 120), trial.subject.clean_tokens);
    let segment = |token: u32| Segment {
        start: random.below(trial.subject.length),
        tokens: vec![Token::Known(token)],
        picks: vec![random_pick(&mut random, vocabulary)],
        ..Segment::default()
    };
    Step {
        transfers: Vec::new(),
        segments: [ONE_NAN, ONE_INFINITY, ALL_NAN].into_iter().chain(clean).map(segment).collect(),
    }
}

pub fn random_pick(random: &mut Random, vocabulary: usize) -> Pick {
    let sampler = Sampler {
        temperature: random.choose(&[0.0, 0.0, 0.05, 0.7, 1.0, 1.0, 2.0]),
        top_k: random.choose(&[0, 0, 0, 1, 2, 20, 1000, u32::MAX]),
        top_p: random.choose(&[1.0, 1.0, 1.0, 0.95, 0.5, 0.1, 1e-6]),
        min_p: random.choose(&[0.0, 0.0, 0.0, 0.05, 0.5, 1.0]),
        seed: random.word(),
        choice: random.choose(&[0, 0, 1, 77]),
    };
    let count = random.choose(&[0, 0, 1, 30, 3000]);
    let mut adjusted = random.tokens(count, vocabulary);
    adjusted.sort_unstable();
    adjusted.dedup();
    let adjust = |token| Adjustment {
        token,
        repetition: random.choose(&[1.0, 1.25, 0.5]),
        offset: random.choose(&[0.0, -0.3, -100.0, 7.1]),
    };
    Pick {
        sampler,
        adjustments: adjusted.into_iter().map(adjust).collect(),
        allowed: random_mask(random, vocabulary).map(Into::into),
        top_logprobs: random.choose(&[0, 0, 1, 5, MAX_TOP_LOGPROBS]),
        score: (random.below(2) == 0).then(|| random.below(vocabulary) as u32),
        ..Pick::default()
    }
}

fn random_mask(random: &mut Random, vocabulary: usize) -> Option<Vec<u32>> {
    let words = vocabulary.div_ceil(32);
    match random.below(16) {
        0 => Some(vec![0; words]),
        1 => Some((0..words).map(|word| u32::from(word == words - 1)).collect()),
        2 => Some((0..words / 2).map(|_| random.word() as u32).collect()),
        3 | 4 => Some((0..words).map(|_| random.word() as u32).collect()),
        _ => None,
    }
}
