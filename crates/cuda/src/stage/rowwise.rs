//! Writes one kernel for all the ops between two large stages that stay within a row: norms, activations, sums,
//! rotations, and the stores that put their results in the form that the next stage reads.
//!
//! Ops that feed each other form a chain, which runs in registers. A kernel's chains run side by side.

use std::collections::HashMap;
use std::fmt::Write;

use verbatim_program::{Activation, DraftOp, Error, Op, Program, Result, RowSet, UNSCORED_LOGIT, Value};

use super::folded::ConvWindow;
use super::mixture::{ExpertOutputs, Routes};
use super::{Argument, Launch, Region, Setting, Stage, WARP};
use crate::plan::{BufferId, Floats, Plan};
use crate::source::{Defines, Kernel, float_literal};

/// Columns for each thread.
const OCTET: usize = 8;
const FEWEST_THREADS: usize = 128;
const MOST_THREADS: usize = 1024;
const CARRIED: Argument = Argument::At(Region::Carried, 0);

/// Where a chain puts a value.
#[derive(Debug, Clone, Copy)]
pub enum Sink {
    Floats(Value, Floats),
    Panels(Value, BufferId),
    Carry(Value),
    Queries {
        query: Value,
        buffer: BufferId,
        head_width: usize,
        sharers: usize,
    },
    /// `cache` is its place in page 0.
    Cache {
        key: Value,
        value: Value,
        cache: Argument,
        group: usize,
        head_width: usize,
    },
}

impl Sink {
    pub fn values(&self) -> Vec<Value> {
        match *self {
            Self::Floats(value, _) | Self::Panels(value, _) | Self::Carry(value) => vec![value],
            Self::Queries { query, .. } => vec![query],
            Self::Cache { key, value, .. } => vec![key, value],
        }
    }
}

/// Nodes of one width, in program order, and where their results go.
#[derive(Debug, Default)]
pub struct Chain {
    pub nodes: Vec<Value>,
    pub sinks: Vec<Sink>,
}

/// What earlier stages left in memory.
pub struct Sources<'a> {
    pub floats: &'a HashMap<Value, Floats>,
    /// The table of angles for each rope node.
    pub angles: &'a HashMap<Value, BufferId>,
    pub mixtures: &'a HashMap<Value, ExpertOutputs>,
    pub windows: &'a HashMap<Value, ConvWindow>,
}

enum Parameter {
    Fixed(Argument),
    PanelRows,
    /// The distance between the parts of a value over these rows, or 0 if it is whole.
    Plane(RowSet, Floats),
}

pub struct Rowwise {
    label: String,
    rows: RowSet,
    kernel: Kernel,
    threads: usize,
    chunks: usize,
    parameters: Vec<Parameter>,
}

pub fn activation_call(function: Activation, x: &str) -> String {
    match function {
        Activation::Silu => format!("silu({x})"),
        Activation::GeluTanh => format!("gelu_tanh({x})"),
        Activation::Sigmoid => format!("sigmoid({x})"),
        Activation::ReluSquared => format!("relu_squared({x})"),
        Activation::Softplus => format!("softplus({x})"),
        Activation::SoftCap(cap) => format!("soft_cap({x}, {})", float_literal(cap)),
        Activation::Clamp { low, high } => format!("clamp({x}, {}, {})", float_literal(low), float_literal(high)),
    }
}

impl Rowwise {
    pub fn new(plan: &mut Plan, program: &Program, sources: &Sources, chains: &[Chain]) -> Result<Self> {
        let head = |chain: &Chain| program.node(chain.sinks[0].values()[0]);
        let units = chains.iter().map(|chain| indivisible_columns(program, chain)).collect::<Result<Vec<_>>>()?;
        let threads = units.iter().map(|unit| (unit / OCTET).next_multiple_of(WARP)).fold(FEWEST_THREADS, usize::max);
        let rows = head(&chains[0]).rows;
        let mut writer = Writer { plan, program, sources, signature: String::new(), parameters: Vec::new() };
        let (mut body, mut chunks) = (String::new(), 0);
        for (chain, unit) in chains.iter().zip(units) {
            let (width, chunk) = (head(chain).width, threads * OCTET / unit * unit);
            let end = chunks + width.div_ceil(chunk);
            let Code { early, late, .. } = writer.chain(chain);
            let _ = write!(
                body,
                "  if (blockIdx.y < {end}) {{\n    const Place<{width}, {chunk}> at(blockIdx.y - {chunks}, exchange);\n\
                 {early}    launch.wait();\n{late}    return;\n  }}\n"
            );
            chunks = end;
        }
        let body = format!(
            "extern \"C\" __global__ void __launch_bounds__(THREADS) rowwise(STEP_PARAMETERS{}) {{\n  \
             const Launch launch(trace);\n  __shared__ float exchange[8 * THREADS];\n  \
             if (blockIdx.x >= step->count({})) return;\n{body}}}\n",
            writer.signature,
            rows == RowSet::Picked,
        );
        let kernel = Defines::default().with("THREADS", threads).kernel_with_body("rowwise.cuh", "rowwise", &body);
        let names: Vec<_> =
            chains.iter().flat_map(|chain| &chain.nodes).map(|&node| program.node(node).op.name()).collect();
        Ok(Self {
            label: format!("rowwise [{}]", names.join(", ")),
            rows,
            kernel,
            threads,
            chunks,
            parameters: writer.parameters,
        })
    }
}

/// The columns that must stay in one block: whole octets, norm groups and rotated heads.
fn indivisible_columns(program: &Program, chain: &Chain) -> Result<usize> {
    let mut unit = OCTET;
    for node in chain.nodes.iter().map(|&value| program.node(value)) {
        let group = match &node.op {
            Op::Norm { group, .. } if *group == node.width => group.next_multiple_of(OCTET),
            Op::Norm { group, .. } => *group,
            Op::Rope { rotary, .. } => rotary.head_width,
            _ => OCTET,
        };
        let common = (unit..=MOST_THREADS * OCTET).step_by(unit).find(|multiple| multiple.is_multiple_of(group));
        unit = common
            .filter(|_| group.is_multiple_of(OCTET))
            .ok_or_else(|| Error::Unsupported(format!("a {} over {group} columns on CUDA", node.op.name())))?;
    }
    Ok(unit)
}

impl Stage for Rowwise {
    fn rows(&self) -> RowSet {
        self.rows
    }

    fn launches(&self, Setting { shape, .. }: &Setting) -> Vec<Launch> {
        let argument = |parameter: &Parameter| match *parameter {
            Parameter::Fixed(argument) => argument,
            Parameter::PanelRows => shape.count(self.rows).into(),
            Parameter::Plane(rows, floats) => floats.plane(shape, rows).into(),
        };
        vec![Launch {
            label: self.label.clone(),
            kernel: self.kernel.clone(),
            grid: [shape.count(self.rows), self.chunks],
            threads: self.threads,
            shared_bytes: 0,
            arguments: self.parameters.iter().map(argument).collect(),
        }]
    }
}

/// Names in the source count from zero in each kernel, so that equal layers give equal text and compile once.
struct Writer<'a> {
    plan: &'a mut Plan,
    program: &'a Program,
    sources: &'a Sources<'a>,
    signature: String,
    parameters: Vec<Parameter>,
}

/// One chain's statements.
#[derive(Default)]
struct Code {
    /// Before the wait for earlier kernels: reads of constants and of the step.
    early: String,
    late: String,
    names: HashMap<Value, String>,
}

impl Code {
    fn early(&mut self, expression: &str) -> String {
        let name = format!("c{}", self.early.lines().count());
        let _ = writeln!(self.early, "    const auto {name} = {expression};");
        name
    }

    fn late(&mut self, expression: &str) -> String {
        let name = format!("v{}", self.late.lines().count());
        let _ = writeln!(self.late, "    const Octet {name} = {expression};");
        name
    }
}

impl Writer<'_> {
    fn chain(&mut self, chain: &Chain) -> Code {
        let mut code = Code::default();
        for &value in &chain.nodes {
            let expression = self.expression(&mut code, value);
            let name = code.late(&expression);
            code.names.insert(value, name);
        }
        for sink in &chain.sinks {
            let statement = self.store(&mut code, sink);
            let _ = writeln!(code.late, "    {statement};");
        }
        code
    }

    fn parameter(&mut self, c_type: &str, parameter: Parameter) -> String {
        let name = format!("p{}", self.parameters.len());
        let _ = write!(self.signature, ", {c_type} {name}");
        self.parameters.push(parameter);
        name
    }

    fn fixed(&mut self, c_type: &str, argument: impl Into<Argument>) -> String {
        self.parameter(c_type, Parameter::Fixed(argument.into()))
    }

    fn floats(&mut self, value: Value) -> String {
        let floats = self.sources.floats[&value];
        let first = self.fixed("const float*", floats.argument());
        let plane = Parameter::Plane(self.program.node(value).rows, floats);
        let plane = if floats.split { self.parameter("u32", plane) } else { "0".to_owned() };
        format!("Floats{{{first}, {}, {plane}}}", floats.stride)
    }

    /// The name of a value in registers, read from memory if no node of the chain makes it.
    fn octet(&mut self, code: &mut Code, value: Value) -> String {
        if !code.names.contains_key(&value) {
            let name = code.late(&format!("at.read<0>({}, at.row)", self.floats(value)));
            code.names.insert(value, name);
        }
        code.names[&value].clone()
    }

    fn constant(&mut self, code: &mut Code, values: &[f32]) -> String {
        let argument = self.plan.weights.constant(values);
        code.early(&format!("at.constant<{}>({})", values.len(), self.fixed("const float*", argument)))
    }

    fn expression(&mut self, code: &mut Code, value: Value) -> String {
        let each = |left: &str, operator: char, right: &str| format!("EACH({left}.at[i] {operator} {right}.at[i])");
        if let Some(window) = self.sources.windows.get(&value) {
            return self.convolution(code, window);
        }
        let node = self.program.node(value);
        match &node.op {
            Op::Experts(experts) => {
                let ExpertOutputs { outputs, routes: Routes { choices, places, .. } } = self.sources.mixtures[&value];
                let first = self.fixed("const float*", outputs.argument());
                let (choices, places) = (self.fixed("const Choice*", choices), self.fixed("const u32*", places));
                format!("at.combine<{}>(Floats{{{first}, {}, 0}}, {choices}, {places})", experts.active, outputs.stride)
            }
            Op::Norm { input, group, epsilon, weight } => {
                let normalised =
                    format!("at.normalise<{group}>({}, {})", self.octet(code, *input), float_literal(*epsilon));
                let Some(weight) = weight else { return normalised };
                each(&code.late(&normalised), '*', &self.constant(code, weight))
            }
            Op::Activate { input, function } => {
                format!("EACH({})", activation_call(*function, &format!("{}.at[i]", self.octet(code, *input))))
            }
            Op::Add { left, right } => each(&self.octet(code, *left), '+', &self.octet(code, *right)),
            Op::Mul { left, right } if self.program.node(*right).width != node.width => {
                let factor = code.late(&format!("at.broadcast({})", self.floats(*right)));
                each(&self.octet(code, *left), '*', &factor)
            }
            Op::Mul { left, right } => each(&self.octet(code, *left), '*', &self.octet(code, *right)),
            Op::Scale { input, factors } => each(&self.octet(code, *input), '*', &self.constant(code, factors)),
            Op::Columns { input, start } => {
                let first = self.fixed("u32", *start);
                format!("at.read<{}>({}, at.row, {first})", start % 4, self.floats(*input))
            }
            Op::SelectRows { input } => {
                let row = code.early("step->at<Pick>(step->picks.first)[at.row].row");
                format!("at.read<0>({}, {row})", self.floats(*input))
            }
            Op::Rope { input, rotary } => {
                let (input, angles) =
                    (self.octet(code, *input), self.fixed("const float*", self.sources.angles[&value]));
                format!("at.rotate<{}, {}>({input}, {angles})", rotary.head_width, rotary.frequencies.len())
            }
            Op::Draft(DraftOp::Carried) => {
                let (first, pick) = (self.fixed("const float*", CARRIED), code.early("~step->row(at.row).token"));
                format!("at.read<0>(Floats{{{first}, {}, 0}}, {pick})", node.width.next_multiple_of(OCTET))
            }
            Op::Draft(DraftOp::SegmentConv { input, dynamic, taps, base }) => {
                let (groups, base) = (self.program.node(*dynamic).width / taps, self.plan.weights.constant(base));
                let first_row = code.early("step->segment(step->row(at.row).segment).first_row");
                let (input, dynamic) = (self.floats(*input), self.floats(*dynamic));
                let base = self.fixed("const float*", base);
                format!("at.convolve_segment<{taps}, {groups}>({input}, {dynamic}, {base}, {first_row})")
            }
            Op::Draft(DraftOp::Spread { input, tokens }) => {
                let mut sources = vec![0.0; node.width];
                tokens.iter().zip(1..).for_each(|(&token, column)| sources[token as usize] = column as f32);
                let sources = self.constant(code, &sources);
                format!("at.gather({}, {sources}, {})", self.floats(*input), float_literal(UNSCORED_LOGIT))
            }
            other => unreachable!("{} has a stage of its own", other.name()),
        }
    }

    fn convolution(&mut self, code: &mut Code, window: &ConvWindow) -> String {
        let ConvWindow { input, start, activation, channels, taps, ring_rows, weights, state } = *window;
        let segment = code.early("step->segment(step->row(at.row).segment)");
        let (input, start, weights) =
            (self.floats(input), self.fixed("u32", start), self.fixed("const float*", weights));
        let (slots, slot_floats) = (self.fixed("float*", state), self.fixed("u64", self.plan.slot_bytes / 4));
        let sum = format!(
            "at.convolve<{channels}, {taps}, {ring_rows}>({input}, {start}, {weights}, {slots}, {slot_floats}, {segment})"
        );
        match activation {
            Some(function) => format!("EACH({})", activation_call(function, &format!("{}.at[i]", code.late(&sum)))),
            None => sum,
        }
    }

    fn store(&mut self, code: &mut Code, sink: &Sink) -> String {
        let values: Vec<_> = sink.values().into_iter().map(|value| self.octet(code, value)).collect();
        let values = values.join(", ");
        match *sink {
            Sink::Floats(_, floats) => format!("at.write({values}, {})", self.fixed("float*", floats.argument())),
            Sink::Carry(_) => format!("at.write({values}, {})", self.fixed("float*", CARRIED)),
            Sink::Panels(_, buffer) => {
                let (to, rows) = (self.fixed("u8*", buffer), self.parameter("u32", Parameter::PanelRows));
                format!("at.write_operand({values}, {to}, {rows})")
            }
            Sink::Queries { buffer, head_width, sharers, .. } => {
                let (to, rows) = (self.fixed("u8*", buffer), self.parameter("u32", Parameter::PanelRows));
                format!("at.write_queries<{head_width}, {sharers}>({values}, {to}, {rows})")
            }
            Sink::Cache { cache, group, head_width, .. } => {
                let (first, bytes) = (self.fixed("u8*", cache), self.fixed("u64", self.plan.page_bytes[group]));
                let page = code.early(&format!("{first} + step->row(at.row).pages[{group}] * {bytes}"));
                let position = code.early("step->row(at.row).position");
                format!("at.write_cache<{head_width}>({values}, {page}, {position})")
            }
        }
    }
}
