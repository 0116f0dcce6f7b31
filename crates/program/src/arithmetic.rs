//! Every rule of rounding and of order that fixes a back end's bits, as one value.
//!
//! [`Op`] gives the mathematics. An [`Arithmetic`] says how a back end rounds it and in which order it adds, and
//! [`Arithmetic::stamp`] applies those rules to each node of a program. Kernels take their constants from here and from
//! the stamps, so tuning code holds nothing that can change a bit.
//!
//! Two orders of adding recur below. A *chain* adds its terms one after another. A *tree* over `n` values, a power of
//! two, adds neighbours, then neighbouring pairs, and so on; a *halving tree* adds `i` and `i + n / 2` first.

use crate::{
    AdapterOrder, BranchOp, DraftOp, FoldSpec, Format, Matrix, Node, Op, PAGE_TOKENS, Program, SparseOp, Value,
};

/// The rules of one family of ids. A released value never changes: other bits need another name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Arithmetic {
    /// The id, less the suffix by which a GPU adds its architecture.
    pub name: &'static str,
    pub functions: Functions,
    pub multiplier: Multiplier,
    /// Whether the checkpoint's wish for FP8 inputs is followed; see [`Arithmetic::takes_fp8_inputs`].
    pub fp8_inputs: bool,
    /// Whether subnormal operands and results of f32 operations are zero.
    pub flushes_subnormals: bool,
    /// Which products' sums are cut into parts. With `None`, each is one chain.
    pub split: Option<SplitRule>,
    pub norm: NormRule,
    /// How [`Gates`](crate::Gates) sums its squares, and each of its products. They are divided by the norm afterwards.
    pub branch_gates: NormOrder,
    /// An indexer deals its heads in pairs to this many chains, which a tree adds. Each head's product is made as
    /// attention's scores are.
    pub indexer_lanes: usize,
    pub attention: AttentionOrder,
    pub recurrence: RecurrenceRule,
    /// A router sums expert `e` into lane `e % router_lanes`, and the lanes by a tree.
    pub router_lanes: usize,
    pub sampler: SamplerOrder,
    pub adapters: AdapterOrder,
}

/// Where exponentials, logarithms and rotary angles come from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Functions {
    /// The CPU back end's polynomials, and the `libm` crate.
    Polynomials,
    /// An NVIDIA GPU's `ex2`, `lg2` and `rcp` instructions, and angles from a series in f64.
    GpuInstructions,
}

/// What multiplies a matrix by a row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Multiplier {
    /// A chain of f32 FMAs along the columns. For affine, grouped and NVFP4 weights, the input is first rounded to int8
    /// with a scale for each `int8_block` columns, and the chain's terms are exact integer sums.
    Fma { int8_block: usize },
    /// Both operands are rounded to bf16, and a chain of tensor-core steps takes `step` columns at a time.
    /// Attention's two products are made likewise.
    TensorCores { step: usize },
}

/// Cuts the sums of a matrix that has few outputs for its inputs. With few rows, such a matrix fills a GPU only if
/// several blocks share each sum. Experts are never cut.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SplitRule {
    /// Of `n` blocks of `block` columns, part `p` starts at block `p * n / parts`. Parts are added in order.
    pub parts: usize,
    pub block: usize,
    pub fewest_inputs: usize,
    pub most_outputs_for_ten_inputs: usize,
}

/// How a norm sums a group's squares, and [`Op::GroupSum`] its columns.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NormRule {
    /// See [`NormOrder::Strided`].
    Strided { lanes: usize },
    /// See [`NormOrder::Runs`]. A group of up to `widest_tree` runs, if they number a power of two, is one tree. Any
    /// other has trees of `widest_tree` if it divides into them or is the whole row, and else is one chain of its runs.
    Runs { columns: usize, widest_tree: usize },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NormOrder {
    /// Column `i` joins the chain of lane `i % lanes`, and the lanes are added by a halving tree.
    Strided { lanes: usize },
    /// Each run of `columns` neighbours is a chain. Each `tree` neighbouring runs are added by a tree, with zeros past
    /// the group's end, and the trees by a chain.
    Runs { columns: usize, tree: usize },
}

/// Keys are cut at absolute positions into spans. Each span starts its own softmax, and spans are merged in order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AttentionOrder {
    pub span_keys: usize,
    /// A span's running maximum is raised, and its sums rescaled, once for each tile of this many keys.
    pub tile_keys: usize,
    /// The partial sums that share a span's weights.
    pub mass_lanes: usize,
}

/// How many lanes share a recurrence's sums along the key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RecurrenceRule {
    /// A power of two. A key takes the most lanes up to this that give each the same whole number of runs.
    pub most_lanes: usize,
    pub chains: usize,
}

/// The key is cut into runs of `chains` elements, which are dealt to `lanes` in turn. Each lane keeps a chain for each
/// place in a run. A lane's chains are added by a tree, and then the lanes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RecurrenceOrder {
    pub lanes: usize,
    pub chains: usize,
}

/// How the sampler sums a softmax's masses. The vocabulary is cut into runs, and each run's tokens are dealt to `lanes`
/// chains, `neighbours` at a time.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SamplerOrder {
    pub run_tokens: usize,
    pub lanes: usize,
    pub neighbours: usize,
    pub runs: RunTotal,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RunTotal {
    /// Masses are relative to the row's largest logit. Lanes are added by a halving tree, and runs by a chain in f64.
    ChainInF64,
    /// Masses are relative to their run's largest logit. Lanes are added by a tree, and the rescaled runs by a tree of
    /// this many, with zeros past the last.
    Tree(usize),
    /// Masses are relative to the row's largest logit, and are cut to integers with this many bits of fraction. So their
    /// sums are exact, and runs and lanes play no part.
    Integers { fraction_bits: u32 },
}

/// The order of one node's sums.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Order {
    /// The op has no sum, or one chain in the order that [`Op`] writes it: a convolution's taps, a row's experts.
    AsWritten,
    /// Each output is `parts` chains; see [`SplitRule`].
    Product {
        parts: usize,
    },
    Norm(NormOrder),
    Attention(AttentionOrder),
    Recurrence(RecurrenceOrder),
    Router {
        lanes: usize,
    },
    Indexer {
        lanes: usize,
    },
}

/// The order of each node of one pass.
///
/// The rules read a node's whole shape, and a share of that node has another. So orders are stamped first, and whatever
/// divides or lowers a program keeps the stamps and does not ask the rules again.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Orders(Vec<Order>);

impl Arithmetic {
    pub const CPU_1: Self = Self {
        name: "cpu-1",
        functions: Functions::Polynomials,
        multiplier: Multiplier::Fma { int8_block: 32 },
        fp8_inputs: false,
        flushes_subnormals: false,
        split: None,
        norm: NormRule::Strided { lanes: 16 },
        branch_gates: NormOrder::Strided { lanes: 16 },
        indexer_lanes: 1,
        attention: AttentionOrder { span_keys: 256, tile_keys: 256, mass_lanes: 16 },
        recurrence: RecurrenceRule { most_lanes: 1, chains: 1 },
        router_lanes: 1,
        sampler: SamplerOrder { run_tokens: 1024, lanes: 16, neighbours: 1, runs: RunTotal::ChainInF64 },
        adapters: AdapterOrder::Added,
    };

    pub const CUDA_1: Self = Self {
        name: "cuda1",
        functions: Functions::GpuInstructions,
        multiplier: Multiplier::TensorCores { step: 16 },
        fp8_inputs: false,
        flushes_subnormals: false,
        split: Some(SplitRule { parts: 4, block: 64, fewest_inputs: 1024, most_outputs_for_ten_inputs: 25 }),
        norm: NormRule::Runs { columns: 8, widest_tree: 32 },
        branch_gates: NormOrder::Runs { columns: 4, tree: 256 },
        indexer_lanes: 4,
        // Short spans let a short context use many blocks, and cost a long one a larger result for each.
        attention: AttentionOrder { span_keys: 4 * PAGE_TOKENS, tile_keys: PAGE_TOKENS, mass_lanes: 4 },
        recurrence: RecurrenceRule { most_lanes: 8, chains: 4 },
        router_lanes: 32,
        sampler: SamplerOrder { run_tokens: 4096, lanes: 256, neighbours: 4, runs: RunTotal::Tree(1024) },
        adapters: AdapterOrder::Continued { down_parts: 16 },
    };

    /// The CPU's orders, as far as every GPU can follow them: Apple's flush subnormal numbers, and have no f64.
    pub const PORTABLE_1: Self = Self {
        name: "portable-1",
        flushes_subnormals: true,
        sampler: SamplerOrder { runs: RunTotal::Integers { fraction_bits: 40 }, ..Self::CPU_1.sampler },
        ..Self::CPU_1
    };

    /// The rules behind an id that has been run on its hardware. Other GPUs follow the same orders, but nothing is
    /// known of how their instructions round.
    pub fn of_id(id: &str) -> Option<Self> {
        match id {
            "cpu-1" => Some(Self::CPU_1),
            "portable-1" => Some(Self::PORTABLE_1),
            "cuda1-sm90" => Some(Self::CUDA_1),
            "cuda1fp8-sm90" => Some(Self::CUDA_1_FP8),
            _ => None,
        }
    }

    pub const CUDA_1_FP8: Self = Self { name: "cuda1fp8", fp8_inputs: true, ..Self::CUDA_1 };

    /// Whether an [`Op::Linear`] multiplies this matrix by inputs in FP8, on FP8 tensor cores.
    ///
    /// A row is first rounded to bf16. Its scale is its largest magnitude over 448, and at least 2^-100, or NaN if it is
    /// not finite. Each value times the scale's reciprocal is rounded to the nearest E4M3. Steps and blocks then take
    /// twice the columns, and each part's sum is multiplied by the row's scale before the weights' own.
    pub fn takes_fp8_inputs(&self, matrix: &Matrix) -> bool {
        self.fp8_inputs && matrix.format() == Format::Fp8 && matrix.wants_fp8_inputs()
    }

    /// The order of each of `program`'s nodes. Its draft pass, if it has one, is stamped by itself.
    /// A rank's share has the orders of the program that it was split from.
    pub fn stamp(&self, program: &Program) -> Orders {
        let unsplit = program.values().map(|(value, _)| program.unsplit(value));
        Orders(unsplit.map(|(whole, node)| self.order_of(whole, node)).collect())
    }

    fn order_of(&self, program: &Program, node: &Node) -> Order {
        match &node.op {
            Op::Linear { weight, .. } => Order::Product { parts: self.split.map_or(1, |rule| rule.parts_of(weight)) },
            Op::HeadLinear { .. } => Order::Product { parts: 1 },
            Op::Norm { group, .. } | Op::GroupSum { group, .. } => Order::Norm(self.norm.order(*group, node.width)),
            Op::Branch(BranchOp::Gates(_)) => Order::Norm(self.branch_gates),
            Op::Sparse(SparseOp::Choose(_)) => Order::Indexer { lanes: self.indexer_lanes },
            Op::Attend(_) | Op::Draft(DraftOp::Attend { .. }) | Op::Sparse(SparseOp::Attend(_)) => {
                Order::Attention(self.attention)
            }
            Op::Recur(recur) => match program.folds()[recur.fold.0] {
                FoldSpec::Recur { key_width, .. } => Order::Recurrence(self.recurrence.order(key_width)),
                FoldSpec::Conv { .. } => unreachable!("the builder gives a recurrence its own kind of state"),
            },
            Op::Route(_) => Order::Router { lanes: self.router_lanes },
            Op::Embed { .. }
            | Op::Activate { .. }
            | Op::Add { .. }
            | Op::Mul { .. }
            | Op::Scale { .. }
            | Op::Columns { .. }
            | Op::Reorder { .. }
            | Op::Rope { .. }
            | Op::Conv(_)
            | Op::Experts(_)
            | Op::Shift { .. }
            | Op::Ngram(_)
            | Op::Branch(BranchOp::Mix(_))
            | Op::Sparse(SparseOp::Keep(_) | SparseOp::Pool(_))
            | Op::Share(_)
            | Op::Vision(_)
            | Op::SelectRows { .. }
            | Op::Draft(
                DraftOp::Store { .. }
                | DraftOp::Carry { .. }
                | DraftOp::Carried
                | DraftOp::SegmentConv { .. }
                | DraftOp::Spread { .. },
            ) => Order::AsWritten,
        }
    }
}

impl SplitRule {
    fn parts_of(&self, matrix: &Matrix) -> usize {
        let (outputs, inputs) = (matrix.rows(), matrix.columns());
        let has_few_outputs = 10 * outputs <= self.most_outputs_for_ten_inputs * inputs;
        if inputs >= self.fewest_inputs && has_few_outputs { self.parts } else { 1 }
    }
}

impl NormRule {
    /// The order for groups of `group` columns in rows of `width`.
    fn order(self, group: usize, width: usize) -> NormOrder {
        match self {
            Self::Strided { lanes } => NormOrder::Strided { lanes },
            Self::Runs { columns, widest_tree } => {
                let runs = group.div_ceil(columns);
                let tree = if runs <= widest_tree && runs.is_power_of_two() {
                    runs
                } else if runs.is_multiple_of(widest_tree) || group == width {
                    widest_tree
                } else {
                    1
                };
                NormOrder::Runs { columns, tree }
            }
        }
    }
}

impl RecurrenceRule {
    /// The order for keys of this width. It also lays out the state, and no sharding divides a key.
    pub fn order(self, key_width: usize) -> RecurrenceOrder {
        let runs = key_width / self.chains;
        let lanes = 1 << runs.trailing_zeros().min(self.most_lanes.ilog2());
        RecurrenceOrder { lanes, chains: self.chains }
    }
}

/// The accessors other than [`of`](Self::of) panic if the node's op is of another kind.
impl Orders {
    pub fn of(&self, node: Value) -> Order {
        self.0[node.0]
    }

    pub fn product_parts(&self, node: Value) -> usize {
        let Order::Product { parts } = self.of(node) else { panic!("{node:?} is not a product") };
        parts
    }

    pub fn norm(&self, node: Value) -> NormOrder {
        let Order::Norm(order) = self.of(node) else { panic!("{node:?} is not a norm") };
        order
    }

    pub fn attention(&self, node: Value) -> AttentionOrder {
        let Order::Attention(order) = self.of(node) else { panic!("{node:?} is not attention") };
        order
    }

    pub fn recurrence(&self, node: Value) -> RecurrenceOrder {
        let Order::Recurrence(order) = self.of(node) else { panic!("{node:?} is not a recurrence") };
        order
    }
}

#[cfg(test)]
mod tests {
    use super::{Arithmetic, NormOrder};
    use crate::{Builder, FloatType, Matrix, Value};

    fn zeros(rows: usize, columns: usize) -> Matrix {
        Matrix::from_values("w", [rows, columns], FloatType::Bf16, &vec![0.0; rows * columns]).unwrap()
    }

    #[test]
    fn a_product_is_stamped_by_its_whole_shape() {
        for (outputs, inputs, on_cuda) in [(2560, 1024, 4), (2561, 1024, 1), (64, 1023, 1)] {
            let mut builder = Builder::new();
            let embedded = builder.embed(zeros(2, inputs));
            let product = builder.linear(embedded, zeros(outputs, inputs), None);
            let program = builder.finish(product).unwrap();
            let parts = |arithmetic: Arithmetic| arithmetic.stamp(&program).product_parts(program.logits());
            assert_eq!((parts(Arithmetic::CUDA_1), parts(Arithmetic::CPU_1)), (on_cuda, 1), "{outputs} x {inputs}");
        }
    }

    #[test]
    fn a_norm_is_stamped_by_its_group_and_its_row() {
        for (group, width, tree) in [(128, 512, 16), (512, 1024, 32), (576, 576, 32), (576, 1152, 1), (24, 24, 32)] {
            let mut builder = Builder::new();
            let embedded = builder.embed(zeros(2, width));
            let normed = builder.norm(embedded, group, 1e-6, None);
            let program = builder.finish(normed).unwrap();
            let last = Value(program.nodes().len() - 1);
            assert_eq!(Arithmetic::CUDA_1.stamp(&program).norm(last), NormOrder::Runs { columns: 8, tree }, "{group}");
        }
    }
}
