//! The CUDA back end.
//!
//! The kernels in `kernels/` are compiled at load by NVRTC, specialised to the model, and cached on disk. The driver
//! and the compiler are loaded at run time, so the same binary runs on a machine that has neither.
//!
//! Each module below imports only from those before it.
//!
//! | Module | Job | Needs a GPU |
//! |---|---|---|
//! | `spec`, `shape` | The facts about a GPU, and about a step, that choose kernels | No |
//! | `kernel` | The constants, structs and signatures that the host and the kernels share | No |
//! | `layout` | Where weights, scratch buffers and streams' state lie | No |
//! | `stage` | The launches of each kind of op, for each shape of step | No |
//! | `plan`, `lower`, `passes` | A program as a list of stages | No |
//! | `encode` | A step as the words that kernels read | No |
//! | `driver`, `nvrtc`, `nccl` | The libraries that are loaded at run time | For the driver |
//! | `compile`, `library` | Compiled kernels and their cache; the loaded kernels | To load them |
//! | `executor` | Gives launches addresses, and replays them as one graph for each shape of step | Yes |

#![allow(unsafe_code)]

mod ceilings;
mod compile;
#[cfg(test)]
mod compile_tests;
mod driver;
mod encode;
mod executor;
mod faults;
mod kernel;
mod layout;
mod library;
mod lower;
mod nccl;
mod nvrtc;
mod passes;
mod plan;
mod shape;
mod spec;
mod stage;

use std::sync::Arc;

use verbatim_program::{
    Arithmetic, Backend, Ceilings, Error, Exchange, Executor, Footprint, Limits, NgramReader, Pools, Program, Progress,
    RankBackend, Result,
};

use crate::driver::Gpu;
use crate::executor::Carrier;
pub use crate::executor::{CudaExecutor, KernelTime};
use crate::faults::{FAULTS, Fault};
use crate::kernel::constants::ARITHMETIC;
use crate::layout::pack::TILE;
use crate::library::Library;
pub use crate::nccl::keep_nccl_on_loopback;
use crate::passes::Passes;
use crate::spec::GpuSpec;

/// A planted fault's name, the contract's cases that must catch it, and the back end that has it.
pub type Control = (&'static str, &'static str, Box<dyn Backend>);

/// One GPU.
#[derive(Clone)]
pub struct Cuda {
    library: Arc<Library>,
    arithmetic: Arithmetic,
    carrier: Carrier,
}

impl Cuda {
    /// The first GPU. Fails, saying why, if there is no usable GPU, driver or compiler.
    pub fn new() -> Result<Self> {
        Self::on(0)
    }

    /// The GPU with this index among those that `CUDA_VISIBLE_DEVICES` leaves visible.
    pub fn on(index: usize) -> Result<Self> {
        let gpu = Gpu::open(index)?;
        let spec = gpu.spec;
        Ok(Self { library: Arc::new(Library::new(gpu, spec, None)?), arithmetic: ARITHMETIC, carrier: Carrier::Nccl })
    }

    /// How many GPUs are visible, with this one.
    pub fn gpu_count(&self) -> Result<usize> {
        driver::gpu_count()
    }

    /// The same GPU, as a rank that exchanges through the host's memory and not through NCCL. That is slow, and lets a
    /// test run several ranks on one GPU in one process.
    pub fn through_host(&self) -> Self {
        Self { carrier: Carrier::Host, ..self.clone() }
    }

    /// The same GPU with another arithmetic, which rounds inputs to FP8 where a checkpoint asks for that.
    pub fn with_fp8_inputs(&self) -> Result<Self> {
        if !self.library.spec.hopper {
            return Err(Error::Unsupported(format!("FP8 inputs on {}: they need an H100 or H200", self.describe())));
        }
        Ok(Self { arithmetic: Arithmetic::CUDA_1_FP8, ..self.clone() })
    }

    /// The same GPU with the instructions that every supported one has. It gives the same bits.
    pub fn portable(&self) -> Result<Self> {
        self.variant(GpuSpec { hopper: false, ..self.library.spec }, None)
    }

    /// The same GPU with one planted fault each.
    pub fn controls(&self) -> Result<Vec<Control>> {
        let control = |fault: &Fault| {
            let backend: Box<dyn Backend> = Box::new(self.variant(self.library.spec, Some(fault))?);
            Ok((fault.name, fault.cases, backend))
        };
        FAULTS.iter().map(control).collect()
    }

    fn variant(&self, spec: GpuSpec, fault: Option<&Fault>) -> Result<Self> {
        Ok(Self { library: Arc::new(Library::new(self.library.gpu.clone(), spec, fault)?), ..self.clone() })
    }

    /// As [`Backend::load`], with the executor's own type, which can also profile. It reads no n-gram table.
    pub fn executor(
        &self,
        program: &Program,
        limits: &Limits,
        pools: &Pools,
        progress: Progress,
    ) -> Result<CudaExecutor> {
        CudaExecutor::load(&self.library, self.arithmetic, program, None, limits, pools, progress)
    }
}

impl Backend for Cuda {
    fn describe(&self) -> String {
        format!("{} ({})", self.library.gpu.name, self.library.spec.architecture())
    }

    fn arithmetic(&self) -> String {
        format!("{}-sm{}", self.arithmetic.name, self.library.spec.capability)
    }

    fn free_memory(&self) -> Result<usize> {
        self.library.gpu.bind()?;
        self.library.gpu.free_memory()
    }

    fn rules(&self) -> Option<Arithmetic> {
        Some(self.arithmetic)
    }

    fn saturation(&self) -> verbatim_program::Saturation {
        verbatim_program::Saturation::HundredsOfRows
    }

    fn measure_ceilings(&self) -> Result<Ceilings> {
        ceilings::measure(&self.library)
    }

    fn footprint(&self, program: &Program, limits: &Limits) -> Result<Footprint> {
        Ok(Passes::new(program, self.arithmetic, limits, &self.library.spec)?.footprint())
    }

    fn load(&self, program: &Program, limits: &Limits, pools: &Pools, progress: Progress) -> Result<Box<dyn Executor>> {
        Ok(NgramReader::around(self.executor(program, limits, pools, progress)?, program, limits, pools))
    }
}

impl RankBackend for Cuda {
    fn tile_outputs(&self) -> usize {
        TILE
    }

    fn load_share(
        &self,
        share: &Program,
        exchange: Arc<dyn Exchange>,
        limits: &Limits,
        pools: &Pools,
        progress: Progress,
    ) -> Result<Box<dyn Executor>> {
        let link = Some((exchange, self.carrier));
        let executor = CudaExecutor::load(&self.library, self.arithmetic, share, link, limits, pools, progress)?;
        Ok(NgramReader::around(executor, share, limits, pools))
    }
}
