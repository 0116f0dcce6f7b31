//! Matrix products: how a matrix's sums are cut, which fixes bits, and how the work is tiled, which does not.

use verbatim_program::{Activation, Matrix, RowSet};

use super::rowwise::activation_call;
use super::{Argument, Launch, Region, Roles, SHARED_OVERHEAD, Setting, Stage, WeightRuns, arguments};
use crate::pack::{Pack, TILE};
use crate::plan::{BufferId, Plan};
use crate::shape::MOST_SPLIT_ROWS;
use crate::target::{Target, knob};

/// The parts of a split sum. `SEGMENTS` in `kernels/common.cuh`.
pub const PARTS: usize = 4;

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

/// How one launch divides its work.
#[derive(Debug, Clone, Copy)]
struct Tiling {
    tile_rows: usize,
    /// Several tiles of rows.
    wide: bool,
    /// Blocks that share each sum.
    planes: usize,
    warpgroups: usize,
    groups: usize,
    /// For a mixture: its table of batches, and how many experts the pack holds.
    batches: Option<(BufferId, usize)>,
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
        Self { offset: plan.pack(&pack), pack, rows, input, output, epilogue }
    }

    fn parts(&self) -> usize {
        if matches!(self.epilogue, Epilogue::Sums { split: true }) { PARTS } else { 1 }
    }

    fn tiling(&self, rows: usize, target: &Target) -> Tiling {
        let tiles = self.pack.tiles();
        let planes = if rows <= MOST_SPLIT_ROWS { self.parts() } else { 1 };
        let most_rows = match (target.hopper, planes == self.parts()) {
            (false, _) => 64,
            (true, true) if rows <= MOST_SPLIT_ROWS => 256,
            (true, true) => knob("wide_rows", 256),
            (true, false) => knob("split_rows", 128),
        };
        if rows > most_rows {
            return Tiling {
                tile_rows: most_rows,
                wide: true,
                planes,
                warpgroups: 2,
                groups: tiles.div_ceil(2),
                batches: None,
            };
        }
        // One block for each processor, with as few idle warpgroups as rounds of equal size allow.
        let blocks = (target.processors / planes).max(1);
        let each = tiles.div_ceil(blocks);
        let most = match rows {
            _ if !target.hopper => 2,
            0..=64 => knob("warpgroups", 4),
            65..=128 => 3,
            _ => 2,
        };
        let warpgroups = each.div_ceil(each.div_ceil(most));
        Tiling {
            tile_rows: rows,
            wide: false,
            planes,
            warpgroups,
            groups: tiles.min(each.div_ceil(warpgroups) * blocks),
            batches: None,
        }
    }

    /// The launch for a pack of `experts`, whose `rows` are sorted into `batches` of up to `tile_rows`.
    pub fn for_experts(
        &self,
        experts: usize,
        batches: BufferId,
        tile_rows: usize,
        rows: usize,
        setting: &Setting,
    ) -> Launch {
        let groups = (self.pack.tiles() / experts).div_ceil(2);
        let tiling =
            Tiling { tile_rows, wide: false, planes: 1, warpgroups: 2, groups, batches: Some((batches, experts)) };
        self.launch(tiling, rows, setting)
    }

    fn launch(&self, tiling: Tiling, rows: usize, setting: &Setting) -> Launch {
        let Tiling { tile_rows, wide, planes, warpgroups, groups, batches } = tiling;
        let tiles = self.pack.tiles() / batches.map_or(1, |(_, experts)| experts);
        let target = setting.target;
        let block_bytes = warpgroups * self.pack.layout().block_bytes() + tile_rows * 2 * TILE;
        let budget = if tile_rows <= knob("small_rows", 32) { knob("shared", 140) << 10 } else { usize::MAX };
        let budget = budget.min(target.shared_bytes) - SHARED_OVERHEAD;
        let slot_blocks = 1 << (budget / knob("slots", 4) / block_bytes).clamp(1, knob("slot_blocks", 4)).ilog2();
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
            .with("TILE_ROWS", tile_rows)
            .flag("WIDE", wide)
            .flag("MIXTURE", batches.is_some())
            .with("PARTS", self.parts())
            .with("PLANES", planes)
            .with("WARPGROUPS", warpgroups)
            .with("THREADS", roles.threads)
            .with("SHIFT_REGISTERS", roles.shifted_registers)
            .with("SLOTS", slots)
            .with("SLOT_BLOCKS", slot_blocks);
        let upcoming = setting.upcoming.filter(|_| !wide && knob("ahead", 8) > 0).unwrap_or_default();
        let upcoming_bytes = upcoming.bytes.min((knob("ahead", 8) << 20) / upcoming.count.max(1) / 128 * 128);
        Launch {
            label: format!("product {} x {}", tiles * TILE, self.pack.blocks() * TILE),
            kernel: defines.kernel("product.cu", "product"),
            grid: [target.processors.min(rows.div_ceil(tile_rows) * planes * groups), 1],
            threads: roles.threads,
            shared_bytes: slots * slot_blocks * block_bytes + SHARED_OVERHEAD,
            arguments: arguments![
                Argument::At(Region::Weights, self.offset),
                Argument::At(Region::Weights, self.offset + self.pack.finishes_offset()),
                self.input,
                self.output,
                batches.map_or(Argument::Value(0), |(table, _)| table.into()),
                tiles,
                self.pack.blocks(),
                groups,
                self.rows,
                rows,
                Argument::At(Region::Weights, upcoming.offset),
                if upcoming_bytes == 0 { 0 } else { upcoming.count },
                upcoming.bytes,
                upcoming_bytes,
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
        vec![self.launch(self.tiling(rows, setting.target), rows, setting)]
    }

    fn weight_runs(&self) -> Option<WeightRuns> {
        let parts = self.parts();
        Some(WeightRuns {
            offset: self.offset,
            count: self.pack.tiles() * parts,
            bytes: self.pack.tile_bytes() / parts,
        })
    }
}
