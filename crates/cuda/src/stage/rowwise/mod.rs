//! One generated kernel for all the ops between two large stages that stay within a row: norms, activations, sums,
//! rotations, and the stores that put their results in the form that the next stage reads.
//!
//! A thread holds an octet of one row, and a block a *chunk* of the row. The grid is `[row][chunk]`, with the chunks of
//! each [`Chain`] after those of the one before, so that chains run side by side. [`writer`] writes their statements
//! from the pieces in `kernels/rowwise.cuh`.

pub mod chain;
mod recomputed;
mod writer;

use std::fmt::Write;

use verbatim_program::{BranchOp, Dataflow, DraftOp, Error, Node, Op, Orders, Program, Result, RowSet};

use self::chain::{Chain, ChainInputs};
use self::writer::{Operand, Statements, Writer};
use super::{Grid, Launch, LaunchContext, Stage};
use crate::kernel::argument::Parameter;
use crate::kernel::constants::{OCTET, WARP};
use crate::kernel::source::{Defines, Kernel};
use crate::layout::Reservations;

const FEWEST_THREADS: usize = 128;
const MOST_THREADS: usize = 1024;
/// The most columns that a block holds. A wider norm has its factor made by a stage of its own.
pub const WIDEST_CHUNK: usize = MOST_THREADS * OCTET;

pub struct Rowwise {
    label: String,
    rows: RowSet,
    /// Reading several planes at once takes registers, so steps that leave none have a kernel of their own.
    adding_planes: Kernel,
    without_planes: Kernel,
    threads: usize,
    /// Of all the chains.
    chunks: usize,
    operands: Vec<Operand>,
}

impl Rowwise {
    /// All of `chains` are over the same rows.
    pub fn new(
        memory: &mut Reservations,
        (program, dataflow): (&Program, &Dataflow),
        orders: &Orders,
        inputs: &ChainInputs,
        chains: &[Chain],
    ) -> Result<Self> {
        let rows = program.node(chains[0].result()).rows;
        let units = chains.iter().map(|chain| indivisible_columns(program, chain)).collect::<Result<Vec<_>>>()?;
        let threads = units.iter().map(|unit| (unit / OCTET).next_multiple_of(WARP)).fold(FEWEST_THREADS, usize::max);

        let mut writer = Writer::new(memory, program, dataflow, orders, inputs);
        let (mut body, mut first_chunk) = (String::new(), 0);
        for (chain, unit) in chains.iter().zip(units) {
            let width = program.node(chain.result()).width;
            let chunk_columns = threads * OCTET / unit * unit;
            let end_chunk = first_chunk + width.div_ceil(chunk_columns);
            let Statements { before_wait, loads, work, .. } = writer.chain(chain);
            let _ = write!(
                body,
                "  if (blockIdx.y < {end_chunk}) {{
    const Place<{width}, {chunk_columns}> at(blockIdx.y - {first_chunk}, exchange);
{before_wait}    launch.wait();
{loads}{work}    return;
  }}
"
            );
            first_chunk = end_chunk;
        }
        let Writer { signature, operands, .. } = writer;
        let picked = rows == RowSet::Picked;
        let function = format!(
            r#"extern "C" __global__ void __launch_bounds__(THREADS) rowwise(STEP_PARAMETERS{signature}) {{
  const Launch launch(trace);
  __shared__ __align__(16) float exchange[8 * THREADS];
  if (blockIdx.x >= step->count({picked})) return;
{body}}}
"#
        );
        let kernel = |adds_planes| {
            let defines = Defines::default().with("THREADS", threads).flag("ADDS_PLANES", adds_planes);
            defines.kernel("rowwise.cuh", &function, "rowwise")
        };

        let nodes = chains.iter().flat_map(|chain| &chain.nodes);
        let names: Vec<_> = nodes.map(|&node| program.node(node).op.name()).collect();
        Ok(Self {
            label: format!("rowwise [{}]", names.join(", ")),
            rows,
            adding_planes: kernel(true),
            without_planes: kernel(false),
            threads,
            chunks: first_chunk,
            operands,
        })
    }
}

/// The fewest columns that a chunk of this chain can have, so that it divides no octet, norm group or rotated head.
fn indivisible_columns(program: &Program, chain: &Chain) -> Result<usize> {
    let mut unit = OCTET;
    for &value in &chain.nodes {
        let node = program.node(value);
        if let Op::Branch(BranchOp::Mix(mix)) = node.op
            && !(node.width / mix.to).is_multiple_of(OCTET)
        {
            return Err(Error::Unsupported(format!("branches of {} columns on CUDA", node.width / mix.to)));
        }
        let together = columns_needed_together(node);
        let mut multiples = (unit..=WIDEST_CHUNK).step_by(unit);
        unit = match multiples.find(|multiple| multiple.is_multiple_of(together)) {
            Some(common) if together.is_multiple_of(OCTET) => common,
            _ => return Err(Error::Unsupported(format!("a {} over {together} columns on CUDA", node.op.name()))),
        };
    }
    Ok(unit)
}

/// The columns between which a node's threads exchange values.
fn columns_needed_together(node: &Node) -> usize {
    match &node.op {
        Op::Norm { group, .. } if *group == node.width && *group > WIDEST_CHUNK => OCTET,
        // A whole row may end in part of an octet.
        Op::Norm { group, .. } | Op::GroupSum { group, .. } if *group == node.width => group.next_multiple_of(OCTET),
        Op::Norm { group, .. } | Op::GroupSum { group, .. } => *group,
        Op::Rope { rotary, .. } => rotary.head_width,
        Op::Embed { .. }
        | Op::Linear { .. }
        | Op::Activate { .. }
        | Op::Add { .. }
        | Op::Mul { .. }
        | Op::Scale { .. }
        | Op::Columns { .. }
        | Op::Reorder { .. }
        | Op::Attend(_)
        | Op::Conv(_)
        | Op::Recur(_)
        | Op::Route(_)
        | Op::HeadLinear { .. }
        | Op::Shift { .. }
        | Op::Ngram(_)
        | Op::Vision(_)
        | Op::Branch(_)
        | Op::Sparse(_)
        | Op::Share(_)
        | Op::Experts(_)
        | Op::SelectRows { .. }
        | Op::Draft(
            DraftOp::Store { .. }
            | DraftOp::Carry { .. }
            | DraftOp::Carried
            | DraftOp::Attend { .. }
            | DraftOp::SegmentConv { .. }
            | DraftOp::Spread { .. },
        ) => OCTET,
    }
}

impl Stage for Rowwise {
    fn rows(&self) -> RowSet {
        self.rows
    }

    fn launches(&self, LaunchContext { shape, .. }: &LaunchContext) -> Vec<Launch> {
        let argument = |operand: &Operand| match *operand {
            Operand::Fixed(argument) => argument,
            Operand::PanelRows => shape.count(self.rows).into_argument(),
            Operand::SentRows => shape.sent(self.rows).into_argument(),
            Operand::Plane(rows, floats) => floats.plane(shape, rows).into_argument(),
        };
        let has_planes = |operand: &Operand| matches!(*operand, Operand::Plane(rows, _) if shape.leaves_parts(rows));
        let kernel = if self.operands.iter().any(has_planes) { &self.adding_planes } else { &self.without_planes };
        vec![Launch {
            label: self.label.clone(),
            kernel: kernel.clone(),
            grid: Grid::new([shape.count(self.rows), self.chunks], self.threads),
            arguments: self.operands.iter().map(argument).collect(),
        }]
    }
}
