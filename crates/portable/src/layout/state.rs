//! Pages and slots. Each cache and each fold has a buffer of its own, so that the binding limit is spent on one layer.
//!
//! A saved unit is its parts in order, so a change here must raise `verbatim_program::STATE_LAYOUT`.

use verbatim_program::{CacheKind, CacheSpec, FoldSpec, Limits, PAGE_TOKENS, Pools, Program, StateUnit};

use super::WORD_BYTES;

/// The pool that a part belongs to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pool {
    Pages { group: usize },
    Slots,
}

impl Pool {
    /// A unit's pool, and its index there.
    pub fn of(unit: StateUnit) -> (Self, usize) {
        match unit {
            StateUnit::Page { group, page } => (Self::Pages { group }, page as usize),
            StateUnit::Slot(slot) => (Self::Slots, slot as usize),
        }
    }

    pub fn units(self, pools: &Pools) -> usize {
        match self {
            Self::Pages { group } => pools.pages.get(group).copied().unwrap_or(0),
            Self::Slots => pools.slots,
        }
    }
}

/// One cache's share of a page, or one fold's of a slot.
#[derive(Debug, Clone, Copy)]
pub struct Part {
    pub pool: Pool,
    pub bytes: usize,
}

pub struct StateParts {
    /// Those of the caches, and then of the folds.
    pub parts: Vec<Part>,
    groups: usize,
    /// A tower's sheet has a buffer too.
    pub sheet_bytes: usize,
    sheet_width: usize,
}

impl StateParts {
    pub fn new(program: &Program, limits: &Limits) -> Self {
        let cache =
            |spec: &CacheSpec| Part { pool: Pool::Pages { group: spec.group }, bytes: page_words(spec) * WORD_BYTES };
        let fold = |spec: &FoldSpec| Part { pool: Pool::Slots, bytes: slot_words(spec, limits.tentative) * WORD_BYTES };
        let parts = program.caches().iter().map(cache).chain(program.folds().iter().map(fold)).collect();
        Self {
            parts,
            groups: program.page_groups().len(),
            sheet_bytes: program.sheet_bytes(limits),
            sheet_width: program.sheet_width(),
        }
    }

    /// A pool's parts, with their indices.
    pub fn of(&self, pool: Pool) -> impl Iterator<Item = (usize, Part)> {
        self.parts.iter().copied().enumerate().filter(move |(_, part)| part.pool == pool)
    }

    pub fn unit_bytes(&self, pool: Pool) -> usize {
        self.of(pool).map(|(_, part)| part.bytes).sum()
    }

    pub fn page_bytes(&self) -> Vec<usize> {
        (0..self.groups).map(|group| self.unit_bytes(Pool::Pages { group })).collect()
    }

    pub fn largest_unit_bytes(&self) -> usize {
        self.page_bytes().into_iter().fold(self.unit_bytes(Pool::Slots), usize::max)
    }

    /// The pools of which each part fits in `binding_bytes`.
    pub fn largest_pools(&self, binding_bytes: usize) -> Pools {
        let most = |pool| self.of(pool).map(|(_, part)| binding_bytes / part.bytes).min().unwrap_or(usize::MAX);
        // A tower's sheet has a row for each position that its pages have.
        let of_sheet = binding_bytes.checked_div(PAGE_TOKENS * self.sheet_width * WORD_BYTES).unwrap_or(usize::MAX);
        Pools {
            pages: (0..self.groups).map(|group| most(Pool::Pages { group }).min(of_sheet)).collect(),
            slots: most(Pool::Slots),
        }
    }
}

/// Keys and values of bf16, with each head padded to whole pieces of 16 bytes; see `cache.wgsl`.
fn page_words(spec: &CacheSpec) -> usize {
    spec.heads * planes(spec) * PAGE_TOKENS / spec.kind.stride() * spec.head_width.next_multiple_of(8) / 2
}

pub fn planes(spec: &CacheSpec) -> usize {
    match spec.kind {
        CacheKind::Pairs => 2,
        CacheKind::Latent | CacheKind::Index { .. } => 1,
    }
}

/// The state and its journal; see `conv.wgsl` and `recur.wgsl`.
pub fn slot_words(spec: &FoldSpec, tentative: usize) -> usize {
    match *spec {
        FoldSpec::Conv { channels, taps } => (taps - 1 + tentative) * channels,
        FoldSpec::Recur { key_width, value_heads, value_width, decays, .. } => {
            value_heads * (key_width * value_width + tentative * (decays + 1 + key_width + value_width))
        }
    }
}
