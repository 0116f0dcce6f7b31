//! Attention's launches. See `kernels/attention.cu`.
//!
//! The launches depend only on a step's shape. What each block does in a given step is data: [`work`] cuts it into
//! pieces, and the encoder sends those with the step.

pub mod work;

use std::f32::consts::LOG2_E;

use verbatim_program::{
    CacheId, CacheKind, CacheSpec, Error, Limits, PAGE_TOKENS, PageGroup, Result, RowSet, Selection, Sight,
};

use super::{Grid, Launch, LaunchContext, SHARED_OVERHEAD, Stage, WarpRoles};
use crate::kernel::argument::Pointer;
use crate::kernel::constants::{OCTET, PANEL_COLUMNS, WARP};
use crate::kernel::entries::{ATTENTION, AttentionArguments, MERGE, MergeArguments};
use crate::kernel::headers::PRODUCT_WIDTHS;
use crate::kernel::records::MOST_ATTENTION_KINDS;
use crate::kernel::source::Defines;
use crate::layout::Reservations;
use crate::layout::scratch::{Floats, Panels};
use crate::layout::state::PAGE_PANEL_BYTES;
use crate::shape::AttentionMode;
use crate::spec::GpuSpec;

const WIDEST_HEAD: usize = 512;
/// The room for spans' partial results. A step that would need more merges in place instead, with fewer blocks.
const MOST_PARTIAL_BYTES: usize = 128 << 20;
/// A partial result's peak and mass follow its columns, padded to one load of 16 bytes.
const PARTIAL_TOTALS_FLOATS: usize = 4;
/// What a consumer thread needs for two sets of sums, a tile of scores and its weights.
const CONSUMER_REGISTERS: usize = 232;
/// The columns that a tensor-core step takes.
const STEP_COLUMNS: usize = 16;
/// The steps of its queries that such a thread has room to hold in registers. With all eight of a head of 128, it spills.
const MOST_HELD_STEPS: usize = 6;
/// The window that stands for full attention: past any position, and still a `u32`.
const NO_WINDOW: usize = 1 << 31;
/// Blocks of the merge kernel for each processor. Each is one warp.
const MERGE_BLOCKS_EACH: usize = 16;

/// The warps that copy chosen keys. Each takes half of a tile.
const GATHERERS: usize = 2;

/// What decides how a layer's attention is cut into pieces. Layers of one kind share a step's list of them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AttentionKind {
    pub cache: CacheSpec,
    pub group: PageGroup,
    /// The query heads for each head of the cache.
    pub sharers: usize,
    pub sight: Sight,
    /// Present if an indexer chooses the keys.
    pub selection: Option<Selection>,
    /// The pages in a span of keys, from the node's stamp.
    pub span_tiles: usize,
    /// The rows whose output is read. The others' queries are passed over.
    pub wanted: RowSet,
}

impl AttentionKind {
    /// The panels in a head.
    fn panels(&self) -> usize {
        self.cache.head_width.div_ceil(PANEL_COLUMNS)
    }

    /// The panels in a slice: the columns of a head that move together, and that one job computes.
    fn slice_panels(&self) -> usize {
        if self.panels().is_multiple_of(2) { 2 } else { 1 }
    }

    /// The columns of a slice that a job sums: fewer than it has if they would end in padding.
    fn summed_columns(&self) -> usize {
        let wanted = self.cache.head_width.min(self.slice_panels() * PANEL_COLUMNS);
        PRODUCT_WIDTHS.into_iter().find(|&width| width >= wanted).expect("a slice is no wider than a product")
    }

    /// A piece makes a job for each slice of each head of the cache.
    fn jobs_per_piece(&self) -> usize {
        self.cache.heads * self.panels() / self.slice_panels()
    }

    /// The size of a partial result: that of one span for one query, in every head of the cache.
    fn partial_floats(&self) -> usize {
        self.cache.heads * (self.panels() * PANEL_COLUMNS + PARTIAL_TOTALS_FLOATS)
    }

    /// How many partial results there is room for.
    fn most_partials(&self, limits: &Limits) -> usize {
        let keys = self.selection.map_or(limits.context, |it| it.first_sparse_position().min(limits.context));
        let spans = keys.div_ceil(self.span_tiles * PAGE_TOKENS);
        let affordable = MOST_PARTIAL_BYTES / (self.partial_floats() * size_of::<f32>());
        affordable.min(limits.rows * self.sharers * spans)
    }

    /// The consumer warpgroups in a block. Each takes one tile of queries, and rows with keys of their own fill only one.
    fn warpgroups(&self, gpu: &GpuSpec, mode: AttentionMode) -> usize {
        if mode == AttentionMode::MergeInPlace && gpu.hopper && self.selection.is_none() { 2 } else { 1 }
    }
}

/// The keys that an indexer chose for each row.
#[derive(Debug, Clone, Copy)]
pub struct ChosenKeys {
    pub selection: Selection,
    pub blocks: Floats,
}

/// What a layer attends to, and how sharply.
#[derive(Debug, Clone, Copy)]
pub struct AttentionInputs<'a> {
    pub cache: CacheId,
    pub scale: f32,
    pub sinks: Option<&'a [f32]>,
    pub chosen: Option<ChosenKeys>,
}

/// The form in which attention leaves its result.
#[derive(Debug, Clone, Copy)]
pub enum AttentionOutput {
    Floats(Floats),
    Panels(Panels),
}

pub struct Attention {
    kind: AttentionKind,
    /// Among the pass's kinds.
    kind_index: usize,
    /// Filled by the row-wise stage before this one, which also stores the step's keys and values.
    pub queries: Panels,
    cache: Pointer<u8>,
    page_bytes: u64,
    scale: f32,
    /// In units of log2.
    sinks: Option<Pointer<f32>>,
    chosen: Option<Floats>,
    partials: Pointer<f32>,
    output: AttentionOutput,
}

impl Attention {
    /// Adds `kind` to the pass's `kinds`, unless it is there.
    pub fn new(
        memory: &mut Reservations,
        kinds: &mut Vec<AttentionKind>,
        kind: AttentionKind,
        AttentionInputs { cache, scale, sinks, chosen }: AttentionInputs,
        output: AttentionOutput,
    ) -> Result<Self> {
        let CacheSpec { heads, head_width, group, .. } = kind.cache;
        if !head_width.is_multiple_of(OCTET) || head_width > WIDEST_HEAD || scale.is_nan() || scale <= 0.0 {
            return Err(Error::Unsupported(format!("attention heads of {head_width} with a scale of {scale} on CUDA")));
        }
        let kind_index = kinds.iter().position(|known| *known == kind).unwrap_or(kinds.len());
        if kind_index == kinds.len() {
            kinds.push(kind);
        }
        if kinds.len() > MOST_ATTENTION_KINDS {
            return Err(Error::Unsupported(format!("more than {MOST_ATTENTION_KINDS} shapes of attention on CUDA")));
        }
        let sinks: Option<Vec<f32>> = sinks.map(|sinks| sinks.iter().map(|sink| sink * LOG2_E).collect());
        Ok(Self {
            kind,
            kind_index,
            queries: memory.scratch.panels(RowSet::All, heads * kind.sharers * kind.panels() * PANEL_COLUMNS),
            cache: memory.state.cache(cache, group),
            page_bytes: memory.state.page_bytes(group),
            scale,
            sinks: sinks.map(|sinks| memory.weights.constant(&sinks)),
            chosen: chosen.map(|chosen| chosen.blocks),
            partials: memory.scratch.array(kind.most_partials(&memory.limits) * kind.partial_floats()),
            output,
        })
    }

    /// What `kernels/spans.cuh` needs.
    fn span_defines(&self) -> Defines {
        Defines::default()
            .with("HEAD", self.kind.cache.head_width)
            .with("HEADS", self.kind.cache.heads)
            .with("SHARERS", self.kind.sharers)
            .with("SPAN_TILES", self.kind.span_tiles)
            .flag("SINKS", self.sinks.is_some())
    }

    /// The output as both kernels take it: its address, and the rows in its panels or 0.
    fn output(&self, context: &LaunchContext) -> (Pointer<u8>, usize) {
        match self.output {
            AttentionOutput::Floats(floats) => (floats.first.cast(), 0),
            AttentionOutput::Panels(panels) => (panels.0, context.shape.rows),
        }
    }

    fn attend(&self, context: &LaunchContext) -> Launch {
        let (kind, LaunchContext { shape, gpu, .. }) = (&self.kind, context);
        let warpgroups = kind.warpgroups(gpu, shape.attention);
        let gatherers = if kind.selection.is_some() { GATHERERS } else { 0 };
        // One more producer brings the queries.
        let roles = WarpRoles::new(gpu, warpgroups, gatherers.max(1) + 1, CONSUMER_REGISTERS);

        // Shared memory holds the block's queries, and a ring of slices of keys and values.
        let (most_ring_slots, blocks_each) = match shape.attention {
            AttentionMode::SpanBySpan if gatherers == 0 => (4, 2),
            AttentionMode::SpanBySpan | AttentionMode::MergeInPlace => (8, 1),
        };
        let query_bytes = warpgroups * kind.panels() * PAGE_PANEL_BYTES;
        let slice_bytes = kind.slice_panels() * PAGE_PANEL_BYTES;
        let ring_slots = ((gpu.shared_bytes - SHARED_OVERHEAD - query_bytes) / slice_bytes).min(most_ring_slots);
        let grid = Grid {
            blocks: [blocks_each * gpu.processors, 1],
            threads: roles.threads,
            shared_bytes: query_bytes + ring_slots * slice_bytes + SHARED_OVERHEAD,
        };

        let defines = self
            .span_defines()
            .flag("FOLDS", shape.attention == AttentionMode::MergeInPlace)
            .with("FIRST_KEY", format_args!("{}u", kind.sight.first))
            .with("LAST_KEY", format_args!("{:?}", kind.sight.last))
            .with(
                "HELD_STEPS",
                if warpgroups > 1 { MOST_HELD_STEPS.min(kind.cache.head_width.div_ceil(STEP_COLUMNS)) } else { 0 },
            )
            .with("SUMMED_COLUMNS", kind.summed_columns())
            .with("WARPGROUPS", warpgroups)
            .with("GATHERERS", gatherers);
        let defines = match kind.selection {
            Some(Selection { block, budget }) => {
                defines.with("BLOCK", block).with("BUDGET", budget).flag("LATENT", kind.cache.kind == CacheKind::Latent)
            }
            None => defines,
        };
        let defines = roles.define(defines).with("SLOTS", ring_slots);
        let (output, output_panel_rows) = self.output(context);
        let arguments = AttentionArguments {
            kind: self.kind_index,
            queries: self.queries.0,
            query_rows: shape.rows * kind.sharers,
            cache: self.cache,
            page_bytes: self.page_bytes,
            scale: self.scale * LOG2_E,
            window: kind.group.window.map_or(NO_WINDOW, |window| window.min(NO_WINDOW)),
            sinks: self.sinks,
            chosen: self.chosen.map(|chosen| chosen.first),
            chosen_stride: self.chosen.map_or(0, |chosen| chosen.stride),
            partials: self.partials,
            output,
            output_panel_rows,
        };
        Launch::new(ATTENTION, &defines, grid, arguments)
    }

    fn merge(&self, context: &LaunchContext) -> Launch {
        // A job is one panel of one query in one head of the cache.
        let most_jobs = context.shape.rows * self.kind.sharers * self.kind.cache.heads * self.kind.panels();
        let grid = Grid::new([most_jobs.min(MERGE_BLOCKS_EACH * context.gpu.processors), 1], WARP);
        let (output, output_panel_rows) = self.output(context);
        let arguments = MergeArguments {
            kind: self.kind_index,
            sinks: self.sinks,
            partials: self.partials,
            output,
            output_panel_rows,
        };
        Launch::new(MERGE, &self.span_defines(), grid, arguments)
    }
}

impl Stage for Attention {
    fn rows(&self) -> RowSet {
        self.kind.wanted
    }

    fn launches(&self, context: &LaunchContext) -> Vec<Launch> {
        let mut launches = vec![self.attend(context)];
        if context.shape.merges {
            launches.push(self.merge(context));
        }
        launches
    }
}
