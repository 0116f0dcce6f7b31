//! A loaded program with the bookkeeping of its pools.

use verbatim_program::{Backend, Executor, Limits, Program, Progress, Result, Step, StepOutput};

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
        Ok(Self::new(backend.load(program, &plan.limits, &plan.pools, progress)?, program, plan))
    }

    /// `executor` has loaded `program` by `plan`. Whatever its pools hold counts for nothing.
    pub fn new(executor: Box<dyn Executor>, program: &Program, plan: &ModelPlan) -> Self {
        Self {
            executor,
            store: Store::new(program, &plan.pools, &plan.footprint, plan.cache_bytes),
            limits: plan.limits,
            vocabulary: program.vocabulary().min(program.embedded_tokens()),
        }
    }

    /// Runs a step when none is in flight.
    pub fn run(&mut self, step: &Step) -> Result<StepOutput> {
        self.executor.run(step)
    }
}
