//! The launch that goes before a product in a step with adapters. See `kernels/shrink.cu`.

use verbatim_program::{MAX_ADAPTER_RANK, RowSet};

use crate::kernel::constants::{OCTET, PANEL_COLUMNS, SHRINK_PARTS, WARP};
use crate::kernel::entries::{SHRINK, ShrinkArguments};
use crate::kernel::source::Defines;
use crate::layout::Reservations;
use crate::layout::pack::Pack;
use crate::layout::scratch::Panels;
use crate::stage::{Grid, Launch, LaunchContext};

/// The blocks that share a task, where there are clusters. Each is then one warpgroup.
const CLUSTER: usize = 4;
/// What such a block needs of a processor: each thread's registers, and shared memory with what the driver adds. A
/// product leaves them free if it can, since it would otherwise start only when `shrink` has ended.
pub const REGISTERS: usize = 128;
pub const SHARED_BYTES: usize = 6 << 10;
/// Tasks go round among at most so many clusters. The product cannot start until all of those have.
const MOST_CLUSTERS: usize = 64;

#[derive(Debug, Clone, Copy)]
pub struct Shrink {
    rows: RowSet,
    /// In bf16, even if the product takes FP8.
    input: Panels,
    panels: usize,
    /// Up to [`MAX_ADAPTER_RANK`] columns for each member.
    pub shrunk: Panels,
    pub first_change: usize,
    pub members: usize,
}

impl Shrink {
    pub fn new(memory: &mut Reservations, pack: &Pack, rows: RowSet, input: Panels) -> Self {
        let (members, panels) = (pack.members.len(), pack.members[0].matrix.columns().div_ceil(PANEL_COLUMNS));
        let shrunk = memory.scratch.panels(rows, members * MAX_ADAPTER_RANK);
        Self { rows, input, panels, shrunk, first_change: memory.weights.adapters.add(pack), members }
    }

    pub fn launch(&self, context: &LaunchContext) -> Launch {
        let Self { rows, input, panels, shrunk, first_change, members } = *self;
        let panel_rows = context.shape.count(rows);
        // Each adapter's last batch may be short. The grid allows for eight of those, and takes more in another round.
        let batches = if context.shape.is_one_row { 1 } else { panel_rows.min(panel_rows / OCTET + 8) };
        let cluster = if context.gpu.hopper { CLUSTER } else { 1 };
        let clusters = 1 + (batches * members).min(MOST_CLUSTERS);
        let grid = Grid::new([clusters * cluster, 1], SHRINK_PARTS / cluster * WARP);
        let defines = Defines::default().with("CLUSTER", cluster);
        let arguments = ShrinkArguments {
            picked: rows,
            input: input.0,
            panels,
            panel_rows,
            shrunk: shrunk.0,
            first_change,
            members,
        };
        Launch::new(SHRINK, &defines, grid, arguments)
    }
}
