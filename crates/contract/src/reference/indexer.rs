//! Pooling keys, and choosing among them.

use verbatim_program::{RouteScore, Selection};

use super::attention::{Cache, score};
use super::{experts, rowwise};
use crate::rounding::{Bounded, Rounding, Row, sum_error};

pub fn pool(cache: &Cache, offsets: &[f32], width: usize, position: usize) -> Row {
    let latest = || (0..=position).rev().zip(offsets.chunks(width).rev());
    let column = |column: usize| {
        let gates: Row =
            latest().map(|(at, offsets)| cache.key(at)[column] + Bounded::exact(offsets[column])).collect();
        let weights = experts::scores(RouteScore::Softmax, &gates);
        rowwise::sum(latest().zip(weights).map(|((at, _), weight)| weight * cache.value(at)[column]))
    };
    (0..width).map(column).collect()
}

/// The bounds are infinite if rounding may decide the choice. A block's key is that of its last position.
pub fn choose(
    cache: &Cache,
    query: &[Bounded],
    weights: Option<&Row>,
    selection: Selection,
    position: usize,
    rounding: Rounding,
) -> Row {
    let query: Row = query.iter().map(|x| if rounding.bf16_operands { x.to_bf16() } else { *x }).collect();
    let keys: Vec<&[Bounded]> =
        (1..=selection.finished(position)).map(|blocks| cache.key(blocks * selection.block - 1)).collect();
    let scores: Row = keys.iter().map(|key| block_score(&query, weights, key)).collect();
    let rank = |block: usize| if scores[block].value.is_nan() { f64::NAN.abs() } else { scores[block].value + 0.0 };
    let mut order: Vec<usize> = (0..keys.len()).collect();
    order.sort_by(|&a, &b| rank(b).total_cmp(&rank(a)));
    let (chosen, passed_over) = order.split_at_mut(selection.chosen(position));

    let is_clear = |a: usize, b: usize| {
        let doubt = scores[a].bound + scores[b].bound;
        let have_one_key = || keys[a] == keys[b] && keys[a].iter().all(|x| x.bound == 0.0);
        doubt == 0.0 || scores[a].value - scores[b].value > doubt || have_one_key()
    };
    let is_certain = chosen.iter().all(|&a| passed_over.iter().all(|&b| is_clear(a, b)));
    chosen.sort_unstable();
    let index = |place: usize| chosen.get(place).map_or(0.0, |&block| block as f64);
    let bound = if is_certain { 0.0 } else { f64::INFINITY };
    (0..selection.budget).map(|place| Bounded { value: index(place), bound }).collect()
}

/// A score whose products are all surely negative is exactly zero, so that its ties are known.
fn block_score(query: &[Bounded], weights: Option<&Row>, key: &[Bounded]) -> Bounded {
    let (mut total, heads) = (Bounded::default(), query.len() / key.len());
    for (head, query) in query.chunks(key.len()).enumerate() {
        let weight = weights.map_or(Bounded::exact(1.0), |weights| weights[head]);
        let product = score(query, key, 0.0).map(|x| if x < 0.0 { 0.0 } else { x });
        let term = weight.value * product.value;
        total.value += term;
        total.bound += product.bound * (weight.value.abs() + weight.bound) + product.value * weight.bound;
        total.bound += term.abs() * sum_error(heads);
    }
    total
}
