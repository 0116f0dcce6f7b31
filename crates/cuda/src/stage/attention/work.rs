//! Cuts one step's attention into pieces for the GPU's blocks. No cut changes a bit: see `kernels/spans.cuh`.
//!
//! Each tile of a segment's queries starts as one piece, with all the keys that it sees. A piece with too many keys is
//! then divided between spans. Its parts write partial results, which the merge kernel joins.

use std::cmp::Reverse;
use std::ops::Range;

use verbatim_program::{CacheKind, LastKey, Limits, PAGE_TOKENS, RowSet, Segment};

use super::AttentionKind;
use crate::kernel::constants::{NONE, SWIZZLE_ROWS};
use crate::kernel::records::{Merge, Piece};
use crate::shape::AttentionMode;
use crate::spec::GpuSpec;

/// The queries that one warpgroup takes.
const TILE_QUERIES: usize = 64;
/// A longer segment has enough queries for the kernel that merges in place, which takes two tiles of them at a time.
const MOST_SPAN_BY_SPAN_ROWS: usize = 32;
/// When merging in place, a piece stays whole unless it is this many spans over a processor's fair share.
const TOLERATED_SPANS: usize = 2;
/// A divided piece is cut so that a processor gets about this many parts, which evens out their totals.
const PARTS_PER_PROCESSOR: usize = 4;

/// A segment, and where the encoder has put it in the step.
pub struct PlacedSegment<'a> {
    pub segment: &'a Segment,
    pub first_row: usize,
    /// For each page group, the word of the step where the stream's page 0 would be, modulo 2^32.
    pub page_tables: Vec<u32>,
}

/// One step's work for one kind of attention.
#[derive(Debug, Default)]
pub struct AttentionWork {
    /// The longest first.
    pub pieces: Vec<Piece>,
    pub merges: Vec<Merge>,
}

/// Chooses the step's form of the kernel, and cuts the work of each of `kinds` for it.
pub fn cut(
    kinds: &[AttentionKind],
    segments: &[PlacedSegment],
    gpu: &GpuSpec,
    limits: &Limits,
) -> (AttentionMode, Vec<AttentionWork>) {
    let cut_all = |mode| -> Option<Vec<AttentionWork>> {
        kinds.iter().map(|kind| Cutter { kind, mode, gpu, limits }.cut(segments)).collect()
    };
    let has_few_queries = segments.iter().all(|placed| placed.segment.tokens.len() <= MOST_SPAN_BY_SPAN_ROWS);
    if has_few_queries && let Some(work) = cut_all(AttentionMode::SpanBySpan) {
        return (AttentionMode::SpanBySpan, work);
    }
    let work = cut_all(AttentionMode::MergeInPlace).expect("merging in place needs no room for partial results");
    (AttentionMode::MergeInPlace, work)
}

struct Cutter<'a> {
    kind: &'a AttentionKind,
    mode: AttentionMode,
    gpu: &'a GpuSpec,
    limits: &'a Limits,
}

impl Cutter<'_> {
    /// `None` if the kernel goes span by span, and there is no room for every span's result.
    fn cut(&self, segments: &[PlacedSegment]) -> Option<AttentionWork> {
        let mut whole_pieces = Vec::new();
        for placed in segments {
            self.cut_by_queries(placed, &mut whole_pieces);
        }
        // The tiles of keys that each processor would take if the work were spread evenly.
        let fair_tiles =
            whole_pieces.iter().map(tiles).sum::<usize>() * self.kind.jobs_per_piece() / self.gpu.processors;
        let spans_each = (fair_tiles / self.kind.span_tiles / PARTS_PER_PROCESSOR).max(1);

        let mut work = AttentionWork::default();
        let mut used_partials = 0;
        for piece in whole_pieces {
            let spans = self.spans(&piece).len();
            let is_too_long = match self.mode {
                AttentionMode::SpanBySpan => spans > 1,
                AttentionMode::MergeInPlace => tiles(&piece) > fair_tiles + TOLERATED_SPANS * self.kind.span_tiles,
            };
            let partials = spans * (piece.end_query - piece.first_query) as usize;
            if is_too_long && used_partials + partials <= self.kind.most_partials(self.limits) {
                self.divide(piece, used_partials as u32, spans_each, &mut work);
                used_partials += partials;
            } else if is_too_long && self.mode == AttentionMode::SpanBySpan {
                return None;
            } else {
                work.pieces.push(piece);
            }
        }
        work.pieces.sort_by_key(|piece| Reverse(tiles(piece)));
        Some(work)
    }

    /// Adds a piece for each block's worth of a segment's queries, with all the keys that they see.
    fn cut_by_queries(&self, placed: &PlacedSegment, pieces: &mut Vec<Piece>) {
        let (kind, segment, first_row) = (self.kind, placed.segment, placed.first_row);
        let most_queries = TILE_QUERIES * kind.warpgroups(self.gpu, self.mode);
        let position_of = |query: usize| segment.start + query / kind.sharers - first_row;
        let segment_end_query = (first_row + segment.tokens.len()) * kind.sharers;

        let unwanted_rows = match kind.wanted {
            RowSet::All => 0,
            RowSet::Picked => segment.tokens.len() - segment.picks.len(),
        };
        let mut first_query = (first_row + unwanted_rows) * kind.sharers;
        while first_query < segment_end_query {
            let first_copied = first_query / SWIZZLE_ROWS * SWIZZLE_ROWS;
            let position = position_of(first_query);
            let rows_together = self.rows_with_the_same_keys(segment, position).min(segment.tokens.len());
            let shared_end_query = (first_query / kind.sharers + rows_together) * kind.sharers;
            let end_query = (first_copied + most_queries).min(segment_end_query).min(shared_end_query);
            // Chosen keys close up, so a row counts as being at the last of them.
            let passed_over = kind.selection.map_or(0, |selection| position + 1 - selection.keys(position));
            let shared_end = kind.sight.last.end_of_sight(segment, position);
            let last_key = (position_of(end_query - 1) + 1).max(shared_end) - 1 - passed_over;
            pieces.push(Piece {
                first_query: first_query as u32,
                end_query: end_query as u32,
                position_shift: (segment.start as u32).wrapping_sub((first_row + passed_over) as u32),
                shared_end: shared_end as u32,
                pages: placed.page_tables[kind.cache.group],
                first_tile: (kind.group.first_visible(position) / PAGE_TOKENS) as u32,
                fresh_tile: (segment.start / PAGE_TOKENS) as u32,
                end_tile: (last_key / PAGE_TOKENS + 1) as u32,
                partial: NONE,
            });
            first_query = end_query;
        }
    }

    /// How many rows from `position` on can share a block, because each sees the first keys of the last of them.
    fn rows_with_the_same_keys(&self, segment: &Segment, position: usize) -> usize {
        match self.kind.selection {
            // A piece has one end of sight for its two-way rows.
            None if self.kind.sight.last == LastKey::PictureEnd => {
                let mut edges = segment.imagery.two_way.iter().flat_map(|run| [run.start, run.end]);
                edges.find(|&edge| edge > position).map_or(usize::MAX, |edge| edge - position)
            }
            None => usize::MAX,
            // A later row's latent may not be finite, and a masked weight of zero would not hide that.
            Some(_) if self.kind.cache.kind == CacheKind::Latent => 1,
            Some(selection) => selection.first_sparse_position().saturating_sub(position).max(1),
        }
    }

    /// Adds `whole` as parts of `spans_each` spans, whose results start at `first_partial`, and a merge for each query.
    fn divide(&self, whole: Piece, first_partial: u32, spans_each: usize, work: &mut AttentionWork) {
        let (spans, span_tiles) = (self.spans(&whole), self.kind.span_tiles);
        let queries = whole.end_query - whole.first_query;
        work.pieces.extend(spans.clone().step_by(spans_each).map(|span| Piece {
            first_tile: whole.first_tile.max((span * span_tiles) as u32),
            end_tile: whole.end_tile.min(((span + spans_each) * span_tiles) as u32),
            partial: first_partial + (span - spans.start) as u32 * queries,
            ..whole
        }));
        work.merges.extend((0..queries).map(|index| Merge {
            query: whole.first_query + index,
            partial: first_partial + index,
            stride: queries,
            spans: spans.len() as u32,
        }));
    }

    /// The spans that hold a piece's keys.
    fn spans(&self, piece: &Piece) -> Range<usize> {
        let span_tiles = self.kind.span_tiles;
        piece.first_tile as usize / span_tiles..(piece.end_tile as usize).div_ceil(span_tiles)
    }
}

/// The number of a piece's tiles of keys, which is about its cost.
fn tiles(piece: &Piece) -> usize {
    (piece.end_tile - piece.first_tile) as usize
}
