//! Sparse attention's pool and indexer: `pool` in `rowwise.cuh`, and `indexer.cu`.

use std::cmp::Reverse;

use rayon::prelude::{IndexedParallelIterator, IntoParallelIterator, ParallelIterator};
use verbatim_program::{Segment, Selection};

use super::attention::{multiply_add, panels};
use super::cache::{Cache, Plane, rows_of};
use crate::grid::Grid;
use crate::maths::{chain_sum, exponential, largest, ordered, tree_sum};

pub fn pool(cache: &Cache, offsets: &[f32], segments: &[Segment]) -> Grid {
    let (rows, width) = (rows_of(segments), cache.spec.head_width);
    let window = offsets.len() / width;
    Grid::from_fn(rows.len(), width, |row, column| {
        let (segment, own) = rows[row];
        let positions = (own + 1).saturating_sub(window)..own + 1;
        let element = |plane: Plane, position: usize| cache.element(segment, position, plane, column);
        let offset = |position: usize| offsets[(position + window - 1 - own) * width + column];
        let logits: Vec<f32> =
            positions.clone().map(|position| element(Plane::Keys, position) + offset(position)).collect();
        let peak = largest(&logits);
        let weights = logits.iter().map(|logit| exponential(logit - peak));
        let add = |sum: f32, (weight, position): (f32, usize)| weight.mul_add(element(Plane::Values, position), sum);
        weights.clone().zip(positions).fold(0.0, add) / chain_sum(weights)
    })
}

pub struct Indexer<'a> {
    pub cache: &'a Cache,
    pub queries: &'a Grid,
    pub weights: Option<&'a Grid>,
    pub selection: Selection,
    /// The chains that heads are dealt to, in pairs.
    pub lanes: usize,
}

impl Indexer<'_> {
    pub fn run(&self, segments: &[Segment]) -> Grid {
        let choose = |(row, (segment, position)): (usize, (&Segment, usize))| {
            let mut blocks: Vec<usize> = (0..self.selection.finished(position)).collect();
            if blocks.len() > self.selection.budget {
                let ranks = self.ranks(row, segment, blocks.len());
                blocks.sort_by_key(|&block| Reverse(ranks[block]));
                blocks.truncate(self.selection.budget);
                blocks.sort_unstable();
            }
            blocks.resize(self.selection.budget, 0);
            blocks.into_iter().map(|block| block as f32).collect()
        };
        let rows: Vec<Vec<f32>> = rows_of(segments).into_par_iter().enumerate().map(choose).collect();
        Grid::from_rows(self.selection.budget, rows)
    }

    /// For each of the first `blocks` blocks, an integer with the order of its score.
    fn ranks(&self, row: usize, segment: &Segment, blocks: usize) -> Vec<u32> {
        let width = self.cache.spec.head_width;
        let key = |block: usize, column: usize| {
            self.cache.element(segment, block * self.selection.block, Plane::Keys, column)
        };
        let queries = Grid::from_rows(width, [self.queries.row(row).iter().copied()]);
        let mut products = Grid::zeros(blocks, queries.height());
        multiply_add(&mut products, &panels(&Grid::from_fn(blocks, width, key)), &panels(&queries));
        let rank = |products: &[f32]| {
            let mut chains = vec![0.0; self.lanes];
            for (head, &product) in products.iter().enumerate() {
                let weight = self.weights.map_or(1.0, |weights| weights.row(row)[head]);
                let chain = &mut chains[head / 2 % self.lanes];
                *chain = weight.mul_add(if product < 0.0 { 0.0 } else { product }, *chain);
            }
            ordered(tree_sum(&chains))
        };
        products.rows().map(rank).collect()
    }
}
