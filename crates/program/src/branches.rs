//! Hyper-connections. Some families keep several residual streams, here called *branches*, side by side in one row.
//! Each sublayer reads a mix of them, and adds its output to each with a weight of its own.

use crate::{Builder, Op, Value, Vector};

#[derive(Debug, Clone)]
pub enum BranchOp {
    Mix(Mix),
    Gates(Gates),
}

/// Cuts the input into `from` branches of one width, and makes `to` branches of that width:
/// `output[j] = sum_i weights[i * to + j] * input[i]`, in ascending order of `i`.
///
/// With no weights, all are one: from one branch it repeats, and to one branch it adds.
#[derive(Debug, Clone, Copy)]
pub struct Mix {
    pub input: Value,
    pub weights: Option<Value>,
    pub from: usize,
    pub to: usize,
}

/// The weights of a manifold-constrained hyper-connection over `n` branches, **all in f32**.
///
/// With `m = projection * x / sqrt(mean(x^2) + norm_epsilon)`, cut into parts of `n`, `n` and `n * n` columns, and
/// `z = m * scales[part] + biases`, the output is these three, side by side:
///
/// | Columns | Value | Weights of a [`Mix`] |
/// |---|---|---|
/// | `n` | `sigmoid(z) + epsilon` | From the branches to the sublayer's input |
/// | `n` | `2 * sigmoid(z)` | From its output to the branches |
/// | `n * n` | A matrix whose rows and columns sum to about one | From the branches to themselves |
///
/// The matrix is row-major, and starts as each row's `softmax(z) + epsilon`. Its columns are then divided by their sums,
/// and after that its rows and its columns in turn, `rounds - 1` times. Each of those sums has `epsilon` added.
#[derive(Debug, Clone)]
pub struct Gates {
    pub input: Value,
    pub branches: usize,
    /// Row-major `[outputs, inputs]`.
    pub projection: Vector,
    pub norm_epsilon: f32,
    pub scales: [f32; 3],
    pub biases: Vector,
    pub epsilon: f32,
    pub rounds: usize,
}

impl Gates {
    /// The width of the output.
    pub fn outputs(&self) -> usize {
        self.branches * (2 + self.branches)
    }

    /// What multiplies this column of `m`.
    pub fn scale_of(&self, output: usize) -> f32 {
        self.scales[(output / self.branches).min(2)]
    }
}

impl BranchOp {
    pub(crate) fn inputs_mut(&mut self) -> Vec<&mut Value> {
        match self {
            Self::Mix(Mix { input, weights, .. }) => [input].into_iter().chain(weights).collect(),
            Self::Gates(Gates { input, .. }) => vec![input],
        }
    }

    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Mix(_) => "mix",
            Self::Gates(_) => "branch gates",
        }
    }
}

impl Builder {
    pub fn mix(&mut self, input: Value, weights: Option<Value>, [from, to]: [usize; 2]) -> Value {
        let width = self.width(input);
        let fits = from > 0 && to > 0 && width.is_multiple_of(from);
        let weights_fit = weights.is_none_or(|weights| self.width(weights) == from * to);
        self.require(fits && weights_fit, || format!("cannot mix {width} columns from {from} branches to {to}"));
        self.push(width / from.max(1) * to, Op::Branch(BranchOp::Mix(Mix { input, weights, from, to })))
    }

    pub fn branch_gates(&mut self, gates: Gates) -> Value {
        let (width, outputs, branches) = (self.width(gates.input), gates.outputs(), gates.branches);
        let fits = branches > 0 && gates.projection.len() == outputs * width && gates.biases.len() == outputs;
        self.require(fits, || format!("hyper-connection weights do not fit {branches} branches in {width} columns"));
        self.require(gates.rounds > 0, || "a hyper-connection is balanced at least once".to_owned());
        self.push(outputs, Op::Branch(BranchOp::Gates(gates)))
    }
}
