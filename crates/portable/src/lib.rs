//! The portable GPU back end: WGSL kernels, run by wgpu on Vulkan or Metal. It has one arithmetic on every device.
//!
//! | Module | Job |
//! |---|---|
//! | `kernel`, and the `kernels` folder | The WGSL, and how a kernel's source is put together |
//! | `layout` | How weights, pages and slots lie in buffers |
//! | `lower`, `plan` | A program as a list of dispatches |
//! | `device`, `executor` | wgpu; loading a plan and running steps |
//! | `probe`, `witness` | Refusing a device that computes other bits |
//!
//! `docs/portable.md` gives the arithmetic, and what shader compilers would do to it.

#![allow(unsafe_code)]

mod arithmetic;
mod ceilings;
mod device;
mod executor;
mod faults;
mod kernel;
mod layout;
mod lower;
mod plan;
mod probe;
mod settings;
#[cfg(test)]
mod tests;
mod witness;

use std::sync::Arc;

use verbatim_contract::Control;
use verbatim_program::{
    Arithmetic, Backend, Ceilings, Error, Executor, Footprint, Limits, NgramReader, Pools, Program, Progress, Result,
};

use crate::arithmetic::RULES;
use crate::device::Device;
pub use crate::device::{Api, Software};
pub use crate::executor::{KernelTime, PortableExecutor};
use crate::faults::FAULTS;
use crate::kernel::Edit;
use crate::layout::state::StateParts;
use crate::settings::Settings;
pub use crate::settings::{BindingLimits, Tuning};

/// A GPU that has been shown to compute this back end's bits. Clones share it, and its compiled kernels.
#[derive(Clone)]
pub struct Portable {
    device: Arc<Device>,
    settings: Settings,
    fault: Option<Edit>,
}

impl Portable {
    /// Opens the best GPU that `api` reaches. A machine with none gives [`Error::NoDevice`], and a GPU that computes other
    /// bits [`Error::Unsupported`], with the reason.
    pub fn new(api: Api, software: Software) -> Result<Self> {
        let portable = Self::unchecked(api, software)?;
        portable.require_the_arithmetic().map(|()| portable)
    }

    fn unchecked(api: Api, software: Software) -> Result<Self> {
        let device = Device::open(api, software)?;
        let bytes = device.largest_binding();
        let settings = Settings {
            bindings: BindingLimits { weights: bytes, scratch: bytes, state: bytes },
            tuning: if device.is_software() { Tuning::SMALL } else { Tuning::default() },
            most_threads: device
                .limits
                .max_compute_invocations_per_workgroup
                .min(device.limits.max_compute_workgroup_size_x) as usize,
        };
        Ok(Self { device: Arc::new(device), settings, fault: None })
    }

    fn require_the_arithmetic(&self) -> Result<()> {
        let refusal = |fault: String| {
            Error::Unsupported(format!("{} cannot compute {}: it {fault}", self.describe(), RULES.name))
        };
        if let Some(fault) = probe::find_fault(&self.device, self.fault)? {
            return Err(refusal(fault));
        }
        match witness::hash(self)? {
            hash if hash == witness::RECORDED => Ok(()),
            hash => {
                Err(refusal(format!("gives a test model the hash {hash}, where {} is recorded", witness::RECORDED)))
            }
        }
    }

    pub fn binding_limits(&self) -> BindingLimits {
        self.settings.bindings
    }

    /// The same device with lower limits, so that small models are cut as large ones are.
    pub fn with_binding_limits(&self, bindings: BindingLimits) -> Self {
        Self { settings: Settings { bindings, ..self.settings }, ..self.clone() }
    }

    pub fn with_tuning(&self, tuning: Tuning) -> Self {
        Self { settings: Settings { tuning, ..self.settings }, ..self.clone() }
    }

    /// This back end with one deliberate fault each. They are for checking the checks: none shares the real arithmetic's id.
    pub fn controls(&self) -> Vec<Control> {
        let faulty = |edit| Box::new(Self { fault: Some(edit), ..self.clone() }) as Box<dyn Backend>;
        FAULTS.iter().map(|fault| (fault.name, fault.cases, faulty(fault.edit))).collect()
    }

    /// As [`Backend::load`], for callers that want a [`profile`](PortableExecutor::profile).
    pub fn executor(
        &self,
        program: &Program,
        limits: &Limits,
        pools: &Pools,
        progress: Progress,
    ) -> Result<PortableExecutor> {
        let mut executor = PortableExecutor::load(self, program, limits, progress)?;
        executor.reclaim(pools).map(|()| executor)
    }
}

impl Backend for Portable {
    fn describe(&self) -> String {
        self.device.describe()
    }

    fn arithmetic(&self) -> String {
        self.fault.map_or(RULES.name.to_owned(), |edit| format!("faulty-{:?}", edit.file))
    }

    fn rules(&self) -> Option<Arithmetic> {
        Some(RULES)
    }

    fn free_memory(&self) -> Result<usize> {
        self.device.free_memory()
    }

    fn measure_ceilings(&self) -> Result<Ceilings> {
        ceilings::measure(&self.device)
    }

    fn footprint(&self, program: &Program, limits: &Limits) -> Result<Footprint> {
        executor::footprint(program, limits, &self.settings)
    }

    fn largest_pools(&self, program: &Program, limits: &Limits) -> Option<Pools> {
        Some(StateParts::new(program, limits).largest_pools(self.settings.bindings.state))
    }

    fn load(&self, program: &Program, limits: &Limits, pools: &Pools, progress: Progress) -> Result<Box<dyn Executor>> {
        Ok(NgramReader::around(self.executor(program, limits, pools, progress)?, program, limits, pools))
    }
}
