//! What a device must provide.

use crate::{Outcome, Program, Result, Step};

/// How many steps may be submitted and not yet collected: one running, and the next one ready behind it.
pub const STEPS_IN_FLIGHT: usize = 2;

/// The largest step that an executor must run. Limits size buffers; they never change a bit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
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
#[derive(Debug, Clone, Default, PartialEq, Eq)]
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

/// The device's measured limits, against which speed is reported.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Ceilings {
    /// Of a kernel that only reads memory.
    pub bytes_per_second: f64,
    /// Of a kernel that only multiplies and adds floats, counting each as one operation.
    pub operations_per_second: f64,
}

/// Told each time some more of the matrices' [`stored_bytes`](crate::Matrix::stored_bytes) are loaded, from any thread.
pub type Progress<'a> = &'a (dyn Fn(usize) + Sync);

pub trait Backend: Send + Sync {
    /// The device, for people.
    fn describe(&self) -> String;

    /// Names the rounding and the sum orders. Back ends with equal ids give equal bits.
    fn arithmetic(&self) -> String;

    /// Bytes that can still be allocated on the device.
    fn free_memory(&self) -> Result<usize>;

    /// Takes about a second.
    fn measure_ceilings(&self) -> Result<Ceilings>;

    /// What [`load`](Self::load) would take, without reading a matrix. Fails if the program is not supported.
    fn footprint(&self, program: &Program, limits: &Limits) -> Result<Footprint>;

    fn load(&self, program: &Program, limits: &Limits, pools: &Pools, progress: Progress) -> Result<Box<dyn Executor>>;
}

/// A loaded program and its pools. Steps run in the order submitted.
pub trait Executor: Send {
    /// Starts a step, and may return before it ends. At most [`STEPS_IN_FLIGHT`] may be waiting to be collected.
    fn submit(&mut self, step: &Step) -> Result<()>;

    /// Waits for the oldest submitted step, and returns an outcome for each of its picks, in order.
    fn collect(&mut self) -> Result<Vec<Outcome>>;

    /// The raw logits `[picks, vocabulary]` of the last step submitted. For checks: serving needs only picks.
    fn logits(&mut self) -> Result<Vec<f32>>;

    /// Whether `submit` returns while the step runs, so that submitting a step ahead hides the host's time.
    fn runs_ahead(&self) -> bool;

    /// Runs a step when none is in flight.
    fn run(&mut self, step: &Step) -> Result<Vec<Outcome>> {
        self.submit(step)?;
        self.collect()
    }
}
