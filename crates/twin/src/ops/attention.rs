//! Attention: `attention.cu`, `gather.cuh` and `spans.cuh`.
//!
//! Keys are cut at absolute positions into pages, and pages into spans. Each span has a running softmax of its own, and
//! spans are folded in order. A page or a span of which a query sees nothing changes none of its bits, so neighbouring
//! queries can go through their pages together. Keys that an indexer chose are numbered from 0, and those numbers stand for
//! their positions.

use std::array;
use std::f32::consts::LOG2_E;
use std::ops::Range;

use rayon::prelude::{IntoParallelRefIterator, ParallelIterator};
use verbatim_program::{AttentionOrder, CacheSpec, LastKey, PAGE_TOKENS, Segment, Selection};

use super::cache::{Cache, Plane};
use super::product;
use crate::grid::Grid;
use crate::hardware::panel::{self, LANES, Panel};
use crate::hardware::special::ex2;
use crate::hardware::tensor_core::TensorCore;
use crate::maths::{chain_sum, largest, tree_sum};

/// The peak of no scores.
const NO_PEAK: f32 = -1e30;
/// Queries in one task: enough to make up for packing each page again. It changes no bit.
const TASK_QUERIES: usize = 4 * LANES;

/// One head of one row.
#[derive(Clone, Copy)]
struct Query {
    row: usize,
    first_column: usize,
    position: usize,
    /// The first later position that it does not see.
    end_of_sight: usize,
}

/// Queries of one segment that share a head of the cache, in order of position.
struct Task<'a> {
    segment: &'a Segment,
    head: usize,
    queries: Vec<Query>,
    /// The positions of their keys, if those were chosen. The queries are then of one row.
    chosen: Option<Vec<usize>>,
}

/// The blocks of keys that an indexer chose for each row, and how many of the first keys are hidden.
#[derive(Clone, Copy)]
pub struct Chosen<'a> {
    pub selection: Selection,
    pub blocks: &'a Grid,
    pub hidden: usize,
}

pub struct Attention<'a> {
    pub cache: &'a Cache,
    pub queries: &'a Grid,
    pub scale: f32,
    pub sinks: Option<&'a [f32]>,
    pub chosen: Option<Chosen<'a>>,
    pub last_key: LastKey,
    /// Its tiles are pages.
    pub order: AttentionOrder,
}

impl Attention<'_> {
    pub fn run(&self, segments: &[Segment]) -> Grid {
        let tasks = self.tasks(segments);
        let folds: Vec<_> = tasks.par_iter().map(|task| self.fold_spans(task)).collect();
        let mut output = Grid::zeros(self.queries.height(), self.queries.width());
        for (query, fold) in tasks.iter().flat_map(|task| &task.queries).zip(folds.iter().flatten()) {
            let sink = self.sinks.map(|sinks| sinks[query.first_column / self.cache.spec.head_width]);
            let mass = sink.map_or(fold.mass, |sink| fold.mass + ex2(sink * LOG2_E - fold.peak));
            for (result, sum) in output.row_mut(query.row)[query.first_column..].iter_mut().zip(&fold.sums) {
                *result = sum.mul_add(1.0 / mass, 0.0);
            }
        }
        output
    }

    fn tasks<'a>(&self, segments: &'a [Segment]) -> Vec<Task<'a>> {
        let CacheSpec { heads, head_width, .. } = self.cache.spec;
        let sharing_columns = self.queries.width() / heads;
        let (mut tasks, mut first_row) = (Vec::new(), 0);
        for segment in segments {
            for head in 0..heads {
                let mut queries = Vec::new();
                for (row, position) in (first_row..).zip(segment.positions()) {
                    let columns = (head * sharing_columns..(head + 1) * sharing_columns).step_by(head_width);
                    let queries_at = |position| {
                        let end_of_sight = self.last_key.end_of_sight(segment, position);
                        columns.map(move |first_column| Query { row, first_column, position, end_of_sight })
                    };
                    let Some(Chosen { selection, blocks, .. }) = self.chosen else {
                        queries.extend(queries_at(position));
                        continue;
                    };
                    let chosen: Vec<usize> = selection.positions(position, blocks.row(row)).collect();
                    tasks.push(Task {
                        segment,
                        head,
                        queries: queries_at(chosen.len() - 1).collect(),
                        chosen: Some(chosen),
                    });
                }
                let task = |run: &[Query]| Task { segment, head, queries: run.to_vec(), chosen: None };
                tasks.extend(queries.chunks(TASK_QUERIES).map(task));
            }
            first_row += segment.tokens.len();
        }
        tasks
    }

    /// A tile of a task's keys as the panels that it is multiplied in: keys by position, and values by column.
    fn tile(&self, task: &Task, first_key: usize) -> [Vec<Panel>; 2] {
        let width = self.cache.spec.head_width;
        let position_of = |key: usize| task.chosen.as_ref().map_or(Some(key), |chosen| chosen.get(key).copied());
        let element = |plane: Plane, place: usize, column: usize| {
            let stored = |position| self.cache.element(task.segment, position, plane, task.head * width + column);
            position_of(first_key + place).map_or(0.0, stored)
        };
        [
            panels(&Grid::from_fn(PAGE_TOKENS, width, |place, column| element(Plane::Keys, place, column))),
            panels(&Grid::from_fn(width, PAGE_TOKENS, |column, place| element(Plane::Values, place, column))),
        ]
    }

    fn fold_spans(&self, task: &Task) -> Vec<Fold> {
        let Cache { spec: CacheSpec { head_width, .. }, group, .. } = *self.cache;
        let (queries, hidden) = (&task.queries, self.chosen.map_or(0, |chosen| chosen.hidden));
        let element =
            |index: usize, column: usize| self.queries.row(queries[index].row)[queries[index].first_column + column];
        let query_panels = panels(&Grid::from_fn(queries.len(), head_width, element));
        let pages = group.pages_for(queries[0].position..queries[queries.len() - 1].end_of_sight);
        let span_pages = self.order.span_keys / PAGE_TOKENS;
        let mut folds = vec![Fold { peak: NO_PEAK, mass: 0.0, sums: vec![0.0; head_width] }; queries.len()];
        for span in pages.start / span_pages..pages.end.div_ceil(span_pages) {
            let mut softmaxes = vec![Softmax::new(head_width, self.order.mass_lanes); queries.len()];
            for page in pages.start.max(span * span_pages)..pages.end.min((span + 1) * span_pages) {
                let first_key = page * PAGE_TOKENS;
                let [keys, values] = self.tile(task, first_key);
                let mut scores = Grid::zeros(queries.len(), PAGE_TOKENS);
                multiply_add(&mut scores, &query_panels, &keys);
                let weights =
                    queries.iter().zip(&mut softmaxes).zip(scores.rows()).map(|((query, softmax), scores)| {
                        let seen = group.first_visible(query.position).max(hidden)..query.end_of_sight;
                        softmax.admit(masked(scores, first_key, &seen), self.scale * LOG2_E)
                    });
                let weights = panels(&Grid::from_rows(PAGE_TOKENS, weights));
                let mut sums = Grid::from_fn(queries.len(), head_width, |index, column| softmaxes[index].sums[column]);
                multiply_add(&mut sums, &weights, &values);
                softmaxes.iter_mut().zip(sums.rows()).for_each(|(softmax, sums)| softmax.sums.copy_from_slice(sums));
            }
            folds.iter_mut().zip(&softmaxes).for_each(|(fold, span)| fold.admit(span));
        }
        folds
    }
}

pub fn panels(grid: &Grid) -> Vec<Panel> {
    product::panels(TensorCore::Bf16, grid)
}

/// Adds the product of vector `i` of `left` and vector `j` of `right` to column `j` of row `i`.
pub fn multiply_add(sums: &mut Grid, left: &[Panel], right: &[Panel]) {
    for (left, first_row) in left.iter().zip((0..).step_by(LANES)) {
        let rows = first_row..sums.height().min(first_row + LANES);
        for (right, first_column) in right.iter().zip((0..).step_by(LANES)) {
            let columns = first_column..sums.width().min(first_column + LANES);
            let mut block = [[0.0; LANES]; LANES];
            for (lanes, row) in block.iter_mut().zip(rows.clone()) {
                lanes[..columns.len()].copy_from_slice(&sums.row(row)[columns.clone()]);
            }
            panel::multiply_add(TensorCore::Bf16, &mut block[..rows.len()], left, right);
            for (lanes, row) in block.iter().zip(rows.clone()) {
                sums.row_mut(row)[columns.clone()].copy_from_slice(&lanes[..columns.len()]);
            }
        }
    }
}

fn masked(scores: &[f32], first_key: usize, seen: &Range<usize>) -> [f32; PAGE_TOKENS] {
    array::from_fn(|key| if seen.contains(&(first_key + key)) { scores[key] } else { f32::NEG_INFINITY })
}

/// One query's running softmax over one span. Peaks are in units of log2.
#[derive(Clone)]
struct Softmax {
    peak: f32,
    /// Of each lane. Lanes take turns at pairs of keys.
    masses: Vec<f32>,
    /// The weighted values.
    sums: Vec<f32>,
}

impl Softmax {
    fn new(head_width: usize, lanes: usize) -> Self {
        Self { peak: NO_PEAK, masses: vec![0.0; lanes], sums: vec![0.0; head_width] }
    }

    /// Turns a page's scores into weights, and rescales what came before to their peak.
    fn admit(&mut self, scores: [f32; PAGE_TOKENS], scale: f32) -> [f32; PAGE_TOKENS] {
        let peak = self.peak.max(largest(&scores) * scale);
        let (shrink, weights) = (ex2(self.peak - peak), scores.map(|score| ex2(score.mul_add(scale, -peak))));
        let lanes = self.masses.len();
        let chain = |first: usize| chain_sum(weights[first..].iter().copied().step_by(2 * lanes));
        for (lane, mass) in self.masses.iter_mut().enumerate() {
            *mass = mass.mul_add(shrink, chain(2 * lane) + chain(2 * lane + 1));
        }
        self.sums.iter_mut().for_each(|sum| *sum *= shrink);
        self.peak = peak;
        weights
    }
}

/// One query's spans so far.
#[derive(Clone)]
struct Fold {
    peak: f32,
    mass: f32,
    sums: Vec<f32>,
}

impl Fold {
    fn admit(&mut self, span: &Softmax) {
        let peak = self.peak.max(span.peak);
        let (old_weight, new_weight) = (ex2(self.peak - peak), ex2(span.peak - peak));
        let blend = |folded: f32, new: f32| new.mul_add(new_weight, folded * old_weight);
        (self.peak, self.mass) = (peak, blend(self.mass, tree_sum(&span.masses)));
        self.sums.iter_mut().zip(&span.sums).for_each(|(folded, &new)| *folded = blend(*folded, new));
    }
}
