//! The least that a step must read and compute, from which its share of the device's limits follows.

use std::collections::HashSet;
use std::ops::Range;

use verbatim_program::{CacheId, CacheKind, Matrix, Node, Op, Program, RowSet, SparseOp};

#[derive(Debug, Clone, Copy, Default)]
pub struct Work {
    pub bytes: f64,
    pub operations: f64,
}

impl Work {
    /// Of a step in which each of `streams` has rows at `positions` and `picks` picks. Weights count once, and of a
    /// mixture only one row's experts; folded state, `slot_bytes` a stream, is read and written.
    pub fn of_step(
        program: &Program,
        slot_bytes: usize,
        streams: usize,
        positions: Range<usize>,
        picks: usize,
    ) -> Self {
        let picked = program.nodes().iter().filter(|node| node.rows == RowSet::Picked);
        let picked: HashSet<&Matrix> = picked.flat_map(|node| node.op.matrices()).collect();
        let rows = |matrix: &Matrix| if picked.contains(matrix) { picks } else { positions.len() };
        let weights = program.sum_over_active(|matrix| matrix.stored_bytes() * rows(matrix).min(1));
        let (mut state, mut products) =
            (2 * slot_bytes, program.sum_over_active(|matrix| matrix.parameters() * rows(matrix)));
        for reading in program.nodes().iter().filter_map(|node| CacheReading::of(program, node, positions.clone())) {
            let cache = program.caches()[reading.cache.0];
            let planes = if cache.kind == CacheKind::Pairs { 2 } else { 1 };
            state += reading.entries * cache.heads * cache.head_width * planes * size_of::<u16>();
            products += reading.products;
        }
        Self { bytes: (weights + streams * state) as f64, operations: 2.0 * streams as f64 * products as f64 }
    }
}

/// What one node does with a cache, for one stream's rows.
struct CacheReading {
    cache: CacheId,
    /// Rows may choose the same keys, so only one row's choice counts.
    entries: usize,
    products: usize,
}

impl CacheReading {
    fn of(program: &Program, node: &Node, positions: Range<usize>) -> Option<Self> {
        let over_rows = |keys: &dyn Fn(usize) -> usize| positions.clone().map(keys).sum::<usize>();
        let last = positions.clone().next_back()?;
        if let Op::Attend(attend) = &node.op {
            let group = program.page_groups()[program.caches()[attend.cache.0].group];
            let products = 2 * node.width * over_rows(&|at| at + 1 - group.first_visible(at));
            return Some(Self {
                cache: attend.cache,
                entries: positions.end - group.first_visible(positions.start),
                products,
            });
        }
        let Op::Sparse(op) = &node.op else { return None };
        match op {
            SparseOp::Choose(choose) => {
                // A row that has no choice needs no scores.
                let scored = |at: usize| {
                    if at < choose.selection.first_sparse_position() { 0 } else { choose.selection.finished(at) }
                };
                let products = program.node(choose.query).width * over_rows(&scored);
                Some(Self { cache: choose.cache, entries: scored(last), products })
            }
            SparseOp::Attend(attend) => {
                let products = 2 * node.width * over_rows(&|at| attend.selection.keys(at));
                Some(Self { cache: attend.cache, entries: attend.selection.keys(last), products })
            }
            SparseOp::Keep(_) | SparseOp::Pool(_) => None,
        }
    }
}

impl std::iter::Sum for Work {
    fn sum<I: Iterator<Item = Self>>(steps: I) -> Self {
        steps.fold(Self::default(), |sum, step| Self {
            bytes: sum.bytes + step.bytes,
            operations: sum.operations + step.operations,
        })
    }
}

#[cfg(test)]
mod tests {
    use verbatim_program::{Builder, FloatType, Matrix};

    use super::Work;

    #[test]
    fn the_head_counts_only_for_picked_rows() {
        let matrix = |rows: usize| Matrix::from_values("w", [rows, 8], FloatType::Bf16, &vec![0.0; rows * 8]).unwrap();
        let mut builder = Builder::new();
        let embedded = builder.embed(matrix(100));
        let projected = builder.linear(embedded, matrix(8), None);
        let (attended, _) = builder.attend([projected; 3], 8, None, 1.0);
        let logits = builder.linear(attended, matrix(100), None);
        let work = Work::of_step(&builder.finish(logits).unwrap(), 0, 1, 0..3, 1);
        assert_eq!(work.bytes, f64::from(2 * (64 + 800) + 3 * 32));
        assert_eq!(work.operations, f64::from(2 * (3 * 64 + 800 + 16 * (1 + 2 + 3))));
    }
}
