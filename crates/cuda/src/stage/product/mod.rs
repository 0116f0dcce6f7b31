//! Matrix products, of one pack or of a mixture's experts. See `kernels/product.cu`.

pub mod shrink;
pub mod tiling;

use verbatim_program::{Activation, GateClamp, RowSet};

use self::shrink::Shrink;
use self::tiling::{MOST_SYNC_MMA_ROWS, Tiling};
use super::{Grid, Launch, LaunchContext, SHARED_OVERHEAD, Stage, WarpRoles, WeightRuns};
use crate::kernel::argument::{Pointer, Region};
use crate::kernel::constants::{PANEL_ROW_BYTES, SPLIT_PARTS};
use crate::kernel::entries::{PRODUCT, ProductArguments};
use crate::kernel::records::Batch;
use crate::kernel::source::{Defines, activation_call, float_literal};
use crate::layout::pack::{Pack, TILE};
use crate::layout::scratch::{Floats, Fp8Rows, Panels};
use crate::layout::weights::{PlacedPack, WeightLayout};
use crate::spec::GpuSpec;

/// The shared memory of a block whose tiles are short enough for `mma.sync`. It leaves room on the processor for the
/// small kernels between two products, and none for a second block of the same product.
const FEW_ROWS_SHARED_BYTES: usize = 140 << 10;
/// Up to this many rows in a tile, a product waits only for memory, so it paces its requests and fetches ahead.
const MOST_MEMORY_BOUND_ROWS: usize = 32;
/// How much of the next product's weights to fetch into L2. A kernel ends only when its prefetches have, so more than
/// covers its own tail is a loss.
const PREFETCH_BYTES: usize = 2 << 20;
/// The rows that meet all the weights before any later ones do. Their inputs stay in L2 meanwhile.
const BAND_ROWS: usize = 2048;
const CACHE_LINE_BYTES: usize = 128;
/// A bulk copy's addresses and sizes are multiples of this.
const COPY_ALIGNMENT: usize = 16;
/// The registers that a consumer thread needs besides its sums, and those that adapters add.
const OTHER_REGISTERS: usize = 60;
const ADAPTER_REGISTERS: usize = 16;
/// A slot of the ring takes as many blocks as it can, up to the most, while the ring still has the fewest slots.
const MOST_SLOT_BLOCKS: usize = 4;
const FEWEST_RING_SLOTS: usize = 3;
const MOST_RING_SLOTS: usize = 16;

/// What a product does with its sums.
#[derive(Debug, Clone, Copy)]
pub enum Epilogue {
    /// Writes them as rows of f32. They are cut into parts if these floats are split.
    Sums(Floats),
    /// Writes them activated, as panels. If the pack is interleaved, each is multiplied by its partner, and
    /// the two may be clamped.
    Activated(Activation, Option<GateClamp>, Panels),
}

/// The rows that a product multiplies.
#[derive(Debug, Clone, Copy)]
pub struct ProductInput {
    pub panels: Panels,
    /// A scale for each row, if the panels hold FP8.
    pub scales: Option<Pointer<f32>>,
}

impl From<Panels> for ProductInput {
    fn from(panels: Panels) -> Self {
        Self { panels, scales: None }
    }
}

impl From<Fp8Rows> for ProductInput {
    fn from(rows: Fp8Rows) -> Self {
        Self { panels: rows.codes, scales: Some(rows.scales) }
    }
}

pub struct Product {
    pack: Pack,
    weights: PlacedPack,
    rows: RowSet,
    input: ProductInput,
    epilogue: Epilogue,
    /// Present if the program takes adapters.
    shrink: Option<Shrink>,
}

/// How a mixture's rows are batched by expert, for one launch.
#[derive(Debug, Clone, Copy)]
pub struct ExpertBatches {
    pub batches: Pointer<Batch>,
    pub most_batches: usize,
    pub experts: usize,
    /// The most rows in a batch.
    pub tile_rows: usize,
    /// The rows in the panels of sorted rows.
    pub sorted_rows: usize,
    /// Unsorted rows that every batch takes, in place of the product's own input.
    pub shared_input: Option<Panels>,
    /// Whether the launch before this one writes the batches, so that this one must wait before it reads them.
    pub awaits_batches: bool,
}

/// A block's ring of weights and inputs in shared memory.
struct Ring {
    shared_bytes: usize,
    slots: usize,
    /// The blocks of 64 inputs in a slot; a power of two.
    slot_blocks: usize,
}

impl Product {
    pub fn new(weights: &mut WeightLayout, pack: Pack, rows: RowSet, input: ProductInput, epilogue: Epilogue) -> Self {
        Self { weights: weights.pack(&pack), pack, rows, input, epilogue, shrink: None }
    }

    pub fn with_shrink(self, shrink: Option<Shrink>) -> Self {
        Self { shrink, ..self }
    }

    fn shrink_in(&self, context: &LaunchContext) -> Option<Shrink> {
        self.shrink.filter(|_| context.shape.is_adapted)
    }

    /// The launch for a pack of experts.
    pub fn for_experts(&self, experts: ExpertBatches, context: &LaunchContext) -> Launch {
        let size = [self.pack.tiles() / experts.experts, self.pack.blocks()];
        let tiling = Tiling::for_experts(experts.tile_rows, experts.most_batches, size, context);
        self.launch(tiling, Some(experts), context)
    }

    /// The parts of each sum.
    fn parts(&self) -> usize {
        match self.epilogue {
            Epilogue::Sums(output) if output.split => SPLIT_PARTS,
            Epilogue::Sums(_) | Epilogue::Activated(..) => 1,
        }
    }

    /// Whether a job's output is put together in shared memory, and sent by one copy.
    fn is_staged(&self, tiling: &Tiling, gpu: &GpuSpec) -> bool {
        gpu.hopper && self.pack.interleaved && tiling.is_wide
    }

    fn ring(&self, tiling: &Tiling, is_adapted: bool, gpu: &GpuSpec) -> Ring {
        let shared_bytes = if tiling.blocks_each > 1 {
            gpu.shared_bytes / tiling.blocks_each - SHARED_OVERHEAD
        } else if tiling.tile_rows <= MOST_SYNC_MMA_ROWS {
            gpu.shared_bytes.min(FEW_ROWS_SHARED_BYTES)
        } else if is_adapted && gpu.hopper {
            gpu.shared_bytes - shrink::SHARED_BYTES
        } else {
            gpu.shared_bytes
        };
        let staging_bytes = if self.is_staged(tiling, gpu) { tiling.tile_rows * PANEL_ROW_BYTES } else { 0 };
        let scales_bytes = if self.pack.fp8_inputs { tiling.tile_rows * size_of::<f32>() } else { 0 };
        let room = shared_bytes - SHARED_OVERHEAD - staging_bytes - scales_bytes;
        // One block of inputs: each warpgroup's weights, and the panel that they share.
        let block_bytes = tiling.warpgroups * self.pack.encoding().block_bytes() + tiling.tile_rows * PANEL_ROW_BYTES;
        // A wide product's blocks are large enough alone, and finer slots keep more of the ring in flight.
        let most_slot_blocks = if tiling.is_wide { 1 } else { MOST_SLOT_BLOCKS };
        let slot_blocks = 1 << (room / FEWEST_RING_SLOTS / block_bytes).clamp(1, most_slot_blocks).ilog2();
        Ring { shared_bytes, slots: (room / (slot_blocks * block_bytes)).min(MOST_RING_SLOTS), slot_blocks }
    }

    fn roles(&self, tiling: &Tiling, is_adapted: bool, gpu: &GpuSpec) -> WarpRoles {
        // A block that computes all the parts of a sum keeps their total beside the current one.
        let sets_of_sums = if tiling.planes == self.parts() { 1 } else { 2 };
        // A warpgroup's 128 threads share the sums of 64 outputs for each row.
        let registers = sets_of_sums * tiling.tile_rows / 2 + OTHER_REGISTERS;
        // One warp streams weights, one inputs, and a third the scales and the staged output.
        let producers = if self.pack.fp8_inputs || self.is_staged(tiling, gpu) { 3 } else { 2 };
        if is_adapted && gpu.hopper {
            WarpRoles::leaving(shrink::REGISTERS, gpu, tiling.warpgroups, producers, registers + ADAPTER_REGISTERS)
        } else {
            WarpRoles::new(gpu, tiling.warpgroups, producers, registers)
        }
    }

    fn defines(&self, tiling: &Tiling, experts: Option<ExpertBatches>, gpu: &GpuSpec) -> Defines {
        let defines = self.pack.encoding().defines();
        let defines = match self.epilogue {
            Epilogue::Sums(_) => defines.with("EPILOGUE", "SUMS"),
            Epilogue::Activated(function, clamp, _) => {
                let [gate, up] = clamp.map_or(["x", "x"].map(str::to_owned), |clamp| {
                    let up = format!("{} + {}", activation_call(clamp.of_up(), "x"), float_literal(clamp.up_offset));
                    [activation_call(clamp.of_gate(), "x"), up]
                });
                defines
                    .with("EPILOGUE", if self.pack.interleaved { "GATED" } else { "ACTIVATED" })
                    .with("ACTIVATE(x)", activation_call(function, &gate))
                    .with("UP(x)", format_args!("({up})"))
            }
        };
        let every_job_takes_all_rows = match experts {
            Some(experts) => experts.shared_input.is_some(),
            None => tiling.row_tiles == 1,
        };
        defines
            .with("BLOCKS_EACH", tiling.blocks_each)
            .flag("FP8_INPUTS", self.pack.fp8_inputs)
            // `mma.sync` adds FP8 otherwise than `wgmma` does.
            .flag("SYNC_MMA", tiling.tile_rows <= MOST_SYNC_MMA_ROWS && !self.pack.fp8_inputs)
            .with("TILE_ROWS", tiling.tile_rows)
            .flag("WIDE", tiling.is_wide)
            .with("BAND_TILES", format_args!("{}u", BAND_ROWS.div_ceil(tiling.tile_rows)))
            .with("CLUSTER", tiling.cluster)
            .flag("STAGED", self.is_staged(tiling, gpu))
            .flag("MIXTURE", experts.is_some())
            .flag("AWAITS_BATCHES", experts.is_some_and(|experts| experts.awaits_batches))
            .flag("WHOLE_INPUT", every_job_takes_all_rows)
            .with("PARTS", self.parts())
            .with("PLANES", tiling.planes)
            .with("WARPGROUPS", tiling.warpgroups)
    }

    fn launch(&self, tiling: Tiling, experts: Option<ExpertBatches>, context: &LaunchContext) -> Launch {
        let (gpu, shrink) = (context.gpu, self.shrink_in(context));
        let (roles, ring) = (self.roles(&tiling, shrink.is_some(), gpu), self.ring(&tiling, shrink.is_some(), gpu));
        let blocks = (tiling.blocks_each * gpu.processors / tiling.cluster * tiling.cluster).min(tiling.jobs());
        let grid = Grid { blocks: [blocks, 1], threads: roles.threads, shared_bytes: ring.shared_bytes };

        let is_memory_bound = gpu.hopper && tiling.tile_rows <= MOST_MEMORY_BOUND_ROWS;
        // The cycles in which memory delivers one packed block of weights to every block of the grid.
        let pace = if is_memory_bound && experts.is_none() {
            (blocks * self.pack.encoding().block_bytes()).checked_div(gpu.bytes_per_cycle).unwrap_or(0)
        } else {
            0
        };
        // A few blocks would take longer to ask for the bytes than the asking saves.
        let upcoming = match context.upcoming {
            Some(upcoming) if is_memory_bound && 2 * blocks > gpu.processors => upcoming,
            _ => WeightRuns { first: Pointer::new(Region::Weights, 0), count: 0, bytes: 0 },
        };
        let prefetch_per_run = PREFETCH_BYTES / upcoming.count.max(1) / CACHE_LINE_BYTES * CACHE_LINE_BYTES;

        let tiles = self.pack.tiles() / experts.map_or(1, |experts| experts.experts);
        let arguments = ProductArguments {
            weights: self.weights.codes,
            finishes: self.weights.finishes,
            input: experts.and_then(|experts| experts.shared_input).unwrap_or(self.input.panels).0,
            input_scales: self.input.scales,
            output: match self.epilogue {
                Epilogue::Sums(floats) => floats.first.cast(),
                Epilogue::Activated(.., panels) => panels.0,
            },
            batches: experts.map(|experts| experts.batches),
            most_batches: tiling.row_tiles,
            tiles,
            blocks: self.pack.blocks(),
            groups: tiling.groups,
            picked: self.rows,
            panel_rows: experts.map_or(context.shape.count(self.rows), |experts| experts.sorted_rows),
            pace,
            upcoming: upcoming.first,
            upcoming_runs: upcoming.count,
            upcoming_stride: upcoming.bytes,
            upcoming_bytes: upcoming.bytes.min(prefetch_per_run),
            shrunk: shrink.map(|shrink| shrink.shrunk.0),
            first_change: shrink.map_or(0, |shrink| shrink.first_change),
            members: shrink.map_or(0, |shrink| shrink.members),
        };
        let defines = roles.define(self.defines(&tiling, experts, gpu));
        let defines =
            defines.with("SLOTS", ring.slots).with("SLOT_BLOCKS", ring.slot_blocks).flag("ADAPTED", shrink.is_some());
        Launch {
            label: format!("product {} x {}", tiles * TILE, self.pack.blocks() * self.pack.encoding().block_columns()),
            ..Launch::new(PRODUCT, &defines, grid, arguments)
        }
    }
}

impl Stage for Product {
    fn rows(&self) -> RowSet {
        self.rows
    }

    fn launches(&self, context: &LaunchContext) -> Vec<Launch> {
        let (rows, shrink) =
            (context.shape.count(self.rows), self.shrink_in(context).map(|shrink| shrink.launch(context)));
        let tiling = Tiling::choose(rows, self.pack.tiles(), self.parts(), shrink.is_some(), context.gpu);
        shrink.into_iter().chain([self.launch(tiling, None, context)]).collect()
    }

    /// Each part of each tile is a run.
    fn weight_runs(&self) -> Option<WeightRuns> {
        let bytes = self.pack.tile_bytes() / self.parts() / COPY_ALIGNMENT * COPY_ALIGNMENT;
        Some(WeightRuns { first: self.weights.codes, count: self.pack.tiles() * self.parts(), bytes })
    }
}
