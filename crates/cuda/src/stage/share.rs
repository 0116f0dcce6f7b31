//! The stages by which ranks exchange values. See `kernels/share.cu`.
//!
//! An exchange's size depends only on the step's shape, so that it can be part of a graph. Every rank sends as many bytes
//! as the one with most columns.

use std::sync::Arc;

use verbatim_program::{Partition, RowSet};

use super::mixture::{Mixture, sorted_rows};
use super::{AllGather, Grid, Launch, LaunchContext, Stage};
use crate::kernel::argument::Pointer;
use crate::kernel::constants::{OCTET, PANEL_COLUMNS, PANEL_ROW_BYTES};
use crate::kernel::entries::{MOVE_PANELS, MovePanelsArguments};
use crate::kernel::source::Defines;
use crate::layout::scratch::Panels;
use crate::shape::StepShape;

const MOVE_THREADS: usize = 128;

/// Where each rank's run ends, as a kernel's template arguments.
pub fn ends(partition: &Partition) -> String {
    partition.runs().map(|run| run.end.to_string()).collect::<Vec<_>>().join(", ")
}

/// The bytes of a row of this many columns in panels.
pub fn panel_row_bytes(columns: usize) -> usize {
    columns.div_ceil(PANEL_COLUMNS) * PANEL_ROW_BYTES
}

/// Rows of f32 from every rank, which the chain that reads them puts together.
#[derive(Debug, Clone, Copy)]
pub struct Parcels {
    pub first: Pointer<f32>,
    /// The floats that each parcel has for a row.
    pub stride: usize,
}

/// How many rows a buffer has in a step.
#[derive(Debug, Clone, Copy)]
pub enum Height {
    /// The step's rows, rounded up to a tile.
    Tiled,
    /// This many for each row that is [sent](StepShape::sent).
    Sent(usize),
    /// A mixture's choices, each at its place among its expert's.
    Sorted { active: usize, experts: usize, places: Pointer<u32> },
}

impl Height {
    fn in_step(self, shape: &StepShape, rows: RowSet) -> usize {
        match self {
            Self::Tiled => shape.count(rows),
            Self::Sent(each) => shape.sent(rows) * each,
            Self::Sorted { active, experts, .. } => sorted_rows(shape.count(rows) * active, experts),
        }
    }

    fn places(self) -> Option<Pointer<u32>> {
        if let Self::Sorted { places, .. } = self { Some(places) } else { None }
    }
}

/// An all-gather, and no launch.
pub struct Exchange {
    pub rows: RowSet,
    pub height: Height,
    pub row_bytes: usize,
    pub sent: Pointer<u8>,
    pub received: Pointer<u8>,
}

impl Stage for Exchange {
    fn rows(&self) -> RowSet {
        self.rows
    }

    fn launches(&self, _: &LaunchContext) -> Vec<Launch> {
        Vec::new()
    }

    fn exchange(&self, shape: &StepShape) -> Option<AllGather> {
        let bytes = self.height.in_step(shape, self.rows) * self.row_bytes;
        Some(AllGather { sent: self.sent.location, received: self.received.location, bytes })
    }
}

pub struct MovePanels {
    pub rows: RowSet,
    /// The rows to move for each of the step's.
    pub each_row: usize,
    /// The columns in each of the parcels that `from` holds.
    pub widths: Vec<usize>,
    pub from: (Panels, Height),
    pub to: (Panels, Height),
}

impl Stage for MovePanels {
    fn rows(&self) -> RowSet {
        self.rows
    }

    fn launches(&self, LaunchContext { shape, .. }: &LaunchContext) -> Vec<Launch> {
        let Self { rows, each_row, ref widths, from: (from, from_height), to: (to, to_height) } = *self;
        let end = |count: usize| widths[..count].iter().sum::<usize>();
        let (width, widest) = (end(widths.len()), widths.iter().copied().max().unwrap_or(0));
        let ends: Vec<String> = (1..=widths.len()).map(|count| end(count).to_string()).collect();
        let defines = Defines::default()
            .with("THREADS", MOVE_THREADS)
            .with("WIDTH", width)
            .with("ENDS", ends.join(", "))
            .with("EACH_ROW", each_row);
        let from_rows = from_height.in_step(shape, rows);
        let arguments = MovePanelsArguments {
            picked: rows,
            from: from.0,
            from_rows,
            parcel_bytes: (from_rows * panel_row_bytes(widest)) as u64,
            from_places: from_height.places(),
            to: to.0,
            to_rows: to_height.in_step(shape, rows),
            to_places: to_height.places(),
        };
        let grid = Grid::new([shape.sent(rows) * each_row, width.div_ceil(MOVE_THREADS * OCTET)], MOVE_THREADS);
        vec![Launch::new(MOVE_PANELS, &defines, grid, arguments)]
    }
}

/// A mixture's launches on one side of the exchange of its hidden rows.
pub enum HalfMixture {
    Inward(Arc<Mixture>),
    Outward(Arc<Mixture>),
}

impl Stage for HalfMixture {
    fn rows(&self) -> RowSet {
        let (Self::Inward(mixture) | Self::Outward(mixture)) = self;
        mixture.rows()
    }

    fn launches(&self, context: &LaunchContext) -> Vec<Launch> {
        let (Self::Inward(mixture) | Self::Outward(mixture)) = self;
        let mut inward = mixture.launches(context);
        let outward = inward.split_off(inward.len() - 1);
        if let Self::Inward(_) = self { inward } else { outward }
    }
}
