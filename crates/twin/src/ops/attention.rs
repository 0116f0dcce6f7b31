//! Attention and its cache: `attention.cu` and `spans.cuh`.
//!
//! Keys are cut at absolute positions into pages, and pages into spans. Each span has a running softmax of its own, and
//! spans are folded in order. A page or a span of which a query sees nothing changes none of its bits, so neighbouring
//! queries can go through their pages together.

use std::array;
use std::f32::consts::LOG2_E;
use std::ops::Range;

use half::bf16;
use rayon::prelude::{IntoParallelRefIterator, ParallelIterator};
use verbatim_program::{AttentionOrder, CacheSpec, PAGE_TOKENS, PageGroup, PageId, Segment};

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

/// One layer's keys and values.
pub struct Cache {
    spec: CacheSpec,
    group: PageGroup,
    /// The bits of bf16, as `[page][head][keys, values][position][column]`.
    stored: Vec<u16>,
}

#[derive(Clone, Copy)]
enum Plane {
    Keys,
    Values,
}

impl Cache {
    pub fn new(spec: CacheSpec, group: PageGroup, pages: usize) -> Self {
        Self { spec, group, stored: vec![0; pages * Self::page_elements(&spec)] }
    }

    pub fn page_elements(spec: &CacheSpec) -> usize {
        spec.heads * 2 * PAGE_TOKENS * spec.head_width
    }

    /// Does nothing unless the cache belongs to `group`.
    pub fn copy_page(&mut self, group: usize, from: PageId, to: PageId) {
        if group == self.spec.group {
            let [from, to] = [from, to].map(|page| self.offset(page, 0, Plane::Keys));
            self.stored.copy_within(from..from + Self::page_elements(&self.spec), to);
        }
    }

    fn offset(&self, page: PageId, head: usize, plane: Plane) -> usize {
        ((page as usize * self.spec.heads + head) * 2 + plane as usize) * PAGE_TOKENS * self.spec.head_width
    }

    /// A value that is not finite is stored as zero and makes its key NaN, so that it reaches only the rows that see it.
    pub fn store(&mut self, segments: &[Segment], keys: &Grid, values: &Grid) {
        let (group, width) = (self.spec.group, self.spec.head_width);
        let places = segments.iter().flat_map(|segment| {
            segment.positions().map(move |position| (segment.pages[group].page_of(position), position % PAGE_TOKENS))
        });
        for ((page, place), (keys, values)) in places.zip(keys.rows().zip(values.rows())) {
            for (column, (&key, &value)) in keys.iter().zip(values).enumerate() {
                let (key, value) = (bf16::from_f32(key), bf16::from_f32(value));
                let (key, value) = if value.is_finite() { (key, value) } else { (bf16::NAN, bf16::ZERO) };
                for (plane, element) in [(Plane::Keys, key), (Plane::Values, value)] {
                    let at = self.offset(page, column / width, plane) + place * width + column % width;
                    self.stored[at] = element.to_bits();
                }
            }
        }
    }

    /// One head's part of a page as the panels that it is multiplied in: keys by position, and values by column.
    fn panels(&self, page: PageId, head: usize) -> [Vec<Panel>; 2] {
        let width = self.spec.head_width;
        let element = |plane: Plane, place: usize, column: usize| {
            f32::from_bits(u32::from(self.stored[self.offset(page, head, plane) + place * width + column]) << 16)
        };
        [
            panels(&Grid::from_fn(PAGE_TOKENS, width, |place, column| element(Plane::Keys, place, column))),
            panels(&Grid::from_fn(width, PAGE_TOKENS, |column, place| element(Plane::Values, place, column))),
        ]
    }
}

/// One head of one row.
#[derive(Clone, Copy)]
struct Query {
    row: usize,
    first_column: usize,
    position: usize,
}

/// Queries of one segment that share a head of the cache, in order of position.
struct Task<'a> {
    segment: &'a Segment,
    head: usize,
    queries: Vec<Query>,
}

pub struct Attention<'a> {
    pub cache: &'a Cache,
    pub queries: &'a Grid,
    pub scale: f32,
    pub sinks: Option<&'a [f32]>,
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
                    queries.extend(columns.map(|first_column| Query { row, first_column, position }));
                }
                tasks.extend(queries.chunks(TASK_QUERIES).map(|run| Task { segment, head, queries: run.to_vec() }));
            }
            first_row += segment.tokens.len();
        }
        tasks
    }

    fn fold_spans(&self, Task { segment, head, queries }: &Task) -> Vec<Fold> {
        let Cache { spec: CacheSpec { head_width, group: table, .. }, group, .. } = *self.cache;
        let element =
            |index: usize, column: usize| self.queries.row(queries[index].row)[queries[index].first_column + column];
        let query_panels = panels(&Grid::from_fn(queries.len(), head_width, element));
        let pages = group.pages_for(queries[0].position..queries[queries.len() - 1].position + 1);
        let span_pages = self.order.span_keys / PAGE_TOKENS;
        let mut folds = vec![Fold { peak: NO_PEAK, mass: 0.0, sums: vec![0.0; head_width] }; queries.len()];
        for span in pages.start / span_pages..pages.end.div_ceil(span_pages) {
            let mut softmaxes = vec![Softmax::new(head_width, self.order.mass_lanes); queries.len()];
            for page in pages.start.max(span * span_pages)..pages.end.min((span + 1) * span_pages) {
                let first_key = page * PAGE_TOKENS;
                let [keys, values] = self.cache.panels(segment.pages[table].page_of(first_key), *head);
                let mut scores = Grid::zeros(queries.len(), PAGE_TOKENS);
                multiply_add(&mut scores, &query_panels, &keys);
                let weights =
                    queries.iter().zip(&mut softmaxes).zip(scores.rows()).map(|((query, softmax), scores)| {
                        let seen = group.first_visible(query.position)..query.position + 1;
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

fn panels(grid: &Grid) -> Vec<Panel> {
    product::panels(TensorCore::Bf16, grid)
}

/// Adds the product of vector `i` of `left` and vector `j` of `right` to column `j` of row `i`.
fn multiply_add(sums: &mut Grid, left: &[Panel], right: &[Panel]) {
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
