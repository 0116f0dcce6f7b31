//! Routing and mixtures of experts.

use verbatim_program::{Activation, ExpertBiases, Experts, GateClamp, Matrix, Result, Route, RouteScore};

use super::product::Weights;
use super::{attention, rowwise};
use crate::rounding::{Bounded, Rounding, Row, sum_error};

pub fn route(route: &Route, logits: &[Bounded]) -> Row {
    let mut weights = vec![Bounded::default(); logits.len()];
    if logits.iter().any(|logit| !logit.value.is_finite()) {
        weights[..route.active].fill(Bounded::exact(f64::NAN));
        return weights;
    }
    let scores = scores(route.score, logits);
    let bias = |expert: usize| route.selection_bias.as_ref().map_or(0.0, |bias| bias[expert]);
    let merit = |expert: usize| scores[expert] + Bounded::exact(bias(expert));
    let mut order: Vec<usize> = (0..logits.len()).collect();
    order.sort_by(|&a, &b| merit(b).value.total_cmp(&merit(a).value));
    let (chosen, passed_over) = order.split_at(route.active);

    let total = chosen.iter().fold(Bounded::default(), |sum, &expert| sum + scores[expert]);
    let share = if route.normalise { total.map(f64::recip).rounded(4.0) } else { Bounded::exact(1.0) };
    chosen.iter().for_each(|&expert| weights[expert] = scores[expert] * share * Bounded::exact(route.scale_of(expert)));

    let tied = |a: usize, b: usize| logits[a] == logits[b] && logits[a].bound == 0.0 && bias(a) == bias(b);
    let clear = |a: usize, b: usize| tied(a, b) || merit(a).value - merit(b).value > merit(a).bound + merit(b).bound;
    if !chosen.iter().all(|&a| passed_over.iter().all(|&b| clear(a, b))) {
        weights.iter_mut().for_each(|weight| weight.bound = f64::INFINITY);
    }
    weights
}

pub fn scores(score: RouteScore, logits: &[Bounded]) -> Row {
    match score {
        RouteScore::Sigmoid => rowwise::activate(logits, Activation::Sigmoid),
        RouteScore::Softmax => {
            let scores = attention::softmax(logits, 0.0);
            let denominator = scores.iter().map(|score| score.bound).sum::<f64>() + sum_error(logits.len());
            scores.iter().map(|score| score.widened(score.value * denominator)).collect()
        }
    }
}

pub struct Mixture {
    activation: Activation,
    gate: Option<Vec<Weights>>,
    up: Vec<Weights>,
    down: Vec<Weights>,
    biases: Option<Vec<ExpertBiases>>,
    clamp: Option<GateClamp>,
}

impl Mixture {
    pub fn read(op: &Experts, rounding: Rounding) -> Result<Self> {
        let read = |list: &[Matrix]| list.iter().map(|matrix| Weights::read(matrix, rounding)).collect::<Result<_>>();
        let gate = op.gate.as_deref().map(read).transpose()?;
        let (biases, clamp) = (op.biases.clone(), op.clamp);
        Ok(Self { activation: op.activation, gate, up: read(&op.up)?, down: read(&op.down)?, biases, clamp })
    }

    pub fn apply(&self, input: &[Bounded], routes: &[Bounded]) -> Row {
        let mut output = vec![Bounded::default(); input.len()];
        for (expert, &weight) in routes.iter().enumerate().filter(|(_, weight)| weight.value != 0.0) {
            let biases = self.biases.as_ref().map(|all| &all[expert]);
            let up = self.up[expert].times(input, biases.map(|own| &*own.up));
            let hidden = match &self.gate {
                Some(gate) => self.gated(gate[expert].times(input, biases.map(|own| &*own.gate)), up),
                None => rowwise::activate(&up, self.activation),
            };
            let result = self.down[expert].times(&hidden, biases.map(|own| &*own.down));
            output = rowwise::add(&output, &rowwise::mul(&result, &[weight]));
        }
        output
    }

    fn gated(&self, mut gate: Row, mut up: Row) -> Row {
        if let Some(clamp) = self.clamp {
            gate = rowwise::activate(&gate, clamp.of_gate());
            up = rowwise::activate(&up, clamp.of_up());
            up.iter_mut().for_each(|up| *up = *up + Bounded::exact(clamp.up_offset));
        }
        rowwise::mul(&rowwise::activate(&gate, self.activation), &up)
    }
}
