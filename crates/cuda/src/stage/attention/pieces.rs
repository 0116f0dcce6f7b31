//! Cuts a step's attention into pieces for the device's blocks. No cut changes a bit: see `kernels/spans.cuh`.

use std::cmp::Reverse;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use verbatim_program::{LastKey, PAGE_TOKENS, Segment};

use super::{Kind, SPAN_TILES};
use crate::encode::NONE;
use crate::plan::Plan;

/// `Piece` in `kernels/attention.cu`.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Piece {
    first_query: u32,
    end_query: u32,
    position_shift: u32,
    segment_end: u32,
    pages: u32,
    first_tile: u32,
    fresh_tile: u32,
    end_tile: u32,
    partial: u32,
}

/// `Merge` in `kernels/merge.cu`.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Merge {
    query: u32,
    partial: u32,
    stride: u32,
    spans: u32,
}

#[derive(Debug, Default)]
pub struct Work {
    pub pieces: Vec<Piece>,
    pub merges: Vec<Merge>,
}

/// A segment, its first row in the step, and for each page group the word of the step where its page 0 would be.
pub struct Placed<'a> {
    pub segment: &'a Segment,
    pub first_row: usize,
    pub tables: &'a [u32],
}

impl Piece {
    fn tiles(&self) -> usize {
        (self.end_tile - self.first_tile) as usize
    }

    fn spans(&self) -> Range<usize> {
        self.first_tile as usize / SPAN_TILES..(self.end_tile as usize).div_ceil(SPAN_TILES)
    }
}

/// `None` if the kernel does not fold and there is no room for every span's result.
pub fn cut(plan: &Plan, kind: &Kind, segments: &[Placed], folds: bool) -> Option<Work> {
    let most_queries = 64 * kind.warpgroups(&plan.target, folds);
    let whole: Vec<Piece> = segments.iter().flat_map(|placed| by_queries(kind, placed, most_queries)).collect();
    let fair_tiles = whole.iter().map(Piece::tiles).sum::<usize>() * kind.jobs() / plan.target.processors;
    let (mut work, mut used_slots) = (Work::default(), 0);
    for piece in whole {
        let slots = piece.spans().len() * (piece.end_query - piece.first_query) as usize;
        let wants_split = if folds { piece.tiles() > fair_tiles + 2 * SPAN_TILES } else { piece.spans().len() > 1 };
        if wants_split && used_slots + slots <= kind.partial_slots(&plan.limits) {
            // Several pieces for each block even out their totals.
            work.split(piece, used_slots as u32, (fair_tiles / SPAN_TILES / 4).max(1));
            used_slots += slots;
        } else if wants_split && !folds {
            return None;
        } else {
            work.pieces.push(piece);
        }
    }
    work.pieces.sort_by_key(|piece| Reverse(piece.tiles()));
    Some(work)
}

/// One piece for each tile of a segment's queries, with all the keys that they see.
fn by_queries(kind: &Kind, placed: &Placed, most_queries: usize) -> impl Iterator<Item = Piece> {
    let Placed { segment, first_row, tables } = *placed;
    let end = (first_row + segment.tokens.len()) * kind.sharers;
    let end_of = move |first: usize| (first / 8 * 8 + most_queries).min(end);
    let last_seen = move |first: usize| if kind.sight.last == LastKey::SegmentEnd { end } else { end_of(first) };
    let position = move |query: usize| segment.start + query / kind.sharers - first_row;
    let firsts = std::iter::successors(Some(first_row * kind.sharers), move |&first| {
        Some(end_of(first)).filter(|&next| next < end)
    });
    firsts.map(move |first| Piece {
        first_query: first as u32,
        end_query: end_of(first) as u32,
        position_shift: (segment.start as u32).wrapping_sub(first_row as u32),
        segment_end: segment.positions().end as u32,
        pages: tables[kind.cache.group],
        first_tile: (kind.group.first_visible(position(first)) / PAGE_TOKENS) as u32,
        fresh_tile: (segment.start / PAGE_TOKENS) as u32,
        end_tile: (position(last_seen(first) - 1) / PAGE_TOKENS + 1) as u32,
        partial: NONE,
    })
}

impl Work {
    fn split(&mut self, whole: Piece, first_slot: u32, spans_each: usize) {
        let (spans, stride) = (whole.spans(), whole.end_query - whole.first_query);
        self.pieces.extend(spans.clone().step_by(spans_each).map(|span| Piece {
            first_tile: whole.first_tile.max((span * SPAN_TILES) as u32),
            end_tile: whole.end_tile.min(((span + spans_each) * SPAN_TILES) as u32),
            partial: first_slot + (span - spans.start) as u32 * stride,
            ..whole
        }));
        self.merges.extend((0..stride).map(|index| Merge {
            query: whole.first_query + index,
            partial: first_slot + index,
            stride,
            spans: spans.len() as u32,
        }));
    }
}
