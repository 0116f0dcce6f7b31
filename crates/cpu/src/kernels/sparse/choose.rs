//! Scores a stream's finished blocks, and chooses the best. A lane is a block, so each score is its own chains.

use std::ops::Range;

use verbatim_program::{Choose, PAGE_TOKENS, Value};

use super::in_parts;
use crate::faults::Fault;
use crate::isa::vectorised;
use crate::kernels::Frame;
use crate::kernels::attend::{COLUMN_BYTES, Cache};
use crate::simd::{LANES, Simd};

/// The blocks that one task scores. They are whole pages for any size of block.
const TASK_BLOCKS: usize = 8 * PAGE_TOKENS;
/// Heads that go over a panel together: enough chains to hide most of a multiply-add's latency.
const HEADS_AT_ONCE: usize = 4;

pub fn run(frame: &Frame, choose: &Choose, output: Value) {
    let selection = choose.selection;
    // A row that has no choice needs no scores.
    let scored = |row: usize| match selection.finished(frame.positions[row]) {
        blocks if blocks > selection.budget => blocks,
        _ => 0,
    };
    let score_part = |row: usize, part: usize| {
        score_blocks(frame, choose, row, part * TASK_BLOCKS..scored(row).min((part + 1) * TASK_BLOCKS))
    };
    let finish = |row: usize, parts: &[Vec<f32>]| {
        let mut blocks: Vec<usize> = (0..selection.finished(frame.positions[row])).collect();
        if !parts.is_empty() {
            let ranks: Vec<f32> = parts.iter().flatten().copied().map(rank).collect();
            let tie = |a: usize, b: usize| if frame.has(Fault::TieToLaterBlock) { b.cmp(&a) } else { a.cmp(&b) };
            blocks.select_nth_unstable_by(selection.budget, |&a, &b| ranks[b].total_cmp(&ranks[a]).then(tie(a, b)));
            blocks.truncate(selection.budget);
            blocks.sort_unstable();
        }
        // SAFETY: each row belongs to one task.
        let chosen = unsafe { frame.grid(output).row_mut(row) };
        chosen.fill(0.0);
        chosen.iter_mut().zip(blocks).for_each(|(index, block)| *index = block as f32);
    };
    in_parts(frame, frame.tokens.len(), |row| scored(row).div_ceil(TASK_BLOCKS), score_part, finish);
}

/// The score with one zero and one NaN, which `total_cmp` puts above every number.
fn rank(score: f32) -> f32 {
    if score.is_nan() { f32::NAN.abs() } else { score + 0.0 }
}

/// `blocks` starts at a page.
fn score_blocks(frame: &Frame, choose: &Choose, row: usize, blocks: Range<usize>) -> Vec<f32> {
    let head = Cache::new(frame, choose.cache).head(frame.segment_of(row), 0);
    // SAFETY: earlier kernels wrote the inputs.
    let (query, weights) =
        unsafe { (frame.grid(choose.query).row(row), choose.weights.map(|it| frame.grid(it).row(row))) };
    let panel_blocks = LANES.min(PAGE_TOKENS / choose.selection.block);
    let mut scores = vec![0.0; blocks.len()];
    for (first, scores) in blocks.step_by(panel_blocks).zip(scores.chunks_mut(panel_blocks)) {
        // SAFETY: an earlier kernel stored the keys, and none is storing now.
        let panel = unsafe { head.key_panel(first * choose.selection.block) };
        vectorised!(frame.vectors, v => v.store_some(score_panel(v, query, weights, panel), scores));
    }
    scores
}

#[inline(always)]
fn score_panel<V: Simd>(v: V, query: &[f32], weights: Option<&[f32]>, panel: &[[u8; COLUMN_BYTES]]) -> V::Floats {
    let (width, zero) = (panel.len(), v.splat(0.0));
    let (heads, mut scores) = (query.len() / width, zero);
    for first in (0..heads).step_by(HEADS_AT_ONCE) {
        // Spare places repeat the last head.
        let mut queries = [query; HEADS_AT_ONCE];
        for place in 0..HEADS_AT_ONCE {
            queries[place] = &query[(first + place).min(heads - 1) * width..][..width];
        }
        let mut sums = [zero; HEADS_AT_ONCE];
        for column in 0..width {
            let keys = v.load_bf16(&panel[column]);
            for place in 0..HEADS_AT_ONCE {
                sums[place] = v.fma(v.splat(queries[place][column]), keys, sums[place]);
            }
        }
        for (head, sum) in (first..heads).zip(sums) {
            scores = v.fma(v.splat(weights.map_or(1.0, |weights| weights[head])), v.max(zero, sum), scores);
        }
    }
    scores
}
