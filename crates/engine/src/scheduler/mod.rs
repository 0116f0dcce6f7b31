//! Continuous batching. Each step holds a row for every decoding stream, any drafts worth verifying, and chunks of
//! prompts. The scheduler handles only integers, and owns no thread: requests go in, and events come out.
//!
//! Start at [`Scheduler::turn`]. On the way down, `seating` decides which choices run, and `prefill` and `decode` put
//! their segments into a [`Batch`], each with a note of what it is for. On the way back, `commit` pairs each note with
//! its segment's picks, and turns those into tokens and events.

mod batch;
mod commit;
mod decode;
mod open_request;
mod pace;
mod persist;
mod pictures;
mod prefill;
mod queue;
mod seating;
mod settings;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use verbatim_program::{Adapter, AdapterId, Backend, Error, Executor, Progress, Result};

use crate::clock::Clock;
use crate::disk::Disk;
use crate::draft::{Drafter, Drafting, Network, SmallModel};
use crate::encoder::Encoder;
use crate::event::Event;
use crate::model::Model;
use crate::options::{Options, Programs, RowCheck, StartError};
use crate::picture::PictureLimits;
use crate::plan::MemoryPlan;
use crate::status::{Facts, Statistics};
use crate::store::ScoreCache;
use crate::stream::{RequestId, Stream, StreamId, SubmissionId};
use crate::terms::Terms;
use batch::{Batch, Purpose, StepInFlight};
use open_request::OpenRequest;
use pace::Pace;
use queue::Queue;
use settings::StepSettings;

/// With nothing to do but wait for masks, the engine looks for new commands this often. A mask wakes it at once.
const MASK_POLL: Duration = Duration::from_millis(1);

pub struct Scheduler {
    pub settings: StepSettings,
    target: Model,
    drafting: Drafting,
    /// Present if the model takes pictures.
    encoder: Option<Encoder>,
    scores: ScoreCache,
    pace: Pace,
    clock: Clock,

    requests: BTreeMap<RequestId, OpenRequest>,
    newest_submission: SubmissionId,
    /// Each choice of an open request is in the queue, is running, or has ended.
    queue: Queue,
    running: BTreeMap<StreamId, Stream>,
    seats_given: u64,
    /// Set when memory has run out, until some stream ends. No seat is given out meanwhile.
    is_crowded: bool,

    /// At most one between turns, so a new step's [`Token::Picked`](verbatim_program::Token) always refers to it.
    in_flight: VecDeque<StepInFlight>,
    last_collected: f64,
    events: Vec<(RequestId, Event)>,
    counters: Statistics,

    disk: Option<Disk>,
    next_saving: f64,
}

impl Scheduler {
    /// Plans the memory, loads the weights, runs the row check and reads the disk cache.
    pub fn load(
        backend: &dyn Backend,
        programs: Programs,
        options: &Options,
        progress: Progress,
        clock: Clock,
    ) -> std::result::Result<(Self, Facts), StartError> {
        let plan = crate::plan::plan(backend, programs, options)?;
        let target = Model::load(backend, programs.target, &plan.models[0], progress)?;
        let encoder = Encoder::load(backend, programs, &plan, progress)?;
        Self::around((target, encoder), plan, backend, programs, options, progress, clock)
    }

    /// The rest of [`load`](Self::load), once the weights of the target and of its tower are there.
    pub fn around(
        (mut target, encoder): (Model, Option<Encoder>),
        mut plan: MemoryPlan,
        backend: &dyn Backend,
        programs: Programs,
        options: &Options,
        progress: Progress,
        clock: Clock,
    ) -> std::result::Result<(Self, Facts), StartError> {
        let row_check = match &options.row_check {
            Some(remembered) => remembered.clone(),
            None => crate::row_check::run(&mut target, options.doubling_rows)?,
        };
        let drafter = if let RowCheck::Failed(difference) = &row_check {
            tracing::warn!("the row check failed ({difference}): serving one row a step, with no drafts");
            plan.parallel = 1;
            None
        } else if let Some(program) = programs.drafter_in_use(options) {
            let model = Model::load(backend, program, &plan.models[1], progress)?;
            Some(Drafter::Small(Box::new(SmallModel::new(model))))
        } else {
            programs.target.draft_pass().map(|pass| Drafter::Network(Network::new(pass, target.limits)))
        };
        let facts =
            Facts { vocabulary: target.vocabulary, row_check, pictures: programs.tower.map(PictureLimits::from), plan };
        let mut scheduler = Self {
            settings: StepSettings::new(options, &facts),
            drafting: Drafting::new(drafter, target.vocabulary, options, clock.clone()),
            target,
            encoder,
            scores: ScoreCache::default(),
            pace: Pace::new(options.doubling_rows, facts.plan.prefill_chunk),
            clock,
            requests: BTreeMap::new(),
            newest_submission: 0,
            queue: Queue::default(),
            running: BTreeMap::new(),
            seats_given: 0,
            is_crowded: false,
            in_flight: VecDeque::new(),
            last_collected: 0.0,
            events: Vec::new(),
            counters: Statistics::default(),
            disk: None,
            next_saving: 0.0,
        };
        if let Some(disk) = &options.disk_cache {
            scheduler.open_disk(disk, &backend.arithmetic(), &facts)?;
        }
        Ok((scheduler, facts))
    }

    /// Queues all of a request's choices. Ids must ascend.
    pub fn add(&mut self, id: RequestId, terms: Terms) {
        let request = OpenRequest::new(Arc::new(terms));
        let rows = self.rows_to_fill(&request, request.terms.key.as_prefix());
        self.queue.add(id, request.terms.choices, rows);
        self.requests.insert(id, request);
        self.newest_submission = id.submission;
    }

    pub fn is_idle(&self) -> bool {
        self.requests.is_empty() && self.in_flight.is_empty()
    }

    /// What has happened since the last call, in order.
    pub fn take_events(&mut self) -> Vec<(RequestId, Event)> {
        std::mem::take(&mut self.events)
    }

    /// Submits a step and collects one: the same, or on a device that runs ahead the one before. After an error the
    /// scheduler is unusable.
    pub fn turn(&mut self) -> Result<()> {
        self.save_meanwhile()?;
        let encodes = self.tower_has_work();
        if encodes {
            self.collect()?;
            self.run_tower()?;
        }
        let stalls = !self.in_flight.is_empty() && !self.can_run_ahead();
        if stalls {
            self.collect()?;
        }
        let finished_before = self.counters.finished;
        let batch = self.build()?;
        if batch.is_empty() {
            let is_stuck = self.in_flight.is_empty()
                && self.counters.finished == finished_before
                && !encodes
                && !self.tower_has_work();
            return if is_stuck { self.get_unstuck() } else { self.collect() };
        }
        self.submit(batch, stalls)?;
        let has_room_to_run_ahead = self.in_flight.len() == 1 && self.target.executor.runs_ahead();
        if has_room_to_run_ahead { Ok(()) } else { self.collect() }
    }

    fn build(&mut self) -> Result<Batch> {
        if self.in_flight.is_empty() {
            self.share_seats();
        }
        let mut decoding = self.reserve_decode_rows();
        self.wait_for_masks(&mut decoding);
        let mut batch = Batch::default();
        self.add_chunks(&mut batch, &decoding);
        self.add_decode_rows(&mut batch, &decoding)?;
        Ok(batch)
    }

    fn submit(&mut self, batch: Batch, has_stalled: bool) -> Result<()> {
        let Batch { segments, mut notes, prompt_rows, .. } = batch;
        let step = self.target.store.step(segments);
        let mut started = (self.clock)();
        self.target.executor.submit(&step)?;
        self.counters.steps += 1;
        self.pace.count_step(prompt_rows);
        if let Some(guesses) = self.drafting.collect_pass(&mut self.target, &mut self.running)? {
            // The step starts when the drafter's pass ends.
            started = (self.clock)();
            for note in &mut notes {
                if let Purpose::Decode { drafts } = &mut note.purpose {
                    drafts.reveal(&guesses);
                }
            }
        }
        if has_stalled {
            self.drafting.observe_stall((self.clock)() - self.last_collected);
        }
        // The picks of the step before are gone from the device, for any stream that sat this one out.
        for stream in self.running.values_mut().filter(|stream| stream.steps_in_flight == 0) {
            stream.last_pick = None;
        }
        self.after_chunks(&notes)?;
        let decode_rows = step.rows() - prompt_rows;
        self.in_flight.push_back(StepInFlight { notes, started, decode_rows, prompt_rows });
        Ok(())
    }

    /// No stream could run: they wait for masks, or prompts that need sliding pages hold them all between them.
    fn get_unstuck(&mut self) -> Result<()> {
        if self.running.values().any(Stream::is_decoding) {
            thread::park_timeout(MASK_POLL);
        } else if self.running.len() > 1 {
            self.pause_for_memory();
        } else if !self.requests.is_empty() {
            return Err(Error::OutOfMemory("the pools do not hold one stream".to_owned()));
        }
        Ok(())
    }

    pub fn statistics(&self) -> Statistics {
        let mut statistics = Statistics {
            running: self.running.len(),
            waiting: self.queue.len(),
            evictions: self.counters.evictions + self.target.store.evictions(),
            ..self.counters
        };
        for model in [&self.target].into_iter().chain(self.drafting.model()) {
            let usage = model.store.usage();
            statistics.pool_bytes += usage.total;
            statistics.running_bytes += usage.running;
            statistics.cached_bytes += usage.cached;
        }
        statistics
    }

    /// Takes up the counters of the scheduler before it.
    pub fn count_on_from(&mut self, before: Statistics) {
        self.counters = Statistics { pool_bytes: 0, running_bytes: 0, cached_bytes: 0, ..before };
    }

    /// Drops all else. The scheduler must be idle.
    pub fn into_executors(self) -> (Box<dyn Executor>, Option<Encoder>) {
        (self.target.executor, self.encoder)
    }

    pub fn set_adapter(&mut self, id: AdapterId, adapter: Option<&Adapter>) -> Result<()> {
        self.target.executor.set_adapter(id, adapter)
    }

    /// Empties the target's prompt cache, and the cache of scores.
    pub fn clear_cache(&mut self) {
        self.target.store.clear_cache();
        self.scores = ScoreCache::default();
    }

    #[cfg(test)]
    pub fn audit(&self) {
        assert!(self.running.len() <= self.settings.parallel && self.in_flight.len() <= 1);
        let unfinished: usize = self.requests.values().map(|request| request.unfinished_choices).sum();
        assert_eq!(unfinished, self.running.len() + self.queue.len());
        self.target.store.audit(self.running.values().map(|stream| &stream.state), self.target.limits.rows);
        self.drafting.audit();
    }
}
