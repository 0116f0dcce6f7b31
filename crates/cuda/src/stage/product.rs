//! Matrix products: how a matrix's sums are cut, which fixes bits, and how the work is tiled, which does not.

use verbatim_program::{Activation, Matrix, RowSet};

use super::rowwise::activation_call;
use super::{Argument, Launch, Region, Roles, SHARED_OVERHEAD, Setting, Stage, WeightRuns, arguments};
use crate::pack::{Pack, TILE};
use crate::plan::{BufferId, Plan};
use crate::shape::MOST_SPLIT_ROWS;
use crate::source::Kernel;
use crate::target::Target;

/// The parts of a split sum. `SEGMENTS` in `kernels/common.cuh`.
pub const PARTS: usize = 4;
/// The most rows in a tile without `wgmma`, whose second operand does not pass through registers.
pub const PORTABLE_TILE_ROWS: usize = 64;
/// Up to this many rows, `mma.sync` is faster than `wgmma`.
const FEW_ROWS: usize = 16;
/// Leaves room for the small kernels between two products, and none for a second block of the same product.
const FEW_ROWS_SHARED_BYTES: usize = 140 << 10;
/// Of the next product's weights. A kernel ends only when its prefetches have, so more than covers its own tail loses.
const PREFETCH_BYTES: usize = 2 << 20;

/// Whether each output's sum is cut into [`PARTS`]. **This is part of the arithmetic**, so it depends on the matrix alone.
///
/// A matrix with few outputs for its inputs cannot fill the device at decode unless several blocks share each sum.
/// One with many can, and keeps one chain: it then needs no second accumulator, and can apply its activation itself.
pub fn is_split(matrix: &Matrix) -> bool {
    matrix.columns() >= 1024 && 2 * matrix.rows() <= 5 * matrix.columns()
}

#[derive(Debug, Clone, Copy)]
pub enum Epilogue {
    /// Writes f32 rows.
    Sums { split: bool },
    /// Writes the activated sums as panels. If the pack is interleaved, they are multiplied by their partners.
    Activated(Activation),
}

pub struct Product {
    pack: Pack,
    offset: usize,
    rows: RowSet,
    input: BufferId,
    output: BufferId,
    epilogue: Epilogue,
}

/// A mixture's rows, sorted by expert into batches of up to `tile_rows`.
#[derive(Debug, Clone, Copy)]
pub struct Batches {
    pub table: BufferId,
    pub most: usize,
    pub experts: usize,
    pub tile_rows: usize,
    /// Unsorted rows that every batch takes, in place of the product's own input.
    pub shared_input: Option<BufferId>,
    /// The launch before read the same table, so this one may read it before its wait.
    pub settled: bool,
}

/// How one launch divides its work. A job is a tile of rows, a plane and a group of tiles of outputs.
#[derive(Debug, Clone, Copy)]
struct Tiling {
    tile_rows: usize,
    row_tiles: usize,
    /// Blocks that share each sum.
    planes: usize,
    warpgroups: usize,
    groups: usize,
}

impl Tiling {
    fn jobs(&self) -> usize {
        self.row_tiles * self.planes * self.groups
    }
}

impl Product {
    pub fn new(
        plan: &mut Plan,
        pack: Pack,
        rows: RowSet,
        input: BufferId,
        output: BufferId,
        epilogue: Epilogue,
    ) -> Self {
        Self { offset: plan.weights.pack(&pack), pack, rows, input, output, epilogue }
    }

    fn parts(&self) -> usize {
        if matches!(self.epilogue, Epilogue::Sums { split: true }) { PARTS } else { 1 }
    }

    fn tiling(&self, rows: usize, target: &Target) -> Tiling {
        let tiles = self.pack.tiles();
        let planes = if rows <= MOST_SPLIT_ROWS { self.parts() } else { 1 };
        let in_tiles_of = |tile_rows: usize| Tiling {
            tile_rows,
            row_tiles: rows.div_ceil(tile_rows),
            planes,
            warpgroups: 2,
            groups: tiles.div_ceil(2),
        };
        if !target.hopper && rows > PORTABLE_TILE_ROWS {
            return in_tiles_of(PORTABLE_TILE_ROWS);
        }
        if rows > MOST_SPLIT_ROWS {
            // The tallest tile that fits in registers is the most efficient, and a shorter one may waste less of the
            // last round. Each has its measured cost for a row, in percent.
            let choices = if self.parts() == 1 { [(256, 100), (128, 115)] } else { [(176, 100), (128, 110)] };
            let [tall, short] = choices.map(|(tile_rows, cost)| {
                let tiling = in_tiles_of(tile_rows);
                (tiling.jobs().div_ceil(target.processors) * tile_rows * cost, tiling)
            });
            return if tall.0 <= short.0 { tall.1 } else { short.1 };
        }
        // One block for each processor, with as few idle warpgroups as rounds of equal size allow.
        let blocks = (target.processors / planes).max(1);
        let each = tiles.div_ceil(blocks);
        let most = match rows {
            _ if !target.hopper => 2,
            0..=32 if each == 3 => 3,
            33..=64 => 4,
            65..=128 => 3,
            _ => 2,
        };
        let warpgroups = each.div_ceil(each.div_ceil(most));
        Tiling { warpgroups, groups: tiles.min(each.div_ceil(warpgroups) * blocks), ..in_tiles_of(rows) }
    }

    /// The launch for a pack of experts, over panels of `rows`.
    pub fn for_experts(&self, batches: Batches, rows: usize, setting: &Setting) -> Launch {
        let groups = (self.pack.tiles() / batches.experts).div_ceil(2);
        let tiling = Tiling { tile_rows: batches.tile_rows, row_tiles: batches.most, planes: 1, warpgroups: 2, groups };
        self.launch(tiling, rows, Some(batches), setting)
    }

    /// The kernel, and the threads and shared memory of a block.
    fn kernel(&self, tiling: Tiling, batches: Option<Batches>, target: &Target) -> (Kernel, usize, usize) {
        let Tiling { tile_rows, row_tiles, planes, warpgroups, .. } = tiling;
        let block_bytes = warpgroups * self.pack.layout().block_bytes() + tile_rows * 2 * TILE;
        let shared_bytes =
            target.shared_bytes.min(if tile_rows <= FEW_ROWS { FEW_ROWS_SHARED_BYTES } else { usize::MAX });
        let budget = shared_bytes - SHARED_OVERHEAD;
        let slot_blocks = 1 << (budget / 3 / block_bytes).clamp(1, 4).ilog2();
        let slots = (budget / (slot_blocks * block_bytes)).min(16);
        let accumulators = if planes == self.parts() { 1 } else { 2 };
        let roles = Roles::new(target, warpgroups, accumulators * tile_rows / 2 + 60);
        let defines = self.pack.layout().defines();
        let defines = match self.epilogue {
            Epilogue::Sums { .. } => defines.with("EPILOGUE", "SUMS"),
            Epilogue::Activated(function) => defines
                .with("EPILOGUE", if self.pack.interleaved { "GATED" } else { "ACTIVATED" })
                .with("ACTIVATE(x)", activation_call(function, "x")),
        };
        let defines = defines
            .flag("SYNC_MMA", tile_rows <= FEW_ROWS)
            .with("TILE_ROWS", tile_rows)
            .flag("WIDE", row_tiles > 1 && batches.is_none())
            .flag("MIXTURE", batches.is_some())
            .flag("AWAITS_BATCHES", batches.is_some_and(|batches| !batches.settled))
            .flag("WHOLE_INPUT", batches.map_or(row_tiles == 1, |batches| batches.shared_input.is_some()))
            .with("PARTS", self.parts())
            .with("PLANES", planes)
            .with("WARPGROUPS", warpgroups)
            .with("THREADS", roles.threads)
            .with("SHIFT_REGISTERS", roles.shifted_registers)
            .with("SLOTS", slots)
            .with("SLOT_BLOCKS", slot_blocks);
        (defines.kernel("product.cu", "product"), roles.threads, shared_bytes)
    }

    fn launch(&self, tiling: Tiling, rows: usize, batches: Option<Batches>, setting: &Setting) -> Launch {
        let (kernel, threads, shared_bytes) = self.kernel(tiling, batches, setting.target);
        let tiles = self.pack.tiles() / batches.map_or(1, |batches| batches.experts);
        let blocks = setting.target.processors.min(tiling.jobs());
        let is_narrow = tiling.tile_rows <= 2 * FEW_ROWS && setting.target.hopper;
        // A few blocks would take longer to ask for the bytes than the asking saves.
        let upcoming =
            setting.upcoming.filter(|_| is_narrow && 2 * blocks > setting.target.processors).unwrap_or_default();
        let pace = (blocks * self.pack.layout().block_bytes()).checked_div(setting.target.bytes_per_cycle);
        let shared_input = batches.and_then(|batches| batches.shared_input);
        Launch {
            label: format!("product {} x {}", tiles * TILE, self.pack.blocks() * TILE),
            kernel,
            grid: [blocks, 1],
            threads,
            shared_bytes,
            arguments: arguments![
                Argument::At(Region::Weights, self.offset),
                Argument::At(Region::Weights, self.offset + self.pack.finishes_offset()),
                shared_input.unwrap_or(self.input),
                self.output,
                batches.map_or(Argument::Value(0), |batches| batches.table.into()),
                tiling.row_tiles,
                tiles,
                self.pack.blocks(),
                tiling.groups,
                self.rows,
                rows,
                pace.filter(|_| is_narrow && batches.is_none()).unwrap_or(0),
                Argument::At(Region::Weights, upcoming.offset),
                upcoming.count,
                upcoming.bytes,
                upcoming.bytes.min(PREFETCH_BYTES / upcoming.count.max(1) / 128 * 128),
            ],
        }
    }
}

impl Stage for Product {
    fn rows(&self) -> RowSet {
        self.rows
    }

    fn launches(&self, setting: &Setting) -> Vec<Launch> {
        let rows = setting.shape.count(self.rows);
        vec![self.launch(self.tiling(rows, setting.target), rows, None, setting)]
    }

    fn weight_runs(&self) -> Option<WeightRuns> {
        let (count, bytes) = (self.pack.tiles() * self.parts(), self.pack.tile_bytes() / self.parts() / 16 * 16);
        Some(WeightRuns { offset: self.offset, count, bytes })
    }
}
