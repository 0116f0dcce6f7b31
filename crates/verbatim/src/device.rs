//! The only place that names a back end.

use anyhow::{Context, Result, bail, ensure};
use verbatim_contract::Control;
use verbatim_cpu::{Cpu, Isa};
use verbatim_cuda::Cuda;
use verbatim_program::{Arithmetic, Backend, Error, Matrix, Program, RankBackend, Saturation};
use verbatim_ranks::Ranks;

use crate::{BackendChoice, CpuIsa, DeviceOptions, Precision};

const MAX_RANKS: usize = 64;
const NO_GPU_RANKS: &str = "--tp above 1 does not run on a GPU; leave it out, or use --backend cpu";

pub enum Device {
    Cpu(Cpu),
    CpuRanks(Ranks),
    Cuda(Cuda),
}

impl Device {
    pub fn open(options: &DeviceOptions) -> Result<Self> {
        ensure!(options.backend != BackendChoice::Cuda || options.ranks() == 1, NO_GPU_RANKS);
        let device = Self::choose(options)?;
        ensure!(!matches!(device, Self::Cuda(_)) || options.ranks() == 1, NO_GPU_RANKS);
        Ok(device)
    }

    fn choose(options: &DeviceOptions) -> Result<Self> {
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
        let (cpu, count) = (Cpu::new(options.threads, isa)?, options.ranks());
        ensure!((1..=MAX_RANKS).contains(&count), "--tp takes 1 to {MAX_RANKS} ranks, not {count}");
        if count == 1 {
            return Ok(Self::Cpu(cpu));
        }
        let mut ranks: Vec<Box<dyn RankBackend>> = Vec::new();
        for _ in 0..count {
            ranks.push(Box::new(Cpu::new(Some((cpu.threads() / count).max(1)), isa)?));
        }
        Ok(Self::CpuRanks(Ranks::new(Box::new(cpu), ranks)?))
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
            Self::Cpu(_) | Self::CpuRanks(_) => bail!("the cpu back end does not round inputs to FP8"),
            Self::Cuda(cuda) => Ok(Self::Cuda(cuda.with_fp8_inputs()?)),
        }
    }

    pub fn backend(&self) -> &dyn Backend {
        match self {
            Self::Cpu(cpu) => cpu,
            Self::CpuRanks(ranks) => ranks,
            Self::Cuda(cuda) => cuda,
        }
    }

    pub fn into_backend(self) -> Box<dyn Backend> {
        match self {
            Self::Cpu(cpu) => Box::new(cpu),
            Self::CpuRanks(ranks) => Box::new(ranks),
            Self::Cuda(cuda) => Box::new(cuda),
        }
    }

    /// Only `check` may call this.
    pub fn controls(&self) -> Result<Vec<Control>> {
        Ok(match self {
            Self::Cpu(cpu) => cpu.controls(),
            Self::CpuRanks(_) => bail!("kernels are checked on one rank; leave out --tp, or name a model"),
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
