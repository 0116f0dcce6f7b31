//! Computes a program's nodes for one step, one after another.

use verbatim_program::{
    Adapter, AdapterId, Arithmetic, Attend, AttendChosen, AttentionOrder, BranchOp, Choose, Dataflow, DraftOp, Error,
    FoldSpec, Keep, LastKey, Limits, Matrix, Node, Op, Orders, Program, Recur, RecurrenceOrder, Result, RowSet,
    Segment, SparseOp, SuppliedRows, Value, VisionOp,
};

use crate::grid::Grid;
use crate::hardware::tensor_core::TensorCore;
use crate::maths::activate;
use crate::ops::attention::{Attention, Chosen};
use crate::ops::cache::rows_of;
use crate::ops::folded::{Recurrence, convolve, fold_rows};
use crate::ops::indexer::{self, Indexer};
use crate::ops::product::{self, Change, Sums};
use crate::ops::{branches, mixture, rowwise};
use crate::state::State;

pub struct Interpreter<'a> {
    pub arithmetic: Arithmetic,
    pub program: &'a Program,
    pub state: &'a mut State,
    pub segments: &'a [Segment],
    /// Of each row.
    pub tokens: &'a [u32],
    pub supplied: SuppliedRows,
    /// Those that the segments name.
    pub adapters: Vec<(AdapterId, &'a Adapter)>,
}

impl Interpreter<'_> {
    /// The logits of the rows that want a pick.
    pub fn run(mut self) -> Result<Grid> {
        let (mut values, spent) = (Vec::new(), spent_after(self.program));
        let has_picks = self.segments.iter().any(|segment| !segment.picks.is_empty());
        let orders = self.arithmetic.stamp(self.program);
        for (index, (node, spent)) in self.program.nodes().iter().zip(spent).enumerate() {
            let is_wanted = !self.tokens.is_empty() && (node.rows == RowSet::All || has_picks);
            values.push(if is_wanted { self.compute(Value(index), &orders, &values)? } else { Grid::default() });
            spent.into_iter().for_each(|value| values[value.0] = Grid::default());
        }
        Ok(values.swap_remove(self.program.logits().0))
    }

    /// `values` holds the earlier nodes that are still read.
    fn compute(&mut self, output: Value, orders: &Orders, values: &[Grid]) -> Result<Grid> {
        let node = self.program.node(output);
        let of = |value: &Value| &values[value.0];
        Ok(match &node.op {
            Op::Embed { table } => product::embed(table, self.tokens)?,
            Op::Norm { input, group, epsilon, weight } => {
                let normalised = rowwise::norm(of(input), *group, *epsilon, orders.norm(output));
                rowwise::scale(&normalised, weight.as_deref().unwrap_or(&[1.0]))
            }
            Op::Linear { input, weight, bias } => {
                let core = if self.arithmetic.takes_fp8_inputs(weight) { TensorCore::Fp8 } else { TensorCore::Bf16 };
                let sums = Sums::new(core, orders.product_parts(output), self.arithmetic.split);
                product::changed_linear(
                    of(input),
                    weight,
                    bias.as_deref(),
                    sums,
                    &self.changes(of(input), weight, node.rows)?,
                )?
            }
            Op::HeadLinear { input, weight, heads } => product::head_linear(of(input), weight, *heads)?,
            Op::GroupSum { input, group } => rowwise::group_sum(of(input), *group, orders.norm(output)),
            Op::Shift { input, offsets } => rowwise::shift(of(input), offsets),
            Op::Ngram(_) => {
                let supplied = self.supplied.iter().filter(|(supplied, _)| *supplied == output);
                Grid::from_rows(node.width, supplied.map(|(_, rows)| rows.iter().copied()))
            }
            Op::Branch(BranchOp::Mix(mix)) => branches::mix(mix, of(&mix.input), mix.weights.as_ref().map(of)),
            Op::Branch(BranchOp::Gates(gates)) => Grid::from_rows(
                node.width,
                of(&gates.input).rows().map(|row| branches::gates(gates, row, orders.norm(output))),
            ),
            Op::Sparse(op) => self.sparse(op, values),
            Op::Activate { input, function } => of(input).map(|x| activate(*function, x)),
            Op::Add { left, right } => of(left).combine(of(right), |a, b| a + b),
            Op::Mul { left, right } => of(left).combine(of(right), |a, b| a * b),
            Op::Scale { input, factors } => rowwise::scale(of(input), factors),
            Op::Columns { input, start } => {
                Grid::from_rows(node.width, of(input).rows().map(|row| row[*start..][..node.width].iter().copied()))
            }
            Op::Reorder { input, order } => Grid::from_rows(
                node.width,
                of(input).rows().map(|row| order.iter().map(|&column| row[column as usize])),
            ),
            Op::Rope { input, rotary } => rowwise::rope(of(input), rotary, self.segments),
            &Op::Vision(op) => self.vision(op, node.width, values),
            Op::Attend(attend) => self.attend(attend, orders.attention(output), values),
            Op::Conv(conv) => {
                let (slots, spec) = (&mut self.state.folds[conv.fold.0], &self.program.folds()[conv.fold.0]);
                let advance = |history: &mut [f32], row: &Vec<Vec<f32>>| convolve(conv, history, &row[0]);
                Grid::from_rows(node.width, fold_rows(slots, spec, self.segments, &[of(&conv.input)], advance))
            }
            Op::Recur(recur) => Grid::from_rows(node.width, self.recur(recur, orders.recurrence(output), values)),
            Op::Route(route) => Grid::from_rows(
                node.width,
                of(&route.logits).rows().map(|logits| mixture::route(route, logits, self.arithmetic.router_lanes)),
            ),
            Op::Experts(experts) => mixture::experts(experts, of(&experts.input), of(&experts.routes))?,
            Op::SelectRows { input } => of(input).select_rows(&self.picked_rows()),
            Op::Draft(DraftOp::Spread { input, tokens }) => rowwise::spread(of(input), tokens, node.width),
            Op::Share(_) => return Err(Error::Unsupported("a rank's share of a model on a twin".to_owned())),
            // Only a draft pass would read what these keep.
            Op::Draft(DraftOp::Store { .. } | DraftOp::Carry { .. }) => Grid::default(),
            Op::Draft(DraftOp::Carried | DraftOp::Attend { .. } | DraftOp::SegmentConv { .. }) => {
                return Err(Error::Unsupported(format!("a draft pass's {} op on a twin", node.op.name())));
            }
        })
    }

    /// What the step's adapters make of the product of `weight` and these `rows`.
    fn changes(&self, input: &Grid, weight: &Matrix, rows: RowSet) -> Result<Vec<Change>> {
        let count = |segment: &Segment| if rows == RowSet::All { segment.tokens.len() } else { segment.picks.len() };
        let mut changes = Vec::new();
        for &(id, adapter) in &self.adapters {
            let of_rows = self.segments.iter().flat_map(|segment| vec![segment.adapter; count(segment)]);
            let own: Vec<usize> =
                of_rows.enumerate().filter(|(_, used)| *used == Some(id)).map(|(row, _)| row).collect();
            if let Some(change) = adapter.change_of(weight)?.filter(|_| !own.is_empty()) {
                changes.push(Change::new(input, &own, change, &self.arithmetic)?);
            }
        }
        Ok(changes)
    }

    fn attend(&mut self, attend: &Attend, order: AttentionOrder, values: &[Grid]) -> Grid {
        let cache = &mut self.state.caches[attend.cache.0];
        if let Some((key, value)) = attend.fresh {
            cache.store(self.segments, &values[key.0], Some(&values[value.0]));
        }
        let (queries, sinks) = (&values[attend.query.0], attend.sinks.as_deref());
        let (scale, last_key) = (attend.scale, attend.sight().last);
        Attention { cache, queries, scale, sinks, chosen: None, last_key, order }.run(self.segments)
    }

    fn sparse(&mut self, op: &SparseOp, values: &[Grid]) -> Grid {
        let (caches, of) = (&mut self.state.caches, |value: Value| &values[value.0]);
        match *op {
            SparseOp::Keep(Keep { key, value, cache }) => {
                caches[cache.0].store(self.segments, of(key), value.map(of));
                Grid::default()
            }
            SparseOp::Pool(ref pool) => indexer::pool(&caches[pool.cache.0], &pool.offsets, self.segments),
            SparseOp::Choose(Choose { query, weights, cache, selection }) => {
                let (cache, lanes) = (&caches[cache.0], self.arithmetic.indexer_lanes);
                Indexer { cache, queries: of(query), weights: weights.map(of), selection, lanes }.run(self.segments)
            }
            SparseOp::Attend(AttendChosen { query, chosen, selection, cache, scale, hidden }) => {
                let (chosen, order) =
                    (Some(Chosen { selection, blocks: of(chosen), hidden }), self.arithmetic.attention);
                let (cache, last_key) = (&caches[cache.0], LastKey::Own);
                Attention { cache, queries: of(query), scale, sinks: None, chosen, last_key, order }.run(self.segments)
            }
        }
    }

    fn vision(&mut self, op: VisionOp, width: usize, values: &[Grid]) -> Grid {
        let (rows, sheet, sheet_width) = (rows_of(self.segments), &mut self.state.sheet, self.program.sheet_width());
        match op {
            VisionOp::Given { input } => {
                let mut output = input.map_or_else(|| Grid::zeros(rows.len(), width), |input| values[input.0].clone());
                for (row, (segment, position)) in rows.into_iter().enumerate() {
                    if let Some(given) = segment.imagery.given_row(position) {
                        output.row_mut(row).copy_from_slice(given);
                    }
                }
                output
            }
            VisionOp::Stash { input } => {
                for ((_, position), row) in rows.into_iter().zip(values[input.0].rows()) {
                    sheet[position * sheet_width..][..sheet_width].copy_from_slice(row);
                }
                Grid::default()
            }
            VisionOp::Recall { every, first } => {
                let start = |position: usize| (position * every + first) * sheet_width;
                Grid::from_rows(width, rows.into_iter().map(|(_, at)| sheet[start(at)..][..width].iter().copied()))
            }
        }
    }

    fn recur(&mut self, recur: &Recur, order: RecurrenceOrder, values: &[Grid]) -> Vec<Vec<f32>> {
        let spec @ &FoldSpec::Recur { key_width, .. } = &self.program.folds()[recur.fold.0] else {
            unreachable!("the builder gives a recurrence its own kind of state");
        };
        let recurrence = Recurrence { rule: recur.rule, key_width, order };
        let inputs =
            [recur.query, recur.key, recur.value, recur.log_decay, recur.strength].map(|input| &values[input.0]);
        let slots = &mut self.state.folds[recur.fold.0];
        fold_rows(slots, spec, self.segments, &inputs, |state, row| recurrence.advance(state, row))
    }

    fn picked_rows(&self) -> Vec<usize> {
        let (mut rows, mut end) = (Vec::new(), 0);
        for segment in self.segments {
            end += segment.tokens.len();
            rows.extend(end - segment.picks.len()..end);
        }
        rows
    }
}

/// For each node, the values that nothing reads after it.
fn spent_after(program: &Program) -> Vec<Vec<Value>> {
    let mut spent = vec![Vec::new(); program.nodes().len()];
    let dataflow = Dataflow::new(program);
    for value in (0..spent.len()).map(Value).filter(|&value| value != program.logits()) {
        spent[dataflow.readers(value).last().unwrap_or(&value).0].push(value);
    }
    spent
}

/// About the most memory that a step takes: the live values, and room for the node at hand to copy its input and output.
pub fn scratch_bytes(program: &Program, limits: &Limits) -> usize {
    let floats = |value: &Value| match program.node(*value) {
        Node { width, rows: RowSet::All, .. } => width * limits.rows,
        Node { width, rows: RowSet::Picked, .. } => width * limits.picks,
    };
    let (mut live, mut most) = (0, 0);
    for (index, spent) in spent_after(program).iter().enumerate() {
        let (output, inputs) = (floats(&Value(index)), program.nodes()[index].op.inputs());
        live += output;
        most = most.max(live + output + 2 * inputs.iter().map(floats).sum::<usize>());
        live -= spent.iter().map(floats).sum::<usize>();
    }
    most * size_of::<f32>()
}
