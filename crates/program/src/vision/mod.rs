//! What pictures add to a program.
//!
//! A [`Tower`] turns a picture's pixels into rows, and a language model is [given](VisionOp::Given) those in place of its
//! placeholders' embeddings. A segment's [`Imagery`] holds them, with their coordinates and the keys that they see.
//!
//! Every patch of a picture attends to every other, so a tower cannot take a few rows through all of its layers. It takes
//! all rows through one *pass* before the next, in steps of any size, and keeps them meanwhile on the executor's *sheet*.
//! So a large picture needs no more scratch than a small one, and other work can run between its steps.

mod imagery;
mod tower;

use std::iter::once;

pub use self::imagery::{GivenRows, Imagery, PlacedPicture, Places};
pub use self::tower::{Encoding, Patches, Pixels, PositionTable, Tower};
use crate::{Builder, CacheId, CacheKind, Error, Limits, Op, Program, Result, RowSet, Value};

#[derive(Debug, Clone, Copy)]
pub enum VisionOp {
    /// The row that the segment [gives](Imagery::given), or else the input's. With no input, that is zero.
    Given { input: Option<Value> },
    /// Overwrites the sheet's row at this row's position. It has no output.
    Stash { input: Value },
    /// The sheet's rows from `position * every + first` on, side by side, as earlier passes left them.
    Recall { every: usize, first: usize },
}

/// A program's passes after the first, and the f32 rows that they hand on. The sheet has a row for each position.
#[derive(Debug, Clone, Default)]
pub(crate) struct LaterPasses {
    pub passes: Vec<Program>,
    pub sheet_width: usize,
}

impl VisionOp {
    pub(crate) fn inputs_mut(&mut self) -> Vec<&mut Value> {
        match self {
            Self::Given { input } => input.iter_mut().collect(),
            Self::Stash { input } => vec![input],
            Self::Recall { .. } => vec![],
        }
    }

    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Given { .. } => "given",
            Self::Stash { .. } => "stash",
            Self::Recall { .. } => "recall",
        }
    }
}

impl Builder {
    /// The first pass of a tower whose sheet is `width` wide, and the one cache that all of its layers use in turn.
    pub fn for_tower(width: usize, heads: [usize; 2]) -> (Self, CacheId) {
        let mut builder = Self { sheet_width: width, ..Self::default() };
        let cache = builder.new_cache(CacheKind::Pairs, heads, None);
        (builder, cache)
    }

    /// `input`, except in the rows that a step gives.
    pub fn unless_given(&mut self, input: Value) -> Value {
        self.push_given(self.width(input), Some(input))
    }

    pub fn given(&mut self, width: usize) -> Value {
        self.push_given(width, None)
    }

    fn push_given(&mut self, width: usize, input: Option<Value>) -> Value {
        let is_first = !self.nodes.iter().any(|node| matches!(node.op, Op::Vision(VisionOp::Given { .. })));
        self.require(is_first, || "a pass can be given only one value".to_owned());
        self.push(width, Op::Vision(VisionOp::Given { input }))
    }

    pub fn stash(&mut self, input: Value) {
        let (width, sheet) = (self.width(input), self.sheet_width);
        self.require(width == sheet, || format!("{width} columns do not fit a sheet of {sheet}"));
        self.push(0, Op::Vision(VisionOp::Stash { input }));
    }

    /// The row's own row of the sheet.
    pub fn recall(&mut self) -> Value {
        self.recall_of_block(1, 0..1)
    }

    /// Some `rows` of the block of the sheet that the row stands for, where each block has `every` rows.
    pub fn recall_of_block(&mut self, every: usize, rows: std::ops::Range<usize>) -> Value {
        let fits = self.sheet_width > 0 && !rows.is_empty() && rows.end <= every;
        self.require(fits, || format!("no rows {rows:?} in a sheet's blocks of {every}"));
        self.push(rows.len() * self.sheet_width, Op::Vision(VisionOp::Recall { every, first: rows.start }))
    }

    /// Ends a tower's pass, which makes no picks, and starts the next. The pass's last node is its output.
    pub fn end_pass(&mut self) -> Result<Program> {
        let next = self.for_next_pass();
        let ended = std::mem::replace(self, next);
        if let Some(misfit) = ended.misfit {
            return Err(Error::InvalidProgram(misfit));
        }
        let has = |is_wanted: fn(&VisionOp) -> bool| {
            ended.nodes.iter().any(|node| matches!(&node.op, Op::Vision(op) if is_wanted(op)))
        };
        // Rows of one step would race for the sheet.
        let stashes_blocks = has(|op| matches!(op, VisionOp::Stash { .. }))
            && has(|op| matches!(op, VisionOp::Recall { every: 2.., .. }));
        if ended.nodes.is_empty() || stashes_blocks || !ended.folds.is_empty() {
            let cause = "a tower's pass is empty, has folded state, or both stashes rows and recalls blocks";
            return Err(Error::InvalidProgram(cause.to_owned()));
        }
        Ok(Program {
            logits: Value(ended.nodes.len() - 1),
            nodes: ended.nodes,
            caches: ended.caches,
            page_groups: ended.page_groups,
            folds: Vec::new(),
            selector: None,
            draft_pass: None,
            later: LaterPasses { passes: Vec::new(), sheet_width: ended.sheet_width },
            origin: None,
            takes_adapters: false,
        })
    }
}

impl Program {
    /// One program of passes that one builder has [ended](Builder::end_pass).
    pub fn of_passes(passes: impl IntoIterator<Item = Self>) -> Result<Self> {
        let mut passes = passes.into_iter();
        let mut first = passes.next().ok_or_else(|| Error::InvalidProgram("a tower has no pass".to_owned()))?;
        first.later.passes = passes.collect();
        let is_alike = |pass: &Self| {
            !pass.makes_picks() && pass.caches == first.caches && pass.sheet_width() == first.sheet_width()
        };
        if !first.passes().all(is_alike) {
            return Err(Error::InvalidProgram("a tower's passes differ in their caches or their sheet".to_owned()));
        }
        Ok(first)
    }

    /// The program itself, and then a tower's later passes. A draft pass is not among them.
    pub fn passes(&self) -> impl Iterator<Item = &Self> {
        once(self).chain(&self.later.passes)
    }

    /// False for a tower's passes.
    pub fn makes_picks(&self) -> bool {
        self.node(self.logits).rows == RowSet::Picked
    }

    /// Zero if the program has no sheet.
    pub fn sheet_width(&self) -> usize {
        self.later.sheet_width
    }

    pub fn sheet_bytes(&self, limits: &Limits) -> usize {
        limits.context * self.sheet_width() * size_of::<f32>()
    }

    /// The width of the rows that a step may give this pass.
    pub fn given_width(&self) -> Option<usize> {
        self.nodes.iter().find(|node| matches!(node.op, Op::Vision(VisionOp::Given { .. }))).map(|node| node.width)
    }

    /// How many of the sheet's rows each of this pass's rows stands for.
    pub(crate) fn recalled_block(&self) -> usize {
        let every = |op: &Op| if let &Op::Vision(VisionOp::Recall { every, .. }) = op { every } else { 1 };
        self.nodes.iter().map(|node| every(&node.op)).max().unwrap_or(1)
    }
}
