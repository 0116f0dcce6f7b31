//! The only place that names a back end.

use anyhow::{Context, Result};
use verbatim_contract::Control;
use verbatim_cpu::{Cpu, Isa};
use verbatim_cuda::Cuda;
use verbatim_program::{Backend, Error, Saturation};

use crate::{BackendChoice, CpuIsa, DeviceOptions};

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
