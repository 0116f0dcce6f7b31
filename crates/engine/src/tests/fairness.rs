//! One client must not keep another waiting.

use super::rig::{LAYOUTS, Rig, Setup, plain, text};
use crate::scripted::backend::PAGE_BYTES;
use crate::scripted::script::Layout;
use crate::terms::Validator;
use crate::{Options, Request};

/// Lets `greedy` fill the engine, and returns the turns that a one-token request then takes. Every reply must be right.
fn turns_beside(rig: &mut Rig, greedy: Vec<Request>) -> usize {
    let expected: Vec<_> = greedy.iter().map(|request| rig.expect(request)).collect();
    let ids = rig.add_all(greedy);
    (0..12).for_each(|_| rig.turn());
    let small = rig.add(plain(text(9999, 10), 1));
    let turns = rig.turns_to_finish(small);
    rig.finish();
    expected.iter().zip(ids).for_each(|(expected, id)| expected.check(&rig.replies[id]));
    turns
}

fn many_choices(choices: usize, max_tokens: usize) -> Vec<Request> {
    let mut request = Request { choices, ..plain(text(1, 30), max_tokens) };
    request.sampler.temperature = 1.0;
    vec![request]
}

#[test]
fn many_choices_or_prompts_do_not_keep_a_later_request_waiting() {
    for layout in LAYOUTS {
        for runs_ahead in [false, true] {
            let mut setup = Setup::new(layout);
            setup.backend.runs_ahead = runs_ahead;
            let mut rig = setup.start();
            assert!(turns_beside(&mut rig, many_choices(40, 40)) <= 5, "{layout:?}");
            assert_eq!(rig.scheduler.statistics().pauses, 1);
            let list = (0..60).map(|seed| plain(text(seed, 12), 40)).collect();
            assert!(turns_beside(&mut rig, list) <= 6, "{layout:?}");
        }
    }
}

#[test]
fn a_list_of_long_prompts_fills_one_before_a_later_request() {
    let mut rig = Setup::new(Layout::DENSE).start();
    rig.add_all((0..50).map(|seed| plain(text(seed, 1000), 1)));
    rig.turn();
    let later = rig.add(plain(text(99, 1000), 1));
    assert!(rig.turns_to_finish(later) <= 2 * 1000 / 256 + 1);
}

#[test]
fn many_choices_give_up_memory_too() {
    let mut setup = Setup::new(Layout::DENSE);
    setup.options = Options { context: 512, memory_bytes: Some(12 * PAGE_BYTES), ..setup.options };
    assert!(turns_beside(&mut setup.start(), many_choices(20, 300)) <= 5);
}

#[test]
fn with_one_seat_clients_take_turns() {
    let mut setup = Setup::new(Layout::DENSE);
    setup.options.parallel = 1;
    assert!(turns_beside(&mut setup.start(), many_choices(20, 10)) <= 2 * 10);
}

#[test]
fn two_large_requests_come_to_share_the_seats() {
    let mut rig = Setup::new(Layout::DENSE).start();
    let first = rig.add_all(many_choices(100, 20)).start;
    (0..5).for_each(|_| rig.turn());
    let second = rig.add_all(many_choices(100, 20)).start;
    (0..100).for_each(|_| rig.turn());
    assert!(rig.unfinished[first].abs_diff(rig.unfinished[second]) <= 16, "{:?}", rig.unfinished);
    assert!(rig.scheduler.statistics().pauses <= 8);
}

#[test]
fn the_prompts_of_a_list_share_one_bias() {
    let bias: std::sync::Arc<[_]> = [(7, 1.0), (3, -2.0), (7, 0.5)].into();
    let mut validator = Validator::new(100, 100, None);
    let [first, second] =
        [1, 2].map(|seed| validator.accept(Request { logit_bias: bias.clone(), ..plain(text(seed, 5), 1) }).unwrap());
    assert_eq!(first.logit_bias[..], [(3, -2.0), (7, 1.5)]);
    assert!(std::sync::Arc::ptr_eq(&first.logit_bias, &second.logit_bias));
}
