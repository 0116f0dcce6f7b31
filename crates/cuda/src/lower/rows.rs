//! Gets values into memory. Ops that stay within a row wait until a stage needs their result, and then all that it
//! needs run as one kernel.

use std::collections::BTreeSet;

use verbatim_program::{Op, Result, Value};

use super::Lowering;
use crate::plan::{BufferId, Floats};
use crate::stage::rowwise::{Chain, Rowwise, Sink, Sources};

impl Lowering<'_> {
    pub(super) fn new_floats(&mut self, value: Value) -> Floats {
        let floats = self.fresh_floats(value);
        self.floats.insert(value, floats);
        floats
    }

    pub(super) fn new_panels(&mut self, value: Value) -> BufferId {
        let panels = self.fresh_panels(value);
        self.panels.insert(value, panels);
        panels
    }

    fn fresh_floats(&mut self, value: Value) -> Floats {
        self.plan.floats(self.program.node(value).rows, self.program.node(value).width)
    }

    fn fresh_panels(&mut self, value: Value) -> BufferId {
        self.plan.panels(self.program.node(value).rows, self.program.node(value).width)
    }

    pub(super) fn in_panels(&mut self, value: Value) -> Result<BufferId> {
        if !self.panels.contains_key(&value) {
            let sink = Sink::Panels(value, self.fresh_panels(value));
            self.run_rowwise(vec![sink], &[])?;
        }
        Ok(self.panels[&value])
    }

    /// Puts values in memory as f32 with no parts left to add.
    pub(super) fn whole_floats<const N: usize>(&mut self, values: [Value; N]) -> Result<[Floats; N]> {
        let missing = values.into_iter().filter(|value| self.floats.get(value).is_none_or(|floats| floats.split));
        let missing: BTreeSet<_> = missing.collect();
        let sinks = missing.into_iter().map(|value| Sink::Floats(value, self.fresh_floats(value))).collect();
        self.run_rowwise(sinks, &[])?;
        Ok(values.map(|value| self.floats[&value]))
    }

    /// The inputs that a node reads from other columns or rows than it writes, which must therefore be in memory.
    fn gathered_inputs(&self, value: Value) -> Vec<Value> {
        let node = self.program.node(value);
        match node.op {
            _ if self.windows.contains_key(&value) => Vec::new(),
            Op::Columns { .. } | Op::SelectRows { .. } | Op::Draft(_) => node.op.inputs(),
            Op::Mul { right, .. } if self.program.node(right).width != node.width => vec![right],
            _ => Vec::new(),
        }
    }

    /// Puts a value in memory, whole or in parts. Aligned columns of one that is there already need no copy.
    pub(super) fn in_floats(&mut self, value: Value) -> Result<Floats> {
        if let Op::Columns { input, start } = self.program.node(value).op
            && let Some(&whole) = self.floats.get(&input).filter(|_| start.is_multiple_of(8))
        {
            self.floats.entry(value).or_insert(Floats { first_column: whole.first_column + start, ..whole });
        }
        match self.floats.get(&value) {
            Some(&floats) => Ok(floats),
            None => self.whole_floats([value]).map(|[floats]| floats),
        }
    }

    fn inputs_in_registers(&self, value: Value) -> Vec<Value> {
        if self.windows.contains_key(&value) || self.mixtures.contains_key(&value) {
            return Vec::new();
        }
        let mut inputs = self.program.node(value).op.inputs();
        inputs.retain(|input| !self.gathered_inputs(value).contains(input));
        inputs
    }

    /// The nodes that must run to get `values` into registers.
    fn waiting_ancestors(&self, mut values: Vec<Value>) -> BTreeSet<Value> {
        let mut found = BTreeSet::new();
        while let Some(value) = values.pop() {
            if !self.floats.contains_key(&value) && found.insert(value) {
                values.extend(self.inputs_in_registers(value));
            }
        }
        found
    }

    /// Fills `sinks`, which serve the nodes `served`, and stores every other result on the way that is read later.
    pub(super) fn run_rowwise(&mut self, mut sinks: Vec<Sink>, served: &[Value]) -> Result<()> {
        if sinks.is_empty() {
            return Ok(());
        }
        let wanted = |sinks: &[Sink]| sinks.iter().flat_map(Sink::values).collect::<Vec<_>>();
        let gathered = self.waiting_ancestors(wanted(&sinks)).into_iter().flat_map(|v| self.gathered_inputs(v));
        let gathered: BTreeSet<_> = gathered.collect();
        for input in gathered {
            self.in_floats(input)?;
        }
        let nodes = self.waiting_ancestors(wanted(&sinks));
        for &value in &nodes {
            let later =
                self.readers[value.0].iter().filter(|&reader| !nodes.contains(reader) && !served.contains(reader));
            let (products, others): (Vec<Value>, Vec<Value>) =
                later.partition(|&&reader| self.wants_panels(reader, value));
            if !products.is_empty() && !sinks.iter().any(|sink| matches!(sink, Sink::Panels(v, _) if *v == value)) {
                sinks.push(Sink::Panels(value, self.fresh_panels(value)));
            }
            if !others.is_empty() && !sinks.iter().any(|sink| matches!(sink, Sink::Floats(v, _) if *v == value)) {
                sinks.push(Sink::Floats(value, self.fresh_floats(value)));
            }
        }
        let chains = self.chains(&sinks);
        let sources =
            Sources { floats: &self.floats, angles: &self.angles, mixtures: &self.mixtures, windows: &self.windows };
        let stage = Rowwise::new(&mut self.plan, self.program, &sources, &chains)?;
        self.plan.push(stage);
        for sink in sinks {
            match sink {
                Sink::Floats(value, floats) => drop(self.floats.insert(value, floats)),
                Sink::Panels(value, panels) => drop(self.panels.insert(value, panels)),
                Sink::Carry(_) | Sink::Queries { .. } | Sink::Cache { .. } => {}
            }
        }
        Ok(())
    }

    /// Groups sinks that share a node.
    fn chains(&self, sinks: &[Sink]) -> Vec<Chain> {
        let mut chains: Vec<Chain> = Vec::new();
        for sink in sinks {
            let (mut nodes, mut joined) = (self.waiting_ancestors(sink.values()), Vec::new());
            let linked: Vec<_> =
                chains.extract_if(.., |chain| chain.nodes.iter().any(|node| nodes.contains(node))).collect();
            for chain in linked {
                nodes.extend(chain.nodes);
                joined.extend(chain.sinks);
            }
            joined.push(*sink);
            chains.push(Chain { nodes: nodes.into_iter().collect(), sinks: joined });
        }
        chains
    }
}
