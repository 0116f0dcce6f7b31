//! Hyper-connections.

use verbatim_program::{Activation, Gates, Mix, RouteScore};

use super::{experts, rowwise};
use crate::rounding::{Bounded, Row, sum_error};

pub fn mix(op: &Mix, input: &[Bounded], weights: Option<&Row>) -> Row {
    let width = input.len() / op.from;
    let column = |index: usize| {
        let (to, column) = (index / width, index % width);
        let weight = |from: usize| weights.map_or(Bounded::exact(1.0), |weights| weights[from * op.to + to]);
        rowwise::sum((0..op.from).map(|from| weight(from) * input[from * width + column]))
    };
    (0..op.to * width).map(column).collect()
}

pub fn gates(gates: &Gates, input: &[Bounded]) -> Row {
    let normed = rowwise::norm(input, input.len(), gates.norm_epsilon, None);
    let logit = |(column, weights): (usize, &[f32])| {
        let product = rowwise::sum(weights.iter().zip(&normed).map(|(&weight, &x)| Bounded::exact(weight) * x));
        product * Bounded::exact(gates.scale_of(column)) + Bounded::exact(gates.biases[column])
    };
    let logits: Row = gates.projection.chunks(input.len()).enumerate().map(logit).collect();
    let (inward, rest) = logits.split_at(gates.branches);
    let (outward, matrix) = rest.split_at(gates.branches);

    let (sigmoid, epsilon) =
        (|&z: &Bounded| rowwise::activation(z, Activation::Sigmoid), Bounded::exact(gates.epsilon));
    let softmax = matrix.chunks(gates.branches).flat_map(|row| experts::scores(RouteScore::Softmax, row));
    let mut output: Row = inward.iter().map(|z| sigmoid(z) + epsilon).collect();
    output.extend(outward.iter().map(|z| sigmoid(z) * Bounded::exact(2.0)));
    output.extend(balance_within_bounds(gates, &softmax.map(|mass| mass + epsilon).collect::<Row>()));
    output
}

/// Bounds that went through every division would double with each, though balancing shrinks errors. So each entry is moved
/// by its bound in turn, and the effects on the result are added up.
fn balance_within_bounds(gates: &Gates, matrix: &[Bounded]) -> Row {
    let values: Vec<f64> = matrix.iter().map(|entry| entry.value).collect();
    let rounding = 2.0 * gates.rounds as f64 * sum_error(gates.branches);
    let mut output: Row =
        balance(gates, values.clone()).into_iter().map(|value| Bounded { value, bound: value * rounding }).collect();
    for (index, entry) in matrix.iter().enumerate() {
        let mut moved = values.clone();
        moved[index] += entry.bound;
        for (output, other) in output.iter_mut().zip(balance(gates, moved)) {
            output.bound += (other - output.value).abs();
        }
    }
    output
}

fn balance(gates: &Gates, mut matrix: Vec<f64>) -> Vec<f64> {
    let count = gates.branches;
    for division in 0..2 * gates.rounds - 1 {
        // Columns come first, and last.
        let line_of = |index: usize| if division % 2 == 0 { index % count } else { index / count };
        let mut totals = vec![f64::from(gates.epsilon); count];
        matrix.iter().enumerate().for_each(|(index, entry)| totals[line_of(index)] += entry);
        matrix.iter_mut().enumerate().for_each(|(index, entry)| *entry /= totals[line_of(index)]);
    }
    matrix
}
