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
mod library;
mod lower;
mod pack;
mod parallel;
mod plan;
mod profile;
mod shape;
mod source;
mod stage;
mod target;
mod upload;

use std::sync::Arc;

use verbatim_program::{Backend, Ceilings, Executor, Footprint, Limits, Pools, Program, Progress, Result};

pub use crate::executor::CudaExecutor;
pub use crate::profile::KernelTime;
pub use crate::target::KNOBS;
use crate::{driver::Device, library::Library, target::Target};

/// Goes up whenever any kernel's bits change.
const ARITHMETIC_VERSION: u32 = 1;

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
        Ok(Self { library: Arc::new(Library::new(device, target)?) })
    }

    /// The same GPU with the instructions that every supported one has. It gives the same bits.
    pub fn portable(&self) -> Result<Self> {
        let target = Target { hopper: false, ..self.library.target };
        Ok(Self { library: Arc::new(Library::new(self.library.device.clone(), target)?) })
    }

    /// As [`Backend::load`], with the executor's own type, which can also profile.
    pub fn executor(&self, program: &Program, limits: &Limits, pools: &Pools, progress: Progress) -> Result<CudaExecutor> {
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
        executor::footprint(&self.library, program, limits)
    }

    fn load(&self, program: &Program, limits: &Limits, pools: &Pools, progress: Progress) -> Result<Box<dyn Executor>> {
        Ok(Box::new(self.executor(program, limits, pools, progress)?))
    }
}
