//! The stages of `rowwise.wgsl`, and the dispatch that runs several.

use std::fmt::Write;

use verbatim_program::{CacheSpec, RowSet};

use super::formula::Formula;
use crate::kernel::File;
use crate::layout::state::planes;
use crate::plan::{BufferId, Dispatch, Grid, Resource, View, Word};

/// Rows up to this wide take small workgroups.
const NARROW_WIDTH: usize = 512;
/// The fewest columns in a workgroup: whole groups of every format.
const FEWEST_COLUMNS: usize = 256;
/// Up to this many rows, a GPU has workgroups to spare.
const FEW_ROWS: usize = 32;

/// `times` rows for each of a set's: a mixture has one for each choice of an expert.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rows {
    pub set: RowSet,
    pub times: usize,
}

impl From<RowSet> for Rows {
    fn from(set: RowSet) -> Self {
        Self { set, times: 1 }
    }
}

/// A formula for each column of each row, and where its values go.
pub struct Stage {
    pub rows: Rows,
    pub width: usize,
    pub value: Formula,
    pub norm: Option<Norm>,
    pub floats: Option<View>,
    /// Whether the floats go to the rows that the step carries.
    pub is_carried: bool,
    /// With the columns in a group of the weights that will multiply them.
    pub blocks: Option<(View, usize)>,
    pub cache: Option<CachePlane>,
}

pub struct Norm {
    pub input: Formula,
    pub group: usize,
    /// `None` sums the groups, and not their squares.
    pub epsilon: Option<f32>,
    /// Where to store the input, which is as wide as the stage.
    pub stored: Option<View>,
}

#[derive(Clone, Copy)]
pub struct CachePlane {
    /// The index of a part of the state, and of the table of its pages.
    pub part: usize,
    pub pages: usize,
    pub holds_values: bool,
    pub spec: CacheSpec,
}

impl Stage {
    pub fn new(rows: impl Into<Rows>, width: usize, value: Formula) -> Self {
        Self { rows: rows.into(), width, value, norm: None, floats: None, is_carried: false, blocks: None, cache: None }
    }

    /// Whether one dispatch can run this after `earlier`.
    pub fn can_join(&self, earlier: &Self) -> bool {
        let reads =
            |buffer: BufferId| self.value.reads(buffer) || self.norm.iter().any(|norm| norm.input.reads(buffer));
        let written = [earlier.floats, earlier.norm.as_ref().and_then(|norm| norm.stored)];
        let has_other_cache = self.cache.zip(earlier.cache).is_some_and(|(own, other)| own.part != other.part);
        self.rows == earlier.rows && !has_other_cache && !written.into_iter().flatten().any(|view| reads(view.buffer))
    }

    fn has_wide_norm(&self) -> bool {
        self.norm.as_ref().is_some_and(|norm| norm.group > FEWEST_COLUMNS)
    }

    /// The fields of `Stage` in WGSL.
    fn record(&self, first_workgroup: usize, columns: usize) -> [(&'static str, Word); 17] {
        let (norm, cache) = (self.norm.as_ref(), self.cache);
        [
            ("first_workgroup", first_workgroup.into()),
            ("columns", columns.into()),
            ("width", self.width.into()),
            ("stride", super::stride_of(self.width).into()),
            ("floats", if self.is_carried { Word::Number(0) } else { self.floats.into() }),
            ("is_carried", self.is_carried.into()),
            ("norm_group", norm.map_or(0, |norm| norm.group).into()),
            ("epsilon", norm.and_then(|norm| norm.epsilon).into()),
            ("norm_input", norm.and_then(|norm| norm.stored).into()),
            ("blocks", self.blocks.map(|(view, _)| view).into()),
            ("blocks_stride", self.blocks.map(|(view, _)| view.stride).into()),
            ("group", self.blocks.map(|(_, group)| group).into()),
            ("plane", cache.map(|cache| cache.holds_values).into()),
            ("pages", cache.map(|cache| cache.pages).into()),
            ("head_width", cache.map(|cache| cache.spec.head_width).into()),
            ("planes", cache.map(|cache| planes(&cache.spec)).into()),
            ("key_stride", cache.map(|cache| cache.spec.kind.stride()).into()),
        ]
    }
}

/// The stages have the same rows, and none reads another.
///
/// Each workgroup repeats the sums of a wide norm, so with many rows it pays to have fewer workgroups.
pub fn dispatches(stages: &[Stage]) -> Vec<Dispatch> {
    let threads =
        if stages.iter().all(|stage| stage.width <= NARROW_WIDTH) { FEWEST_COLUMNS / 4 } else { FEWEST_COLUMNS };
    let spread = dispatch(stages, threads, FEWEST_COLUMNS);
    if 4 * threads == FEWEST_COLUMNS || !stages.iter().any(Stage::has_wide_norm) {
        return vec![spread];
    }
    let gathered = dispatch(stages, threads, 4 * threads);
    vec![Dispatch { counts: 1..=FEW_ROWS, ..spread }, Dispatch { counts: FEW_ROWS + 1..=usize::MAX, ..gathered }]
}

fn dispatch(stages: &[Stage], threads: usize, wide_norm_columns: usize) -> Dispatch {
    let mut writer = Writer::default();
    let mut workgroups = 0;
    for (index, stage) in stages.iter().enumerate() {
        let columns = if stage.has_wide_norm() { wide_norm_columns } else { FEWEST_COLUMNS };
        writer.add(index, stage, &stage.record(workgroups, columns));
        workgroups += stage.width.div_ceil(columns);
    }
    let Rows { set, times } = stages[0].rows;
    let cache = stages.iter().find_map(|stage| stage.cache);
    let files = [File::Activations, File::Cache, File::Leaves, File::Rowwise];
    let mut dispatch = Dispatch::new(threads, &files, set, Grid::Rows { across: workgroups, times })
        .on_scratch()
        .with_flag("HAS_NORM", stages.iter().any(|stage| stage.norm.is_some()))
        .with_flag("HAS_BLOCKS", stages.iter().any(|stage| stage.blocks.is_some()))
        .with_flag("HAS_CACHE", cache.is_some());
    dispatch.kernel.generated = writer.functions();
    match cache {
        Some(cache) => dispatch = dispatch.bind("cache", "u32", Resource::State(cache.part)),
        None => dispatch.kernel.generated += "var<private> cache: array<u32, 1>;\n",
    }
    dispatch.detail = stages.iter().map(describe).collect::<Vec<_>>().join(", ");
    writer
        .words
        .into_iter()
        .enumerate()
        .fold(dispatch, |dispatch, (index, word)| dispatch.with(format!("word_{index}"), word))
}

fn describe(stage: &Stage) -> String {
    let root = if let Formula::Call(function, _) = stage.value { function } else { "copy" };
    format!("{}{root} {}", if stage.norm.is_some() { "norm " } else { "" }, stage.width)
}

/// Writes the four functions that `rowwise.wgsl` calls. Every number becomes a parameter, so that stages which differ only
/// in sizes and places share a kernel.
#[derive(Default)]
struct Writer {
    words: Vec<Word>,
    fields: String,
    /// The bodies of the functions.
    index: String,
    record: String,
    value: String,
    norm_input: String,
}

impl Writer {
    fn add(&mut self, index: usize, stage: &Stage, record: &[(&'static str, Word)]) {
        let mut parameter = |word: &Word| {
            self.words.push(word.clone());
            format!("parameters.word_{}", self.words.len() - 1)
        };
        let fields: Vec<String> = record.iter().map(|(_, word)| parameter(word)).collect();
        let value = stage.value.write(["row", "column"], &mut parameter);
        let norm_input = stage.norm.as_ref().map(|norm| norm.input.write(["row", "column"], &mut parameter));
        // The first stage comes last, and needs no test. So does the first that has a norm.
        let prepend = |body: &mut String, condition: &str, result: &str| match body.is_empty() {
            true => _ = writeln!(body, "    return {result};"),
            false => body.insert_str(0, &format!("    if {condition} {{ return {result}; }}\n")),
        };
        let is_this = format!("index == {index}u");
        prepend(&mut self.index, &format!("workgroup >= {}", fields[0]), &format!("{index}u"));
        prepend(&mut self.record, &is_this, &format!("Stage({})", fields.join(", ")));
        prepend(&mut self.value, &is_this, &value);
        if let Some(norm_input) = norm_input {
            prepend(&mut self.norm_input, &is_this, &norm_input);
        }
        self.fields = record.iter().map(|(name, _)| format!("{name}: u32, ")).collect();
    }

    fn functions(&self) -> String {
        let Self { fields, index, record, value, .. } = self;
        let norm_input = if self.norm_input.is_empty() { "    return zero();\n" } else { &self.norm_input };
        format!(
            "struct Stage {{ {fields}}}\n\
             fn stage_index(workgroup: u32) -> u32 {{\n{index}}}\n\
             fn stage_at(index: u32) -> Stage {{\n{record}}}\n\
             fn value_at(index: u32, row: u32, column: u32) -> f32 {{\n{value}}}\n\
             fn norm_input_at(index: u32, row: u32, column: u32) -> f32 {{\n{norm_input}}}\n"
        )
    }
}
