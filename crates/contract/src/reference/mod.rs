//! Runs a program over one stream in f64, carrying with each number a bound derived from its operands.

mod attention;
mod branches;
pub(crate) mod draft;
mod experts;
mod fp8;
mod indexer;
mod product;
mod recurrent;
mod rowwise;
pub(crate) mod sampler;

use verbatim_program::{
    Attend, AttendChosen, BranchOp, Choose, Dataflow, DraftOp, DraftStyle, Encoding, Error, Imagery, Keep, LastKey,
    Node, Op, Patches, Pixels, Program, Result, Sight, SparseOp, Token, Value, VisionOp,
};

use crate::rounding::{Bounded, Rounding, Row};
use attention::Cache;
use product::Weights;

/// The logits of each of `tokens`, from position 0, with no rounding anywhere.
pub fn reference_logits(program: &Program, tokens: &[u32]) -> Result<Vec<Vec<f64>>> {
    let every_row: Vec<usize> = (0..tokens.len()).collect();
    Ok(values(&interpret(program, Rounding::NONE, 0, tokens, &every_row)?))
}

/// The draft pass's logits with no rounding anywhere, after the target has run `known`. `rows` are the pass's tokens
/// from the anchor on: one segment of a block, or one for each step of a chain.
pub fn reference_draft_logits(program: &Program, known: &[u32], rows: &[u32]) -> Result<Vec<Vec<f64>>> {
    let pass = program.draft_pass().ok_or_else(|| Error::InvalidStep("the program has no draft pass".to_owned()))?;
    let (mut memory, mut logits) = (Memory::new(program), Vec::new());
    run_pass(program, Rounding::NONE, 0, known, &[known.len() - 1], &mut memory)?;
    let width = if matches!(pass.style, DraftStyle::Block { .. }) { rows.len() } else { 1 };
    for (step, tokens) in rows.chunks(width).enumerate() {
        let start = known.len() + if pass.style == (DraftStyle::Chain { advances: true }) { step } else { 0 };
        let every_row: Vec<usize> = (0..width).collect();
        logits.extend(run_pass(&pass.program, Rounding::NONE, start, tokens, &every_row, &mut memory)?.logits);
    }
    Ok(values(&logits))
}

/// The rows that a tower makes of a picture, with no rounding anywhere.
pub fn reference_picture_rows(program: &Program, patches: Patches, pixels: Pixels) -> Result<Vec<Vec<f64>>> {
    Ok(values(&encode(program, Rounding::NONE, patches, pixels)?))
}

/// The logits of each of `tokens`, from position 0, among which are pictures, with no rounding anywhere.
pub fn reference_logits_with(program: &Program, tokens: &[u32], imagery: Imagery) -> Result<Vec<Vec<f64>>> {
    Ok(values(&interpret_with(program, Rounding::NONE, tokens, imagery)?))
}

pub(crate) fn interpret_with(
    program: &Program,
    rounding: Rounding,
    tokens: &[u32],
    imagery: Imagery,
) -> Result<Vec<Row>> {
    let (every_row, mut memory) = (Vec::from_iter(0..tokens.len()), Memory { imagery, ..Memory::new(program) });
    Ok(run_pass(program, rounding, 0, tokens, &every_row, &mut memory)?.logits)
}

/// Takes a whole picture through each of a tower's passes.
pub(crate) fn encode(program: &Program, rounding: Rounding, patches: Patches, pixels: Pixels) -> Result<Vec<Row>> {
    let (mut encoding, mut memory, mut rows) =
        (Encoding::new(program, patches, pixels)?, Memory::new(program), Vec::new());
    while let Some((pass, mut step)) = encoding.next_step(pixels, usize::MAX) {
        let (pass, segment) = (program.passes().nth(pass).expect("a round runs a pass"), step.segments.remove(0));
        let id = |token: &Token| if let Token::Known(id) = *token { id } else { unreachable!("a tower picks nothing") };
        let tokens: Vec<u32> = segment.tokens.iter().map(id).collect();
        memory.imagery = segment.imagery;
        rows = run_pass(pass, rounding, 0, &tokens, &Vec::from_iter(0..tokens.len()), &mut memory)?.logits;
    }
    Ok(rows)
}

fn values(rows: &[Row]) -> Vec<Vec<f64>> {
    rows.iter().map(|row| row.iter().map(|logit| logit.value).collect()).collect()
}

/// The logits of the rows `wanted` of a stream whose first token stands at position `start`.
pub(crate) fn interpret(
    program: &Program,
    rounding: Rounding,
    start: usize,
    tokens: &[u32],
    wanted: &[usize],
) -> Result<Vec<Row>> {
    Ok(run_pass(program, rounding, start, tokens, wanted, &mut Memory::new(program))?.logits)
}

/// What one pass over a stream leaves for the next, and the stream's pictures.
pub(crate) struct Memory {
    caches: Vec<Cache>,
    /// For the newest pick.
    carried: Row,
    sheet: Vec<Row>,
    imagery: Imagery,
}

impl Memory {
    pub fn new(program: &Program) -> Self {
        let caches = vec![Cache::default(); program.caches().len()];
        Self { caches, carried: Row::new(), sheet: Vec::new(), imagery: Imagery::default() }
    }

    /// As it was when the stream had `depth` rows, of which the last carried `carried`.
    pub fn at(&self, depth: usize, carried: Option<&Row>) -> Self {
        let caches = self.caches.iter().map(|cache| cache.before(depth)).collect();
        Self { caches, carried: carried.cloned().unwrap_or_default(), sheet: Vec::new(), imagery: self.imagery.clone() }
    }
}

/// For each row that was wanted. A program with no selector has no `gates`, and one that carries nothing no `carry`.
pub(crate) struct Outputs {
    pub logits: Vec<Row>,
    pub gates: Vec<Row>,
    pub carry: Vec<Row>,
}

/// Runs `tokens` as one segment from position `start`. Folded state starts afresh.
pub(crate) fn run_pass(
    program: &Program,
    rounding: Rounding,
    start: usize,
    tokens: &[u32],
    wanted: &[usize],
    memory: &mut Memory,
) -> Result<Outputs> {
    if let Some(token) = tokens.iter().find(|&&token| token as usize >= program.embedded_tokens().max(1)) {
        return Err(Error::InvalidStep(format!("token {token} of {}", program.embedded_tokens())));
    }
    let every_row: Vec<usize> = (0..tokens.len()).collect();
    let mut run = Run { program, rounding, start, tokens, values: Vec::new(), memory };
    let dataflow = Dataflow::new(program);
    for ((value, node), needs_every_row) in program.values().zip(needs_every_row(program)) {
        run.store(&node.op);
        let rows = run.node(node, if needs_every_row { &every_row } else { wanted })?;
        run.values.push(rows);
        for input in node.op.inputs() {
            if dataflow.readers(input).last() == Some(&value) && !dataflow.is_output(input) {
                run.values[input.0] = Vec::new();
            }
        }
    }
    let rows = |value: Value| -> Vec<Row> { wanted.iter().map(|&row| run.values[value.0][row].clone()).collect() };
    let carry = program.nodes().iter().position(|node| matches!(node.op, Op::Draft(DraftOp::Carry { .. })));
    let outputs = Outputs {
        logits: rows(program.logits()),
        gates: program.selector().map(|selector| rows(selector.gates)).unwrap_or_default(),
        carry: carry.map(Value).map(rows).unwrap_or_default(),
    };
    memory.carried = outputs.carry.last().cloned().unwrap_or_default();
    Ok(outputs)
}

/// For each node, whether its rows reach other rows than their own.
fn needs_every_row(program: &Program) -> Vec<bool> {
    let mut needs = vec![false; program.nodes().len()];
    for (index, node) in program.nodes().iter().enumerate().rev() {
        let reads_own_row = !node.op.reads_step()
            || matches!(node.op, Op::Rope { .. } | Op::Sparse(SparseOp::Choose(_) | SparseOp::Attend(_)));
        if needs[index] || !reads_own_row {
            node.op.inputs().into_iter().for_each(|input| needs[input.0] = true);
        }
    }
    needs
}

struct Run<'a> {
    program: &'a Program,
    rounding: Rounding,
    start: usize,
    tokens: &'a [u32],
    /// `[node][row]`. A row that nothing reads is empty, and so is a node after its last reader.
    values: Vec<Vec<Row>>,
    memory: &'a mut Memory,
}

impl Run<'_> {
    fn store(&mut self, op: &Op) {
        if let Op::Attend(Attend { fresh: Some((key, value)), cache, .. })
        | Op::Draft(DraftOp::Attend { attend: Attend { fresh: Some((key, value)), cache, .. }, .. })
        | Op::Draft(DraftOp::Store { key, value, cache }) = op
        {
            self.memory.caches[cache.0].store(self.start, &self.values[key.0], &self.values[value.0], self.rounding);
        } else if let Op::Sparse(SparseOp::Keep(Keep { key, value, cache })) = op {
            // A latent is its own value. An index keeps every row here, and is read only where a block ends.
            let [keys, values] = [*key, value.unwrap_or(*key)].map(|kept| &self.values[kept.0]);
            self.memory.caches[cache.0].store(self.start, keys, values, self.rounding);
        } else if let Op::Vision(VisionOp::Stash { input }) = op {
            self.memory.sheet.clone_from(&self.values[input.0]);
        }
    }

    fn attend(&self, attend @ Attend { query, cache, .. }: &Attend, sight: Sight, row: usize) -> Row {
        let (spec, position) = (self.program.caches()[cache.0], self.start + row);
        let first = self.program.page_groups()[spec.group].first_visible(position).max(sight.first);
        let end = match sight.last {
            LastKey::Own => position + 1,
            LastKey::Previous => position,
            LastKey::SegmentEnd => self.start + self.tokens.len(),
            LastKey::PictureEnd => self.memory.imagery.end_of_two_way_sight(position),
        };
        self.memory.caches[cache.0].attend(
            &self.values[query.0][row],
            spec,
            &Vec::from_iter(first..end),
            (attend.scale, attend.sinks.as_deref()),
            self.rounding,
        )
    }

    fn sparse(&self, op: &SparseOp, width: usize, row: usize) -> Row {
        let (caches, position) = (&self.memory.caches, self.start + row);
        let read = |value: Value| &self.values[value.0][row];
        match *op {
            SparseOp::Keep(_) => Row::new(),
            SparseOp::Pool(ref pool) => indexer::pool(&caches[pool.cache.0], &pool.offsets, width, position),
            SparseOp::Choose(Choose { query, weights, cache, selection }) => {
                indexer::choose(&caches[cache.0], read(query), weights.map(read), selection, position, self.rounding)
            }
            SparseOp::Attend(AttendChosen { query, chosen, selection, cache, scale, hidden }) => {
                let blocks: Vec<f32> = read(chosen).iter().map(|block| block.value as f32).collect();
                let visible: Vec<usize> = selection.positions(position, &blocks).skip(hidden).collect();
                let spec = self.program.caches()[cache.0];
                let output = caches[cache.0].attend(read(query), spec, &visible, (scale, None), self.rounding);
                // Nothing is known of a row whose choice is in doubt.
                output.into_iter().map(|x| x.widened(read(chosen)[0].bound)).collect()
            }
        }
    }

    fn vision(&self, op: VisionOp, width: usize, row: usize) -> Row {
        let position = self.start + row;
        match op {
            VisionOp::Given { input } => match (self.memory.imagery.given_row(position), input) {
                (Some(given), _) => given.iter().copied().map(Bounded::exact).collect(),
                (None, Some(input)) => self.values[input.0][row].clone(),
                (None, None) => vec![Bounded::default(); width],
            },
            VisionOp::Stash { .. } => Row::new(),
            VisionOp::Recall { every, first } => {
                self.memory.sheet[position * every + first..][..width / self.program.sheet_width()].concat()
            }
        }
    }

    fn node(&self, node: &Node, rows: &[usize]) -> Result<Vec<Row>> {
        let rounding = self.rounding;
        let all = |value: &Value| self.values[value.0].as_slice();
        let each = |compute: &dyn Fn(usize) -> Row| {
            let mut output = vec![Row::new(); self.tokens.len()];
            rows.iter().for_each(|&row| output[row] = compute(row));
            output
        };
        Ok(match &node.op {
            Op::Embed { table } => {
                let embed = |&token: &u32| product::embed(table, token as usize, rounding);
                self.tokens.iter().map(embed).collect::<Result<_>>()?
            }
            Op::Norm { input, group, epsilon, weight } => {
                each(&|row| rowwise::norm(&all(input)[row], *group, *epsilon, weight.as_deref()))
            }
            Op::Linear { input, weight, bias } => {
                let weights = Weights::read(weight, rounding)?;
                each(&|row| weights.times(&all(input)[row], bias.as_deref()))
            }
            Op::HeadLinear { input, weight, heads } => {
                let weights = Weights::read(weight, Rounding { fp8_inputs: false, ..rounding })?;
                each(&|row| weights.times_by_head(&all(input)[row], *heads))
            }
            Op::GroupSum { input, group } => each(&|row| rowwise::group_sum(&all(input)[row], *group)),
            Op::Activate { input, function } => each(&|row| rowwise::activate(&all(input)[row], *function)),
            Op::Add { left, right } => each(&|row| rowwise::add(&all(left)[row], &all(right)[row])),
            Op::Mul { left, right } => each(&|row| rowwise::mul(&all(left)[row], &all(right)[row])),
            Op::Scale { input, factors } => {
                let factors: Row = factors.iter().copied().map(Bounded::exact).collect();
                each(&|row| rowwise::mul(&all(input)[row], &factors))
            }
            Op::Shift { input, offsets } => {
                let offsets: Row = offsets.iter().cycle().take(node.width).copied().map(Bounded::exact).collect();
                each(&|row| rowwise::add(&all(input)[row], &offsets))
            }
            Op::Columns { input, start } => each(&|row| all(input)[row][*start..][..node.width].to_vec()),
            Op::Reorder { input, order } => {
                each(&|row| order.iter().map(|&column| all(input)[row][column as usize]).collect())
            }
            Op::Rope { input, rotary } => {
                each(&|row| rowwise::rope(&all(input)[row], rotary, self.start + row, &self.memory.imagery.places))
            }
            Op::Attend(attend) => each(&|row| self.attend(attend, attend.sight(), row)),
            Op::Conv(conv) => each(&|row| recurrent::conv(conv, &all(&conv.input)[..=row])),
            Op::Recur(recur) => recurrent::recur(recur, self.program.folds()[recur.fold.0], &self.values),
            Op::Route(route) => each(&|row| experts::route(route, &all(&route.logits)[row])),
            Op::Experts(op) => {
                let mixture = experts::Mixture::read(op, Rounding { fp8_inputs: false, ..rounding })?;
                each(&|row| mixture.apply(&all(&op.input)[row], &all(&op.routes)[row]))
            }
            Op::Ngram(ngram) => {
                let embed = |end: usize| -> Result<Row> {
                    let heads =
                        ngram.table_rows(&self.tokens[..end]).map(|row| product::embed(&ngram.table, row, rounding));
                    Ok(heads.collect::<Result<Vec<_>>>()?.concat())
                };
                (1..=self.tokens.len()).map(embed).collect::<Result<_>>()?
            }
            Op::Branch(BranchOp::Mix(mix)) => {
                each(&|row| branches::mix(mix, &all(&mix.input)[row], mix.weights.map(|weights| &all(&weights)[row])))
            }
            Op::Branch(BranchOp::Gates(gates)) => each(&|row| branches::gates(gates, &all(&gates.input)[row])),
            Op::Sparse(op) => each(&|row| self.sparse(op, node.width, row)),
            &Op::Vision(op) => each(&|row| self.vision(op, node.width, row)),
            Op::SelectRows { input } | Op::Draft(DraftOp::Carry { input }) => each(&|row| all(input)[row].clone()),
            Op::Share(_) => return Err(Error::Unsupported("a reference for a rank's share of a program".to_owned())),
            Op::Draft(DraftOp::Store { .. }) => Vec::new(),
            Op::Draft(DraftOp::Carried) => each(&|_| self.memory.carried.clone()),
            Op::Draft(DraftOp::Attend { attend, sight }) => each(&|row| self.attend(attend, *sight, row)),
            Op::Draft(DraftOp::SegmentConv { input, dynamic, taps, base }) => {
                each(&|row| draft::segment_conv(&all(input)[..=row], &all(dynamic)[row], *taps, base))
            }
            Op::Draft(DraftOp::Spread { input, tokens }) => {
                each(&|row| draft::spread(&all(input)[row], tokens, node.width))
            }
        })
    }
}
