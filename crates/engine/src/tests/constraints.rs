use std::time::Duration;

use super::oracle::{Grammar, VOCABULARY, language, right_at};
use super::rig::{BLOCK, CHAIN, Setup, request, text};
use crate::scripted::script::Layout;
use crate::{DraftPolicy, Failure, Finish, Request, picks_along};

/// The grammar fails in some states, so drafts lead it into failures that the reply never meets, and past some that
/// the reply does. [`Rig::complete`](super::rig::Rig::complete) compares each outcome with the oracle's.
#[test]
fn a_constrained_reply_or_its_failure_is_the_same_drafted_paused_and_replayed() {
    let (mut failures, mut drafts_kept, mut pauses) = (0, 0, 0);
    for (seed, network) in (0..60).zip([None, Some(BLOCK), Some(CHAIN)].into_iter().cycle()) {
        let mut setup =
            Setup { network, drafter: network.is_none().then_some(Layout::DENSE), ..Setup::new(Layout::DENSE) };
        setup.backend.drafter = right_at(70, std::sync::Arc::new(language));
        setup.backend.runs_ahead = seed % 2 == 0;
        (setup.options.policy, setup.options.parallel) = (DraftPolicy::Everything, 2);
        let mut rig = setup.start();
        let ask =
            || Request { constraint: Some(Box::new(Grammar::failing_once_in(40))), ..request(text(seed, 20), 30) };
        let plain = rig.complete(Request { drafts: false, ..ask() }).choices.remove(0);
        drafts_kept += rig.complete(ask()).choices[0].drafts.accepted;

        let twice = Request { choices: 2, ..ask() };
        let (expected, id) = (rig.expect(&twice), rig.add(twice));
        (0..3).for_each(|_| rig.turn());
        rig.complete(request(text(99, 5), 3));
        expected.check(&rig.replies[id]);
        pauses += rig.scheduler.statistics().pauses;

        // Replay confirms the tokens of a reply that failed, and no token after them.
        let picks = picks_along(ask(), &[plain.ids(), vec![0]].concat(), VOCABULARY).unwrap();
        assert_eq!(picks.len(), plain.tokens.len());
        failures += usize::from(matches!(plain.reason, Finish::Failed(Failure::Constraint(_))));
    }
    assert!((10..50).contains(&failures) && drafts_kept > 100 && pauses > 20, "{failures}, {drafts_kept}, {pauses}");
}

/// The scripted device refuses a guess that goes on from a pick of another stream, or of a step that is gone.
#[test]
fn a_stream_that_sits_steps_out_keeps_its_reply_and_its_drafter() {
    let mut setup = Setup { network: Some(CHAIN), ..Setup::new(Layout::DENSE) };
    setup.options.policy = DraftPolicy::DrafterOnly;
    let mut rig = setup.start();
    let ask = |seed| Request { constraint: Some(Box::new(Grammar::default())), ..request(text(seed, 20), 200) };
    let requests = [ask(1), request(text(2, 20), 600), ask(3)];
    let expected = requests.each_ref().map(|request| rig.expect(request));
    let ids = requests.map(|request| rig.add(request));
    for turn in 0..400 {
        rig.scheduler.settings.mask_patience = Some(Duration::from_secs(if turn % 3 == 0 { 0 } else { 60 }));
        rig.turn();
    }
    rig.finish();
    expected.iter().zip(ids).for_each(|(expected, id)| expected.check(&rig.replies[id]));
    assert!(rig.replies[0].choices[0].drafts.accepted > 10);
}
