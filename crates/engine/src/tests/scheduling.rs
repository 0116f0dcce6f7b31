use std::sync::Arc;

use super::oracle::{Grammar, VOCABULARY, language};
use super::rig::{LAYOUTS, Setup, plain, request, text};
use crate::scripted::backend::PAGE_BYTES;
use crate::scripted::script::{Layout, NON_FINITE, Scripted, TARGET};
use crate::{Finish, Options, Penalties, Programs, Request, RowCheck, Workload, check_promises, picks_along};

#[test]
fn a_long_prompt_stalls_neither_a_decoding_stream_nor_a_short_request() {
    let mut setup = Setup::new(Layout::DENSE);
    // Rows deep in a prompt cost several times as much as those at its start.
    setup.cost = Arc::new(|_, step| {
        let attention: usize = step.segments.iter().map(|segment| segment.start * segment.tokens.len()).sum();
        0.9 + 0.1 * step.rows() as f64 + attention as f64 / 16000.0
    });
    let mut rig = setup.start();
    let decoding = rig.add(plain(text(1, 10), 3000));
    (0..5).for_each(|_| rig.turn());
    let long = rig.add(plain(text(2, 8000), 1));
    let (mut longest_gap, mut short) = (0.0_f64, None);
    for turn in 0.. {
        if rig.unfinished[long] == 0 {
            break;
        }
        let (tokens, seconds) = (rig.generated(decoding), rig.seconds());
        rig.turn();
        assert_eq!(rig.generated(decoding), tokens + 1);
        longest_gap = longest_gap.max(rig.seconds() - seconds);
        match turn {
            20 => short = Some(rig.add(plain(text(3, 30), 1))),
            26 => assert_eq!(rig.unfinished[short.unwrap()], 0),
            _ => {}
        }
    }
    assert!((3.0..8.0).contains(&longest_gap), "{longest_gap} plain steps");
}

#[test]
fn short_prompts_do_not_starve_a_long_one() {
    let mut rig = Setup::new(Layout::DENSE).start();
    let long = rig.add(plain(text(0, 2560), 1));
    for turn in 1..=20 {
        (0..3).for_each(|index| _ = rig.add(plain(text(3 * turn + index, 100), 1)));
        rig.turn();
    }
    assert_eq!(rig.unfinished[long], 0);
}

#[test]
fn chunks_are_wide_while_nobody_decodes() {
    let mut rig = Setup::new(Layout::DENSE).start();
    rig.complete(plain(text(1, 600), 2));
    assert_eq!(rig.log.lock().unwrap().steps, [256, 256, 88, 1]);
}

#[test]
fn steps_run_ahead_unless_the_host_must_see_a_token() {
    let steps_ahead = |request| {
        let mut setup = Setup::new(Layout::DENSE);
        setup.backend.runs_ahead = true;
        let mut rig = setup.start();
        rig.complete(request);
        let log = rig.log.lock().unwrap();
        (log.steps_ahead, log.steps.len())
    };
    let base = || plain(text(1, 600), 50);
    assert_eq!(steps_ahead(Request { logit_bias: [(1, 1.0)].into(), ..base() }), (51, 52));
    assert_eq!(steps_ahead(Request { penalties: Penalties { presence: 1.0, ..Penalties::NONE }, ..base() }), (2, 52));
    assert_eq!(steps_ahead(Request { constraint: Some(Box::new(Grammar::default())), ..base() }), (2, 52));
}

#[test]
fn under_pressure_the_cache_goes_first_and_then_the_youngest_stream() {
    let mut setup = Setup::new(Layout::DENSE);
    setup.options = Options { context: 512, memory_bytes: Some(10 * PAGE_BYTES), ..setup.options };
    let mut rig = setup.start();
    rig.complete(plain(text(9, 400), 1));
    let requests = [1, 2, 3].map(|seed| plain(text(seed, 50), 350));
    let expected = requests.each_ref().map(|request| rig.expect(request));
    let ids = requests.map(|request| rig.add(request));
    while rig.scheduler.statistics().pauses == 0 {
        rig.turn();
    }
    assert!(rig.scheduler.statistics().evictions > 0);
    let before = ids.map(|id| rig.generated(id));
    rig.turn();
    assert_eq!(ids.map(|id| rig.generated(id)), [before[0] + 1, before[1] + 1, before[2]]);
    rig.finish();
    expected.iter().zip(ids).for_each(|(expected, id)| expected.check(&rig.replies[id]));
    assert!(rig.scheduler.statistics().pauses <= 4);
}

#[test]
fn a_prompt_that_must_wait_for_memory_evicts_nothing() {
    let mut setup = Setup::new(Layout::DENSE);
    setup.options = Options { context: 512, memory_bytes: Some(10 * PAGE_BYTES), ..setup.options };
    let mut rig = setup.start();
    rig.complete(plain(text(9, 100), 1));
    rig.add(plain(text(1, 260), 40));
    rig.add(plain(text(2, 400), 1));
    (0..20).for_each(|_| rig.turn());
    let statistics = rig.scheduler.statistics();
    assert_eq!((statistics.running, statistics.waiting, statistics.evictions), (1, 1, 0));
    rig.finish();
}

#[test]
fn one_stream_reaches_the_end_of_whatever_context_the_memory_allows() {
    for layout in LAYOUTS {
        let mut setup = Setup::new(layout);
        setup.options = Options { context: 2000, memory_bytes: Some(21 * PAGE_BYTES), ..setup.options };
        let mut rig = setup.start();
        let context = rig.facts.plan.context;
        for prompt in [context - 30, context - 20, context - 1] {
            let reply = rig.complete(Request::new(text(1, prompt)));
            assert_eq!((reply.choices[0].tokens.len(), &reply.choices[0].reason), (context - prompt, &Finish::Length));
        }
    }
}

#[test]
fn a_failed_row_check_leaves_one_row_a_step() {
    for faulty_rows in [2, 10, 33] {
        let mut setup = Setup::new(Layout::DENSE);
        (setup.backend.faulty_rows, setup.options.row_check, setup.drafter) = (faulty_rows, None, Some(Layout::DENSE));
        let mut rig = setup.start();
        assert!(matches!(&rig.facts.row_check, RowCheck::Failed(how) if how.contains("rows")));
        rig.take_rows();
        rig.add(request(text(2, 40), 40));
        rig.complete(Request { choices: 2, prompt_logprobs: Some(0), ..request(text(1, 40), 60) });
        let log = rig.log.lock().unwrap();
        assert!(log.steps.iter().all(|&rows| rows == 1) && log.drafter_steps == 0);
    }
}

#[test]
fn the_row_check_fails_if_neither_way_gives_logprobs() {
    let mut setup = Setup::new(Layout::DENSE);
    setup.backend.target = Arc::new(|_, _| NON_FINITE);
    setup.options.row_check = None;
    assert!(matches!(setup.start().facts.row_check, RowCheck::Failed(how) if how.contains("non-finite")));
}

#[test]
fn the_row_check_is_short_and_a_remembered_result_skips_it() {
    for layout in LAYOUTS {
        let mut setup = Setup::new(layout);
        setup.options.row_check = None;
        let rig = setup.start();
        assert_eq!((rig.take_rows(), rig.facts.row_check), (64, RowCheck::Passed));
        assert_eq!(Setup::new(layout).start().take_rows(), 0);
    }
}

#[test]
fn the_promise_check_passes_a_sound_back_end_and_fails_a_faulty_or_idle_one() {
    let check = |layout: Layout, faulty_rows, options: &Options| {
        // Raw logprobs must not depend on the sampler.
        let script = Arc::new(|history: &[u32], _: &_| language(history, &Default::default()) % 90);
        let backend = Scripted { faulty_rows, runs_ahead: true, ..Scripted::new(script) };
        let (target, drafter) = (layout.program(TARGET, VOCABULARY), layout.program("drafter", VOCABULARY));
        let programs = Programs { target: &target, drafter: Some(&drafter), tower: None };
        check_promises(&backend, programs, options, &Workload::random(90, &[1, 129, 300], 16)).unwrap()
    };
    let options = Options::for_cpu(1024);
    for layout in LAYOUTS {
        let report = check(layout, usize::MAX, &options);
        assert!(report.passed(), "{report}");
    }
    let faulty = check(Layout::DENSE, 2, &options);
    assert!(faulty.promises.iter().all(|promise| !promise.differences.is_empty()), "{faulty}");
    let off = Options { parallel: 1, max_drafts: 0, prompt_cache_bytes: Some(0), ..options };
    assert_eq!(check(Layout::DENSE, usize::MAX, &off).to_string().matches("NEVER RAN").count(), 3);
}

#[test]
fn a_reply_can_be_audited_from_its_picks() {
    let ask = || Request {
        penalties: Penalties { repetition: 1.2, presence: 0.1, frequency: 0.2 },
        constraint: Some(Box::new(Grammar::default())),
        ..request(text(1, 20), 30)
    };
    let mut reply = Setup::new(Layout::DENSE).start().complete(ask()).choices[0].ids();
    let picks = picks_along(ask(), &reply, VOCABULARY).unwrap();
    assert_eq!(picks.len(), 30);
    for (at, pick) in picks.iter().enumerate() {
        let favourite = language(&[&ask().prompt.tokens, &reply[..at]].concat(), pick);
        assert_eq!(crate::masks::allows(&pick.allowed, favourite), favourite == reply[at]);
    }
    reply[7] = 70;
    assert_eq!(picks_along(ask(), &reply, VOCABULARY).unwrap().len(), 8);
}
