//! Products with a matrix for each head. See `kernels/heads.cu`.

use verbatim_program::{Matrix, Result, RowSet};

use super::{Grid, Launch, LaunchContext, Stage};
use crate::kernel::constants::WARPGROUP;
use crate::kernel::entries::{HEAD_PRODUCT, HeadProductArguments};
use crate::kernel::source::Defines;
use crate::layout::pack::Pack;
use crate::layout::scratch::Floats;
use crate::layout::weights::{PlacedPack, WeightLayout};

/// The rows in a tile: the fewest that tensor cores take, unless that makes more than two tiles.
const SHORT_TILE_ROWS: usize = 8;
const TALL_TILE_ROWS: usize = 64;

pub struct HeadProduct {
    rows: RowSet,
    defines: Defines,
    /// Of all the heads, each of which starts a tile.
    tiles: usize,
    weights: PlacedPack,
    /// Whole: not in planes.
    input: Floats,
    output: Floats,
}

impl HeadProduct {
    pub fn new(
        weights: &mut WeightLayout,
        rows: RowSet,
        matrix: &Matrix,
        heads: usize,
        [input, output]: [Floats; 2],
    ) -> Result<Self> {
        let outputs = matrix.rows() / heads;
        let of_head = |head: usize| matrix.select_rows(Some(head * outputs..(head + 1) * outputs));
        let pack = Pack::stacked((0..heads).map(of_head).collect::<Result<Vec<_>>>()?);
        let defines = pack.encoding().defines().with("INPUTS", matrix.columns()).with("OUTPUTS", outputs);
        Ok(Self { rows, defines, tiles: pack.tiles(), weights: weights.pack(&pack), input, output })
    }
}

impl Stage for HeadProduct {
    fn rows(&self) -> RowSet {
        self.rows
    }

    fn launches(&self, context: &LaunchContext) -> Vec<Launch> {
        let rows = context.shape.count(self.rows);
        let tile_rows = if rows <= 2 * SHORT_TILE_ROWS { SHORT_TILE_ROWS } else { TALL_TILE_ROWS };
        let arguments = HeadProductArguments {
            picked: self.rows,
            weights: self.weights.codes,
            finishes: self.weights.finishes,
            input: self.input.first,
            stride: self.input.stride,
            output: self.output.first,
            output_stride: self.output.stride,
        };
        let grid = Grid::new([self.tiles, rows.div_ceil(tile_rows)], WARPGROUP);
        vec![Launch::new(HEAD_PRODUCT, &self.defines.clone().with("TILE_ROWS", tile_rows), grid, arguments)]
    }
}
