//! The weights of a hyper-connection. See `kernels/gates.cu`.

use verbatim_program::{Error, Gates, Result, RowSet};

use super::{Grid, Launch, LaunchContext, Stage};
use crate::kernel::argument::Pointer;
use crate::kernel::constants::{GATE_RUN_COLUMNS, GATE_RUNS, WARP};
use crate::kernel::entries::{BALANCE, BalanceArguments, PROJECT, ProjectArguments};
use crate::kernel::source::Defines;
use crate::layout::Reservations;
use crate::layout::scratch::Floats;

/// The columns that one block of `project` sums.
const CHUNK_COLUMNS: usize = GATE_RUNS * GATE_RUN_COLUMNS;

pub struct BranchGates {
    rows: RowSet,
    defines: Defines,
    chunks: usize,
    /// Whole: not in planes.
    input: Floats,
    weights: Pointer<f32>,
    /// A scale for each lane of a warp, and then a bias.
    constants: Pointer<f32>,
    norm_epsilon: f32,
    epsilon: f32,
    sums: Pointer<f32>,
    output: Floats,
}

impl BranchGates {
    pub fn new(memory: &mut Reservations, rows: RowSet, gates: &Gates, input: Floats, output: Floats) -> Result<Self> {
        // One lane is for the sum of squares.
        if gates.outputs() >= WARP {
            return Err(Error::Unsupported(format!("hyper-connections of {} branches on CUDA", gates.branches)));
        }
        let width = gates.projection.len() / gates.outputs();
        let chunks = width.div_ceil(CHUNK_COLUMNS);
        let mut weights = vec![0.0; gates.outputs() * chunks * CHUNK_COLUMNS];
        let mut constants = [0.0; 2 * WARP];
        for (output, row) in gates.projection.chunks_exact(width).enumerate() {
            weights[output * chunks * CHUNK_COLUMNS..][..width].copy_from_slice(row);
            constants[output] = gates.scale_of(output);
            constants[WARP + output] = gates.biases[output];
        }
        let defines = Defines::default()
            .with("WIDTH", width)
            .with("BRANCHES", gates.branches)
            .with("ROUNDS", gates.rounds)
            .with("THREADS", GATE_RUNS);
        Ok(Self {
            rows,
            defines,
            chunks,
            input,
            weights: memory.weights.constant(&weights),
            constants: memory.weights.constant(&constants),
            norm_epsilon: gates.norm_epsilon,
            epsilon: gates.epsilon,
            sums: memory.scratch.for_each_row(rows, chunks * WARP),
            output,
        })
    }
}

impl Stage for BranchGates {
    fn rows(&self) -> RowSet {
        self.rows
    }

    fn launches(&self, LaunchContext { shape, gpu, .. }: &LaunchContext) -> Vec<Launch> {
        let Self { rows: picked, input, weights, constants, norm_epsilon, epsilon, sums, output, .. } = *self;
        let rows = shape.count(picked);
        // The weights fill a processor's registers, so each has one block.
        let rows_at_once = (gpu.processors / self.chunks).clamp(1, rows);
        let project = ProjectArguments { picked, input: input.first, stride: input.stride, weights, sums };
        let (output, output_stride) = (output.first, output.stride);
        let balance = BalanceArguments { picked, sums, constants, norm_epsilon, epsilon, output, output_stride };
        vec![
            Launch::new(PROJECT, &self.defines, Grid::new([self.chunks, rows_at_once], GATE_RUNS), project),
            Launch::new(BALANCE, &self.defines, Grid::new([rows, 1], WARP), balance),
        ]
    }
}
