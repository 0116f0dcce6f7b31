//! A loaded program with the bookkeeping of its pools.

use verbatim_program::{Backend, Error, Executor, Limits, Program, Progress, Result, Step, StepOutput};

use crate::plan::ModelPlan;
use crate::store::Store;

pub struct Model {
    pub executor: Box<dyn Executor>,
    pub store: Store,
    pub limits: Limits,
    /// Tokens below this can be both read and picked.
    pub vocabulary: usize,
}

impl Model {
    pub fn load(backend: &dyn Backend, program: &Program, plan: &ModelPlan, progress: Progress) -> Result<Self> {
        Ok(Self {
            executor: backend.load(program, &plan.limits, &plan.pools, progress)?,
            store: Store::new(program, &plan.pools, &plan.footprint, plan.cache_bytes),
            limits: plan.limits,
            vocabulary: program.vocabulary().min(program.embedded_tokens()),
        })
    }

    /// Waits for the oldest step in flight, whose segments asked for these numbers of picks.
    pub fn collect(&mut self, pick_counts: &[usize]) -> Result<StepOutput> {
        let output = StepOutput::new(pick_counts, self.executor.collect()?);
        if !output.segments.iter().map(|segment| segment.picks.len()).eq(pick_counts.iter().copied()) {
            return Err(Error::Device("the back end returned other picks than the step asked for".to_owned()));
        }
        Ok(output)
    }

    /// Runs a step when none is in flight.
    pub fn run(&mut self, step: &Step) -> Result<StepOutput> {
        self.executor.submit(step)?;
        self.collect(&step.pick_counts())
    }
}
