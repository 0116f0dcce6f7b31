//! Loads a plan and runs steps on it.
//!
//! An executor is its `weights`, which outlast a release, and a `workspace`, which does not.

mod adapters;
mod encode;
pub mod launch;
mod profile;
mod recordings;
mod slices;
mod weights;
mod workspace;

use std::sync::Arc;

use verbatim_program::{
    Adapter, AdapterId, Error, Executor, Footprint, Limits, Pools, Program, Progress, Release, Result, StateUnit, Step,
    StepOutput, SuppliedRows, TakesRows,
};

pub use self::profile::KernelTime;
use self::weights::Weights;
use self::workspace::Workspace;
use crate::Portable;
use crate::layout::state::Pool;
use crate::lower::lower;
use crate::plan::{PassId, Plan};
use crate::settings::Settings;

pub struct PortableExecutor {
    backend: Portable,
    plan: Arc<Plan>,
    weights: Weights,
    /// There is none between a release and a reclaim.
    workspace: Option<Workspace>,
}

pub fn footprint(program: &Program, limits: &Limits, settings: &Settings) -> Result<Footprint> {
    let plan = lower(program, limits, settings)?;
    Ok(Footprint {
        weights: plan.stacks.bytes(),
        scratch: Workspace::bytes_besides_pools(&plan),
        page: plan.parts.page_bytes(),
        slot: plan.parts.unit_bytes(Pool::Slots) + program.history_bytes(limits),
    })
}

impl PortableExecutor {
    pub(crate) fn load(backend: &Portable, program: &Program, limits: &Limits, progress: Progress) -> Result<Self> {
        let plan = Arc::new(lower(program, limits, &backend.settings)?);
        let weights = Weights::load(&backend.device, &plan.stacks, progress)?;
        Ok(Self { backend: backend.clone(), plan, weights, workspace: None })
    }

    fn workspace(&mut self) -> Result<&mut Workspace> {
        self.workspace.as_mut().ok_or_else(|| Error::InvalidStep("the state has been released".to_owned()))
    }
}

impl Executor for PortableExecutor {
    fn submit(&mut self, step: &Step) -> Result<()> {
        self.submit_pass(0, step)
    }

    fn submit_draft(&mut self, step: &Step, ahead: usize) -> Result<()> {
        self.workspace()?.submit(PassId::Draft, step, ahead)
    }

    fn submit_pass(&mut self, pass: usize, step: &Step) -> Result<()> {
        self.workspace()?.submit(PassId::Numbered(pass), step, 1)
    }

    fn collect(&mut self) -> Result<StepOutput> {
        self.workspace()?.collect()
    }

    fn logits(&mut self) -> Result<Vec<f32>> {
        self.workspace()?.logits()
    }

    fn save(&mut self, unit: StateUnit) -> Result<Vec<u8>> {
        self.workspace()?.save(unit)
    }

    fn restore(&mut self, unit: StateUnit, bytes: &[u8]) -> Result<()> {
        self.workspace()?.restore(unit, bytes)
    }

    fn set_adapter(&mut self, id: AdapterId, adapter: Option<&Adapter>) -> Result<()> {
        self.workspace()?.set_adapter(id, adapter)
    }

    fn release(&mut self, what: Release) -> Result<()> {
        let device = &self.backend.device;
        self.workspace = None;
        if what == Release::StateAndWeights && !device.is_integrated() {
            self.weights.move_to_host(device)?;
        }
        device.drain()
    }

    fn replace_weights(&mut self, program: &Program, progress: Progress) -> Result<()> {
        if self.workspace.is_some() {
            return Err(Error::Unsupported("new weights before a release".to_owned()));
        }
        let (backend, limits) = (&self.backend, self.plan.limits);
        // A driver may promise the memory, and then page it or have the process killed.
        if footprint(program, &limits, &backend.settings)?.weights > backend.device.free_memory()? {
            return Err(Error::OutOfMemory("new weights beside the old".to_owned()));
        }
        *self = Self::load(backend, program, &limits, progress)?;
        self.backend.device.drain()
    }

    fn reclaim(&mut self, pools: &Pools) -> Result<()> {
        if self.workspace.is_none() {
            let pieces = self.weights.on_device(&self.backend.device)?;
            self.workspace = Some(Workspace::new(&self.backend, &self.plan, pieces, pools)?);
        }
        Ok(())
    }

    fn runs_ahead(&self) -> bool {
        true
    }
}

impl TakesRows for PortableExecutor {
    fn supply(&mut self, rows: SuppliedRows) {
        if let Some(workspace) = &mut self.workspace {
            workspace.supplied = rows;
        }
    }
}
