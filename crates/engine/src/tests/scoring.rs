//! Scoring from the cache. Every score is compared with the oracle's, which is worked out cold.

use super::rig::{LAYOUTS, Setup, plain, text, with_key};
use crate::Request;
use crate::scripted::script::Layout;

const SHOTS: usize = 1000;
const OPTION: usize = 10;

/// As an evaluation harness asks: the same shots, and then one of the options.
fn option(seed: u64) -> Request {
    let prompt = [text(1, SHOTS), vec![seed as u32], text(seed, OPTION - 1)].concat();
    Request { prompt_logprobs: Some(1), ..plain(prompt, 1) }
}

#[test]
fn the_options_of_an_evaluation_fill_their_shots_once() {
    for layout in LAYOUTS {
        for (runs_ahead, together) in [(false, false), (false, true), (true, true)] {
            let mut setup = Setup::new(layout);
            setup.backend.runs_ahead = runs_ahead;
            let mut rig = setup.start();
            if together {
                let ids = rig.add_all((2..10).map(option));
                rig.finish();
                (2..10).zip(ids).for_each(|(seed, id)| rig.expect(&option(seed)).check(&rig.replies[id]));
            } else {
                (2..10).for_each(|seed| drop(rig.complete(option(seed))));
            }
            // Other state must first be saved where the options part, which the second one does.
            let fills = if layout.folded || layout.window.is_some() { 2 } else { 1 };
            assert!(rig.take_rows() <= fills * SHOTS + 8 * (OPTION + 1), "{layout:?}");
            assert_eq!(rig.replies[7].cached_tokens, SHOTS - 1);
        }
    }
}

#[test]
fn short_shots_are_filled_once_where_rows_cost_more_than_a_step() {
    const SHORT: usize = 40;
    let option = |seed: u64| {
        let prompt = [text(1, SHORT), vec![seed as u32], text(seed, OPTION - 1)].concat();
        Request { prompt_logprobs: Some(1), ..plain(prompt, 1) }
    };
    for (doubling_rows, rows) in [(10, SHORT + OPTION + 3 * (OPTION + 1)), (80, 4 * (SHORT + OPTION))] {
        let mut setup = Setup::new(Layout::DENSE);
        setup.options.doubling_rows = doubling_rows;
        (setup.options.prefill_chunk, setup.options.prefill_chunk_solo) = (256, 256);
        let mut rig = setup.start();
        let ids = rig.add_all((2..6).map(option));
        rig.finish();
        (2..6).zip(ids).for_each(|(seed, id)| rig.expect(&option(seed)).check(&rig.replies[id]));
        assert_eq!(rig.take_rows(), rows, "{doubling_rows}");
    }
}

#[test]
fn cached_scores_have_the_likeliest_tokens_that_cold_ones_have() {
    let mut rig = Setup::new(Layout::DENSE).start();
    for top_logprobs in [1, 3, 0] {
        let ask = |read_cache| Request { prompt_logprobs: Some(top_logprobs), read_cache, ..option(2) };
        let [first, repeated, cold] = [true, true, false].map(|read_cache| rig.complete(ask(read_cache)));
        assert_eq!([&first, &repeated, &cold].map(|reply| reply.cached_tokens), [0, SHOTS + OPTION - 1, 0]);
        assert!(first.prompt_scores == cold.prompt_scores && repeated.prompt_scores == cold.prompt_scores);
        assert_eq!(repeated.prompt_scores[5].top.len(), top_logprobs);
    }
}

#[test]
fn state_without_scores_or_of_another_identity_saves_nothing() {
    let mut rig = Setup::new(Layout::DENSE).start();
    rig.complete(Request { prompt_logprobs: None, ..option(2) });
    assert_eq!(rig.complete(option(3)).cached_tokens, 0);
    rig.complete(with_key("other", Request { prompt_logprobs: None, ..option(2) }));
    assert_eq!(rig.complete(with_key("other", option(3))).cached_tokens, 0);
}
