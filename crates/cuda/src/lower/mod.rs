//! Turns one pass into stages.
//!
//! Each *large* op, such as a product or attention, becomes a stage, in program order. The ops that stay within a row
//! are not lowered where they stand: when a large op asks for its input, [`rows`] puts all that are still owed into one
//! kernel.

mod products;
mod rows;
mod shares;
mod sparse;

use std::collections::{BTreeSet, HashMap};

use verbatim_program::{
    Arithmetic, Attend, BranchOp, Conv, Dataflow, DraftOp, Error, Experts, Op, Orders, PAGE_TOKENS, Program, Recur,
    Result, Rotary, Route, RowSet, Sight, Value, VisionOp,
};

use crate::kernel::argument::Pointer;
use crate::kernel::constants::{OCTET, PANEL_COLUMNS};
use crate::kernel::records::MOST_PAGE_GROUPS;
use crate::layout::Reservations;
use crate::layout::scratch::{Floats, Panels, supplied_stride};
use crate::plan::{LaunchPlan, Stages};
use crate::spec::GpuSpec;
use crate::stage::attention::{Attention, AttentionInputs, AttentionKind, AttentionOutput};
use crate::stage::convolution::ConvolvedColumns;
use crate::stage::gates::BranchGates;
use crate::stage::heads::HeadProduct;
use crate::stage::inputs::{Angles, Embed};
use crate::stage::mixture::{Mixture, Routes, Routing};
use crate::stage::recurrence::{Recurrence, RecurrenceInputs};
use crate::stage::rowwise::WIDEST_CHUNK;
use crate::stage::rowwise::chain::{ChainInputs, Sink};
use crate::stage::sample::{Sample, Select};
use crate::stage::wide_norm::NormFactor;

pub fn lower(program: &Program, arithmetic: Arithmetic, gpu: &GpuSpec, memory: Reservations) -> Result<LaunchPlan> {
    if program.page_groups().len() > MOST_PAGE_GROUPS {
        return Err(Error::Unsupported(format!("more than {MOST_PAGE_GROUPS} attention windows on CUDA")));
    }
    if !program.sheet_width().is_multiple_of(OCTET) {
        return Err(Error::Unsupported(format!("a tower of {} columns on CUDA", program.sheet_width())));
    }
    let mut lowering = Lowering {
        program,
        dataflow: Dataflow::new(program),
        arithmetic,
        orders: arithmetic.stamp(program),
        memory,
        stages: Stages::new(*gpu),
        attention_kinds: Vec::new(),
        stored: ChainInputs::default(),
        panels: HashMap::new(),
        routes: HashMap::new(),
        lowered_products: BTreeSet::new(),
        waiting_stores: Vec::new(),
    };
    lowering.angles();
    lowering.copy_out_carried_rows()?;
    for (value, node) in program.values() {
        lowering.node(value, &node.op)?;
    }
    lowering.run_waiting_stores()?;
    let logits = if program.makes_picks() { Some(lowering.sample()?) } else { lowering.output()? };

    let Lowering { stages, attention_kinds, memory, .. } = lowering;
    let scratch = stages.place_scratch(&memory.scratch, &memory.limits);
    let supplied = program.values().filter(|(_, node)| supplied_stride(node) > 0).map(|(value, _)| value).collect();
    let lag =
        |op: &Op| if let Op::Rope { rotary, .. } = op { (!rotary.axes.is_empty()).then_some(rotary.lag) } else { None };
    let most_lag = program.nodes().iter().filter_map(|node| lag(&node.op)).max();
    Ok(LaunchPlan { program: program.clone(), stages, attention_kinds, supplied, most_lag, scratch, logits })
}

struct Lowering<'a, 'm> {
    program: &'a Program,
    dataflow: Dataflow<'a>,
    arithmetic: Arithmetic,
    orders: Orders,
    memory: Reservations<'m>,
    stages: Stages,
    attention_kinds: Vec<AttentionKind>,
    /// What the stages so far leave in memory: for chains, for products, and for experts.
    stored: ChainInputs,
    panels: HashMap<Value, Panels>,
    routes: HashMap<Value, Routes>,
    /// A product is lowered together with the first of its siblings.
    lowered_products: BTreeSet<Value>,
    /// Nodes that only store rows in a cache, and their sinks, which wait so as to share one kernel.
    waiting_stores: Vec<(Value, Sink)>,
}

impl Lowering<'_, '_> {
    fn node(&mut self, value: Value, op: &Op) -> Result<()> {
        match op {
            Op::Embed { table } => {
                let stage = Embed::new(&mut self.memory, table);
                self.stored.floats.insert(value, stage.output);
                self.stages.push(stage);
                Ok(())
            }
            Op::Linear { .. } if self.lowered_products.contains(&value) => Ok(()),
            Op::Linear { input, .. } => self.products_of(*input),
            Op::HeadLinear { input, weight, heads } => {
                let ([input], output) = (self.whole_floats([*input])?, self.output_floats(value));
                let rows = self.program.node(value).rows;
                self.stages.push(HeadProduct::new(self.memory.weights, rows, weight, *heads, [input, output])?);
                Ok(())
            }
            Op::Branch(BranchOp::Gates(gates)) => {
                let ([input], output) = (self.whole_floats([gates.input])?, self.output_floats(value));
                let rows = self.program.node(value).rows;
                self.stages.push(BranchGates::new(&mut self.memory, rows, gates, input, output)?);
                Ok(())
            }
            &Op::Norm { input, group, epsilon, .. }
                if group > WIDEST_CHUNK && group == self.program.node(value).width =>
            {
                let ([input], rows) = (self.whole_floats([input])?, self.program.node(value).rows);
                let factors = self.memory.scratch.floats(rows, 1);
                self.stored.norm_factors.insert(value, factors);
                self.stages.push(NormFactor { rows, width: group, epsilon, input, factors });
                Ok(())
            }
            Op::Sparse(op) => self.sparse(value, op),
            Op::Attend(attend) => self.attend(value, attend, attend.sight()),
            Op::Conv(conv) => self.convolution(value, conv),
            Op::Recur(recur) => self.recurrence(value, recur),
            Op::Route(route) => self.route(value, route),
            Op::Experts(experts) => self.experts(value, experts),
            Op::Draft(DraftOp::Attend { attend, sight }) => self.attend(value, attend, *sight),
            &Op::Draft(DraftOp::Store { key, value: stored, cache }) => {
                self.waiting_stores.push((value, Sink::Cache { key, value: stored, cache }));
                Ok(())
            }
            &Op::Draft(DraftOp::Carry { input }) => self.run_rowwise(vec![Sink::Carry(input)], &[value]),
            &Op::Vision(VisionOp::Stash { input }) => self.run_rowwise(vec![Sink::Sheet(input)], &[value]),
            Op::Share(op) => self.share(value, op),
            // These wait until a stage needs their result.
            Op::Norm { .. }
            | Op::Activate { .. }
            | Op::Add { .. }
            | Op::Mul { .. }
            | Op::Scale { .. }
            | Op::Columns { .. }
            | Op::Reorder { .. }
            | Op::Rope { .. }
            | Op::GroupSum { .. }
            | Op::Shift { .. }
            | Op::Ngram(_)
            | Op::Branch(BranchOp::Mix(_))
            | Op::SelectRows { .. }
            | Op::Vision(VisionOp::Given { .. } | VisionOp::Recall { .. })
            | Op::Draft(DraftOp::Carried | DraftOp::SegmentConv { .. } | DraftOp::Spread { .. }) => Ok(()),
        }
    }

    /// Adds a stage for each distinct rotation, and gives each rope node its table.
    fn angles(&mut self) {
        let mut tables: Vec<(&Rotary, Pointer<f32>)> = Vec::new();
        for (value, node) in self.program.values() {
            let Op::Rope { rotary, .. } = &node.op else { continue };
            let table = match tables.iter().find(|(known, _)| *known == rotary.as_ref()) {
                Some(&(_, table)) => table,
                None => {
                    let stage = Angles::new(&mut self.memory, rotary);
                    let table = stage.output;
                    tables.push((rotary, table));
                    self.stages.push(stage);
                    table
                }
            };
            self.stored.angles.insert(value, table);
        }
    }

    /// Copies the rows that the step before carried, before this pass's own can overwrite them.
    fn copy_out_carried_rows(&mut self) -> Result<()> {
        for (value, node) in self.program.values() {
            if let Op::Draft(DraftOp::Carried) = node.op {
                self.whole_floats([value])?;
            }
        }
        Ok(())
    }

    fn run_waiting_stores(&mut self) -> Result<()> {
        self.run_with_waiting_stores(Vec::new(), &[])
    }

    /// As [`run_rowwise`](Self::run_rowwise), for sinks over all of the step's rows.
    fn run_with_waiting_stores(&mut self, sinks: Vec<Sink>, served: &[Value]) -> Result<()> {
        let (nodes, stores): (Vec<Value>, Vec<Sink>) = self.waiting_stores.drain(..).unzip();
        self.run_rowwise([stores, sinks].concat(), &[&nodes, served].concat())
    }

    /// Adds a row-wise stage that lays out the queries and stores the step's keys and values, and then attention itself.
    fn attend(&mut self, value: Value, attend: &Attend, sight: Sight) -> Result<()> {
        self.run_waiting_stores()?;
        let inputs =
            AttentionInputs { cache: attend.cache, scale: attend.scale, sinks: attend.sinks.as_deref(), chosen: None };
        let (stage, queries) = self.attention_stage(value, attend.query, sight, inputs)?;
        let mut sinks = vec![queries];
        if let Some((key, fresh_value)) = attend.fresh {
            sinks.push(Sink::Cache { key, value: fresh_value, cache: attend.cache });
        }
        self.run_rowwise(sinks, &[value])?;
        self.stages.push(stage);
        Ok(())
    }

    /// The stage for an attention node, and the sink that must be filled before it.
    fn attention_stage(
        &mut self,
        value: Value,
        query: Value,
        sight: Sight,
        inputs: AttentionInputs,
    ) -> Result<(Attention, Sink)> {
        let (width, cache) = (self.program.node(value).width, self.program.caches()[inputs.cache.0]);
        let (head_width, sharers) = (cache.head_width, width / (cache.heads * cache.head_width));
        let span_tiles = self.orders.attention(value).span_keys / PAGE_TOKENS;
        // In the last layer, only the rows that want a pick are read on.
        let selects = |&reader: &Value| matches!(self.program.node(reader).op, Op::SelectRows { .. });
        let wanted = if self.dataflow.readers(value).iter().all(selects) { RowSet::Picked } else { RowSet::All };
        let group = self.program.page_groups()[cache.group];
        let selection = inputs.chosen.map(|chosen| chosen.selection);
        let kind = AttentionKind { cache, group, sharers, sight, selection, span_tiles, wanted };

        // Attention does not fill the rest of a last panel with zeros, so it writes only whole ones.
        let output = if width.is_multiple_of(PANEL_COLUMNS) && self.dataflow.feeds_only_products(value) {
            AttentionOutput::Panels(self.output_panels(value))
        } else {
            AttentionOutput::Floats(self.output_floats(value))
        };
        let stage = Attention::new(&mut self.memory, &mut self.attention_kinds, kind, inputs, output)?;
        let queries = Sink::Queries { query, panels: stage.queries, head_width, sharers };
        Ok((stage, queries))
    }

    /// A convolution runs inside the chains that read it, with its activation if it has one. Where only disjoint runs of
    /// its columns are read, each run is computed by the chain that wants it.
    fn convolution(&mut self, value: Value, conv: &Conv) -> Result<()> {
        self.in_floats(conv.input)?;
        let mut whole = ConvolvedColumns::new(&mut self.memory, conv);
        let mut result = value;
        if let Some((activated, function)) = self.dataflow.sole_activation(value) {
            (result, whole.activation) = (activated, Some(function));
        }
        for (start, node) in self.disjoint_column_readers(result).unwrap_or_else(|| vec![(0, result)]) {
            self.stored.convolutions.insert(node, ConvolvedColumns { start, ..whole });
        }
        Ok(())
    }

    /// The first column and the node of each reader of `value`, if it has some and they all take disjoint runs of its
    /// columns that start at whole octets.
    fn disjoint_column_readers(&self, value: Value) -> Option<Vec<(usize, Value)>> {
        let mut runs = Vec::new();
        for &reader in self.dataflow.readers(value) {
            let Op::Columns { start, .. } = self.program.node(reader).op else { return None };
            runs.push((start, reader));
        }
        runs.sort_unstable();
        let end = |&(start, reader): &(usize, Value)| start + self.program.node(reader).width;
        let are_aligned = runs.iter().all(|(start, _)| start.is_multiple_of(OCTET));
        let are_disjoint = runs.windows(2).all(|pair| end(&pair[0]) <= pair[1].0);
        (!runs.is_empty() && are_aligned && are_disjoint).then_some(runs)
    }

    fn recurrence(&mut self, node: Value, recur: &Recur) -> Result<()> {
        let [query, key, value, log_decay, strength] =
            self.whole_floats([recur.query, recur.key, recur.value, recur.log_decay, recur.strength])?;
        let inputs = RecurrenceInputs { query, key, value, log_decay, strength };
        let (order, output) = (self.orders.recurrence(node), self.output_floats(node));
        self.stages.push(Recurrence::new(self.memory.state, self.program, recur, order, inputs, output)?);
        Ok(())
    }

    fn route(&mut self, value: Value, route: &Route) -> Result<()> {
        let (logits, weights) = (self.in_floats(route.logits)?, self.output_floats(value));
        let stage = Routing::new(&mut self.memory, self.program.node(value), route, logits, weights)?;
        self.routes.insert(value, stage.routes);
        self.stages.push(stage);
        Ok(())
    }

    /// The experts' products are a stage. The chain that reads their sum adds them up.
    fn experts(&mut self, value: Value, experts: &Experts) -> Result<()> {
        let stage = self.mixture(value, experts)?;
        self.stages.push(stage);
        Ok(())
    }

    fn mixture(&mut self, value: Value, experts: &Experts) -> Result<Mixture> {
        if let Some(gate) = experts.gate.iter().flatten().find(|gate| gate.format() != experts.up[0].format()) {
            return Err(Error::Unsupported(format!("{gate:?} beside {:?}, on CUDA", experts.up[0])));
        }
        let input = self.in_panels(experts.input)?;
        let Some(routes) = self.routes.remove(&experts.routes) else {
            return Err(Error::Unsupported(
                "experts whose routes also serve other rows or experts, on CUDA".to_owned(),
            ));
        };
        let stage = Mixture::new(&mut self.memory, self.program.node(value).rows, experts, input, routes);
        self.stored.mixtures.insert(value, stage.outputs);
        Ok(stage)
    }

    /// Leaves the output of a tower's pass in memory, if it has one.
    fn output(&mut self) -> Result<Option<Floats>> {
        let last = self.program.logits();
        (self.program.node(last).width > 0).then(|| Ok(self.whole_floats([last])?[0])).transpose()
    }

    /// Adds the stage that picks, and returns the logits that it reads.
    fn sample(&mut self) -> Result<Floats> {
        let [logits] = self.whole_floats([self.program.logits()])?;
        let sample = Sample::new(&mut self.memory, logits, self.program.vocabulary())?;
        match self.program.selector() {
            Some(selector) => {
                let [gates] = self.whole_floats([selector.gates])?;
                self.stages.push(Select::new(&mut self.memory, sample, selector, gates));
            }
            None => self.stages.push(sample),
        }
        Ok(logits)
    }
}
