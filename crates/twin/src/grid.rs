//! The value of one node: a row of f32 for each of its rows.

use rayon::prelude::{IndexedParallelIterator, ParallelIterator, ParallelSliceMut};

/// The fewest values that are worth a task of their own.
const TASK_VALUES: usize = 1 << 15;

#[derive(Debug, Clone, Default)]
pub struct Grid {
    width: usize,
    values: Vec<f32>,
}

impl Grid {
    pub fn zeros(rows: usize, width: usize) -> Self {
        Self { width, values: vec![0.0; rows * width] }
    }

    /// Each of `rows` gives `width` values.
    pub fn from_rows<Row: IntoIterator<Item = f32>>(width: usize, rows: impl IntoIterator<Item = Row>) -> Self {
        Self { width, values: rows.into_iter().flatten().collect() }
    }

    /// `value` is given a row and a column.
    pub fn from_fn(rows: usize, width: usize, value: impl Fn(usize, usize) -> f32 + Sync) -> Self {
        let mut values = vec![0.0; rows * width];
        let tasks = values.par_chunks_mut(width).with_min_len(TASK_VALUES.div_ceil(width));
        tasks.enumerate().for_each(|(row, values)| {
            values.iter_mut().enumerate().for_each(|(column, place)| *place = value(row, column));
        });
        Self { width, values }
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub fn height(&self) -> usize {
        self.rows().len()
    }

    pub fn values(&self) -> &[f32] {
        &self.values
    }

    pub fn rows(&self) -> impl ExactSizeIterator<Item = &[f32]> {
        self.values.chunks_exact(self.width.max(1))
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.width..][..self.width]
    }

    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[row * self.width..][..self.width]
    }

    pub fn select_rows(&self, rows: &[usize]) -> Self {
        Self::from_fn(rows.len(), self.width, |row, column| self.row(rows[row])[column])
    }

    pub fn map(&self, function: impl Fn(f32) -> f32 + Sync) -> Self {
        Self::from_fn(self.height(), self.width, |row, column| function(self.row(row)[column]))
    }

    /// Combines column by column. An `other` of width 1 meets every column.
    pub fn combine(&self, other: &Self, function: impl Fn(f32, f32) -> f32 + Sync) -> Self {
        Self::from_fn(self.height(), self.width, |row, column| {
            function(self.row(row)[column], other.row(row)[column.min(other.width - 1)])
        })
    }
}
