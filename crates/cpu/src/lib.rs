//! The CPU back end. A row has the same bits on every instruction set and with any number of threads.
//!
//! `lower` turns a program into a `plan` of `kernels`, which are written once over the vector layer in `simd` and read
//! weights packed into `panels`. `docs/cpu.md` gives the order of every sum.

#![allow(unsafe_code)]
// Tiles index several arrays of registers with the same constant-bounded counters.
#![allow(clippy::needless_range_loop)]

mod arithmetic;
mod ceilings;
mod executor;
mod faults;
mod isa;
mod kernels;
mod lower;
mod memory;
mod panels;
mod plan;
mod pool;
mod simd;
mod state;
mod subnormals;
mod twin;

use std::num::NonZero;
use std::sync::Arc;

use sysinfo::{CpuRefreshKind, RefreshKind, System};
use verbatim_program::{
    Arithmetic, Backend, Ceilings, Error, Exchange, Executor, Footprint, Limits, NgramReader, Pools, Program, Progress,
    RankBackend, Result,
};

use crate::arithmetic::RULES;
use crate::executor::CpuExecutor;
use crate::faults::Fault;
pub use crate::isa::Isa;
use crate::isa::Vectors;
use crate::pool::Pool;
use crate::simd::LANES;
use crate::state::StateLayout;
pub use crate::twin::PortableTwin;

const MAX_THREADS: usize = 1024;

/// An instruction set and a pool of threads. Clones, and the executors that they load, share the pool.
#[derive(Clone)]
pub struct Cpu {
    isa: Isa,
    vectors: Vectors,
    pool: Arc<Pool>,
    fault: Option<Fault>,
}

impl Cpu {
    /// By default, a thread for each processor that the process may use, and the fastest instruction set.
    pub fn new(threads: Option<usize>, isa: Option<Isa>) -> Result<Self> {
        let threads =
            threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, NonZero::get).min(MAX_THREADS));
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(Error::Unsupported(format!("{threads} threads (1 to {MAX_THREADS} are possible)")));
        }
        let isa = isa.or_else(|| Isa::available().pop()).unwrap_or(Isa::Scalar);
        let vectors = isa.detect().ok_or_else(|| {
            let available: Vec<_> = Isa::available().iter().map(Isa::to_string).collect();
            Error::Unsupported(format!("this processor lacks {isa} (it has {})", available.join(", ")))
        })?;
        Ok(Self { isa, vectors, pool: Arc::new(Pool::new(threads)?), fault: None })
    }

    pub fn isa(&self) -> Isa {
        self.isa
    }

    pub fn threads(&self) -> usize {
        self.pool.threads()
    }
}

impl Backend for Cpu {
    fn describe(&self) -> String {
        let system = System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
        let brand = system.cpus().first().map(|cpu| cpu.brand().trim()).filter(|brand| !brand.is_empty());
        let plural = if self.threads() == 1 { "" } else { "s" };
        format!("{} ({}, {} thread{plural})", brand.unwrap_or("CPU"), self.isa, self.threads())
    }

    fn arithmetic(&self) -> String {
        self.fault.map_or(RULES.name.to_owned(), |fault| format!("faulty-{fault:?}"))
    }

    fn rules(&self) -> Option<Arithmetic> {
        Some(RULES)
    }

    fn free_memory(&self) -> Result<usize> {
        verbatim_host::free_memory()
            .ok_or_else(|| Error::Unsupported("this system does not say how much memory it has".to_owned()))
    }

    fn measure_ceilings(&self) -> Result<Ceilings> {
        ceilings::measure(self.vectors, &self.pool)
    }

    fn footprint(&self, program: &Program, limits: &Limits) -> Result<Footprint> {
        let (plan, state) = (lower::lower(program, &RULES, limits)?, StateLayout::new(program, limits));
        // One step's carried rows are still held when the next step's are made.
        let carried = 2 * limits.picks * program.carry_width().unwrap_or(0) * size_of::<f32>();
        Ok(Footprint {
            weights: plan.weight_bytes,
            scratch: plan.scratch_bytes + carried + program.sheet_bytes(limits),
            page: state.page_bytes,
            slot: state.slot_bytes + program.history_bytes(limits),
        })
    }

    fn load(&self, program: &Program, limits: &Limits, pools: &Pools, progress: Progress) -> Result<Box<dyn Executor>> {
        let executor = CpuExecutor::load(self.clone(), program, None, *limits, pools.clone(), progress)?;
        Ok(NgramReader::around(executor, program, limits, pools))
    }
}

impl RankBackend for Cpu {
    fn tile_outputs(&self) -> usize {
        LANES
    }

    fn load_share(
        &self,
        share: &Program,
        exchange: Arc<dyn Exchange>,
        limits: &Limits,
        pools: &Pools,
        progress: Progress,
    ) -> Result<Box<dyn Executor>> {
        let executor = CpuExecutor::load(self.clone(), share, Some(exchange), *limits, pools.clone(), progress)?;
        Ok(NgramReader::around(executor, share, limits, pools))
    }
}
