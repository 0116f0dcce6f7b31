//! Seeded random arrivals, cancels, evictions, pauses and drafts. Every reply must equal the oracle's.

use std::sync::Arc;
use std::time::Duration;

use verbatim_program::Sampler;

use super::oracle::{Grammar, POISON, right_at};
use super::rig::{LAYOUTS, Rig, STYLES, Setup, text};
use crate::random::mix;
use crate::scripted::backend::PAGE_BYTES;
use crate::{DraftPolicy, Identity, Options, Penalties, Request, Statistics};

struct Dice(u64);

impl Dice {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = mix(self.0, 1);
        (self.0 % bound as u64) as usize
    }

    fn one_in(&mut self, times: usize) -> bool {
        self.below(times) == 0
    }

    fn of<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }
}

fn start(dice: &mut Dice) -> Rig {
    let mut setup = Setup::new(dice.of(&LAYOUTS));
    setup.drafter = dice.one_in(3).then(|| dice.of(&LAYOUTS));
    let has_pages = setup.layout.full || setup.layout.window.is_some();
    setup.network = (has_pages && !dice.one_in(4)).then(|| dice.of(&STYLES));
    setup.backend.drafter = right_at(dice.of(&[0, 50, 90, 100]), setup.backend.target.clone());
    setup.backend.runs_ahead = dice.one_in(2);
    setup.options = Options {
        parallel: dice.of(&[1, 3, 8, 32]),
        context: dice.of(&[300, 384, 640]),
        memory_bytes: Some(dice.of(&[16, 16, 20, 32, 2000]) * PAGE_BYTES * (1 + usize::from(setup.drafter.is_some()))),
        prompt_cache_bytes: dice.of(&[None, None, Some(0), Some(10 * PAGE_BYTES)]),
        prefill_chunk: dice.of(&[1, 16, 100]),
        prefill_chunk_solo: dice.of(&[5, 64, 200]),
        rush_chunk: dice.of(&[0, 32, usize::MAX]),
        tile_rows: dice.of(&[1, 8]),
        max_drafts: dice.of(&[0, 1, 4, 15, 15]),
        policy: dice.of(&[
            DraftPolicy::Measured,
            DraftPolicy::Measured,
            DraftPolicy::Everything,
            DraftPolicy::DrafterOnly,
        ]),
        doubling_rows: dice.of(&[10, 80]),
        row_check: None,
        ..setup.options
    };
    let mut rig = setup.start();
    // Masks are then often late, so that streams sit steps out and lose drafts.
    if dice.one_in(3) {
        rig.scheduler.settings.mask_patience = Some(Duration::from_micros(dice.of(&[0, 100])));
    }
    rig
}

/// Often a variation on something that has been said, so that the cache is met at every kind of boundary.
fn request(dice: &mut Dice, said: &[Vec<u32>], context: usize) -> Request {
    let mut prompt = if said.is_empty() || dice.one_in(4) { Vec::new() } else { said[dice.below(said.len())].clone() };
    let mut snapshots = vec![prompt.len(), dice.below(200)];
    if dice.one_in(3) {
        let anywhere = dice.below(prompt.len() + 1);
        prompt.truncate(dice.of(&[anywhere, 63, 64, 65, 128]));
    }
    let longest = dice.of(&[1, 3, 70, 200]);
    prompt.extend(text(dice.0, dice.below(longest) + usize::from(prompt.is_empty())));
    prompt.truncate(context - 1);
    snapshots.push(prompt.len().saturating_sub(3));
    let mut request = Request {
        choices: dice.of(&[1, 1, 1, 2, 5]),
        max_tokens: dice.of(&[None, Some(0), Some(1), Some(3), Some(20), Some(20), Some(70), Some(140)]),
        end_tokens: dice.of(&[None, None, Some(2), Some(5)]).into_iter().collect(),
        prompt_logprobs: dice.one_in(4).then_some(1),
        snapshots,
        drafts: !dice.one_in(3),
        read_cache: !dice.one_in(8),
        ..Request::new(prompt)
    };
    if dice.one_in(6) {
        request.prompt.identity = Identity::default().within("key", b"another");
    }
    if dice.one_in(2) {
        request.sampler = Sampler { temperature: 1.0, seed: dice.0, ..Sampler::GREEDY };
    }
    match dice.below(24) {
        0 => request.penalties = Penalties { repetition: 1.3, presence: 0.0, frequency: 0.01 },
        1 => request.penalties = Penalties { presence: 0.5, ..Penalties::NONE },
        2 | 3 => request.logit_bias = [(94, 1.0), (3, -2.0)].into(),
        4 | 5 => request.constraint = Some(Box::new(Grammar::default())),
        7 if request.prompt_logprobs.is_none() => request.constraint = Some(Box::new(Grammar::failing_once_in(30))),
        6 if request.max_tokens != Some(0) => *Arc::make_mut(&mut request.prompt.tokens).last_mut().unwrap() = POISON,
        _ => {}
    }
    request
}

fn run(seed: u64) -> (Statistics, [usize; 2]) {
    let dice = &mut Dice(seed);
    let mut rig = start(dice);
    let (mut expected, mut said) = (Vec::new(), Vec::new());
    let pause = dice.of(&[2, 10, 60]);
    for _ in 0..12 {
        let mut submission = Vec::new();
        for _ in 0..dice.of(&[1, 1, 1, 1, 1, 3]) {
            let request = request(dice, &said, rig.facts.plan.context);
            expected.push(rig.expect(&request));
            let reply = expected[expected.len() - 1].choices[0].0.iter().map(|&(token, _)| token);
            said.push(request.prompt.tokens.iter().copied().chain(reply).filter(|&token| token != POISON).collect());
            submission.push(request);
        }
        rig.add_all(submission);
        for _ in 0..dice.below(pause) {
            rig.turn();
            if dice.one_in(3 * pause) {
                let choices = [0..1, 1..2, 0..usize::MAX][dice.below(3)].clone();
                rig.stop((rig.replies.len() - 1).saturating_sub(dice.below(4)), choices);
            }
        }
    }
    rig.finish();
    expected.iter().zip(&rig.replies).for_each(|(expected, reply)| expected.check(reply));
    let log = rig.log.lock().unwrap();
    (rig.scheduler.statistics(), [log.steps_ahead, log.steps_behind_drafts])
}

/// `FUZZ_SEEDS` sets how many scenarios to run.
#[test]
fn every_reply_equals_the_oracles() {
    let seeds = std::env::var("FUZZ_SEEDS").map_or(300, |seeds| seeds.parse().unwrap());
    let run = |seed| std::panic::catch_unwind(|| run(seed)).unwrap_or_else(|_| panic!("seed {seed} failed"));
    let runs: Vec<_> = (0..seeds).map(run).collect();
    let count = |ran: fn(&Statistics) -> bool| runs.iter().filter(|(statistics, _)| ran(statistics)).count();
    let exercised = [
        count(|run| run.cached_tokens > 0),
        count(|run| run.evictions > 0),
        count(|run| run.pauses > 0),
        count(|run| run.failed > 0),
        count(|run| 0 < run.drafts.accepted && run.drafts.accepted < run.drafts.drafted),
        runs.iter().filter(|(_, [ahead, _])| *ahead > 0).count(),
        runs.iter().filter(|(_, [_, behind_drafts])| *behind_drafts > 0).count(),
    ];
    assert!(exercised.iter().all(|&scenarios| scenarios >= runs.len() / 10), "{exercised:?}");
}
