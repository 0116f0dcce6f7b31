//! A program as the CPU runs it: a list of kernels over placed buffers and packed matrices.

use std::ops::Range;
use std::sync::Arc;

use verbatim_program::{
    Activation, Attend, AttendChosen, CacheId, Choose, Conv, GateClamp, Gates, Matrix, Mix, Partition, Pool, Program,
    Recur, Rotary, Route, RowSet, Sight, Value, Vector, VisionOp,
};

use crate::kernels::quantise::BlockKind;
use crate::memory::Shape;
use crate::panels::Panels;

pub struct Plan {
    pub target: Pass,
    pub draft: Option<Pass>,
    /// A tower's passes after `target`, which is its first.
    pub later: Vec<Pass>,
    /// The passes never run at once, so they place their buffers in the same scratch.
    pub scratch_bytes: usize,
    pub matrices: Vec<(Matrix, Panels)>,
    pub weight_bytes: usize,
}

pub struct Pass {
    pub program: Program,
    pub kernels: Vec<Kernel>,
    /// By [`Value`]: first the program's nodes, of which those fused away have no rows, then the kernels' own buffers.
    pub buffers: Vec<Buffer>,
    /// The selector's predecessors and successors.
    pub codebooks: Option<[Panels; 2]>,
}

#[derive(Clone, Copy, Default)]
pub struct Buffer {
    pub offset: usize,
    pub shape: Shape,
}

/// Threads meet only between kernels, and between the few phases of attention and of experts. The buffers that one
/// kernel uses never overlap.
pub enum Kernel {
    /// Takes each row through all the stages while it is in cache.
    Rows {
        rows: RowSet,
        stages: Vec<Stage>,
    },
    /// Products that do not depend on each other.
    Products {
        rows: RowSet,
        products: Vec<Product>,
    },
    /// The first product of each row's adapter, for some linear nodes of one input.
    Shrink {
        input: Value,
        changes: Vec<Change>,
    },
    Attend {
        attend: Attend,
        sight: Sight,
        spans: Value,
        output: Value,
    },
    Choose {
        choose: Choose,
        output: Value,
    },
    AttendChosen {
        attend: AttendChosen,
        output: Value,
    },
    Gates {
        rows: RowSet,
        gates: Gates,
        output: Value,
    },
    /// `fresh` is the keys and the values. A cache that holds only one of them ignores the other.
    Store {
        fresh: [Value; 2],
        cache: CacheId,
    },
    SegmentConv {
        input: Value,
        dynamic: Value,
        base: Vector,
        output: Value,
    },
    /// `by_tap` is the weight as `[taps, channels]`.
    Conv {
        conv: Conv,
        by_tap: Vec<f32>,
        output: Value,
    },
    Recur {
        recur: Recur,
        output: Value,
    },
    Experts {
        rows: RowSet,
        mixture: Mixture,
    },
    Share {
        rows: RowSet,
        sharing: Sharing,
        output: Value,
    },
}

/// The [`ShareOp`](verbatim_program::ShareOp) of the same name.
pub enum Sharing {
    Gather { input: Value, columns: Partition, mailbox: Mailbox },
    Take { input: Value, runs: Arc<[Range<usize>]> },
    Embed { table: Panels, tokens: Partition, mailbox: Mailbox },
}

/// The buffers of one exchange, of one row each: this rank's parcel, and those of all the ranks.
pub struct Mailbox {
    pub ranks: usize,
    pub sent: Value,
    pub received: Value,
}

pub struct Stage {
    pub work: Work,
    pub output: Value,
}

/// What a stage does to one row. Most are the op of the same name.
pub enum Work {
    Norm {
        input: Value,
        group: usize,
        epsilon: f32,
        weight: Option<Vector>,
    },
    Activate {
        input: Value,
        function: Activation,
    },
    Add {
        left: Value,
        right: Value,
    },
    Mul {
        left: Value,
        right: Value,
    },
    Scale {
        input: Value,
        factors: Vector,
    },
    Columns {
        input: Value,
        start: usize,
    },
    Reorder {
        input: Value,
        order: Arc<[u32]>,
    },
    Shift {
        input: Value,
        offsets: Vector,
    },
    GroupSum {
        input: Value,
        group: usize,
    },
    /// Runs of one width side by side, each from a buffer and a column of it.
    Join(Vec<(Value, usize)>),
    Mix(Mix),
    Pool(Pool),
    /// The rows of n-grams that came with the step.
    Supplied,
    Vision(VisionOp),
    Route(Route),
    SelectRows {
        input: Value,
    },
    Carried,
    Spread {
        input: Value,
        tokens: Arc<[u32]>,
    },
    Embed(Panels),
    /// The cosines and then the sines of the row's position, for every layer that rotates alike.
    Angles(Arc<Rotary>),
    Rope {
        input: Value,
        angles: Value,
        head_width: usize,
    },
    Quantise {
        input: Value,
        kind: BlockKind,
    },
}

/// `activation(main + bias) * times + residual`, each step rounded as the op that it stands for.
pub struct Product {
    pub main: Factor,
    pub bias: Option<Vector>,
    pub activation: Option<Activation>,
    pub times: Option<Partner>,
    pub residual: Option<Value>,
    pub output: Value,
}

/// The product that a gate multiplies.
pub struct Partner {
    pub factor: Factor,
    pub bias: Option<Vector>,
    /// Limits the gate too.
    pub clamp: Option<GateClamp>,
}

/// A matrix, and its input in the form that it multiplies.
#[derive(Clone, Copy)]
pub struct Factor {
    pub panels: Panels,
    pub input: Value,
    /// Present if the program takes adapters. What they add follows the bias.
    pub change: Option<Change>,
}

/// A linear node that adapters may change.
#[derive(Clone, Copy)]
pub struct Change {
    pub node: Value,
    pub rows: RowSet,
    /// Holds each row's `down * input`.
    pub shrunk: Value,
}

/// Between its products, a mixture has a row for each choice of an expert by a row, grouped by expert.
pub struct Mixture {
    pub routes: Value,
    pub active: usize,
    /// For each expert, into its hidden rows.
    pub inward: Vec<Product>,
    /// Rounds the hidden rows, if the outward matrices take blocks.
    pub between: Option<Stage>,
    pub outward: Vec<Product>,
    /// In a rank's share, the inward products make only some hidden columns. This gathers them all into its buffer.
    pub gathering: Option<(Sharing, Value)>,
    pub output: Value,
}
