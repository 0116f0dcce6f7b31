//! Attention's launches. [`pieces`] cuts each step's work to suit them.

pub mod pieces;

use std::f32::consts::LOG2_E;

use verbatim_program::{CacheSpec, Error, Limits, PAGE_TOKENS, PageGroup, Result, RowSet, Sight};

use super::{Argument, Launch, Roles, SHARED_OVERHEAD, Setting, Stage, WARP, arguments};
use crate::encode::MOST_ATTENTION_KINDS;
use crate::plan::{BufferId, Plan, Size};
use crate::source::Defines;
use crate::target::Target;

/// Pages in a span of keys. **This is part of the arithmetic.** Short spans let a short context use many blocks, and
/// cost a long one a larger result for each.
const SPAN_TILES: usize = 4;
const PANEL_COLUMNS: usize = 64;
const PANEL_BYTES: usize = 2 * PANEL_COLUMNS * PAGE_TOKENS;
const WIDEST_HEAD: usize = 512;
/// For spans' results. A step that needs more folds them in place instead, with fewer blocks.
const MOST_PARTIAL_BYTES: usize = 128 << 20;

/// Layers of one kind share a step's list of pieces.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Kind {
    pub cache: CacheSpec,
    pub group: PageGroup,
    /// Query heads for each head of the cache.
    pub sharers: usize,
    pub sight: Sight,
}

/// One cache's part of a page.
pub fn cache_bytes(cache: &CacheSpec) -> usize {
    cache.heads * 2 * cache.head_width.div_ceil(PANEL_COLUMNS) * PANEL_BYTES
}

impl Kind {
    fn panels(&self) -> usize {
        self.cache.head_width.div_ceil(PANEL_COLUMNS)
    }

    fn slice_panels(&self) -> usize {
        if self.panels().is_multiple_of(2) { 2 } else { 1 }
    }

    /// Jobs that each piece makes.
    fn jobs(&self) -> usize {
        self.cache.heads * self.panels() / self.slice_panels()
    }

    /// One row's queries.
    pub fn query_bytes(&self) -> usize {
        self.cache.heads * self.sharers * self.panels() * 2 * PANEL_COLUMNS
    }

    fn slot_bytes(&self) -> usize {
        self.cache.heads * 4 * (self.panels() * PANEL_COLUMNS + 4)
    }

    /// How many results of one span for one query there is room for.
    fn partial_slots(&self, limits: &Limits) -> usize {
        let spans = limits.context.div_ceil(SPAN_TILES * PAGE_TOKENS);
        (limits.rows * self.sharers * spans).min(MOST_PARTIAL_BYTES / self.slot_bytes())
    }

    fn warpgroups(&self, target: &Target, folds: bool) -> usize {
        if folds && target.hopper { 2 } else { 1 }
    }
}

pub struct Attention {
    kind: Kind,
    kind_index: usize,
    pub queries: BufferId,
    cache: Argument,
    page_bytes: usize,
    scale: f32,
    partials: BufferId,
    output: BufferId,
    writes_panels: bool,
}

impl Attention {
    /// `cache` is the cache's place in page 0 of its group's pool.
    pub fn new(
        plan: &mut Plan,
        kind: Kind,
        cache: Argument,
        scale: f32,
        output: BufferId,
        writes_panels: bool,
    ) -> Result<Self> {
        let width = kind.cache.head_width;
        if !width.is_multiple_of(8) || width > WIDEST_HEAD || scale.is_nan() || scale <= 0.0 {
            return Err(Error::Unsupported(format!("attention heads of {width} with a scale of {scale} on CUDA")));
        }
        let kind_index = plan.attention_kinds.iter().position(|other| *other == kind).unwrap_or_else(|| {
            plan.attention_kinds.push(kind);
            plan.attention_kinds.len() - 1
        });
        if kind_index >= MOST_ATTENTION_KINDS {
            return Err(Error::Unsupported(format!("more than {MOST_ATTENTION_KINDS} shapes of attention on CUDA")));
        }
        let queries = plan.buffer(Size::Rows(RowSet::All, kind.query_bytes()));
        let partials = plan.buffer(Size::Fixed(kind.partial_slots(&plan.limits) * kind.slot_bytes()));
        let page_bytes = plan.page_bytes[kind.cache.group];
        Ok(Self { kind, kind_index, queries, cache, page_bytes, scale, partials, output, writes_panels })
    }

    fn defines(&self) -> Defines {
        Defines::default()
            .with("HEAD", self.kind.cache.head_width)
            .with("HEADS", self.kind.cache.heads)
            .with("SHARERS", self.kind.sharers)
            .with("SPAN_TILES", SPAN_TILES)
    }

    fn output_panel_rows(&self, setting: &Setting) -> usize {
        if self.writes_panels { setting.shape.rows } else { 0 }
    }

    fn attend(&self, setting: &Setting) -> Launch {
        let (kind, Setting { shape, target, .. }) = (&self.kind, setting);
        let warpgroups = kind.warpgroups(target, shape.folds);
        let roles = Roles::new(target, warpgroups, 232);
        let (query_bytes, slice_bytes) = (warpgroups * kind.panels() * PANEL_BYTES, kind.slice_panels() * PANEL_BYTES);
        let room = (target.shared_bytes - SHARED_OVERHEAD - query_bytes) / slice_bytes;
        let (slots, blocks_each) = if shape.folds { (room.min(8), 1) } else { (room.min(4), 2) };
        let defines = self
            .defines()
            .flag("FOLDS", shape.folds)
            .with("FIRST_KEY", format_args!("{}u", kind.sight.first))
            .with("LAST_KEY", format_args!("{:?}", kind.sight.last))
            .with("WARPGROUPS", warpgroups)
            .with("THREADS", roles.threads)
            .with("SHIFT_REGISTERS", roles.shifted_registers)
            .with("SLOTS", slots);
        Launch {
            label: "attention".to_owned(),
            kernel: defines.kernel("attention.cu", "attention"),
            grid: [blocks_each * target.processors, 1],
            threads: roles.threads,
            shared_bytes: query_bytes + slots * slice_bytes + SHARED_OVERHEAD,
            arguments: arguments![
                self.kind_index,
                self.queries,
                shape.rows * kind.sharers,
                self.cache,
                self.page_bytes,
                self.scale * LOG2_E,
                kind.group.window.unwrap_or(usize::MAX).min(1 << 31),
                self.partials,
                self.output,
                self.output_panel_rows(setting),
            ],
        }
    }

    fn merge(&self, setting: &Setting) -> Launch {
        let most_jobs = setting.shape.rows * self.kind.sharers * self.kind.cache.heads * self.kind.panels();
        Launch {
            label: "merge".to_owned(),
            kernel: self.defines().kernel("merge.cu", "merge"),
            grid: [most_jobs.min(16 * setting.target.processors), 1],
            threads: WARP,
            shared_bytes: 0,
            arguments: arguments![self.kind_index, self.partials, self.output, self.output_panel_rows(setting)],
        }
    }
}

impl Stage for Attention {
    fn rows(&self) -> RowSet {
        RowSet::All
    }

    fn launches(&self, setting: &Setting) -> Vec<Launch> {
        [Some(self.attend(setting)), setting.shape.merges.then(|| self.merge(setting))].into_iter().flatten().collect()
    }
}
