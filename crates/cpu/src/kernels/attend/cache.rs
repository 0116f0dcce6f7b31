//! Keys and values in pages. Both are bf16 panels, so attention's two products are the tiles of a linear layer.

use std::ops::Range;
use std::slice;

use verbatim_program::{CacheId, CacheKind, CacheSpec, FloatType, Format, PAGE_TOKENS, Segment};

use crate::arithmetic::SPAN;
use crate::faults::Fault;
use crate::isa::vectorised;
use crate::kernels::Frame;
use crate::memory::Grid;
use crate::simd::{LANES, Simd, VECTOR_BYTES, bf16_slot};

pub const FORMAT: Format = Format::Float(FloatType::Bf16);
/// Sixteen bf16.
pub const COLUMN_BYTES: usize = 2 * LANES;
pub const VALUE_PANEL_BYTES: usize = PAGE_TOKENS * COLUMN_BYTES;

type Column = [u16; LANES];

/// One head's part of a page: a panel for each sixteen keys, whose lanes are positions; then a panel for each sixteen
/// elements of the values, whose columns are positions. Latents lie as values, and an index has only keys.
#[derive(Clone, Copy)]
pub struct HeadLayout {
    pub width: usize,
    pub key_panel_bytes: usize,
    pub values_offset: usize,
    pub bytes: usize,
}

impl HeadLayout {
    pub fn new(kind: CacheKind, width: usize) -> Self {
        let (key_panels, value_panels) = match kind {
            CacheKind::Pairs => (PAGE_TOKENS / LANES, width.div_ceil(LANES)),
            CacheKind::Latent => (0, width.div_ceil(LANES)),
            CacheKind::Index { block } => ((PAGE_TOKENS / block).div_ceil(LANES), 0),
        };
        let key_panel_bytes = width * COLUMN_BYTES;
        let values_offset = key_panels * key_panel_bytes;
        // Whole cache lines, so that every head starts at one.
        let bytes = (values_offset + value_panels * VALUE_PANEL_BYTES).next_multiple_of(VECTOR_BYTES);
        Self { width, key_panel_bytes, values_offset, bytes }
    }

    /// The columns of the keys' panels, and those of the values'.
    fn split(self, page: &[u8]) -> (&[Column], &[Column]) {
        bytemuck::cast_slice(page).split_at(self.values_offset / COLUMN_BYTES)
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
        Head { cache: self, segment, index, layout: HeadLayout::new(self.spec.kind, self.spec.head_width) }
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
        let (frame, kind) = (self.cache.frame, self.cache.spec.kind);
        let keeping_row = if frame.has(Fault::EarlyBlockKey) { 0 } else { kind.stride() - 1 };
        for position in positions.filter(|position| position % kind.stride() == keeping_row) {
            let row = first_row + position - self.segment.start;
            // SAFETY: earlier kernels wrote the rows, and the caller owns the page.
            let (key, value, page) = unsafe {
                let page = slice::from_raw_parts_mut(self.page(position).cast(), self.layout.bytes / COLUMN_BYTES);
                (&keys.row(row)[columns.clone()], &values.row(row)[columns.clone()], page)
            };
            let (key_panels, value_panels) = page.split_at_mut(self.layout.values_offset / COLUMN_BYTES);
            let place = position % PAGE_TOKENS / kind.stride();
            vectorised!(frame.vectors, v => {
                if kind != CacheKind::Latent {
                    store_key(v, key, place, key_panels);
                }
                if !matches!(kind, CacheKind::Index { .. }) {
                    store_value(v, value, place, value_panels);
                }
            });
        }
    }

    /// Widens the key and the value at `position`.
    ///
    /// # Safety
    /// Nobody may be writing the page.
    pub unsafe fn read(&self, position: usize, key: &mut [f32], value: &mut [f32]) {
        // SAFETY: the caller's promise.
        let (keys, values) = self.layout.split(unsafe { self.bytes(position) });
        let (place, widen) = (position % PAGE_TOKENS, |element: u16| f32::from_bits(u32::from(element) << 16));
        for column in 0..self.layout.width {
            key[column] = widen(keys[place / LANES * self.layout.width + column][bf16_slot(place % LANES)]);
            value[column] = widen(values[column / LANES * PAGE_TOKENS + place][bf16_slot(column % LANES)]);
        }
    }

    /// Copies the pair or the latent at `position` to a `place` in one head's part of a `page` of pairs.
    ///
    /// # Safety
    /// Nobody may be writing the page that holds `position`.
    pub unsafe fn copy_as_pair(&self, position: usize, page: &mut [u8], place: usize) {
        // SAFETY: the caller's promise.
        let (own_keys, own_values) = self.layout.split(unsafe { self.bytes(position) });
        let (own_place, width) = (position % PAGE_TOKENS, self.layout.width);
        let (keys, values) = bytemuck::cast_slice_mut::<_, Column>(page).split_at_mut(PAGE_TOKENS / LANES * width);
        let (key_panel, slot) = (&mut keys[place / LANES * width..][..width], bf16_slot(place % LANES));
        for (panel, own) in values.chunks_mut(PAGE_TOKENS).zip(own_values.chunks(PAGE_TOKENS)) {
            panel[place] = own[own_place];
        }
        if self.cache.spec.kind == CacheKind::Latent {
            for (columns, own) in key_panel.chunks_mut(LANES).zip(own_values.chunks(PAGE_TOKENS)) {
                for (lane, column) in columns.iter_mut().enumerate() {
                    column[slot] = own[own_place][bf16_slot(lane)];
                }
            }
        } else {
            for (column, own) in key_panel.iter_mut().zip(&own_keys[own_place / LANES * width..]) {
                column[slot] = own[bf16_slot(own_place % LANES)];
            }
        }
    }

    /// The columns of the panel that holds the key for `position`.
    ///
    /// # Safety
    /// Nobody may write the page while the slice lives.
    pub unsafe fn key_panel(&self, position: usize) -> &[[u8; COLUMN_BYTES]] {
        let panel = position % PAGE_TOKENS / self.cache.spec.kind.stride() / LANES;
        // SAFETY: the caller's promise.
        &unsafe { self.bytes(position) }.as_chunks().0[panel * self.layout.width..][..self.layout.width]
    }

    /// # Safety
    /// Nobody may write the page that holds `position` while the slice lives.
    unsafe fn bytes(&self, position: usize) -> &[u8] {
        // SAFETY: `page` checks the bounds, and the caller rules out writers.
        unsafe { slice::from_raw_parts(self.page(position), self.layout.bytes) }
    }
}

/// Where attention finds one head's keys and values, by position.
pub trait Pages {
    fn layout(&self) -> HeadLayout;

    /// The head's part of the page that holds `position`.
    fn page(&self, position: usize) -> *mut u8;

    /// A guess at what is read after the values of that page.
    fn after_values(&self, position: usize) -> *const u8;
}

impl Pages for Head<'_> {
    fn layout(&self) -> HeadLayout {
        self.layout
    }

    fn page(&self, position: usize) -> *mut u8 {
        let Cache { frame, id, spec } = self.cache;
        let page = self.segment.pages[spec.group].page_of(position);
        frame.state.page(spec.group, page, id.0, self.index * self.layout.bytes, self.layout.bytes)
    }

    fn after_values(&self, position: usize) -> *const u8 {
        let next = (position + 1).next_multiple_of(PAGE_TOKENS);
        if next >= self.segment.positions().end {
            let group = self.cache.frame.pass.program.page_groups()[self.cache.spec.group];
            self.page(group.first_visible(self.segment.start)).wrapping_add(self.layout.bytes)
        } else if next.is_multiple_of(SPAN) {
            self.page(next)
        } else {
            self.page(next).wrapping_add(self.layout.values_offset)
        }
    }
}

/// The parts of `positions` that lie in one page each.
pub fn by_page(positions: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let pages = positions.start / PAGE_TOKENS..positions.end.div_ceil(PAGE_TOKENS);
    let part = move |page| positions.start.max(page * PAGE_TOKENS)..positions.end.min((page + 1) * PAGE_TOKENS);
    pages.map(part).filter(|part| !part.is_empty())
}

#[inline(always)]
fn store_key<V: Simd>(v: V, key: &[f32], place: usize, panels: &mut [Column]) {
    let key_panel = &mut panels[place / LANES * key.len()..][..key.len()];
    for (columns, key) in key_panel.chunks_mut(LANES).zip(key.chunks(LANES)) {
        for (column, element) in columns.iter_mut().zip(to_bf16(v, key)) {
            column[bf16_slot(place % LANES)] = element;
        }
    }
}

#[inline(always)]
fn store_value<V: Simd>(v: V, value: &[f32], place: usize, panels: &mut [Column]) {
    for (panel, value) in panels.chunks_mut(PAGE_TOKENS).zip(value.chunks(LANES)) {
        for (lane, element) in to_bf16(v, value).into_iter().enumerate() {
            panel[place][bf16_slot(lane)] = element;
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
