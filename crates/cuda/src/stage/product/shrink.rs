//! The launch that goes before a product in a step with adapters. See `kernels/shrink.cu`.

use verbatim_program::{MAX_ADAPTER_RANK, MAX_ADAPTERS, RowSet};

use crate::kernel::argument::Pointer;
use crate::kernel::constants::{OCTET, PANEL_COLUMNS, SHRINK_PARTS, WARP};
use crate::kernel::entries::{SHRINK, ShrinkArguments};
use crate::kernel::source::Defines;
use crate::layout::Reservations;
use crate::layout::pack::Pack;
use crate::layout::scratch::Panels;
use crate::stage::{Grid, Launch, LaunchContext};

#[derive(Debug, Clone, Copy)]
pub struct Shrink {
    rows: RowSet,
    /// In bf16, even if the product takes FP8.
    input: Panels,
    panels: usize,
    /// For each row and each member, [`MAX_ADAPTER_RANK`] bf16.
    pub shrunk: Pointer<u8>,
    pub first_change: usize,
    pub members: usize,
}

impl Shrink {
    pub fn new(memory: &mut Reservations, pack: &Pack, rows: RowSet, input: Panels) -> Self {
        let (members, panels) = (pack.members.len(), pack.members[0].matrix.columns().div_ceil(PANEL_COLUMNS));
        let shrunk = memory.scratch.for_each_row(rows, members * MAX_ADAPTER_RANK * size_of::<u16>());
        Self { rows, input, panels, shrunk, first_change: memory.weights.adapters.add(pack), members }
    }

    pub fn launch(&self, context: &LaunchContext) -> Launch {
        let Self { rows, input, panels, shrunk, first_change, members } = *self;
        let panel_rows = context.shape.count(rows);
        let most_batches = if context.shape.is_one_row { 1 } else { panel_rows.min(panel_rows / OCTET + MAX_ADAPTERS) };
        let blocks = most_batches.min((3 * context.gpu.processors).div_ceil(members));
        let arguments = ShrinkArguments { picked: rows, input: input.0, panels, panel_rows, shrunk, first_change };
        Launch::new(SHRINK, &Defines::default(), Grid::new([blocks, members], SHRINK_PARTS * WARP), arguments)
    }
}
