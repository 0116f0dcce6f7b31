//! Turns a program into a [`Plan`]. Fusion only moves work between dispatches: it never changes a rounding.

mod attention;
mod branches;
mod folded;
mod formula;
mod mixture;
mod picks;
mod products;
mod sparse;
mod stage;
mod values;
mod vision;

use std::collections::{HashMap, HashSet};

use verbatim_program::{
    Dataflow, DraftOp, DraftStyle, Error, Lifetime, Limits, Matrix, Op, Program, Result, UNSCORED_LOGIT, Value,
    place_buffers,
};

use self::formula::{Formula, call, float, leaf, listed, word};
use self::stage::{Rows, Stage};
use crate::arithmetic::{BLOCK, SPAN, require_kernels, unsupported};
use crate::kernel::records::NONE;
use crate::layout::WORD_BYTES;
use crate::layout::stacks::Stacks;
use crate::layout::state::StateParts;
use crate::plan::{ALIGNMENT, BufferId, Capacity, Dispatch, Kept, List, Pass, Plan, Shape, StepTable, View};
use crate::settings::Settings;

/// Wider slices are hardly faster. They take more scratch, and on a small GPU long enough to freeze its display.
const MOST_ROWS: usize = 1024;
/// Each pick takes two rows of the vocabulary.
const MOST_PICKS: usize = 128;
/// Steps of up to this many rows can give each span of attention a workgroup at any context.
const ROWS_WITH_ALL_SPANS: usize = 8;
const MOST_SUMMARIES: usize = 4096;
/// Along one side of a grid. Many devices allow no more.
const MOST_WORKGROUPS: usize = 65_535;

/// The plan with the widest slices whose scratch fits in one binding, and whose grids a device can launch.
pub fn lower(program: &Program, limits: &Limits, settings: &Settings) -> Result<Plan> {
    // Tentative rows and a draft network's block must each be in one slice.
    let block = match program.draft_pass().map(|pass| pass.style) {
        Some(DraftStyle::Block { rows, .. }) => rows,
        Some(DraftStyle::Chain { .. }) | None => 1,
    };
    let fewest = block.max(limits.tentative);
    // So must a picture whose rows see one another, and only the limits say how large one may be.
    let fewest_rows = if has_two_way_pictures(program) { limits.rows.max(fewest) } else { fewest };
    let all_spans = (ROWS_WITH_ALL_SPANS * limits.context.div_ceil(SPAN)).min(MOST_SUMMARIES);
    for shrink in 0.. {
        let rows = (limits.rows.min(MOST_ROWS) >> shrink).max(fewest_rows);
        let picks = (limits.picks.min(MOST_PICKS) >> shrink).max(fewest);
        let plan =
            lower_for(program, limits, settings, Capacity { rows, picks, summaries: rows.max(all_spans >> shrink) })?;
        let (bytes, limit) = (plan.scratch_words * WORD_BYTES, settings.bindings.scratch);
        let longest = plan.passes.iter().map(|pass| longest_grid(pass, plan.capacity)).max().unwrap_or(0);
        let refusal = if bytes > limit {
            Error::OutOfMemory(format!(
                "a step of {rows} rows needs {bytes} bytes of activations, and the GPU can bind {limit}"
            ))
        } else if longest > MOST_WORKGROUPS {
            unsupported(format!("a step of {rows} rows that takes {longest} workgroups side by side"))
        } else {
            return Ok(plan);
        };
        if [rows, picks] == [fewest_rows, fewest] {
            return Err(refusal);
        }
    }
    unreachable!("slices shrink to the fewest rows")
}

fn has_two_way_pictures(program: &Program) -> bool {
    let is_two_way = program.nodes().iter().any(|node| matches!(&node.op, Op::Attend(attend) if attend.is_two_way));
    is_two_way && program.makes_picks() && program.given_width().is_some()
}

/// In the order of [`Plan::passes`].
fn passes_of(program: &Program) -> impl Iterator<Item = &Program> {
    program.passes().chain(program.draft_pass().map(|pass| &pass.program))
}

fn lower_for(program: &Program, limits: &Limits, settings: &Settings, capacity: Capacity) -> Result<Plan> {
    let (mut stacks, kept) = (Stacks::new(settings.bindings.weights), Kept::new(program, limits));
    let shared_matrices = shared_matrices(program);
    let lower_pass = |program: &Program| {
        require_kernels(program)?;
        let count = program.nodes().len();
        let lowering = Lowering {
            program,
            limits,
            settings,
            capacity,
            kept,
            dataflow: Dataflow::new(program),
            shared_matrices: &shared_matrices,
            stacks: &mut stacks,
            places: vec![None; count],
            formulas: vec![None; count],
            operands: HashMap::new(),
            choices: HashMap::new(),
            open_stages: Vec::new(),
            dispatches: Vec::new(),
            buffer_words: Vec::new(),
            tables: Vec::new(),
        };
        lowering.run()
    };
    let passes: Vec<Pass> = passes_of(program).map(lower_pass).collect::<Result<_>>()?;
    let ends = passes.iter().flat_map(|pass| &pass.buffers).map(|buffer| buffer.end);
    let (scratch_words, parts) = (ends.fold(kept.words(), usize::max), StateParts::new(program, limits));
    Ok(Plan { passes, stacks, parts, limits: *limits, capacity, kept, scratch_words })
}

/// The longest side of any grid of a pass. Those of attention are short, since a tile has several queries.
fn longest_grid(pass: &Pass, capacity: Capacity) -> usize {
    let extents = vec![1; pass.tables.len()];
    let sides = pass.dispatches.iter().filter_map(|dispatch| {
        let count = capacity.of(dispatch.rows).min(*dispatch.counts.end());
        let extents = extents.clone();
        dispatch.workgroups(&Shape { rows: count, picks: count, segments: count, has_adapters: true, extents })
    });
    sides.flatten().max().unwrap_or(0)
}

/// The matrices that more than one node reads, in any passes.
fn shared_matrices(program: &Program) -> HashSet<&Matrix> {
    let mut seen = HashSet::new();
    let matrices = passes_of(program).flat_map(Program::nodes).flat_map(|node| node.op.matrices());
    matrices.filter(|&matrix| !seen.insert(matrix)).collect()
}

/// The words from one row of floats to the next.
fn stride_of(width: usize) -> usize {
    width.next_multiple_of(BLOCK)
}

struct Lowering<'a> {
    program: &'a Program,
    limits: &'a Limits,
    settings: &'a Settings,
    capacity: Capacity,
    kept: Kept,
    dataflow: Dataflow<'a>,
    shared_matrices: &'a HashSet<&'a Matrix>,
    stacks: &'a mut Stacks,
    /// For each node, its floats, once they are in memory.
    places: Vec<Option<View>>,
    /// For each node that a stage can compute, how.
    formulas: Vec<Option<Formula>>,
    /// The inputs of products, by the group of integer weights that they are made for, or `None` for floats.
    operands: HashMap<(Value, Option<usize>), View>,
    /// For each router, its list of choices.
    choices: HashMap<Value, View>,
    /// The stages of the next dispatch.
    open_stages: Vec<Stage>,
    dispatches: Vec<Dispatch>,
    buffer_words: Vec<usize>,
    tables: Vec<StepTable>,
}

/// What lowering a node leaves of it.
enum Lowered {
    InMemory(View),
    Formula(Formula),
    /// It has no output, or has been accounted for in another way.
    Nothing,
}

impl Lowering<'_> {
    fn run(mut self) -> Result<Pass> {
        for (value, _) in self.program.values() {
            if self.places[value.0].is_some() || self.formulas[value.0].is_some() {
                continue;
            }
            match self.node(value)? {
                Lowered::InMemory(view) => self.places[value.0] = Some(view),
                Lowered::Formula(formula) => self.formulas[value.0] = Some(formula),
                Lowered::Nothing => {}
            }
        }
        let output = match self.program.vocabulary() {
            _ if self.program.makes_picks() => self.pick()?,
            0 => self.buffer_of(0, 0),
            _ => self.floats(self.program.logits()),
        };
        self.close_stages();
        let buffers = self.place(output.buffer);
        Ok(Pass { program: self.program.clone(), dispatches: self.dispatches, buffers, tables: self.tables, output })
    }

    fn node(&mut self, value: Value) -> Result<Lowered> {
        let node = self.program.node(value);
        let of = |input: &Value| Formula::Node(*input);
        Ok(Lowered::Formula(match &node.op {
            Op::Embed { table } => return self.embed(table, node.rows.into(), None).map(Lowered::InMemory),
            Op::Linear { .. } => return self.linear(value).map(|()| Lowered::Nothing),
            Op::Conv(conv) => return Ok(Lowered::InMemory(self.conv(conv))),
            Op::Recur(recur) => return Ok(Lowered::InMemory(self.recur(recur))),
            Op::Route(route) => return self.route(route, value).map(Lowered::InMemory),
            Op::Draft(op) => return self.draft_node(op, value),
            Op::Sparse(op) => return self.sparse_node(op, value),
            Op::Branch(op) => return self.branch_node(op, node.rows),
            &Op::Vision(op) => return Ok(self.vision_node(op, node.width)),
            Op::Share(_) => return Err(unsupported("a rank's share of a model")),
            // It is a view of its input, which `floats` finds.
            Op::Columns { .. } => return Ok(Lowered::Nothing),
            Op::Attend(attend) => self.attend(attend, attend.sight())?,
            Op::Experts(experts) => self.experts(experts, value)?,
            &Op::Norm { input, group, epsilon, ref weight } => weight
                .iter()
                .fold(Formula::Normed { input, group, epsilon }, |normed, weight| normed.times(listed(weight))),
            &Op::GroupSum { input, group } => Formula::Summed { input, group },
            Op::HeadLinear { input, weight, heads } => self.head_linear(*input, weight, *heads)?,
            Op::Ngram(_) => leaf("supplied", [word(self.table(StepTable::Supplied(value))), word(node.width)]),
            Op::Shift { input, offsets } => of(input).plus(listed(offsets)),
            Op::Activate { input, function } => of(input).activated(*function),
            Op::Add { left, right } => of(left).plus(of(right)),
            Op::Mul { left, right } if self.program.node(*right).width == node.width => of(left).times(of(right)),
            Op::Mul { left, right } => of(left).times(of(right).at(Formula::Row, word(0))),
            Op::Scale { input, factors } => of(input).times(listed(factors)),
            Op::Rope { input, rotary } => {
                let (angles, pairs) = (self.table(StepTable::Angles(rotary.clone())), rotary.frequencies.len());
                Formula::Rotated { input: *input, angles, head_width: rotary.head_width, pairs }
            }
            Op::Reorder { input, order } => {
                of(input).at(Formula::Row, call("listed_column", [word(List::Words(order.clone())), Formula::Column]))
            }
            Op::SelectRows { input } => of(input).at(call("row_of_pick", [Formula::Row]), Formula::Column),
        }))
    }

    fn draft_node(&mut self, op: &DraftOp, output: Value) -> Result<Lowered> {
        let width = self.program.node(output).width;
        Ok(Lowered::Formula(match *op {
            DraftOp::Store { key, value, cache } => {
                return self.store(key, Some(value), cache).map(|()| Lowered::Nothing);
            }
            DraftOp::Carry { input } => {
                let stage = self.stage_reading(input);
                self.push_stage(Stage { is_carried: true, ..stage });
                return Ok(Lowered::Nothing);
            }
            DraftOp::Carried => leaf("carried", [word(self.kept.carry_stride)]),
            DraftOp::Attend { ref attend, sight } => self.attend(attend, sight)?,
            DraftOp::SegmentConv { input, dynamic, taps, ref base } => {
                let group = base.len() / self.program.node(dynamic).width;
                let views =
                    [input, dynamic].map(|value| self.floats(value)).map(|view| [word(view), word(view.stride)]);
                leaf(
                    "segment_conv",
                    views.into_iter().flatten().chain([word(base), word(taps), word(width), word(group)]),
                )
            }
            DraftOp::Spread { input, ref tokens } => {
                let (input, mut places) = (self.floats(input), vec![NONE; width]);
                (0..).zip(tokens.iter()).for_each(|(place, &token)| places[token as usize] = place);
                leaf(
                    "spread",
                    [word(input), word(input.stride), word(List::Words(places.into())), float(UNSCORED_LOGIT)],
                )
            }
        }))
    }

    fn buffer_of(&mut self, rows: usize, stride: usize) -> View {
        self.buffer_words.push((rows * stride).next_multiple_of(ALIGNMENT));
        View { buffer: BufferId(self.buffer_words.len() - 1), start: 0, stride }
    }

    fn buffer(&mut self, rows: impl Into<Rows>, stride: usize) -> View {
        let Rows { set, times } = rows.into();
        self.buffer_of(self.capacity.of(set) * times, stride)
    }

    fn float_buffer(&mut self, rows: impl Into<Rows>, width: usize) -> View {
        self.buffer(rows, stride_of(width))
    }

    /// The index of a table of the step.
    fn table(&mut self, table: StepTable) -> usize {
        self.tables.iter().position(|known| *known == table).unwrap_or_else(|| {
            self.tables.push(table);
            self.tables.len() - 1
        })
    }

    fn push_stage(&mut self, stage: Stage) {
        if !self.open_stages.iter().all(|earlier| stage.can_join(earlier)) {
            self.close_stages();
        }
        self.open_stages.push(stage);
    }

    fn close_stages(&mut self) {
        if !self.open_stages.is_empty() {
            for dispatch in stage::dispatches(&std::mem::take(&mut self.open_stages)) {
                self.emit(dispatch);
            }
        }
    }

    /// Drops a dispatch that is for more rows than a slice can have.
    fn emit(&mut self, dispatch: Dispatch) {
        self.close_stages();
        if *dispatch.counts.start() <= self.capacity.of(dispatch.rows) && !dispatch.counts.is_empty() {
            self.dispatches.push(dispatch);
        }
    }

    /// Shares the scratch between buffers. The output is read after the last dispatch.
    fn place(&self, output: BufferId) -> Vec<std::ops::Range<usize>> {
        let mut uses: Vec<Option<(usize, usize)>> = vec![None; self.buffer_words.len()];
        let touched =
            self.dispatches.iter().enumerate().flat_map(|(index, it)| it.buffers().map(move |id| (index, id)));
        for (index, buffer) in touched.chain([(self.dispatches.len(), output)]) {
            uses[buffer.0].get_or_insert((index, index)).1 = index;
        }
        let lifetime = |(&size, uses): (&usize, Option<(usize, usize)>)| match uses {
            Some((first, last)) => Lifetime { size, first, last },
            None => Lifetime { size: 0, first: 0, last: 0 },
        };
        let lifetimes: Vec<Lifetime> = self.buffer_words.iter().zip(uses).map(lifetime).collect();
        let starts = place_buffers(&lifetimes).0.into_iter().map(|offset| self.kept.words() + offset);
        starts.zip(lifetimes).map(|(start, lifetime)| start..start + lifetime.size).collect()
    }
}
