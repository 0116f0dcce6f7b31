//! What a device must provide.

use serde::{Deserialize, Serialize};

use crate::{Adapter, AdapterId, Arithmetic, Error, PageId, Program, Result, SlotId, Step, StepOutput};

/// How many steps may be submitted and not yet collected: one running, and the next one ready behind it.
pub const STEPS_IN_FLIGHT: usize = 2;

/// The largest step that an executor must run. Limits size buffers; they never change a bit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub rows: usize,
    pub picks: usize,
    pub segments: usize,
    /// Most tentative rows in one segment.
    pub tentative: usize,
    /// Positions are below this.
    pub context: usize,
}

/// How much stream state an executor holds. The caller decides who uses each page and slot.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pools {
    /// For each of the program's page groups.
    pub pages: Vec<usize>,
    pub slots: usize,
}

/// The device memory that a program takes, in bytes. Only the back end computes sizes of state.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Footprint {
    pub weights: usize,
    /// Activations, logits and everything else that depends only on the limits.
    pub scratch: usize,
    /// One page, for each page group.
    pub page: Vec<usize>,
    pub slot: usize,
}

impl Footprint {
    pub fn total(&self, pools: &Pools) -> usize {
        let pages: usize = self.page.iter().zip(&pools.pages).map(|(bytes, count)| bytes * count).sum();
        self.weights + self.scratch + pages + self.slot * pools.slots
    }
}

/// A page in every cache of a group, or a slot with its journal: what a [`Transfer`](crate::Transfer) copies.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum StateUnit {
    Page { group: usize, page: PageId },
    Slot(SlotId),
}

impl StateUnit {
    /// Checks that the unit is inside its pool.
    pub fn check(self, pools: &Pools) -> Result<()> {
        let (index, pool) = match self {
            Self::Page { group, page } => (page, pools.pages.get(group).copied().unwrap_or(0)),
            Self::Slot(slot) => (slot, pools.slots),
        };
        if (index as usize) < pool { Ok(()) } else { Err(Error::InvalidStep(format!("{self:?} in a pool of {pool}"))) }
    }
}

/// The device's measured limits, against which speed is reported.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Ceilings {
    /// Of a kernel that only reads memory.
    pub bytes_per_second: f64,
    /// Of a kernel that only multiplies and adds floats, counting each as one operation.
    pub operations_per_second: f64,
}

/// How many rows a step needs to keep a device busy. Defaults that change only speed follow from it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Saturation {
    /// A few rows already cost more than one, as on a CPU.
    FewRows,
    /// Dozens of rows cost little more than one, as on a GPU.
    HundredsOfRows,
}

/// Told each time some more of the matrices' [`stored_bytes`](crate::Matrix::stored_bytes) are loaded, from any thread.
pub type Progress<'a> = &'a (dyn Fn(usize) + Sync);

pub trait Backend: Send + Sync {
    /// The device, for people.
    fn describe(&self) -> String;

    /// Names the rounding and the sum orders. Back ends with equal ids give equal bits.
    fn arithmetic(&self) -> String;

    /// The rules behind that id. A stand-in that runs no kernels has none.
    fn rules(&self) -> Option<Arithmetic> {
        None
    }

    fn saturation(&self) -> Saturation {
        Saturation::FewRows
    }

    /// Bytes that can still be allocated on the device.
    fn free_memory(&self) -> Result<usize>;

    /// Takes about a second.
    fn measure_ceilings(&self) -> Result<Ceilings>;

    /// What [`load`](Self::load) would take, without reading a matrix. Fails if the program is not supported.
    fn footprint(&self, program: &Program, limits: &Limits) -> Result<Footprint>;

    /// The most pages and slots that one executor can hold however much memory there is, if the device has such a limit.
    fn largest_pools(&self, _program: &Program, _limits: &Limits) -> Option<Pools> {
        None
    }

    fn load(&self, program: &Program, limits: &Limits, pools: &Pools, progress: Progress) -> Result<Box<dyn Executor>>;
}

/// What an executor gives up of its device's memory while it runs no steps.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Release {
    /// Its pages, slots and scratch.
    State,
    /// Its weights too, which wait in the host's memory.
    StateAndWeights,
}

/// A loaded program and its pools. Steps run in the order submitted.
pub trait Executor: Send {
    /// Starts a step, and may return before it ends. At most [`STEPS_IN_FLIGHT`] may be waiting to be collected.
    fn submit(&mut self, step: &Step) -> Result<()>;

    /// As `submit`, for the program's [`DraftPass`](crate::DraftPass), against which the step is checked. A pick has the
    /// noise of the position `ahead` of its row's, where the target's have that of the next.
    fn submit_draft(&mut self, _step: &Step, _ahead: usize) -> Result<()> {
        Err(Error::Unsupported("draft networks on this back end".to_owned()))
    }

    /// As `submit`, for the one of the program's [`passes`](Program::passes) that has this index.
    fn submit_pass(&mut self, _pass: usize, _step: &Step) -> Result<()> {
        Err(Error::Unsupported("vision towers on this back end".to_owned()))
    }

    /// Waits for the oldest submitted step, and returns the outcomes of each of its segments.
    fn collect(&mut self) -> Result<StepOutput>;

    /// The raw logits `[picks, vocabulary]` of the last step submitted. For checks: serving needs only picks.
    /// After a tower's pass, the output of all of the step's rows.
    fn logits(&mut self) -> Result<Vec<f32>>;

    /// The same numbers, into memory that the caller has ready. Another length is an error.
    fn read_logits(&mut self, into: &mut [f32]) -> Result<()> {
        let logits = self.logits()?;
        if logits.len() != into.len() {
            return Err(Error::InvalidStep(format!("{} logits are read into room for {}", logits.len(), into.len())));
        }
        into.copy_from_slice(&logits);
        Ok(())
    }

    /// A unit's bytes, as they are after every submitted step. Their layout belongs to the
    /// [`arithmetic`](Backend::arithmetic), and depends besides only on the program and [`Limits::tentative`].
    fn save(&mut self, _unit: StateUnit) -> Result<Vec<u8>> {
        Err(Error::Unsupported("saving state on this back end".to_owned()))
    }

    /// Overwrites a unit with what [`save`](Self::save) gave, after every submitted step. Another length is an error.
    fn restore(&mut self, _unit: StateUnit, _bytes: &[u8]) -> Result<()> {
        Err(Error::Unsupported("restoring state on this back end".to_owned()))
    }

    /// Loads an adapter for later segments to name, or with `None` frees it, after every submitted step. The program
    /// must [take adapters](Program::with_adapters). A failure changes nothing.
    fn set_adapter(&mut self, _id: AdapterId, _adapter: Option<&Adapter>) -> Result<()> {
        Err(Error::Unsupported("adapters on this back end".to_owned()))
    }

    /// Frees as much of this as the back end can, with no step in flight. All state and adapters count as lost, and no
    /// step may follow until [`reclaim`](Self::reclaim). It may be called again, to release more.
    fn release(&mut self, _what: Release) -> Result<()> {
        Ok(())
    }

    /// Takes another program's weights after a [`release`](Self::release). They are loaded beside the old ones, which a
    /// failure leaves as they were. Where that is unsupported or takes too much memory, the caller loads afresh.
    fn replace_weights(&mut self, _program: &Program, _progress: Progress) -> Result<()> {
        Err(Error::Unsupported("replacing weights on this back end".to_owned()))
    }

    /// Ends a [`release`](Self::release). `pools` are those of the load, unless the weights were replaced. After a
    /// failure it may be tried again.
    fn reclaim(&mut self, _pools: &Pools) -> Result<()> {
        Ok(())
    }

    /// Whether `submit` returns while the step runs, so that submitting a step ahead hides the host's time.
    fn runs_ahead(&self) -> bool;

    /// Runs a step when none is in flight.
    fn run(&mut self, step: &Step) -> Result<StepOutput> {
        self.submit(step)?;
        self.collect()
    }
}
