//! Chooses a row's experts.

use verbatim_program::{Route, RouteScore};

use super::Frame;
use super::math::all_finite;
use crate::faults::Fault;

pub fn route(frame: &Frame, route: &Route, logits: &[f32], weights: &mut [f32]) {
    if !all_finite(logits) {
        weights.fill(0.0);
        return weights[..route.active].fill(f32::NAN);
    }
    let scores = scores(route.score, logits);
    // Scores keep the order of their logits, but rounding can make two of them equal.
    let rank = |expert: usize| {
        route.selection_bias.as_ref().map_or(logits[expert], |bias| scores[expert] + bias[expert]) + 0.0
    };
    let tie = |a: usize, b: usize| if frame.has(Fault::TieToHigherExpert) { b.cmp(&a) } else { a.cmp(&b) };
    let mut chosen: Vec<usize> = (0..logits.len()).collect();
    chosen.select_nth_unstable_by(route.active - 1, |&a, &b| rank(b).total_cmp(&rank(a)).then(tie(a, b)));
    chosen.truncate(route.active);
    chosen.sort_unstable();
    let total = if route.normalise { chosen.iter().map(|&expert| scores[expert]).sum() } else { 1.0 };
    weights.fill(0.0);
    for expert in chosen {
        weights[expert] = route.scale_of(expert) * (scores[expert] / total);
    }
}

fn scores(score: RouteScore, logits: &[f32]) -> Vec<f32> {
    match score {
        RouteScore::Sigmoid => logits.iter().map(|logit| 1.0 / (1.0 + libm::expf(-logit))).collect(),
        RouteScore::Softmax => {
            let largest = logits.iter().copied().fold(f32::MIN, f32::max);
            let masses: Vec<f32> = logits.iter().map(|logit| libm::expf(logit - largest)).collect();
            let total: f32 = masses.iter().sum();
            masses.into_iter().map(|mass| mass / total).collect()
        }
    }
}
