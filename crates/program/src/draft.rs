//! Draft networks that read the target's insides: MTP heads, assistants and block drafters.
//!
//! Such a network is in two parts. What it must know of each row that the target runs is **more ops of the target's
//! own program**, ending in [`DraftOp::Store`] to caches of its own. So its state is paged, rolled back, budgeted and
//! cached with the target's, and no activation is kept between steps. The guessing is a second program, the
//! [`DraftPass`], which the same executor runs over the same weights and pages. Its rows are at the positions that they
//! guess for, and the target overwrites whatever they store when it gets there.
//!
//! Guesses change only speed, so a draft pass is outside the contract: its rows may depend on their segment.

use std::sync::Arc;

use crate::{Attend, Builder, CacheId, Error, Matrix, Op, Program, Result, Segment, Value, Vector};

/// What [`DraftOp::Spread`] gives a token that is not scored.
pub const UNSCORED_LOGIT: f32 = -1e30;
pub const MAX_CANDIDATES: usize = 32;

#[derive(Debug, Clone)]
pub enum DraftOp {
    /// Stores each row's key and value, as [`Attend`] does. It has no output.
    Store { key: Value, value: Value, cache: CacheId },
    /// Keeps the input's row for each pick, in f32, for the next step's [`Carried`](Self::Carried). It has no output.
    Carry { input: Value },
    /// What the step before, of either pass, carried for the pick that is this row's token. Every token of the step
    /// must be a [`Token::Picked`](crate::Token).
    Carried,
    /// [`Attend`] over an existing cache, with other keys in sight. A window still hides those `window` or more before
    /// the query. A query with no key in sight has an unspecified output.
    Attend { attend: Attend, sight: Sight },
    /// `sum_j (base[j * width + c] + dynamic[t, j * groups + c / (width / groups)]) * x[t - j, c]` over `j < taps`,
    /// where `groups` is the width of `dynamic` over `taps`. Rows before the segment's first are zero.
    SegmentConv { input: Value, dynamic: Value, taps: usize, base: Vector },
    /// Widens the logits of a subset of the vocabulary: column `tokens[i]`, which ascend, is the input's column `i`,
    /// and the others are [`UNSCORED_LOGIT`]. A small model's own program may end in it too.
    Spread { input: Value, tokens: Arc<[u32]> },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sight {
    /// Keys before this position are hidden.
    pub first: usize,
    pub last: LastKey,
}

impl Sight {
    pub const CAUSAL: Self = Self { first: 0, last: LastKey::Own };
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LastKey {
    Own,
    /// That of the position before the query's.
    Previous,
    /// That of the segment's last row.
    SegmentEnd,
    /// In a [two-way run](crate::Imagery::two_way), that of its last row. Elsewhere, its own.
    PictureEnd,
}

impl LastKey {
    /// The first later position that the row of `segment` at `position` does not see.
    pub fn end_of_sight(self, segment: &Segment, position: usize) -> usize {
        match self {
            Self::Previous => position,
            Self::Own => position + 1,
            Self::SegmentEnd => segment.positions().end,
            Self::PictureEnd => segment.imagery.end_of_two_way_sight(position),
        }
    }
}

#[derive(Debug, Clone)]
pub struct DraftPass {
    /// It has the target's caches, page groups and vocabulary, and no folded state.
    pub program: Program,
    pub style: DraftStyle,
}

/// How steps of the pass make drafts. The *anchor* is a stream's newest pick, which the target has not run yet.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DraftStyle {
    /// A step has one row for each stream: the anchor, and in each later step the pick before. If `advances`, each is
    /// one position further on; otherwise all are at the anchor's.
    Chain { advances: bool },
    /// One step of up to `rows` rows for each stream: the anchor, and then `mask_token`s. Each of those picks the token
    /// at its own position.
    Block { rows: usize, mask_token: u32 },
}

/// Picks a segment's tokens as a path. In order, each picked row takes its `candidates` largest logits, ties to the
/// lower id, and adds to each `sum_r predecessors[previous, r] * gates[r] * successors[candidate, r]`. `previous` is the
/// pick of the row before, and for the first picked row the segment's first token.
///
/// The row's pick is then that of a sampler with only its temperature and noise, over those scores, and its logprob is
/// their log-softmax. It reports no top logprobs or score.
#[derive(Debug, Clone)]
pub struct Selector {
    pub gates: Value,
    pub predecessors: Matrix,
    pub successors: Matrix,
    pub candidates: usize,
}

impl DraftOp {
    pub(crate) fn inputs_mut(&mut self) -> Vec<&mut Value> {
        match self {
            Self::Carried => vec![],
            Self::Store { key, value, .. } => vec![key, value],
            Self::Carry { input } | Self::Spread { input, .. } => vec![input],
            Self::Attend { attend, .. } => attend.inputs_mut(),
            Self::SegmentConv { input, dynamic, .. } => vec![input, dynamic],
        }
    }

    pub(crate) fn reads_step(&self) -> bool {
        match self {
            Self::Store { .. } | Self::Carried | Self::Attend { .. } | Self::SegmentConv { .. } => true,
            Self::Carry { .. } | Self::Spread { .. } => false,
        }
    }

    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Store { .. } => "store",
            Self::Carry { .. } => "carry",
            Self::Carried => "carried",
            Self::Attend { .. } => "draft attend",
            Self::SegmentConv { .. } => "segment conv",
            Self::Spread { .. } => "spread",
        }
    }
}

impl Builder {
    /// Stores `key` and `value` in a new cache, for a draft pass to attend over.
    pub fn store(&mut self, [key, value]: [Value; 2], head_width: usize, window: Option<usize>) -> CacheId {
        let cache = self.cache_for([key, value], head_width, window);
        self.push(0, Op::Draft(DraftOp::Store { key, value, cache }));
        cache
    }

    pub fn carry(&mut self, input: Value) {
        let is_first = !self.nodes.iter().any(|node| matches!(node.op, Op::Draft(DraftOp::Carry { .. })));
        self.require(is_first, || "a pass can carry only one value".to_owned());
        self.push(0, Op::Draft(DraftOp::Carry { input }));
    }

    /// An empty builder for the draft pass, or a tower's next, with this one's caches and sheet.
    pub fn for_next_pass(&self) -> Self {
        let (caches, page_groups) = (self.caches.clone(), self.page_groups.clone());
        Self { caches, page_groups, sheet_width: self.sheet_width, ..Self::default() }
    }

    pub fn carried(&mut self, width: usize) -> Value {
        self.push(width, Op::Draft(DraftOp::Carried))
    }

    pub fn attend_with(&mut self, attend: Attend, sight: Sight) -> Value {
        let width = self.plain_query_width(&attend);
        self.push(width, Op::Draft(DraftOp::Attend { attend, sight }))
    }

    pub fn segment_conv(&mut self, input: Value, dynamic: Value, taps: usize, base: Vector) -> Value {
        let (width, factors) = (self.width(input), self.width(dynamic));
        let fits = base.len() == taps * width && factors.is_multiple_of(taps) && base.len().is_multiple_of(factors);
        self.require(fits && taps > 0, || {
            format!("{factors} dynamic weights do not fit {width} channels of {taps} taps")
        });
        self.push(width, Op::Draft(DraftOp::SegmentConv { input, dynamic, taps, base }))
    }

    pub fn spread(&mut self, input: Value, tokens: Arc<[u32]>, vocabulary: usize) -> Value {
        let fits = tokens.len() == self.width(input)
            && tokens.is_sorted_by(|a, b| a < b)
            && tokens.last().is_some_and(|&last| (last as usize) < vocabulary);
        self.require(fits, || format!("a draft vocabulary is not an ascending subset of {vocabulary} tokens"));
        self.push(vocabulary, Op::Draft(DraftOp::Spread { input, tokens }))
    }

    /// As [`finish`](Self::finish), for a draft pass that picks with a selector.
    pub fn finish_with_selector(mut self, logits: Value, selector: Selector) -> Result<Program> {
        let shape = [self.width(logits), self.width(selector.gates)];
        for book in [&selector.predecessors, &selector.successors] {
            let fits = [book.rows(), book.columns()] == shape && book.format() == selector.successors.format();
            self.require(fits, || format!("{book:?} should be {shape:?}, in the other codebook's format"));
        }
        let (count, most) = (selector.candidates, MAX_CANDIDATES.min(shape[0]));
        self.require((1..=most).contains(&count), || format!("a selector takes 1 to {most} candidates, not {count}"));
        self.selector = Some(selector);
        self.finish(logits)
    }
}

impl Program {
    pub fn with_draft_pass(self, pass: DraftPass) -> Result<Self> {
        let draft = &pass.program;
        let widths: Vec<_> = [&self, draft].into_iter().filter_map(Program::carry_width).collect();
        let takes = |width: usize| self.carry_width() == Some(width);
        let carried = draft.nodes.iter().filter(|node| matches!(node.op, Op::Draft(DraftOp::Carried)));
        let checks = [
            (draft.caches == self.caches && draft.folds.is_empty(), "has state of its own"),
            (draft.vocabulary() == self.vocabulary(), "has another vocabulary"),
            (widths.into_iter().chain(carried.map(|node| node.width)).all(takes), "has rows of another width carried"),
        ];
        match checks.into_iter().find(|(holds, _)| !holds) {
            Some((_, misfit)) => Err(Error::InvalidProgram(format!("the draft network {misfit}"))),
            None => Ok(Self { draft_pass: Some(Box::new(pass)), ..self }),
        }
    }

    pub fn draft_pass(&self) -> Option<&DraftPass> {
        self.draft_pass.as_deref()
    }

    pub fn selector(&self) -> Option<&Selector> {
        self.selector.as_ref()
    }

    /// The value whose rows this pass keeps for the next step.
    pub fn carry(&self) -> Option<Value> {
        let mut ops = self.nodes.iter().map(|node| &node.op);
        ops.find_map(|op| if let Op::Draft(DraftOp::Carry { input }) = op { Some(*input) } else { None })
    }

    /// The width of the rows that this pass carries.
    pub fn carry_width(&self) -> Option<usize> {
        self.carry().map(|value| self.node(value).width)
    }

    /// Whether the pass reads carried rows.
    pub fn takes_carry(&self) -> bool {
        self.nodes.iter().any(|node| matches!(node.op, Op::Draft(DraftOp::Carried)))
    }
}
