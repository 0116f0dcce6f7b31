//! A program as the device runs it: a list of dispatches over placed buffers and stacked matrices.

use std::borrow::Cow;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use verbatim_program::{Error, Limits, Program, Result, Rotary, RowSet, Value, Vector};

use crate::arithmetic::BLOCK;
use crate::kernel::records::{NONE, OUTCOME_STRIDE};
use crate::kernel::{Constant, Declaration, File, Kernel};
use crate::layout::stacks::Stacks;
use crate::layout::state::StateParts;

/// Every device can bind a buffer at a multiple of this many words.
pub const ALIGNMENT: usize = 64;

pub struct Plan {
    /// The program's own, and then any draft pass.
    pub passes: Vec<Pass>,
    pub stacks: Stacks,
    pub parts: StateParts,
    pub limits: Limits,
    pub capacity: Capacity,
    pub kept: Kept,
    /// The passes never run at once, so they place their buffers in the same scratch.
    pub scratch_words: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PassId {
    /// Among the program's own passes, of which only a tower has more than one.
    Numbered(usize),
    Draft,
}

impl Plan {
    pub fn program(&self) -> &Program {
        &self.passes[0].program
    }

    /// A pass's place in `passes`.
    pub fn index_of(&self, id: PassId) -> Result<usize> {
        let own = self.program().passes().count();
        let index = match id {
            PassId::Numbered(index) => Some(index).filter(|&index| index < own),
            PassId::Draft => self.program().draft_pass().map(|_| own),
        };
        index.ok_or_else(|| Error::InvalidStep("the program has no such pass".to_owned()))
    }
}

/// All that decides which dispatches run in a slice, and their grids.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Shape {
    pub rows: usize,
    pub picks: usize,
    pub segments: usize,
    pub has_adapters: bool,
    /// For each table of the pass, the extent that it gives to a grid: tiles of queries, or parts.
    pub extents: Vec<usize>,
}

/// The largest slice of a step. A wider step runs in several, which changes no bit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Capacity {
    pub rows: usize,
    pub picks: usize,
    /// Each head's room for summaries of attention: one for each row and part.
    pub summaries: usize,
}

impl Capacity {
    pub fn of(&self, rows: RowSet) -> usize {
        if rows == RowSet::All { self.rows } else { self.picks }
    }
}

/// The start of the scratch, which outlasts a slice: the outcomes of a step's picks, and then their tokens and carried
/// rows. Those two are there twice, since a step reads what the one before it left.
#[derive(Debug, Clone, Copy)]
pub struct Kept {
    picks: usize,
    pub carry_stride: usize,
}

impl Kept {
    pub fn new(program: &Program, limits: &Limits) -> Self {
        Self { picks: limits.picks, carry_stride: program.carry_width().unwrap_or(0).next_multiple_of(BLOCK) }
    }

    pub fn outcome(&self, pick: usize) -> usize {
        pick * OUTCOME_STRIDE
    }

    /// `half` is 0 and 1 in turn.
    pub fn token(&self, half: usize, pick: usize) -> usize {
        self.outcome(self.picks) + half * self.picks + pick
    }

    pub fn carry(&self, half: usize, pick: usize) -> usize {
        self.token(2, 0) + (half * self.picks + pick) * self.carry_stride
    }

    pub fn words(&self) -> usize {
        self.carry(2, 0).next_multiple_of(ALIGNMENT)
    }
}

pub struct Pass {
    pub program: Program,
    pub dispatches: Vec<Dispatch>,
    /// The words of the scratch that each [`BufferId`] has.
    pub buffers: Vec<Range<usize>>,
    pub tables: Vec<StepTable>,
    /// The logits of each pick, or in a tower's pass the last node's rows, which may be empty.
    pub output: View,
}

impl Pass {
    /// Of this many rows and picks, the ones that its output has a row for.
    pub fn outputs(&self, rows: usize, picks: usize) -> usize {
        if self.program.makes_picks() { picks } else { rows }
    }
}

/// Numbers that the host works out for each slice.
#[derive(Debug, Clone, PartialEq)]
pub enum StepTable {
    /// For each row, the cosines and then the sines.
    Angles(Arc<Rotary>),
    /// See `step.wgsl`. Sparse attention reads no more than `most_keys`.
    Pages { group: usize, most_keys: Option<usize> },
    /// For each run of up to four queries that read one head of a cache: its segment, and its first query there and the end.
    QueryTiles { sharers: usize, are_of_one_row: bool },
    /// The rows of an n-gram node.
    Supplied(Value),
    /// For each row, where the numbers that the step gives it start, or [`NONE`].
    Given,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BufferId(pub usize);

/// Rows of words in a buffer.
#[derive(Debug, Clone, Copy)]
pub struct View {
    pub buffer: BufferId,
    pub start: usize,
    pub stride: usize,
}

impl View {
    pub fn after_columns(self, columns: usize) -> Self {
        Self { start: self.start + columns, ..self }
    }
}

/// Constants that a dispatch reads from its own buffer.
#[derive(Debug, Clone)]
pub enum List {
    /// One after another.
    Floats(Vec<Vector>),
    Words(Arc<[u32]>),
}

impl List {
    /// In runs.
    pub fn words(&self) -> Vec<&[u32]> {
        match self {
            Self::Floats(vectors) => vectors.iter().map(|vector| bytemuck::cast_slice(vector)).collect(),
            Self::Words(words) => vec![words],
        }
    }
}

/// The value of a parameter.
#[derive(Debug, Clone)]
pub enum Word {
    Number(u32),
    /// Where a view starts in the scratch.
    Start(View),
    /// Where a list starts in `constants`.
    List(List),
}

impl From<usize> for Word {
    fn from(number: usize) -> Self {
        Self::Number(u32::try_from(number).unwrap_or(NONE))
    }
}

impl From<bool> for Word {
    fn from(flag: bool) -> Self {
        Self::Number(flag.into())
    }
}

impl From<f32> for Word {
    fn from(number: f32) -> Self {
        Self::Number(number.to_bits())
    }
}

impl From<View> for Word {
    fn from(view: View) -> Self {
        Self::Start(view)
    }
}

impl From<&Vector> for Word {
    fn from(vector: &Vector) -> Self {
        Self::List(List::Floats(vec![Arc::clone(vector)]))
    }
}

impl From<List> for Word {
    fn from(list: List) -> Self {
        Self::List(list)
    }
}

impl<T: Into<Self>> From<Option<T>> for Word {
    fn from(word: Option<T>) -> Self {
        word.map_or(Self::Number(NONE), Into::into)
    }
}

/// What a kernel's buffer is bound to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Resource {
    Scratch,
    /// One buffer of the scratch. Those of one dispatch do not overlap.
    Buffer(BufferId),
    /// The dispatch's [`List`]s.
    Constants,
    /// A piece of a stack, by its index.
    Piece(usize),
    /// A part of the state, by its index.
    State(usize),
    /// A tower's.
    Sheet,
}

/// The workgroups of a dispatch. The *count* is the number of its [`RowSet`]'s rows in the slice.
#[derive(Debug, Clone, Copy)]
pub enum Grid {
    Fixed([usize; 3]),
    /// `[across, count * times]`.
    Rows {
        across: usize,
        times: usize,
    },
    /// `[ceil(count * times / height) + spare, across]`.
    Tiles {
        height: usize,
        times: usize,
        spare: usize,
        across: usize,
    },
    /// `[ceil(count / height) * heads, across]`.
    HeadTiles {
        height: usize,
        heads: usize,
        across: usize,
    },
    /// `[across, segments]`.
    Segments {
        across: usize,
    },
    /// `[tiles of queries, heads, parts]`, by two of the pass's tables.
    Attention {
        tiles: usize,
        pages: usize,
        heads: usize,
    },
}

#[derive(Debug, Clone)]
pub struct Dispatch {
    pub kernel: Kernel,
    /// For each of the kernel's parameters.
    pub words: Vec<Word>,
    /// For each of the kernel's buffers.
    pub resources: Vec<Resource>,
    pub rows: RowSet,
    /// It runs only if the slice has this many of those rows.
    pub counts: RangeInclusive<usize>,
    /// Whether it runs only if some segment has an adapter.
    pub is_for_adapters: bool,
    pub grid: Grid,
    /// Tells dispatches of one kernel apart in a profile.
    pub detail: String,
}

impl Dispatch {
    pub fn new(threads: usize, files: &[File], rows: RowSet, grid: Grid) -> Self {
        let (words, resources, detail, is_for_adapters) = Default::default();
        Self {
            kernel: Kernel::new(threads, files),
            words,
            resources,
            rows,
            counts: 1..=usize::MAX,
            is_for_adapters,
            grid,
            detail,
        }
    }

    /// Sets `parameters.<name>`.
    pub fn with(mut self, name: impl Into<Cow<'static, str>>, word: impl Into<Word>) -> Self {
        self.kernel.parameters.push(name.into());
        self.words.push(word.into());
        self
    }

    /// Sets `parameters.<name>` and `parameters.<name>_stride`.
    pub fn with_view(self, name: &'static str, view: View) -> Self {
        self.with(name, view).with(format!("{name}_stride"), view.stride)
    }

    pub fn with_count(mut self, name: &'static str, count: usize) -> Self {
        self.kernel.constants.push((name, Constant::Count(count)));
        self
    }

    pub fn with_flag(mut self, name: &'static str, flag: bool) -> Self {
        self.kernel.constants.push((name, Constant::Flag(flag)));
        self
    }

    /// Declares `name` as an array of `element`. A buffer may not be bound for reading and for writing at once, so all
    /// that any kernel writes is always writable.
    pub fn bind(mut self, name: &'static str, element: &'static str, resource: Resource) -> Self {
        let is_writable = !matches!(resource, Resource::Constants | Resource::Piece(_));
        self.kernel.buffers.push(Declaration { name, element, is_writable });
        self.resources.push(resource);
        self
    }

    /// Binds `scratch` and `constants`, and adds the functions that most kernels use.
    pub fn on_scratch(mut self) -> Self {
        self.kernel.files.splice(..0, [File::Functions, File::Step, File::Scratch]);
        self.bind("scratch", "u32", Resource::Scratch).bind("constants", "u32", Resource::Constants)
    }

    /// Its grid, if it runs in a slice of this shape.
    pub fn workgroups(&self, shape: &Shape) -> Option<[usize; 3]> {
        let count = if self.rows == RowSet::All { shape.rows } else { shape.picks };
        let runs = self.counts.contains(&count) && (shape.has_adapters || !self.is_for_adapters);
        runs.then(|| match self.grid {
            Grid::Fixed(workgroups) => workgroups,
            Grid::Rows { across, times } => [across, count * times, 1],
            Grid::Tiles { height, times, spare, across } => [(count * times).div_ceil(height) + spare, across, 1],
            Grid::HeadTiles { height, heads, across } => [count.div_ceil(height) * heads, across, 1],
            Grid::Segments { across } => [across, shape.segments, 1],
            Grid::Attention { tiles, pages, heads } => [shape.extents[tiles], heads, shape.extents[pages]],
        })
    }

    /// The buffers of the scratch that it reads or writes.
    pub fn buffers(&self) -> impl Iterator<Item = BufferId> {
        let named =
            self.words.iter().filter_map(|word| if let Word::Start(view) = word { Some(view.buffer) } else { None });
        named.chain(self.resources.iter().filter_map(|it| if let Resource::Buffer(id) = it { Some(*id) } else { None }))
    }
}
