//! Takes prompts' pictures through the tower, a slice of time between each two steps.
//!
//! A stream's next chunk waits for the pictures that start within its reach, and their rows are dropped once it has
//! passed them. Pictures in a prefix that came from the prompt cache are never encoded.

use std::ops::Range;
use std::sync::Arc;

use verbatim_program::{Backend, Encoding, Executor, GivenRows, Progress, Release, Result, Tower};

use super::Scheduler;
use super::pace::PROMPT_TIME;
use crate::options::Programs;
use crate::picture::Picture;
use crate::plan::{MemoryPlan, TowerPlan};
use crate::stream::{Stream, StreamId};

/// The tower's slice while no stream decodes. New requests and cancellations are seen between slices.
const IDLE_SLICE_SECONDS: f64 = 0.05;

pub struct Encoder {
    pub tower: Tower,
    executor: Box<dyn Executor>,
    plan: TowerPlan,
    job: Option<Job>,
    /// The last picture's rows. Once its stream has passed them, the next picture takes their memory.
    last_rows: Option<Arc<Vec<f32>>>,
}

/// The picture that is on the tower's sheet.
struct Job {
    stream: StreamId,
    positions: Range<usize>,
    picture: Arc<Picture>,
    encoding: Encoding,
}

impl Encoder {
    /// `None` if there is no tower.
    pub fn load(
        backend: &dyn Backend,
        programs: Programs,
        plan: &MemoryPlan,
        progress: Progress,
    ) -> Result<Option<Self>> {
        let (Some(tower), Some(plan)) = (programs.tower, &plan.tower) else { return Ok(None) };
        let executor = backend.load(&tower.program, &plan.limits, &plan.pools, progress)?;
        Ok(Some(Self { tower: tower.clone(), executor, plan: plan.clone(), job: None, last_rows: None }))
    }

    /// Whether loading for `programs` and `plan` would give another like it.
    pub fn serves(&self, programs: Programs, plan: &MemoryPlan) -> bool {
        let has_same_weights = |tower: &Tower| tower.program.matrices() == self.tower.program.matrices();
        programs.tower.is_some_and(has_same_weights) && plan.tower.as_ref() == Some(&self.plan)
    }

    /// Drops the picture of a stream that has ended, if that is the one being encoded.
    pub(super) fn forget(&mut self, stream: StreamId) {
        self.job.take_if(|job| job.stream == stream);
    }

    pub fn release(&mut self, what: Release) -> Result<()> {
        (self.job, self.last_rows) = (None, None);
        self.executor.release(what)
    }

    pub fn reclaim(&mut self) -> Result<()> {
        self.executor.reclaim(&self.plan.pools)
    }
}

impl Scheduler {
    /// The first picture that a stream's next chunk could come to and that has not been encoded.
    pub(super) fn awaited_picture<'a>(&self, stream: &'a Stream) -> Option<&'a (Range<usize>, Arc<Picture>)> {
        let reach = stream.state.length() + self.settings.prefill_chunk_solo;
        stream.next_unencoded_picture().filter(|(rows, _)| rows.start < reach)
    }

    /// The stream whose picture is next. Streams take the tower in the order in which they were seated, and none passes
    /// one that holds a picture's rows, which bounds the memory of those.
    fn stream_for_tower(&self) -> Option<&Stream> {
        let job = self.encoder.as_ref()?.job.as_ref();
        let awaits =
            |job: &Job, stream: &Stream| self.awaited_picture(stream).is_some_and(|(rows, _)| *rows == job.positions);
        let begun = job.and_then(|job| self.running.get(&job.stream).filter(|stream| awaits(job, stream)));
        let wants_tower = |stream: &&Stream| self.awaited_picture(stream).is_some();
        let in_line = self.running.values().filter(|stream| wants_tower(stream) || !stream.encoded.is_empty());
        begun.or_else(|| in_line.min_by_key(|stream| stream.seat_number).filter(wants_tower))
    }

    pub(super) fn tower_has_work(&self) -> bool {
        self.stream_for_tower().is_some()
    }

    /// Gives the tower the share of time that prompts have beside decoding streams. No step may be in flight, or that
    /// time would count as the step's.
    pub(super) fn run_tower(&mut self) -> Result<()> {
        let decoding = self.running.values().filter(|stream| stream.is_decoding()).count();
        let seconds = match decoding {
            0 => IDLE_SLICE_SECONDS,
            _ => PROMPT_TIME * self.pace.plain_seconds(decoding).unwrap_or(0.0),
        };
        let deadline = (self.clock)() + seconds;
        while let Some(stream) = self.stream_for_tower() {
            let (id, (positions, picture)) = (stream.id, self.awaited_picture(stream).expect("it wants one").clone());
            let Encoder { tower, executor, plan, job, last_rows } = self.encoder.as_mut().expect("it has work");
            let mut current = match job.take().filter(|job| job.stream == id && job.positions == positions) {
                Some(begun) => begun,
                None => {
                    let spent = last_rows.take().and_then(Arc::into_inner).unwrap_or_default();
                    let encoding = Encoding::new(&tower.program, tower.patches, picture.pixels())?.reusing(spent);
                    Job { stream: id, positions, picture, encoding }
                }
            };
            let has_time = || (self.clock)() < deadline;
            match current.encoding.advance(&mut **executor, current.picture.pixels(), plan.limits.rows, has_time)? {
                Some(numbers) => {
                    let is_kept = Encoding::is_worth_keeping(&numbers);
                    let rows = GivenRows { positions: current.positions, numbers: Arc::new(numbers) };
                    *last_rows = is_kept.then(|| Arc::clone(&rows.numbers));
                    self.running.get_mut(&id).expect("it is running").encoded.push(rows);
                    self.counters.pictures += 1;
                }
                None => *job = Some(current),
            }
            if !has_time() {
                break;
            }
        }
        Ok(())
    }

    /// Where a chunk that wants to end at `end` may, if a picture must not be cut. It takes a whole picture beyond its
    /// share of the step only if it starts with that picture, and has `most_rows` in the step.
    pub(super) fn end_outside_two_way_picture(&self, stream: &Stream, end: usize, most_rows: usize) -> usize {
        let is_two_way = self.encoder.as_ref().is_some_and(|encoder| encoder.tower.is_two_way);
        let start = stream.state.length();
        match stream.terms.pictures.divided_at(end).filter(|_| is_two_way) {
            Some(picture) if picture.start == start && picture.len() <= most_rows => picture.end,
            Some(picture) => picture.start,
            None => end,
        }
    }
}
