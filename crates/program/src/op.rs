//! The ops. Each maps rows to rows; only [`Attend`], [`Conv`], [`Recur`], [`Ngram`] and [`SparseOp`] look at a stream's
//! earlier rows.
//!
//! The comments give exact mathematics. Rounding belongs to the back end, except that caches hold bf16 and folded
//! state f32. Add an op for new mathematics, never for speed: back ends fuse.

use std::sync::Arc;

use crate::{BranchOp, DraftOp, LastKey, Matrix, Ngram, Places, ShareOp, Sight, SparseOp, Vector, VisionOp};

/// For `x >= 0`, `erfc(x / sqrt(2)) / 2` is within 1e-7 of `t * p(t) * exp(-x^2 / 2)`, where `t = 1 / (1 + ERFC_SLOPE * x)`
/// and `p` has these coefficients, highest power first (Abramowitz and Stegun, 7.1.26). Every arithmetic takes them.
pub const ERFC_SERIES: [f32; 5] = [0.530_702_7, -0.726_576, 0.710_706_9, -0.142_248_37, 0.127_414_8];
pub const ERFC_SLOPE: f32 = 0.231_641_9;

/// The output of the node with this index: one row of numbers for each of the node's rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(pub usize);

/// An index into [`Program::caches`](crate::Program::caches).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct CacheId(pub usize);

/// An index into [`Program::folds`](crate::Program::folds).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct FoldId(pub usize);

#[derive(Debug, Clone)]
pub enum Op {
    /// The table's row for the row's token.
    Embed {
        table: Matrix,
    },
    /// `x / sqrt(mean(x^2) + epsilon) * weight` over each run of `group` columns. The weight is as long as a group,
    /// and then shared, or as the row.
    Norm {
        input: Value,
        group: usize,
        epsilon: f32,
        weight: Option<Vector>,
    },
    /// `weight * x + bias`.
    Linear {
        input: Value,
        weight: Matrix,
        bias: Option<Vector>,
    },
    /// Cuts the input's columns and the matrix's rows into `heads` runs each, and multiplies each pair.
    HeadLinear {
        input: Value,
        weight: Matrix,
        heads: usize,
    },
    /// Each column becomes the sum of its run of `group` columns.
    GroupSum {
        input: Value,
        group: usize,
    },
    Activate {
        input: Value,
        function: Activation,
    },
    Add {
        left: Value,
        right: Value,
    },
    /// Column by column; a `right` of width 1 multiplies every column.
    Mul {
        left: Value,
        right: Value,
    },
    /// Times constants: one for all columns, or one for each.
    Scale {
        input: Value,
        factors: Vector,
    },
    /// Plus constants: one for all columns, or one for each.
    Shift {
        input: Value,
        offsets: Vector,
    },
    /// The input's columns from `start`, as many as the node is wide.
    Columns {
        input: Value,
        start: usize,
    },
    /// Column `j` is the input's column `order[j]`; see [`Matrix::with_input_order`].
    Reorder {
        input: Value,
        order: Arc<[u32]>,
    },
    /// Rotates each head by the row's position.
    Rope {
        input: Value,
        rotary: Arc<Rotary>,
    },
    Attend(Attend),
    Conv(Conv),
    Recur(Recur),
    Route(Route),
    Experts(Experts),
    Ngram(Ngram),
    Branch(BranchOp),
    Sparse(SparseOp),
    Draft(DraftOp),
    Share(ShareOp),
    Vision(VisionOp),
    /// Keeps the rows that want a pick. Only [`Builder::finish`](crate::Builder::finish) adds it.
    SelectRows {
        input: Value,
    },
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Activation {
    /// `x * sigmoid(x)`.
    Silu,
    /// `x * sigmoid(slope * x)`.
    Swish {
        slope: f32,
    },
    /// `x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3)))`.
    GeluTanh,
    /// `x / 2 * (1 + erf(x / sqrt(2)))`.
    GeluErf,
    Sigmoid,
    /// `max(x, 0)^2`; NaN stays NaN.
    ReluSquared,
    /// `ln(1 + e^x)`.
    Softplus,
    /// `cap * tanh(x / cap)`.
    SoftCap(f32),
    /// `sign(x) * sqrt(max(|x|, floor))` for this floor, where zero has the sign 0; NaN stays NaN.
    SignedRoot(f32),
    /// Either bound may be infinite; NaN stays NaN.
    Clamp {
        low: f32,
        high: f32,
    },
}

/// Split-half rotation. With `n` frequencies, element `i < n` of a head pairs with `i + n`, and elements from `2 * n`
/// on pass through. The angle is the **f32** product `position * frequencies[i]`, as publishers compute it.
#[derive(Debug, Clone, PartialEq)]
pub struct Rotary {
    pub head_width: usize,
    pub frequencies: Vec<f32>,
    /// Multiplies the cosine and the sine (YaRN's attention factor).
    pub magnitude: f32,
    /// Taken from the position first, down to 0. A key that is pooled from a block turns by the block's first position.
    pub lag: usize,
    /// Multiplies `magnitude`.
    pub growth: Option<Growth>,
    /// For each frequency, which of the position's three [`Places`] stands for the position. If empty, none does.
    pub axes: Vec<u8>,
}

/// A factor that changes in steps along the positions: `factors[position / period]`, and the last from there on.
#[derive(Debug, Clone, PartialEq)]
pub struct Growth {
    pub period: usize,
    pub factors: Vec<f32>,
}

/// Causal `softmax(scale * q . k) * v`. Query head `h` reads cache head `h / (query heads / cache heads)`.
#[derive(Debug, Clone)]
pub struct Attend {
    pub query: Value,
    /// The keys and values of the step's rows, stored first. `None` reads what an earlier op stored in this cache.
    pub fresh: Option<(Value, Value)>,
    pub cache: CacheId,
    pub scale: f32,
    /// For each query head, one more score in its softmax. It is not scaled, and its value is zero.
    pub sinks: Option<Vector>,
    /// Whether a picture's rows also see its later ones; see [`Imagery::two_way`](crate::Imagery::two_way).
    pub is_two_way: bool,
}

/// Causal depthwise convolution: `bias[c] + sum_j weight[c * taps + j] * x[t - (taps - 1) + j, c]`.
/// Rows before position 0 are zero.
#[derive(Debug, Clone)]
pub struct Conv {
    pub input: Value,
    pub taps: usize,
    pub weight: Vector,
    pub bias: Option<Vector>,
    pub fold: FoldId,
}

/// A linear recurrence with a state `S[key, value]` for each value head, zero before position 0. For each row:
/// `S *= exp(log_decay)`, then `S += key (x) (strength * update)`, and the output is `S^T query`.
///
/// Value head `j` uses the query and key of head `j / (value heads / key heads)`. `strength` has one column for each
/// value head. So has `log_decay`, or else one for each key column of each value head, which decays that row of `S`.
#[derive(Debug, Clone)]
pub struct Recur {
    pub rule: RecurRule,
    pub query: Value,
    pub key: Value,
    pub value: Value,
    pub log_decay: Value,
    pub strength: Value,
    pub fold: FoldId,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RecurRule {
    /// Gated DeltaNet: `update = value - S^T key`, with the decayed `S`.
    Delta,
    /// Mamba-2: `update = value`. Its B is the key, C the query and its step size the strength.
    Additive,
}

/// A weight for each expert: zero except for the `active` experts with the largest `score + selection_bias`, ties to
/// the lower expert. A chosen expert gets its score, over the sum of the chosen scores if `normalise`, times
/// [`scale_of`](Self::scale_of) it. A row with a non-finite logit gives NaN to the first `active` experts.
#[derive(Debug, Clone)]
pub struct Route {
    pub logits: Value,
    pub active: usize,
    pub score: RouteScore,
    pub selection_bias: Option<Vector>,
    pub normalise: bool,
    pub scale: f32,
    /// A further factor for each expert.
    pub expert_scales: Option<Vector>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RouteScore {
    Softmax,
    Sigmoid,
}

/// `sum_e routes[e] * down_e(hidden_e)`, in ascending order over the experts whose route is not zero, where `hidden_e`
/// is `activation(gate_e x) * up_e x`, or `activation(up_e x)` with no gates.
/// All matrices of one list have one shape and one format. In a rank's share, `down` may have only some of its rows.
#[derive(Debug, Clone)]
pub struct Experts {
    pub input: Value,
    /// The output of a [`Route`] with the same `active`.
    pub routes: Value,
    pub active: usize,
    pub activation: Activation,
    pub gate: Option<Vec<Matrix>>,
    pub up: Vec<Matrix>,
    pub down: Vec<Matrix>,
    /// One for each expert. Only gated experts have biases or a clamp.
    pub biases: Option<Vec<ExpertBiases>>,
    pub clamp: Option<GateClamp>,
}

/// What one expert adds to each of its products.
#[derive(Debug, Clone)]
pub struct ExpertBiases {
    pub gate: Vector,
    pub up: Vector,
    pub down: Vector,
}

/// Makes a gated unit `activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)`. NaN stays NaN.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct GateClamp {
    pub limit: f32,
    pub up_offset: f32,
}

impl GateClamp {
    /// What the gate goes through before its activation.
    pub fn of_gate(self) -> Activation {
        Activation::Clamp { low: f32::NEG_INFINITY, high: self.limit }
    }

    /// What the other factor goes through before `up_offset` is added.
    pub fn of_up(self) -> Activation {
        Activation::Clamp { low: -self.limit, high: self.limit }
    }
}

impl Rotary {
    /// One that turns by the position alone.
    pub fn new(head_width: usize, frequencies: Vec<f32>) -> Self {
        Self { head_width, frequencies, magnitude: 1.0, lag: 0, growth: None, axes: Vec::new() }
    }

    /// The angle of each pair at `position`.
    pub fn angles(&self, position: usize, places: &Places) -> impl Iterator<Item = f32> {
        let position = position.saturating_sub(self.lag);
        let place = if self.axes.is_empty() { [position; 3] } else { places.at(position) };
        let axes = self.axes.iter().copied().chain(std::iter::repeat(0));
        self.frequencies.iter().zip(axes).map(move |(frequency, axis)| place[usize::from(axis)] as f32 * frequency)
    }

    /// What multiplies the cosines and the sines at `position`.
    pub fn magnitude_at(&self, position: usize) -> f32 {
        let Some(Growth { period, factors }) = &self.growth else { return self.magnitude };
        self.magnitude * factors[(position / period).min(factors.len() - 1)]
    }
}

impl Route {
    pub fn scale_of(&self, expert: usize) -> f32 {
        self.expert_scales.as_ref().map_or(self.scale, |scales| self.scale * scales[expert])
    }
}

impl Attend {
    /// Causal attention with no sinks, over keys that are in the cache.
    pub fn new(query: Value, cache: CacheId, scale: f32) -> Self {
        Self { query, fresh: None, cache, scale, sinks: None, is_two_way: false }
    }

    /// The keys that it sees as an [`Op::Attend`].
    pub fn sight(&self) -> Sight {
        Sight { first: 0, last: if self.is_two_way { LastKey::PictureEnd } else { LastKey::Own } }
    }

    pub(crate) fn inputs_mut(&mut self) -> Vec<&mut Value> {
        [&mut self.query].into_iter().chain(self.fresh.iter_mut().flat_map(|(key, value)| [key, value])).collect()
    }
}

impl Op {
    /// The values that the op reads.
    pub fn inputs(&self) -> Vec<Value> {
        self.clone().inputs_mut().into_iter().map(|value| *value).collect()
    }

    pub(crate) fn inputs_mut(&mut self) -> Vec<&mut Value> {
        match self {
            Self::Embed { .. } | Self::Ngram(_) => vec![],
            Self::Norm { input, .. }
            | Self::Linear { input, .. }
            | Self::Activate { input, .. }
            | Self::Scale { input, .. }
            | Self::Shift { input, .. }
            | Self::HeadLinear { input, .. }
            | Self::GroupSum { input, .. }
            | Self::Columns { input, .. }
            | Self::Reorder { input, .. }
            | Self::Rope { input, .. }
            | Self::SelectRows { input }
            | Self::Conv(Conv { input, .. })
            | Self::Route(Route { logits: input, .. }) => vec![input],
            Self::Add { left, right } | Self::Mul { left, right } => vec![left, right],
            Self::Attend(attend) => attend.inputs_mut(),
            Self::Branch(op) => op.inputs_mut(),
            Self::Sparse(op) => op.inputs_mut(),
            Self::Draft(op) => op.inputs_mut(),
            Self::Share(op) => op.inputs_mut(),
            Self::Vision(op) => op.inputs_mut(),
            Self::Recur(Recur { query, key, value, log_decay, strength, .. }) => {
                vec![query, key, value, log_decay, strength]
            }
            Self::Experts(Experts { input, routes, .. }) => vec![input, routes],
        }
    }

    /// The matrices that a back end loads for the op. An n-gram table is not among them.
    pub fn matrices(&self) -> Vec<&Matrix> {
        match self {
            Self::Embed { table: matrix }
            | Self::Linear { weight: matrix, .. }
            | Self::HeadLinear { weight: matrix, .. }
            | Self::Share(ShareOp::Embed { table: matrix, .. }) => vec![matrix],
            Self::Experts(Experts { gate, up, down, .. })
            | Self::Share(ShareOp::Experts { held: Experts { gate, up, down, .. }, .. }) => {
                gate.iter().flatten().chain(up).chain(down).collect()
            }
            Self::Norm { .. }
            | Self::Activate { .. }
            | Self::Add { .. }
            | Self::Mul { .. }
            | Self::Scale { .. }
            | Self::Columns { .. }
            | Self::Reorder { .. }
            | Self::Rope { .. }
            | Self::Attend(_)
            | Self::Conv(_)
            | Self::Recur(_)
            | Self::Route(_)
            | Self::Draft(_)
            | Self::Share(ShareOp::Gather { .. } | ShareOp::Take { .. })
            | Self::GroupSum { .. }
            | Self::Shift { .. }
            | Self::Ngram(_)
            | Self::Branch(_)
            | Self::Sparse(_)
            | Self::Vision(_)
            | Self::SelectRows { .. } => vec![],
        }
    }

    /// The input that the op multiplies, as a whole row, by its matrices, if it has any such.
    pub fn multiplied_input(&self) -> Option<Value> {
        match self {
            Self::Linear { input, .. }
            | Self::Experts(Experts { input, .. })
            | Self::Share(ShareOp::Experts { held: Experts { input, .. }, .. }) => Some(*input),
            Self::Embed { .. }
            | Self::Norm { .. }
            | Self::Activate { .. }
            | Self::Add { .. }
            | Self::Mul { .. }
            | Self::Scale { .. }
            | Self::Columns { .. }
            | Self::Reorder { .. }
            | Self::Rope { .. }
            | Self::Attend(_)
            | Self::Conv(_)
            | Self::Recur(_)
            | Self::Route(_)
            | Self::Draft(_)
            | Self::Share(ShareOp::Gather { .. } | ShareOp::Take { .. } | ShareOp::Embed { .. })
            | Self::HeadLinear { .. }
            | Self::GroupSum { .. }
            | Self::Shift { .. }
            | Self::Ngram(_)
            | Self::Branch(_)
            | Self::Sparse(_)
            | Self::Vision(_)
            | Self::SelectRows { .. } => None,
        }
    }

    /// Whether the op needs to know a row's token, position or stream.
    pub fn reads_step(&self) -> bool {
        match self {
            Self::Embed { .. }
            | Self::Rope { .. }
            | Self::Attend(_)
            | Self::Conv(_)
            | Self::Recur(_)
            | Self::Ngram(_)
            | Self::Sparse(_)
            | Self::Vision(_) => true,
            Self::Draft(op) => op.reads_step(),
            Self::Share(op) => matches!(op, ShareOp::Embed { .. }),
            Self::Norm { .. }
            | Self::Linear { .. }
            | Self::Activate { .. }
            | Self::Add { .. }
            | Self::Mul { .. }
            | Self::Scale { .. }
            | Self::Columns { .. }
            | Self::Reorder { .. }
            | Self::Route(_)
            | Self::Experts(_)
            | Self::HeadLinear { .. }
            | Self::GroupSum { .. }
            | Self::Shift { .. }
            | Self::Branch(_)
            | Self::SelectRows { .. } => false,
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Embed { .. } => "embed",
            Self::Norm { .. } => "norm",
            Self::Linear { .. } => "linear",
            Self::Activate { .. } => "activate",
            Self::Add { .. } => "add",
            Self::Mul { .. } => "mul",
            Self::Scale { .. } => "scale",
            Self::Columns { .. } => "columns",
            Self::Reorder { .. } => "reorder",
            Self::Rope { .. } => "rope",
            Self::Attend(_) => "attend",
            Self::Conv(_) => "conv",
            Self::Recur(_) => "recur",
            Self::Route(_) => "route",
            Self::Experts(_) => "experts",
            Self::HeadLinear { .. } => "head linear",
            Self::GroupSum { .. } => "group sum",
            Self::Shift { .. } => "shift",
            Self::Ngram(_) => "n-gram",
            Self::Branch(op) => op.name(),
            Self::Sparse(op) => op.name(),
            Self::Draft(op) => op.name(),
            Self::Share(op) => op.name(),
            Self::Vision(op) => op.name(),
            Self::SelectRows { .. } => "select rows",
        }
    }
}
