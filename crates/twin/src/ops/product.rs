//! Matrix products and embeddings: `product.cu`, `heads.cu`, `fp8.cu` and `embed.cu`.

use std::ops::Range;

use rayon::prelude::{IntoParallelIterator, ParallelIterator, ParallelSlice};
use verbatim_program::{AdapterOrder, Arithmetic, LowRank, Matrix, Result, SplitRule};

use super::weights::Widened;
use crate::grid::Grid;
use crate::hardware::panel::{self, LANES, Panel};
use crate::hardware::tensor_core::TensorCore;
use crate::hardware::{LARGEST_E4M3, power_of_two, round_to_bf16, round_to_e4m3};

/// Of a row of FP8 inputs.
const SMALLEST_SCALE: f32 = power_of_two(-100);

/// How a product's sums are made: in `parts` that are added in order, each a chain of `core`'s instructions over whole
/// blocks of `block` inputs.
#[derive(Clone, Copy)]
pub struct Sums {
    core: TensorCore,
    parts: usize,
    block: usize,
}

impl Sums {
    pub const ONE_CHAIN: Self = Self { core: TensorCore::Bf16, parts: 1, block: TensorCore::Bf16.depth() };

    /// A block is as many instructions, whatever the type of their factors.
    pub fn new(core: TensorCore, parts: usize, rule: Option<SplitRule>) -> Self {
        let instructions = rule.map_or(1, |rule| rule.block / TensorCore::Bf16.depth());
        Self { core, parts, block: instructions * core.depth() }
    }

    /// What each part takes of a panel's `columns`.
    fn ranges(self, columns: usize) -> impl Iterator<Item = Range<usize>> {
        let start = move |part: usize| (part * columns.div_ceil(self.block) / self.parts * self.block).min(columns);
        (0..self.parts).map(move |part| start(part)..start(part + 1))
    }
}

/// An adapter's change to some rows of a product: `adapter.cu` and `adapter.cuh`.
pub struct Change {
    /// Each row's index, and its `down * x` in the first lane of a panel.
    rows: Vec<(usize, Panel)>,
    up: Matrix,
}

impl Change {
    pub fn new(input: &Grid, rows: &[usize], LowRank { down, up }: LowRank, arithmetic: &Arithmetic) -> Result<Self> {
        let AdapterOrder::Continued { down_parts } = arithmetic.adapters else {
            unreachable!("every GPU's arithmetic continues its sums");
        };
        let how = Sums::new(TensorCore::Bf16, down_parts, arithmetic.split);
        let shrunk = linear(&input.select_rows(rows), &down, None, how)?;
        let panels = shrunk.rows().map(|row| panel::pack(TensorCore::Bf16, row, row.len()));
        Ok(Self { rows: rows.iter().copied().zip(panels).collect(), up })
    }

    /// Takes the totals of these outputs on through the steps of `up`.
    fn continue_sums(&self, outputs: Range<usize>, totals: &mut [[f32; LANES]]) -> Result<()> {
        let up = panel::pack(TensorCore::Bf16, &self.up.decode(outputs)?, self.up.columns());
        for (row, shrunk) in &self.rows {
            panel::multiply_add(TensorCore::Bf16, &mut totals[*row..=*row], shrunk, &up);
        }
        Ok(())
    }
}

pub fn embed(table: &Matrix, tokens: &[u32]) -> Result<Grid> {
    let mut output = Grid::zeros(tokens.len(), table.columns());
    for (row, &token) in tokens.iter().enumerate() {
        let Widened { weights, factors } = Widened::read(table, token as usize..token as usize + 1)?;
        output.row_mut(row).iter_mut().zip(weights.values()).for_each(|(value, weight)| *value = weight * factors[0]);
    }
    Ok(output)
}

/// The rows of a grid, [`LANES`] to a panel.
pub fn panels(core: TensorCore, grid: &Grid) -> Vec<Panel> {
    grid.values().par_chunks(LANES * grid.width()).map(|rows| panel::pack(core, rows, grid.width())).collect()
}

/// `matrix * x + bias` for each row `x` of `input`.
pub fn linear(input: &Grid, matrix: &Matrix, bias: Option<&[f32]>, how: Sums) -> Result<Grid> {
    changed_linear(input, matrix, bias, how, &[])
}

/// The same with the `changes` of the rows' adapters.
pub fn changed_linear(
    input: &Grid,
    matrix: &Matrix,
    bias: Option<&[f32]>,
    how: Sums,
    changes: &[Change],
) -> Result<Grid> {
    let rows = input.height();
    let (inputs, scales) = match how.core {
        TensorCore::Bf16 => (panels(how.core, input), vec![1.0; rows]),
        TensorCore::Fp8 => {
            let scales: Vec<f32> = input.rows().map(fp8_scale).collect();
            let code =
                |row: usize, column: usize| round_to_e4m3(round_to_bf16(input.row(row)[column]) * scales[row].recip());
            (panels(how.core, &Grid::from_fn(rows, input.width(), code)), scales)
        }
    };
    // One task computes a panel of outputs, for every row.
    let task = |index: usize| -> Result<Vec<[f32; LANES]>> {
        let outputs = index * LANES..matrix.rows().min((index + 1) * LANES);
        let Widened { weights, factors } = Widened::read(matrix, outputs.clone())?;
        let weights = panel::pack(how.core, weights.values(), weights.width());
        // Adding to minus zero changes no bit.
        let mut totals = vec![[-0.0; LANES]; rows];
        for (part, columns) in how.ranges(weights.len()).enumerate() {
            for ((totals, scales), inputs) in totals.chunks_mut(LANES).zip(scales.chunks(LANES)).zip(&inputs) {
                let mut sums = [[0.0; LANES]; LANES];
                panel::multiply_add(
                    how.core,
                    &mut sums[..totals.len()],
                    &inputs[columns.clone()],
                    &weights[columns.clone()],
                );
                let bias = bias.filter(|_| part == 0);
                for ((totals, sums), scale) in totals.iter_mut().zip(sums).zip(scales) {
                    for (lane, output) in outputs.clone().enumerate() {
                        totals[lane] +=
                            (sums[lane] * scale).mul_add(factors[lane], bias.map_or(0.0, |bias| bias[output]));
                    }
                }
            }
            if part == 0 {
                changes.iter().try_for_each(|change| change.continue_sums(outputs.clone(), &mut totals))?;
            }
        }
        Ok(totals)
    };
    let totals: Vec<_> = (0..matrix.rows().div_ceil(LANES)).into_par_iter().map(task).collect::<Result<_>>()?;
    Ok(Grid::from_fn(rows, matrix.rows(), |row, output| totals[output / LANES][row][output % LANES]))
}

pub fn head_linear(input: &Grid, matrix: &Matrix, heads: usize) -> Result<Grid> {
    let (rows, outputs, inputs) = (input.height(), matrix.rows() / heads, matrix.columns());
    let of_head = |head: usize| {
        let columns = Grid::from_fn(rows, inputs, |row, column| input.row(row)[head * inputs + column]);
        linear(&columns, &matrix.select_rows(Some(head * outputs..(head + 1) * outputs))?, None, Sums::ONE_CHAIN)
    };
    let products = (0..heads).map(of_head).collect::<Result<Vec<_>>>()?;
    Ok(Grid::from_fn(rows, matrix.rows(), |row, output| products[output / outputs].row(row)[output % outputs]))
}

/// What makes a row's largest magnitude the largest E4M3.
fn fp8_scale(row: &[f32]) -> f32 {
    // As integers, infinity and NaN are the largest.
    let largest = f32::from_bits(row.iter().map(|&value| round_to_bf16(value).abs().to_bits()).fold(0, u32::max));
    if largest.is_finite() { (largest / LARGEST_E4M3).max(SMALLEST_SCALE) } else { f32::NAN }
}
