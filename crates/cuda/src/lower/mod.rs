//! Turns a program into stages. Large ops become stages in program order, and [`rows`] supplies their inputs.

mod rows;

use std::collections::{BTreeSet, HashMap};

use verbatim_program::{
    Activation, Attend, CacheId, CacheSpec, Conv, DraftOp, Error, Experts, Limits, Op, Program, Recur, Result, Rotary,
    Route, Sight, Value,
};

use crate::encode::MOST_PAGE_GROUPS;
use crate::pack::{Member, Pack, TILE};
use crate::plan::{BufferId, Floats, Plan, Size};
use crate::stage::attention::{Attention, Kind, cache_bytes};
use crate::stage::folded::{ConvWindow, Recurrence};
use crate::stage::mixture::{ExpertOutputs, Mixture, Routes, Routing};
use crate::stage::product::{Epilogue, Product, is_split};
use crate::stage::rowwise::Sink;
use crate::stage::sample::{Sample, Select};
use crate::stage::{Argument, Region, inputs};
use crate::target::Target;
use crate::weights::Weights;

/// The plan, and where it leaves the logits. `weights` are those that an earlier pass has placed.
pub fn lower(program: &Program, limits: &Limits, target: &Target, weights: Weights) -> Result<(Plan, Floats)> {
    if program.page_groups().len() > MOST_PAGE_GROUPS {
        return Err(Error::Unsupported(format!("more than {MOST_PAGE_GROUPS} attention windows on CUDA")));
    }
    let mut lowering = Lowering::new(program, Plan::new(program, *target, *limits, weights));
    let nodes = || program.nodes().iter().enumerate().map(|(index, node)| (Value(index), &node.op));
    // Carried rows are copied out before this pass's own can overwrite them.
    for (value, _) in nodes().filter(|(_, op)| matches!(op, Op::Draft(DraftOp::Carried))) {
        lowering.whole_floats([value])?;
    }
    for (value, op) in nodes() {
        match op {
            _ if lowering.fused.contains(&value) => {}
            Op::Embed { table } => drop(lowering.floats.insert(value, inputs::embed(&mut lowering.plan, table))),
            Op::Linear { input, .. } => lowering.linears_of(*input)?,
            Op::Attend(attend) => lowering.attend(value, attend, Sight::CAUSAL)?,
            Op::Conv(conv) => lowering.conv(value, conv)?,
            Op::Recur(recur) => lowering.recur(value, recur)?,
            Op::Route(route) => lowering.route(value, route)?,
            Op::Experts(experts) => lowering.experts(value, experts)?,
            Op::Draft(DraftOp::Attend { attend, sight }) => lowering.attend(value, attend, *sight)?,
            &Op::Draft(DraftOp::Store { key, value: stored, cache }) => {
                lowering.stores.push((value, lowering.cache_sink((key, stored), cache)));
            }
            &Op::Draft(DraftOp::Carry { input }) => lowering.run_rowwise(vec![Sink::Carry(input)], &[value])?,
            _ => {}
        }
    }
    lowering.run_stores()?;
    let [logits] = lowering.whole_floats([program.logits()])?;
    let sample = Sample::new(&mut lowering.plan, logits, program.vocabulary())?;
    match program.selector() {
        Some(selector) => {
            let [gates] = lowering.whole_floats([selector.gates])?;
            let select = Select::new(&mut lowering.plan, sample, selector, gates);
            lowering.plan.push(select);
        }
        None => lowering.plan.push(sample),
    }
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
    routes: HashMap<Value, Routes>,
    mixtures: HashMap<Value, ExpertOutputs>,
    windows: HashMap<Value, ConvWindow>,
    /// Each cache's offset in a page.
    cache_offsets: Vec<usize>,
    /// A draft network's stores, which wait to share a kernel.
    stores: Vec<(Value, Sink)>,
}

impl<'a> Lowering<'a> {
    fn new(program: &'a Program, mut plan: Plan) -> Self {
        let mut cache_offsets = Vec::new();
        for cache in program.caches() {
            cache_offsets.push(plan.page_bytes[cache.group]);
            plan.page_bytes[cache.group] += cache_bytes(cache);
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
        let (floats, panels, fused, routes, mixtures, windows, stores) = Default::default();
        Self {
            program,
            readers: program.readers(),
            plan,
            floats,
            panels,
            fused,
            angles,
            routes,
            mixtures,
            windows,
            cache_offsets,
            stores,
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

    fn is_output(&self, value: Value) -> bool {
        value == self.program.logits() || self.program.selector().is_some_and(|selector| selector.gates == value)
    }

    fn feeds_only_products(&self, value: Value) -> bool {
        !self.is_output(value) && self.readers[value.0].iter().all(|&reader| self.wants_panels(reader, value))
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

    /// The cache's place in page 0.
    fn cache_place(&self, cache: CacheId) -> Argument {
        Argument::At(Region::Pages { group: self.program.caches()[cache.0].group }, self.cache_offsets[cache.0])
    }

    fn cache_sink(&self, (key, value): (Value, Value), cache: CacheId) -> Sink {
        let CacheSpec { group, head_width, .. } = self.program.caches()[cache.0];
        Sink::Cache { key, value, cache: self.cache_place(cache), group, head_width }
    }

    fn run_stores(&mut self) -> Result<()> {
        let (nodes, sinks): (Vec<_>, _) = self.stores.drain(..).unzip();
        self.run_rowwise(sinks, &nodes)
    }

    fn attend(&mut self, output: Value, attend: &Attend, sight: Sight) -> Result<()> {
        self.run_stores()?;
        let (node, spec) = (self.program.node(output), self.program.caches()[attend.cache.0]);
        let (head_width, sharers) = (spec.head_width, node.width / (spec.heads * spec.head_width));
        let kind = Kind { cache: spec, group: self.program.page_groups()[spec.group], sharers, sight };
        let cache = self.cache_place(attend.cache);
        let writes_panels = node.width.is_multiple_of(TILE) && self.feeds_only_products(output);
        let buffer = if writes_panels { self.new_panels(output) } else { self.new_floats(output).buffer };
        let stage = Attention::new(&mut self.plan, kind, cache, attend.scale, buffer, writes_panels)?;
        let mut sinks = vec![Sink::Queries { query: attend.query, buffer: stage.queries, head_width, sharers }];
        sinks.extend(attend.fresh.map(|fresh| self.cache_sink(fresh, attend.cache)));
        self.run_rowwise(sinks, &[output])?;
        self.plan.push(stage);
        Ok(())
    }

    /// A convolution runs inside the chains that read it. If only disjoint runs of its columns are read, perhaps after
    /// an activation, then each run is computed by the chain that wants it.
    fn conv(&mut self, output: Value, conv: &Conv) -> Result<()> {
        self.in_floats(conv.input)?;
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
        let (logits, weights) = (self.in_floats(route.logits)?, self.new_floats(output));
        let stage = Routing::new(&mut self.plan, self.program.node(output), route, logits, weights)?;
        self.routes.insert(output, stage.routes);
        self.plan.push(stage);
        Ok(())
    }

    /// The experts' products are a stage; the chain that reads their sum adds them up.
    fn experts(&mut self, output: Value, experts: &Experts) -> Result<()> {
        let input = self.in_panels(experts.input)?;
        let unrouted =
            || Error::Unsupported("experts whose routes also serve other rows or experts, on CUDA".to_owned());
        let routes = self.routes.remove(&experts.routes).ok_or_else(unrouted)?;
        let stage = Mixture::new(&mut self.plan, self.program.node(output).rows, experts, input, routes);
        self.mixtures.insert(output, stage.outputs);
        self.plan.push(stage);
        Ok(())
    }
}
