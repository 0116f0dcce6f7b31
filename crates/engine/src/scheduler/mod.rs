//! Continuous batching. Each step holds a row for every decoding stream, any drafts worth verifying, and chunks of
//! prompts. The scheduler handles only integers, and owns no thread: requests go in, and events come out.

mod admit;
mod commit;
mod decode;
mod persist;
mod prefill;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use verbatim_program::{Backend, Error, Progress, Result, Segment};

use crate::disk::Disk;
use crate::draft::{Drafter, Drafting, Network, Proposal, SmallModel};
use crate::model::Model;
use crate::stream::{RequestId, Stream, StreamId};
use crate::{DraftCounts, Event, Facts, Finish, Options, Programs, Request, RowCheck, StartError, Statistics};

/// Seconds since some fixed moment. Time steers only speed: chunk sizes and draft depths.
pub type Clock = Arc<dyn Fn() -> f64 + Send + Sync>;

pub fn wall_clock() -> Clock {
    let origin = Instant::now();
    Arc::new(move || origin.elapsed().as_secs_f64())
}

/// The shape of steps, within the executor's limits.
#[derive(Debug, Clone, Copy)]
pub struct Settings {
    pub parallel: usize,
    pub prefill_chunk: usize,
    pub prefill_chunk_solo: usize,
    pub max_drafts: usize,
}

/// One stream's share of a step.
#[derive(Debug)]
struct Part {
    stream: StreamId,
    /// The rows whose tokens were known and certain.
    known: Range<usize>,
    /// The prompt tokens that the segment's first picks score.
    scored: Vec<u32>,
    /// `Some` if the remaining picks add to the reply: one, and one more for each of these drafts.
    drafts: Option<Proposal>,
}

/// A step being built.
#[derive(Debug, Default)]
struct Batch {
    segments: Vec<Segment>,
    parts: Vec<Part>,
    picks: usize,
    decoding: usize,
    prompt_rows: usize,
}

impl Batch {
    fn push(&mut self, stream: &mut Stream, segment: Segment, scored: Vec<u32>, drafts: Option<Proposal>) {
        self.picks += segment.picks.len();
        if drafts.is_some() {
            stream.unseen += 1;
            stream.last_pick = Some(self.picks - 1);
        }
        self.parts.push(Part { stream: stream.id, known: segment.start..stream.state.length(), scored, drafts });
        self.segments.push(segment);
    }
}

/// A step that has been submitted and not collected.
#[derive(Debug)]
struct Flight {
    parts: Vec<Part>,
    submitted: f64,
    rows: usize,
    picks: usize,
    decoding: usize,
    prompt_rows: usize,
}

pub struct Scheduler {
    pub settings: Settings,
    drafting: Drafting,
    target: Model,
    running: BTreeMap<StreamId, Stream>,
    waiting: BTreeMap<StreamId, Stream>,
    /// Set when memory has run out, until some stream leaves.
    crowded: bool,
    /// At most one between turns, so a new step's [`Token::Picked`](verbatim_program::Token) always refers to it.
    flights: VecDeque<Flight>,
    pace: prefill::Pace,
    clock: Clock,
    last_collected: f64,
    disk: Option<Disk>,
    next_saving: f64,
    counters: Statistics,
    events: Vec<(RequestId, Event)>,
}

impl Scheduler {
    /// Plans, loads the weights, runs the row check and reads the disk cache.
    pub fn load(
        backend: &dyn Backend,
        programs: Programs,
        options: &Options,
        progress: Progress,
        clock: Clock,
    ) -> std::result::Result<(Self, Facts), StartError> {
        let mut plan = crate::plan(backend, programs, options)?;
        let mut target = Model::load(backend, programs.target, &plan.models[0], progress)?;
        let row_check = match &options.row_check {
            Some(remembered) => remembered.clone(),
            None => crate::row_check::run(&mut target, options.doubling_rows)?,
        };
        let Options { prefill_chunk, prefill_chunk_solo, max_drafts, .. } = *options;
        let mut settings = Settings { parallel: plan.parallel, prefill_chunk, prefill_chunk_solo, max_drafts };
        let mut drafter = None;
        if let RowCheck::Failed(difference) = &row_check {
            tracing::warn!("the row check failed ({difference}): serving one row a step, with no drafts");
            settings = Settings { parallel: 1, prefill_chunk: 1, prefill_chunk_solo: 1, max_drafts: 0 };
            plan.parallel = 1;
        } else if let Some(program) = programs.drafter_in_use(options) {
            let model = Model::load(backend, program, &plan.models[1], progress)?;
            drafter = Some(Drafter::Small(Box::new(SmallModel::new(model))));
        } else if let Some(pass) = programs.target.draft_pass() {
            drafter = Some(Drafter::Network(Network::new(pass, target.limits)));
        }
        let facts = Facts { plan, vocabulary: target.vocabulary, row_check };
        let mut scheduler = Self {
            settings,
            drafting: Drafting::new(drafter, target.vocabulary, options, clock.clone()),
            target,
            running: BTreeMap::new(),
            waiting: BTreeMap::new(),
            crowded: false,
            flights: VecDeque::new(),
            pace: prefill::Pace::new(options.doubling_rows),
            clock,
            last_collected: 0.0,
            disk: None,
            next_saving: 0.0,
            counters: Statistics::default(),
            events: Vec::new(),
        };
        if let Some(disk) = &options.disk_cache {
            scheduler.open_disk(disk, &backend.arithmetic(), &facts)?;
        }
        Ok((scheduler, facts))
    }

    /// Queues a request that [`validate`](crate::validate::validate) has passed. Ids must ascend.
    pub fn add(&mut self, id: RequestId, request: Request) {
        let drafts = self.settings.max_drafts > 0;
        self.enqueue(Stream::new(
            id,
            request,
            self.target.limits.context,
            drafts,
            self.target.store.has_folded_state(),
        ));
    }

    /// Ends those of a request's `choices` that have not ended yet.
    pub fn end(&mut self, request: RequestId, choices: Range<usize>, reason: &Finish) {
        let all = StreamId { request, choice: 0 }..StreamId { request, choice: usize::MAX };
        let (mut streams, mut followers) = (Vec::new(), Vec::new());
        for (&id, stream) in self.running.range_mut(all.clone()).chain(self.waiting.range_mut(all)) {
            followers.extend(stream.followers.extract_if(.., |choice| choices.contains(choice)));
            streams.extend(Some(id).filter(|id| choices.contains(&id.choice)));
        }
        for choice in followers {
            self.report_end(StreamId { request, choice }, reason.clone(), DraftCounts::default());
        }
        streams.into_iter().for_each(|id| self.exit(id, reason.clone()));
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty() && self.flights.is_empty()
    }

    pub fn take_events(&mut self) -> Vec<(RequestId, Event)> {
        std::mem::take(&mut self.events)
    }

    /// Submits a step and collects one: the same, or on a device that runs ahead the one before. After an error the
    /// scheduler is unusable.
    pub fn turn(&mut self) -> Result<()> {
        self.save_meanwhile()?;
        let stalls = !self.flights.is_empty() && !self.can_run_ahead();
        if stalls {
            self.collect()?;
        }
        let finished = self.counters.finished;
        let batch = self.build()?;
        if !batch.segments.is_empty() {
            self.submit(batch, stalls)?;
            if self.flights.len() == 1 && self.target.executor.runs_ahead() {
                return Ok(());
            }
        } else if self.flights.is_empty() && finished == self.counters.finished {
            return self.unblock();
        }
        self.collect()
    }

    fn build(&mut self) -> Result<Batch> {
        let mut batch = Batch::default();
        let decoding = self.reserve_decode_rows();
        self.add_prompt_chunks(&mut batch, decoding.len());
        self.add_decode_rows(&mut batch, &decoding)?;
        Ok(batch)
    }

    fn submit(&mut self, batch: Batch, stalled: bool) -> Result<()> {
        let Batch { segments, mut parts, picks, decoding, prompt_rows } = batch;
        let step = self.target.store.step(segments);
        let mut submitted = (self.clock)();
        self.target.executor.submit(&step)?;
        if let Some(guesses) = self.drafting.land(&mut self.target, &mut self.running)? {
            submitted = (self.clock)();
            for Proposal { known, unseen } in parts.iter_mut().filter_map(|part| part.drafts.as_mut()) {
                known.extend(std::mem::take(unseen).map(|pick| guesses[pick]));
            }
        }
        if stalled {
            self.drafting.observe_stall((self.clock)() - self.last_collected);
        }
        self.counters.steps += 1;
        // Prompt chunks come first in a batch.
        let (chunks, rows) = parts.split_at(parts.len() - decoding);
        chunks.iter().for_each(|part| self.after_chunk(part.stream, part.known.clone()));
        let filling: Vec<_> = chunks.iter().filter_map(|part| self.running.get(&part.stream)).collect();
        self.drafting.follow(&filling, self.running.len())?;
        debug_assert!(rows.iter().all(|part| self.running[&part.stream].followers.is_empty()));
        self.flights.push_back(Flight { parts, submitted, rows: step.rows(), picks, decoding, prompt_rows });
        Ok(())
    }

    /// No stream could run, as when prompts that need sliding pages hold them all between them.
    fn unblock(&mut self) -> Result<()> {
        match self.running.keys().next_back() {
            Some(&youngest) if self.running.len() > 1 => self.pause(youngest),
            None if self.waiting.is_empty() => {}
            _ => return Err(Error::OutOfMemory("the pools do not hold one stream".to_owned())),
        }
        Ok(())
    }

    /// The one way out, for a stream that finishes, is stopped or fails.
    fn exit(&mut self, id: StreamId, reason: Finish) {
        let Some(mut stream) = self.running.remove(&id).or_else(|| self.waiting.remove(&id)) else { return };
        self.release(&mut stream, !matches!(reason, Finish::Failed(_)));
        self.requeue_followers(&mut stream);
        self.crowded = false;
        self.report_end(id, reason, stream.counts);
    }

    fn release(&mut self, stream: &mut Stream, cache: bool) {
        let state = std::mem::take(&mut stream.state);
        if cache {
            self.target.store.close(state, stream.text());
        } else {
            self.target.store.discard(state);
        }
        self.drafting.release(stream);
    }

    fn report_end(&mut self, id: StreamId, reason: Finish, drafts: DraftCounts) {
        self.counters.finished += 1;
        self.counters.failed += u64::from(matches!(reason, Finish::Failed(_)));
        self.events.push((id.request, Event::Finished { choice: id.choice, reason, drafts }));
    }

    fn stores(&self) -> impl Iterator<Item = &crate::store::Store> {
        [&self.target.store].into_iter().chain(self.drafting.model().map(|model| &model.store))
    }

    pub fn statistics(&self) -> Statistics {
        Statistics {
            running: self.running.len(),
            waiting: self.waiting.len(),
            pool_bytes: self.stores().map(|store| store.usage().total).sum(),
            running_bytes: self.stores().map(|store| store.usage().running).sum(),
            cached_bytes: self.stores().map(|store| store.usage().cached).sum(),
            evictions: self.target.store.evictions(),
            ..self.counters
        }
    }

    /// Empties the target's prompt cache.
    pub fn clear_cache(&mut self) {
        self.target.store.clear_cache();
    }

    #[cfg(test)]
    pub fn audit(&self) {
        assert!(self.running.len() <= self.settings.parallel && self.flights.len() <= 1);
        self.target.store.audit(self.running.values().map(|stream| &stream.state), self.target.limits.rows);
        self.drafting.audit();
    }
}
