//! What every back end asks of a program while it lowers it: who reads each value, which products share an input, and
//! which of them gate each other. Each back end then fuses those that its kernels can.

use crate::{Activation, Matrix, Op, Program, ShareOp, Value, Vector};

/// One pass's nodes, seen from their readers.
pub struct Dataflow<'a> {
    program: &'a Program,
    /// For each value, the nodes that read it, in order and once each.
    readers: Vec<Vec<Value>>,
}

/// An [`Op::Linear`] node.
#[derive(Debug, Clone, Copy)]
pub struct Linear<'a> {
    pub node: Value,
    pub input: Value,
    pub weight: &'a Matrix,
    pub bias: Option<&'a Vector>,
}

/// `activation(gate) * up`, for two products of one input and one width, where nothing else reads any part.
#[derive(Debug, Clone, Copy)]
pub struct GatedPair<'a> {
    pub gate: Linear<'a>,
    pub activation: Option<Activation>,
    pub up: Linear<'a>,
    /// The node that multiplies them.
    pub output: Value,
}

impl<'a> Dataflow<'a> {
    pub fn new(program: &'a Program) -> Self {
        let mut readers = vec![Vec::new(); program.nodes().len()];
        for (value, node) in program.values() {
            for input in node.op.inputs() {
                if readers[input.0].last() != Some(&value) {
                    readers[input.0].push(value);
                }
            }
        }
        Self { program, readers }
    }

    pub fn readers(&self, value: Value) -> &[Value] {
        &self.readers[value.0]
    }

    /// Whether picks are made from the value, so that it must be in memory after the last node.
    pub fn is_output(&self, value: Value) -> bool {
        value == self.program.logits() || self.program.selector().is_some_and(|selector| selector.gates == value)
    }

    /// The one node that needs `value`, if only one does. The two may then be fused, and `value` never stored.
    pub fn sole_reader(&self, value: Value) -> Option<(Value, &'a Op)> {
        let &[reader] = self.readers(value) else { return None };
        (!self.is_output(value)).then(|| (reader, &self.program.node(reader).op))
    }

    /// The node and the function of the activation that alone reads `value`.
    pub fn sole_activation(&self, value: Value) -> Option<(Value, Activation)> {
        let (reader, &Op::Activate { function, .. }) = self.sole_reader(value)? else { return None };
        Some((reader, function))
    }

    /// Whether `reader` multiplies `value` by a matrix, or gathers it from all ranks only for that.
    pub fn multiplies(&self, reader: Value, value: Value) -> bool {
        let op = &self.program.node(reader).op;
        if let Op::Share(ShareOp::Gather { .. }) = op {
            return self.feeds_only_products(reader);
        }
        op.multiplied_input() == Some(value)
    }

    /// Whether `value` is needed only as the input of matrices, and so only in the form that they take.
    pub fn feeds_only_products(&self, value: Value) -> bool {
        !self.is_output(value) && self.readers(value).iter().all(|&reader| self.multiplies(reader, value))
    }

    pub fn linear(&self, node: Value) -> Option<Linear<'a>> {
        let Op::Linear { input, weight, bias } = &self.program.node(node).op else { return None };
        Some(Linear { node, input: *input, weight, bias: bias.as_ref() })
    }

    /// The products of one input, in program order.
    pub fn siblings(&self, input: Value) -> Vec<Linear<'a>> {
        self.readers(input).iter().filter_map(|&reader| self.linear(reader)).collect()
    }

    /// The pair in which this product is the gate.
    pub fn gated_pair(&self, gate: Linear<'a>) -> Option<GatedPair<'a>> {
        let (factor, activation) = match self.sole_activation(gate.node) {
            Some((activated, function)) => (activated, Some(function)),
            None => (gate.node, None),
        };
        let (output, &Op::Mul { left, right }) = self.sole_reader(factor)? else { return None };
        let up = self.linear(if left == factor { right } else { left })?;
        let is_partner = up.node != gate.node && up.input == gate.input && up.weight.rows() == gate.weight.rows();
        (is_partner && self.sole_reader(up.node).is_some()).then_some(GatedPair { gate, activation, up, output })
    }
}
