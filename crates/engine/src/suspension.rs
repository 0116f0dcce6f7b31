//! An engine between two runs of its thread: what it keeps, and how it takes other weights.
//!
//! A suspension ends the scheduler, and with it the prompt cache, the scores and all that drafters have learnt. So no
//! state can cross from one set of weights to the next.

use verbatim_program::{Backend, Error, Executor, Progress, Release};

use crate::adapters::AdapterPlaces;
use crate::clock::wall_clock;
use crate::encoder::Encoder;
use crate::model::Model;
use crate::options::{Options, Programs, StartError};
use crate::plan::{MemoryPlan, plan};
use crate::scheduler::Scheduler;
use crate::status::{Facts, Statistics};

/// Where a suspended engine keeps its weights.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Keep {
    OnDevice,
    OnHost,
    /// They are read again when it resumes.
    Nowhere,
}

/// What it takes to make a scheduler again.
pub struct Reloader {
    /// With the budget and the row check that the first start found.
    options: Options,
    plan: MemoryPlan,
    /// The target's, released. `None` while the engine runs, and if the weights are kept nowhere.
    executor: Option<Box<dyn Executor>>,
    /// The same for its tower.
    encoder: Option<Encoder>,
}

impl Reloader {
    pub fn new(options: &Options, facts: &Facts) -> Self {
        let (memory_bytes, row_check) = (Some(facts.plan.budget_bytes), Some(facts.row_check.clone()));
        Self {
            options: Options { memory_bytes, row_check, ..options.clone() },
            plan: facts.plan.clone(),
            executor: None,
            encoder: None,
        }
    }

    pub fn retire(&mut self, scheduler: Scheduler) {
        let (executor, encoder) = scheduler.into_executors();
        (self.executor, self.encoder) = (Some(executor), encoder);
    }

    pub fn release(&mut self, keep: Keep) -> verbatim_program::Result<()> {
        let what = match keep {
            Keep::OnDevice => Release::State,
            Keep::OnHost => Release::StateAndWeights,
            Keep::Nowhere => {
                (self.executor, self.encoder) = (None, None);
                return Ok(());
            }
        };
        self.encoder.iter_mut().try_for_each(|encoder| encoder.release(what))?;
        self.executor.iter_mut().try_for_each(|executor| executor.release(what))
    }

    /// The new weights go beside the old where they can, so that a failure loses nothing. Otherwise the old go first,
    /// and after a failure they must be read again.
    pub fn replace_weights(
        &mut self,
        backend: &dyn Backend,
        programs: Programs,
        disk_name: &str,
        progress: Progress,
    ) -> Result<(), StartError> {
        let plan = plan(backend, programs, &self.options)?;
        if plan.context != self.plan.context {
            return Err(StartError::InvalidOption(format!(
                "these weights leave memory for a context of {} tokens, and {} are being served",
                plan.context, self.plan.context
            )));
        }
        let keeps_tower = self.encoder.as_ref().is_some_and(|encoder| encoder.serves(programs, &plan));
        let mut new_encoder = if keeps_tower { None } else { Encoder::load(backend, programs, &plan, &|_| {})? };
        new_encoder.iter_mut().try_for_each(|encoder| encoder.release(Release::State))?;
        let target = &plan.models[0];
        let reusable = self.executor.as_mut().filter(|_| target.limits == self.plan.models[0].limits);
        match reusable.map(|executor| executor.replace_weights(programs.target, progress)) {
            Some(Ok(())) => {}
            None | Some(Err(Error::Unsupported(_) | Error::OutOfMemory(_))) => {
                self.executor = None;
                let mut executor = backend.load(programs.target, &target.limits, &target.pools, progress)?;
                executor.release(Release::State)?;
                self.executor = Some(executor);
            }
            Some(Err(error)) => return Err(error.into()),
        }
        if let Some(disk) = &mut self.options.disk_cache {
            disk_name.clone_into(&mut disk.weights);
        }
        if !keeps_tower {
            self.encoder = new_encoder;
        }
        self.plan = plan;
        Ok(())
    }

    /// `programs` are those whose weights the engine had last. The scheduler counts on from `before`.
    pub fn reload(
        &mut self,
        backend: &dyn Backend,
        programs: Programs,
        adapters: &AdapterPlaces,
        before: Statistics,
        progress: Progress,
    ) -> Result<Scheduler, StartError> {
        let plan = &self.plan.models[0];
        let executor = match &mut self.executor {
            Some(executor) => executor,
            none => none.insert(backend.load(programs.target, &plan.limits, &plan.pools, progress)?),
        };
        executor.reclaim(&plan.pools)?;
        adapters.taken().try_for_each(|(id, adapter)| executor.set_adapter(id, Some(&adapter)))?;
        match &mut self.encoder {
            Some(encoder) => encoder.reclaim()?,
            none => *none = Encoder::load(backend, programs, &self.plan, progress)?,
        }
        let target = Model::new(self.executor.take().expect("it was just loaded"), programs.target, plan);
        let (mut scheduler, _) = Scheduler::around(
            (target, self.encoder.take()),
            self.plan.clone(),
            backend,
            programs,
            &self.options,
            progress,
            wall_clock(),
        )?;
        scheduler.count_on_from(before);
        Ok(scheduler)
    }
}
