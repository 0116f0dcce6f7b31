//! A GPU's twin: CPU code that computes the same bits, so that the GPU's replies can be checked on any machine.
//!
//! It is a plain interpreter of the op list, and an [`Arithmetic`] says where its sums are cut. `hardware` has the
//! card's own instructions, `ops` the order in which each kernel uses them, and `interpreter` the walk over the nodes.
//! Only products are tuned. `docs/twin.md` gives the rules, and how they were measured.

mod executor;
mod grid;
mod hardware;
mod interpreter;
mod maths;
mod ops;
mod state;
mod vectors;

use std::sync::Arc;

use rayon::{ThreadPool, ThreadPoolBuilder};
use verbatim_program::{
    Arithmetic, Backend, Ceilings, Error, Executor, Footprint, Functions, Limits, Matrix, Multiplier, NgramReader,
    NormOrder, NormRule, PAGE_TOKENS, Pools, Program, Progress, Result, RunTotal,
};

use crate::executor::TwinExecutor;
pub use crate::hardware::special;
use crate::hardware::tensor_core::TensorCore;
use crate::state::State;

/// Clones, and the executors that they load, share the threads.
#[derive(Clone)]
pub struct Twin {
    id: String,
    arithmetic: Arithmetic,
    threads: Arc<ThreadPool>,
}

impl Twin {
    /// The twin of the arithmetic with this id, by default with a thread for each processor.
    /// An id that has no twin is [`Error::Unsupported`].
    pub fn for_id(id: &str, threads: Option<usize>) -> Result<Self> {
        let Some(arithmetic) = Arithmetic::of_id(id).filter(can_follow) else {
            return Err(Error::Unsupported(format!(
                "a CPU twin of {id:?}, which is no GPU arithmetic that has been measured"
            )));
        };
        let threads = ThreadPoolBuilder::new().num_threads(threads.unwrap_or(0)).build();
        let threads = threads.map_err(|cause| Error::Device(format!("cannot start the twin's threads: {cause}")))?;
        Ok(Self { id: id.to_owned(), arithmetic, threads: Arc::new(threads) })
    }

    /// The same id and threads with other rules, to learn what those would do to the bits. Rules of a kind that the
    /// interpreter does not follow are [`Error::Unsupported`].
    pub fn with_rules(&self, arithmetic: Arithmetic) -> Result<Self> {
        if !can_follow(&arithmetic) {
            return Err(Error::Unsupported(format!("a CPU twin of {arithmetic:?}")));
        }
        Ok(Self { arithmetic, ..self.clone() })
    }
}

/// Whether the rules are those of tensor cores, with any numbers of parts, lanes and runs.
fn can_follow(rules: &Arithmetic) -> bool {
    let step = TensorCore::Bf16.depth();
    rules.functions == Functions::GpuInstructions
        && !rules.flushes_subnormals
        && rules.multiplier == Multiplier::TensorCores { step }
        && rules.split.is_none_or(|rule| rule.block.is_multiple_of(step))
        && matches!(rules.norm, NormRule::Runs { .. })
        && matches!(rules.branch_gates, NormOrder::Runs { .. })
        && rules.attention.tile_keys == PAGE_TOKENS
        && rules.attention.span_keys.is_multiple_of(PAGE_TOKENS)
        && matches!(rules.sampler.runs, RunTotal::Tree(_))
}

impl Backend for Twin {
    fn describe(&self) -> String {
        let threads = self.threads.current_num_threads();
        format!("the CPU twin of {} ({threads} thread{})", self.id, if threads == 1 { "" } else { "s" })
    }

    fn arithmetic(&self) -> String {
        self.id.clone()
    }

    fn rules(&self) -> Option<Arithmetic> {
        Some(self.arithmetic)
    }

    fn free_memory(&self) -> Result<usize> {
        verbatim_host::free_memory()
            .ok_or_else(|| Error::Unsupported("this system does not say how much memory it has".to_owned()))
    }

    fn measure_ceilings(&self) -> Result<Ceilings> {
        Err(Error::Unsupported("measuring a twin's ceilings".to_owned()))
    }

    /// No weights are held: each step reads them again, which costs little beside multiplying many rows by them.
    fn footprint(&self, program: &Program, limits: &Limits) -> Result<Footprint> {
        Ok(Footprint {
            weights: 0,
            scratch: program.passes().map(|pass| interpreter::scratch_bytes(pass, limits)).fold(0, usize::max)
                + program.sheet_bytes(limits),
            page: State::page_bytes(program),
            slot: State::slot_bytes(program, limits) + program.history_bytes(limits),
        })
    }

    fn load(&self, program: &Program, limits: &Limits, pools: &Pools, progress: Progress) -> Result<Box<dyn Executor>> {
        progress(program.matrices().into_iter().map(Matrix::stored_bytes).sum());
        let executor =
            TwinExecutor::new(self.arithmetic, self.threads.clone(), program.clone(), *limits, pools.clone());
        Ok(NgramReader::around(executor, program, limits, pools))
    }
}
