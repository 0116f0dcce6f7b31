//! The rows that a step gives, and a tower's sheet.

use verbatim_program::{RowSet, VisionOp};

use super::formula::{Formula, call, leaf, word};
use super::{Lowered, Lowering};
use crate::kernel::File;
use crate::plan::{Dispatch, Grid, Resource, StepTable, View};

const SHEET_THREADS: usize = 128;

impl Lowering<'_> {
    pub(super) fn vision_node(&mut self, op: VisionOp, width: usize) -> Lowered {
        match op {
            VisionOp::Given { input } => {
                let otherwise = input.map_or(call("zero", []), Formula::Node);
                Lowered::Formula(leaf("given", [word(self.table(StepTable::Given)), otherwise]))
            }
            VisionOp::Stash { input } => {
                let rows = self.floats(input);
                self.emit(self.beside_sheet(rows, self.program.sheet_width(), [1, 0]).with("is_stashed", true));
                Lowered::Nothing
            }
            VisionOp::Recall { every, first } => {
                let rows = self.float_buffer(RowSet::All, width);
                self.emit(self.beside_sheet(rows, width, [every, first]).with("is_stashed", false));
                Lowered::InMemory(rows)
            }
        }
    }

    /// The row at `position` goes with the sheet's from `position * every + first` on.
    fn beside_sheet(&self, rows: View, width: usize, [every, first]: [usize; 2]) -> Dispatch {
        let grid = Grid::Rows { across: width.div_ceil(SHEET_THREADS), times: 1 };
        Dispatch::new(SHEET_THREADS, &[File::Sheet], RowSet::All, grid)
            .on_scratch()
            .bind("sheet", "u32", Resource::Sheet)
            .with_view("rows", rows)
            .with("width", width)
            .with("sheet_width", self.program.sheet_width())
            .with("every", every)
            .with("first", first)
    }
}
