//! A mixture of experts. Rows are grouped by expert, so that a step reads each chosen expert once.

use std::slice;

use verbatim_program::Result;

use super::math::map_columns;
use super::product::{self, Job};
use super::{Frame, rows, share};
use crate::isa::vectorised;
use crate::plan::Mixture;
use crate::simd::Simd;

struct Choice {
    row: usize,
    expert: usize,
    weight: f32,
    /// Its row in the buffers that are grouped by expert.
    place: usize,
}

pub fn run(frame: &Frame, mixture: &Mixture, rows: usize) -> Result<()> {
    let mut choices = choices(frame, mixture, rows);
    let mut by_expert: Vec<usize> = (0..choices.len()).collect();
    by_expert.sort_by_key(|&index| choices[index].expert);
    let sources: Vec<usize> = by_expert.iter().map(|&index| choices[index].row).collect();
    let (mut groups, mut start) = (Vec::new(), 0);
    for group in by_expert.chunk_by(|&a, &b| choices[a].expert == choices[b].expert) {
        groups.push((choices[group[0]].expert, start..start + group.len()));
        start += group.len();
    }
    for (place, index) in by_expert.iter().copied().enumerate() {
        choices[index].place = place;
    }

    let groups = groups.into_iter();
    let inward = |(expert, rows)| Job { product: &mixture.inward[expert], rows, sources: Some(&sources) };
    product::run(frame, groups.clone().map(inward));
    if let Some((gather, hidden)) = &mixture.gathering {
        // Every rank has the same routes, and so the same order of choices.
        share::run(frame, gather, frame.grid(*hidden), choices.len())?;
    }
    if let Some(stage) = &mixture.between {
        rows::run(frame, slice::from_ref(stage), choices.len());
    }
    product::run(frame, groups.map(|(expert, rows)| Job { product: &mixture.outward[expert], rows, sources: None }));
    combine(frame, mixture, &choices, rows);
    Ok(())
}

/// In order of row, and then of expert.
fn choices(frame: &Frame, mixture: &Mixture, rows: usize) -> Vec<Choice> {
    let mut choices = Vec::with_capacity(rows * mixture.active);
    for row in 0..rows {
        // SAFETY: an earlier kernel wrote the routes.
        let routes = unsafe { frame.grid(mixture.routes).row(row) };
        let chosen = routes.iter().enumerate().filter(|&(_, &weight)| weight != 0.0).take(mixture.active);
        choices.extend(chosen.map(|(expert, &weight)| Choice { row, expert, weight, place: 0 }));
    }
    choices
}

fn combine(frame: &Frame, mixture: &Mixture, choices: &[Choice], rows: usize) {
    let (results, output) = (frame.grid(mixture.outward[0].output), frame.grid(mixture.output));
    frame.for_each(rows, output.shape.width * mixture.active, |row| {
        // SAFETY: each row belongs to one task.
        let sums = unsafe { output.row_mut(row) };
        sums.fill(0.0);
        let first = choices.partition_point(|choice| choice.row < row);
        for choice in choices[first..].iter().take_while(|choice| choice.row == row) {
            // SAFETY: the outward products have ended.
            let result = unsafe { results.row(choice.place) };
            vectorised!(frame.vectors, v => {
                map_columns!(v, sums, (sum = sums, term = result) => v.fma(v.splat(choice.weight), term, sum));
            });
        }
    });
}
