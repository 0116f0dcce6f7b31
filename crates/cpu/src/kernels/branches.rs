//! Hyper-connections.

use verbatim_program::{Gates, Mix, Value};

use super::Frame;
use super::math::{dot, map_columns};
use crate::faults::Fault;
use crate::isa::vectorised;
use crate::simd::Simd;

#[inline(always)]
pub fn mix<V: Simd>(v: V, op: &Mix, input: &[f32], weights: Option<&[f32]>, output: &mut [f32]) {
    let width = input.len() / op.from;
    for (to, sums) in output.chunks_mut(width).enumerate() {
        for (from, branch) in input.chunks(width).enumerate() {
            let weight = v.splat(weights.map_or(1.0, |weights| weights[from * op.to + to]));
            if from == 0 {
                map_columns!(v, sums, (x = branch) => weight * x);
            } else {
                map_columns!(v, sums, (x = branch, sum = sums) => v.fma(weight, x, sum));
            }
        }
    }
}

/// Each product is a task, since one row's are too much to read for one thread.
pub fn gates(frame: &Frame, gates: &Gates, output: Value, rows: usize) {
    let (input, output) = (frame.grid(gates.input), frame.grid(output));
    let (width, outputs) = (input.shape.width, gates.outputs());
    frame.for_each(rows * outputs, width, |task| {
        let (row, column) = (task / outputs, task % outputs);
        // SAFETY: an earlier kernel wrote the input, and this one number of the output belongs to this task.
        let (input, product) = unsafe { (input.row(row), output.part_mut(row, column..column + 1)) };
        product[0] = vectorised!(frame.vectors, v => dot(v, input, &gates.projection[column * width..][..width]));
    });
    frame.for_each(rows, width, |row| {
        // SAFETY: the loop above has ended, and each row belongs to one task.
        let (input, products) = unsafe { (input.row(row), output.row_mut(row)) };
        let squares = vectorised!(frame.vectors, v => dot(v, input, input));
        let inverse = 1.0 / (squares / width as f32 + gates.norm_epsilon).sqrt();
        for (column, product) in products.iter_mut().enumerate() {
            *product = (*product * inverse).mul_add(gates.scale_of(column), gates.biases[column]);
        }
        let (inward, rest) = products.split_at_mut(gates.branches);
        let (outward, matrix) = rest.split_at_mut(gates.branches);
        inward.iter_mut().for_each(|z| *z = sigmoid(*z) + gates.epsilon);
        outward.iter_mut().for_each(|z| *z = 2.0 * sigmoid(*z));
        balance(gates, gates.rounds - usize::from(frame.has(Fault::UnbalancedGates)), matrix);
    });
}

fn sigmoid(z: f32) -> f32 {
    1.0 / (1.0 + libm::expf(-z))
}

/// Sinkhorn's iteration, from each row's softmax.
fn balance(&Gates { branches, epsilon, .. }: &Gates, rounds: usize, matrix: &mut [f32]) {
    for row in matrix.chunks_mut(branches) {
        let largest = row.iter().copied().fold(f32::MIN, f32::max);
        row.iter_mut().for_each(|z| *z = libm::expf(*z - largest));
        let total: f32 = row.iter().sum();
        row.iter_mut().for_each(|mass| *mass = *mass / total + epsilon);
    }
    let mut normalise = |first: usize, stride: usize| {
        let line = (0..branches).map(|place| first + place * stride);
        let total = line.clone().map(|at| matrix[at]).sum::<f32>() + epsilon;
        line.for_each(|at| matrix[at] /= total);
    };
    for round in 0..rounds {
        if round > 0 {
            (0..branches).for_each(|row| normalise(row * branches, 1));
        }
        (0..branches).for_each(|column| normalise(column, branches));
    }
}
