//! The kernels. Threads divide outputs, never sums.
//!
//! Their unsafe code rests on three facts: `Step::check` has passed; the buffers of one kernel do not overlap; and in
//! each parallel loop, whatever one task writes no other task touches.

pub mod attend;
pub mod conv;
mod experts;
mod math;
mod product;
pub mod quantise;
pub mod recur;
mod route;
mod rows;
pub mod sample;
pub mod tile;

use verbatim_program::{Program, RowSet, Segment, Value};

use self::product::Job;
use crate::faults::Fault;
use crate::isa::Vectors;
use crate::memory::{Grid, Region};
use crate::plan::{Buffer, Kernel};
use crate::pool::Pool;
use crate::state::State;

/// All that kernels know of the step being run.
pub struct Frame<'a> {
    pub vectors: Vectors,
    pub pool: &'a Pool,
    pub fault: Option<Fault>,
    pub program: &'a Program,
    pub tentative_limit: usize,
    pub buffers: &'a [Buffer],
    pub weights: &'a Region,
    pub scratch: &'a Region,
    pub state: &'a State,
    /// Each segment, after the index of its first row.
    pub segments: Vec<(usize, &'a Segment)>,
    /// For each row.
    pub tokens: Vec<u32>,
    pub positions: Vec<usize>,
    /// For each pick, its row.
    pub picked_rows: Vec<usize>,
}

impl Frame<'_> {
    pub fn run(&self, kernel: &Kernel) {
        match kernel {
            Kernel::Rows { rows, stages } => rows::run(self, stages, self.count(*rows)),
            Kernel::Products { rows, products } => {
                let job = |product| Job { product, rows: 0..self.count(*rows), sources: None };
                product::run(self, products.iter().map(job));
            }
            Kernel::Attend { attend, spans, output } => attend::run(self, attend, *spans, *output),
            Kernel::Conv { conv, by_tap, output } => conv::run(self, conv, by_tap, *output),
            Kernel::Recur { recur, output } => recur::run(self, recur, *output),
            Kernel::Experts { rows, mixture } => experts::run(self, mixture, self.count(*rows)),
        }
    }

    fn has(&self, fault: Fault) -> bool {
        self.fault == Some(fault)
    }

    fn count(&self, rows: RowSet) -> usize {
        if rows == RowSet::All { self.tokens.len() } else { self.picked_rows.len() }
    }

    fn grid(&self, value: Value) -> Grid<'_> {
        let Buffer { offset, shape } = self.buffers[value.0];
        Grid::new(self.scratch, offset, shape)
    }

    /// Calls `body` for each of `count` items, of which each moves about `floats` numbers. Work that is smaller than
    /// the cost of handing it to another core stays on this one.
    fn for_each(&self, count: usize, floats: usize, body: impl Fn(usize) + Sync) {
        const TASK_FLOATS: usize = 8192;
        let each = TASK_FLOATS.div_ceil(floats.max(1));
        self.pool.run(count.div_ceil(each), &|task| (task * each..count.min((task + 1) * each)).for_each(&body));
    }
}
