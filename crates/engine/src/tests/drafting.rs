use std::sync::Arc;

use verbatim_program::{DraftStyle, Pick, Sampler};

use super::oracle::{Grammar, language, patternless, right_at};
use super::rig::{BLOCK, CHAIN, LAYOUTS, Rig, STYLES, Setup, request, text};
use crate::scripted::script::Layout;
use crate::{DraftPolicy, Finish, Penalties, Request};

/// Each kind of state with a small model, and with each style of network on both kinds of device.
fn drafters() -> impl Iterator<Item = Setup> {
    let small = LAYOUTS.map(|layout| Setup { drafter: Some(layout), ..Setup::new(layout) });
    let paged = LAYOUTS.into_iter().filter(|layout| layout.full || layout.window.is_some());
    let networks =
        paged.flat_map(|layout| STYLES.map(|style| [false, true].map(|ahead| with_network(layout, style, ahead))));
    small.into_iter().chain(networks.flatten())
}

fn with_network(layout: Layout, style: DraftStyle, runs_ahead: bool) -> Setup {
    let mut setup = Setup { network: Some(style), ..Setup::new(layout) };
    setup.backend.runs_ahead = runs_ahead;
    setup
}

fn insisting(mut setup: Setup, percent_right: u64) -> Rig {
    setup.backend.drafter = right_at(percent_right, Arc::new(language));
    setup.options.policy = DraftPolicy::Everything;
    setup.start()
}

/// Every round verifies three of the drafter's guesses.
fn three_guesses(mut setup: Setup, percent_right: u64) -> Rig {
    (setup.backend.target, setup.backend.drafter) = (patternless(), right_at(percent_right, patternless()));
    (setup.options.max_drafts, setup.options.policy) = (3, DraftPolicy::DrafterOnly);
    setup.start()
}

#[test]
fn drafted_equals_plain_wherever_the_reply_ends() {
    let seeded = Sampler { temperature: 1.0, seed: 7, ..Sampler::GREEDY };
    let penalties = Penalties { repetition: 1.1, presence: 0.2, frequency: 0.3 };
    for (setup, percent_right) in [0, 50, 100].into_iter().flat_map(|right| drafters().map(move |setup| (setup, right)))
    {
        let mut rig = insisting(setup, percent_right);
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
                rig.stop(id, 0..1);
                rig.finish();
                expected.check(&rig.replies[id]);
                rig.complete(request([&text(1, 58), &whole[..=place], &[94]].concat(), 3));
            }
        }
        let counts = rig.scheduler.statistics().drafts;
        assert!(counts.drafted > 100 && (percent_right == 0 || counts.accepted > 100), "{counts:?}");
    }
}

/// Exactness cannot show a drafter that reads the wrong state, but a copy of the target is always right only if it
/// reads the right one, with the target's noise, past its window and after a restored prompt.
#[test]
fn a_perfect_drafter_is_never_wrong() {
    for setup in drafters() {
        let (layout, network, mut rig) = (setup.layout, setup.network, three_guesses(setup, 100));
        // A block's rows cannot have the penalties of the guesses before them.
        let frequency = if network == Some(BLOCK) { 0.0 } else { 0.5 };
        let ask = |prompt| Request {
            sampler: Sampler { temperature: 1.0, seed: 3, ..Sampler::GREEDY },
            penalties: Penalties { frequency, ..Penalties::NONE },
            choices: 2,
            ..request(prompt, 161)
        };
        rig.add(ask(text(1, 300)));
        rig.finish();
        let cold_rows = std::mem::take(&mut rig.log.lock().unwrap().drafter_rows);
        rig.add(ask([text(1, 300), rig.replies[0].choices[0].ids(), text(2, 10)].concat()));
        rig.finish();
        assert!(network.is_some() || rig.log.lock().unwrap().drafter_rows + 250 < cold_rows, "{layout:?}");
        for choice in rig.replies.iter().flat_map(|reply| &reply.choices) {
            assert_eq!((choice.drafts.drafted, choice.drafts.accepted), (120, 120), "{layout:?}, {network:?}");
            assert_eq!(choice.tokens.iter().filter(|token| token.drafted).count(), 120);
        }
    }
}

/// After a rejection the drafter must forget its wrong rows, or its later guesses would be wrong where they should not.
#[test]
fn a_half_right_drafter_is_right_exactly_where_its_script_is() {
    for setup in drafters() {
        let (layout, network, drafter) = (setup.layout, setup.network, right_at(60, patternless()));
        let mut rig = three_guesses(setup, 60);
        let mut history = text(1, 30);
        rig.add(request(history.clone(), 200));
        rig.finish();
        let seen = layout.window.filter(|_| !layout.full && !layout.folded).unwrap_or(usize::MAX);
        // The first token comes with the prompt, as if after a full round, unless the prompt was cut for a snapshot.
        // A chain then has no carried row to start from.
        let mut kept = if layout.folded && !matches!(network, Some(DraftStyle::Chain { .. })) { 0 } else { 3 };
        for token in &rig.replies[0].choices[0].tokens[..199] {
            let guess = drafter(&history[history.len().saturating_sub(seen)..], &Pick::default());
            assert_eq!(token.drafted, kept < 3 && guess == token.token, "{layout:?}, {network:?} at {}", history.len());
            kept = if token.drafted { kept + 1 } else { 0 };
            history.push(token.token);
        }
    }
}

#[test]
fn the_drafter_runs_one_pass_for_all_streams() {
    for setup in drafters() {
        let (passes, mut rig) = (if setup.network == Some(BLOCK) { 1 } else { 3 }, three_guesses(setup, 100));
        (0..8).for_each(|seed| _ = rig.add(request(text(seed, 20), 40)));
        rig.finish();
        let log = rig.log.lock().unwrap();
        assert!(log.drafter_steps <= (passes + usize::from(passes > 1)) * log.steps.len());
        assert!(rig.scheduler.statistics().drafts.accepted > 8 * 25);
    }
}

#[test]
fn drafts_stay_on_the_device_unless_the_host_needs_them() {
    for style in [BLOCK, CHAIN] {
        let rounds_unread = |other: Request| {
            let mut rig = three_guesses(with_network(Layout::DENSE, style, true), 100);
            (0..7).for_each(|seed| _ = rig.add(request(text(seed, 20), 41)));
            rig.add(other);
            rig.finish();
            rig.log.lock().unwrap().steps_behind_drafts
        };
        let long = || request(text(9, 20), 41);
        assert_eq!(rounds_unread(Request { logit_bias: [(1, 1.0)].into(), ..long() }), 10);
        assert_eq!(rounds_unread(Request { penalties: Penalties { presence: 1.0, ..Penalties::NONE }, ..long() }), 0);
        assert_eq!(rounds_unread(Request { constraint: Some(Box::new(Grammar::default())), ..long() }), 0);
    }
}
