use std::sync::Arc;

use verbatim_program::{Pick, Sampler, Step};

use super::oracle::{language, right_at};
use super::rig::{Cost, LAYOUTS, Rig, Setup, plain, request, text};
use crate::random::mix;
use crate::scripted::backend::{Layout, Script, digest};
use crate::{Constraint, Finish, Options, Penalties, Request};

fn insisting(layout: Layout, percent_right: u64) -> Rig {
    let mut setup = Setup::new(layout);
    (setup.drafter, setup.backend.drafter) = (Some(layout), right_at(percent_right, Arc::new(language)));
    let mut rig = setup.start();
    rig.scheduler.drafting.insist = true;
    rig
}

#[test]
fn drafted_equals_plain_wherever_the_reply_ends() {
    let seeded = Sampler { temperature: 1.0, seed: 7, ..Sampler::GREEDY };
    let penalties = Penalties { repetition: 1.1, presence: 0.2, frequency: 0.3 };
    for (layout, percent_right) in LAYOUTS.into_iter().flat_map(|layout| [0, 50, 100].map(|right| (layout, right))) {
        let mut rig = insisting(layout, percent_right);
        for (sampler, penalties) in [(Sampler::GREEDY, Penalties::NONE), (seeded, Penalties::NONE), (seeded, penalties)]
        {
            let ask = |max_tokens| Request { sampler, penalties, ..request(text(1, 58), max_tokens) };
            let whole = rig.complete(ask(14)).choices[0].ids();
            for place in 0..whole.len() {
                rig.complete(ask(place + 1));
                let ended = rig.complete(Request { end_tokens: vec![whole[place]], ..ask(14) });
                assert_eq!(ended.choices[0].reason, Finish::EndToken);
                // A stop string is found by the caller, some time after its last token.
                let (expected, id) = (rig.expect(&ask(14)), rig.add(ask(14)));
                while rig.generated(id) <= place {
                    rig.turn();
                }
                rig.scheduler.end(id as u64, 0..1, &Finish::Stopped);
                rig.finish();
                expected.check(&rig.replies[id]);
                rig.complete(request([&text(1, 58), &whole[..=place], &[94]].concat(), 3));
            }
        }
        let counts = rig.scheduler.statistics().drafts;
        assert!(counts.drafted > 100 && (percent_right == 0 || counts.accepted > 100), "{counts:?}");
    }
}

/// Has no pattern for lookup to find. The noise and the adjustments move every token.
fn patternless() -> Script {
    Arc::new(|history, pick| {
        let hash = mix(digest([history].into_iter()), pick.sampler.seed + u64::from(pick.sampler.choice));
        (pick.adjustments.iter().fold(hash, |hash, a| mix(hash, u64::from(a.offset.to_bits()))) % 90) as u32
    })
}

/// Exactness cannot show a drafter that reads the wrong state, but a copy of the target is always right only if it
/// reads the right one, with the target's noise, past its window and after a restored prompt.
#[test]
fn a_perfect_drafter_is_never_wrong() {
    for layout in LAYOUTS {
        let mut setup = Setup::new(layout);
        (setup.drafter, setup.backend.target, setup.backend.drafter) = (Some(layout), patternless(), patternless());
        setup.options.max_drafts = 3;
        let mut rig = setup.start();
        rig.scheduler.drafting.insist = true;
        let ask = |prompt| Request {
            sampler: Sampler { temperature: 1.0, seed: 3, ..Sampler::GREEDY },
            penalties: Penalties { frequency: 0.5, ..Penalties::NONE },
            choices: 2,
            ..request(prompt, 161)
        };
        rig.add(ask(text(1, 300)));
        rig.finish();
        let cold_rows = std::mem::take(&mut rig.log.lock().unwrap().drafter_rows);
        rig.add(ask([text(1, 300), rig.replies[0].choices[0].ids(), text(2, 10)].concat()));
        rig.finish();
        assert!(rig.log.lock().unwrap().drafter_rows + 250 < cold_rows, "{layout:?}");
        for choice in rig.replies.iter().flat_map(|reply| &reply.choices) {
            assert_eq!((choice.drafts.drafted, choice.drafts.accepted), (120, 120), "{layout:?}");
            assert_eq!(choice.tokens.iter().filter(|token| token.drafted).count(), 120);
        }
    }
}

/// After a rejection the drafter must forget its wrong rows, or its later guesses would be wrong where they should not.
#[test]
fn a_half_right_drafter_is_right_exactly_where_its_script_is() {
    for layout in LAYOUTS {
        let (mut setup, drafter) = (Setup::new(layout), right_at(60, patternless()));
        (setup.drafter, setup.backend.target, setup.backend.drafter) = (Some(layout), patternless(), drafter.clone());
        setup.options.max_drafts = 3;
        let mut rig = setup.start();
        rig.scheduler.drafting.insist = true;
        let mut history = text(1, 30);
        rig.add(request(history.clone(), 200));
        rig.finish();
        let seen = layout.window.filter(|_| !layout.full && !layout.folded).unwrap_or(usize::MAX);
        // The first token comes with the prompt, as if after a full round, unless the prompt was cut for a snapshot.
        let mut kept = if layout.folded { 0 } else { 3 };
        for token in &rig.replies[0].choices[0].tokens[..199] {
            let guess = drafter(&history[history.len().saturating_sub(seen)..], &Pick::default());
            assert_eq!(token.drafted, kept < 3 && guess == token.token, "{layout:?} at {}", history.len());
            kept = if token.drafted { kept + 1 } else { 0 };
            history.push(token.token);
        }
    }
}

#[test]
fn the_drafter_runs_one_pass_for_all_streams() {
    let mut rig = insisting(Layout::DENSE, 100);
    (0..8).for_each(|seed| _ = rig.add(request(text(seed, 20), 40)));
    rig.finish();
    let log = rig.log.lock().unwrap();
    assert!(log.drafter_steps <= 3 * log.steps.len());
}

/// Fails when it is asked to go back, which plain decoding never does.
#[derive(Clone)]
struct Irreversible;

impl Constraint for Irreversible {
    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(Self)
    }

    fn allowed(&mut self) -> Result<Option<Arc<[u32]>>, String> {
        Ok(None)
    }

    fn consume(&mut self, _: u32) -> Result<(), String> {
        Ok(())
    }

    fn roll_back(&mut self, _: usize) -> Result<(), String> {
        Err("no way back".to_owned())
    }
}

#[test]
fn a_constraint_that_fails_on_drafts_does_not_fail_the_reply() {
    let mut rig = insisting(Layout::DENSE, 0);
    let id = rig.add(Request { constraint: Some(Box::new(Irreversible)), ..request(text(1, 20), 30) });
    rig.finish();
    rig.expect(&plain(text(1, 20), 30)).check(&rig.replies[id]);
    assert_eq!(rig.replies[id].choices[0].drafts.rounds, 1);
}

/// Simulated devices: the options, the milliseconds of a step by its rows, and the drafter's share of it.
fn device(name: &str) -> (Options, Cost) {
    let (options, target, share): (_, fn(usize) -> f64, _) = match name {
        "cpu, bound by memory" => {
            (Options::for_cpu(4096), |rows| (130.0 + 3.0 * rows as f64).max(20.0 * rows as f64), 0.04)
        }
        "cpu, bound by arithmetic" => (Options::for_cpu(4096), |rows| 24.0 + 11.0 * rows as f64, 0.12),
        _ => (
            Options::for_gpu(4096),
            |rows| 1.9 + 0.04 * rows.next_multiple_of(rows.next_power_of_two().div_ceil(4)) as f64,
            0.2,
        ),
    };
    let cost = move |is_target, step: &Step| {
        let jitter = step.segments.iter().fold(0, |hash, segment| mix(hash, segment.start as u64)) % 100;
        1e-3 * target(step.rows()) * (0.97 + 0.0006 * jitter as f64) * if is_target { 1.0 } else { share }
    };
    (options, Arc::new(cost))
}

fn simulated(name: &str, target: &Script, drafter: Option<Script>) -> Rig {
    let mut setup = Setup::new(Layout::DENSE);
    let (options, cost) = device(name);
    (setup.options, setup.cost) = (Options { row_check: setup.options.row_check, ..options }, cost);
    (setup.backend.runs_ahead, setup.backend.target) = (name == "gpu", target.clone());
    if let Some(drafter) = drafter {
        (setup.drafter, setup.backend.drafter) = (Some(Layout::DENSE), drafter);
    }
    setup.start()
}

/// The drafted rate over the plain rate of `streams` new requests, while all of them decode.
fn speedup(rig: &mut Rig, streams: usize) -> f64 {
    let seed = rig.replies.len() as u64;
    let [drafted, plain] = [true, false].map(|drafts| {
        let prompts = (seed..).take(streams).map(|seed| text(seed, 2));
        let ids: Vec<_> = prompts.map(|prompt| rig.add(Request { drafts, ..request(prompt, 128) })).collect();
        let mut run_while = |goes_on: fn(&Rig, usize) -> bool| {
            while ids.iter().all(|&id| goes_on(rig, id)) {
                rig.turn();
            }
            (ids.iter().map(|&id| rig.generated(id)).sum::<usize>(), rig.seconds())
        };
        let (start, end) = (run_while(|rig, id| rig.generated(id) == 0), run_while(|rig, id| rig.unfinished[id] > 0));
        rig.finish();
        (end.0 - start.0) as f64 / (end.1 - start.1)
    });
    drafted / plain
}

fn median_speedup(rig: &mut Rig, streams: usize) -> f64 {
    let mut runs = [0; 3].map(|_| speedup(rig, streams));
    runs.sort_by(f64::total_cmp);
    runs[1]
}

#[test]
fn drafting_is_never_much_slower_on_simulated_devices() {
    let devices = [("cpu, bound by memory", 8), ("cpu, bound by arithmetic", 8), ("gpu", 128)];
    let languages: [Script; 2] = [patternless(), Arc::new(language)];
    for ((name, most_streams), target) in devices.into_iter().flat_map(|d| languages.iter().map(move |l| (d, l))) {
        for percent_right in [None, Some(0), Some(40), Some(80)] {
            let mut rig = simulated(name, target, percent_right.map(|right| right_at(right, target.clone())));
            for streams in [1, 2, 4, 7, most_streams] {
                let speedup = median_speedup(&mut rig, streams);
                assert!(speedup > 0.98, "{name}, {percent_right:?}% right, {streams} streams: {speedup}");
            }
        }
    }
}

#[test]
fn good_drafts_come_near_the_best_fixed_depth() {
    // With 80% right, the best fixed depth gives about 2.8 on this device: six drafts for 3.95 tokens.
    let mut rig = simulated("cpu, bound by memory", &patternless(), Some(right_at(80, patternless())));
    let speedup = median_speedup(&mut rig, 1);
    assert!(speedup > 2.6, "{speedup}");
    // Here it gives about 1.6, with three drafts for 2.95 tokens.
    let speedup = median_speedup(&mut simulated("gpu", &patternless(), Some(right_at(80, patternless()))), 1);
    assert!(speedup > 1.45, "{speedup}");
}

#[test]
fn lookup_copies_long_runs() {
    let copying: Script = Arc::new(|history, _| history[history.len() - 300]);
    let mut rig = simulated("cpu, bound by memory", &copying, None);
    rig.add(request(text(1, 300), 300));
    rig.finish();
    assert!(rig.replies[0].choices[0].drafts.accepted > 240);
}

#[test]
fn a_drafter_that_was_given_up_is_tried_again() {
    let improves: Script = Arc::new(|history, pick| patternless()(history, pick) + u32::from(history[0] != 91));
    let mut rig = simulated("cpu, bound by memory", &patternless(), Some(improves));
    median_speedup(&mut rig, 1);
    let passes = std::mem::take(&mut rig.log.lock().unwrap().drafter_steps);
    assert!(passes < 100, "{passes} passes for 384 tokens");
    let id = rig.add(request(vec![91], 600));
    rig.finish();
    assert!(rig.replies[id].choices[0].drafts.accepted > 300, "{:?}", rig.replies[id].choices[0].drafts);
}
