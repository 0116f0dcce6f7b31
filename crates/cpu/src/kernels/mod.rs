//! The kernels. Threads divide outputs, never sums.
//!
//! Their unsafe code rests on three facts: `Step::check` has passed; the buffers of one kernel do not overlap; and in
//! each parallel loop, whatever one task writes no other task touches.

pub mod adapters;
pub mod attend;
mod branches;
pub mod conv;
mod experts;
pub mod integer_sample;
mod math;
mod product;
pub mod quantise;
pub mod recur;
mod route;
mod rows;
pub mod sample;
mod select;
pub mod share;
mod sparse;
pub mod tile;
mod vision;

use std::sync::OnceLock;

use verbatim_program::{Result, RowSet, Segment, SuppliedRows, Value};

use self::adapters::PackedAdapter;
use self::product::Job;
use self::share::Link;
use crate::faults::Fault;
use crate::isa::{Vectors, vectorised};
use crate::memory::{Grid, Region};
use crate::panels::Panels;
use crate::plan::{Buffer, Kernel, Pass};
use crate::pool::Pool;
use crate::simd::LANES;
use crate::state::State;

/// All that kernels know of the step being run.
pub struct Frame<'a> {
    pub vectors: Vectors,
    pub pool: &'a Pool,
    pub fault: Option<Fault>,
    pub pass: &'a Pass,
    pub tentative_limit: usize,
    pub weights: &'a Region,
    pub scratch: &'a Region,
    pub state: &'a State,
    /// Present if the pass is a rank's share.
    pub link: Option<Link<'a>>,
    pub supplied: &'a SuppliedRows,
    /// Each segment, after the index of its first row.
    pub segments: Vec<(usize, &'a Segment)>,
    /// For each row.
    pub tokens: Vec<u32>,
    pub positions: Vec<usize>,
    /// For each row, if the pass reads what the step before carried.
    pub carried: Vec<&'a [f32]>,
    /// For each row, or empty if none has one.
    pub adapters: Vec<Option<&'a PackedAdapter>>,
    /// For each pick, its row.
    pub picked_rows: Vec<usize>,
}

impl Frame<'_> {
    /// Only an exchange with other ranks can fail.
    pub fn run(&self, kernel: &Kernel) -> Result<()> {
        match kernel {
            Kernel::Rows { rows, stages } => rows::run(self, stages, self.count(*rows)),
            Kernel::Products { rows, products } => {
                let job = |product| Job { product, rows: 0..self.count(*rows), sources: None };
                product::run(self, products.iter().map(job));
            }
            Kernel::Shrink { input, changes } => adapters::shrink(self, *input, changes),
            Kernel::Attend { attend, sight, spans, output } => attend::run(self, attend, *sight, *spans, *output),
            Kernel::Choose { choose, output } => sparse::choose::run(self, choose, *output),
            Kernel::AttendChosen { attend, output } => sparse::attend::run(self, attend, *output),
            Kernel::Gates { rows, gates, output } => branches::gates(self, gates, *output, self.count(*rows)),
            Kernel::Store { fresh, cache } => attend::Cache::new(self, *cache).store(fresh.map(|it| self.grid(it))),
            Kernel::SegmentConv { input, dynamic, base, output } => {
                conv::run_in_segments(self, [*input, *dynamic], base, *output);
            }
            Kernel::Conv { conv, by_tap, output } => conv::run(self, conv, by_tap, *output),
            Kernel::Recur { recur, output } => recur::run(self, recur, *output),
            Kernel::Experts { rows, mixture } => experts::run(self, mixture, self.count(*rows))?,
            Kernel::Share { rows, sharing, output } => {
                share::run(self, sharing, self.grid(*output), self.count(*rows))?
            }
        }
        Ok(())
    }

    fn link(&self) -> Link<'_> {
        self.link.expect("a share is loaded only with an exchange")
    }

    /// Writes the weights of one row of a matrix.
    fn decode(&self, matrix: &Panels, row: usize, weights: &mut [f32]) {
        // SAFETY: weights are written only while loading.
        let panel = unsafe { self.weights.bytes(matrix.offset_of(row / LANES), matrix.panel_bytes) };
        vectorised!(self.vectors, _v => matrix.decode(panel, row % LANES, weights));
    }

    fn segment_of(&self, row: usize) -> &Segment {
        self.segments[self.segments.partition_point(|&(first_row, _)| first_row <= row) - 1].1
    }

    fn has(&self, fault: Fault) -> bool {
        self.fault == Some(fault)
    }

    fn count(&self, rows: RowSet) -> usize {
        if rows == RowSet::All { self.tokens.len() } else { self.picked_rows.len() }
    }

    fn grid(&self, value: Value) -> Grid<'_> {
        let Buffer { offset, shape } = self.pass.buffers[value.0];
        Grid::new(self.scratch, offset, shape)
    }

    /// Calls `body` for each of `count` items, of which each moves about `floats` numbers. Work that is smaller than
    /// the cost of handing it to another core stays on this one.
    fn for_each(&self, count: usize, floats: usize, body: impl Fn(usize) + Sync) {
        const TASK_FLOATS: usize = 2048;
        let each = TASK_FLOATS.div_ceil(floats.max(1));
        self.pool.run(count.div_ceil(each), &|task| (task * each..count.min((task + 1) * each)).for_each(&body));
    }

    /// As [`for_each`](Self::for_each), and returns what `body` gave, in order.
    fn map<T: Send + Sync>(&self, count: usize, floats: usize, body: impl Fn(usize) -> T + Sync) -> Vec<T> {
        let results: Vec<_> = (0..count).map(|_| OnceLock::new()).collect();
        self.for_each(count, floats, |index| _ = results[index].set(body(index)));
        results.into_iter().filter_map(OnceLock::into_inner).collect()
    }
}
