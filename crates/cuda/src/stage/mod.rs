//! Stages: one or more fused ops, and the kernel launches that they take for each shape of step.
//!
//! A stage's constructor reserves its memory. After that it only answers [`Stage::launches`]. Whatever it chooses there
//! may change speed and never a bit: the order of every sum comes from the node's stamp.

pub mod attention;
pub mod convolution;
pub mod fp8;
pub mod gates;
pub mod heads;
pub mod indexer;
pub mod inputs;
pub mod mixture;
pub mod product;
pub mod recurrence;
pub mod rowwise;
pub mod sample;
pub mod share;
pub mod wide_norm;

use verbatim_program::RowSet;

use crate::kernel::argument::{Argument, Location, Pointer};
use crate::kernel::constants::{WARP, WARPGROUP};
use crate::kernel::entries::{Arguments, KernelEntry};
use crate::kernel::source::{Defines, Kernel};
use crate::shape::StepShape;
use crate::spec::GpuSpec;

/// The dynamic shared memory that a kernel takes beyond its tiles: room to align them, and their barriers.
pub const SHARED_OVERHEAD: usize = 1024 + 320;

pub trait Stage: Send + Sync {
    /// The rows that it computes. It is skipped in a step that has none of them.
    fn rows(&self) -> RowSet;

    fn launches(&self, context: &LaunchContext) -> Vec<Launch>;

    /// What the ranks send each other after the stage's launches.
    fn exchange(&self, _shape: &StepShape) -> Option<AllGather> {
        None
    }

    /// The weights that the stage is sure to stream, for an earlier one to fetch ahead.
    fn weight_runs(&self) -> Option<WeightRuns> {
        None
    }
}

/// What a stage's launches may depend on.
#[derive(Clone, Copy)]
pub struct LaunchContext<'a> {
    pub shape: &'a StepShape,
    pub gpu: &'a GpuSpec,
    /// The weights of the next stage that has any.
    pub upcoming: Option<WeightRuns>,
}

/// `count` neighbouring runs of packed weights, of `bytes` each, that are read side by side from their starts.
#[derive(Debug, Clone, Copy)]
pub struct WeightRuns {
    pub first: Pointer<u8>,
    pub count: usize,
    pub bytes: usize,
}

/// One run of one kernel, with its memory named and not yet given addresses.
#[derive(Debug, Clone)]
pub struct Launch {
    /// For profiles.
    pub label: String,
    pub kernel: Kernel,
    pub grid: Grid,
    /// The kernel's own, which follow the step and the trace.
    pub arguments: Vec<Argument>,
}

/// Every rank sends a *parcel* of `bytes`, and receives them all, in order of rank.
#[derive(Debug, Clone, Copy)]
pub struct AllGather {
    pub sent: Location,
    pub received: Location,
    pub bytes: usize,
}

/// One thing that a step puts on its stream.
#[derive(Debug, Clone)]
pub enum Command {
    Launch(Launch),
    AllGather(AllGather),
}

/// A launch's blocks, and what each of them has.
#[derive(Debug, Clone, Copy)]
pub struct Grid {
    pub blocks: [usize; 2],
    pub threads: usize,
    /// Dynamic shared memory.
    pub shared_bytes: usize,
}

impl Grid {
    /// A grid with no dynamic shared memory.
    pub fn new(blocks: [usize; 2], threads: usize) -> Self {
        Self { blocks, threads, shared_bytes: 0 }
    }
}

impl Launch {
    /// A launch that is labelled with its kernel's name.
    pub fn new<A: Arguments>(entry: KernelEntry<A>, defines: &Defines, grid: Grid, arguments: A) -> Self {
        let kernel = defines.kernel(entry.file, "", entry.name);
        Self { label: entry.name.to_owned(), kernel, grid, arguments: arguments.into_list() }
    }
}

/// The threads of a block that has consumer warpgroups, which compute, and up to four producer warps, which copy.
pub struct WarpRoles {
    pub threads: usize,
    /// The registers that each consumer thread has once a whole producer warpgroup has given up its own.
    /// With 0, every thread keeps an even share.
    pub shifted_registers: usize,
    /// The threads that the compiler is told of, which limits each one's registers.
    bound: usize,
}

impl WarpRoles {
    /// A processor's 64K registers over a warpgroup's threads. A quarter of them serves every fourth warp, so a
    /// producer warp costs as much as a warpgroup.
    const REGISTERS: usize = (64 << 10) / WARPGROUP;
    /// What a producer keeps; see `become_producer` in `kernels/ring.cuh`.
    const PRODUCER_REGISTERS: usize = 40;
    const MOST_REGISTERS: usize = 256;

    /// `wanted_registers` is what a consumer thread needs so as not to spill.
    pub fn new(gpu: &GpuSpec, warpgroups: usize, producers: usize, wanted_registers: usize) -> Self {
        Self::within(Self::REGISTERS, gpu, warpgroups, producers, wanted_registers).0
    }

    /// The same, but leaving `spare` registers to each thread of another block's warpgroup, if there are enough.
    pub fn leaving(spare: usize, gpu: &GpuSpec, warpgroups: usize, producers: usize, wanted_registers: usize) -> Self {
        match Self::within(Self::REGISTERS - spare, gpu, warpgroups, producers, wanted_registers) {
            (roles, registers) if registers >= wanted_registers => roles,
            _ => Self::new(gpu, warpgroups, producers, wanted_registers),
        }
    }

    /// For warpgroups that have `total` registers between them. It also gives those of a consumer thread.
    fn within(total: usize, gpu: &GpuSpec, warpgroups: usize, producers: usize, wanted: usize) -> (Self, usize) {
        // Registers are handed out in eights.
        let round_down = |registers: usize| registers / 8 * 8;
        let with_producers = warpgroups + 1;
        // The bound is a count of warpgroups, so only these shares can be had.
        let share_under = |bounding: usize| round_down(Self::REGISTERS / bounding);
        let mut bounding = with_producers;
        while share_under(bounding) * with_producers > total {
            bounding += 1;
        }
        let even_share = share_under(bounding);
        let bound = |threads| if bounding == with_producers { threads } else { bounding * WARPGROUP };
        if !gpu.hopper || wanted <= even_share {
            let threads = warpgroups * WARPGROUP + producers * WARP;
            return (Self { threads, shifted_registers: 0, bound: bound(threads) }, even_share);
        }
        let shifted_registers = round_down((even_share * with_producers - Self::PRODUCER_REGISTERS) / warpgroups);
        let shifted_registers = shifted_registers.min(Self::MOST_REGISTERS);
        let threads = with_producers * WARPGROUP;
        (Self { threads, shifted_registers, bound: bound(threads) }, shifted_registers)
    }

    /// Adds what `kernels/ring.cuh` and a kernel's launch bounds need.
    pub fn define(&self, defines: Defines) -> Defines {
        defines.with("THREADS", self.bound).with("SHIFT_REGISTERS", self.shifted_registers)
    }
}
