use super::rig::{LAYOUTS, RECURRENT, Rig, SLIDING, Setup, plain, request, text, with_key};
use crate::scripted::backend::{PAGE_BYTES, SLOT_BYTES};
use crate::scripted::script::Layout;
use crate::{DraftPolicy, Request};

const GENERATION_PROMPT: [u32; 3] = [91, 92, 93];
const REASONING: usize = 130;

/// A chat as a template renders it.
struct Conversation {
    system: usize,
    history: Vec<u32>,
}

impl Conversation {
    fn new(seed: u64) -> Self {
        Self { system: 150, history: text(seed, 150) }
    }

    fn ask(&self, message: &[u32]) -> Request {
        let prompt = [&self.history, message, &GENERATION_PROMPT].concat();
        let snapshots = vec![self.system, self.history.len(), prompt.len() - GENERATION_PROMPT.len()];
        Request { snapshots, ..request(prompt, REASONING + 20) }
    }

    /// Returns how many prompt tokens were computed.
    fn turn(&mut self, rig: &mut Rig, message: &[u32], keep_reasoning: bool) -> usize {
        let request = self.ask(message);
        self.history = request.prompt.tokens.to_vec();
        let reply = rig.complete(request);
        let computed = self.history.len() - reply.cached_tokens;
        if keep_reasoning {
            self.history.extend(reply.choices[0].ids());
        } else {
            self.history.pop();
            self.history.extend(&reply.choices[0].ids()[REASONING..]);
        }
        computed
    }
}

/// Each kind of state, on a device that runs ahead and on one that does not, with few snapshots to spare.
fn rigs() -> impl Iterator<Item = Rig> {
    LAYOUTS.into_iter().flat_map(|layout| {
        [false, true].map(|runs_ahead| {
            let mut setup = Setup::new(layout);
            setup.backend.runs_ahead = runs_ahead;
            setup.options.prompt_cache_bytes = Some(8 * SLOT_BYTES + 60 * PAGE_BYTES);
            setup.start()
        })
    })
}

#[test]
fn each_turn_goes_on_from_the_reply_even_with_a_stranger_between() {
    for mut rig in rigs() {
        let mut chat = Conversation::new(1);
        chat.turn(&mut rig, &text(10, 40), true);
        for turn in 1..5 {
            rig.complete(request(text(100 + turn, 20), 5));
            assert_eq!(chat.turn(&mut rig, &text(10 + turn, 40), true), 1 + 40 + 3, "{:?}", rig.layout);
        }
    }
}

#[test]
fn an_edited_last_message_costs_only_itself() {
    for mut rig in rigs() {
        let mut chat = Conversation::new(1);
        for turn in 0..5 {
            rig.complete(chat.ask(&text(20 + turn, 200)));
            assert!(chat.turn(&mut rig, &text(10 + turn, 40), true) <= 40 + 3, "{:?}", rig.layout);
        }
    }
}

#[test]
fn dropped_reasoning_costs_only_the_answer() {
    for mut rig in rigs() {
        let mut chat = Conversation::new(1);
        chat.turn(&mut rig, &text(10, 40), false);
        for turn in 1..5 {
            assert!(chat.turn(&mut rig, &text(10 + turn, 40), false) <= 2 + 20 + 40 + 3, "{:?}", rig.layout);
        }
    }
}

#[test]
fn a_new_conversation_starts_from_the_system_block() {
    for mut rig in rigs() {
        let mut chat = Conversation::new(1);
        (0..5).for_each(|turn| _ = chat.turn(&mut rig, &text(10 + turn, 40), true));
        assert!(Conversation::new(1).turn(&mut rig, &text(30, 40), true) <= 40 + 3, "{:?}", rig.layout);
    }
}

#[test]
fn a_repeated_prompt_recomputes_a_few_rows() {
    for mut rig in rigs() {
        for length in [2, 64, 65, 300] {
            rig.complete(request(text(length as u64, length), 200));
            assert_eq!(rig.complete(request(text(length as u64, length), 9)).cached_tokens, length - 1);
        }
        let ask = || Conversation::new(1).ask(&text(2, 40));
        rig.complete(ask());
        assert!(rig.complete(ask()).cached_tokens >= 150 + 40);
    }
}

#[test]
fn full_attention_is_reused_to_the_token() {
    let mut rig = Setup::new(Layout::DENSE).start();
    rig.complete(request(text(1, 300), 5));
    for shared in [1, 63, 64, 65, 130, 299] {
        let prompt = [&text(1, shared)[..], &[94, 94]].concat();
        assert_eq!(rig.complete(request(prompt, 5)).cached_tokens, shared);
    }
}

#[test]
fn a_snapshot_is_taken_where_prompts_have_parted() {
    let mut rig = Setup::new(RECURRENT).start();
    let mut cached = |last| rig.complete(request([text(1, 200), vec![last; 30]].concat(), 2)).cached_tokens;
    assert_eq!([cached(91), cached(92), cached(93)], [0, 0, 200]);
}

#[test]
fn a_long_conversation_keeps_few_snapshots() {
    let mut rig = Setup::new(Layout { full: false, ..RECURRENT }).start();
    let mut chat = Conversation::new(1);
    (0..12).for_each(|turn| _ = chat.turn(&mut rig, &text(10 + turn, 10), true));
    assert_eq!(rig.scheduler.statistics().cached_bytes, 6 * SLOT_BYTES);
}

#[test]
fn sliding_layers_hold_only_their_window() {
    let mut setup = Setup::new(Layout { full: false, ..SLIDING });
    setup.options.prompt_cache_bytes = Some(0);
    let mut rig = setup.start();
    rig.add(request(text(1, 3000), 300));
    while !rig.scheduler.is_idle() {
        rig.turn();
        assert!(rig.scheduler.statistics().running_bytes <= 3 * PAGE_BYTES);
    }
}

#[test]
fn the_cache_keeps_to_its_size_and_sheds_tails_first() {
    let mut setup = Setup::new(Layout::DENSE);
    setup.options.prompt_cache_bytes = Some(10 * PAGE_BYTES);
    let mut rig = setup.start();
    rig.complete(plain(text(1, 1000), 1));
    assert!(rig.scheduler.statistics().cached_bytes <= 10 * PAGE_BYTES);
    assert!(rig.complete(plain(text(1, 1000), 1)).cached_tokens >= 7 * 64);
}

#[test]
fn the_cache_can_be_off_or_left_unread() {
    for (bytes, read_cache) in [(Some(0), true), (None, false)] {
        let mut setup = Setup::new(RECURRENT);
        setup.options.prompt_cache_bytes = bytes;
        let mut rig = setup.start();
        rig.complete(plain(text(1, 100), 5));
        assert_eq!(rig.complete(Request { read_cache, ..plain(text(1, 100), 5) }).cached_tokens, 0);
    }
}

#[test]
fn choices_share_one_prefill_even_with_no_cache() {
    for layout in LAYOUTS {
        let mut setup = Setup::new(layout);
        setup.options.prompt_cache_bytes = Some(0);
        let mut rig = setup.start();
        let mut sampled = Request { choices: 6, ..plain(text(1, 500), 10) };
        sampled.sampler.temperature = 1.0;
        let reply = rig.complete(sampled);
        assert_ne!(reply.choices[0].ids(), reply.choices[5].ids());
        assert_eq!(rig.take_rows(), 499 + 6 * 10);
    }
}

#[test]
fn requests_that_arrive_together_compute_their_prefix_once() {
    let mut rig = Setup::new(Layout::DENSE).start();
    for last in 0..8 {
        rig.add(Request { snapshots: vec![2000], ..plain([text(1, 2000), text(2 + last, 20)].concat(), 1) });
    }
    rig.finish();
    assert!(rig.take_rows() <= 2000 + 8 * 20);
}

#[test]
fn identities_share_no_state_in_the_cache_in_flight_or_in_the_drafter() {
    for layout in LAYOUTS {
        let mut setup = Setup { drafter: Some(layout), ..Setup::new(layout) };
        setup.options.policy = DraftPolicy::DrafterOnly;
        let mut rig = setup.start();
        let ask = |key| with_key(key, request(text(1, 600), 200));
        let running = rig.add(ask("first"));
        while rig.generated(running) == 0 {
            rig.turn();
        }
        for (key, cached_tokens) in [("second", 0), ("third", 0), ("first", 599), ("second", 599)] {
            rig.log.lock().unwrap().drafter_rows = 0;
            let reply = rig.complete(Request { max_tokens: Some(4), ..ask(key) });
            let drafter_read_it_all = rig.log.lock().unwrap().drafter_rows >= 600;
            assert_eq!((reply.cached_tokens, drafter_read_it_all), (cached_tokens, cached_tokens == 0), "{layout:?}");
        }
    }
}
