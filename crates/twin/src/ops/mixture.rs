//! Mixtures of experts: `route.cu`, and `combine` in `rowwise.cuh`.

use std::cmp::Reverse;

use verbatim_program::{Experts, Matrix, Result, Route, RouteScore, Vector};

use super::product::{Sums, linear};
use crate::grid::Grid;
use crate::maths::{activate, dealt_sum, exponential, largest, ordered, sigmoid};

/// One row's weight for each expert.
pub fn route(route: &Route, logits: &[f32], lanes: usize) -> Vec<f32> {
    let mut weights = vec![0.0; logits.len()];
    if logits.iter().any(|logit| !logit.is_finite()) {
        weights[..route.active].fill(f32::NAN);
        return weights;
    }
    let scores: Vec<f32> = match route.score {
        RouteScore::Sigmoid => logits.iter().copied().map(sigmoid).collect(),
        RouteScore::Softmax => {
            let peak = largest(logits);
            let masses: Vec<f32> = logits.iter().map(|logit| exponential(logit - peak)).collect();
            let total = dealt_sum(&masses, lanes, 1);
            masses.iter().map(|mass| mass / total).collect()
        }
    };
    let bias = |expert: usize| route.selection_bias.as_ref().map_or(0.0, |biases| biases[expert]);
    let mut chosen: Vec<usize> = (0..logits.len()).collect();
    chosen.sort_by_key(|&expert| Reverse(ordered(scores[expert] + bias(expert))));
    chosen.truncate(route.active);
    chosen.iter().for_each(|&expert| weights[expert] = scores[expert]);
    let total = if route.normalise { dealt_sum(&weights, lanes, 1) } else { 1.0 };
    for expert in chosen {
        weights[expert] = if total == 0.0 { 0.0 } else { route.scale_of(expert) * (scores[expert] / total) };
    }
    weights
}

pub fn experts(experts: &Experts, input: &Grid, routes: &Grid) -> Result<Grid> {
    let product = |input: &Grid, matrix: &Matrix, bias: Option<&Vector>| {
        linear(input, matrix, bias.map(Vector::as_ref), Sums::ONE_CHAIN)
    };
    let mut output = Grid::zeros(input.height(), input.width());
    for expert in 0..routes.width() {
        let rows: Vec<usize> = (0..input.height()).filter(|&row| routes.row(row)[expert] != 0.0).collect();
        if rows.is_empty() {
            continue;
        }
        let routed = input.select_rows(&rows);
        let biases = experts.biases.as_ref().map(|all| &all[expert]);
        let up = product(&routed, &experts.up[expert], biases.map(|own| &own.up))?;
        let hidden = match &experts.gate {
            Some(gates) => product(&routed, &gates[expert], biases.map(|own| &own.gate))?
                .combine(&up, |gate, up| gated(experts, gate, up)),
            None => up.map(|up| activate(experts.activation, up)),
        };
        let outputs = product(&hidden, &experts.down[expert], biases.map(|own| &own.down))?;
        for (&row, results) in rows.iter().zip(outputs.rows()) {
            let weight = routes.row(row)[expert];
            output.row_mut(row).iter_mut().zip(results).for_each(|(sum, &result)| *sum = weight.mul_add(result, *sum));
        }
    }
    Ok(output)
}

fn gated(experts: &Experts, gate: f32, up: f32) -> f32 {
    let (gate, up) = match experts.clamp {
        Some(clamp) => (activate(clamp.of_gate(), gate), activate(clamp.of_up(), up) + clamp.up_offset),
        None => (gate, up),
    };
    activate(experts.activation, gate) * up
}
