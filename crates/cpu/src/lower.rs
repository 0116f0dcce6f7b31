//! Turns a program into a [`Plan`]. Fusion only moves work between loops: it never changes a rounding.

use std::collections::HashMap;
use std::mem::take;
use std::sync::Arc;

use verbatim_program::{
    Attend, Conv, DraftOp, Experts, Lifetime, Limits, Matrix, Op, Program, Rotary, RowSet, Sight, Value, place_buffers,
};

use crate::kernels::attend::span_buffer;
use crate::kernels::quantise::{BlockKind, quantised_width};
use crate::memory::Shape;
use crate::panels::Panels;
use crate::plan::{Buffer, Factor, Kernel, Mixture, Pass, Plan, Product, Stage, Work};

pub fn lower(program: &Program, limits: &Limits) -> Plan {
    let mut matrices = Vec::new();
    let mut weight_bytes = 0;
    for matrix in program.matrices() {
        let panels = Panels::new(matrix, weight_bytes);
        weight_bytes += panels.bytes();
        matrices.push((matrix.clone(), panels));
    }
    let panels = matrices.iter().cloned().collect();
    let (target, target_bytes) = lower_pass(program, limits, &panels);
    let (draft, draft_bytes) = program.draft_pass().map(|pass| lower_pass(&pass.program, limits, &panels)).unzip();
    Plan { target, draft, scratch_bytes: target_bytes.max(draft_bytes.unwrap_or(0)), matrices, weight_bytes }
}

/// Also returns the bytes of scratch that the pass needs.
fn lower_pass(program: &Program, limits: &Limits, panels: &HashMap<Matrix, Panels>) -> (Pass, usize) {
    let (count, selector) = (program.nodes().len(), program.selector());
    let carry = program.nodes().iter().find_map(|node| match node.op {
        Op::Draft(DraftOp::Carry { input }) => Some(input),
        _ => None,
    });
    let mut lowering = Lowering {
        program,
        limits,
        readers: program.readers(),
        results: [Some(program.logits()), selector.map(|it| it.gates), carry].into_iter().flatten().collect(),
        panels,
        kernels: Vec::new(),
        shapes: vec![Shape::default(); count],
        uses: vec![None; count],
        touched: Vec::new(),
        covered: vec![false; count],
        blocks: HashMap::new(),
        angles: Vec::new(),
    };
    for index in 0..count {
        if !lowering.covered[index] {
            lowering.node(Value(index));
        }
    }
    let (buffers, scratch_bytes) = lowering.place();
    let codebooks = selector.map(|it| [panels[&it.predecessors], panels[&it.successors]]);
    (Pass { program: program.clone(), kernels: lowering.kernels, buffers, carry, codebooks }, scratch_bytes)
}

struct Lowering<'a> {
    program: &'a Program,
    limits: &'a Limits,
    readers: Vec<Vec<Value>>,
    /// The values that are read after the last kernel.
    results: Vec<Value>,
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
}

impl Lowering<'_> {
    fn node(&mut self, value: Value) {
        let node = self.program.node(value);
        let work = match &node.op {
            Op::Linear { input, .. } => return self.products(*input, node.rows),
            Op::Experts(experts) => return self.experts(experts, value),
            Op::Attend(attend) => return self.attend(attend, Sight::CAUSAL, value),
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
            Op::Embed { table } => Work::Embed(self.panels[table]),
            Op::Rope { input, rotary } => {
                Work::Rope { input: *input, angles: self.angles(rotary), head_width: rotary.head_width }
            }
            op => Work::Op(op.clone()),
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
        let siblings: Vec<_> =
            self.readers[input.0].iter().filter_map(|&value| Some((value, self.weight(value)?))).collect();
        for (_, weight) in &siblings {
            self.prepare(input, weight, rows);
        }
        // A gate goes first, so that it can take its partner along.
        let mut siblings: Vec<_> = siblings.into_iter().map(|(value, _)| value).collect();
        siblings.sort_by_key(|&value| !matches!(self.sole_reader(value), Some((_, Op::Activate { .. }))));
        let mut products = Vec::new();
        for value in siblings {
            if !self.covered[value.0] {
                products.push(self.product(value));
            }
        }
        self.emit(Kernel::Products { rows, products });
    }

    /// The product of a linear node, with the nodes after it that nothing else needs.
    fn product(&mut self, linear: Value) -> Product {
        let Op::Linear { input, weight, bias } = &self.program.node(linear).op else { unreachable!("a linear node") };
        let mut product = Product { bias: bias.clone(), ..plain(self.factor(*input, weight), linear) };
        self.covered[linear.0] = true;
        if let Some((reader, &Op::Activate { function, .. })) = self.sole_reader(product.output) {
            product.activation = Some(function);
            self.absorb(reader, &mut product);
        }
        if let Some((reader, &Op::Mul { left, right })) = self.sole_reader(product.output)
            && let partner = if left == product.output { right } else { left }
            && let Op::Linear { input: shared, weight: other, bias: None } = &self.program.node(partner).op
            && shared == input
            && other.rows() == weight.rows()
            && !self.covered[partner.0]
            && self.sole_reader(partner).is_some()
        {
            product.times = Some(self.factor(*input, other));
            self.covered[partner.0] = true;
            self.absorb(reader, &mut product);
        }
        if let Some((reader, &Op::Add { left, right })) = self.sole_reader(product.output)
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

    fn experts(&mut self, experts: &Experts, output: Value) {
        let node = self.program.node(output);
        for list in experts.gate.iter().chain([&experts.up]) {
            self.prepare(experts.input, &list[0], node.rows);
        }
        let (choices, width) = (self.capacity(node.rows) * experts.active, experts.up[0].rows());
        let hidden = self.temporary(Shape { rows: choices, width });
        let between = BlockKind::of(experts.down[0].format()).map(|kind| Stage {
            work: Work::Quantise { input: hidden, kind },
            output: self.temporary(Shape { rows: choices, width: quantised_width(width) }),
        });
        let results = self.temporary(Shape { rows: choices, width: node.width });
        let (mut inward, mut outward) = (Vec::new(), Vec::new());
        for (index, (up, down)) in experts.up.iter().zip(&experts.down).enumerate() {
            let up = self.factor(experts.input, up);
            let gate = experts.gate.as_ref().map(|gates| self.factor(experts.input, &gates[index]));
            let (activation, times) = (Some(experts.activation), gate.and(Some(up)));
            inward.push(Product { activation, times, ..plain(gate.unwrap_or(up), hidden) });
            let input = between.as_ref().map_or(hidden, |stage| stage.output);
            outward.push(plain(Factor { panels: self.panels[down], input }, results));
        }
        let mixture = Mixture { routes: experts.routes, active: experts.active, inward, between, outward, output };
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
        Factor { panels: self.panels[weight], input }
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

    fn weight(&self, value: Value) -> Option<Matrix> {
        if let Op::Linear { weight, .. } = &self.program.node(value).op { Some(weight.clone()) } else { None }
    }

    fn sole_reader(&self, value: Value) -> Option<(Value, &Op)> {
        let &[reader] = self.readers[value.0].as_slice() else { return None };
        (!self.results.contains(&value)).then(|| (reader, &self.program.node(reader).op))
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
        self.results.iter().for_each(|result| lifetimes[result.0].last = self.kernels.len());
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
    use verbatim_program::{Builder, FloatType, Limits, Matrix};

    use super::lower;
    use crate::plan::{Kernel, Product, Stage, Work};

    const LIMITS: Limits = Limits { rows: 8, picks: 8, segments: 1, tentative: 0, context: 64 };
    /// Every name that [`parts`] can give. Its matches are exhaustive, so a new kernel must come here too.
    const PARTS: &str = "activate add angles attend columns conv embed experts mul norm quantise recur rope route scale \
        select-rows product product+bias product+activation product+times product+residual experts+quantise \
        store carried segment-conv spread";

    fn parts(kernel: &Kernel) -> Vec<&'static str> {
        let of_stage = |stage: &Stage| match &stage.work {
            Work::Op(op) if op.name() == "select rows" => "select-rows",
            Work::Op(op) => op.name(),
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
                times.map(|_| "product+times"),
                residual.map(|_| "product+residual"),
            ]
        };
        match kernel {
            Kernel::Rows { stages, .. } => stages.iter().map(of_stage).collect(),
            Kernel::Products { products, .. } => products.iter().flat_map(of_product).flatten().collect(),
            Kernel::Attend { .. } => vec!["attend"],
            Kernel::Store { .. } => vec!["store"],
            Kernel::SegmentConv { .. } => vec!["segment-conv"],
            Kernel::Conv { .. } => vec!["conv"],
            Kernel::Recur { .. } => vec!["recur"],
            Kernel::Experts { mixture, .. } => vec![mixture.between.as_ref().map_or("experts", |_| "experts+quantise")],
        }
    }

    #[test]
    fn the_contract_reaches_every_kernel_and_fusion() {
        let plans: Vec<_> = Suite::programs().unwrap().iter().map(|(_, program)| lower(program, &LIMITS)).collect();
        let passes = plans.iter().flat_map(|plan| plan.draft.iter().chain([&plan.target]));
        let reached: BTreeSet<_> = passes.flat_map(|pass| &pass.kernels).flat_map(parts).collect();
        assert_eq!(reached, PARTS.split_whitespace().collect());
    }

    #[test]
    fn a_tied_head_is_stored_once() {
        let table = Matrix::from_values("table", [32, 8], FloatType::Bf16, &[1.0; 256]).unwrap();
        let mut builder = Builder::new();
        let embedded = builder.embed(table.clone());
        let logits = builder.linear(embedded, table.clone(), None);
        assert_eq!(lower(&builder.finish(logits).unwrap(), &LIMITS).weight_bytes, table.stored_bytes());
    }
}
