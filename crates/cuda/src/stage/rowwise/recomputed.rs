//! Values that a thread needs from other columns than its own.
//!
//! Such a value must be in memory, which would cost a launch. But where it comes from memory by a few cheap ops that stay
//! within a column, each thread that needs it does those ops itself. They give the same bits anywhere.

use std::collections::BTreeSet;

use verbatim_program::{Activation, Dataflow, Op, Program, Value};

use super::chain::ChainInputs;

/// How to get one column of a value, such as a gate.
pub struct ScalarPath {
    /// What must be in memory.
    pub source: Value,
    /// Added to the wanted column.
    pub first_column: usize,
    /// From the source to the value.
    pub steps: Vec<ScalarStep>,
}

pub enum ScalarStep {
    Activate(Activation),
    Scale(f32),
}

/// How to get any octet of a value.
#[derive(Default)]
pub struct OctetPath {
    /// What must be in memory.
    pub sources: Vec<Value>,
    /// The nodes to compute.
    pub nodes: BTreeSet<Value>,
}

impl ChainInputs {
    /// Whether a node is computed by its own op, in some later chain.
    fn is_plainly_owed(&self, value: Value) -> bool {
        !self.floats.contains_key(&value) && !self.convolutions.contains_key(&value)
    }

    pub fn scalar_path(&self, program: &Program, value: Value) -> ScalarPath {
        let mut path = ScalarPath { source: value, first_column: 0, steps: Vec::new() };
        while self.is_plainly_owed(path.source) {
            let op = &program.node(path.source).op;
            if let Op::Columns { start, .. } = op {
                path.first_column += start;
            } else if let Op::Activate { function, .. } = op {
                path.steps.insert(0, ScalarStep::Activate(*function));
            } else if let Op::Scale { factors, .. } = op
                && let [factor] = factors[..]
            {
                path.steps.insert(0, ScalarStep::Scale(factor));
            } else {
                break;
            }
            path.source = op.inputs()[0];
        }
        path
    }

    /// It stops at a value with several readers, which is better stored once.
    pub fn octet_path(&self, program: &Program, dataflow: &Dataflow, value: Value) -> OctetPath {
        let (mut path, mut to_visit) = (OctetPath::default(), vec![value]);
        while let Some(value) = to_visit.pop() {
            let node = program.node(value);
            let is_sum_of_experts = self.mixtures.contains_key(&value);
            let stays_in_column = matches!(
                node.op,
                Op::Activate { .. } | Op::Add { .. } | Op::Mul { .. } | Op::Scale { .. } | Op::Shift { .. }
            );
            if !(stays_in_column || is_sum_of_experts)
                || !self.is_plainly_owed(value)
                || dataflow.sole_reader(value).is_none()
            {
                path.sources.push(value);
                continue;
            }
            path.nodes.insert(value);
            for input in node.op.inputs().into_iter().filter(|_| stays_in_column) {
                if program.node(input).width == node.width {
                    to_visit.push(input);
                } else {
                    path.sources.push(self.scalar_path(program, input).source);
                }
            }
        }
        path
    }
}
