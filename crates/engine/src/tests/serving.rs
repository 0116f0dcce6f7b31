//! The engine thread, through its public handle.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use verbatim_program::{NoPick, Sampler};

use super::rig::request;
use crate::scripted::{self, DEVICE_FAULT, NON_FINITE};
use crate::{Constraint, Engine, Event, Failure, Finish, Health, Options, Refusal, Request, Ticket};

const ENDLESS: u32 = 50;

/// Counts up from the last token. A prompt that starts with 0 or 1 meets a fault, and one with [`ENDLESS`] is slow.
fn start(options: &Options) -> Engine {
    scripted::start(100, options, |history| match history[0] {
        0 if history.len() > 3 => NON_FINITE,
        1 => DEVICE_FAULT,
        first => {
            std::thread::sleep(Duration::from_millis(u64::from(first == ENDLESS)));
            (history[history.len() - 1] + 1) % 100
        }
    })
}

fn options() -> Options {
    Options::for_cpu(1 << 20)
}

fn submit(engine: &Engine, request: Request) -> Result<(Ticket, Receiver<Event>), Refusal> {
    let (sender, events) = channel();
    Ok((engine.submit(request, Box::new(move |event| drop(sender.send(event))))?, events))
}

fn endless(engine: &Engine, choices: usize) -> (Ticket, Receiver<Event>) {
    submit(engine, Request { choices, ..Request::new(vec![ENDLESS]) }).unwrap()
}

fn ends(events: &Receiver<Event>) -> impl Iterator<Item = (usize, Finish)> {
    events.iter().filter_map(|event| match event {
        Event::Finished { choice, reason, .. } => Some((choice, reason)),
        _ => None,
    })
}

#[test]
fn a_reply_ends_at_its_end_token_and_is_counted() {
    let engine = start(&options());
    let reply = engine.complete(Request { end_tokens: vec![8], ..Request::new(vec![4, 5]) }).unwrap();
    assert_eq!((reply.choices[0].ids(), &reply.choices[0].reason), (vec![6, 7, 8], &Finish::EndToken));
    let counted = engine.statistics();
    assert_eq!((counted.prompt_tokens, counted.generated_tokens, counted.finished, counted.running), (2, 3, 1, 0));
}

#[test]
fn a_ticket_stops_one_choice_and_dropping_it_stops_the_rest() {
    let engine = start(&options());
    let (ticket, events) = endless(&engine, 3);
    ticket.stop(1);
    assert_eq!(ends(&events).next(), Some((1, Finish::Stopped)));
    assert!(events.iter().any(|event| matches!(event, Event::Tokens { choice: 2, .. })));
    drop(ticket);
    assert_eq!(ends(&events).collect::<Vec<_>>(), [(0, Finish::Stopped), (2, Finish::Stopped)]);
    assert_eq!(engine.statistics().running_bytes, 0);
}

#[test]
fn bad_requests_are_refused_by_field() {
    let engine = start(&Options::for_cpu(300));
    let good = || request(vec![5], 1);
    let bad = [
        ("prompt", request(vec![], 1)),
        ("prompt", request(vec![100], 1)),
        ("temperature", Request { sampler: Sampler { temperature: f32::NAN, ..Sampler::GREEDY }, ..good() }),
        ("logit_bias", Request { logit_bias: [(100, 1.0)].into(), ..good() }),
        ("n", Request { choices: 0, ..good() }),
        ("top_logprobs", Request { prompt_logprobs: Some(21), ..good() }),
    ];
    for (name, request) in bad {
        assert!(matches!(engine.complete(request), Err(Refusal::Invalid { field, .. }) if field == name), "{name}");
    }
    assert_eq!(engine.complete(request(vec![5; 300], 1)), Err(Refusal::TooLong { prompt: 300, context: 300 }));
    assert_eq!(engine.statistics().steps, 0);
    let scoring = Request { prompt_logprobs: Some(0), ..request(vec![5; 300], 0) };
    assert_eq!(engine.complete(scoring).unwrap().prompt_scores.len(), 299);
}

#[test]
fn a_full_queue_refuses_until_a_request_ends() {
    let engine = start(&Options { parallel: 1, max_queue: 1, ..options() });
    let (_running, (waiting, events)) = (endless(&engine, 1), endless(&engine, 1));
    assert!(matches!(submit(&engine, request(vec![5], 1)), Err(Refusal::QueueFull { .. })));
    drop(waiting);
    assert_eq!(events.iter().count(), 1);
    assert!(submit(&engine, request(vec![5], 1)).is_ok());
}

#[test]
fn the_queue_counts_choices_and_large_requests_cannot_lock_out_small_ones() {
    let engine = start(&Options { parallel: 4, max_queue: 2, ..options() });
    let of_choices = |choices| Request { choices, ..request(vec![5], 1) };
    let (large, events) = endless(&engine, 5);
    assert!(matches!(engine.complete(of_choices(2)), Err(Refusal::QueueFull { .. })));
    large.stop(4);
    assert_eq!(ends(&events).next(), Some((4, Finish::Stopped)));
    let (filling_the_queue, more_events) = endless(&engine, 2);
    assert_eq!(engine.complete(of_choices(1)).unwrap().choices[0].reason, Finish::Length);
    drop((large, filling_the_queue));
    assert_eq!((ends(&events).count(), ends(&more_events).count()), (4, 2));
    assert_eq!(engine.complete(of_choices(50)).unwrap().choices.len(), 50);
}

/// Allows everything, but each mask takes until it is given a permit.
#[derive(Clone)]
struct Gated(Arc<Mutex<Receiver<()>>>);

impl Constraint for Gated {
    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }

    fn allowed(&mut self) -> Result<Option<Arc<[u32]>>, String> {
        self.0.lock().unwrap().recv_timeout(Duration::from_secs(20)).map(|()| None).map_err(|error| error.to_string())
    }

    fn consume(&mut self, _: u32) -> Result<(), String> {
        Ok(())
    }
}

#[test]
fn a_slow_constraint_holds_up_only_its_own_stream() {
    let engine = start(&options());
    let (permits, gate) = channel();
    let gated = Request { constraint: Some(Box::new(Gated(Arc::new(Mutex::new(gate))))), ..request(vec![4, 5], 10) };
    let (ticket, events) = submit(&engine, gated).unwrap();
    assert!(matches!(events.recv(), Ok(Event::Started { .. })));
    for expected in [6, 7, 8] {
        assert_eq!(engine.complete(request(vec![9], 30)).unwrap().choices[0].tokens.len(), 30);
        assert_eq!(events.try_recv().ok(), None);
        permits.send(()).unwrap();
        assert!(matches!(events.recv(), Ok(Event::Tokens { tokens, .. }) if tokens[0].token == expected));
    }
    // It can be stopped in the middle of a mask.
    drop(ticket);
    assert!(ends(&events).eq([(0, Finish::Stopped)]));
}

/// Allows everything, slowly, and counts the masks after the first that its forks are computing.
#[derive(Clone, Default)]
struct Heavy {
    consumed: usize,
    at_work: Arc<AtomicUsize>,
    most_at_work: Arc<AtomicUsize>,
}

impl Constraint for Heavy {
    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }

    fn allowed(&mut self) -> Result<Option<Arc<[u32]>>, String> {
        let counted = usize::from(self.consumed > 0);
        self.most_at_work.fetch_max(self.at_work.fetch_add(counted, SeqCst) + counted, SeqCst);
        std::thread::sleep(Duration::from_millis(15));
        self.at_work.fetch_sub(counted, SeqCst);
        Ok(None)
    }

    fn consume(&mut self, _: u32) -> Result<(), String> {
        self.consumed += 1;
        Ok(())
    }
}

#[test]
fn the_choices_of_a_costly_constraint_take_one_core_between_them() {
    let heavy = Heavy::default();
    let request = Request { constraint: Some(heavy.fork()), choices: 6, drafts: false, ..request(vec![4, 5], 4) };
    let reply = start(&options()).complete(request).unwrap();
    assert!(reply.choices.iter().all(|choice| choice.ids() == [6, 7, 8, 9]));
    assert_eq!(heavy.most_at_work.load(SeqCst), 1);
}

struct Panicking;

impl Constraint for Panicking {
    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(Self)
    }

    fn allowed(&mut self) -> Result<Option<Arc<[u32]>>, String> {
        panic!("a planted fault")
    }

    fn consume(&mut self, _: u32) -> Result<(), String> {
        Ok(())
    }
}

#[test]
fn a_fault_fails_only_its_own_request() {
    let engine = start(&options());
    let (_bystander, events) = endless(&engine, 1);
    let reason = |request| engine.complete(request).unwrap().choices.remove(0).reason;
    let non_finite = Finish::Failed(Failure::NoPick(NoPick::NonFinite));
    assert_eq!(reason(request(vec![0], 10)), non_finite);
    assert_eq!(reason(Request { prompt_logprobs: Some(0), ..request(vec![0; 10], 0) }), non_finite);
    let constrained = Request { constraint: Some(Box::new(Panicking)), choices: 2, ..request(vec![5], 10) };
    assert!(matches!(reason(constrained), Finish::Failed(Failure::Engine(_))));
    let _ticket = engine.submit(Request::new(vec![ENDLESS]), Box::new(|_| panic!("a planted fault"))).unwrap();
    assert_eq!(reason(request(vec![5], 10)), Finish::Length);
    assert!(events.try_iter().all(|event| !matches!(event, Event::Finished { .. })));
    assert_eq!((engine.health(), engine.statistics().running), (Health::Serving, 1));
}

#[test]
fn a_dead_engine_fails_everyone_and_says_why() {
    let engine = start(&options());
    let (_ticket, events) = endless(&engine, 2);
    let cause = "the script failed the device".to_owned();
    let failed = Finish::Failed(Failure::Engine(cause.clone()));
    assert_eq!(engine.complete(request(vec![1], 1)).unwrap().choices[0].reason, failed);
    assert_eq!(ends(&events).collect::<Vec<_>>(), [(0, failed.clone()), (1, failed)]);
    assert_eq!(engine.health(), Health::Dead(cause.clone()));
    assert_eq!(engine.complete(request(vec![5], 1)), Err(Refusal::Dead(cause)));
}

#[test]
fn shutting_down_finishes_what_it_can_and_fails_the_rest() {
    let engine = start(&Options { parallel: 1, ..options() });
    let open = [0; 3].map(|_| submit(&engine, request(vec![ENDLESS], 10)).unwrap());
    engine.drain();
    assert_eq!(engine.complete(request(vec![5], 1)), Err(Refusal::ShuttingDown));
    engine.shutdown(Duration::MAX);
    assert!(open.iter().all(|(_, events)| ends(events).eq([(0, Finish::Length)])));
    assert_eq!(engine.health(), Health::Stopped);

    let engine = start(&options());
    let (_ticket, events) = endless(&engine, 1);
    engine.shutdown(Duration::from_millis(10));
    assert!(matches!(ends(&events).next(), Some((0, Finish::Failed(Failure::ShutDown)))));
}

#[test]
fn a_sink_may_own_the_last_handle() {
    let (held, (sender, events)) = (Arc::new(Mutex::new(None)), channel());
    let in_sink = held.clone();
    let sink = move |event| drop((&in_sink, sender.send(event)));
    let ticket = start(&options()).submit(request(vec![ENDLESS], 20), Box::new(sink)).unwrap();
    *held.lock().unwrap() = Some(ticket);
    drop(held);
    assert!(ends(&events).eq([(0, Finish::Length)]));
}
