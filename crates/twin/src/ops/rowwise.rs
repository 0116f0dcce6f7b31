//! Norms and rotations: `rowwise.cuh` and `angles.cu`.

use std::f64::consts::{FRAC_1_PI, PI};

use verbatim_program::{NormOrder, Rotary, Segment, UNSCORED_LOGIT};

use super::cache::rows_of;
use crate::grid::Grid;
use crate::maths::{chain_sum, tree_sum};

pub fn norm(input: &Grid, group: usize, epsilon: f32, order: NormOrder) -> Grid {
    let normalised = input.values().chunks_exact(group).map(|values| {
        let factor = 1.0 / (sum_of_products(values, values, order) / group as f32 + epsilon).sqrt();
        values.iter().map(move |value| value * factor)
    });
    Grid::from_rows(input.width(), normalised)
}

/// Each column becomes the sum of its group.
pub fn group_sum(input: &Grid, group: usize, order: NormOrder) -> Grid {
    let ones = vec![1.0; group];
    let sums = input.values().chunks_exact(group).map(|values| vec![sum_of_products(values, &ones, order); group]);
    Grid::from_rows(input.width(), sums)
}

pub fn sum_of_products(left: &[f32], right: &[f32], order: NormOrder) -> f32 {
    let NormOrder::Runs { columns, tree } = order else { unreachable!("no arithmetic with a twin has {order:?}") };
    let of_run = |(left, right): (&[f32], &[f32])| left.iter().zip(right).fold(0.0, |sum, (a, &b)| a.mul_add(b, sum));
    let runs: Vec<f32> = left.chunks(columns).zip(right.chunks(columns)).map(of_run).collect();
    chain_sum(runs.chunks(tree).map(tree_sum))
}

/// Multiplies each row by `factors`, which repeat if they are fewer than the columns.
pub fn scale(input: &Grid, factors: &[f32]) -> Grid {
    let scaled = input.rows().map(|row| row.iter().zip(factors.iter().cycle()).map(|(value, factor)| value * factor));
    Grid::from_rows(input.width(), scaled)
}

/// Adds `offsets` to each row, as [`scale`] multiplies.
pub fn shift(input: &Grid, offsets: &[f32]) -> Grid {
    Grid::from_fn(input.height(), input.width(), |row, column| input.row(row)[column] + offsets[column % offsets.len()])
}

pub fn rope(input: &Grid, rotary: &Rotary, segments: &[Segment]) -> Grid {
    let (mut output, pairs) = (input.clone(), rotary.frequencies.len());
    for (row, (segment, position)) in rows_of(segments).into_iter().enumerate() {
        let magnitude = rotary.magnitude_at(position);
        for (pair, angle) in rotary.angles(position, &segment.imagery.places).enumerate() {
            let [cosine, sine] = cosine_and_sine(angle).map(|value| value * magnitude);
            for head in output.row_mut(row).chunks_exact_mut(rotary.head_width) {
                let (first, second) = (head[pair], head[pairs + pair]);
                head[pair] = (-second).mul_add(sine, first * cosine);
                head[pairs + pair] = first.mul_add(sine, second * cosine);
            }
        }
    }
    output
}

/// Taylor series in f64 at half the reduced angle, and then the doubling formulas.
fn cosine_and_sine(angle: f32) -> [f32; 2] {
    let turns = f64::from(angle) * (FRAC_1_PI / 2.0);
    let half = (turns - turns.round_ties_even()) * PI;
    let (mut sine, mut cosine) = (1f64, 1f64);
    for n in (2..=16).rev().step_by(2) {
        sine = sine.mul_add(half * half * (-1.0 / f64::from(n * (n + 1))), 1.0);
        cosine = cosine.mul_add(half * half * (-1.0 / f64::from(n * (n - 1))), 1.0);
    }
    sine *= half;
    [(-2.0 * sine).mul_add(sine, 1.0) as f32, (2.0 * sine * cosine) as f32]
}

pub fn spread(input: &Grid, tokens: &[u32], vocabulary: usize) -> Grid {
    let spread = input.rows().map(|scored| {
        let mut logits = vec![UNSCORED_LOGIT; vocabulary];
        tokens.iter().zip(scored).for_each(|(&token, &logit)| logits[token as usize] = logit);
        logits
    });
    Grid::from_rows(vocabulary, spread)
}
