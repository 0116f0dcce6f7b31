//! How a product's work is divided between blocks. No choice here changes a bit.

use crate::shape::MOST_SPLIT_ROWS;
use crate::spec::GpuSpec;

/// The most rows in a tile without `wgmma`, whose second operand does not pass through registers.
pub const PORTABLE_TILE_ROWS: usize = 64;
/// The consumer warpgroups in a block, unless rows are few.
const USUAL_WARPGROUPS: usize = 2;

/// A height for the tiles of a step with many rows.
#[derive(Clone, Copy)]
struct TileHeight {
    rows: usize,
    /// The time for a row, in percent of the tallest tile's, as measured on an H100.
    cost: usize,
}

/// The tallest tile whose sums fit in registers, and a shorter one that may waste less of the last round of jobs.
const WHOLE_SUM_HEIGHTS: [TileHeight; 2] = [TileHeight { rows: 256, cost: 100 }, TileHeight { rows: 128, cost: 115 }];
/// The same for a split product, which keeps a second set of sums.
const SPLIT_SUM_HEIGHTS: [TileHeight; 2] = [TileHeight { rows: 176, cost: 100 }, TileHeight { rows: 128, cost: 110 }];

/// The division of one launch's work. A *job* is a tile of rows, a plane, and a group of tiles of outputs.
#[derive(Debug, Clone, Copy)]
pub struct Tiling {
    pub tile_rows: usize,
    pub row_tiles: usize,
    /// The blocks that share each sum: one for each of its parts, or one for all of them.
    pub planes: usize,
    /// The consumer warpgroups in a block, and so the most tiles of outputs in a group.
    pub warpgroups: usize,
    pub groups: usize,
}

impl Tiling {
    /// For `rows` rows and `tiles` tiles of outputs, whose sums are in `parts`.
    pub fn choose(rows: usize, tiles: usize, parts: usize, gpu: &GpuSpec) -> Self {
        let planes = if rows <= MOST_SPLIT_ROWS { parts } else { 1 };
        let in_tiles_of = |tile_rows: usize| Self { planes, ..Self::usual(tile_rows, rows.div_ceil(tile_rows), tiles) };
        if !gpu.hopper && rows > PORTABLE_TILE_ROWS {
            return in_tiles_of(PORTABLE_TILE_ROWS);
        }
        if rows <= MOST_SPLIT_ROWS {
            return Self::one_tile_of_rows(rows, tiles, planes, gpu);
        }
        let [tall, short] = if parts == 1 { WHOLE_SUM_HEIGHTS } else { SPLIT_SUM_HEIGHTS };
        let time = |height: TileHeight| {
            let rounds = in_tiles_of(height.rows).jobs().div_ceil(gpu.processors);
            rounds * height.rows * height.cost
        };
        in_tiles_of(if time(tall) <= time(short) { tall.rows } else { short.rows })
    }

    /// One plane, and the usual warpgroups.
    pub fn usual(tile_rows: usize, row_tiles: usize, tiles: usize) -> Self {
        Self { tile_rows, row_tiles, planes: 1, warpgroups: USUAL_WARPGROUPS, groups: tiles.div_ceil(USUAL_WARPGROUPS) }
    }

    /// A block for each processor, with as few idle warpgroups as rounds of equal size allow.
    fn one_tile_of_rows(rows: usize, tiles: usize, planes: usize, gpu: &GpuSpec) -> Self {
        let blocks_per_plane = (gpu.processors / planes).max(1);
        let tiles_per_block = tiles.div_ceil(blocks_per_plane);
        let most_warpgroups = match rows {
            _ if !gpu.hopper => USUAL_WARPGROUPS,
            0..=32 if tiles_per_block == 3 => 3,
            33..=64 => 4,
            65..=128 => 3,
            _ => USUAL_WARPGROUPS,
        };
        let fewest_rounds = tiles_per_block.div_ceil(most_warpgroups);
        let warpgroups = tiles_per_block.div_ceil(fewest_rounds);
        let groups = tiles.min(tiles_per_block.div_ceil(warpgroups) * blocks_per_plane);
        Self { tile_rows: rows, row_tiles: 1, planes, warpgroups, groups }
    }

    pub fn jobs(&self) -> usize {
        self.row_tiles * self.planes * self.groups
    }
}
