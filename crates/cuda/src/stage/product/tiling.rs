//! How a product's work is divided between blocks. No choice here changes a bit.

use crate::shape::MOST_SPLIT_ROWS;
use crate::spec::GpuSpec;
use crate::stage::LaunchContext;

/// The most rows in a tile without `wgmma`, whose second operand does not pass through registers.
pub const PORTABLE_TILE_ROWS: usize = 64;
/// The consumer warpgroups in a block, unless rows are few.
const USUAL_WARPGROUPS: usize = 2;
/// Up to this many rows in a tile, `mma.sync` is faster than `wgmma`, and a block needs few registers.
pub const MOST_SYNC_MMA_ROWS: usize = 16;
/// With such tiles an expert's job is over in a few microseconds, so several blocks share a processor and fill each
/// other's pauses.
const EXPERT_BLOCKS_EACH: usize = 3;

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
    /// Whether several tiles of rows meet the same weights.
    pub is_wide: bool,
    /// The blocks that share each copy of the inputs. It divides `groups`.
    pub cluster: usize,
    /// The blocks that share a processor.
    pub blocks_each: usize,
}

impl Tiling {
    /// For `rows` rows and `tiles` tiles of outputs, whose sums are in `parts`.
    pub fn choose(rows: usize, tiles: usize, parts: usize, is_adapted: bool, gpu: &GpuSpec) -> Self {
        let planes = if rows <= MOST_SPLIT_ROWS { parts } else { 1 };
        let in_tiles_of = |tile_rows: usize| {
            Self { planes, is_wide: true, ..Self::usual(tile_rows, rows.div_ceil(tile_rows), tiles) }.clustered(gpu)
        };
        if !gpu.hopper && rows > PORTABLE_TILE_ROWS {
            return in_tiles_of(PORTABLE_TILE_ROWS);
        }
        if rows <= MOST_SPLIT_ROWS {
            return Self::one_tile_of_rows(rows, tiles, planes, is_adapted, gpu);
        }
        let [tall, short] = if parts == 1 { WHOLE_SUM_HEIGHTS } else { SPLIT_SUM_HEIGHTS };
        let time = |height: TileHeight| {
            let rounds = in_tiles_of(height.rows).jobs().div_ceil(gpu.processors);
            rounds * height.rows * height.cost
        };
        in_tiles_of(if time(tall) <= time(short) { tall.rows } else { short.rows })
    }

    /// For up to `batches` batches of `tile_rows` rows, each of which meets an expert of `tiles` tiles with `blocks`
    /// blocks of inputs.
    pub fn for_experts(tile_rows: usize, batches: usize, [tiles, blocks]: [usize; 2], context: &LaunchContext) -> Self {
        let usual = Self::usual(tile_rows, batches, tiles);
        // One row has fewer jobs than there are processors, and each should get its own.
        if !context.gpu.hopper || tile_rows > MOST_SYNC_MMA_ROWS || context.shape.is_one_row {
            return usual;
        }
        // Long sums go one tile to a job, so that the last round of jobs is short.
        let warpgroups = if blocks > tiles { 1 } else { USUAL_WARPGROUPS };
        Self { warpgroups, groups: tiles.div_ceil(warpgroups), blocks_each: EXPERT_BLOCKS_EACH, ..usual }
    }

    /// One plane, and the usual warpgroups.
    fn usual(tile_rows: usize, row_tiles: usize, tiles: usize) -> Self {
        let (warpgroups, groups) = (USUAL_WARPGROUPS, tiles.div_ceil(USUAL_WARPGROUPS));
        Self { tile_rows, row_tiles, planes: 1, warpgroups, groups, is_wide: false, cluster: 1, blocks_each: 1 }
    }

    /// The same in pairs of blocks, if the GPU has clusters and the groups pair off.
    fn clustered(self, gpu: &GpuSpec) -> Self {
        Self { cluster: if gpu.hopper && self.groups.is_multiple_of(2) { 2 } else { 1 }, ..self }
    }

    /// A block for each processor, with as few idle warpgroups as rounds of equal size allow.
    fn one_tile_of_rows(rows: usize, tiles: usize, planes: usize, is_adapted: bool, gpu: &GpuSpec) -> Self {
        let blocks_per_plane = (gpu.processors / planes).max(1);
        let tiles_per_block = tiles.div_ceil(blocks_per_plane);
        let most_warpgroups = match rows {
            _ if !gpu.hopper => USUAL_WARPGROUPS,
            0..=32 if tiles_per_block == 3 => 3,
            // Four would leave no registers for a block of `shrink`.
            33..=64 if !is_adapted => 4,
            33..=128 => 3,
            _ => USUAL_WARPGROUPS,
        };
        let fewest_rounds = tiles_per_block.div_ceil(most_warpgroups);
        let warpgroups = tiles_per_block.div_ceil(fewest_rounds);
        let groups = tiles.min(tiles_per_block.div_ceil(warpgroups) * blocks_per_plane);
        Self { planes, warpgroups, groups, ..Self::usual(rows, 1, tiles) }
    }

    pub fn jobs(&self) -> usize {
        self.row_tiles * self.planes * self.groups
    }
}
