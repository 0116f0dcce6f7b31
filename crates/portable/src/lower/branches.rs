//! Hyper-connections.

use verbatim_program::{BranchOp, Gates, Mix, Result, RowSet, Vector};

use super::formula::{Formula, leaf, word};
use super::{Lowered, Lowering};
use crate::arithmetic::{LANES, unsupported};
use crate::kernel::File;
use crate::plan::{Dispatch, Grid, View};

/// A thread has one element of the matrix.
const MOST_BRANCHES: usize = 8;

impl Lowering<'_> {
    pub(super) fn branch_node(&mut self, op: &BranchOp, rows: RowSet) -> Result<Lowered> {
        match op {
            BranchOp::Mix(mix) => Ok(Lowered::Formula(self.mix(mix))),
            BranchOp::Gates(gates) => self.gates(gates, rows).map(Lowered::InMemory),
        }
    }

    fn mix(&mut self, mix: &Mix) -> Formula {
        let (input, weights) = (self.floats(mix.input), mix.weights.map(|weights| self.floats(weights)));
        let places = [word(input), word(input.stride), word(weights), word(weights.map(|weights| weights.stride))];
        leaf(
            "mixed",
            places.into_iter().chain([mix.from, mix.to, self.program.node(mix.input).width / mix.from].map(word)),
        )
    }

    fn gates(&mut self, gates: &Gates, rows: RowSet) -> Result<View> {
        if gates.branches > MOST_BRANCHES {
            return Err(unsupported(format!("{} residual streams (the most is {MOST_BRANCHES})", gates.branches)));
        }
        let (input, width, outputs) = (self.floats(gates.input), self.program.node(gates.input).width, gates.outputs());
        let (sums, output) = (self.buffer(rows, outputs + 1), self.float_buffer(rows, outputs));
        let over_sums = |file: File, threads: usize, across: usize| {
            let dispatch = Dispatch::new(threads, &[file], rows, Grid::Rows { across, times: 1 }).on_scratch();
            dispatch.with_view("sums", sums).with("width", width).with("outputs", outputs)
        };
        self.emit(
            over_sums(File::GateSums, LANES, outputs + 1)
                .with_view("input", input)
                .with("projection", &gates.projection),
        );
        let scales: Vector = (0..outputs).map(|column| gates.scale_of(column)).collect();
        let finishing = over_sums(File::Gates, MOST_BRANCHES * MOST_BRANCHES, 1)
            .with_view("output", output)
            .with("branches", gates.branches)
            .with("norm_epsilon", gates.norm_epsilon)
            .with("scales", &scales)
            .with("biases", &gates.biases)
            .with("epsilon", gates.epsilon)
            .with("rounds", gates.rounds);
        self.emit(finishing);
        Ok(output)
    }
}
