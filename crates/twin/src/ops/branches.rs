//! Hyper-connections: a row-wise chain's mix, and `gates.cu`.

use verbatim_program::{Gates, Mix, NormOrder};

use super::rowwise::sum_of_products;
use crate::grid::Grid;
use crate::hardware::special::rcp;
use crate::maths::{chain_sum, exponential, largest, sigmoid};

pub fn mix(&Mix { from, to, .. }: &Mix, input: &Grid, weights: Option<&Grid>) -> Grid {
    let width = input.width() / from;
    Grid::from_fn(input.height(), to * width, |row, column| {
        let weight = |branch: usize| weights.map_or(1.0, |weights| weights.row(row)[branch * to + column / width]);
        let value = |branch: usize| input.row(row)[branch * width + column % width];
        (1..from).fold(weight(0) * value(0), |sum, branch| weight(branch).mul_add(value(branch), sum))
    })
}

/// The output for one row.
pub fn gates(gates: &Gates, input: &[f32], order: NormOrder) -> Vec<f32> {
    let factor = 1.0 / (sum_of_products(input, input, order) / input.len() as f32 + gates.norm_epsilon).sqrt();
    let logit = |(output, weights): (usize, &[f32])| {
        (sum_of_products(weights, input, order) * factor).mul_add(gates.scale_of(output), gates.biases[output])
    };
    let mut output: Vec<f32> = gates.projection.chunks_exact(input.len()).enumerate().map(logit).collect();
    let (inward, rest) = output.split_at_mut(gates.branches);
    let (outward, matrix) = rest.split_at_mut(gates.branches);
    inward.iter_mut().for_each(|gate| *gate = sigmoid(*gate) + gates.epsilon);
    outward.iter_mut().for_each(|gate| *gate = 2.0 * sigmoid(*gate));
    balance(gates, matrix);
    output
}

fn balance(&Gates { branches, epsilon, rounds, .. }: &Gates, matrix: &mut [f32]) {
    for row in matrix.chunks_exact_mut(branches) {
        let peak = largest(row);
        row.iter_mut().for_each(|element| *element = exponential(*element - peak));
        let inverse = rcp(chain_sum(row.iter().copied()));
        row.iter_mut().for_each(|element| *element = *element * inverse + epsilon);
    }
    // Line `l` has the elements `l * apart + k * spacing`.
    let mut divide_lines = |apart: usize, spacing: usize| {
        for line in 0..branches {
            let elements = (0..branches).map(|index| line * apart + index * spacing);
            let inverse = rcp(chain_sum(elements.clone().map(|at| matrix[at])) + epsilon);
            elements.for_each(|at| matrix[at] *= inverse);
        }
    };
    divide_lines(1, branches);
    for _ in 1..rounds {
        divide_lines(branches, 1);
        divide_lines(1, branches);
    }
}
