//! Sets of a value's columns.

use std::ops::Range;

use crate::{Partition, Vector};

/// Some columns, as ascending runs with gaps between them. A rank holds them side by side.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Columns(Vec<Range<usize>>);

impl Columns {
    pub fn new(runs: impl IntoIterator<Item = Range<usize>>) -> Self {
        let mut sorted: Vec<_> = runs.into_iter().collect();
        sorted.sort_by_key(|run| run.start);
        let mut joined: Vec<Range<usize>> = Vec::new();
        for run in sorted {
            match joined.last_mut() {
                Some(last) if run.start <= last.end => last.end = last.end.max(run.end),
                _ => joined.push(run),
            }
        }
        Self(joined)
    }

    pub fn run(run: Range<usize>) -> Self {
        Self::new(Some(run))
    }

    pub fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        self.0.iter().cloned()
    }

    pub fn count(&self) -> usize {
        self.runs().map(|run| run.len()).sum()
    }

    /// Where `wanted` lie among these columns when they are side by side, or `None` if some are missing.
    pub fn locate(&self, wanted: &Self) -> Option<Self> {
        let locate = |wanted: Range<usize>| {
            let index = self.runs().position(|run| run.start <= wanted.start && wanted.end <= run.end)?;
            let before: usize = self.runs().take(index).map(|run| run.len()).sum();
            let start = before + wanted.start - self.0[index].start;
            Some(start..start + wanted.len())
        };
        wanted.runs().map(locate).collect::<Option<Vec<_>>>().map(Self::new)
    }

    /// These columns' part of a weight that has `each` numbers for every column.
    pub fn select(&self, weight: &[f32], each: usize) -> Vector {
        self.runs().flat_map(|run| &weight[run.start * each..run.end * each]).copied().collect()
    }
}

/// Some columns for each rank. Ranks may have columns in common.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Cut(Vec<Columns>);

impl Cut {
    pub fn new(runs: impl Iterator<Item = Range<usize>>) -> Self {
        Self(runs.map(Columns::run).collect())
    }

    pub fn of(&self, rank: usize) -> &Columns {
        &self.0[rank]
    }

    pub fn union(&self, other: &Self) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(own, other)| Columns::new(own.runs().chain(other.runs()))).collect())
    }

    /// The cut in which each end of a run has gone through `change`.
    pub fn map(&self, change: impl Fn(usize) -> usize) -> Self {
        let changed = |columns: &Columns| Columns::new(columns.runs().map(|run| change(run.start)..change(run.end)));
        Self(self.0.iter().map(changed).collect())
    }

    pub fn contains(&self, other: &Self) -> bool {
        self.0.iter().zip(&other.0).all(|(own, other)| own.locate(other).is_some())
    }

    /// Whether no group of this many columns is divided.
    pub fn keeps_groups_of(&self, group: usize) -> bool {
        self.0
            .iter()
            .flat_map(Columns::runs)
            .all(|run| run.start.is_multiple_of(group) && run.end.is_multiple_of(group))
    }
}

impl From<&Partition> for Cut {
    fn from(partition: &Partition) -> Self {
        Self::new(partition.runs())
    }
}
