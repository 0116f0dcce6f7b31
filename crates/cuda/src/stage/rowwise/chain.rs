//! What a row-wise kernel is asked to compute, and from what.

use std::collections::HashMap;

use verbatim_program::{CacheId, Value};

use crate::kernel::argument::Pointer;
use crate::layout::scratch::{Floats, Fp8Rows, Panels};
use crate::stage::convolution::ConvolvedColumns;
use crate::stage::mixture::ExpertOutputs;
use crate::stage::share::Parcels;

/// Nodes of one width that feed each other in registers, in program order, and where their results go.
#[derive(Debug, Default)]
pub struct Chain {
    pub nodes: Vec<Value>,
    /// Never empty.
    pub sinks: Vec<Sink>,
}

impl Chain {
    /// A value that has the chain's width and rows.
    pub fn result(&self) -> Value {
        self.sinks[0].values()[0]
    }
}

/// Where a chain puts a value, and in which form.
#[derive(Debug, Clone, Copy)]
pub enum Sink {
    Floats(Value, Floats),
    Panels(Value, Panels),
    /// A row's scale depends on all its columns, so one block must hold them.
    Fp8(Value, Fp8Rows),
    /// The rows that are kept for the next step.
    Carry(Value),
    /// A tower's sheet, at each row's position.
    Sheet(Value),
    /// Attention's queries, in panels whose rows are the `sharers` heads of each of the step's rows.
    Queries {
        query: Value,
        panels: Panels,
        head_width: usize,
        sharers: usize,
    },
    Cache {
        key: Value,
        value: Value,
        cache: CacheId,
    },
    /// A cache with no values.
    Keys {
        key: Value,
        cache: CacheId,
    },
}

impl Sink {
    /// The values that it stores.
    pub fn values(&self) -> Vec<Value> {
        match *self {
            Self::Floats(value, _)
            | Self::Panels(value, _)
            | Self::Fp8(value, _)
            | Self::Carry(value)
            | Self::Sheet(value) => vec![value],
            Self::Queries { query, .. } => vec![query],
            Self::Keys { key, .. } => vec![key],
            Self::Cache { key, value, .. } => vec![key, value],
        }
    }
}

/// What earlier stages have left in memory for chains to read, by the node that it belongs to.
#[derive(Default)]
pub struct ChainInputs {
    pub floats: HashMap<Value, Floats>,
    /// For each rope node, its table of angles.
    pub angles: HashMap<Value, Pointer<f32>>,
    /// For each norm that is too wide for a block, the factor of each row.
    pub norm_factors: HashMap<Value, Floats>,
    /// For each node of experts, the outputs that a chain must add up.
    pub mixtures: HashMap<Value, ExpertOutputs>,
    /// For each node that ranks have exchanged in f32, what they sent.
    pub parcels: HashMap<Value, Parcels>,
    /// For each node that stands for columns of a convolution, what a chain must compute in its place.
    pub convolutions: HashMap<Value, ConvolvedColumns>,
}
