//! A program's passes, lowered over one set of weights and state. They never run at once, so they share
//! scratch too.

use std::collections::HashSet;

use verbatim_program::{Arithmetic, Error, Footprint, Limits, Program, Result};

use crate::kernel::constants::OCTET;
use crate::kernel::source::Kernel;
use crate::layout::Reservations;
use crate::layout::scratch::{ScratchBuffers, supplied_stride};
use crate::layout::state::StreamState;
use crate::layout::weights::WeightLayout;
use crate::lower::lower;
use crate::plan::LaunchPlan;
use crate::spec::GpuSpec;

/// The room for an encoded step. It is enough for any but one with very many penalties or masks, for which it grows.
const FIRST_STEP_BYTES: usize = 1 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Pass {
    Target,
    Draft,
    /// Of a tower, whose first pass is the target. It counts from 0 for the one after that.
    Later(usize),
}

impl Pass {
    /// The one with this index among [`Program::passes`].
    pub fn of_tower(index: usize) -> Self {
        index.checked_sub(1).map_or(Self::Target, Self::Later)
    }
}

pub struct Passes {
    target: LaunchPlan,
    draft: Option<LaunchPlan>,
    later: Vec<LaunchPlan>,
    pub gpu: GpuSpec,
    pub limits: Limits,
    pub weights: WeightLayout,
    pub state: StreamState,
}

impl Passes {
    pub fn new(program: &Program, arithmetic: Arithmetic, limits: &Limits, gpu: &GpuSpec) -> Result<Self> {
        let (mut weights, state) = (WeightLayout::default(), StreamState::new(program, limits));
        let mut lower_pass = |pass: &Program| {
            let scratch = ScratchBuffers::new(limits);
            lower(
                pass,
                arithmetic,
                gpu,
                Reservations { limits: *limits, weights: &mut weights, state: &state, scratch },
            )
        };
        let target = lower_pass(program)?;
        let draft = program.draft_pass().map(|draft| lower_pass(&draft.program)).transpose()?;
        let later = program.passes().skip(1).map(lower_pass).collect::<Result<_>>()?;
        Ok(Self { target, draft, later, gpu: *gpu, limits: *limits, weights, state })
    }

    pub fn plan(&self, pass: Pass) -> Result<&LaunchPlan> {
        let plan = match pass {
            Pass::Target => Some(&self.target),
            Pass::Draft => self.draft.as_ref(),
            Pass::Later(index) => self.later.get(index),
        };
        plan.ok_or_else(|| Error::InvalidStep("the program has no such pass".to_owned()))
    }

    pub fn plans(&self) -> impl Iterator<Item = &LaunchPlan> {
        [&self.target].into_iter().chain(&self.draft).chain(&self.later)
    }

    pub fn kernels(&self) -> HashSet<Kernel> {
        self.plans().flat_map(|plan| plan.stages.kernels(&self.limits)).collect()
    }

    pub fn scratch_bytes(&self) -> usize {
        self.plans().map(|plan| plan.scratch.bytes).max().unwrap_or(0)
    }

    /// The room for an encoded step at first, with all the rows that the host may supply.
    pub fn step_bytes(&self) -> usize {
        let row_floats: usize = self.target.program.nodes().iter().map(supplied_stride).sum();
        FIRST_STEP_BYTES + self.limits.rows * row_floats * size_of::<f32>()
    }

    /// What that room grows to if every row of a step is given. A server that gets no picture never takes it.
    fn largest_step_bytes(&self) -> usize {
        let Some(width) = self.target.program.given_width() else { return self.step_bytes() };
        (self.step_bytes() + self.limits.rows * width.next_multiple_of(OCTET) * size_of::<f32>()).next_power_of_two()
    }

    pub fn sheet_bytes(&self) -> usize {
        self.target.program.sheet_bytes(&self.limits)
    }

    pub fn picked_token_bytes(&self) -> usize {
        self.limits.picks * size_of::<u32>()
    }

    pub fn carried_bytes(&self) -> usize {
        let stride = self.target.program.carry_width().unwrap_or(0).next_multiple_of(OCTET);
        self.limits.picks * stride * size_of::<f32>()
    }

    pub fn footprint(&self) -> Footprint {
        Footprint {
            weights: self.weights.bytes,
            scratch: self.scratch_bytes()
                + self.largest_step_bytes()
                + self.picked_token_bytes()
                + self.carried_bytes()
                + self.sheet_bytes(),
            page: self.state.layout.page_bytes.clone(),
            slot: self.state.layout.slot_bytes + self.target.program.history_bytes(&self.limits),
        }
    }
}
