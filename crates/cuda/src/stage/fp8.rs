//! Rounds a product's input to FP8, where it is already in panels. See `kernels/fp8.cu`.

use verbatim_program::RowSet;

use super::{Grid, Launch, LaunchContext, Stage};
use crate::kernel::constants::{OCTET, PANEL_COLUMNS, WARP};
use crate::kernel::entries::{ROUND_INPUTS, RoundInputsArguments};
use crate::kernel::source::Defines;
use crate::layout::scratch::{Fp8Rows, Panels};

/// A longer row gives each thread several octets, which keeps more loads in flight.
const MOST_THREADS: usize = 256;

pub struct RoundInputs {
    pub rows: RowSet,
    pub width: usize,
    pub input: Panels,
    pub output: Fp8Rows,
}

impl Stage for RoundInputs {
    fn rows(&self) -> RowSet {
        self.rows
    }

    fn launches(&self, context: &LaunchContext) -> Vec<Launch> {
        let panel_rows = context.shape.count(self.rows);
        let threads = self.width.div_ceil(OCTET).next_multiple_of(WARP).min(MOST_THREADS);
        let defines = Defines::default().with("PANELS", self.width.div_ceil(PANEL_COLUMNS)).with("THREADS", threads);
        let arguments = RoundInputsArguments {
            picked: self.rows,
            input: self.input.0,
            output: self.output.codes.0,
            scales: self.output.scales,
            panel_rows,
        };
        let launch = Launch::new(ROUND_INPUTS, &defines, Grid::new([panel_rows, 1], threads), arguments);
        vec![Launch { label: format!("round {} to FP8", self.width), ..launch }]
    }
}
