//! The factor of a norm over a very wide row, by which a row-wise chain then multiplies. See `kernels/wide_norm.cu`.

use verbatim_program::RowSet;

use super::{Grid, Launch, LaunchContext, Stage};
use crate::kernel::entries::{NORM_FACTOR, NormFactorArguments};
use crate::kernel::source::Defines;
use crate::layout::scratch::Floats;

const THREADS: usize = 1024;

pub struct NormFactor {
    pub rows: RowSet,
    pub width: usize,
    pub epsilon: f32,
    /// Whole: not in planes.
    pub input: Floats,
    /// One column.
    pub factors: Floats,
}

impl Stage for NormFactor {
    fn rows(&self) -> RowSet {
        self.rows
    }

    fn launches(&self, context: &LaunchContext) -> Vec<Launch> {
        let Self { rows, width, epsilon, input, factors } = *self;
        let arguments = NormFactorArguments {
            picked: rows,
            input: input.first,
            stride: input.stride,
            epsilon,
            factors: factors.first,
            factor_stride: factors.stride,
        };
        let defines = Defines::default().with("WIDTH", width).with("THREADS", THREADS);
        vec![Launch::new(NORM_FACTOR, &defines, Grid::new([context.shape.count(rows), 1], THREADS), arguments)]
    }
}
