//! The twin of the portable GPU back end, whose kernels add in this one's order.
//!
//! Its logits are the CPU's with subnormal numbers flushed, and its picks come from a sampler of its own. Like any twin
//! it is for checking: it runs no draft network, and saves no state.

use std::collections::VecDeque;

use verbatim_program::{
    Adapter, AdapterId, Arithmetic, Backend, Ceilings, Error, Executor, Footprint, Limits, Pools, Program, Progress,
    Result, STEPS_IN_FLIGHT, Step, StepOutput, Token,
};

use crate::kernels::integer_sample;
use crate::{Cpu, subnormals};

const RULES: Arithmetic = Arithmetic::PORTABLE_1;

/// Computes the bits of the Vulkan and Metal back end on a CPU.
#[derive(Clone)]
pub struct PortableTwin(pub Cpu);

impl Backend for PortableTwin {
    fn describe(&self) -> String {
        format!("the CPU twin of {} on {}", RULES.name, self.0.describe())
    }

    fn arithmetic(&self) -> String {
        RULES.name.to_owned()
    }

    fn rules(&self) -> Option<Arithmetic> {
        Some(RULES)
    }

    fn free_memory(&self) -> Result<usize> {
        self.0.free_memory()
    }

    fn measure_ceilings(&self) -> Result<Ceilings> {
        self.0.measure_ceilings()
    }

    fn footprint(&self, program: &Program, limits: &Limits) -> Result<Footprint> {
        self.0.footprint(program, limits)
    }

    fn load(&self, program: &Program, limits: &Limits, pools: &Pools, progress: Progress) -> Result<Box<dyn Executor>> {
        let (inner, cpu) = (self.0.load(program, limits, pools, progress)?, self.0.clone());
        let vocabulary = program.vocabulary();
        Ok(Box::new(TwinExecutor { cpu, inner, vocabulary, picked_tokens: Vec::new(), waiting: VecDeque::new() }))
    }
}

struct TwinExecutor {
    cpu: Cpu,
    /// It gives the logits. Its picks are not used.
    inner: Box<dyn Executor>,
    vocabulary: usize,
    /// Of the last step.
    picked_tokens: Vec<u32>,
    waiting: VecDeque<StepOutput>,
}

impl TwinExecutor {
    fn compute(&mut self, step: &Step) -> Result<()> {
        let mut resolved = step.clone();
        for token in resolved.segments.iter_mut().flat_map(|segment| &mut segment.tokens) {
            // The inner executor refuses any other.
            if let Token::Picked(index) = *token
                && let Some(&id) = self.picked_tokens.get(index)
            {
                *token = Token::Known(id);
            }
        }
        self.inner.run(&resolved)?;
        let logits = self.inner.logits()?;
        let picks = step.segments.iter().flat_map(|segment| segment.picked_positions().zip(&segment.picks));
        let outcome =
            |((position, pick), logits)| integer_sample::pick(self.cpu.vectors, logits, pick, position as u32 + 1);
        let outcomes: Vec<_> = picks.zip(logits.chunks(self.vocabulary)).map(outcome).collect();
        self.picked_tokens = outcomes.iter().map(|outcome| outcome.as_ref().map_or(0, |picked| picked.token)).collect();
        self.waiting.push_back(StepOutput::new(&step.pick_counts(), outcomes));
        Ok(())
    }
}

impl Executor for TwinExecutor {
    fn submit(&mut self, step: &Step) -> Result<()> {
        if self.waiting.len() == STEPS_IN_FLIGHT {
            return Err(Error::InvalidStep(format!("{STEPS_IN_FLIGHT} steps are already waiting to be collected")));
        }
        let mut result = Ok(());
        subnormals::flushing(&mut || result = self.compute(step));
        result
    }

    fn submit_pass(&mut self, pass: usize, step: &Step) -> Result<()> {
        let mut result = Ok(());
        subnormals::flushing(&mut || result = self.inner.submit_pass(pass, step));
        result?;
        self.waiting.push_back(self.inner.collect()?);
        Ok(())
    }

    fn collect(&mut self) -> Result<StepOutput> {
        self.waiting.pop_front().ok_or_else(|| Error::InvalidStep("no step is waiting to be collected".to_owned()))
    }

    fn logits(&mut self) -> Result<Vec<f32>> {
        self.inner.logits()
    }

    fn set_adapter(&mut self, id: AdapterId, adapter: Option<&Adapter>) -> Result<()> {
        self.inner.set_adapter(id, adapter)
    }

    fn runs_ahead(&self) -> bool {
        false
    }
}
