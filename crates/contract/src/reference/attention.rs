//! Attention over one stream's cache.

use std::rc::Rc;

use verbatim_program::CacheSpec;

use crate::rounding::{BF16_ERROR, Bounded, Rounding, Row, Spread, ULP, sum_error};

/// By position.
#[derive(Clone, Default)]
pub struct Cache {
    keys: Vec<Rc<[Bounded]>>,
    values: Vec<Rc<[Bounded]>>,
}

impl Cache {
    /// Replaces everything from position `start` on.
    pub fn store(&mut self, start: usize, keys: &[Row], values: &[Row], rounding: Rounding) {
        let narrow = |x: &Bounded| if rounding.bf16_cache { x.to_bf16() } else { *x };
        for (held, fresh) in [(&mut self.keys, keys), (&mut self.values, values)] {
            held.splice(start.., fresh.iter().map(|row| row.iter().map(narrow).collect()));
        }
    }

    pub fn before(&self, position: usize) -> Self {
        Self { keys: self.keys[..position].to_vec(), values: self.values[..position].to_vec() }
    }

    pub fn key(&self, position: usize) -> &[Bounded] {
        &self.keys[position]
    }

    pub fn value(&self, position: usize) -> &[Bounded] {
        &self.values[position]
    }

    pub fn attend(
        &self,
        query: &[Bounded],
        spec: CacheSpec,
        visible: &[usize],
        (scale, sinks): (f32, Option<&[f32]>),
        rounding: Rounding,
    ) -> Row {
        if visible.is_empty() {
            return vec![Bounded { value: 0.0, bound: f64::INFINITY }; query.len()];
        }
        let narrowing = if rounding.bf16_operands { BF16_ERROR } else { 0.0 };
        let sharing = query.len() / spec.head_width / spec.heads;
        let mut output = Row::new();
        for (head, query) in query.chunks(spec.head_width).enumerate() {
            let first = head / sharing * spec.head_width;
            let columns = first..first + spec.head_width;
            let keys = visible.iter().map(|&position| &self.key(position)[columns.clone()]);
            let mut scores: Row = keys.map(|key| score(query, key, narrowing) * Bounded::exact(scale)).collect();
            scores.extend(sinks.map(|sinks| Bounded::exact(sinks[head])));
            let values = visible.iter().map(|&position| &self.value(position)[columns.clone()]);
            // The sink's value.
            let zeros = vec![Bounded::default(); spec.head_width];
            let values = values.chain([zeros.as_slice()]);
            output.extend(blend(&softmax(&scores, narrowing), values, spec.head_width));
        }
        output
    }
}

pub fn score(query: &[Bounded], key: &[Bounded], narrowing: f64) -> Bounded {
    let (mut value, mut magnitude, mut spread) = (0.0, 0.0, Spread::default());
    for (q, k) in query.iter().zip(key) {
        let term = q.value * k.value;
        value += term;
        magnitude += term.abs();
        spread.include(q.bound * k.value.abs() + q.value.abs() * k.bound + narrowing * term.abs());
    }
    Bounded { value, bound: spread.bound() + magnitude * sum_error(query.len()) }
}

/// The bounds are those of the numerators: whoever uses them allows as much again for the denominator.
pub fn softmax(scores: &[Bounded], narrowing: f64) -> Row {
    let largest = scores.iter().map(|score| score.value).fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = scores.iter().map(|score| (score.value - largest).exp()).sum();
    let probability = |score: &Bounded| {
        let value = (score.value - largest).exp() / total;
        let exponential = (8.0 + 2.0 * (score.value.abs() + largest.abs())) * ULP;
        Bounded { value, bound: value * (score.bound.exp_m1() + exponential + narrowing) }
    };
    scores.iter().map(probability).collect()
}

fn blend<'a>(probabilities: &[Bounded], values: impl Iterator<Item = &'a [Bounded]>, width: usize) -> Row {
    let mut sums = vec![(0.0, 0.0, Spread::default()); width];
    let mut denominator = Spread::default();
    for (p, row) in probabilities.iter().zip(values) {
        denominator.include(p.bound);
        for ((sum, magnitude, spread), v) in sums.iter_mut().zip(row) {
            *sum += p.value * v.value;
            *magnitude += p.value * v.value.abs();
            spread.include(p.bound * v.value.abs() + p.value * v.bound);
        }
    }
    let summing = 2.0 * sum_error(probabilities.len());
    let finish = |(value, magnitude, spread): (f64, f64, Spread)| Bounded {
        value,
        bound: spread.bound() + value.abs() * denominator.bound() + magnitude * summing,
    };
    sums.into_iter().map(finish).collect()
}
