//! Writes a chain as CUDA C++. In that text, `at` is the thread's `Place` of `kernels/rowwise.cuh`.
//!
//! Names count from zero in each kernel, and addresses are parameters, so equal layers give equal text and compile once.

use std::collections::HashMap;
use std::fmt::Write;
use std::mem;

use verbatim_program::{
    Activation, BranchOp, CacheId, CacheKind, CacheSpec, Dataflow, DraftOp, Mix, NormOrder, Op, Orders, Pool, Program,
    RowSet, ShareOp, SparseOp, UNSCORED_LOGIT, Value, VisionOp,
};

use super::chain::{Chain, ChainInputs, Sink};
use super::recomputed::ScalarStep;
use crate::kernel::argument::{Access, Argument, CARRIED, PICKED_TOKENS, Parameter, SHEET};
use crate::kernel::constants::OCTET;
use crate::kernel::source::{activation_call, float_literal};
use crate::layout::Reservations;
use crate::layout::scratch::{Floats, supplied_stride};
use crate::stage::convolution::ConvolvedColumns;
use crate::stage::mixture::ExpertOutputs;
use crate::stage::share::{Parcels, ends};

/// Loads of a whole octet need an address that is a multiple of this many floats.
const ALIGNED_FLOATS: usize = 4;

/// What is passed for one of the kernel's parameters.
pub enum Operand {
    /// The same in every step.
    Fixed(Argument),
    /// The rows in the step's panels.
    PanelRows,
    /// The rows in each rank's parcel of f32.
    SentRows,
    /// The distance between the planes of a value over these rows; see [`Floats::plane`].
    Plane(RowSet, Floats),
}

/// One chain's statements.
#[derive(Default)]
pub struct Statements {
    /// Reads of constants and of the step, which need not wait for earlier kernels.
    pub before_wait: String,
    /// Reads of what earlier kernels wrote. They come first after the wait, so that they are all in flight at once.
    pub loads: String,
    pub work: String,
    /// The variable that holds each value that is in registers.
    variables: HashMap<Value, String>,
    /// The variable that stands in for `at`, while a thread computes other columns than its own.
    other_place: Option<String>,
}

impl Statements {
    fn at_place(&self, expression: &str) -> String {
        match &self.other_place {
            Some(place) if expression.contains("at.") => {
                format!("[&] {{ const auto& at = {place}; return {expression}; }}()")
            }
            _ => expression.to_owned(),
        }
    }

    /// Computes `expression` before the wait, and returns its variable.
    fn early(&mut self, expression: &str) -> String {
        let (name, expression) = (format!("c{}", self.before_wait.lines().count()), self.at_place(expression));
        let _ = writeln!(self.before_wait, "    const auto {name} = {expression};");
        name
    }

    /// Computes `expression` among the loads, and returns its variable.
    fn load(&mut self, expression: &str) -> String {
        let (name, expression) = (format!("m{}", self.loads.lines().count()), self.at_place(expression));
        let _ = writeln!(self.loads, "    const auto {name} = {expression};");
        name
    }

    /// The same for a read of an octet. Returns the expression for that octet.
    fn load_octet(&mut self, read: &str) -> String {
        format!("{}.take()", self.load(read))
    }

    /// Computes an octet after the loads, and returns its variable.
    fn octet(&mut self, expression: &str) -> String {
        let (name, expression) = (format!("v{}", self.work.lines().count()), self.at_place(expression));
        let _ = writeln!(self.work, "    const Octet {name} = {expression};");
        name
    }
}

/// Writes the chains of one kernel, and collects the parameters that they need.
pub struct Writer<'a, 'm> {
    memory: &'a mut Reservations<'m>,
    program: &'a Program,
    dataflow: &'a Dataflow<'a>,
    orders: &'a Orders,
    inputs: &'a ChainInputs,
    /// The parameters' declarations, each after a comma.
    pub signature: String,
    pub operands: Vec<Operand>,
}

impl<'a, 'm> Writer<'a, 'm> {
    pub fn new(
        memory: &'a mut Reservations<'m>,
        program: &'a Program,
        dataflow: &'a Dataflow<'a>,
        orders: &'a Orders,
        inputs: &'a ChainInputs,
    ) -> Self {
        Self { memory, program, dataflow, orders, inputs, signature: String::new(), operands: Vec::new() }
    }

    pub fn chain(&mut self, chain: &Chain) -> Statements {
        let mut code = Statements::default();
        chain.nodes.iter().for_each(|&value| self.compute(&mut code, value));
        for sink in &chain.sinks {
            let statement = self.store(&mut code, sink);
            let _ = writeln!(code.work, "    {statement};");
        }
        code
    }

    fn compute(&mut self, code: &mut Statements, value: Value) {
        let expression = match self.inputs.convolutions.get(&value) {
            Some(columns) => self.convolution(code, columns),
            None => self.expression(code, value),
        };
        let variable = code.octet(&expression);
        code.variables.insert(value, variable);
    }

    /// The expression for a thread's octet of `value`.
    fn expression(&mut self, code: &mut Statements, value: Value) -> String {
        let node = self.program.node(value);
        match &node.op {
            Op::Experts(experts) | Op::Share(ShareOp::Experts { held: experts, .. }) => {
                let ExpertOutputs { outputs, routes } = self.inputs.mixtures[&value];
                let (first, choices, places) =
                    (self.read(outputs.first), self.read(routes.choices), self.read(routes.places));
                format!("at.combine<{}>(Floats{{{first}, {}, 0}}, {choices}, {places})", experts.active, outputs.stride)
            }
            Op::Norm { input, group, epsilon, weight } => {
                let (input, tree) = (self.in_registers(code, *input), self.tree_of(value));
                let normalised = match self.inputs.norm_factors.get(&value) {
                    Some(&Floats { first, stride, .. }) => {
                        let factor = code.load(&format!("load({} + at.row * {stride})", self.read(first)));
                        format!("EACH({input}.at[i] * {factor})")
                    }
                    None => format!("at.normalise<{group}, {tree}>({input}, {})", float_literal(*epsilon)),
                };
                match weight {
                    Some(weight) => each_pair(&code.octet(&normalised), '*', &self.constant(code, weight)),
                    None => normalised,
                }
            }
            Op::GroupSum { input, group } => {
                format!("at.sum_group<{group}, {}>({})", self.tree_of(value), self.in_registers(code, *input))
            }
            // Its bounds may be weights, which differ from layer to layer.
            &Op::Activate { input, function: Activation::Clamp { low, high } } => {
                let input = self.in_registers(code, input);
                format!("EACH(clamp({input}.at[i], {}, {}))", self.read(low), self.read(high))
            }
            Op::Activate { input, function } => each_activated(*function, &self.in_registers(code, *input)),
            Op::Add { left, right } => {
                each_pair(&self.in_registers(code, *left), '+', &self.in_registers(code, *right))
            }
            Op::Mul { left, right } if self.program.node(*right).width != node.width => {
                let factor = self.scalar(code, *right, "0");
                format!("EACH({}.at[i] * {factor})", self.in_registers(code, *left))
            }
            Op::Mul { left, right } => {
                each_pair(&self.in_registers(code, *left), '*', &self.in_registers(code, *right))
            }
            Op::Scale { input, factors } => {
                each_pair(&self.in_registers(code, *input), '*', &self.constant(code, factors))
            }
            Op::Shift { input, offsets } => {
                each_pair(&self.in_registers(code, *input), '+', &self.constant(code, offsets))
            }
            Op::Branch(BranchOp::Mix(mix)) => self.mix(code, mix),
            Op::Sparse(SparseOp::Pool(pool)) => self.pool(code, pool),
            Op::Ngram(_) => {
                let earlier_nodes = self.program.nodes()[..value.0].iter();
                let earlier: usize = earlier_nodes.map(supplied_stride).sum();
                let first = format!("step->at<float>(step->supplied.first + {earlier} * step->rows.count)");
                code.load_octet(&format!("at.read<0>(Floats{{{first}, {}, 0}}, at.row)", supplied_stride(node)))
            }
            Op::Vision(VisionOp::Given { input }) => {
                let otherwise = input.map_or("EACH(0.0f)".to_owned(), |input| self.in_registers(code, input));
                format!("at.given_or({}, {otherwise})", code.early("step->given_floats(at.row)"))
            }
            &Op::Vision(VisionOp::Recall { every, first }) => {
                let (sheet, row) =
                    (self.read(SHEET), code.early(&format!("step->row(at.row).position * {every} + {first}")));
                code.load_octet(&format!("at.read<0>(Floats{{{sheet}, {}, 0}}, {row})", self.program.sheet_width()))
            }
            Op::Columns { input, start } => {
                let first_column = self.read(*start);
                let (misalignment, input) = (start % ALIGNED_FLOATS, self.in_memory(*input));
                code.load_octet(&format!("at.read<{misalignment}>({input}, at.row, {first_column})"))
            }
            Op::Reorder { input, order } => {
                let columns: Vec<f32> = order.iter().map(|&column| (column + 1) as f32).collect();
                let columns = self.constant(code, &columns);
                format!("at.gather({}, {columns}, 0.0f)", self.in_memory(*input))
            }
            Op::SelectRows { input } => {
                let row = code.early("step->at<Pick>(step->picks.first)[at.row].row");
                code.load_octet(&format!("at.read<0>({}, {row})", self.in_memory(*input)))
            }
            Op::Rope { input, rotary } => {
                let (input, angles) = (self.in_registers(code, *input), self.read(self.inputs.angles[&value]));
                let sizes = format!("{}, {}", rotary.head_width, rotary.frequencies.len());
                let turn = code.load(&format!("at.turn<{sizes}>({angles})"));
                format!("at.rotate<{sizes}>({input}, {turn})")
            }
            Op::Draft(DraftOp::Carried) => {
                let (first, pick) = (self.read(CARRIED), code.early("~step->row(at.row).token"));
                let stride = node.width.next_multiple_of(OCTET);
                code.load_octet(&format!("at.read<0>(Floats{{{first}, {stride}, 0}}, {pick})"))
            }
            Op::Draft(DraftOp::SegmentConv { input, dynamic, taps, base }) => {
                let groups = self.program.node(*dynamic).width / taps;
                let base = self.memory.weights.constant(base);
                let first_row = code.early("step->segment(step->row(at.row).segment).first_row");
                let (input, dynamic, base) = (self.in_memory(*input), self.in_memory(*dynamic), self.read(base));
                format!("at.convolve_segment<{taps}, {groups}>({input}, {dynamic}, {base}, {first_row})")
            }
            Op::Draft(DraftOp::Spread { input, tokens }) => {
                // Each token's column in the input, counting from 1. Zero marks a token that is not scored.
                let mut columns = vec![0.0; node.width];
                for (index, &token) in tokens.iter().enumerate() {
                    columns[token as usize] = (index + 1) as f32;
                }
                let columns = self.constant(code, &columns);
                format!("at.gather({}, {columns}, {})", self.in_memory(*input), float_literal(UNSCORED_LOGIT))
            }
            Op::Share(ShareOp::Gather { columns, .. }) => {
                let Parcels { first, stride } = self.inputs.parcels[&value];
                let (first, rows) = (self.read(first), self.count_of_step(Operand::SentRows));
                code.load_octet(&format!("at.joined<{stride}, {}>({first}, {rows})", ends(columns)))
            }
            Op::Share(ShareOp::Embed { tokens, .. }) => {
                let Parcels { first, stride } = self.inputs.parcels[&value];
                let (first, rows) = (self.read(first), self.count_of_step(Operand::SentRows));
                let token = code.load(&format!("token_of_row(step, at.row, {})", self.read(PICKED_TOKENS)));
                let row = format!("run_of<{}>({token}).rank * {rows} + at.row", ends(tokens));
                code.load_octet(&format!("at.read<0>(Floats{{{first}, {stride}, 0}}, {row})"))
            }
            Op::Share(ShareOp::Take { input, runs }) => {
                let columns: Vec<f32> = runs.iter().cloned().flatten().map(|column| (column + 1) as f32).collect();
                let columns = self.constant(code, &columns);
                format!("at.gather({}, {columns}, 0.0f)", self.in_memory(*input))
            }
            Op::Embed { .. }
            | Op::Linear { .. }
            | Op::Attend(_)
            | Op::Conv(_)
            | Op::Recur(_)
            | Op::Route(_)
            | Op::HeadLinear { .. }
            | Op::Vision(VisionOp::Stash { .. })
            | Op::Branch(BranchOp::Gates(_))
            | Op::Sparse(SparseOp::Keep(_) | SparseOp::Choose(_) | SparseOp::Attend(_))
            | Op::Draft(DraftOp::Store { .. } | DraftOp::Carry { .. } | DraftOp::Attend { .. }) => {
                unreachable!("{} is lowered before any chain reads it", node.op.name())
            }
        }
    }

    /// The threads whose sums one tree adds, for a norm or a group's sum.
    fn tree_of(&self, node: Value) -> usize {
        let NormOrder::Runs { tree, .. } = self.orders.norm(node) else {
            unreachable!("the arithmetic's norms are checked beside its constants");
        };
        tree
    }

    /// An expression for the float in one column of the row's `value`.
    fn scalar(&mut self, code: &mut Statements, value: Value, column: &str) -> String {
        let path = self.inputs.scalar_path(self.program, value);
        let loaded =
            code.load(&format!("{}.one(at.row, {} + {column})", self.in_memory(path.source), path.first_column));
        path.steps.iter().fold(loaded, |x, step| match *step {
            ScalarStep::Activate(function) => activation_call(function, &x),
            ScalarStep::Scale(factor) => format!("({x} * {})", float_literal(factor)),
        })
    }

    /// The variable that holds the octet of `value` at another `place` than the thread's own.
    fn elsewhere(&mut self, code: &mut Statements, value: Value, place: &str) -> String {
        code.other_place = Some(code.early(place));
        let own_variables = mem::take(&mut code.variables);
        for node in self.inputs.octet_path(self.program, self.dataflow, value).nodes {
            self.compute(code, node);
        }
        let variable = self.in_registers(code, value);
        (code.other_place, code.variables) = (None, own_variables);
        variable
    }

    fn mix(&mut self, code: &mut Statements, &Mix { input, weights, from, to }: &Mix) -> String {
        let width = self.program.node(input).width / from;
        let mut sum = String::new();
        for branch in 0..from {
            let x = self.elsewhere(code, input, &format!("at.in_branch<{from}, {width}>({branch})"));
            let column = format!("{} + at.column / {width}", branch * to);
            sum = match (weights.map(|weights| self.scalar(code, weights, &column)), branch) {
                (None, 0) => format!("{x}.at[i]"),
                (None, _) => format!("({sum} + {x}.at[i])"),
                (Some(weight), 0) => format!("{weight} * {x}.at[i]"),
                (Some(weight), _) => format!("fmaf({weight}, {x}.at[i], {sum})"),
            };
        }
        format!("EACH({sum})")
    }

    fn pool(&mut self, code: &mut Statements, Pool { cache, offsets }: &Pool) -> String {
        let (CacheSpec { group, head_width, .. }, state) = (self.program.caches()[cache.0], self.memory.state);
        let (rows, offsets) = (offsets.len() / head_width, self.memory.weights.constant(offsets));
        let pages = code.early(&format!("step->segment(step->row(at.row).segment).page_tables[{group}]"));
        let (first, page_bytes) = (self.read(state.cache(*cache, group)), self.read(state.page_bytes(group)));
        format!("at.pool<{rows}>(step, {pages}, {first}, {page_bytes}, {})", self.read(offsets))
    }

    fn convolution(&mut self, code: &mut Statements, columns: &ConvolvedColumns) -> String {
        let ConvolvedColumns { input, start, activation, channels, taps, weights, ring } = *columns;
        let state = self.memory.state;
        let segment = code.early("step->segment(step->row(at.row).segment)");
        let (input, start, weights) = (self.in_memory(input), self.read(start), self.read(weights));
        let weights = code.early(&format!("at.filter<{channels}, {taps}>({weights}, {start})"));
        let (ring, slot_floats) = (self.written(ring), self.read(state.slot_floats()));
        let ring_rows = state.rings.convolution_rows();
        let sum = format!(
            "at.convolve<{channels}, {taps}, {ring_rows}>({input}, {start}, {weights}, {ring}, {slot_floats}, {segment})"
        );
        match activation {
            Some(function) => each_activated(function, &code.octet(&sum)),
            None => sum,
        }
    }

    /// The statement that fills a sink.
    fn store(&mut self, code: &mut Statements, sink: &Sink) -> String {
        let values: Vec<_> = sink.values().into_iter().map(|value| self.in_registers(code, value)).collect();
        let values = values.join(", ");
        match *sink {
            Sink::Floats(_, floats) => format!("at.write({values}, {})", self.written(floats.first)),
            Sink::Carry(_) => format!("at.write({values}, {})", self.written(CARRIED)),
            Sink::Sheet(_) => {
                let position = code.early("step->row(at.row).position");
                format!("at.write_row({values}, {}, {position})", self.written(SHEET))
            }
            Sink::Panels(_, panels) => {
                let (to, rows) = (self.written(panels.0), self.count_of_step(Operand::PanelRows));
                format!("at.write_operand({values}, {to}, {rows})")
            }
            Sink::Fp8(_, rounded) => {
                let (codes, scales) = (self.written(rounded.codes.0), self.written(rounded.scales));
                format!("at.write_fp8({values}, {codes}, {scales}, {})", self.count_of_step(Operand::PanelRows))
            }
            Sink::Queries { panels, head_width, sharers, .. } => {
                let (to, rows) = (self.written(panels.0), self.count_of_step(Operand::PanelRows));
                format!("at.write_queries<{head_width}, {sharers}>({values}, {to}, {rows})")
            }
            Sink::Cache { cache, .. } | Sink::Keys { cache, .. } => self.store_in_cache(code, cache, &values),
        }
    }

    fn store_in_cache(&mut self, code: &mut Statements, cache: CacheId, values: &str) -> String {
        let (CacheSpec { kind, group, head_width, .. }, state) = (self.program.caches()[cache.0], self.memory.state);
        let (first, page_bytes) = (self.written(state.cache(cache, group)), self.read(state.page_bytes(group)));
        let page = code.early(&format!("{first} + step->row(at.row).pages[{group}] * {page_bytes}"));
        let position = code.early("step->row(at.row).position");
        match kind {
            CacheKind::Pairs => format!("at.write_cache<{head_width}>({values}, {page}, {position})"),
            CacheKind::Latent => format!("at.write_latent<{head_width}>({values}, {page}, {position})"),
            CacheKind::Index { block } => format!("at.write_index<{block}>({values}, {page}, {position})"),
        }
    }

    /// The variable that holds a thread's octet of `value`, which is loaded if no node of the chain makes it.
    fn in_registers(&mut self, code: &mut Statements, value: Value) -> String {
        if !code.variables.contains_key(&value) {
            let loaded = code.load_octet(&format!("at.read<0>({}, at.row)", self.in_memory(value)));
            let variable = code.octet(&loaded);
            code.variables.insert(value, variable);
        }
        code.variables[&value].clone()
    }

    /// An expression for the rows of a value that an earlier stage stored.
    fn in_memory(&mut self, value: Value) -> String {
        let floats = self.inputs.floats[&value];
        let first = self.read(floats.first);
        if !floats.split {
            return format!("Floats{{{first}, {}, 0}}", floats.stride);
        }
        let plane = self.count_of_step(Operand::Plane(self.program.node(value).rows, floats));
        format!("Floats{{{first}, {}, {plane}, ADDS_PLANES}}", floats.stride)
    }

    /// Places `values` among the weights, and returns the variable that holds a thread's octet of them.
    fn constant(&mut self, code: &mut Statements, values: &[f32]) -> String {
        let pointer = self.memory.weights.constant(values);
        code.early(&format!("at.constant<{}>({})", values.len(), self.read(pointer)))
    }

    /// Adds a parameter for a number, or for a pointer that is only read, and returns its name.
    fn read<P: Parameter>(&mut self, value: P) -> String {
        self.parameter(&P::device_type(Access::Read), Operand::Fixed(value.into_argument()))
    }

    /// The same for a pointer that is stored through.
    fn written<P: Parameter>(&mut self, pointer: P) -> String {
        self.parameter(&P::device_type(Access::Written), Operand::Fixed(pointer.into_argument()))
    }

    /// The same for a count that depends on the step's shape.
    fn count_of_step(&mut self, operand: Operand) -> String {
        self.parameter(&usize::device_type(Access::Read), operand)
    }

    fn parameter(&mut self, device_type: &str, operand: Operand) -> String {
        let name = format!("p{}", self.operands.len());
        let _ = write!(self.signature, ", {device_type} {name}");
        self.operands.push(operand);
        name
    }
}

/// An octet of `left operator right`, column by column.
fn each_pair(left: &str, operator: char, right: &str) -> String {
    format!("EACH({left}.at[i] {operator} {right}.at[i])")
}

fn each_activated(function: Activation, octet: &str) -> String {
    format!("EACH({})", activation_call(function, &format!("{octet}.at[i]")))
}
