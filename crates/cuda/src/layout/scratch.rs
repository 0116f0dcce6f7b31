//! The buffers that hold values during one step. Those that are not needed at the same time share memory.

use verbatim_program::{Lifetime, Limits, Node, Op, RowSet, place_buffers};

use crate::kernel::argument::{BufferId, Pointer, Region};
use crate::kernel::constants::{OCTET, PANEL_COLUMNS, PANEL_ROW_BYTES, SPLIT_PARTS};
use crate::shape::{MOST_SPLIT_ROWS, StepShape};

const ALIGNMENT: usize = 1024;
/// Kernels read whole tiles and octets, so they may read this far past a buffer. They ignore what they find.
const OVERREAD_BYTES: usize = 64 << 10;

/// A value in memory as rows of f32.
#[derive(Debug, Clone, Copy)]
pub struct Floats {
    pub first: Pointer<f32>,
    /// Floats from one row to the next; a multiple of [`OCTET`].
    pub stride: usize,
    /// Whether a split product writes it. With few rows it is then the sum of [`SPLIT_PARTS`] such arrays, or *planes*.
    pub split: bool,
}

impl Floats {
    /// The same rows, from `column` on.
    pub fn skip_columns(self, column: usize) -> Self {
        Self { first: self.first.skip(column), ..self }
    }

    /// Floats from one plane to the next in a step of this shape, or 0 if the value is whole.
    pub fn plane(&self, shape: &StepShape, rows: RowSet) -> usize {
        if self.split && shape.leaves_parts(rows) { shape.count(rows) * self.stride } else { 0 }
    }
}

/// The floats that each row of a node takes among the step's words: none, unless the host supplies it.
pub fn supplied_stride(node: &Node) -> usize {
    if matches!(node.op, Op::Ngram(_)) { node.width.next_multiple_of(OCTET) } else { 0 }
}

/// A value in memory as bf16 panels, the form in which tensor cores take it.
#[derive(Debug, Clone, Copy)]
pub struct Panels(pub Pointer<u8>);

/// One pass's buffers, each large enough for any step within the limits.
pub struct ScratchBuffers {
    largest: StepShape,
    bytes: Vec<usize>,
}

/// Rows in FP8, as panels in which two codes take the place of one bf16, and a scale for each row.
#[derive(Debug, Clone, Copy)]
pub struct Fp8Rows {
    pub codes: Panels,
    pub scales: Pointer<f32>,
}

impl ScratchBuffers {
    pub fn fp8_rows(&mut self, rows: RowSet, width: usize) -> Fp8Rows {
        Fp8Rows { codes: self.panels(rows, width.div_ceil(2)), scales: self.for_each_row(rows, 1) }
    }

    pub fn new(limits: &Limits) -> Self {
        Self { largest: StepShape::largest(limits), bytes: Vec::new() }
    }

    /// The most of these rows that a step has, rounded as its shape is.
    pub fn most(&self, rows: RowSet) -> usize {
        self.largest.count(rows)
    }

    /// A new buffer of `count` elements.
    pub fn array<T>(&mut self, count: usize) -> Pointer<T> {
        self.bytes.push(count * size_of::<T>());
        Pointer::new(Region::Scratch(BufferId(self.bytes.len() - 1)), 0)
    }

    /// Makes the buffer that `first` starts hold at least `count` elements for each of these rows.
    pub fn enlarge<T>(&mut self, first: Pointer<T>, rows: RowSet, count: usize) {
        let Region::Scratch(BufferId(buffer)) = first.location.region else { unreachable!("values lie in scratch") };
        self.bytes[buffer] = self.bytes[buffer].max(self.most(rows) * count * size_of::<T>());
    }

    /// A new buffer of `count` elements for each of these rows.
    pub fn for_each_row<T>(&mut self, rows: RowSet, count: usize) -> Pointer<T> {
        self.array(self.most(rows) * count)
    }

    pub fn floats(&mut self, rows: RowSet, width: usize) -> Floats {
        let stride = width.next_multiple_of(OCTET);
        Floats { first: self.for_each_row(rows, stride), stride, split: false }
    }

    /// As [`floats`](Self::floats), with room for the planes of a split product.
    pub fn split_floats(&mut self, rows: RowSet, width: usize) -> Floats {
        let (most, stride) = (self.most(rows), width.next_multiple_of(OCTET));
        let rows_of_all_planes = SPLIT_PARTS * most.min(MOST_SPLIT_ROWS);
        Floats { first: self.array(most.max(rows_of_all_planes) * stride), stride, split: true }
    }

    pub fn panels(&mut self, rows: RowSet, width: usize) -> Panels {
        Panels(self.for_each_row(rows, width.div_ceil(PANEL_COLUMNS) * PANEL_ROW_BYTES))
    }

    /// Gives each buffer an offset. `uses` has, for each stage in order, the buffers that it reads or writes.
    pub fn place(&self, uses: impl Iterator<Item = Vec<BufferId>>) -> ScratchLayout {
        let unused = |bytes: &usize| Lifetime { size: bytes.next_multiple_of(ALIGNMENT), first: usize::MAX, last: 0 };
        let mut lifetimes: Vec<Lifetime> = self.bytes.iter().map(unused).collect();
        for (stage, buffers) in uses.enumerate() {
            for buffer in buffers {
                let lifetime = &mut lifetimes[buffer.0];
                lifetime.first = lifetime.first.min(stage);
                lifetime.last = stage;
            }
        }
        let (offsets, bytes) = place_buffers(&lifetimes);
        ScratchLayout { offsets, bytes: bytes + OVERREAD_BYTES }
    }
}

/// The buffers' places in one allocation.
pub struct ScratchLayout {
    offsets: Vec<usize>,
    pub bytes: usize,
}

impl ScratchLayout {
    pub fn offset(&self, buffer: BufferId) -> usize {
        self.offsets[buffer.0]
    }
}
