//! A program and its draft pass, lowered over one set of weights. They never run at once, so they share scratch too.

use std::collections::HashSet;

use verbatim_program::{Footprint, Limits, Program, Result};

use crate::lower::lower;
use crate::plan::{Floats, Plan, Scratch};
use crate::source::Kernel;
use crate::target::Target;
use crate::weights::Weights;

/// Indices into [`Passes::each`].
pub const TARGET: usize = 0;
pub const DRAFT: usize = 1;

/// Enough for any step but one with very many penalties or masks, for which the room grows.
pub const FIRST_STEP_BYTES: usize = 1 << 20;

pub struct Pass {
    pub program: Program,
    pub plan: Plan,
    pub places: Scratch,
    pub logits: Floats,
}

pub struct Passes {
    pub each: Vec<Pass>,
    pub weights: Weights,
}

impl Passes {
    pub fn new(program: &Program, limits: &Limits, target: &Target) -> Result<Self> {
        let (mut each, mut weights) = (Vec::new(), Weights::default());
        for program in [program].into_iter().chain(program.draft_pass().map(|pass| &pass.program)) {
            let (mut plan, logits) = lower(program, limits, target, weights)?;
            weights = std::mem::take(&mut plan.weights);
            each.push(Pass { program: program.clone(), places: plan.place_scratch(), plan, logits });
        }
        Ok(Self { each, weights })
    }

    /// The target's plan, which lays out all state.
    pub fn plan(&self) -> &Plan {
        &self.each[TARGET].plan
    }

    pub fn kernels(&self) -> HashSet<Kernel> {
        self.each.iter().flat_map(|pass| pass.plan.kernels()).collect()
    }

    pub fn scratch_bytes(&self) -> usize {
        self.each.iter().map(|pass| pass.places.bytes).max().unwrap_or(0)
    }

    pub fn picked_token_bytes(&self) -> usize {
        4 * self.plan().limits.picks
    }

    pub fn carried_bytes(&self) -> usize {
        self.picked_token_bytes() * self.each[TARGET].program.carry_width().unwrap_or(0).next_multiple_of(8)
    }

    pub fn footprint(&self) -> Footprint {
        Footprint {
            weights: self.weights.bytes,
            scratch: self.scratch_bytes() + FIRST_STEP_BYTES + self.picked_token_bytes() + self.carried_bytes(),
            page: self.plan().page_bytes.clone(),
            slot: self.plan().slot_bytes,
        }
    }
}
