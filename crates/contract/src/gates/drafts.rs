//! Draft passes: right by the reference, and unseen by the target.

use std::collections::HashMap;

use verbatim_program::{Outcome, Picked, Program, Segment, Token};

use super::rounds::{self, Answer, Owner, Planned, baseline_of};
use super::{accuracy, invariance, sampler};
use crate::compare::Closeness;
use crate::reference::draft::Candidates;
use crate::reference::{Memory, Outputs, run_pass};
use crate::report::{Checked, Failure};
use crate::rewrite::up_to;
use crate::rounding::Row;
use crate::trial::Trial;

/// Logits within their bounds, and the picks that those logits call for.
pub fn within_bounds(trial: &mut Trial) -> Checked {
    let mut guesses = guesses(trial)?;
    // A query with no key in sight has an unspecified output.
    guesses.retain(|guess| guess.wanted.logits.iter().flatten().all(|logit| logit.bound.is_finite()));
    accuracy::require_tight_bounds(&guesses.iter().flat_map(|guess| guess.wanted.logits.clone()).collect::<Vec<_>>())?;
    let (mut clear, mut total) = (0, 0);
    for guess in &guesses {
        let rows: Vec<usize> = (0..guess.logits.len()).collect();
        let judged = accuracy::outside(&rows, &guess.logits, &guess.wanted.logits, |bound| bound);
        clear += judged.and_then(|()| judge_picks(trial, guess)).map_err(|Failure(cause)| guess.failure(&cause))?;
        total += rows.len();
    }
    sampler::require_most_judged(clear, total)
}

/// For whole networks, where derived bounds grow too wide to say anything.
pub fn close(trial: &mut Trial) -> Checked {
    let guesses = guesses(trial)?;
    let rows = guesses.iter().flat_map(|guess| guess.logits.iter().zip(&guess.wanted.logits));
    Closeness::TO_REFERENCE.require(rows.map(|(got, wanted)| accuracy::off_reference(got, wanted)).collect())
}

/// The target has the same bits between draft steps, and with no draft network at all.
pub fn undisturbed(trial: &mut Trial) -> Checked {
    let steps = rounds::plan(trial)?;
    rounds::run(trial, &steps)?;
    invariance::equals(trial, &up_to(trial.program, trial.program.logits())?, "without its draft network")
}

/// With two steps in flight, and the target fed the draft pass's picks on the device, equals waiting for each.
pub fn run_ahead(trial: &mut Trial) -> Checked {
    let mut steps = rounds::plan(trial)?;
    let last = steps.len() - 1;
    let mut waited = rounds::run(trial, &steps)?;
    // One more verify step, of the last drafts themselves.
    let mut stream = trial.rig.open(0);
    let drafts: Vec<_> = (0..steps[last].step.picks()).map(Token::Picked).collect();
    let ids: Vec<u32> = drafts.iter().map(|&token| waited[last].resolve(token)).collect();
    let segment = trial.rig.segment(&mut stream, &ids, ids.len());
    let mut verify = Planned { step: Default::default(), ahead: None, owners: Vec::new() };
    verify.step.segments.push(segment);
    waited.push(Answer { outcomes: trial.rig.executor.run(&verify.step)?.into_picks(), logits: Vec::new() });
    verify.step.segments[0].tokens = drafts;
    steps.push(verify);

    steps[0].submit(trial)?;
    for (index, wanted) in waited.iter().enumerate() {
        steps.get(index + 1).map_or(Ok(()), |next| next.submit(trial))?;
        let got = trial.rig.executor.collect()?.into_picks();
        if got != wanted.outcomes {
            return Err(Failure(format!("step {index}: got {got:?}, wanted {:?}", wanted.outcomes)));
        }
    }
    trial.rig.close(stream);
    Ok(())
}

/// One segment of a draft step: its picked rows as the back end has them, and as the reference has.
struct Guess {
    segment: Segment,
    ahead: usize,
    company: usize,
    first_token: u32,
    outcomes: Vec<Outcome>,
    logits: Vec<Vec<f32>>,
    wanted: Outputs,
}

impl Guess {
    fn failure(&self, cause: &str) -> Failure {
        let (rows, picks) = (self.segment.positions(), self.outcomes.len());
        Failure(format!("rows {rows:?} with {picks} picks, {} ahead, among {}: {cause}", self.ahead, self.company))
    }
}

/// The reference follows the back end's picks, so that one near tie does not part them for good.
fn guesses(trial: &mut Trial) -> Checked<Vec<Guess>> {
    let steps = rounds::plan(trial)?;
    let answers = rounds::run(trial, &steps)?;
    let pass = &trial.program.draft_pass().expect("the steps were planned for it").program;
    let mut targets = HashMap::new();
    for index in [0, 1].map(baseline_of) {
        let tokens = &trial.baseline(index)?.tokens;
        let rows: Vec<usize> = if pass.takes_carry() { (0..tokens.len()).collect() } else { Vec::new() };
        let mut memory = Memory::new(trial.program);
        let carry = run_pass(trial.program, trial.rounding, 0, tokens, &rows, &mut memory)?.carry;
        targets.insert(index, (memory, carry));
    }
    let (mut memories, mut guesses) = (HashMap::new(), Vec::new());
    for (index, (planned, answer)) in steps.iter().zip(&answers).enumerate() {
        let mut first_pick = 0;
        for (segment, &Owner { stream, depth }) in planned.step.segments.iter().zip(&planned.owners) {
            let picks = first_pick..first_pick + segment.picks.len();
            first_pick = picks.end;
            let Some(ahead) = planned.ahead else {
                let (memory, carry) = &targets[&baseline_of(stream)];
                memories.insert(stream, memory.at(depth, carry.get(depth - 1)));
                continue;
            };
            let tokens: Vec<u32> = segment.tokens.iter().map(|&token| answers[index - 1].resolve(token)).collect();
            let rows: Vec<usize> = (tokens.len() - picks.len()..tokens.len()).collect();
            let memory = memories.get_mut(&stream).expect("a verify step comes first");
            guesses.push(Guess {
                segment: segment.clone(),
                ahead,
                company: planned.owners.len(),
                first_token: tokens[0],
                outcomes: answer.outcomes[picks.clone()].to_vec(),
                logits: answer.logits[picks].to_vec(),
                wanted: run_pass(pass, trial.rounding, segment.start, &tokens, &rows, memory)?,
            });
        }
    }
    Ok(guesses)
}

/// How many of the picks the reference could tell.
fn judge_picks(trial: &Trial, guess: &Guess) -> Checked<usize> {
    let selector = trial.program.draft_pass().map(|pass| &pass.program).and_then(Program::selector);
    let (mut clear, mut previous) = (0, guess.first_token);
    for (index, row) in guess.segment.picked_positions().enumerate() {
        let (pick, logits, got) = (&guess.segment.picks[index], &guess.logits[index], &guess.outcomes[index]);
        let judged = match (selector, got) {
            (None, _) => sampler::judge(logits, pick, row + guess.ahead, got),
            (Some(_), Err(cause)) => Err(cause.to_string()),
            (Some(selector), Ok(got)) => {
                let gates: &Row = &guess.wanted.gates[index];
                let candidates = Candidates::new(selector, logits, gates, previous, trial.rounding)?;
                previous = got.token;
                judge_selected(&candidates, candidates.pick(&pick.sampler, row + guess.ahead), got)
            }
        };
        clear += usize::from(judged.map_err(|cause| Failure(format!("pick {index}, {:?}: {cause}", pick.sampler)))?);
    }
    Ok(clear)
}

fn judge_selected(candidates: &Candidates, wanted: Option<u32>, got: &Picked) -> Result<bool, String> {
    let logprob = candidates.logprob(got.token);
    let is_right = wanted.is_none_or(|token| token == got.token)
        && logprob.is_some_and(|logprob| (f64::from(got.logprob) - logprob.value).abs() <= logprob.bound)
        && got.top.is_empty()
        && got.scored.is_none();
    if is_right {
        Ok(wanted.is_some())
    } else {
        Err(format!("got {got:?}, wanted {wanted:?}; its logprob is {logprob:?}"))
    }
}
