//! Paged attention.
//!
//! Positions are cut into spans at multiples of [`SPAN`]. For each query, a span gives a summary that depends on
//! nothing but the keys that the query sees in it, and summaries are folded in order. So one task may do all the spans
//! of a query, or many tasks one each, to the same bits.

mod cache;
mod span;

use std::ops::Range;

use verbatim_program::{Attend, LastKey, Limits, PAGE_TOKENS, PageGroup, Segment, Sight, Value};

use self::cache::Head;
pub use self::cache::{COLUMN_BYTES, Cache, FORMAT as CACHE_FORMAT, HeadLayout, Pages};
pub use self::span::{Queries, Summary, Workspace};
use super::Frame;
use super::math::map_columns;
use super::tile::Tiling;
use crate::arithmetic::SPAN;
use crate::faults::Fault;
use crate::isa::vectorised;
use crate::memory::{Grid, Shape, with_scratch};
use crate::simd::Simd;

/// Queries that share a span's keys and values while those are in cache.
const TASK_QUERIES: usize = 48;
/// With fewer tasks than this for each thread, spans become tasks.
const TASKS_A_THREAD: usize = 4;

/// The buffer in which summaries wait to be folded. Steps that it cannot hold have enough rows to keep threads busy.
pub fn span_buffer(query_heads: usize, head_width: usize, limits: &Limits) -> Shape {
    const MAX_BYTES: usize = 64 << 20;
    let width = Summary::floats(head_width);
    let rows = limits.context.div_ceil(SPAN).saturating_mul(query_heads * limits.rows.min(8));
    Shape { rows: rows.min(MAX_BYTES / Shape { rows: 1, width }.bytes()), width }
}

/// The queries of some rows of a segment that read one head of the cache, row after row.
struct Bundle<'a> {
    segment: &'a Segment,
    head: usize,
    first_row: usize,
    positions: Range<usize>,
    spans: Range<usize>,
    /// Its first row in the span buffer, which has a row for each span and query.
    first_summary: usize,
}

struct Attention<'a> {
    frame: &'a Frame<'a>,
    cache: Cache<'a>,
    window: PageGroup,
    sight: Sight,
    scale: f32,
    sinks: Option<&'a [f32]>,
    query: Grid<'a>,
    /// Keys and values that tasks store just before reading them. Only if every bundle has all its segment's rows.
    unstored: Option<[Grid<'a>; 2]>,
    summaries: Grid<'a>,
    output: Grid<'a>,
    /// Query heads for each head of the cache.
    sharers: usize,
}

pub fn run(frame: &Frame, attend: &Attend, sight: Sight, spans: Value, output: Value) {
    let cache = Cache::new(frame, attend.cache);
    let (query, summaries, output) = (frame.grid(attend.query), frame.grid(spans), frame.grid(output));
    let window = frame.pass.program.page_groups()[cache.spec.group];
    let sharers = query.shape.width / (cache.spec.heads * cache.spec.head_width);
    let unstored = attend.fresh.map(|(keys, values)| [frame.grid(keys), frame.grid(values)]);
    let (scale, sinks) = (attend.scale, attend.sinks.as_deref());
    let mut attention =
        Attention { frame, cache, window, sight, scale, sinks, query, unstored, summaries, output, sharers };

    let (bundles, summary_count) = attention.bundles();
    if let Some(fresh) = attention.unstored.take_if(|_| bundles.len() > frame.segments.len() * cache.spec.heads) {
        cache.store(fresh);
    }
    let threads = frame.pool.threads();
    let starved = threads > 1 && bundles.len() < TASKS_A_THREAD * threads;
    if starved && summary_count <= summaries.shape.rows && bundles.iter().any(|bundle| bundle.spans.len() > 1) {
        let parts: Vec<_> =
            bundles.iter().flat_map(|bundle| bundle.spans.clone().map(move |span| (bundle, span))).collect();
        frame.pool.run(parts.len(), &|task| attention.save_span(parts[task].0, parts[task].1));
        let floats = summary_count / bundles.len() * summaries.shape.width;
        frame.for_each(bundles.len(), floats, |index| attention.fold_saved(&bundles[index]));
    } else {
        frame.pool.run(bundles.len(), &|task| attention.attend(&bundles[task]));
    }
}

impl<'a> Attention<'a> {
    /// Also returns how many rows of the span buffer they would take.
    fn bundles(&self) -> (Vec<Bundle<'a>>, usize) {
        let (mut bundles, mut summaries) = (Vec::new(), 0);
        let height = TASK_QUERIES.div_ceil(self.sharers);
        for &(first_row, segment) in &self.frame.segments {
            for head in 0..self.cache.spec.heads {
                for start in segment.positions().step_by(height) {
                    let positions = start..segment.positions().end.min(start + height);
                    // The spans cover the bundle's own positions, seen or not, because their tasks may store them.
                    let end = positions.end.max(self.end_of_sight(segment, positions.end - 1));
                    let spans = self.window.first_visible(start) / SPAN..end.div_ceil(SPAN);
                    let (first_row, first_summary) = (first_row + start - segment.start, summaries);
                    summaries += spans.len() * positions.len() * self.sharers;
                    bundles.push(Bundle { segment, head, first_row, positions, spans, first_summary });
                }
            }
        }
        (bundles, summaries)
    }

    fn count(&self, bundle: &Bundle) -> usize {
        bundle.positions.len() * self.sharers
    }

    /// A query's row and columns, in the input and in the output.
    fn place(&self, bundle: &Bundle, query: usize) -> (usize, Range<usize>) {
        let (head, width) = (bundle.head * self.sharers + query % self.sharers, self.cache.spec.head_width);
        (bundle.first_row + query / self.sharers, head * width..(head + 1) * width)
    }

    /// The first later position that a query does not see.
    fn end_of_sight(&self, segment: &Segment, position: usize) -> usize {
        let last = if self.frame.has(Fault::CausalPicture) { LastKey::Own } else { self.sight.last };
        last.end_of_sight(segment, position)
    }

    /// The keys of a span that a query sees.
    fn visible(&self, bundle: &Bundle, query: usize, span: usize) -> Range<usize> {
        let position = bundle.positions.start + query / self.sharers;
        let mut start = self.window.first_visible(position).max(self.sight.first);
        let mut end = self.end_of_sight(bundle.segment, position);
        match self.frame.fault {
            Some(Fault::UnmaskedKey) => end = bundle.positions.end.min(end + 1),
            Some(Fault::WideWindow) => start -= usize::from(!start.is_multiple_of(PAGE_TOKENS)),
            _ => {}
        }
        start.max(span * SPAN)..end.min((span + 1) * SPAN)
    }

    fn attend(&self, bundle: &Bundle) {
        let floats = Summary::floats(self.cache.spec.head_width);
        let length = self.count(bundle) * floats;
        with_scratch(length + self.working_floats(bundle), |scratch| {
            let (totals, scratch) = scratch.split_at_mut(length);
            totals.chunks_mut(floats).for_each(Summary::clear);
            self.summarise(bundle, bundle.spans.clone(), scratch, &mut |query, summary| {
                Summary::fold(self.frame.vectors, summary, &mut totals[query * floats..][..floats]);
            });
            totals.chunks(floats).enumerate().for_each(|(query, total)| self.finish(bundle, query, total));
        });
    }

    fn summary_row(&self, bundle: &Bundle, query: usize, span: usize) -> usize {
        bundle.first_summary + (span - bundle.spans.start) * self.count(bundle) + query
    }

    fn save_span(&self, bundle: &Bundle, span: usize) {
        with_scratch(self.working_floats(bundle), |scratch| {
            self.summarise(bundle, span..span + 1, scratch, &mut |query, summary| {
                // SAFETY: the rows of this bundle and span belong to this task.
                unsafe { self.summaries.row_mut(self.summary_row(bundle, query, span)) }.copy_from_slice(summary);
            });
        });
    }

    fn fold_saved(&self, bundle: &Bundle) {
        with_scratch(self.summaries.shape.width, |total| {
            for query in 0..self.count(bundle) {
                Summary::clear(total);
                for span in bundle.spans.clone().filter(|&span| !self.visible(bundle, query, span).is_empty()) {
                    // SAFETY: the loop that wrote the summaries has ended.
                    let summary = unsafe { self.summaries.row(self.summary_row(bundle, query, span)) };
                    Summary::fold(self.frame.vectors, summary, total);
                }
                self.finish(bundle, query, total);
            }
        });
    }

    fn working_floats(&self, bundle: &Bundle) -> usize {
        let width = self.cache.spec.head_width;
        Workspace::<Head>::floats(width) + self.count(bundle) * Summary::floats(width)
    }

    /// Hands over the summary of each query for each span that it sees, in order of span.
    fn summarise(
        &self,
        bundle: &Bundle,
        spans: Range<usize>,
        scratch: &mut [f32],
        take: &mut dyn FnMut(usize, &[f32]),
    ) {
        let (vectors, width) = (self.frame.vectors, self.cache.spec.head_width);
        let (scratch, scaled) = scratch.split_at_mut(Workspace::<Head>::floats(width));
        let stride = Summary::floats(width);
        for (query, scaled) in scaled.chunks_mut(stride).enumerate() {
            let (row, columns) = self.place(bundle, query);
            // SAFETY: an earlier kernel wrote the queries.
            let raw = unsafe { &self.query.row(row)[columns] };
            vectorised!(vectors, v => map_columns!(v, scaled[..width], (x = raw) => x * v.splat(self.scale)));
        }
        let head = self.cache.head(bundle.segment, bundle.head);
        if let Some(fresh) = self.unstored {
            let Range { start, end } = bundle.positions;
            // SAFETY: this bundle is the only one of its segment and head, and spans are whole pages.
            unsafe { head.store(fresh, bundle.first_row, start.max(spans.start * SPAN)..end.min(spans.end * SPAN)) };
        }
        let mut workspace = Workspace::new(head, self.frame, scratch);
        let tiling = Tiling::new(vectors, cache::FORMAT, self.count(bundle));
        for span in spans {
            for tile in 0..tiling.tiles {
                let seen = tiling.rows_of(tile).map(|query| (query, self.visible(bundle, query, span)));
                let queries = Queries::new(seen.map(|(query, keys)| (query, &scaled[query * stride..][..width], keys)));
                workspace.summarise(&queries, take);
            }
        }
    }

    fn finish(&self, bundle: &Bundle, query: usize, total: &[f32]) {
        let (row, columns) = self.place(bundle, query);
        let sharer = if self.frame.has(Fault::SharedSink) { 0 } else { query % self.sharers };
        let sink = self.sinks.map(|sinks| sinks[bundle.head * self.sharers + sharer]);
        // SAFETY: a bundle's queries belong to one task.
        Summary::finish(self.frame.vectors, total, sink, unsafe { self.output.part_mut(row, columns) });
    }
}
