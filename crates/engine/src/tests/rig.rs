//! Drives a scheduler by hand on a simulated clock, and audits its ledgers after every turn.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use verbatim_program::{DraftStyle, Step};

use super::oracle::{Expected, VOCABULARY, language};
use crate::scheduler::Scheduler;
use crate::scripted::script::{DRAFTER, Layout, Scripted, TARGET};
use crate::stream::RequestId;
use crate::terms::Validator;
use crate::{Event, Facts, Finish, Identity, Options, Programs, Reply, Request, RowCheck, random};

pub const RECURRENT: Layout = Layout { full: true, window: None, folded: true };
pub const SLIDING: Layout = Layout { full: true, window: Some(100), folded: false };
pub const LAYOUTS: [Layout; 6] = [
    Layout::DENSE,
    RECURRENT,
    SLIDING,
    Layout { full: false, window: Some(64), folded: false },
    Layout { full: false, window: None, folded: true },
    Layout { full: true, window: Some(3), folded: true },
];

pub const BLOCK: DraftStyle = DraftStyle::Block { rows: 8, mask_token: 93 };
pub const CHAIN: DraftStyle = DraftStyle::Chain { advances: true };
pub const STYLES: [DraftStyle; 3] = [BLOCK, CHAIN, DraftStyle::Chain { advances: false }];

/// The seconds that a step of the target (`true`) or the drafter takes.
pub type Cost = Arc<dyn Fn(bool, &Step) -> f64 + Send + Sync>;

#[derive(Debug, Default)]
pub struct Log {
    pub seconds: f64,
    /// The rows of each of the target's steps.
    pub steps: Vec<usize>,
    pub steps_ahead: usize,
    pub drafter_steps: usize,
    pub drafter_rows: usize,
    /// Steps of the target that were submitted behind an unread pass of the drafter.
    pub steps_behind_drafts: usize,
    /// When each uncollected step will end: the drafter's, and the target's.
    ends: [VecDeque<f64>; 2],
    device_free: f64,
}

impl Log {
    /// The host's time to submit a step or to hear that it has ended, which running ahead hides.
    const LATENCY: f64 = 40e-6;

    fn submit(&mut self, is_target: bool, step: &Step, cost: f64) {
        self.seconds += Self::LATENCY;
        self.device_free = self.device_free.max(self.seconds) + cost;
        self.steps_ahead += self.ends[usize::from(is_target)].len();
        self.ends[usize::from(is_target)].push_back(self.device_free);
        if is_target {
            self.steps.push(step.rows());
            self.steps_behind_drafts += self.ends[0].len();
        } else {
            self.drafter_steps += 1;
            self.drafter_rows += step.rows();
        }
    }

    fn collect(&mut self, is_target: bool) {
        self.seconds = self.seconds.max(self.ends[usize::from(is_target)].pop_front().unwrap()) + Self::LATENCY;
    }
}

pub struct Setup {
    pub layout: Layout,
    /// Of a small model.
    pub drafter: Option<Layout>,
    /// It needs a layout with pages.
    pub network: Option<DraftStyle>,
    pub backend: Scripted,
    pub options: Options,
    pub cost: Cost,
}

impl Setup {
    pub fn new(layout: Layout) -> Self {
        let options = Options { row_check: Some(RowCheck::Passed), ..Options::for_cpu(16384) };
        let cost = |target: bool, step: &Step| (9.0 + step.rows() as f64) * if target { 0.01 } else { 0.0005 };
        let backend = Scripted::new(Arc::new(language));
        Self { layout, drafter: None, network: None, backend, options, cost: Arc::new(cost) }
    }

    pub fn start(mut self) -> Rig {
        let log = Arc::new(Mutex::new(Log::default()));
        let (written, read) = (log.clone(), log.clone());
        self.backend.watcher = Some(Arc::new(move |name, step| {
            let (mut log, is_target) = (written.lock().unwrap(), name == TARGET);
            match step {
                Some(step) => log.submit(is_target, step, (self.cost)(is_target, step)),
                None => log.collect(is_target),
            }
        }));
        let target = self.layout.program_with(TARGET, VOCABULARY, self.network);
        let drafter = self.drafter.map(|layout| layout.program(DRAFTER, VOCABULARY - 3));
        let programs = Programs { target: &target, drafter: drafter.as_ref(), tower: None };
        let clock = Arc::new(move || read.lock().unwrap().seconds);
        let (mut scheduler, facts) = Scheduler::load(&self.backend, programs, &self.options, &|_| {}, clock).unwrap();
        // Masks take real time, which must not decide what a step holds.
        scheduler.settings.mask_patience = Some(Duration::from_secs(60));
        Rig { scheduler, facts, layout: self.layout, log, ids: Vec::new(), replies: Vec::new(), unfinished: Vec::new() }
    }
}

pub struct Rig {
    pub scheduler: Scheduler,
    pub facts: Facts,
    pub layout: Layout,
    pub log: Arc<Mutex<Log>>,
    ids: Vec<RequestId>,
    pub replies: Vec<Reply>,
    /// For each request, how many choices have not ended.
    pub unfinished: Vec<usize>,
}

impl Rig {
    pub fn add(&mut self, request: Request) -> usize {
        self.add_all([request]).start
    }

    /// Adds requests as one submission, and returns the indices of their replies.
    pub fn add_all(&mut self, requests: impl IntoIterator<Item = Request>) -> Range<usize> {
        let first = self.replies.len();
        let mut validator = Validator::new(self.facts.vocabulary, self.facts.plan.context, None);
        for (index, request) in requests.into_iter().enumerate() {
            let id = RequestId { submission: first as u64, index };
            self.ids.push(id);
            self.unfinished.push(request.choices);
            self.replies.push(Reply::default());
            self.scheduler.add(id, validator.accept(request).unwrap());
        }
        first..self.replies.len()
    }

    pub fn stop(&mut self, id: usize, choices: Range<usize>) {
        self.scheduler.end_choices(self.ids[id], choices, &Finish::Stopped);
    }

    /// Runs until a request has ended, and returns how many turns that took.
    pub fn turns_to_finish(&mut self, id: usize) -> usize {
        let mut turns = 0;
        while self.unfinished[id] > 0 {
            self.turn();
            turns += 1;
        }
        turns
    }

    pub fn turn(&mut self) {
        self.scheduler.turn().unwrap();
        self.scheduler.audit();
        for (id, event) in self.scheduler.take_events() {
            let id = id.submission as usize + id.index;
            if matches!(event, Event::Finished { .. }) {
                self.unfinished[id] = self.unfinished[id].checked_sub(1).expect("a choice ends once");
            }
            self.replies[id].record(event);
        }
    }

    pub fn finish(&mut self) {
        for _ in 0..100_000 {
            self.turn();
            if self.scheduler.is_idle() {
                assert!(self.unfinished.iter().all(|&choices| choices == 0));
                return assert_eq!(self.scheduler.statistics().running_bytes, 0);
            }
        }
        panic!("the scheduler makes no progress");
    }

    pub fn expect(&self, request: &Request) -> Expected {
        Expected::new(self.layout, self.facts.plan.context, request)
    }

    /// Runs a request, and checks its reply against the oracle's.
    pub fn complete(&mut self, request: Request) -> Reply {
        let expected = self.expect(&request);
        let id = self.add(request);
        self.finish();
        expected.check(&self.replies[id]);
        self.replies[id].clone()
    }

    pub fn generated(&self, id: usize) -> usize {
        self.replies[id].choices.first().map_or(0, |choice| choice.tokens.len())
    }

    /// Moves the clock on, as when nothing runs.
    pub fn wait_until(&self, seconds: f64) {
        let mut log = self.log.lock().unwrap();
        log.seconds = log.seconds.max(seconds);
    }

    pub fn seconds(&self) -> f64 {
        self.log.lock().unwrap().seconds
    }

    /// The rows that the target has run since the last call.
    pub fn take_rows(&self) -> usize {
        self.log.lock().unwrap().steps.drain(..).sum()
    }
}

pub fn text(seed: u64, length: usize) -> Vec<u32> {
    random::tokens(seed, length, 90)
}

pub fn request(prompt: Vec<u32>, max_tokens: usize) -> Request {
    Request { max_tokens: Some(max_tokens), ..Request::new(prompt) }
}

/// The same request, from the holder of an API key.
pub fn with_key(key: &str, mut request: Request) -> Request {
    request.prompt.identity = Identity::default().within("api key", key.as_bytes());
    request
}

pub fn plain(prompt: Vec<u32>, max_tokens: usize) -> Request {
    Request { drafts: false, ..request(prompt, max_tokens) }
}
