//! State that is taken back, copied, saved, or fed before the host has seen it.

use std::collections::HashSet;

use verbatim_program::{Limits, Outcome, Sampler, StateUnit, Step, Token};

use crate::operands::ALL_NAN;
use crate::report::{Checked, Failure};
use crate::rig::{Rig, Stream};
use crate::trial::{Baseline, TENTATIVE, Trial};

/// Keeping k of n tentative rows equals never having drafted, for every k.
pub fn rollback(trial: &mut Trial) -> Checked {
    let baseline = trial.baseline(0)?;
    let mut stream = trial.rig.open(0);
    for tentative in [1, 2, 5, TENTATIVE] {
        if tentative == TENTATIVE {
            draft(trial, &mut stream, &baseline, Draft { certain: 70, tentative: 0, kept: 0 })?;
        }
        for kept in 0..=tentative {
            draft(trial, &mut stream, &baseline, Draft { certain: kept % 3, tentative, kept })?;
        }
    }
    draft(trial, &mut stream, &baseline, Draft { certain: 3, tentative: 0, kept: 0 })?;
    trial.rig.close(stream);
    Ok(())
}

#[derive(Debug, Clone, Copy)]
struct Draft {
    certain: usize,
    tentative: usize,
    kept: usize,
}

/// Runs rows of which those that will not be kept are wrong, and where the subject has such a token, at times NaN.
fn draft(trial: &mut Trial, stream: &mut Stream, baseline: &Baseline, draft: Draft) -> Checked {
    let (first, right) = (stream.position, draft.certain + draft.kept);
    let mut tokens = baseline.tokens[first..][..draft.certain + draft.tentative].to_vec();
    for token in &mut tokens[right..] {
        let poison = trial.subject.has_non_finite_tokens && draft.kept % 2 == 1;
        *token = if poison { ALL_NAN } else { other_token(trial, *token) };
    }
    let mut segment = trial.rig.segment(stream, &tokens, tokens.len());
    segment.tentative = draft.tentative;
    let folded = segment.folded;
    stream.keep(draft.kept, draft.tentative);
    baseline
        .expect(first, &trial.rig.run(vec![segment])?[..right], || format!("{draft:?} from row {first}, {folded:?}"))
}

fn other_token(trial: &Trial, token: u32) -> u32 {
    (token + 1) % trial.subject.clean_tokens as u32
}

/// A copy goes on as the original would have, whatever the original does next.
pub fn transfer(trial: &mut Trial) -> Checked {
    let baseline = trial.baseline(0)?;
    let mut stream = trial.rig.open(0);
    for (certain, tentative, kept, own_step) in
        [(40, 0, 0, false), (45, 4, 2, false), (31, 0, 0, true), (9, 5, 5, true)]
    {
        draft(trial, &mut stream, &baseline, Draft { certain, tentative, kept })?;
        let (mut copy, transfers) = trial.rig.fork(&stream);
        let mut step = Step { transfers, segments: Vec::new() };
        if own_step {
            trial.rig.step(&std::mem::take(&mut step))?;
        }
        let (first, tokens) = (copy.position, &baseline.tokens[copy.position..][..5]);
        let diverging: Vec<u32> = tokens.iter().map(|&token| other_token(trial, token)).collect();
        step.segments = vec![trial.rig.segment(&mut stream, &diverging, 0), trial.rig.segment(&mut copy, tokens, 5)];
        baseline.expect(first, &trial.rig.step(&step)?, || format!("a copy made at row {first}, {kept} rows kept"))?;
        trial.rig.close(std::mem::replace(&mut stream, copy));
    }
    trial.rig.close(stream);
    Ok(())
}

/// Saved state goes on in other pages and another slot as it would have. Bytes of another length are refused.
pub fn restore(trial: &mut Trial) -> Checked {
    let (baseline, other) = (trial.baseline(0)?, trial.baseline(1)?);
    let (original, saved) = saved_stream(trial, &baseline)?;
    // So that the units that the copy gets hold something else.
    trial.solo(&other.tokens[..3 * original.position], &[original.position])?;
    resume(&mut trial.rig, &original, &saved, &baseline)?;
    for (unit, bytes) in original.units().into_iter().zip(&saved) {
        let outside = match unit {
            StateUnit::Page { group, .. } => StateUnit::Page { group, page: u32::MAX },
            StateUnit::Slot(_) => StateUnit::Slot(u32::MAX),
        };
        let executor = &mut trial.rig.executor;
        let misuses =
            [executor.restore(unit, &bytes[4..]), executor.restore(outside, bytes), executor.save(outside).map(drop)];
        if misuses.iter().any(Result::is_ok) {
            return Err(Failure(format!("short bytes for {unit:?}, or a unit outside its pool, gave {misuses:?}")));
        }
    }
    trial.rig.close(original);
    Ok(())
}

/// The same in another executor, with other limits and pools, as after a restart.
pub fn reload(trial: &mut Trial) -> Checked {
    let baseline = trial.baseline(0)?;
    let (original, saved) = saved_stream(trial, &baseline)?;
    let limits = Limits { rows: 70, picks: 70, segments: 2, tentative: TENTATIVE, context: 128 };
    resume(&mut Rig::load(trial.backend, trial.program, limits, 3)?, &original, &saved, &baseline)?;
    trial.rig.close(original);
    Ok(())
}

/// A stream into its second page with three rows in its journal, saved while its last step is in flight.
fn saved_stream(trial: &mut Trial, baseline: &Baseline) -> Checked<(Stream, Vec<Vec<u8>>)> {
    let rig = &mut trial.rig;
    let mut stream = rig.open(0);
    let mut segment = rig.segment(&mut stream, &baseline.tokens[..90], 0);
    segment.tentative = 5;
    stream.keep(3, 5);
    rig.executor.submit(&Step { transfers: Vec::new(), segments: vec![segment] })?;
    let saved = stream.units().into_iter().map(|unit| rig.executor.save(unit)).collect::<Result<_, _>>()?;
    rig.executor.collect()?;
    Ok((stream, saved))
}

fn resume(rig: &mut Rig, original: &Stream, saved: &[Vec<u8>], baseline: &Baseline) -> Checked {
    let (mut copy, first) = (rig.open_like(original), original.position);
    copy.units().into_iter().zip(saved).try_for_each(|(unit, bytes)| rig.executor.restore(unit, bytes))?;
    let segment = rig.segment(&mut copy, &baseline.tokens[first..][..5], 5);
    let logits = rig.run(vec![segment])?;
    rig.close(copy);
    baseline.expect(first, &logits, || format!("restored at row {first}"))
}

/// A stream changes no byte of the pages and slots that lie around its own.
pub fn guards(trial: &mut Trial) -> Checked {
    let (baseline, units) = (trial.baseline(0)?, trial.rig.units());
    let before = units.iter().map(|&unit| trial.rig.executor.save(unit)).collect::<Result<Vec<_>, _>>()?;
    let (mut stream, mut own) = (trial.rig.open(0), HashSet::new());
    for (certain, tentative) in [(1, 0), (47, TENTATIVE), (1, 0), (130, 3)] {
        draft(trial, &mut stream, &baseline, Draft { certain, tentative, kept: tentative })?;
        own.extend(stream.units());
    }
    trial.rig.close(stream);
    for (unit, before) in units.into_iter().zip(before) {
        if !own.contains(&unit) && trial.rig.executor.save(unit)? != before {
            return Err(Failure(format!("{unit:?} was changed by a stream that held only {own:?}")));
        }
    }
    Ok(())
}

/// Feeding picks on the device, with two steps in flight, equals waiting for each.
pub fn run_ahead(trial: &mut Trial) -> Checked {
    let (waited, ahead) = (generate(trial, false)?, generate(trial, true)?);
    match waited.iter().zip(&ahead).position(|(waited, ahead)| waited != ahead) {
        None => Ok(()),
        Some(step) => Err(Failure(format!("step {step}: got {:?}, wanted {:?}", ahead[step], waited[step]))),
    }
}

/// Three sampled streams, whose order in the step rotates.
fn generate(trial: &mut Trial, ahead: bool) -> Checked<Vec<Vec<Outcome>>> {
    let prompt = trial.baseline(0)?;
    let rig = &mut trial.rig;
    let mut streams = [(); 3].map(|()| rig.open(0));
    let mut outcomes: Vec<Vec<Outcome>> = Vec::new();
    for turn in 0..24 {
        let mut step = Step::default();
        for place in 0..3 {
            let (index, previous_place) = ((place + turn) % 3, (place + 1) % 3);
            let mut segment =
                rig.segment(&mut streams[index], &prompt.tokens[..if turn == 0 { 50 + index } else { 1 }], 1);
            segment.picks[0].sampler = Sampler { temperature: 1.0, seed: index as u64, ..Sampler::GREEDY };
            if turn > 0 && ahead {
                segment.tokens[0] = Token::Picked(previous_place);
            } else if let Some(previous) = outcomes.last() {
                let picked = previous[previous_place].as_ref().map_err(|cause| Failure(cause.to_string()))?;
                segment.tokens[0] = Token::Known(picked.token);
            }
            step.segments.push(segment);
        }
        rig.executor.submit(&step)?;
        if turn > 0 || !ahead {
            outcomes.push(rig.executor.collect()?.into_picks());
        }
    }
    if ahead {
        outcomes.push(rig.executor.collect()?.into_picks());
    }
    streams.into_iter().for_each(|stream| rig.close(stream));
    Ok(outcomes)
}
