//! The CUDA back end.
//!
//! The kernels in `kernels/` are compiled at load by NVRTC, specialised to the model, and cached on disk. The driver
//! and the compiler are loaded at run time, so the same binary runs on a machine that has neither.
//!
//! [`lower`] turns a program into a [`plan::Plan`] of [`stage`]s with no device at hand; the executor gives their
//! launches addresses, and replays them as one graph for each [`shape::Shape`] of step.

#![allow(unsafe_code)]

mod ceilings;
mod compile;
#[cfg(test)]
mod compile_tests;
mod driver;
mod encode;
mod executor;
mod faults;
mod library;
mod lower;
mod pack;
mod parallel;
mod passes;
mod plan;
mod profile;
mod shape;
mod source;
mod stage;
mod target;
mod upload;
mod weights;

use std::sync::Arc;

use verbatim_program::{Backend, Ceilings, Executor, Footprint, Limits, Pools, Program, Progress, Result};

use crate::driver::Device;
pub use crate::executor::CudaExecutor;
use crate::faults::{FAULTS, Fault};
use crate::library::Library;
use crate::passes::Passes;
pub use crate::profile::KernelTime;
use crate::target::Target;

/// Goes up whenever any kernel's bits change.
const ARITHMETIC_VERSION: u32 = 1;

/// A planted fault's name, the contract's cases that must catch it, and the back end that has it.
pub type Control = (&'static str, &'static str, Box<dyn Backend>);

/// The first GPU that `CUDA_VISIBLE_DEVICES` leaves visible.
#[derive(Clone)]
pub struct Cuda {
    library: Arc<Library>,
}

impl Cuda {
    /// Fails, saying why, if there is no usable GPU, driver or compiler.
    pub fn new() -> Result<Self> {
        let device = Device::open()?;
        let target = device.target;
        Ok(Self { library: Arc::new(Library::new(device, target, None)?) })
    }

    /// The same GPU with the instructions that every supported one has. It gives the same bits.
    pub fn portable(&self) -> Result<Self> {
        self.variant(Target { hopper: false, ..self.library.target }, None)
    }

    /// The same GPU with one planted fault each.
    pub fn controls(&self) -> Result<Vec<Control>> {
        let control = |fault: &Fault| {
            let backend: Box<dyn Backend> = Box::new(self.variant(self.library.target, Some(fault))?);
            Ok((fault.name, fault.cases, backend))
        };
        FAULTS.iter().map(control).collect()
    }

    fn variant(&self, target: Target, fault: Option<&Fault>) -> Result<Self> {
        Ok(Self { library: Arc::new(Library::new(self.library.device.clone(), target, fault)?) })
    }

    /// As [`Backend::load`], with the executor's own type, which can also profile.
    pub fn executor(
        &self,
        program: &Program,
        limits: &Limits,
        pools: &Pools,
        progress: Progress,
    ) -> Result<CudaExecutor> {
        CudaExecutor::load(&self.library, program, limits, pools, progress)
    }
}

impl Backend for Cuda {
    fn describe(&self) -> String {
        format!("{} ({})", self.library.device.name, self.library.target.architecture())
    }

    fn arithmetic(&self) -> String {
        format!("cuda{ARITHMETIC_VERSION}-sm{}", self.library.target.capability)
    }

    fn free_memory(&self) -> Result<usize> {
        self.library.device.bind()?;
        self.library.device.free_memory()
    }

    fn measure_ceilings(&self) -> Result<Ceilings> {
        ceilings::measure(&self.library)
    }

    fn footprint(&self, program: &Program, limits: &Limits) -> Result<Footprint> {
        Ok(Passes::new(program, limits, &self.library.target)?.footprint())
    }

    fn load(&self, program: &Program, limits: &Limits, pools: &Pools, progress: Progress) -> Result<Box<dyn Executor>> {
        Ok(Box::new(self.executor(program, limits, pools, progress)?))
    }
}
