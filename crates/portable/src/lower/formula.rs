//! The value of one column of one row, as an expression over the functions of `leaves.wgsl` and `activations.wgsl`.

use verbatim_program::{Activation, Value, Vector};

use crate::plan::{BufferId, View, Word};

#[derive(Debug, Clone)]
pub enum Formula {
    Row,
    Column,
    Word(Word),
    Call(&'static str, Vec<Formula>),
    /// The last of these, at the row and the column that the first two give.
    At(Box<[Formula; 3]>),
    /// Another node. Lowering replaces it, and the three below, before the formula is written out.
    Node(Value),
    /// A node, with each group of its columns divided by their root mean square.
    Normed {
        input: Value,
        group: usize,
        epsilon: f32,
    },
    /// The sum of the group of a node's columns that this one is in.
    Summed {
        input: Value,
        group: usize,
    },
    /// A node, with each head turned by the angles in a table of the step.
    Rotated {
        input: Value,
        angles: usize,
        head_width: usize,
        pairs: usize,
    },
}

pub fn word(word: impl Into<Word>) -> Formula {
    Formula::Word(word.into())
}

pub fn float(number: f32) -> Formula {
    call("as_float", [word(number)])
}

pub fn call(function: &'static str, arguments: impl IntoIterator<Item = Formula>) -> Formula {
    Formula::Call(function, arguments.into_iter().collect())
}

/// A function whose last two arguments are the row and the column.
pub fn leaf(function: &'static str, arguments: impl IntoIterator<Item = Formula>) -> Formula {
    call(function, arguments.into_iter().chain([Formula::Row, Formula::Column]))
}

pub fn element(view: View) -> Formula {
    leaf("element", [word(view), word(view.stride)])
}

/// Constants, which repeat along the row.
pub fn listed(vector: &Vector) -> Formula {
    call("listed", [word(vector), word(vector.len()), Formula::Column])
}

impl Formula {
    pub fn at(self, row: Self, column: Self) -> Self {
        Self::At(Box::new([row, column, self]))
    }

    pub fn plus(self, other: Self) -> Self {
        call("add", [self, other])
    }

    pub fn times(self, other: Self) -> Self {
        call("mul", [self, other])
    }

    pub fn activated(self, function: Activation) -> Self {
        match function {
            Activation::Silu => call("silu", [self]),
            Activation::Swish { slope } => call("swish", [self, float(slope)]),
            Activation::GeluTanh => call("gelu", [self]),
            Activation::GeluErf => call("gelu_erf", [self]),
            Activation::Sigmoid => call("sigmoid", [self]),
            Activation::ReluSquared => call("relu_squared", [self]),
            Activation::Softplus => call("softplus", [self]),
            Activation::SoftCap(cap) => call("soft_cap", [self, float(cap)]),
            Activation::SignedRoot(floor) => call("signed_root", [self, float(floor)]),
            Activation::Clamp { low, high } => call("limited", [self, float(low), float(high)]),
        }
    }

    pub fn reads(&self, buffer: BufferId) -> bool {
        match self {
            Self::Word(Word::Start(view)) => view.buffer == buffer,
            Self::Call(_, arguments) => arguments.iter().any(|argument| argument.reads(buffer)),
            Self::At(parts) => parts.iter().any(|part| part.reads(buffer)),
            Self::Row
            | Self::Column
            | Self::Word(_)
            | Self::Node(_)
            | Self::Normed { .. }
            | Self::Summed { .. }
            | Self::Rotated { .. } => false,
        }
    }

    /// As WGSL, given that of the row and the column. `parameter` gives the text that stands for a word.
    pub fn write(&self, [row, column]: [&str; 2], parameter: &mut dyn FnMut(&Word) -> String) -> String {
        match self {
            Self::Row => row.to_owned(),
            Self::Column => column.to_owned(),
            Self::Word(word) => parameter(word),
            Self::Call(function, arguments) => {
                let arguments: Vec<_> =
                    arguments.iter().map(|argument| argument.write([row, column], parameter)).collect();
                format!("{function}({})", arguments.join(", "))
            }
            Self::At(parts) => {
                let [row, column] = [&parts[0], &parts[1]].map(|part| part.write([row, column], parameter));
                parts[2].write([&row, &column], parameter)
            }
            Self::Node(_) | Self::Normed { .. } | Self::Summed { .. } | Self::Rotated { .. } => {
                unreachable!("{self:?} was not resolved")
            }
        }
    }
}
