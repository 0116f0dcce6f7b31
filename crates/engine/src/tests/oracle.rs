//! A toy language, and the reply that a request must get in it, worked out token by token with no engine.

use std::collections::BTreeSet;
use std::sync::Arc;

use verbatim_program::{Adjustment, Pick, Sampler};

use crate::random::mix;
use crate::scripted::NON_FINITE;
use crate::scripted::script::{Layout, Script, digest, logprob};
use crate::{Constraint, Failure, Finish, Penalties, Reply, Request, Scored};

pub const VOCABULARY: usize = 96;
/// A row with this token, which the language never picks, is not finite.
pub const POISON: u32 = 95;
const SPOKEN: u64 = 24;

/// Mostly a function of the last token, so that lookup is often right. Now and then the history, the noise or any
/// adjustment decides instead.
pub fn language(history: &[u32], pick: &Pick) -> u32 {
    let last = history[history.len() - 1];
    let mut chance = digest([history].into_iter());
    if pick.sampler.temperature > 0.0 {
        chance = mix(mix(chance, pick.sampler.seed), u64::from(pick.sampler.choice));
    }
    for Adjustment { token, repetition, offset } in &pick.adjustments {
        chance = [*token, repetition.to_bits(), offset.to_bits()].into_iter().map(u64::from).fold(chance, mix);
    }
    match last {
        POISON => NON_FINITE,
        _ if chance.is_multiple_of(5) => (mix(chance, 1) % SPOKEN) as u32,
        _ => (last * 7 + 1) % SPOKEN as u32,
    }
}

/// Has no pattern for lookup to find. The noise and the adjustments move every token.
pub fn patternless() -> Script {
    Arc::new(|history, pick| {
        let hash = mix(digest([history].into_iter()), pick.sampler.seed + u64::from(pick.sampler.choice));
        (pick.adjustments.iter().fold(hash, |hash, a| mix(hash, u64::from(a.offset.to_bits()))) % 90) as u32
    })
}

/// Agrees with `script` this many times in a hundred, and otherwise never.
pub fn right_at(percent: u64, script: Script) -> Script {
    Arc::new(move |history, pick| {
        let (token, agrees) = (script(history, pick), mix(digest([history].into_iter()), 2) % 100 < percent);
        if agrees || token == NON_FINITE { token } else { (token + 1) % POISON }
    })
}

/// Forbids a third of the tokens, by a hash of all that it has consumed, and guesses that the language goes on as usual.
#[derive(Clone, Default)]
pub struct Grammar {
    consumed: Vec<u32>,
    /// It fails in one of this many states, as a grammar near its work limit does. 0 is never.
    failure_period: u64,
}

impl Grammar {
    pub fn failing_once_in(states: u64) -> Self {
        Self { failure_period: states, ..Self::default() }
    }

    fn mask(&self) -> Arc<[u32]> {
        let hash = digest([&self.consumed[..]].into_iter());
        let words = (0..2).map(|word| (mix(hash, word) | mix(hash, word + 9)) as u32);
        words.collect()
    }
}

impl Constraint for Grammar {
    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }

    fn allowed(&mut self) -> Result<Option<Arc<[u32]>>, String> {
        if mix(digest([&self.consumed[..]].into_iter()), 3).checked_rem(self.failure_period) == Some(0) {
            return Err("too much work".to_owned());
        }
        Ok(Some(self.mask()))
    }

    fn consume(&mut self, token: u32) -> Result<(), String> {
        // A fault that only drafts met would be hidden, so this one is loud.
        if self.mask()[token as usize / 32] >> (token % 32) & 1 == 0 {
            std::process::abort();
        }
        self.consumed.push(token);
        Ok(())
    }

    fn forced(&mut self) -> Vec<u32> {
        self.consumed
            .last()
            .filter(|&last| last % 3 == 0)
            .map(|last| (last * 7 + 1) % SPOKEN as u32)
            .into_iter()
            .collect()
    }
}

fn adjustments(request: &Request, reply: &[u32]) -> Vec<Adjustment> {
    let Penalties { repetition, presence, frequency } = request.penalties;
    let prompt = if repetition == 1.0 { &[][..] } else { &request.prompt.tokens };
    let reply = if request.penalties == Penalties::NONE { &[] } else { reply };
    let tokens: BTreeSet<_> = prompt.iter().chain(reply).chain(request.logit_bias.iter().map(|(t, _)| t)).collect();
    let adjustment = |&token: &u32| {
        let count = reply.iter().filter(|&&other| other == token).count();
        let bias = request.logit_bias.iter().find(|(other, _)| *other == token).map_or(0.0, |(_, bias)| *bias);
        let offset = if count > 0 { bias - presence - frequency * count as f32 } else { bias };
        Adjustment { token, repetition: if count > 0 || prompt.contains(&token) { repetition } else { 1.0 }, offset }
    };
    tokens.into_iter().map(adjustment).collect()
}

/// The favourite after `text`, and the hash of the state that its last row must find.
fn row(layout: Layout, text: &[u32], pick: &Pick) -> (u32, u64) {
    let window = layout.window.map(|window| &text[text.len().saturating_sub(window)..]);
    let found = || layout.full.then_some(text).into_iter().chain(window).chain(layout.folded.then_some(text));
    (language(found().max_by_key(|tokens| tokens.len()).unwrap(), pick), digest(found()))
}

fn scored(token: u32, (favourite, hash): (u32, u64)) -> (u32, f32) {
    (token, logprob(hash, (token + VOCABULARY as u32 - favourite) % VOCABULARY as u32))
}

pub fn pairs(tokens: &[Scored]) -> Vec<(u32, f32)> {
    tokens.iter().map(|scored| (scored.token, scored.logprob)).collect()
}

/// The reply that a request must get.
pub struct Expected {
    scores: Vec<(u32, f32)>,
    pub choices: Vec<(Vec<(u32, f32)>, Finish)>,
}

impl Expected {
    pub fn new(layout: Layout, context: usize, request: &Request) -> Self {
        let prompt = &request.prompt.tokens;
        let scored_ends = 1..if request.prompt_logprobs.is_some() { prompt.len() } else { 0 };
        let scores = scored_ends.map(|end| scored(prompt[end], row(layout, &prompt[..end], &Pick::default())));
        let choices = (0..request.choices as u32).map(|choice| Self::choice(layout, context, request, choice));
        Self { scores: scores.collect(), choices: choices.collect() }
    }

    fn choice(layout: Layout, context: usize, request: &Request, choice: u32) -> (Vec<(u32, f32)>, Finish) {
        let (mut text, mut tokens) = (request.prompt.tokens.to_vec(), Vec::new());
        let mut constraint = request.constraint.as_ref().map(|constraint| constraint.fork());
        while text.len() < context && request.max_tokens.is_none_or(|most| tokens.len() < most) {
            let reply = &text[request.prompt.tokens.len()..];
            let sampler = Sampler { choice, ..request.sampler };
            let pick = Pick { sampler, adjustments: adjustments(request, reply), ..Pick::default() };
            let mask = match constraint.as_mut().map_or(Ok(None), |constraint| constraint.allowed()) {
                Ok(mask) => mask,
                Err(problem) => return (tokens, Finish::Failed(Failure::Constraint(problem))),
            };
            let (favourite, hash) = row(layout, &text, &pick);
            if favourite == NON_FINITE {
                return (tokens, Finish::Failed(Failure::NoPick(verbatim_program::NoPick::NonFinite)));
            }
            let start = (hash % VOCABULARY as u64) as u32;
            let mut ranked = [favourite].into_iter().chain(start..VOCABULARY as u32).chain(0..start);
            let token = ranked.find(|&token| crate::masks::allows(&mask, token)).unwrap();
            text.push(token);
            tokens.push(scored(token, (favourite, hash)));
            if request.end_tokens.contains(&token) {
                return (tokens, Finish::EndToken);
            }
            if let Some(constraint) = &mut constraint {
                constraint.consume(token).unwrap();
            }
        }
        (tokens, Finish::Length)
    }

    /// A choice that was stopped must have a prefix of its tokens.
    pub fn check(&self, reply: &Reply) {
        assert_eq!(reply.choices.len(), self.choices.len());
        let (scores, mut scored_all) = (pairs(&reply.prompt_scores), false);
        for (got, (tokens, reason)) in reply.choices.iter().zip(&self.choices) {
            if got.reason == Finish::Stopped {
                assert!(tokens.starts_with(&pairs(&got.tokens)));
            } else {
                assert_eq!((&pairs(&got.tokens), &got.reason), (tokens, reason));
                scored_all = true;
            }
        }
        assert!(self.scores.starts_with(&scores) && (!scored_all || scores.len() == self.scores.len()));
    }
}
