//! Turns a program into stages.
//!
//! Large ops become stages in program order. Ops that stay within a row wait until a stage needs their result, and
//! then all that it needs run as one kernel.

use std::collections::{BTreeSet, HashMap};

use verbatim_program::{
    Activation, Attend, Conv, Error, Experts, Limits, Op, Program, Recur, Result, Rotary, Route, Value,
};

use crate::encode::MOST_PAGE_GROUPS;
use crate::pack::{Member, Pack, TILE};
use crate::plan::{BufferId, Floats, Plan, Size};
use crate::stage::attention::{Attention, Kind};
use crate::stage::folded::{ConvWindow, Recurrence};
use crate::stage::mixture::{ExpertOutputs, Mixture, Routing};
use crate::stage::product::{Epilogue, Product, is_split};
use crate::stage::rowwise::{Chain, Rowwise, Sink, Sources};
use crate::stage::sample::Sample;
use crate::stage::{Argument, Region, inputs};
use crate::target::Target;

/// The plan, and where it leaves the logits.
pub fn lower(program: &Program, limits: &Limits, target: &Target) -> Result<(Plan, Floats)> {
    if program.page_groups().len() > MOST_PAGE_GROUPS {
        return Err(Error::Unsupported(format!("more than {MOST_PAGE_GROUPS} attention windows on CUDA")));
    }
    let mut lowering = Lowering::new(program, limits, target);
    for (index, node) in program.nodes().iter().enumerate() {
        let value = Value(index);
        match &node.op {
            _ if lowering.fused.contains(&value) => {}
            Op::Embed { table } => drop(lowering.floats.insert(value, inputs::embed(&mut lowering.plan, table))),
            Op::Linear { input, .. } => lowering.linears_of(*input)?,
            Op::Attend(attend) => lowering.attend(value, attend)?,
            Op::Conv(conv) => lowering.conv(value, conv)?,
            Op::Recur(recur) => lowering.recur(value, recur)?,
            Op::Route(route) => lowering.route(value, route)?,
            Op::Experts(experts) => lowering.experts(value, experts)?,
            _ => {}
        }
    }
    let [logits] = lowering.whole_floats([program.logits()])?;
    let sample = Sample::new(&mut lowering.plan, logits, program.vocabulary())?;
    lowering.plan.push(sample);
    Ok((lowering.plan, logits))
}

struct Lowering<'a> {
    program: &'a Program,
    readers: Vec<Vec<Value>>,
    plan: Plan,
    /// The forms in which values are in memory so far.
    floats: HashMap<Value, Floats>,
    panels: HashMap<Value, BufferId>,
    /// Nodes that were lowered with an earlier one.
    fused: BTreeSet<Value>,
    angles: HashMap<Value, BufferId>,
    choices: HashMap<Value, BufferId>,
    mixtures: HashMap<Value, ExpertOutputs>,
    windows: HashMap<Value, ConvWindow>,
    /// Each cache's offset in a page.
    cache_offsets: Vec<usize>,
}

impl<'a> Lowering<'a> {
    fn new(program: &'a Program, limits: &Limits, target: &Target) -> Self {
        let mut plan = Plan::new(program, *target, *limits);
        let mut cache_offsets = Vec::new();
        for &cache in program.caches() {
            cache_offsets.push(plan.page_bytes[cache.group]);
            plan.page_bytes[cache.group] +=
                Kind { cache, group: program.page_groups()[cache.group], sharers: 1 }.cache_bytes();
        }
        let mut tables: Vec<(&Rotary, BufferId)> = Vec::new();
        let mut angles = HashMap::new();
        for (index, node) in program.nodes().iter().enumerate() {
            let Op::Rope { rotary, .. } = &node.op else { continue };
            if !tables.iter().any(|(other, _)| *other == &**rotary) {
                tables.push((rotary, inputs::angles(&mut plan, rotary)));
            }
            angles
                .extend(tables.iter().find(|(other, _)| *other == &**rotary).map(|&(_, table)| (Value(index), table)));
        }
        let (floats, panels, fused, choices, mixtures, windows) = Default::default();
        Self {
            program,
            readers: program.readers(),
            plan,
            floats,
            panels,
            fused,
            angles,
            choices,
            mixtures,
            windows,
            cache_offsets,
        }
    }

    /// Whether `reader` takes `value` as a product's input.
    fn wants_panels(&self, reader: Value, value: Value) -> bool {
        match &self.program.node(reader).op {
            Op::Linear { .. } => true,
            Op::Experts(experts) => experts.routes != value,
            _ => false,
        }
    }

    fn feeds_only_products(&self, value: Value) -> bool {
        value != self.program.logits() && self.readers[value.0].iter().all(|&reader| self.wants_panels(reader, value))
    }

    fn only_reader(&self, value: Value) -> Option<Value> {
        <[Value; 1]>::try_from(&self.readers[value.0][..]).ok().map(|[reader]| reader)
    }

    fn member(&self, linear: Value) -> Option<Member> {
        let Op::Linear { weight, bias, .. } = &self.program.node(linear).op else { return None };
        Some(Member { matrix: weight.clone(), bias: bias.clone() })
    }

    /// Lowers every product of `input`, those with one format and one cut as one launch.
    fn linears_of(&mut self, input: Value) -> Result<()> {
        let rows = self.program.node(input).rows;
        let panels = self.in_panels(input)?;
        let mut waiting: Vec<_> = self.readers[input.0].iter().filter_map(|&v| Some((v, self.member(v)?))).collect();
        self.fused.extend(waiting.iter().map(|(linear, _)| linear));
        while let Some((gate, up, function, product)) = waiting.iter().find_map(|(gate, _)| self.gated_pair(*gate)) {
            waiting.retain(|(linear, _)| ![gate, up].contains(linear));
            let pack = Pack { members: [gate, up].iter().filter_map(|&v| self.member(v)).collect(), interleaved: true };
            let output = self.plan.panels(rows, self.program.node(product).width);
            let stage = Product::new(&mut self.plan, pack, rows, panels, output, Epilogue::Activated(function));
            self.plan.push(stage);
            self.panels.insert(product, output);
        }
        let class = |member: &Member| (member.matrix.format(), is_split(&member.matrix));
        while let Some((format, split)) = waiting.first().map(|(_, member)| class(member)) {
            let alike = waiting.extract_if(.., |(_, member)| class(member) == (format, split));
            let (linears, members): (Vec<_>, Vec<_>) = alike.unzip();
            let pack = Pack { members, interleaved: false };
            let stride = pack.tiles() * TILE;
            let buffer =
                self.plan.buffer(if split { Size::SplitRows(rows, 4 * stride) } else { Size::Rows(rows, 4 * stride) });
            let mut first_column = 0;
            for linear in linears {
                self.floats.insert(linear, Floats { buffer, first_column, stride, split });
                first_column += self.program.node(linear).width.next_multiple_of(TILE);
            }
            let stage = Product::new(&mut self.plan, pack, rows, panels, buffer, Epilogue::Sums { split });
            self.plan.push(stage);
        }
        Ok(())
    }

    /// Matches `activate(gate) * up` where nothing else reads the parts, and one thread can have both whole sums.
    /// Returns the gate, the up, the activation and the result.
    fn gated_pair(&self, gate: Value) -> Option<(Value, Value, Activation, Value)> {
        let activated = self.only_reader(gate)?;
        let product = self.only_reader(activated)?;
        let (&Op::Activate { function, .. }, &Op::Mul { left, right }) =
            (&self.program.node(activated).op, &self.program.node(product).op)
        else {
            return None;
        };
        let up = if left == activated { right } else { left };
        let (first, second) = (self.member(gate)?.matrix, self.member(up)?.matrix);
        let fits = self.program.node(gate).op.inputs() == self.program.node(up).op.inputs()
            && (first.rows(), first.format()) == (second.rows(), second.format())
            && !is_split(&first)
            && self.only_reader(up) == Some(product)
            && self.feeds_only_products(product);
        fits.then_some((gate, up, function, product))
    }

    fn attend(&mut self, output: Value, attend: &Attend) -> Result<()> {
        let (node, spec) = (self.program.node(output), self.program.caches()[attend.cache.0]);
        let (group, head_width, sharers) = (spec.group, spec.head_width, node.width / (spec.heads * spec.head_width));
        let kind = Kind { cache: spec, group: self.program.page_groups()[group], sharers };
        let cache = Argument::At(Region::Pages { group }, self.cache_offsets[attend.cache.0]);
        let writes_panels = node.width.is_multiple_of(TILE) && self.feeds_only_products(output);
        let buffer = if writes_panels { self.new_panels(output) } else { self.new_floats(output).buffer };
        let stage = Attention::new(&mut self.plan, kind, cache, attend.scale, buffer, writes_panels)?;
        let mut sinks = vec![Sink::Queries { query: attend.query, buffer: stage.queries, head_width, sharers }];
        sinks.extend(attend.fresh.map(|(key, value)| Sink::Cache { key, value, cache, group, head_width }));
        self.run_rowwise(sinks, Some(output))?;
        self.plan.push(stage);
        Ok(())
    }

    /// A convolution runs inside the chains that read it. If only disjoint runs of its columns are read, perhaps after
    /// an activation, then each run is computed by the chain that wants it.
    fn conv(&mut self, output: Value, conv: &Conv) -> Result<()> {
        if !self.floats.contains_key(&conv.input) {
            self.whole_floats([conv.input])?;
        }
        let whole = ConvWindow::new(&mut self.plan, conv);
        let (last, activation) = match self.only_reader(output).map(|reader| (reader, &self.program.node(reader).op)) {
            Some((reader, &Op::Activate { function, .. })) => (reader, Some(function)),
            _ => (output, None),
        };
        let run = |&reader: &Value| match self.program.node(reader).op {
            Op::Columns { start, .. } if start.is_multiple_of(8) => Some((start, reader)),
            _ => None,
        };
        let mut runs: Vec<_> = self.readers[last.0].iter().map(run).collect::<Option<_>>().unwrap_or_default();
        runs.sort_unstable();
        if runs.is_empty() || runs.windows(2).any(|pair| pair[0].0 + self.program.node(pair[0].1).width > pair[1].0) {
            runs = vec![(0, last)];
        }
        self.windows
            .extend(runs.into_iter().map(|(start, reader)| (reader, ConvWindow { start, activation, ..whole })));
        Ok(())
    }

    fn recur(&mut self, output: Value, recur: &Recur) -> Result<()> {
        let inputs = self.whole_floats([recur.query, recur.key, recur.value, recur.log_decay, recur.strength])?;
        let output = self.new_floats(output);
        let stage = Recurrence::new(&self.plan, self.program, recur, inputs, output)?;
        self.plan.push(stage);
        Ok(())
    }

    fn route(&mut self, output: Value, route: &Route) -> Result<()> {
        if !self.floats.contains_key(&route.logits) {
            self.whole_floats([route.logits])?;
        }
        let (logits, weights) = (self.floats[&route.logits], self.new_floats(output));
        let stage = Routing::new(&mut self.plan, self.program.node(output), route, logits, weights)?;
        self.choices.insert(output, stage.choices);
        self.plan.push(stage);
        Ok(())
    }

    /// The experts' products are a stage; the chain that reads their sum adds them up.
    fn experts(&mut self, output: Value, experts: &Experts) -> Result<()> {
        let input = self.in_panels(experts.input)?;
        let unrouted = || Error::Unsupported("experts whose routes are also used for all rows, on CUDA".to_owned());
        let choices = *self.choices.get(&experts.routes).ok_or_else(unrouted)?;
        let stage = Mixture::new(&mut self.plan, self.program.node(output).rows, experts, input, choices);
        self.mixtures.insert(output, stage.outputs);
        self.plan.push(stage);
        Ok(())
    }

    fn new_floats(&mut self, value: Value) -> Floats {
        let floats = self.fresh_floats(value);
        self.floats.insert(value, floats);
        floats
    }

    fn new_panels(&mut self, value: Value) -> BufferId {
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

    fn in_panels(&mut self, value: Value) -> Result<BufferId> {
        if !self.panels.contains_key(&value) {
            let sink = Sink::Panels(value, self.fresh_panels(value));
            self.run_rowwise(vec![sink], None)?;
        }
        Ok(self.panels[&value])
    }

    /// Puts values in memory as f32 with no parts left to add.
    fn whole_floats<const N: usize>(&mut self, values: [Value; N]) -> Result<[Floats; N]> {
        let missing = values.into_iter().filter(|value| self.floats.get(value).is_none_or(|floats| floats.split));
        let missing: BTreeSet<_> = missing.collect();
        let sinks = missing.into_iter().map(|value| Sink::Floats(value, self.fresh_floats(value))).collect();
        self.run_rowwise(sinks, None)?;
        Ok(values.map(|value| self.floats[&value]))
    }

    /// The input that a node reads from other columns or rows than it writes, which must therefore be in memory.
    fn gathered_input(&self, value: Value) -> Option<Value> {
        let node = self.program.node(value);
        match node.op {
            _ if self.windows.contains_key(&value) => None,
            Op::Columns { input, .. } | Op::SelectRows { input } => Some(input),
            Op::Mul { right, .. } if self.program.node(right).width != node.width => Some(right),
            _ => None,
        }
    }

    fn inputs_in_registers(&self, value: Value) -> Vec<Value> {
        if self.windows.contains_key(&value) || self.mixtures.contains_key(&value) {
            return Vec::new();
        }
        let mut inputs = self.program.node(value).op.inputs();
        inputs.retain(|&input| Some(input) != self.gathered_input(value));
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

    /// Fills `sinks`, which serve the node `served`, and stores every other result on the way that is read later.
    fn run_rowwise(&mut self, mut sinks: Vec<Sink>, served: Option<Value>) -> Result<()> {
        if sinks.is_empty() {
            return Ok(());
        }
        let wanted = |sinks: &[Sink]| sinks.iter().flat_map(Sink::values).collect::<Vec<_>>();
        let gathered = self.waiting_ancestors(wanted(&sinks)).into_iter().filter_map(|v| self.gathered_input(v));
        let gathered: BTreeSet<_> = gathered.collect();
        for input in gathered {
            if !self.floats.contains_key(&input) {
                self.whole_floats([input])?;
            }
        }
        let nodes = self.waiting_ancestors(wanted(&sinks));
        for &value in &nodes {
            let later =
                self.readers[value.0].iter().filter(|&reader| !nodes.contains(reader) && Some(*reader) != served);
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
                Sink::Queries { .. } | Sink::Cache { .. } => {}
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
