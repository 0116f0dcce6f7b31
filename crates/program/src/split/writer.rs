//! Writes one rank's share of a program whose nodes have been placed.

use std::collections::HashMap;
use std::sync::Arc;

use super::cut::Columns;
use super::heads::Heads;
use super::placement::{Need, Placement, Splitting};
use crate::share::Origin;
use crate::{Attend, CacheSpec, Conv, Experts, FoldSpec, Matrix, Node, Op, Partition, Program, Result, ShareOp, Value};

/// `whole` is the program that is being split.
pub fn write_share(
    splitting: Splitting,
    placements: &[Placement],
    whole: &Arc<Program>,
    rank: usize,
) -> Result<Program> {
    let mut writer = Writer {
        splitting,
        rank,
        nodes: Vec::new(),
        origins: Vec::new(),
        caches: whole.caches.clone(),
        folds: whole.folds.clone(),
        held: Vec::new(),
        matrices: HashMap::new(),
    };
    for ((value, node), placement) in whole.values().zip(placements) {
        writer.write(value, node, placement)?;
    }
    Ok(Program {
        logits: writer.held[whole.logits.0].0,
        nodes: writer.nodes,
        caches: writer.caches,
        page_groups: whole.page_groups.clone(),
        folds: writer.folds,
        selector: None,
        draft_pass: None,
        takes_adapters: whole.takes_adapters,
        origin: Some(Origin { rank, whole: Arc::clone(whole), nodes: writer.origins }),
    })
}

struct Writer<'a> {
    splitting: Splitting<'a>,
    rank: usize,
    nodes: Vec<Node>,
    origins: Vec<Option<Value>>,
    caches: Vec<CacheSpec>,
    folds: Vec<FoldSpec>,
    /// For each value of the whole program so far, the share's value that has some of its columns, and which.
    held: Vec<(Value, Columns)>,
    /// Equal rows of one matrix are one matrix, so a tied head stays tied.
    matrices: HashMap<(Matrix, Columns), Matrix>,
}

impl Writer<'_> {
    fn write(&mut self, value: Value, node: &Node, placement: &Placement) -> Result<()> {
        let (all, cut) = (Columns::run(0..node.width), placement.cut());
        let own = cut.as_ref().map_or(&all, |cut| cut.of(self.rank)).clone();
        let mut op = node.op.clone();
        for (input, need) in op.inputs_mut().into_iter().zip(self.splitting.needs_of(node, placement)) {
            *input = self.provide(*input, &need);
        }
        let computed = match op {
            // Its input was asked for just these columns.
            Op::Columns { input, .. } if cut.is_some() => input,
            op => {
                self.narrow_state(node, &own);
                let op = self.narrow_weights(op, &own)?;
                self.push(Node { op, width: own.count(), rows: node.rows }, Some(value))
            }
        };
        let held = if let Placement::Gathered(columns) = placement {
            let op = Op::Share(ShareOp::Gather { input: computed, columns: columns.clone() });
            (self.push(Node { op, width: node.width, rows: node.rows }, None), all)
        } else {
            (computed, own)
        };
        self.held.push(held);
        Ok(())
    }

    /// The share's value that has just what is needed of one of the whole program's.
    fn provide(&mut self, value: Value, need: &Need) -> Value {
        let (input, held) = self.held[value.0].clone();
        let Need::Part(cut) = need else { return input };
        let wanted = held.locate(cut.of(self.rank)).expect("a node is placed so that its readers have what they need");
        if wanted.count() == held.count() {
            return input;
        }
        let runs: Arc<[_]> = wanted.runs().collect();
        let op = match runs.len() {
            1 => Op::Columns { input, start: runs[0].start },
            _ => Op::Share(ShareOp::Take { input, runs }),
        };
        self.push(Node { op, width: wanted.count(), rows: self.nodes[input.0].rows }, None)
    }

    /// Keeps state only for the heads or the channels of the `own` columns.
    fn narrow_state(&mut self, node: &Node, own: &Columns) {
        if let Op::Conv(conv) = &node.op {
            self.folds[conv.fold.0] = FoldSpec::Conv { channels: own.count(), taps: conv.taps };
        }
        let Some(heads) = Heads::of(self.splitting.program, node) else { return };
        let key_heads = heads.keys_of(self.rank, self.splitting.ranks).len();
        if let Op::Attend(attend) = &node.op {
            self.caches[attend.cache.0].heads = key_heads;
        } else if let Op::Recur(recur) = &node.op
            && let FoldSpec::Recur { key_heads: own_keys, value_heads, .. } = &mut self.folds[recur.fold.0]
        {
            (*own_keys, *value_heads) = (key_heads, own.count() / heads.output_width);
        }
    }

    /// The op with only the weights that this rank needs for its `own` columns.
    fn narrow_weights(&mut self, op: Op, own: &Columns) -> Result<Op> {
        Ok(match op {
            Op::Embed { table } => match self.splitting.at_tiles(table.rows()) {
                Some(tokens) => {
                    let table = self.rows_of(table, &Columns::run(tokens.of(self.rank)))?;
                    Op::Share(ShareOp::Embed { table, tokens })
                }
                None => Op::Embed { table },
            },
            Op::Linear { input, weight, bias } => {
                Op::Linear { input, weight: self.rows_of(weight, own)?, bias: bias.map(|bias| own.select(&bias, 1)) }
            }
            Op::Norm { input, group, epsilon, weight: Some(weight) } if weight.len() != group => {
                Op::Norm { input, group, epsilon, weight: Some(own.select(&weight, 1)) }
            }
            Op::Scale { input, factors } if factors.len() != 1 => Op::Scale { input, factors: own.select(&factors, 1) },
            Op::Attend(attend) => {
                let head_width = self.caches[attend.cache.0].head_width;
                let heads = Columns::new(own.runs().map(|run| run.start / head_width..run.end / head_width));
                Op::Attend(Attend { sinks: attend.sinks.as_ref().map(|sinks| heads.select(sinks, 1)), ..attend })
            }
            Op::Conv(Conv { input, taps, weight, bias, fold }) => {
                let (weight, bias) = (own.select(&weight, taps), bias.map(|bias| own.select(&bias, 1)));
                Op::Conv(Conv { input, taps, weight, bias, fold })
            }
            Op::Experts(all) => {
                let experts = Partition::even(all.up.len(), 1, self.splitting.ranks).expect("each rank has an expert");
                let keep = |list: &[Matrix]| list[experts.of(self.rank)].to_vec();
                let (gate, up, down) = (all.gate.as_deref().map(keep), keep(&all.up), keep(&all.down));
                let biases = all.biases.as_ref().map(|biases| biases[experts.of(self.rank)].to_vec());
                let held = Experts { gate, up, down, biases, ..all };
                Op::Share(ShareOp::Experts { held, experts })
            }
            op @ (Op::Norm { .. }
            | Op::Activate { .. }
            | Op::Add { .. }
            | Op::Mul { .. }
            | Op::Scale { .. }
            | Op::Columns { .. }
            | Op::Reorder { .. }
            | Op::Rope { .. }
            | Op::Recur(_)
            | Op::Route(_)
            | Op::Draft(_)
            | Op::Share(_)
            | Op::HeadLinear { .. }
            | Op::GroupSum { .. }
            | Op::Shift { .. }
            | Op::Ngram(_)
            | Op::Branch(_)
            | Op::Sparse(_)
            | Op::SelectRows { .. }) => op,
        })
    }

    fn rows_of(&mut self, matrix: Matrix, rows: &Columns) -> Result<Matrix> {
        if rows.count() == matrix.rows() {
            return Ok(matrix);
        }
        let part = matrix.select_rows(rows.runs())?;
        Ok(self.matrices.entry((matrix, rows.clone())).or_insert(part).clone())
    }

    fn push(&mut self, node: Node, origin: Option<Value>) -> Value {
        self.nodes.push(node);
        self.origins.push(origin);
        Value(self.nodes.len() - 1)
    }
}
