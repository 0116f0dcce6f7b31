//! Memory that many tasks write at once.

use std::cell::RefCell;
use std::ops::Range;
use std::slice;

use memmap2::{MmapOptions, MmapRaw};
use verbatim_program::{Error, Result};

use crate::simd::{LANES, VECTOR_BYTES};

/// Zeroed, page-aligned memory that the system provides only as it is touched.
pub struct Region(MmapRaw);

impl Region {
    pub fn new(bytes: usize, purpose: &str) -> Result<Self> {
        let map = MmapOptions::new().len(bytes.max(1)).no_reserve_swap().map_anon();
        let map = map.map_err(|cause| Error::OutOfMemory(format!("{bytes} bytes for {purpose}: {cause}")))?;
        // Huge pages save page faults and TLB misses. It is only a hint, which a system without them refuses.
        #[cfg(target_os = "linux")]
        drop(map.advise(memmap2::Advice::HugePage));
        Ok(Self(map.into()))
    }

    /// The address of `length` bytes at `offset`, which must lie inside the region.
    pub fn address(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(offset + length <= self.0.len(), "{length} bytes at {offset} in a region of {}", self.0.len());
        self.0.as_mut_ptr().wrapping_add(offset)
    }

    /// # Safety
    /// Nobody may write these bytes while the slice lives.
    pub unsafe fn bytes(&self, offset: usize, length: usize) -> &[u8] {
        // SAFETY: `address` checks the bounds, and the caller rules out writers.
        unsafe { slice::from_raw_parts(self.address(offset, length), length) }
    }

    /// # Safety
    /// Nobody else may use these bytes while the slice lives.
    #[expect(clippy::mut_from_ref, reason = "tasks write disjoint parts of a shared region")]
    pub unsafe fn bytes_mut(&self, offset: usize, length: usize) -> &mut [u8] {
        // SAFETY: `address` checks the bounds, and the caller rules out other users.
        unsafe { slice::from_raw_parts_mut(self.address(offset, length), length) }
    }

    /// Copies between two ranges that do not overlap.
    pub fn copy(&mut self, from: usize, to: usize, length: usize) {
        assert!(from.abs_diff(to) >= length);
        // SAFETY: the ranges are disjoint, and `self` is borrowed exclusively.
        unsafe { self.bytes_mut(to, length).copy_from_slice(self.bytes(from, length)) }
    }
}

/// The size of a buffer of rows of f32.
#[derive(Debug, Clone, Copy, Default)]
pub struct Shape {
    pub rows: usize,
    pub width: usize,
}

impl Shape {
    /// Floats from one row to the next: whole vectors, and an odd number of them, so that the rows of a tile fall in
    /// different cache sets.
    pub fn stride(self) -> usize {
        (self.width.div_ceil(LANES) | 1) * LANES
    }

    pub fn bytes(self) -> usize {
        self.rows * self.stride() * size_of::<f32>()
    }
}

/// Rows of f32 inside a [`Region`]. Each is padded to whole vectors, and the padding holds anything.
#[derive(Clone, Copy)]
pub struct Grid<'a> {
    region: &'a Region,
    offset: usize,
    pub shape: Shape,
}

impl<'a> Grid<'a> {
    pub fn new(region: &'a Region, offset: usize, shape: Shape) -> Self {
        assert!(offset.is_multiple_of(VECTOR_BYTES));
        Self { region, offset, shape }
    }

    /// The address of a row, valid for its stride.
    pub fn address(self, row: usize) -> *mut f32 {
        assert!(row < self.shape.rows);
        let bytes = self.shape.stride() * size_of::<f32>();
        self.region.address(self.offset + row * bytes, bytes).cast()
    }

    /// # Safety
    /// Nobody may write the row while the slice lives.
    pub unsafe fn row(self, row: usize) -> &'a [f32] {
        // SAFETY: the row is aligned and in bounds, and the caller rules out writers.
        unsafe { slice::from_raw_parts(self.address(row), self.shape.width) }
    }

    /// # Safety
    /// Nobody else may use the row while the slice lives.
    pub unsafe fn row_mut(self, row: usize) -> &'a mut [f32] {
        // SAFETY: the caller's promise.
        unsafe { self.part_mut(row, 0..self.shape.width) }
    }

    /// # Safety
    /// Nobody else may use these columns of the row while the slice lives.
    pub unsafe fn part_mut(self, row: usize, columns: Range<usize>) -> &'a mut [f32] {
        assert!(columns.start <= columns.end && columns.end <= self.shape.stride());
        // SAFETY: the columns are aligned and in bounds, and the caller rules out other users.
        unsafe { slice::from_raw_parts_mut(self.address(row).add(columns.start), columns.len()) }
    }
}

/// Lends `length` floats of this thread's own memory, aligned to a vector and holding anything.
pub fn with_scratch<T>(length: usize, body: impl FnOnce(&mut [f32]) -> T) -> T {
    thread_local! {
        /// One for each depth of nesting.
        static SPARE: RefCell<Vec<Vec<f32>>> = const { RefCell::new(Vec::new()) };
    }
    let spare = SPARE.with_borrow_mut(Vec::pop).filter(|spare| spare.len() >= length + LANES);
    let mut scratch = spare.unwrap_or_else(|| vec![0.0; length + LANES]);
    let start = scratch.as_ptr().align_offset(VECTOR_BYTES);
    let result = body(&mut scratch[start..start + length]);
    SPARE.with_borrow_mut(|spare| spare.push(scratch));
    result
}
