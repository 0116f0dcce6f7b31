//! A loaded program with the bookkeeping of its pools.

use verbatim_program::{Backend, Error, Executor, Limits, Outcome, Program, Progress, Result};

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

    /// Waits for the oldest step in flight, which has this many picks.
    pub fn collect(&mut self, picks: usize) -> Result<Vec<Outcome>> {
        match self.executor.collect()? {
            outcomes if outcomes.len() == picks => Ok(outcomes),
            outcomes => Err(Error::Device(format!("the back end returned {} picks of {picks}", outcomes.len()))),
        }
    }
}
