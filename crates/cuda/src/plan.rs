//! A lowered program: stages, and the weights, buffers and state that they use. Nothing here touches a device.

use std::collections::HashSet;

use verbatim_program::{Lifetime, Limits, Program, RowSet, place_buffers};

use crate::shape::{MOST_SPLIT_ROWS, Shape};
use crate::source::Kernel;
use crate::stage::attention::Kind;
use crate::stage::folded::Folds;
use crate::stage::product::PARTS;
use crate::stage::{Argument, Launch, Region, Setting, Stage};
use crate::target::Target;
use crate::weights::Weights;

const ALIGNMENT: usize = 1024;
/// Kernels read whole tiles and octets, so they may read this far past a buffer. They ignore what they find.
const OVERREAD_BYTES: usize = 64 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BufferId(usize);

#[derive(Debug, Clone, Copy)]
pub enum Size {
    /// Bytes for each row.
    Rows(RowSet, usize),
    /// The same, and [`PARTS`] times as many when rows are few.
    SplitRows(RowSet, usize),
    Fixed(usize),
}

/// Where a value's f32 rows are.
#[derive(Debug, Clone, Copy)]
pub struct Floats {
    pub buffer: BufferId,
    pub first_column: usize,
    /// Floats from one row to the next; a multiple of 8.
    pub stride: usize,
    /// When rows are few, the value is the sum of [`PARTS`] such arrays.
    pub split: bool,
}

impl Floats {
    pub fn argument(&self) -> Argument {
        Argument::At(Region::Scratch(self.buffer), 4 * self.first_column)
    }

    /// Floats from one part to the next, or 0 if the value is whole.
    pub fn plane(&self, shape: &Shape, rows: RowSet) -> usize {
        if self.split && shape.splits(rows) { shape.count(rows) * self.stride } else { 0 }
    }
}

pub struct Plan {
    pub target: Target,
    pub limits: Limits,
    pub stages: Vec<Box<dyn Stage>>,
    pub weights: Weights,
    pub attention_kinds: Vec<Kind>,
    /// A page holds all of its group's caches, and a slot all folded state, so that each is copied in one go.
    pub page_bytes: Vec<usize>,
    pub slot_bytes: usize,
    pub folds: Folds,
    buffers: Vec<Size>,
}

/// The buffers' places in one allocation.
pub struct Scratch {
    offsets: Vec<usize>,
    pub bytes: usize,
}

impl Scratch {
    pub fn offset(&self, buffer: BufferId) -> usize {
        self.offsets[buffer.0]
    }
}

impl Plan {
    pub fn new(program: &Program, target: Target, limits: Limits, weights: Weights) -> Self {
        let folds = Folds::new(program, &limits);
        Self {
            target,
            limits,
            stages: Vec::new(),
            weights,
            attention_kinds: Vec::new(),
            page_bytes: vec![0; program.page_groups().len()],
            slot_bytes: folds.slot_bytes(),
            folds,
            buffers: Vec::new(),
        }
    }

    pub fn push(&mut self, stage: impl Stage + 'static) {
        self.stages.push(Box::new(stage));
    }

    pub fn buffer(&mut self, size: Size) -> BufferId {
        self.buffers.push(size);
        BufferId(self.buffers.len() - 1)
    }

    /// A new buffer of f32 rows.
    pub fn floats(&mut self, rows: RowSet, width: usize) -> Floats {
        let stride = width.next_multiple_of(8);
        Floats { buffer: self.buffer(Size::Rows(rows, 4 * stride)), first_column: 0, stride, split: false }
    }

    /// A new buffer of bf16 panels, the form in which products take their input.
    pub fn panels(&mut self, rows: RowSet, width: usize) -> BufferId {
        self.buffer(Size::Rows(rows, 2 * width.next_multiple_of(64)))
    }

    pub fn launches(&self, shape: &Shape) -> Vec<Launch> {
        self.launches_by_stage(shape).flatten().collect()
    }

    fn launches_by_stage(&self, shape: &Shape) -> impl Iterator<Item = Vec<Launch>> {
        let running = self.stages.iter().enumerate().filter(|(_, stage)| shape.count(stage.rows()) > 0);
        running.map(move |(index, stage)| {
            let upcoming = self.stages[index + 1..].iter().find_map(|later| later.weight_runs());
            stage.launches(&Setting { shape, target: &self.target, upcoming })
        })
    }

    pub fn kernels(&self) -> HashSet<Kernel> {
        Shape::covering(&self.limits).flat_map(|shape| self.launches(&shape)).map(|launch| launch.kernel).collect()
    }

    /// A buffer lives from the first stage whose arguments name it to the last.
    pub fn place_scratch(&self) -> Scratch {
        let largest = Shape::largest(&self.limits);
        let bytes = |size: &Size| match *size {
            Size::Rows(rows, bytes) => largest.count(rows) * bytes,
            Size::SplitRows(rows, bytes) => {
                largest.count(rows).max(PARTS * largest.count(rows).min(MOST_SPLIT_ROWS)) * bytes
            }
            Size::Fixed(bytes) => bytes,
        };
        let unused = |size| Lifetime { size: bytes(size).next_multiple_of(ALIGNMENT), first: usize::MAX, last: 0 };
        let mut lifetimes: Vec<_> = self.buffers.iter().map(unused).collect();
        for (index, launches) in self.launches_by_stage(&largest).enumerate() {
            for argument in launches.iter().flat_map(|launch| &launch.arguments) {
                if let Argument::At(Region::Scratch(buffer), _) = argument {
                    let lifetime = &mut lifetimes[buffer.0];
                    (lifetime.first, lifetime.last) = (lifetime.first.min(index), index);
                }
            }
        }
        let (offsets, bytes) = place_buffers(&lifetimes);
        Scratch { offsets, bytes: bytes + OVERREAD_BYTES }
    }
}
