//! Stages: one or more fused ops, and the kernel launches that they take for each shape of step.

pub mod attention;
pub mod folded;
pub mod inputs;
pub mod mixture;
pub mod product;
pub mod rowwise;
pub mod sample;

use verbatim_program::RowSet;

use crate::plan::BufferId;
use crate::shape::Shape;
use crate::source::Kernel;
use crate::target::Target;

pub const WARP: usize = 32;
pub const WARPGROUP: usize = 128;
/// Dynamic shared memory beyond a kernel's tiles: room to align them, and their barriers.
pub const SHARED_OVERHEAD: usize = 1024 + 256;

pub trait Stage: Send + Sync {
    /// The stage is skipped in a step that has none of these rows.
    fn rows(&self) -> RowSet;

    fn launches(&self, setting: &Setting) -> Vec<Launch>;

    /// The weights that the stage is sure to stream, for an earlier one to fetch ahead.
    fn weight_runs(&self) -> Option<WeightRuns> {
        None
    }
}

pub struct Setting<'a> {
    pub shape: &'a Shape,
    pub target: &'a Target,
    /// Of the next stage that has any.
    pub upcoming: Option<WeightRuns>,
}

/// Runs of packed weights that are read side by side, each from its start.
#[derive(Debug, Clone, Copy, Default)]
pub struct WeightRuns {
    pub offset: usize,
    pub count: usize,
    pub bytes: usize,
}

#[derive(Debug, Clone)]
pub struct Launch {
    /// For profiles.
    pub label: String,
    pub kernel: Kernel,
    pub grid: [usize; 2],
    pub threads: usize,
    pub shared_bytes: usize,
    /// Those after the step and the trace, which every kernel takes.
    pub arguments: Vec<Argument>,
}

#[derive(Debug, Clone, Copy)]
pub enum Argument {
    Value(u64),
    /// The address of a byte in a region.
    At(Region, usize),
}

#[derive(Debug, Clone, Copy)]
pub enum Region {
    Weights,
    Scratch(BufferId),
    Pages {
        group: usize,
    },
    Slots,
    /// The tokens that the last step picked.
    PickedTokens,
    /// The row that the last step carried for each pick.
    Carried,
}

impl From<usize> for Argument {
    fn from(value: usize) -> Self {
        Self::Value(value as u64)
    }
}

impl From<f32> for Argument {
    fn from(value: f32) -> Self {
        Self::Value(value.to_bits().into())
    }
}

impl From<RowSet> for Argument {
    /// A kernel's `picked` flag.
    fn from(rows: RowSet) -> Self {
        Self::Value((rows == RowSet::Picked).into())
    }
}

impl From<BufferId> for Argument {
    fn from(buffer: BufferId) -> Self {
        Self::At(Region::Scratch(buffer), 0)
    }
}

macro_rules! arguments {
    ($($argument:expr),* $(,)?) => { vec![$($crate::stage::Argument::from($argument)),*] };
}
pub(crate) use arguments;

/// A block of consumer warpgroups and up to two producer warps.
pub struct Roles {
    pub threads: usize,
    /// Registers for each consumer thread, taken from a whole producer warpgroup; 0 leaves the even share.
    pub shifted_registers: usize,
}

impl Roles {
    /// A quarter of the 64K registers serves every fourth warp, so a producer warp costs as much as a warpgroup.
    pub fn new(target: &Target, warpgroups: usize, wanted_registers: usize) -> Self {
        const PER_LANE: usize = 512;
        const PRODUCER: usize = 40;
        let even_share = PER_LANE / (warpgroups + 1) / 8 * 8;
        if !target.hopper || wanted_registers <= even_share {
            return Self { threads: warpgroups * WARPGROUP + 2 * WARP, shifted_registers: 0 };
        }
        let shifted_registers = (even_share * (warpgroups + 1) - PRODUCER) / warpgroups / 8 * 8;
        Self { threads: (warpgroups + 1) * WARPGROUP, shifted_registers }
    }
}
