//! Attention of a few queries over one span. A position that a query does not see never enters its sums.

use std::ops::Range;

use verbatim_program::PAGE_TOKENS;

use super::cache::{COLUMN_BYTES, FORMAT, Pages, VALUE_PANEL_BYTES, by_page};
use crate::arithmetic::SPAN;
use crate::faults::Fault;
use crate::isa::{Vectors, vectorised};
use crate::kernels::Frame;
use crate::kernels::math::{exp, largest, map_columns};
use crate::kernels::tile::{MAX_ROWS, Tile};
use crate::simd::{LANES, Simd};

const SCORE_STRIDE: usize = SPAN + LANES;

/// What a query has made of some keys, as floats: a vector that starts with the largest score and the sum of
/// `exp(score - largest)`, and then the values weighted likewise.
pub struct Summary;

impl Summary {
    const LARGEST: usize = 0;
    const MASS: usize = 1;

    pub fn floats(head_width: usize) -> usize {
        LANES + head_width.next_multiple_of(LANES)
    }

    pub fn clear(summary: &mut [f32]) {
        summary.fill(0.0);
        // Not minus infinity, which could not be subtracted from itself.
        summary[Self::LARGEST] = f32::MIN;
    }

    pub fn fold(vectors: Vectors, next: &[f32], total: &mut [f32]) {
        let (before, fresh) = (total[Self::LARGEST], next[Self::LARGEST]);
        let (largest, old, new) = if fresh > before {
            (fresh, libm::expf(before - fresh), 1.0)
        } else {
            (before, 1.0, libm::expf(fresh - before))
        };
        vectorised!(vectors, v => map_columns!(v, total, (a = total, b = next) => v.fma(b, v.splat(new), a * v.splat(old))));
        total[Self::LARGEST] = largest;
    }

    /// A `sink` adds its weight to the mass last. If that overflows, the output is zero, as it is in the limit.
    pub fn finish(vectors: Vectors, total: &[f32], sink: Option<f32>, output: &mut [f32]) {
        let mass = sink.map_or(total[Self::MASS], |sink| total[Self::MASS] + libm::expf(sink - total[Self::LARGEST]));
        vectorised!(vectors, v => map_columns!(v, output, (sum = total[LANES..]) => sum / v.splat(mass)));
    }
}

/// Those queries of a tile that see some of a span. The starts of their keys ascend, and so do the ends.
#[derive(Default)]
pub struct Queries<'a> {
    count: usize,
    ids: [usize; MAX_ROWS],
    scaled: [&'a [f32]; MAX_ROWS],
    keys: [Range<usize>; MAX_ROWS],
}

impl<'a> Queries<'a> {
    pub fn new(all: impl Iterator<Item = (usize, &'a [f32], Range<usize>)>) -> Self {
        let mut queries = Self::default();
        for (id, scaled, keys) in all.filter(|(_, _, keys)| !keys.is_empty()) {
            let at = queries.count;
            (queries.ids[at], queries.scaled[at], queries.keys[at], queries.count) = (id, scaled, keys, at + 1);
        }
        queries
    }
}

pub struct Workspace<'a, P> {
    head: P,
    frame: &'a Frame<'a>,
    /// For each query, by position in the span: first scores, then weights.
    scores: &'a mut [f32],
    summaries: &'a mut [f32],
}

impl<'a, P: Pages> Workspace<'a, P> {
    pub fn floats(head_width: usize) -> usize {
        MAX_ROWS * (SCORE_STRIDE + Summary::floats(head_width))
    }

    pub fn new(head: P, frame: &'a Frame, scratch: &'a mut [f32]) -> Self {
        assert_eq!(scratch.len(), Self::floats(head.layout().width));
        let (scores, summaries) = scratch.split_at_mut(MAX_ROWS * SCORE_STRIDE);
        Self { head, frame, scores, summaries }
    }

    pub fn summarise(&mut self, queries: &Queries, take: &mut dyn FnMut(usize, &[f32])) {
        let keys = &queries.keys[..queries.count];
        let (Some(first), Some(last)) = (keys.first(), keys.last()) else { return };
        let floats = Summary::floats(self.head.layout().width);
        self.score(queries, first.start..last.end);
        for ((keys, scores), summary) in
            keys.iter().zip(self.scores.chunks_mut(SCORE_STRIDE)).zip(self.summaries.chunks_mut(floats))
        {
            Summary::clear(summary);
            let seen = keys.start % SPAN..keys.start % SPAN + keys.len();
            [summary[Summary::LARGEST], summary[Summary::MASS]] =
                vectorised!(self.frame.vectors, v => weigh(v, scores, seen));
        }
        // All the queries go together over the keys that they all see, and each alone over the rest of its own.
        let mut common = last.start..first.end.max(last.start);
        if self.frame.has(Fault::MaskByZero) {
            for (keys, scores) in keys.iter().zip(self.scores.chunks_mut(SCORE_STRIDE)) {
                scores[keys.start % SPAN + keys.len()..].fill(0.0);
            }
            common.end = last.end;
        }
        for (row, keys) in keys.iter().enumerate() {
            self.add_values(row..row + 1, keys.start..keys.end.min(common.start));
        }
        self.add_values(0..keys.len(), common.clone());
        for (row, keys) in keys.iter().enumerate() {
            self.add_values(row..row + 1, common.end..keys.end);
        }
        for (&id, summary) in queries.ids[..queries.count].iter().zip(self.summaries.chunks(floats)) {
            take(id, summary);
        }
    }

    /// Scores whole panels, so some lanes may be stale keys. Lanes do not mix.
    fn score(&mut self, queries: &Queries, keys: Range<usize>) {
        let layout = self.head.layout();
        let mut tile = Tile::new(FORMAT, layout.key_panel_bytes, layout.width, SCORE_STRIDE);
        tile.inputs[..MAX_ROWS].copy_from_slice(&queries.scaled.map(<[f32]>::as_ptr));
        tile.rows = queries.count;
        for part in by_page(keys.clone()) {
            let (page, first) = (self.head.page(part.start), part.start / LANES * LANES);
            let next = if part.end < keys.end {
                self.head.page(part.end)
            } else {
                self.head.page(keys.start).wrapping_add(layout.values_offset)
            };
            tile.weights = page.wrapping_add(first % PAGE_TOKENS / LANES * layout.key_panel_bytes);
            tile.panels = (part.end - first).div_ceil(LANES);
            tile.output = self.scores[first % SPAN..].as_mut_ptr();
            tile.ahead = tile.ahead_by(next.addr().wrapping_sub(page.addr()));
            // SAFETY: the panels lie in the head's page, the queries are a head wide, and the scores are a span wide.
            unsafe { tile.multiply(self.frame.vectors) };
        }
    }

    fn add_values(&mut self, rows: Range<usize>, keys: Range<usize>) {
        if keys.is_empty() {
            return;
        }
        let layout = self.head.layout();
        let mut tile = Tile::new(FORMAT, VALUE_PANEL_BYTES, 0, Summary::floats(layout.width));
        (tile.panels, tile.rows, tile.resume) = (layout.width.div_ceil(LANES), rows.len(), true);
        tile.output = self.summaries[rows.start * tile.output_stride + LANES..].as_mut_ptr();
        for part in by_page(keys) {
            let values = self.head.page(part.start).wrapping_add(layout.values_offset);
            for (input, row) in tile.inputs.iter_mut().zip(rows.clone()) {
                *input = self.scores[row * SCORE_STRIDE + part.start % SPAN..].as_ptr();
            }
            (tile.weights, tile.columns) = (values.wrapping_add(part.start % PAGE_TOKENS * COLUMN_BYTES), part.len());
            tile.ahead = tile.ahead_by(self.head.after_values(part.start).addr().wrapping_sub(values.addr()));
            // SAFETY: the columns lie in the head's page and in the rows of scores, and a summary has a vector for
            // each panel.
            unsafe { tile.multiply(self.frame.vectors) };
        }
    }
}

/// Turns the scores in `seen` into weights, and returns the largest score and the sum of the weights. The weight at
/// position `p` is summed in lane `p % 16`.
#[inline(always)]
fn weigh<V: Simd>(v: V, scores: &mut [f32], seen: Range<usize>) -> [f32; 2] {
    let whole = seen.start / LANES * LANES..seen.end.next_multiple_of(LANES);
    scores[whole.start..seen.start].fill(f32::NEG_INFINITY);
    scores[seen.end..whole.end].fill(f32::NEG_INFINITY);
    let scores = &mut scores[whole];
    let (largest, mut mass) = (largest(v, scores, f32::MIN), v.splat(0.0));
    for chunk in scores.as_chunks_mut().0 {
        let weights = exp(v, v.load(chunk) - v.splat(largest));
        v.store(weights, chunk);
        mass = mass + weights;
    }
    [largest, v.sum_lanes(mass)]
}
