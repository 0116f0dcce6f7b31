//! Attention over chosen keys. A span of them is gathered into pages of scratch, where it is attended to as plain
//! attention would, so the two have the same sums.

use std::ops::Range;

use verbatim_program::{AttendChosen, CacheKind, PAGE_TOKENS, Value};

use super::in_parts;
use crate::arithmetic::SPAN;
use crate::faults::Fault;
use crate::isa::vectorised;
use crate::kernels::Frame;
use crate::kernels::attend::{CACHE_FORMAT, Cache, HeadLayout, Pages, Queries, Summary, Workspace};
use crate::kernels::math::map_columns;
use crate::kernels::tile::Tiling;
use crate::memory::with_scratch;
use crate::simd::Simd;

pub fn run(frame: &Frame, op: &AttendChosen, output: Value) {
    let cache = Cache::new(frame, op.cache);
    let (heads, columns) = (cache.spec.heads, frame.grid(output).shape.width / cache.spec.heads);
    let bundle = |index: usize| {
        let (row, head) = (index / heads, index % heads);
        Bundle { frame, op, cache, row, head, columns: head * columns..(head + 1) * columns }
    };
    in_parts(
        frame,
        frame.tokens.len() * heads,
        |index| bundle(index).keys().end.div_ceil(SPAN),
        |index, span| bundle(index).summarise(span),
        |index, spans| bundle(index).finish(spans, output),
    );
}

/// The queries of one row that read one head of the cache.
struct Bundle<'a> {
    frame: &'a Frame<'a>,
    op: &'a AttendChosen,
    cache: Cache<'a>,
    row: usize,
    head: usize,
    /// In the input and in the output.
    columns: Range<usize>,
}

/// The pages of one span, one after another.
#[derive(Clone, Copy)]
struct Gathered {
    start: *mut u8,
    layout: HeadLayout,
}

impl Pages for Gathered {
    fn layout(&self) -> HeadLayout {
        self.layout
    }

    fn page(&self, place: usize) -> *mut u8 {
        self.start.wrapping_add(place % SPAN / PAGE_TOKENS * self.layout.bytes)
    }

    fn after_values(&self, place: usize) -> *const u8 {
        self.page(place + PAGE_TOKENS).wrapping_add(self.layout.values_offset)
    }
}

impl Bundle<'_> {
    /// The places, among the row's chosen keys, of those that it sees.
    fn keys(&self) -> Range<usize> {
        let hidden = if self.frame.has(Fault::UnhiddenKey) { 0 } else { self.op.hidden };
        hidden..self.op.selection.keys(self.frame.positions[self.row])
    }

    /// Each query's summary of one span, or nothing if all of its keys are hidden.
    fn summarise(&self, span: usize) -> Vec<f32> {
        let (frame, width) = (self.frame, self.cache.spec.head_width);
        let keys = self.keys().start.max(span * SPAN)..self.keys().end.min((span + 1) * SPAN);
        if keys.is_empty() {
            return Vec::new();
        }
        let (layout, floats) = (HeadLayout::new(CacheKind::Pairs, width), Summary::floats(width));
        let (page_floats, queries) = (SPAN / PAGE_TOKENS * layout.bytes / size_of::<f32>(), self.columns.len() / width);
        let mut summaries = vec![0.0; queries * floats];
        with_scratch(page_floats + Workspace::<Gathered>::floats(width) + self.columns.len(), |scratch| {
            let (pages, scratch) = scratch.split_at_mut(page_floats);
            let (working, scaled) = scratch.split_at_mut(Workspace::<Gathered>::floats(width));
            self.gather(keys.clone(), bytemuck::cast_slice_mut(pages));
            // SAFETY: an earlier kernel wrote the queries.
            let raw = unsafe { &frame.grid(self.op.query).row(self.row)[self.columns.clone()] };
            vectorised!(frame.vectors, v => map_columns!(v, scaled, (x = raw) => x * v.splat(self.op.scale)));

            let mut workspace = Workspace::new(Gathered { start: pages.as_mut_ptr().cast(), layout }, frame, working);
            let tiling = Tiling::new(frame.vectors, CACHE_FORMAT, queries);
            for tile in 0..tiling.tiles {
                let seen = tiling.rows_of(tile).map(|query| (query, &scaled[query * width..][..width], keys.clone()));
                workspace.summarise(&Queries::new(seen), &mut |query, summary| {
                    summaries[query * floats..][..floats].copy_from_slice(summary);
                });
            }
        });
        summaries
    }

    /// Copies the keys and values at these places of one span into its `pages`.
    fn gather(&self, places: Range<usize>, pages: &mut [u8]) {
        let (frame, page_bytes) = (self.frame, pages.len() / (SPAN / PAGE_TOKENS));
        let head = self.cache.head(frame.segment_of(self.row), self.head);
        // SAFETY: an earlier kernel wrote the choice.
        let chosen = unsafe { frame.grid(self.op.chosen).row(self.row) };
        let positions = self.op.selection.positions(frame.positions[self.row], chosen).skip(places.start);
        for (place, position) in places.zip(positions) {
            let page = &mut pages[place % SPAN / PAGE_TOKENS * page_bytes..][..page_bytes];
            let position = if frame.has(Fault::UnchosenKeys) { place } else { position };
            // SAFETY: an earlier kernel stored the rows, and none is storing now.
            unsafe { head.copy_as_pair(position, page, place % PAGE_TOKENS) };
        }
    }

    fn finish(&self, spans: &[Vec<f32>], output: Value) {
        let (vectors, width) = (self.frame.vectors, self.cache.spec.head_width);
        // SAFETY: a bundle's columns belong to one task.
        let output = unsafe { self.frame.grid(output).part_mut(self.row, self.columns.clone()) };
        with_scratch(Summary::floats(width), |total| {
            for (query, output) in output.chunks_mut(width).enumerate() {
                Summary::clear(total);
                for span in spans.iter().filter(|span| !span.is_empty()) {
                    Summary::fold(vectors, &span[query * total.len()..][..total.len()], total);
                }
                Summary::finish(vectors, total, None, output);
            }
        });
    }
}
