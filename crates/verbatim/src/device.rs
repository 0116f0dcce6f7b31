//! The only place that names a back end.

use std::sync::Arc;
use std::{env, path};

use anyhow::{Context, Result, bail, ensure};
use verbatim_contract::Control;
use verbatim_cpu::{Cpu, Isa, PortableTwin};
use verbatim_cuda::Cuda;
use verbatim_portable::{Api, Portable, Software};
use verbatim_program::{Arithmetic, Backend, Error, Footprint, Limits, Matrix, Program, RankBackend, Saturation};
use verbatim_ranks::{Alarm, RankProcesses, Ranks};
use verbatim_twin::Twin;

use crate::ranks::{self, Opened};
use crate::{BackendChoice, CpuIsa, DeviceOptions, Precision};

const MAX_RANKS: usize = 64;
/// If set, CPU ranks are started as processes, as GPUs' ranks are. That is how tests reach this path with no GPU.
const PROCESSES_VARIABLE: &str = "VERBATIM_RANK_PROCESSES";

pub enum Device {
    Cpu(Cpu),
    CpuRanks(Ranks),
    Cuda(Cuda),
    Portable(Portable),
    /// This process's `own` device is one rank of several. It loads only after [`meet_ranks`](Self::meet_ranks).
    Processes {
        own: Box<Device>,
        ranks: RankProcesses,
    },
}

impl Device {
    pub fn open(options: &DeviceOptions) -> Result<Self> {
        let (count, listed) = (options.ranks(), options.devices.len());
        ensure!(options.rank < Some(count), "with --tp {count}, --rank is from 0 to {}", count.saturating_sub(1));
        let local = if options.rank.is_some() { 1 } else { count };
        ensure!([0, local].contains(&listed), "--devices lists {listed} GPUs, and this command runs ranks on {local}");
        if count > 1 && ranks::meeting(options)?.address().ip().is_loopback() && options.backend != BackendChoice::Cpu {
            verbatim_cuda::keep_nccl_on_loopback();
        }
        let device = Self::choose(options)?;
        ensure!(listed == 0 || matches!(device, Self::Cuda(_)), "--devices names GPUs, and the back end is not CUDA");
        match device {
            Self::Cpu(_) | Self::Cuda(_) | Self::Portable(_) if count != 1 => device.into_one_of(count),
            device => Ok(device),
        }
    }

    fn choose(options: &DeviceOptions) -> Result<Self> {
        match options.backend {
            BackendChoice::Cpu => Self::cpu(options),
            BackendChoice::Cuda => Ok(Self::Cuda(Cuda::on(options.gpu_of(0)).context("cannot use CUDA")?)),
            BackendChoice::Vulkan => Self::portable(Api::Vulkan),
            BackendChoice::Metal => Self::portable(Api::Metal),
            BackendChoice::Auto => Self::best(options),
        }
    }

    fn portable(api: Api) -> Result<Self> {
        Ok(Self::Portable(Portable::new(api, Software::Allowed).with_context(|| format!("cannot use {api}"))?))
    }

    /// CUDA, or else a GPU through Vulkan or Metal, or else the CPU. A GPU that is there and cannot be used is a warning.
    fn best(options: &DeviceOptions) -> Result<Self> {
        let mut causes = match Cuda::on(options.gpu_of(0)) {
            Ok(cuda) => return Ok(Self::Cuda(cuda)),
            Err(cause) => vec![cause],
        };
        // Whoever hides GPUs from CUDA, or asks for ranks, does not want the same GPU taken by another way.
        if options.ranks() == 1 && env::var_os("CUDA_VISIBLE_DEVICES").is_none() {
            match Portable::new(Api::NATIVE, Software::Skipped) {
                Ok(portable) => {
                    if !matches!(causes[0], Error::NoDevice(_)) {
                        tracing::warn!(
                            "using {}, which is slower, because CUDA cannot be used: {}",
                            Api::NATIVE,
                            causes[0]
                        );
                    }
                    return Ok(Self::Portable(portable));
                }
                Err(cause) => causes.push(cause),
            }
        }
        let (absent, unusable): (Vec<_>, Vec<_>) = causes.iter().partition(|cause| matches!(cause, Error::NoDevice(_)));
        let list = |causes: &[&Error]| causes.iter().map(ToString::to_string).collect::<Vec<_>>().join("; ");
        if unusable.is_empty() {
            tracing::info!("using the CPU: {}", list(&absent));
        } else {
            tracing::warn!("using the CPU, because the GPU cannot be used: {}", list(&unusable));
        }
        Self::cpu(options)
    }

    /// CPU code that computes the bits of a GPU's arithmetic.
    pub fn twin_of(arithmetic: &str, options: &DeviceOptions) -> Result<Box<dyn Backend>> {
        if arithmetic == Arithmetic::PORTABLE_1.name {
            return Ok(Box::new(PortableTwin(Cpu::new(options.threads, None)?)));
        }
        Ok(Box::new(Twin::for_id(arithmetic, options.threads)?))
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
        check_count(count)?;
        if count == 1 {
            return Ok(Self::Cpu(cpu));
        }
        if options.rank.is_some() || env::var_os(PROCESSES_VARIABLE).is_some() {
            return Self::Cpu(cpu).into_one_of(count);
        }
        let mut ranks: Vec<Box<dyn RankBackend>> = Vec::new();
        for _ in 0..count {
            ranks.push(Box::new(Cpu::new(Some((cpu.threads() / count).max(1)), isa)?));
        }
        Ok(Self::CpuRanks(Ranks::new(Box::new(cpu), ranks)?))
    }

    fn into_one_of(self, count: usize) -> Result<Self> {
        check_count(count)?;
        Ok(Self::Processes { ranks: RankProcesses::new(self.as_rank()?, count), own: Box::new(self) })
    }

    /// What runs this process's share.
    pub fn as_rank(&self) -> Result<Arc<dyn RankBackend>> {
        match self {
            Self::Cpu(cpu) => Ok(Arc::new(cpu.clone())),
            Self::Cuda(cuda) => Ok(Arc::new(cuda.clone())),
            Self::Processes { own, .. } => own.as_rank(),
            Self::Portable(_) => bail!("--tp above 1 runs on CUDA and the CPU, and not through Vulkan or Metal"),
            Self::CpuRanks(_) => bail!("ranks cannot be made of ranks"),
        }
    }

    /// Refuses to start more ranks than the machine has GPUs for.
    pub fn check_gpus_for_ranks(&self, options: &DeviceOptions) -> Result<()> {
        let Self::Cuda(cuda) = self else { return Ok(()) };
        let (count, visible) = (options.ranks(), cuda.gpu_count()?);
        let last = (0..count).map(|rank| options.gpu_of(rank)).max().unwrap_or(0);
        ensure!(
            last < visible,
            "--tp {count} needs GPU {last}, and this machine has {visible}, numbered from 0; for ranks on other machines, \
             see --rank"
        );
        Ok(())
    }

    /// This device, ready to load `model`. If its ranks are processes, that is once they have all opened the same.
    pub fn meet_ranks(mut self, model: Opened) -> Result<Self> {
        if let Self::Processes { own, ranks: processes } = &mut self {
            ranks::lead(processes, own, model)?;
        }
        Ok(self)
    }

    /// Tells when another rank's process is lost.
    pub fn alarm(&self) -> Option<Alarm> {
        if let Self::Processes { ranks, .. } = self { ranks.alarm() } else { None }
    }

    /// Makes this device ready to load new weights, which this process has opened from the folder that `model` names.
    pub fn open_on_every_rank(&self, model: Opened) -> Result<()> {
        let Self::Processes { own, ranks } = self else { return Ok(()) };
        Ok(ranks.open(&path::absolute(model.name)?, model.describe(&*own.as_rank()?)?)?)
    }

    /// What `program` takes on each rank, in order.
    pub fn footprints(&self, program: &Program, limits: &Limits) -> Result<Vec<Footprint>> {
        Ok(match self {
            Self::CpuRanks(ranks) => ranks.footprints(program, limits)?,
            Self::Processes { ranks, .. } => ranks.footprints(program, limits)?,
            device => vec![device.backend().footprint(program, limits)?],
        })
    }

    /// This device with the arithmetic that `precision` gives `program`. Where the checkpoint asks for no rounding, that
    /// is the device's usual one, so that fingerprints and receipts are those of `full`.
    pub fn at_precision(self, precision: Option<Precision>, program: &Program) -> Result<Self> {
        let device =
            rounds_inputs(precision, program).and_then(|rounds| if rounds { self.with_fp8_inputs() } else { Ok(self) });
        device.context("cannot use --precision checkpoint with this model; use --precision full")
    }

    /// The same device with the arithmetic that rounds inputs to FP8.
    pub fn with_fp8_inputs(&self) -> Result<Self> {
        match self {
            Self::Cpu(_) | Self::CpuRanks(_) => bail!("the cpu back end does not round inputs to FP8"),
            Self::Portable(_) => bail!("the Vulkan and Metal back end does not round inputs to FP8"),
            Self::Cuda(cuda) => Ok(Self::Cuda(cuda.with_fp8_inputs()?)),
            Self::Processes { own, ranks } => own.with_fp8_inputs()?.into_one_of(ranks.count()),
        }
    }

    pub fn backend(&self) -> &dyn Backend {
        match self {
            Self::Cpu(cpu) => cpu,
            Self::CpuRanks(ranks) => ranks,
            Self::Cuda(cuda) => cuda,
            Self::Portable(portable) => portable,
            Self::Processes { ranks, .. } => ranks,
        }
    }

    pub fn into_backend(self) -> Box<dyn Backend> {
        match self {
            Self::Cpu(cpu) => Box::new(cpu),
            Self::CpuRanks(ranks) => Box::new(ranks),
            Self::Cuda(cuda) => Box::new(cuda),
            Self::Portable(portable) => Box::new(portable),
            Self::Processes { ranks, .. } => Box::new(ranks),
        }
    }

    /// Only `check` may call this.
    pub fn controls(&self) -> Result<Vec<Control>> {
        Ok(match self {
            Self::Cpu(cpu) => cpu.controls(),
            Self::CpuRanks(_) | Self::Processes { .. } => {
                bail!("kernels are checked on one rank; leave out --tp, or name a model")
            }
            Self::Cuda(cuda) => cuda.controls()?,
            Self::Portable(portable) => portable.controls(),
        })
    }

    pub fn engine_defaults(&self, context: usize) -> verbatim_engine::Options {
        match self.backend().saturation() {
            Saturation::FewRows => verbatim_engine::Options::for_cpu(context),
            Saturation::HundredsOfRows => verbatim_engine::Options::for_gpu(context),
        }
    }
}

/// Whether `precision` has the inputs of any of the products of `program` rounded to FP8.
pub fn rounds_inputs(precision: Option<Precision>, program: &Program) -> Result<bool> {
    if precision != Some(Precision::Checkpoint) {
        return Ok(false);
    }
    let asking: Vec<&Matrix> = program.matrices().into_iter().filter(|matrix| matrix.wants_fp8_inputs()).collect();
    match asking.iter().find(|matrix| !Arithmetic::CUDA_1_FP8.takes_fp8_inputs(matrix)) {
        Some(matrix) => bail!("no back end rounds the inputs of {} weights to FP8", matrix.format()),
        None => Ok(!asking.is_empty()),
    }
}

fn check_count(ranks: usize) -> Result<()> {
    ensure!((1..=MAX_RANKS).contains(&ranks), "--tp takes 1 to {MAX_RANKS} ranks, not {ranks}");
    Ok(())
}
