//! Keys and values in pages. Both are bf16 panels, so attention's two products are the tiles of a linear layer.

use std::ops::Range;
use std::slice;

use verbatim_program::{CacheId, CacheSpec, FloatType, Format, PAGE_TOKENS, Segment};

use crate::isa::vectorised;
use crate::kernels::Frame;
use crate::memory::Grid;
use crate::simd::{LANES, Simd, bf16_slot};

pub const FORMAT: Format = Format::Float(FloatType::Bf16);
/// Sixteen bf16.
pub const COLUMN_BYTES: usize = 2 * LANES;
pub const VALUE_PANEL_BYTES: usize = PAGE_TOKENS * COLUMN_BYTES;

/// One head's part of a page: a panel for each sixteen keys, whose lanes are positions; then a panel for each sixteen
/// elements of the values, whose columns are positions.
#[derive(Clone, Copy)]
pub struct HeadLayout {
    pub width: usize,
    pub key_panel_bytes: usize,
    pub values_offset: usize,
    pub bytes: usize,
}

impl HeadLayout {
    pub fn new(width: usize) -> Self {
        let key_panel_bytes = width * COLUMN_BYTES;
        let values_offset = PAGE_TOKENS / LANES * key_panel_bytes;
        Self { width, key_panel_bytes, values_offset, bytes: values_offset + width.div_ceil(LANES) * VALUE_PANEL_BYTES }
    }
}

#[derive(Clone, Copy)]
pub struct Cache<'a> {
    frame: &'a Frame<'a>,
    id: CacheId,
    pub spec: CacheSpec,
}

/// One head of one stream.
#[derive(Clone, Copy)]
pub struct Head<'a> {
    cache: Cache<'a>,
    segment: &'a Segment,
    index: usize,
    pub layout: HeadLayout,
}

impl<'a> Cache<'a> {
    pub fn new(frame: &'a Frame, id: CacheId) -> Self {
        Self { frame, id, spec: frame.pass.program.caches()[id.0] }
    }

    pub fn head(self, segment: &'a Segment, index: usize) -> Head<'a> {
        Head { cache: self, segment, index, layout: HeadLayout::new(self.spec.head_width) }
    }

    /// Stores all the step's keys and values.
    pub fn store(self, fresh: [Grid; 2]) {
        let (frame, CacheSpec { heads, head_width, .. }) = (self.frame, self.spec);
        let floats = frame.tokens.len() / frame.segments.len().max(1) * 2 * head_width;
        frame.for_each(frame.segments.len() * heads, floats, |task| {
            let (first_row, segment) = frame.segments[task / heads];
            // SAFETY: no other segment writes these pages and no other task this head, and nothing reads them yet.
            unsafe { self.head(segment, task % heads).store(fresh, first_row, segment.positions()) };
        });
    }
}

impl Head<'_> {
    /// Stores some of the positions of the segment, whose first row is `first_row`.
    ///
    /// # Safety
    /// Nobody else may use this head of the pages that hold them.
    pub unsafe fn store(&self, [keys, values]: [Grid; 2], first_row: usize, positions: Range<usize>) {
        let columns = self.index * self.layout.width..(self.index + 1) * self.layout.width;
        for position in positions {
            let row = first_row + position - self.segment.start;
            // SAFETY: earlier kernels wrote the rows, and the caller owns the page.
            let (key, value, page) = unsafe {
                let page = slice::from_raw_parts_mut(self.page(position).cast(), self.layout.bytes / COLUMN_BYTES);
                (&keys.row(row)[columns.clone()], &values.row(row)[columns.clone()], page)
            };
            vectorised!(self.cache.frame.vectors, v => store(v, key, value, position % PAGE_TOKENS, page));
        }
    }

    /// The head's part of the page that holds `position`.
    pub fn page(&self, position: usize) -> *mut u8 {
        let Cache { frame, id, spec } = self.cache;
        let page = self.segment.pages[spec.group].page_of(position);
        frame.state.page(spec.group, page, id.0, self.index * self.layout.bytes, self.layout.bytes)
    }

    /// The head's part of the first page that the segment reads.
    pub fn first_page(&self) -> *mut u8 {
        self.page(self.cache.frame.pass.program.page_groups()[self.cache.spec.group].first_visible(self.segment.start))
    }

    /// Whether the stream has reached `position`.
    pub fn holds(&self, position: usize) -> bool {
        position < self.segment.positions().end
    }
}

/// The parts of `positions` that lie in one page each.
pub fn by_page(positions: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let pages = positions.start / PAGE_TOKENS..positions.end.div_ceil(PAGE_TOKENS);
    let part = move |page| positions.start.max(page * PAGE_TOKENS)..positions.end.min((page + 1) * PAGE_TOKENS);
    pages.map(part).filter(|part| !part.is_empty())
}

#[inline(always)]
fn store<V: Simd>(v: V, key: &[f32], value: &[f32], position: usize, page: &mut [[u16; LANES]]) {
    let (keys, values) = page.split_at_mut(PAGE_TOKENS / LANES * key.len());
    let key_panel = &mut keys[position / LANES * key.len()..][..key.len()];
    for (columns, key) in key_panel.chunks_mut(LANES).zip(key.chunks(LANES)) {
        for (column, element) in columns.iter_mut().zip(to_bf16(v, key)) {
            column[bf16_slot(position % LANES)] = element;
        }
    }
    for (panel, value) in values.chunks_mut(PAGE_TOKENS).zip(value.chunks(LANES)) {
        for (lane, element) in to_bf16(v, value).into_iter().enumerate() {
            panel[position][bf16_slot(lane)] = element;
        }
    }
}

/// Rounds up to sixteen values to nearest even.
#[inline(always)]
fn to_bf16<V: Simd>(v: V, values: &[f32]) -> [u16; LANES] {
    let values = v.load_or(values, 0.0);
    let bits = v.as_ints(values);
    let carried = v.as_floats(bits + v.splat_int(0x7fff) + (v.shift_right(bits, 16) & v.splat_int(1)));
    // A NaN's payload must not carry into its sign.
    let magnitude = v.as_floats(bits & v.splat_int(i32::MAX));
    let lanes = v.lanes(v.if_less(v.splat(-1.0), magnitude, carried, v.splat(f32::NAN)));
    let mut rounded = [0; LANES];
    for lane in 0..LANES {
        rounded[lane] = (lanes[lane].to_bits() >> 16) as u16;
    }
    rounded
}
