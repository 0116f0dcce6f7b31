//! A checked, static list of ops, and the state that they keep for each stream.

use std::collections::HashSet;
use std::ops::Range;

use crate::share::Origin;
use crate::vision::LaterPasses;
use crate::{DraftPass, Matrix, Op, Selector, ShareOp, Value};

/// Positions in one page of a key-value cache. Page `i` of a stream holds positions from `i * PAGE_TOKENS`.
pub const PAGE_TOKENS: usize = 64;

/// Made only by [`Builder`](crate::Builder) and by [`split`](Self::split), so its shapes always fit together and inputs
/// precede their readers.
#[derive(Debug, Clone)]
pub struct Program {
    pub(crate) nodes: Vec<Node>,
    pub(crate) caches: Vec<CacheSpec>,
    pub(crate) page_groups: Vec<PageGroup>,
    pub(crate) folds: Vec<FoldSpec>,
    pub(crate) logits: Value,
    pub(crate) selector: Option<Selector>,
    pub(crate) draft_pass: Option<Box<DraftPass>>,
    pub(crate) later: LaterPasses,
    /// Present if this is one rank's share of a program.
    pub(crate) origin: Option<Origin>,
    pub(crate) takes_adapters: bool,
}

#[derive(Debug, Clone)]
pub struct Node {
    pub op: Op,
    /// Columns of the output.
    pub width: usize,
    pub rows: RowSet,
}

/// The rows that a node is computed for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum RowSet {
    /// Every row of the step, segment after segment.
    All,
    /// The rows that want a pick, in the same order.
    Picked,
}

/// One layer's rows of bf16, in pages.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CacheSpec {
    pub kind: CacheKind,
    pub heads: usize,
    pub head_width: usize,
    /// An index into [`Program::page_groups`].
    pub group: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CacheKind {
    /// A key and a value for each position.
    Pairs,
    /// One row for each position, which is both its key and its value.
    Latent,
    /// An indexer's key for each block of `block` positions, kept by the row that ends the block.
    Index { block: usize },
}

impl CacheKind {
    /// The positions that share an entry.
    pub fn stride(self) -> usize {
        match self {
            Self::Pairs | Self::Latent => 1,
            Self::Index { block } => block,
        }
    }
}

/// The caches with one window. They share a page table: a page id names a page in each of them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PageGroup {
    /// A query at position `q` sees the keys with `q - k < window`; all earlier keys if `None`.
    pub window: Option<usize>,
}

impl PageGroup {
    /// The first position that a query at `position` sees.
    pub fn first_visible(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))
    }

    /// The indices of the pages that rows at `positions` read or write.
    pub fn pages_for(&self, positions: Range<usize>) -> Range<usize> {
        self.first_visible(positions.start) / PAGE_TOKENS..positions.end.div_ceil(PAGE_TOKENS)
    }
}

/// One op's f32 state of fixed size, into which a stream's rows are folded. A slot holds one of each.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FoldSpec {
    Conv {
        channels: usize,
        taps: usize,
    },
    /// Each value head has `decays` columns of `log_decay`: one, or `key_width`.
    Recur {
        key_heads: usize,
        key_width: usize,
        value_heads: usize,
        value_width: usize,
        decays: usize,
    },
}

impl Program {
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn node(&self, value: Value) -> &Node {
        &self.nodes[value.0]
    }

    /// Each node with its value, in order.
    pub fn values(&self) -> impl Iterator<Item = (Value, &Node)> {
        self.nodes.iter().enumerate().map(|(index, node)| (Value(index), node))
    }

    pub fn caches(&self) -> &[CacheSpec] {
        &self.caches
    }

    pub fn page_groups(&self) -> &[PageGroup] {
        &self.page_groups
    }

    pub fn folds(&self) -> &[FoldSpec] {
        &self.folds
    }

    /// The node that picks are sampled from. It has [`RowSet::Picked`] rows, and only a draft network's ops follow it.
    /// A tower's pass makes no picks, and this is its last node.
    pub fn logits(&self) -> Value {
        self.logits
    }

    /// The width of the logits: picks are below it.
    pub fn vocabulary(&self) -> usize {
        self.node(self.logits()).width
    }

    /// The rows of the smallest embedding table: input tokens are below it.
    pub fn embedded_tokens(&self) -> usize {
        let rows = |node: &Node| {
            if let Op::Share(ShareOp::Embed { tokens, .. }) = &node.op {
                return Some(tokens.items());
            }
            if let Op::Embed { table } = &node.op { Some(table.rows()) } else { None }
        };
        self.nodes.iter().filter_map(rows).min().unwrap_or(0)
    }

    /// Every matrix once, in order of first use, and then the draft pass's.
    pub fn matrices(&self) -> Vec<&Matrix> {
        let mut seen = HashSet::new();
        let codebooks = self.selector.iter().flat_map(|selector| [&selector.predecessors, &selector.successors]);
        let drafting = self.draft_pass.iter().flat_map(|pass| pass.program.matrices());
        let all =
            self.passes().flat_map(Self::nodes).flat_map(|node| node.op.matrices()).chain(codebooks).chain(drafting);
        all.filter(|matrix| seen.insert(*matrix)).collect()
    }

    /// The sum of `measure` over the matrices that multiply one row: a mixture's active experts, and no embedding.
    pub fn sum_over_active(&self, measure: impl Fn(&Matrix) -> usize) -> usize {
        let of_node = |node: &Node| {
            let all: usize = node.op.matrices().into_iter().map(&measure).sum();
            if let Op::Experts(experts) = &node.op { all / experts.up.len() * experts.active } else { all }
        };
        let multiplies =
            |node: &&Node| node.op.multiplied_input().is_some() || matches!(node.op, Op::HeadLinear { .. });
        self.nodes.iter().filter(multiplies).map(of_node).sum()
    }
}
