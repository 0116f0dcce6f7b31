//! Rounds of verifying and drafting over several streams, planned whole so that they can be run more than one way.

use std::rc::Rc;

use verbatim_program::{DraftPass, DraftStyle, Outcome, Segment, Step, Token};

use super::sampler::random_pick;
use crate::operands::Random;
use crate::report::{Checked, Failure};
use crate::rig::{Logits, Stream};
use crate::trial::{Baseline, ROWS, Trial};

/// The streams that go on to the page and span edges.
const DEEP_STREAMS: usize = 4;
/// The streams of the first round, whose blocks then fill the widest row tile.
const CROWD: usize = 18;
const CHAIN_STEPS: usize = 3;

pub struct Planned {
    pub step: Step,
    /// What a step of the draft pass is submitted with; `None` for the target's.
    pub ahead: Option<usize>,
    /// One for each segment.
    pub owners: Vec<Owner>,
}

#[derive(Debug, Clone, Copy)]
pub struct Owner {
    pub stream: usize,
    /// How many of the stream's rows stand after the round's verify step: the position of its anchor.
    pub depth: usize,
}

pub struct Answer {
    pub outcomes: Vec<Outcome>,
    pub logits: Logits,
}

impl Answer {
    /// The id that `token` stands for in the step after this one.
    pub fn resolve(&self, token: Token) -> u32 {
        match token {
            Token::Known(id) => id,
            Token::Picked(index) => self.outcomes[index].as_ref().map_or(0, |picked| picked.token),
        }
    }
}

/// Whose tokens a stream runs. Neighbours differ, so that reading another's page shows.
pub fn baseline_of(stream: usize) -> usize {
    1 + stream % 2
}

struct Member {
    stream: Stream,
    owner: Owner,
    baseline: Rc<Baseline>,
    /// The stream's newest pick in the last step planned.
    newest: usize,
}

struct Planner<'a, 'b> {
    trial: &'a mut Trial<'b>,
    pass: &'b DraftPass,
    random: Random,
    steps: Vec<Planned>,
}

pub fn plan(trial: &mut Trial) -> Checked<Vec<Planned>> {
    let pass = trial.program.draft_pass().ok_or_else(|| Failure("the subject has no draft pass".to_owned()))?;
    let mut members = Vec::new();
    for stream in 0..CROWD {
        let (owner, baseline) = (Owner { stream, depth: 1 + stream }, trial.baseline(baseline_of(stream))?);
        members.push(Member { stream: trial.rig.open(0), owner, baseline, newest: 0 });
    }
    let edges = [64, 128, 256, 512, 1024].into_iter().filter(|edge| edge + 8 < trial.subject.length);
    let depths: Vec<usize> = edges.flat_map(|edge| [edge - 9, edge - 2, edge - 1, edge, edge + 1]).collect();
    let mut planner = Planner { trial, pass, random: Random::new(11), steps: Vec::new() };
    planner.round(members.iter_mut().collect());
    for round in 0..depths.len().div_ceil(DEEP_STREAMS) + DEEP_STREAMS - 1 {
        // Each stream starts a round later than the one before, so that a step mixes depths.
        let mut due = Vec::new();
        for (index, member) in members.iter_mut().enumerate().take(DEEP_STREAMS.min(round + 1)) {
            if let Some(&depth) = depths.get((round - index) * DEEP_STREAMS + index) {
                member.owner.depth = depth;
                due.push(member);
            }
        }
        planner.round(due);
    }
    members.into_iter().for_each(|member| planner.trial.rig.close(member.stream));
    Ok(planner.steps.into_iter().filter(|planned| !planned.owners.is_empty()).collect())
}

impl Planner<'_, '_> {
    fn round(&mut self, mut members: Vec<&mut Member>) {
        members.iter_mut().for_each(|member| self.prefill(member));
        self.step(&mut members, None, Self::verify);
        match self.pass.style {
            DraftStyle::Block { rows, .. } => {
                self.step(&mut members, Some(0), |planner, member| {
                    let rows = planner.random.choose(&[rows, rows, rows, rows / 2 + 1, 2, 1]).min(rows);
                    let picks = planner.random.choose(&[rows, rows - 1]).max(1);
                    planner.guess(member, 0, [rows, picks])
                });
            }
            DraftStyle::Chain { advances } => {
                for depth in 0..CHAIN_STEPS {
                    let offset = if advances { depth } else { 0 };
                    let guess = |planner: &mut Self, member: &mut Member| planner.guess(member, offset, [1, 1]);
                    self.step(&mut members, Some(1 + depth - offset), guess);
                    members.truncate(members.len().saturating_sub(depth).max(1));
                }
            }
        }
    }

    /// One segment for each member, in a new order. Each comes with the index of its stream's newest pick.
    fn step(
        &mut self,
        members: &mut [&mut Member],
        ahead: Option<usize>,
        segment: impl Fn(&mut Self, &mut Member) -> (Segment, usize),
    ) {
        self.random.shuffle(members);
        let mut step = Step::default();
        for member in members.iter_mut() {
            let (segment, newest) = segment(self, member);
            member.newest = step.picks() + newest;
            step.segments.push(segment);
        }
        self.steps.push(Planned { step, ahead, owners: members.iter().map(|member| member.owner).collect() });
    }

    /// Brings the stream to a few rows short of its depth.
    fn prefill(&mut self, member: &mut Member) {
        let first = member.stream.position;
        let end = member.owner.depth.saturating_sub(self.random.choose(&[1, 1, 3, 9])).max(first);
        for chunk in member.baseline.tokens[first..end].chunks(ROWS) {
            let step =
                Step { transfers: Vec::new(), segments: vec![self.trial.rig.segment(&mut member.stream, chunk, 0)] };
            self.steps.push(Planned { step, ahead: None, owners: vec![member.owner] });
        }
    }

    /// The rows up to the stream's depth, and at times two more that are taken back.
    fn verify(&mut self, member: &mut Member) -> (Segment, usize) {
        let (kept, rejected) = (member.owner.depth - member.stream.position, self.random.choose(&[0, 2]));
        let mut tokens = member.baseline.tokens[member.stream.position..][..kept].to_vec();
        tokens.extend(self.random.tokens(rejected, self.trial.subject.clean_tokens));
        let mut segment = self.trial.rig.segment(&mut member.stream, &tokens, tokens.len());
        segment.tentative = tokens.len() - 1;
        member.stream.keep(kept - 1, segment.tentative);
        (segment, kept - 1)
    }

    /// The first row is the stream's newest pick if it can be embedded. Where a block has mask tokens, these have any.
    fn guess(&mut self, member: &mut Member, offset: usize, [rows, picks]: [usize; 2]) -> (Segment, usize) {
        let program = &self.pass.program;
        let known = self.random.tokens(rows, self.trial.subject.clean_tokens.min(program.embedded_tokens()));
        let mut tokens: Vec<Token> = known.into_iter().map(Token::Known).collect();
        if program.vocabulary() <= program.embedded_tokens() {
            tokens[0] = Token::Picked(member.newest);
        }
        let mut segment = self.trial.rig.draft_segment(&mut member.stream, offset, tokens, picks);
        segment.picks.fill_with(|| random_pick(&mut self.random, program.vocabulary()));
        (segment, picks - 1)
    }
}

/// Runs each step and waits for it. The target's rows that stand must have the bits that they have with no drafting.
pub fn run(trial: &mut Trial, steps: &[Planned]) -> Checked<Vec<Answer>> {
    let mut answers = Vec::new();
    for planned in steps {
        planned.submit(trial)?;
        let (outcomes, logits) = trial.rig.collect(&planned.step)?;
        let mut rows = logits.as_slice();
        for (segment, owner) in planned.step.segments.iter().zip(&planned.owners) {
            let own = rows.split_off(..segment.picks.len()).unwrap_or_default();
            if planned.ahead.is_none() && !own.is_empty() {
                let (baseline, standing) = (trial.baseline(baseline_of(owner.stream))?, owner.depth - segment.start);
                baseline.expect(segment.start, &own[..standing], || "the target, between draft steps".to_owned())?;
            }
        }
        answers.push(Answer { outcomes, logits });
    }
    Ok(answers)
}

impl Planned {
    pub fn submit(&self, trial: &mut Trial) -> Checked {
        Ok(match self.ahead {
            Some(ahead) => trial.rig.executor.submit_draft(&self.step, ahead),
            None => trial.rig.executor.submit(&self.step),
        }?)
    }
}
