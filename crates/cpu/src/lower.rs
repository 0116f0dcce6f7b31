//! Turns a program into a [`Plan`]. Fusion only moves work between loops: it never changes a rounding.

use std::collections::HashMap;
use std::mem::take;
use std::sync::Arc;

use verbatim_program::{
    Arithmetic, Attend, BranchOp, Conv, Dataflow, DraftOp, Error, Experts, Keep, Lifetime, Limits, Linear,
    MAX_ADAPTER_RANK, Matrix, Op, Partition, Program, Result, Rotary, RowSet, ShareOp, Sight, SparseOp, Value,
    place_buffers,
};

use crate::arithmetic::has_kernel_for;
use crate::kernels::attend::span_buffer;
use crate::kernels::quantise::{BlockKind, quantised_width};
use crate::memory::Shape;
use crate::panels::Panels;
use crate::plan::{
    Buffer, Change, Factor, Kernel, Mailbox, Mixture, Partner, Pass, Plan, Product, Sharing, Stage, Work,
};
use crate::simd::LANES;

pub fn lower(program: &Program, rules: &Arithmetic, limits: &Limits) -> Result<Plan> {
    let mut matrices = Vec::new();
    let mut weight_bytes = 0;
    for matrix in program.matrices() {
        let panels = Panels::new(matrix, weight_bytes);
        weight_bytes += panels.bytes();
        matrices.push((matrix.clone(), panels));
    }
    let panels = matrices.iter().cloned().collect();
    let lower = |program: &Program| {
        require_kernels(program, rules)?;
        Ok(lower_pass(program, limits, &panels))
    };
    let (target, target_bytes) = lower(program)?;
    let (draft, draft_bytes) = program.draft_pass().map(|pass| lower(&pass.program)).transpose()?.unzip();
    let (later, later_bytes): (_, Vec<_>) = program.passes().skip(1).map(lower).collect::<Result<_>>()?;
    let scratch_bytes = later_bytes.into_iter().chain(draft_bytes).fold(target_bytes, usize::max);
    Ok(Plan { target, draft, later, scratch_bytes, matrices, weight_bytes })
}

/// Refuses a pass of which some node is stamped with an order that no kernel follows.
fn require_kernels(program: &Program, rules: &Arithmetic) -> Result<()> {
    let orders = rules.stamp(program);
    for (value, node) in program.values() {
        let order = orders.of(value);
        if !has_kernel_for(order) {
            return Err(Error::Unsupported(format!("{} in the order {order:?} on a CPU", node.op.name())));
        }
    }
    Ok(())
}

/// Also returns the bytes of scratch that the pass needs.
fn lower_pass(program: &Program, limits: &Limits, panels: &HashMap<Matrix, Panels>) -> (Pass, usize) {
    let count = program.nodes().len();
    let mut lowering = Lowering {
        program,
        limits,
        dataflow: Dataflow::new(program),
        panels,
        kernels: Vec::new(),
        shapes: vec![Shape::default(); count],
        uses: vec![None; count],
        touched: Vec::new(),
        covered: vec![false; count],
        blocks: HashMap::new(),
        angles: Vec::new(),
        changes: Vec::new(),
    };
    for index in 0..count {
        if !lowering.covered[index] {
            lowering.node(Value(index));
        }
    }
    let (buffers, scratch_bytes) = lowering.place();
    let codebooks = program.selector().map(|it| [panels[&it.predecessors], panels[&it.successors]]);
    (Pass { program: program.clone(), kernels: lowering.kernels, buffers, codebooks }, scratch_bytes)
}

struct Lowering<'a> {
    program: &'a Program,
    limits: &'a Limits,
    dataflow: Dataflow<'a>,
    panels: &'a HashMap<Matrix, Panels>,
    kernels: Vec<Kernel>,
    shapes: Vec<Shape>,
    /// The first and the last kernel that use each buffer.
    uses: Vec<Option<(usize, usize)>>,
    /// The buffers of the kernel being put together.
    touched: Vec<Value>,
    /// The nodes that some kernel already computes.
    covered: Vec<bool>,
    blocks: HashMap<(Value, BlockKind), Value>,
    angles: Vec<(Arc<Rotary>, Value)>,
    /// Of the products being put together.
    changes: Vec<Change>,
}

impl<'a> Lowering<'a> {
    fn node(&mut self, value: Value) {
        let node = self.program.node(value);
        let work = match &node.op {
            Op::Linear { input, .. } => return self.products(*input, node.rows),
            Op::HeadLinear { input, weight, heads } => self.head_products(*input, weight, *heads, node.rows),
            Op::Experts(experts) => return self.experts(experts, None, value),
            Op::Share(op) => return self.share(op, value),
            Op::Attend(attend) => return self.attend(attend, attend.sight(), value),
            Op::Draft(DraftOp::Attend { attend, sight }) => return self.attend(attend, *sight, value),
            &Op::Draft(DraftOp::Store { key, value, cache }) => {
                self.touched.extend([key, value]);
                return self.emit(Kernel::Store { fresh: [key, value], cache });
            }
            &Op::Draft(DraftOp::SegmentConv { input, dynamic, ref base, .. }) => {
                return self.emit_op(Kernel::SegmentConv { input, dynamic, base: base.clone(), output: value }, value);
            }
            Op::Draft(DraftOp::Carry { .. }) => return,
            Op::Conv(conv) => {
                return self.emit_op(Kernel::Conv { conv: conv.clone(), by_tap: by_tap(conv), output: value }, value);
            }
            Op::Recur(recur) => return self.emit_op(Kernel::Recur { recur: recur.clone(), output: value }, value),
            &Op::Sparse(SparseOp::Keep(Keep { key, value, cache })) => {
                self.touched.extend(node.op.inputs());
                return self.emit(Kernel::Store { fresh: [key, value.unwrap_or(key)], cache });
            }
            &Op::Sparse(SparseOp::Choose(choose)) => {
                return self.emit_op(Kernel::Choose { choose, output: value }, value);
            }
            &Op::Sparse(SparseOp::Attend(attend)) => {
                return self.emit_op(Kernel::AttendChosen { attend, output: value }, value);
            }
            Op::Branch(BranchOp::Gates(gates)) => {
                return self.emit_op(Kernel::Gates { rows: node.rows, gates: gates.clone(), output: value }, value);
            }
            Op::Sparse(SparseOp::Pool(pool)) => Work::Pool(pool.clone()),
            &Op::Branch(BranchOp::Mix(mix)) => Work::Mix(mix),
            Op::Ngram(_) => Work::Supplied,
            &Op::Vision(op) => Work::Vision(op),
            Op::Shift { input, offsets } => Work::Shift { input: *input, offsets: offsets.clone() },
            &Op::GroupSum { input, group } => Work::GroupSum { input, group },
            Op::Embed { table } => Work::Embed(self.panels[table]),
            Op::Rope { input, rotary } => {
                Work::Rope { input: *input, angles: self.angles(rotary), head_width: rotary.head_width }
            }
            &Op::Norm { input, group, epsilon, ref weight } => {
                Work::Norm { input, group, epsilon, weight: weight.clone() }
            }
            &Op::Activate { input, function } => Work::Activate { input, function },
            &Op::Add { left, right } => Work::Add { left, right },
            &Op::Mul { left, right } => Work::Mul { left, right },
            Op::Scale { input, factors } => Work::Scale { input: *input, factors: factors.clone() },
            &Op::Columns { input, start } => Work::Columns { input, start },
            Op::Reorder { input, order } => Work::Reorder { input: *input, order: Arc::clone(order) },
            Op::Route(route) => Work::Route(route.clone()),
            &Op::SelectRows { input } => Work::SelectRows { input },
            Op::Draft(DraftOp::Carried) => Work::Carried,
            Op::Draft(DraftOp::Spread { input, tokens }) => Work::Spread { input: *input, tokens: Arc::clone(tokens) },
        };
        self.touched.extend(node.op.inputs());
        self.produce(value);
        self.emit_stage(node.rows, Stage { work, output: value });
    }

    fn attend(&mut self, attend: &Attend, sight: Sight, output: Value) {
        let cache = self.program.caches()[attend.cache.0];
        let heads = self.program.node(output).width / cache.head_width;
        let spans = self.temporary(span_buffer(heads, cache.head_width, self.limits));
        self.emit_op(Kernel::Attend { attend: attend.clone(), sight, spans, output }, output);
    }

    /// Lowers all the products of one input together, so that they share its blocks and one parallel loop.
    fn products(&mut self, input: Value, rows: RowSet) {
        let mut siblings = self.dataflow.siblings(input);
        for linear in &siblings {
            self.prepare(input, linear.weight, rows);
        }
        if self.program.takes_adapters() {
            self.shrink(input, rows, &siblings);
        }
        // A gate goes first, so that it can take its partner along.
        siblings.sort_by_key(|linear| self.dataflow.sole_activation(linear.node).is_none());
        let mut products = Vec::new();
        for linear in siblings {
            if !self.covered[linear.node.0] {
                products.push(self.product(linear));
            }
        }
        self.emit(Kernel::Products { rows, products });
    }

    fn shrink(&mut self, input: Value, rows: RowSet, linears: &[Linear]) {
        let shape = Shape { rows: self.capacity(rows), width: MAX_ADAPTER_RANK };
        let change = |linear: &Linear| Change { node: linear.node, rows, shrunk: self.temporary(shape) };
        self.changes = linears.iter().map(change).collect();
        self.touched.push(input);
        self.emit(Kernel::Shrink { input, changes: self.changes.clone() });
    }

    /// Makes each head a product of its own, and returns the work that puts their outputs side by side.
    fn head_products(&mut self, input: Value, weight: &Matrix, heads: usize, rows: RowSet) -> Work {
        let (capacity, outputs) = (self.capacity(rows), weight.rows() / heads);
        let mut inputs = Vec::new();
        for head in 0..heads {
            let output = self.temporary(Shape { rows: capacity, width: weight.columns() });
            self.touched.push(input);
            self.emit_stage(rows, Stage { work: Work::Columns { input, start: head * weight.columns() }, output });
            self.prepare(output, weight, rows);
            inputs.push(output);
        }
        let (mut products, mut runs) = (Vec::new(), Vec::new());
        for (head, input) in inputs.into_iter().enumerate() {
            // A head that starts inside a panel computes the lanes before it too.
            let panels = self.panels[weight].covering(head * outputs..(head + 1) * outputs);
            let output = self.temporary(Shape { rows: capacity, width: panels.rows });
            products.push(plain(Factor { panels, ..self.factor(input, weight) }, output));
            runs.push((output, head * outputs % LANES));
        }
        self.emit(Kernel::Products { rows, products });
        self.touched.extend(runs.iter().map(|&(output, _)| output));
        Work::Join(runs)
    }

    /// The product of a linear node, with the nodes after it that nothing else needs.
    fn product(&mut self, linear: Linear<'a>) -> Product {
        let main = self.linear_factor(linear);
        let mut product = Product { bias: linear.bias.cloned(), ..plain(main, linear.node) };
        self.covered[linear.node.0] = true;
        if let Some((reader, function)) = self.dataflow.sole_activation(linear.node) {
            product.activation = Some(function);
            self.absorb(reader, &mut product);
        }
        if let Some(pair) = self.dataflow.gated_pair(linear)
            && pair.up.bias.is_none()
            && !self.covered[pair.up.node.0]
        {
            product.times = Some(Partner { factor: self.linear_factor(pair.up), bias: None, clamp: None });
            self.covered[pair.up.node.0] = true;
            self.absorb(pair.output, &mut product);
        }
        if let Some((reader, &Op::Add { left, right })) = self.dataflow.sole_reader(product.output)
            && let residual = if left == product.output { right } else { left }
            && self.uses[residual.0].is_some()
        {
            product.residual = Some(residual);
            self.touched.push(residual);
            self.absorb(reader, &mut product);
        }
        self.produce(product.output);
        product
    }

    fn absorb(&mut self, reader: Value, product: &mut Product) {
        self.covered[reader.0] = true;
        product.output = reader;
    }

    fn share(&mut self, op: &ShareOp, output: Value) {
        let sharing = match op {
            ShareOp::Experts { held, hidden } => return self.experts(held, Some((op, hidden)), output),
            ShareOp::Gather { input, columns } => {
                Sharing::Gather { input: *input, columns: columns.clone(), mailbox: self.mailbox(op, columns, output) }
            }
            ShareOp::Take { input, runs } => Sharing::Take { input: *input, runs: Arc::clone(runs) },
            ShareOp::Embed { table, tokens } => {
                let mailbox = self.mailbox(op, tokens, output);
                Sharing::Embed { table: self.panels[table], tokens: tokens.clone(), mailbox }
            }
        };
        self.emit_op(Kernel::Share { rows: self.program.node(output).rows, sharing, output }, output);
    }

    /// Room for the exchange of `op`, which makes `output`.
    fn mailbox(&mut self, op: &ShareOp, partition: &Partition, output: Value) -> Mailbox {
        let (ranks, parcel) = (partition.ranks(), self.capacity(self.program.node(output).rows) * op.most_sent());
        let [sent, received] = [parcel, ranks * parcel].map(|width| self.temporary(Shape { rows: 1, width }));
        Mailbox { ranks, sent, received }
    }

    /// In a rank's share, `shared` is the op that holds these `experts`, and its partition of their hidden columns.
    fn experts(&mut self, experts: &Experts, shared: Option<(&ShareOp, &Partition)>, output: Value) {
        let node = self.program.node(output);
        for list in experts.gate.iter().chain([&experts.up]) {
            self.prepare(experts.input, &list[0], node.rows);
        }
        let (choices, width) = (self.capacity(node.rows) * experts.active, experts.down[0].columns());
        let computed = self.temporary(Shape { rows: choices, width: experts.up[0].rows() });
        let gathering = shared.map(|(op, columns)| {
            let (columns, mailbox) = (columns.clone(), self.mailbox(op, columns, output));
            (Sharing::Gather { input: computed, columns, mailbox }, self.temporary(Shape { rows: choices, width }))
        });
        let hidden = gathering.as_ref().map_or(computed, |(_, whole)| *whole);
        let between = BlockKind::of(experts.down[0].format()).map(|kind| Stage {
            work: Work::Quantise { input: hidden, kind },
            output: self.temporary(Shape { rows: choices, width: quantised_width(width) }),
        });
        let results = self.temporary(Shape { rows: choices, width: node.width });
        let (mut inward, mut outward) = (Vec::new(), Vec::new());
        for (index, (up, down)) in experts.up.iter().zip(&experts.down).enumerate() {
            let up = self.factor(experts.input, up);
            let gate = experts.gate.as_ref().map(|gates| self.factor(experts.input, &gates[index]));
            let biases = experts.biases.as_ref().map(|all| &all[index]);
            let times =
                gate.map(|_| Partner { factor: up, bias: biases.map(|own| own.up.clone()), clamp: experts.clamp });
            let (activation, bias) = (Some(experts.activation), biases.map(|own| own.gate.clone()));
            inward.push(Product { bias, activation, times, ..plain(gate.unwrap_or(up), computed) });
            let input = between.as_ref().map_or(hidden, |stage| stage.output);
            let (down, bias) =
                (Factor { panels: self.panels[down], input, change: None }, biases.map(|own| own.down.clone()));
            outward.push(Product { bias, ..plain(down, results) });
        }
        let (routes, active) = (experts.routes, experts.active);
        let mixture = Mixture { routes, active, inward, between, outward, gathering, output };
        self.emit_op(Kernel::Experts { rows: node.rows, mixture }, output);
    }

    /// Makes sure that `input` exists in the form that `weight` multiplies.
    fn prepare(&mut self, input: Value, weight: &Matrix, rows: RowSet) {
        let Some(kind) = BlockKind::of(weight.format()).filter(|&kind| !self.blocks.contains_key(&(input, kind)))
        else {
            return;
        };
        let output = self.temporary(Shape { rows: self.capacity(rows), width: quantised_width(weight.columns()) });
        self.blocks.insert((input, kind), output);
        self.touched.push(input);
        self.emit_stage(rows, Stage { work: Work::Quantise { input, kind }, output });
    }

    fn factor(&mut self, input: Value, weight: &Matrix) -> Factor {
        let input = BlockKind::of(weight.format()).map_or(input, |kind| self.blocks[&(input, kind)]);
        self.touched.push(input);
        Factor { panels: self.panels[weight], input, change: None }
    }

    fn linear_factor(&mut self, linear: Linear) -> Factor {
        let change = self.changes.iter().copied().find(|change| change.node == linear.node);
        self.touched.extend(change.map(|change| change.shrunk));
        Factor { change, ..self.factor(linear.input, linear.weight) }
    }

    fn angles(&mut self, rotary: &Arc<Rotary>) -> Value {
        if let Some(&(_, angles)) = self.angles.iter().find(|(known, _)| known == rotary) {
            self.touched.push(angles);
            return angles;
        }
        let output = self.temporary(Shape { rows: self.limits.rows, width: 2 * rotary.frequencies.len() });
        self.angles.push((Arc::clone(rotary), output));
        self.emit_stage(RowSet::All, Stage { work: Work::Angles(Arc::clone(rotary)), output });
        output
    }

    fn capacity(&self, rows: RowSet) -> usize {
        if rows == RowSet::All { self.limits.rows } else { self.limits.picks }
    }

    /// Gives a node a buffer, which the next kernel writes.
    fn produce(&mut self, value: Value) {
        let node = self.program.node(value);
        self.shapes[value.0] = Shape { rows: self.capacity(node.rows), width: node.width };
        self.touched.push(value);
    }

    /// A buffer that is no node's, which the next kernel writes.
    fn temporary(&mut self, shape: Shape) -> Value {
        let value = Value(self.shapes.len());
        self.shapes.push(shape);
        self.uses.push(None);
        self.touched.push(value);
        value
    }

    fn emit_op(&mut self, kernel: Kernel, output: Value) {
        self.touched.extend(self.program.node(output).op.inputs());
        self.produce(output);
        self.emit(kernel);
    }

    fn emit_stage(&mut self, rows: RowSet, stage: Stage) {
        let open = self.kernels.pop_if(|last| matches!(last, Kernel::Rows { rows: theirs, .. } if *theirs == rows));
        let mut stages = if let Some(Kernel::Rows { stages, .. }) = open { stages } else { Vec::new() };
        stages.push(stage);
        self.emit(Kernel::Rows { rows, stages });
    }

    fn emit(&mut self, kernel: Kernel) {
        let index = self.kernels.len();
        self.kernels.push(kernel);
        for value in take(&mut self.touched) {
            self.uses[value.0].get_or_insert((index, index)).1 = index;
        }
    }

    fn place(&self) -> (Vec<Buffer>, usize) {
        let lifetime = |(shape, uses): (&Shape, &Option<(usize, usize)>)| {
            let (first, last) = uses.unwrap_or_default();
            Lifetime { size: shape.bytes(), first, last }
        };
        let mut lifetimes: Vec<_> = self.shapes.iter().zip(&self.uses).map(lifetime).collect();
        // Outputs, and the rows that are carried, are read after the last kernel.
        let carry = self.program.carry();
        for (value, _) in self.program.values() {
            if self.dataflow.is_output(value) || carry == Some(value) {
                lifetimes[value.0].last = self.kernels.len();
            }
        }
        let (offsets, total) = place_buffers(&lifetimes);
        (offsets.into_iter().zip(&self.shapes).map(|(offset, &shape)| Buffer { offset, shape }).collect(), total)
    }
}

fn plain(main: Factor, output: Value) -> Product {
    Product { main, bias: None, activation: None, times: None, residual: None, output }
}

fn by_tap(conv: &Conv) -> Vec<f32> {
    (0..conv.taps).flat_map(|tap| conv.weight.iter().skip(tap).step_by(conv.taps).copied()).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use verbatim_contract::Suite;
    use verbatim_program::{Arithmetic, Builder, FloatType, Limits, Matrix};

    use super::lower;
    use crate::arithmetic::RULES;
    use crate::plan::{Kernel, Product, Stage, Work};

    const LIMITS: Limits = Limits { rows: 8, picks: 8, segments: 1, tentative: 0, context: 64 };
    /// Every name that [`parts`] can give. Its matches are exhaustive, so a new kernel must come here too.
    const PARTS: &str = "activate add angles attend columns conv embed experts mul norm quantise recur rope route scale \
        select-rows product product+bias product+activation product+times product+residual experts+quantise \
        store carried segment-conv spread reorder shift group-sum join mix pool supplied vision choose attend-chosen gates";

    fn parts(kernel: &Kernel) -> Vec<&'static str> {
        let of_stage = |stage: &Stage| match &stage.work {
            Work::Norm { .. } => "norm",
            Work::Activate { .. } => "activate",
            Work::Add { .. } => "add",
            Work::Mul { .. } => "mul",
            Work::Scale { .. } => "scale",
            Work::Columns { .. } => "columns",
            Work::Reorder { .. } => "reorder",
            Work::Shift { .. } => "shift",
            Work::GroupSum { .. } => "group-sum",
            Work::Join(_) => "join",
            Work::Mix(_) => "mix",
            Work::Pool(_) => "pool",
            Work::Supplied => "supplied",
            Work::Vision(_) => "vision",
            Work::Route(_) => "route",
            Work::SelectRows { .. } => "select-rows",
            Work::Carried => "carried",
            Work::Spread { .. } => "spread",
            Work::Embed(_) => "embed",
            Work::Angles(_) => "angles",
            Work::Rope { .. } => "rope",
            Work::Quantise { .. } => "quantise",
        };
        let of_product = |Product { main: _, bias, activation, times, residual, output: _ }: &Product| {
            [
                Some("product"),
                bias.as_ref().map(|_| "product+bias"),
                activation.map(|_| "product+activation"),
                times.as_ref().map(|_| "product+times"),
                residual.map(|_| "product+residual"),
            ]
        };
        match kernel {
            Kernel::Rows { stages, .. } => stages.iter().map(of_stage).collect(),
            Kernel::Products { products, .. } => products.iter().flat_map(of_product).flatten().collect(),
            Kernel::Attend { .. } => vec!["attend"],
            Kernel::Choose { .. } => vec!["choose"],
            Kernel::AttendChosen { .. } => vec!["attend-chosen"],
            Kernel::Gates { .. } => vec!["gates"],
            Kernel::Store { .. } => vec!["store"],
            Kernel::SegmentConv { .. } => vec!["segment-conv"],
            Kernel::Conv { .. } => vec!["conv"],
            Kernel::Recur { .. } => vec!["recur"],
            // It takes several ranks to run these, so the tests of ranks do.
            Kernel::Share { .. } => vec![],
            // The gate of adapters makes every subject take them.
            Kernel::Shrink { .. } => vec![],
            Kernel::Experts { mixture, .. } => vec![mixture.between.as_ref().map_or("experts", |_| "experts+quantise")],
        }
    }

    #[test]
    fn the_contract_reaches_every_kernel_and_fusion() {
        let programs = Suite::programs().unwrap();
        let plans: Vec<_> = programs.iter().map(|(_, program)| lower(program, &RULES, &LIMITS).unwrap()).collect();
        let passes = plans.iter().flat_map(|plan| plan.draft.iter().chain([&plan.target]).chain(&plan.later));
        let reached: BTreeSet<_> = passes.flat_map(|pass| &pass.kernels).flat_map(parts).collect();
        assert_eq!(reached, PARTS.split_whitespace().collect());
    }

    #[test]
    fn a_tied_head_is_stored_once() {
        let table = Matrix::from_values("table", [32, 8], FloatType::Bf16, &[1.0; 256]).unwrap();
        let mut builder = Builder::new();
        let embedded = builder.embed(table.clone());
        let logits = builder.linear(embedded, table.clone(), None);
        let plan = lower(&builder.finish(logits).unwrap(), &RULES, &LIMITS).unwrap();
        assert_eq!(plan.weight_bytes, table.stored_bytes());
    }

    #[test]
    fn an_order_that_no_kernel_follows_is_refused() {
        let (programs, other) = (Suite::programs().unwrap(), Arithmetic::CUDA_1);
        for (op, rules) in [
            ("linear", Arithmetic { split: other.split, ..RULES }),
            ("norm", Arithmetic { norm: other.norm, ..RULES }),
            ("attend", Arithmetic { attention: other.attention, ..RULES }),
            ("recur", Arithmetic { recurrence: other.recurrence, ..RULES }),
            ("route", Arithmetic { router_lanes: other.router_lanes, ..RULES }),
            ("branch gates", Arithmetic { branch_gates: other.branch_gates, ..RULES }),
            ("choose", Arithmetic { indexer_lanes: other.indexer_lanes, ..RULES }),
        ] {
            let refusal = programs.iter().find_map(|(_, program)| lower(program, &rules, &LIMITS).err()).expect(op);
            assert!(refusal.to_string().contains(&format!("{op} in the order")), "{refusal}");
        }
    }
}
