//! The only place that names a back end.

use anyhow::{Context, Result, bail};
use verbatim_contract::Control;
use verbatim_cpu::{Cpu, Isa};
use verbatim_cuda::Cuda;
use verbatim_program::{Arithmetic, Backend, Error, Matrix, Program, Saturation};

use crate::{BackendChoice, CpuIsa, DeviceOptions, Precision};

pub enum Device {
    Cpu(Cpu),
    Cuda(Cuda),
}

impl Device {
    pub fn open(options: &DeviceOptions) -> Result<Self> {
        match options.backend {
            BackendChoice::Cpu => Self::cpu(options),
            BackendChoice::Cuda => Ok(Self::Cuda(Cuda::new().context("cannot use CUDA")?)),
            BackendChoice::Auto => Cuda::new().map(Self::Cuda).or_else(|cause| {
                if matches!(cause, Error::NoDevice(_)) {
                    tracing::info!("using the CPU: {cause}");
                } else {
                    tracing::warn!("using the CPU, because the GPU cannot be used: {cause}");
                }
                Self::cpu(options)
            }),
        }
    }

    pub fn cpu(options: &DeviceOptions) -> Result<Self> {
        let isa = match options.cpu_isa {
            CpuIsa::Auto => None,
            CpuIsa::Scalar => Some(Isa::Scalar),
            CpuIsa::Avx2 => Some(Isa::Avx2),
            CpuIsa::Avx512bw => Some(Isa::Avx512Bw),
            CpuIsa::Avx512 => Some(Isa::Avx512),
            CpuIsa::Neon => Some(Isa::Neon),
        };
        Ok(Self::Cpu(Cpu::new(options.threads, isa)?))
    }

    /// This device with the arithmetic that `precision` gives `program`. Where the checkpoint asks for no rounding, that
    /// is the device's usual one, so that fingerprints and receipts are those of `full`.
    pub fn at_precision(self, precision: Option<Precision>, program: &Program) -> Result<Self> {
        let asking: Vec<&Matrix> = program.matrices().into_iter().filter(|matrix| matrix.wants_fp8_inputs()).collect();
        if precision != Some(Precision::Checkpoint) || asking.is_empty() {
            return Ok(self);
        }
        let rounding = || match asking.iter().find(|matrix| !Arithmetic::CUDA_1_FP8.takes_fp8_inputs(matrix)) {
            Some(matrix) => bail!("no back end rounds the inputs of {} weights to FP8", matrix.format()),
            None => self.with_fp8_inputs(),
        };
        rounding().context("cannot use --precision checkpoint with this model; use --precision full")
    }

    /// The same device with the arithmetic that rounds inputs to FP8.
    pub fn with_fp8_inputs(&self) -> Result<Self> {
        match self {
            Self::Cpu(_) => bail!("the cpu back end does not round inputs to FP8"),
            Self::Cuda(cuda) => Ok(Self::Cuda(cuda.with_fp8_inputs()?)),
        }
    }

    pub fn backend(&self) -> &dyn Backend {
        match self {
            Self::Cpu(cpu) => cpu,
            Self::Cuda(cuda) => cuda,
        }
    }

    pub fn into_backend(self) -> Box<dyn Backend> {
        match self {
            Self::Cpu(cpu) => Box::new(cpu),
            Self::Cuda(cuda) => Box::new(cuda),
        }
    }

    /// Only `check` may call this.
    pub fn controls(&self) -> Result<Vec<Control>> {
        Ok(match self {
            Self::Cpu(cpu) => cpu.controls(),
            Self::Cuda(cuda) => cuda.controls()?,
        })
    }

    pub fn engine_defaults(&self, context: usize) -> verbatim_engine::Options {
        match self.backend().saturation() {
            Saturation::FewRows => verbatim_engine::Options::for_cpu(context),
            Saturation::HundredsOfRows => verbatim_engine::Options::for_gpu(context),
        }
    }
}
