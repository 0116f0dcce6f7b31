//! A tower on its executor, with the one picture that it is working on.

use std::ops::Range;
use std::sync::Arc;

use verbatim_program::{Backend, Encoding, Executor, GivenRows, Progress, Release, Result, Tower};

use crate::options::Programs;
use crate::picture::Picture;
use crate::plan::{MemoryPlan, TowerPlan};
use crate::stream::StreamId;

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
    pub fn forget(&mut self, stream: StreamId) {
        self.job.take_if(|job| job.stream == stream);
    }

    pub fn release(&mut self, what: Release) -> Result<()> {
        (self.job, self.last_rows) = (None, None);
        self.executor.release(what)
    }

    pub fn reclaim(&mut self) -> Result<()> {
        self.executor.reclaim(&self.plan.pools)
    }

    /// The stream and the positions of the picture that has been begun, if one has.
    pub fn begun(&self) -> Option<(StreamId, &Range<usize>)> {
        self.job.as_ref().map(|job| (job.stream, &job.positions))
    }

    /// Works on a stream's picture for one step, and more for as long as it `has_time`. Gives its rows once it is done.
    /// Any other picture that was begun is given up.
    pub fn advance(
        &mut self,
        stream: StreamId,
        (positions, picture): (Range<usize>, &Picture),
        has_time: impl FnMut() -> bool,
    ) -> Result<Option<GivenRows>> {
        let mut job = match self.job.take().filter(|job| job.stream == stream && job.positions == positions) {
            Some(begun) => begun,
            None => {
                let spent = self.last_rows.take().and_then(Arc::into_inner).unwrap_or_default();
                let encoding = Encoding::new(&self.tower.program, self.tower.patches, picture.pixels())?;
                Job { stream, positions, encoding: encoding.reusing(spent) }
            }
        };
        let done = job.encoding.advance(&mut *self.executor, picture.pixels(), self.plan.limits.rows, has_time)?;
        let Some(numbers) = done.map(Arc::new) else {
            self.job = Some(job);
            return Ok(None);
        };
        self.last_rows = Encoding::is_worth_keeping(&numbers).then(|| Arc::clone(&numbers));
        Ok(Some(GivenRows { positions: job.positions, numbers }))
    }
}
