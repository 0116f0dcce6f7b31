//! Writes one rank's share of a program whose nodes have been placed.

use std::collections::HashMap;
use std::sync::Arc;

use super::cut::Columns;
use super::heads::Heads;
use super::placement::{Need, Placement, Splitting};
use crate::share::Origin;
use crate::vision::LaterPasses;
use crate::{
    Attend, CacheSpec, Conv, DraftOp, DraftPass, ExpertBiases, Experts, FoldSpec, Matrix, Node, Op, Program, Result,
    Selector, ShareOp, Value,
};

/// Equal rows of one matrix are one matrix. So a tied head stays tied, and a draft pass shares its target's.
type Parts = HashMap<(Matrix, Columns), Matrix>;

pub fn write_share(splitting: Splitting, rank: usize) -> Result<Program> {
    let mut matrices = Parts::new();
    let mut share = write_pass(splitting, rank, &mut matrices)?;
    if let Some(DraftPass { program, style }) = splitting.program.draft_pass() {
        let program = write_pass(Splitting { program, ..splitting }, rank, &mut matrices)?;
        share.draft_pass = Some(Box::new(DraftPass { program, style: *style }));
    }
    Ok(share)
}

fn write_pass(splitting: Splitting, rank: usize, matrices: &mut Parts) -> Result<Program> {
    let whole = splitting.program;
    let mut writer = Writer {
        splitting,
        rank,
        nodes: Vec::new(),
        origins: Vec::new(),
        folds: whole.folds.clone(),
        held: Vec::new(),
        matrices,
    };
    for ((value, node), placement) in whole.values().zip(splitting.placements()) {
        writer.write(value, node, &placement)?;
    }
    let own_heads =
        |&cache: &CacheSpec| CacheSpec { heads: Heads::of_cache(cache).keys_of(rank, splitting.ranks).len(), ..cache };
    Ok(Program {
        logits: writer.held[whole.logits.0].0,
        selector: whole
            .selector
            .clone()
            .map(|selector| Selector { gates: writer.held[selector.gates.0].0, ..selector }),
        nodes: writer.nodes,
        caches: whole.caches.iter().map(own_heads).collect(),
        page_groups: whole.page_groups.clone(),
        folds: writer.folds,
        draft_pass: None,
        later: LaterPasses::default(),
        takes_adapters: whole.takes_adapters,
        origin: Some(Origin { rank, ranks: splitting.ranks, whole: Arc::new(whole.clone()), nodes: writer.origins }),
    })
}

struct Writer<'a> {
    splitting: Splitting<'a>,
    rank: usize,
    nodes: Vec<Node>,
    origins: Vec<Option<Value>>,
    folds: Vec<FoldSpec>,
    /// For each value of the whole program so far, the share's value that has some of its columns, and which.
    held: Vec<(Value, Columns)>,
    matrices: &'a mut Parts,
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

    /// Keeps folded state only for the heads or the channels of the `own` columns.
    fn narrow_state(&mut self, node: &Node, own: &Columns) {
        if let Op::Conv(conv) = &node.op {
            self.folds[conv.fold.0] = FoldSpec::Conv { channels: own.count(), taps: conv.taps };
        }
        if let (Op::Recur(recur), Some(heads)) = (&node.op, Heads::of(self.splitting.program, node))
            && let FoldSpec::Recur { key_heads, value_heads, .. } = &mut self.folds[recur.fold.0]
        {
            *key_heads = heads.keys_of(self.rank, self.splitting.ranks).len();
            *value_heads = own.count() / heads.output_width;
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
            Op::Shift { input, offsets } if offsets.len() != 1 => Op::Shift { input, offsets: own.select(&offsets, 1) },
            Op::HeadLinear { input, weight, heads } => {
                Op::HeadLinear { input, heads: heads * own.count() / weight.rows(), weight: self.rows_of(weight, own)? }
            }
            Op::Attend(attend) => Op::Attend(self.narrow_sinks(attend, own)),
            Op::Draft(DraftOp::Attend { attend, sight }) => {
                Op::Draft(DraftOp::Attend { attend: self.narrow_sinks(attend, own), sight })
            }
            Op::Conv(Conv { input, taps, weight, bias, fold }) => {
                let (weight, bias) = (own.select(&weight, taps), bias.map(|bias| own.select(&bias, 1)));
                Op::Conv(Conv { input, taps, weight, bias, fold })
            }
            Op::Experts(experts) => self.narrow_experts(experts, own)?,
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
            | Op::GroupSum { .. }
            | Op::Shift { .. }
            | Op::Ngram(_)
            | Op::Branch(_)
            | Op::Sparse(_)
            | Op::Vision(_)
            | Op::SelectRows { .. }) => op,
        })
    }

    fn narrow_sinks(&self, attend: Attend, own: &Columns) -> Attend {
        let head_width = self.splitting.program.caches[attend.cache.0].head_width;
        let heads = Columns::new(own.runs().map(|run| run.start / head_width..run.end / head_width));
        Attend { sinks: attend.sinks.as_ref().map(|sinks| heads.select(sinks, 1)), ..attend }
    }

    /// Every rank has a part of every expert, as of a dense block. So all do equal work whichever experts are chosen, and
    /// what they exchange has a fixed size.
    fn narrow_experts(&mut self, experts: Experts, outputs: &Columns) -> Result<Op> {
        let width = experts.up[0].rows();
        let partition = self.splitting.at_tiles(width);
        let hidden = Columns::run(partition.as_ref().map_or(0..width, |partition| partition.of(self.rank)));
        let mut narrow = |list: Vec<Matrix>, rows: &Columns| -> Result<Vec<Matrix>> {
            list.into_iter().map(|matrix| self.rows_of(matrix, rows)).collect()
        };
        let narrow_biases = |ExpertBiases { gate, up, down }| ExpertBiases {
            gate: hidden.select(&gate, 1),
            up: hidden.select(&up, 1),
            down: outputs.select(&down, 1),
        };
        let held = Experts {
            biases: experts.biases.map(|biases| biases.into_iter().map(narrow_biases).collect()),
            gate: experts.gate.map(|gates| narrow(gates, &hidden)).transpose()?,
            up: narrow(experts.up, &hidden)?,
            down: narrow(experts.down, outputs)?,
            ..experts
        };
        Ok(match partition {
            Some(hidden) => Op::Share(ShareOp::Experts { held, hidden }),
            None => Op::Experts(held),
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
