//! Gets values into memory. An op that stays within a row is *owed* until a stage needs its result. Then all the owed
//! ops that the stage depends on run as one row-wise kernel.

use std::collections::BTreeSet;

use verbatim_program::{BranchOp, DraftOp, Linear, Mix, Op, Result, ShareOp, Value, VisionOp};

use super::Lowering;
use crate::kernel::constants::OCTET;
use crate::layout::scratch::{Floats, Fp8Rows, Panels};
use crate::stage::fp8::RoundInputs;
use crate::stage::rowwise::chain::{Chain, ChainInputs, Sink};
use crate::stage::rowwise::{Rowwise, WIDEST_CHUNK};

impl Lowering<'_, '_> {
    /// A buffer for `value`, which the caller's own stage will fill.
    pub(super) fn output_floats(&mut self, value: Value) -> Floats {
        let floats = self.reserve_floats(value);
        self.stored.floats.insert(value, floats);
        floats
    }

    /// The same, as panels.
    pub(super) fn output_panels(&mut self, value: Value) -> Panels {
        let panels = self.reserve_panels(value);
        self.panels.insert(value, panels);
        panels
    }

    /// Makes sure that `value` is in memory as panels.
    pub(super) fn in_panels(&mut self, value: Value) -> Result<Panels> {
        if !self.panels.contains_key(&value) {
            let sink = Sink::Panels(value, self.reserve_panels(value));
            self.run_rowwise(vec![sink], &[])?;
        }
        Ok(self.panels[&value])
    }

    /// Puts `value` in memory as FP8, for these of its `products`.
    pub(super) fn in_fp8(&mut self, value: Value, products: &[Linear]) -> Result<Fp8Rows> {
        let node = self.program.node(value);
        let output = self.memory.scratch.fp8_rows(node.rows, node.width);
        // The block that normalises a whole row can round it too.
        let norms_whole_rows =
            |&owed: &Value| matches!(self.program.node(owed).op, Op::Norm { group, .. } if group == node.width);
        if !self.panels.contains_key(&value)
            && node.width <= WIDEST_CHUNK
            && self.owed_nodes(&[value]).iter().any(norms_whole_rows)
        {
            let served: Vec<Value> = products.iter().map(|linear| linear.node).collect();
            self.run_rowwise(vec![Sink::Fp8(value, output)], &served)?;
        } else {
            let input = self.in_panels(value)?;
            self.stages.push(RoundInputs { rows: node.rows, width: node.width, input, output });
        }
        Ok(output)
    }

    /// Makes sure that `value` is in memory as f32, whole or in planes.
    pub(super) fn in_floats(&mut self, value: Value) -> Result<Floats> {
        // Aligned columns of a value that is in memory need no copy.
        if let Op::Columns { input, start } = self.program.node(value).op
            && start.is_multiple_of(OCTET)
            && let Some(&whole) = self.stored.floats.get(&input)
        {
            self.stored.floats.entry(value).or_insert(whole.skip_columns(start));
        }
        if !self.stored.floats.contains_key(&value) {
            self.whole_floats([value])?;
        }
        Ok(self.stored.floats[&value])
    }

    /// Makes sure that `values` are in memory as f32, with no planes left to add.
    pub(super) fn whole_floats<const N: usize>(&mut self, values: [Value; N]) -> Result<[Floats; N]> {
        let sinks = self.sinks_for_whole_floats(&values);
        self.run_rowwise(sinks, &[])?;
        Ok(values.map(|value| self.stored.floats[&value]))
    }

    pub(super) fn sinks_for_whole_floats(&mut self, values: &[Value]) -> Vec<Sink> {
        let is_missing = |value: &Value| self.stored.floats.get(value).is_none_or(|floats| floats.split);
        let missing: BTreeSet<Value> = values.iter().copied().filter(is_missing).collect();
        missing.into_iter().map(|value| Sink::Floats(value, self.reserve_floats(value))).collect()
    }

    /// Adds the stage that fills `sinks`. The nodes in `served` take their inputs from those sinks. Every other result
    /// on the way that some later node reads is stored too, so that nothing is computed twice.
    pub(super) fn run_rowwise(&mut self, mut sinks: Vec<Sink>, served: &[Value]) -> Result<()> {
        if sinks.is_empty() {
            return Ok(());
        }
        let wanted: Vec<Value> = sinks.iter().flat_map(Sink::values).collect();
        let gathered: BTreeSet<Value> =
            self.owed_nodes(&wanted).into_iter().flat_map(|node| self.gathered_inputs(node)).collect();
        for input in gathered {
            self.in_floats(input)?;
        }
        // Storing those inputs may have paid some of what was owed.
        let nodes = self.owed_nodes(&wanted);
        for &value in &nodes {
            self.store_for_later_readers(
                value,
                |reader| !nodes.contains(reader) && !served.contains(reader),
                &mut sinks,
            );
        }

        let chains = self.chains(&sinks);
        self.stages.push(Rowwise::new(
            &mut self.memory,
            (self.program, &self.dataflow),
            &self.orders,
            &self.stored,
            &chains,
        )?);
        for sink in sinks {
            if let Sink::Floats(value, floats) = sink {
                self.stored.floats.insert(value, floats);
            } else if let Sink::Panels(value, panels) = sink {
                self.panels.insert(value, panels);
            }
        }
        Ok(())
    }

    /// Adds a sink for each form of `value` that its later readers take, and that `sinks` lacks.
    fn store_for_later_readers(&mut self, value: Value, is_later: impl Fn(&Value) -> bool, sinks: &mut Vec<Sink>) {
        let later = self.dataflow.readers(value).iter().copied().filter(is_later);
        let (products, others): (Vec<Value>, Vec<Value>) =
            later.partition(|&reader| self.dataflow.multiplies(reader, value));
        let has_panels = sinks.iter().any(|sink| matches!(sink, Sink::Panels(stored, _) if *stored == value));
        let has_floats = sinks.iter().any(|sink| matches!(sink, Sink::Floats(stored, _) if *stored == value));
        if !products.is_empty() && !has_panels {
            sinks.push(Sink::Panels(value, self.reserve_panels(value)));
        }
        // A copy of the sheet's rows would be no quicker to read than they are.
        let is_on_sheet = matches!(self.program.node(value).op, Op::Vision(VisionOp::Recall { .. }));
        if !others.is_empty() && !has_floats && !is_on_sheet {
            sinks.push(Sink::Floats(value, self.reserve_floats(value)));
        }
    }

    /// Groups `sinks` into chains: two that need the same owed node are in one chain.
    fn chains(&self, sinks: &[Sink]) -> Vec<Chain> {
        let mut chains: Vec<Chain> = Vec::new();
        for sink in sinks {
            let mut nodes = self.owed_nodes(&sink.values());
            let shares_a_node = |chain: &mut Chain| chain.nodes.iter().any(|node| nodes.contains(node));
            let linked: Vec<Chain> = chains.extract_if(.., shares_a_node).collect();
            let mut joined_sinks = Vec::new();
            for chain in linked {
                nodes.extend(chain.nodes);
                joined_sinks.extend(chain.sinks);
            }
            joined_sinks.push(*sink);
            chains.push(Chain { nodes: nodes.into_iter().collect(), sinks: joined_sinks });
        }
        chains
    }

    /// The nodes that must run to get `values` into registers.
    fn owed_nodes(&self, values: &[Value]) -> BTreeSet<Value> {
        let (mut owed, mut to_visit) = (BTreeSet::new(), values.to_vec());
        while let Some(value) = to_visit.pop() {
            if !self.stored.floats.contains_key(&value) && owed.insert(value) {
                to_visit.extend(self.inputs_in_registers(value));
            }
        }
        owed
    }

    /// The inputs of which a thread needs just the octet that it writes.
    fn inputs_in_registers(&self, value: Value) -> Vec<Value> {
        let ChainInputs { convolutions, mixtures, parcels, .. } = &self.stored;
        if convolutions.contains_key(&value) || mixtures.contains_key(&value) || parcels.contains_key(&value) {
            return Vec::new();
        }
        let node = self.program.node(value);
        if let Op::Branch(BranchOp::Mix(_)) = node.op {
            return Vec::new();
        }
        let (mut inputs, gathered) = (node.op.inputs(), self.gathered_inputs(value));
        // A factor for the whole row is not among those that are gathered if it is recomputed.
        inputs.retain(|&input| self.program.node(input).width == node.width && !gathered.contains(&input));
        inputs
    }

    /// What an owed node reads from other columns or rows than it writes, which must therefore be in memory.
    fn gathered_inputs(&self, value: Value) -> Vec<Value> {
        if self.stored.convolutions.contains_key(&value) {
            return Vec::new();
        }
        let node = self.program.node(value);
        let scalar_source = |value: Value| self.stored.scalar_path(self.program, value).source;
        match node.op {
            Op::Columns { .. }
            | Op::Reorder { .. }
            | Op::SelectRows { .. }
            | Op::Share(ShareOp::Take { .. })
            | Op::Draft(DraftOp::Carried | DraftOp::SegmentConv { .. } | DraftOp::Spread { .. }) => node.op.inputs(),
            Op::Mul { right, .. } if self.program.node(right).width != node.width => vec![scalar_source(right)],
            Op::Branch(BranchOp::Mix(Mix { input, weights, .. })) => {
                let branches = self.stored.octet_path(self.program, &self.dataflow, input);
                branches.sources.into_iter().chain(weights.map(scalar_source)).collect()
            }
            Op::Norm { .. }
            | Op::Activate { .. }
            | Op::Add { .. }
            | Op::Mul { .. }
            | Op::Scale { .. }
            | Op::GroupSum { .. }
            | Op::Shift { .. }
            | Op::Ngram(_)
            | Op::Vision(_)
            | Op::Rope { .. } => Vec::new(),
            // Lowering these has stored what they read.
            Op::Embed { .. }
            | Op::Linear { .. }
            | Op::Attend(_)
            | Op::Conv(_)
            | Op::Recur(_)
            | Op::Route(_)
            | Op::HeadLinear { .. }
            | Op::Branch(BranchOp::Gates(_))
            | Op::Sparse(_)
            | Op::Share(_)
            | Op::Experts(_)
            | Op::Draft(DraftOp::Store { .. } | DraftOp::Carry { .. } | DraftOp::Attend { .. }) => Vec::new(),
        }
    }

    pub(super) fn reserve_floats(&mut self, value: Value) -> Floats {
        let node = self.program.node(value);
        self.memory.scratch.floats(node.rows, node.width)
    }

    fn reserve_panels(&mut self, value: Value) -> Panels {
        let node = self.program.node(value);
        self.memory.scratch.panels(node.rows, node.width)
    }
}
