//! Runs steps on a twin.
//!
//! State is not saved or restored: its saved layout belongs to the arithmetic's id, and so to the GPU.

use std::collections::VecDeque;
use std::sync::Arc;

use rayon::ThreadPool;
use rayon::prelude::{IndexedParallelIterator, IntoParallelIterator, ParallelIterator};
use verbatim_program::{
    Adapter, AdapterId, AdapterTable, Arithmetic, Error, Executor, Limits, Outcome, Pools, Program, Result,
    STEPS_IN_FLIGHT, Step, StepOutput, SuppliedRows, TakesRows, Token,
};

use crate::grid::Grid;
use crate::interpreter::Interpreter;
use crate::ops::sample;
use crate::state::State;

pub struct TwinExecutor {
    arithmetic: Arithmetic,
    threads: Arc<ThreadPool>,
    program: Program,
    limits: Limits,
    pools: Pools,
    state: State,
    adapters: AdapterTable<Adapter>,
    /// For the next step.
    supplied: SuppliedRows,
    /// Of the last step.
    logits: Grid,
    picked_tokens: Vec<u32>,
    waiting: VecDeque<StepOutput>,
}

impl TwinExecutor {
    pub fn new(
        arithmetic: Arithmetic,
        threads: Arc<ThreadPool>,
        program: Program,
        limits: Limits,
        pools: Pools,
    ) -> Self {
        let (state, logits) = (State::new(&program, &limits, &pools), Grid::default());
        Self {
            arithmetic,
            threads,
            program,
            limits,
            pools,
            state,
            adapters: AdapterTable::default(),
            supplied: Vec::new(),
            logits,
            picked_tokens: Vec::new(),
            waiting: VecDeque::new(),
        }
    }

    fn compute(&mut self, pass: usize, step: &Step) -> Result<Vec<Outcome>> {
        let no_such_pass = || Error::InvalidStep("the program has no such pass".to_owned());
        let program = self.program.passes().nth(pass).ok_or_else(no_such_pass)?;
        step.check(program, &self.limits, &self.pools, self.picked_tokens.len())?;
        let (arithmetic, segments) = (self.arithmetic, &step.segments[..]);
        let adapters = self.adapters.used_by(step)?;
        step.transfers.iter().for_each(|&transfer| self.state.transfer(transfer));
        let id = |token: &Token| match *token {
            Token::Known(id) => id,
            Token::Picked(index) => self.picked_tokens[index],
        };
        let tokens: Vec<u32> = segments.iter().flat_map(|segment| &segment.tokens).map(id).collect();
        let supplied = std::mem::take(&mut self.supplied);
        self.logits = Grid::default();
        self.logits =
            Interpreter { arithmetic, program, state: &mut self.state, segments, tokens: &tokens, supplied, adapters }
                .run()?;
        let picks: Vec<_> =
            segments.iter().flat_map(|segment| segment.picked_positions().zip(&segment.picks)).collect();
        let outcome = |(row, (position, pick)): (usize, (usize, _))| {
            sample::pick(self.logits.row(row), pick, position + 1, arithmetic.sampler)
        };
        Ok(picks.into_par_iter().enumerate().map(outcome).collect())
    }
}

impl TakesRows for TwinExecutor {
    fn supply(&mut self, rows: SuppliedRows) {
        self.supplied = rows;
    }
}

impl Executor for TwinExecutor {
    fn submit(&mut self, step: &Step) -> Result<()> {
        self.submit_pass(0, step)
    }

    fn submit_pass(&mut self, pass: usize, step: &Step) -> Result<()> {
        if self.waiting.len() == STEPS_IN_FLIGHT {
            return Err(Error::InvalidStep(format!("{STEPS_IN_FLIGHT} steps are already waiting to be collected")));
        }
        let outcomes = self.threads.clone().install(|| self.compute(pass, step))?;
        self.picked_tokens = outcomes.iter().map(|outcome| outcome.as_ref().map_or(0, |picked| picked.token)).collect();
        self.waiting.push_back(StepOutput::new(&step.pick_counts(), outcomes));
        Ok(())
    }

    fn collect(&mut self) -> Result<StepOutput> {
        self.waiting.pop_front().ok_or_else(|| Error::InvalidStep("no step is waiting to be collected".to_owned()))
    }

    fn logits(&mut self) -> Result<Vec<f32>> {
        Ok(self.logits.values().to_vec())
    }

    fn set_adapter(&mut self, id: AdapterId, adapter: Option<&Adapter>) -> Result<()> {
        let program = &self.program;
        self.adapters.set(program, id, adapter, |adapter| {
            program.adaptable_weights().try_for_each(|weight| adapter.change_of(weight).map(drop))?;
            Ok(adapter.clone())
        })
    }

    fn runs_ahead(&self) -> bool {
        false
    }
}
