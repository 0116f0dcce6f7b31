//! Ops with folded state.

use verbatim_program::{Conv, FoldSpec, Recur, RecurRule};

use crate::rounding::{Bounded, Row, ULP, sum_error};

/// The output for the last of `rows`.
pub fn conv(conv: &Conv, rows: &[Row]) -> Row {
    let channel = |(channel, weights): (usize, &[f32])| {
        let bias = Bounded::exact(conv.bias.as_ref().map_or(0.0, |bias| bias[channel]));
        let terms = weights.iter().rev().zip(rows.iter().rev()).map(|(&w, row)| Bounded::exact(w) * row[channel]);
        let magnitude = terms.clone().map(|term| term.value.abs()).sum::<f64>() + bias.value.abs();
        terms.fold(bias, |sum, term| sum + term).widened(magnitude * sum_error(conv.taps))
    };
    conv.weight.chunks(conv.taps).enumerate().map(channel).collect()
}

/// Every row's output. `values` is `[node][row]`.
pub fn recur(recur: &Recur, spec: FoldSpec, values: &[Vec<Row>]) -> Vec<Row> {
    let FoldSpec::Recur { key_heads, key_width, value_heads, value_width, decays } = spec else {
        unreachable!("the builder gives a recurrence its own kind of fold")
    };
    let mut state = vec![Column { state: vec![0.0; key_width], bound: 0.0 }; value_heads * value_width];
    let step = |row: usize| {
        let [query, key, value, log_decay, strength] =
            [recur.query, recur.key, recur.value, recur.log_decay, recur.strength].map(|input| &values[input.0][row]);
        let mut output = Row::new();
        for (head, columns) in state.chunks_mut(value_width).enumerate() {
            let first = head / (value_heads / key_heads) * key_width;
            let [query, key] = [query, key].map(|row| Direction::new(&row[first..][..key_width]));
            let decay = Decay::new(&log_decay[head * decays..][..decays]);
            for (column, &value) in columns.iter_mut().zip(&value[head * value_width..]) {
                column.update(recur.rule, &decay, &key, value, strength[head]);
                output.push(column.read(&query));
            }
        }
        output
    };
    (0..values[recur.query.0].len()).map(step).collect()
}

/// One factor for a whole head or one for each key column, with the largest of them and of their bounds.
struct Decay {
    factors: Vec<f64>,
    largest: f64,
    bound: f64,
}

impl Decay {
    fn new(logs: &[Bounded]) -> Self {
        let factors: Row = logs.iter().map(|log| log.map(f64::exp).rounded(4.0 + 2.0 * log.value.abs())).collect();
        let most = |part: fn(&Bounded) -> f64| factors.iter().map(part).fold(0.0, f64::max);
        Self {
            largest: most(|x| x.value),
            bound: most(|x| x.bound),
            factors: factors.iter().map(|x| x.value).collect(),
        }
    }
}

/// A query or a key, with its Euclidean length and that of its bounds.
struct Direction {
    values: Vec<f64>,
    length: f64,
    bound: f64,
}

impl Direction {
    fn new(row: &[Bounded]) -> Self {
        let values: Vec<f64> = row.iter().map(|x| x.value).collect();
        Self {
            length: dot(&values, &values).sqrt(),
            values,
            bound: row.iter().map(|x| x.bound.powi(2)).sum::<f64>().sqrt(),
        }
    }
}

/// The state of one value column. Its bound is a Euclidean length, which the delta rule does not stretch: bounds on
/// each element would double with every row.
#[derive(Clone)]
struct Column {
    state: Vec<f64>,
    bound: f64,
}

impl Column {
    fn update(&mut self, rule: RecurRule, decay: &Decay, key: &Direction, value: Bounded, strength: Bounded) {
        let length = dot(&self.state, &self.state).sqrt();
        self.state.iter_mut().zip(decay.factors.iter().cycle()).for_each(|(element, factor)| *element *= factor);
        self.bound = self.bound * (decay.largest + decay.bound) + length * (decay.bound + ULP);
        let update = match rule {
            RecurRule::Additive => value,
            RecurRule::Delta => {
                self.bound *= (1.0 - strength.value * key.length.powi(2)).abs().max(1.0);
                value + Bounded { value: -dot(&self.state, &key.values), bound: length * fresh_error(key) }
            }
        };
        let step = (strength * update).rounded(2.0);
        self.state.iter_mut().zip(&key.values).for_each(|(element, key)| *element += key * step.value);
        self.bound += step.bound * key.length + step.value.abs() * key.bound;
    }

    fn read(&self, query: &Direction) -> Bounded {
        let bound = self.bound * query.length + dot(&self.state, &self.state).sqrt() * fresh_error(query);
        Bounded { value: dot(&self.state, &query.values), bound }
    }
}

/// What a product with `direction` adds to the error, for a state of length 1.
fn fresh_error(direction: &Direction) -> f64 {
    direction.bound + direction.length * sum_error(direction.values.len())
}

fn dot(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(a, b)| a * b).sum()
}
