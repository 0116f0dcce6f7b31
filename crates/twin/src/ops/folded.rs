//! Ops with folded state: `convolve` in `rowwise.cuh`, and `recur.cu`.

use std::mem;

use verbatim_program::{Conv, FoldSpec, RecurRule, RecurrenceOrder, Segment};

use crate::grid::Grid;
use crate::maths::exponential;
use crate::vectors::vectorised;

/// One op's state in one slot.
#[derive(Clone, Default)]
pub struct FoldedState {
    /// After the last row that cannot be taken back.
    settled: Vec<f32>,
    /// The inputs of the tentative rows after it.
    journal: Vec<RowInputs>,
}

/// One row of each of the op's inputs.
type RowInputs = Vec<Vec<f32>>;

/// The floats in an op's state, and in one row of its inputs.
pub fn floats(spec: &FoldSpec) -> [usize; 2] {
    match *spec {
        FoldSpec::Conv { channels, taps } => [(taps - 1) * channels, channels],
        FoldSpec::Recur { key_heads, key_width, value_heads, value_width, decays } => [
            value_heads * key_width * value_width,
            2 * key_heads * key_width + value_heads * (value_width + decays + 1),
        ],
    }
}

/// Takes each segment's rows through the state in its slot. `advance` folds one row in, and returns its output.
pub fn fold_rows(
    slots: &mut [FoldedState],
    spec: &FoldSpec,
    segments: &[Segment],
    inputs: &[&Grid],
    advance: impl Fn(&mut [f32], &RowInputs) -> Vec<f32>,
) -> Vec<Vec<f32>> {
    let mut outputs = Vec::new();
    for segment in segments {
        let folded = segment.folded.expect("a checked step has a slot for each segment");
        let FoldedState { settled, journal } = &mut slots[folded.slot as usize];
        if segment.start == folded.kept {
            settled.clear();
        }
        settled.resize(floats(spec)[0], 0.0);
        for row in mem::take(journal).iter().take(folded.kept) {
            advance(settled, row);
        }
        let row_inputs = |row: usize| inputs.iter().map(|input| input.row(row).to_vec()).collect();
        let mut rows: Vec<RowInputs> = (outputs.len()..).take(segment.tokens.len()).map(row_inputs).collect();
        *journal = rows.split_off(rows.len() - segment.tentative);
        outputs.extend(rows.iter().map(|row| advance(settled, row)));
        let mut tentative = settled.clone();
        outputs.extend(journal.iter().map(|row| advance(&mut tentative, row)));
    }
    outputs
}

/// `history` holds the `taps - 1` rows before `input`, oldest first.
pub fn convolve(conv: &Conv, history: &mut [f32], input: &[f32]) -> Vec<f32> {
    let (channels, window) = (input.len(), [history, input].concat());
    history.copy_from_slice(&window[channels..]);
    let output = |(channel, weights): (usize, &[f32])| {
        let bias = conv.bias.as_ref().map_or(0.0, |bias| bias[channel]);
        weights.iter().zip(window[channel..].iter().step_by(channels)).fold(bias, |sum, (w, &x)| w.mul_add(x, sum))
    };
    conv.weight.chunks_exact(conv.taps).enumerate().map(output).collect()
}

pub struct Recurrence {
    pub rule: RecurRule,
    pub key_width: usize,
    pub order: RecurrenceOrder,
}

impl Recurrence {
    /// `state` is `[value head][key][value]`, and `row` has the query, key, value, log decay and strength.
    pub fn advance(&self, state: &mut [f32], row: &RowInputs) -> Vec<f32> {
        let [queries, keys, values, log_decays, strengths] = &row[..] else {
            unreachable!("a recurrence has five inputs");
        };
        let (value_width, sharers) = (values.len() / strengths.len(), strengths.len() * self.key_width / keys.len());
        let mut output = Vec::with_capacity(values.len());
        for (head, state) in state.chunks_exact_mut(self.key_width * value_width).enumerate() {
            let [query, key] = [queries, keys].map(|all| &all[head / sharers * self.key_width..][..self.key_width]);
            let decay = if log_decays.len() == strengths.len() {
                exponential(log_decays[head])
            } else {
                // A decay for each key cannot wait until after the sum along the key.
                for (state, &log_decay) in state.chunks_exact_mut(value_width).zip(&log_decays[head * self.key_width..])
                {
                    let decay = exponential(log_decay);
                    state.iter_mut().for_each(|state| *state *= decay);
                }
                1.0
            };
            let mut updates = values[head * value_width..][..value_width].to_vec();
            if self.rule == RecurRule::Delta {
                for (update, recalled) in updates.iter_mut().zip(self.recall(state, key)) {
                    *update = (-decay).mul_add(recalled, *update);
                }
            }
            updates.iter_mut().for_each(|update| *update *= strengths[head]);
            vectorised(
                #[inline(always)]
                || {
                    for (state, key) in state.chunks_exact_mut(value_width).zip(key) {
                        for (state, &update) in state.iter_mut().zip(&updates) {
                            *state = key.mul_add(update, *state * decay);
                        }
                    }
                },
            );
            output.extend(self.recall(state, query));
        }
        output
    }

    /// The product of one head's state with `vector`. Keys are dealt in turn to the chains, which a tree adds.
    fn recall(&self, state: &[f32], vector: &[f32]) -> Vec<f32> {
        let (width, count) = (state.len() / vector.len(), self.order.lanes * self.order.chains);
        let mut chains = Grid::zeros(count, width);
        vectorised(
            #[inline(always)]
            || {
                for (key, (state, &factor)) in state.chunks_exact(width).zip(vector).enumerate() {
                    for (sum, state) in chains.row_mut(key % count).iter_mut().zip(state) {
                        *sum = state.mul_add(factor, *sum);
                    }
                }
            },
        );
        while chains.height() > 1 {
            let pair = |row: usize, column: usize| chains.row(2 * row)[column] + chains.row(2 * row + 1)[column];
            chains = Grid::from_fn(chains.height() / 2, width, pair);
        }
        chains.values().to_vec()
    }
}
