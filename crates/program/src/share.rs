//! What one rank's share of a program has that a whole program has not.

use std::ops::Range;
use std::sync::Arc;

use crate::{Experts, Matrix, Node, Program, Value};

/// Only [`Program::split`] adds these. They move copies of numbers, and change none.
#[derive(Debug, Clone)]
pub enum ShareOp {
    /// Every rank's input, side by side. Each rank's is its part of the `columns`.
    Gather { input: Value, columns: Partition },
    /// These runs of the input's columns, side by side.
    Take { input: Value, runs: Arc<[Range<usize>]> },
    /// [`Op::Embed`](crate::Op::Embed), where `table` has only the rows of this rank's `tokens`. The rank that has a
    /// row's token sends its embedding to the others.
    Embed { table: Matrix, tokens: Partition },
    /// [`Op::Experts`](crate::Op::Experts), where each expert's gate and up have only this rank's part of the `hidden`
    /// columns. The ranks gather each chosen expert's hidden row before they multiply it by their rows of its down.
    Experts { held: Experts, hidden: Partition },
}

impl ShareOp {
    pub(crate) fn inputs_mut(&mut self) -> Vec<&mut Value> {
        match self {
            Self::Gather { input, .. } | Self::Take { input, .. } => vec![input],
            Self::Embed { .. } => vec![],
            Self::Experts { held: Experts { input, routes, .. }, .. } => vec![input, routes],
        }
    }

    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Gather { .. } => "gather",
            Self::Take { .. } => "take",
            Self::Embed { .. } => "shared embed",
            Self::Experts { .. } => "shared experts",
        }
    }

    /// The most numbers that any rank sends for one row. It is 0 if the op makes no exchange.
    pub fn most_sent(&self) -> usize {
        match self {
            Self::Gather { columns, .. } => columns.largest(),
            Self::Take { .. } => 0,
            Self::Embed { table, .. } => table.columns(),
            Self::Experts { held, hidden } => held.active * hidden.largest(),
        }
    }
}

/// Items that are numbered from 0, dealt to the ranks in one run each, in order.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Partition {
    /// Where each rank's run ends.
    ends: Arc<[usize]>,
}

impl Partition {
    pub(crate) fn from_ends(ends: impl Iterator<Item = usize>) -> Self {
        Self { ends: ends.collect() }
    }

    /// As even as cuts at multiples of `unit` allow, or `None` if a rank would get nothing.
    pub(crate) fn even(items: usize, unit: usize, ranks: usize) -> Option<Self> {
        let units = items.div_ceil(unit);
        (units >= ranks).then(|| Self::from_ends((1..=ranks).map(|dealt| items.min(units * dealt / ranks * unit))))
    }

    pub fn ranks(&self) -> usize {
        self.ends.len()
    }

    pub fn items(&self) -> usize {
        self.ends[self.ranks() - 1]
    }

    pub fn of(&self, rank: usize) -> Range<usize> {
        rank.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[rank]
    }

    /// Each rank's run, in order.
    pub fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.ranks()).map(|rank| self.of(rank))
    }

    /// The rank that has `item`.
    pub fn owner(&self, item: usize) -> usize {
        self.ends.partition_point(|&end| end <= item)
    }

    /// The most items that one rank has.
    pub fn largest(&self) -> usize {
        self.runs().map(|run| run.len()).max().unwrap_or(0)
    }
}

/// Where a share came from.
#[derive(Debug, Clone)]
pub(crate) struct Origin {
    pub rank: usize,
    pub ranks: usize,
    pub whole: Arc<Program>,
    /// For each of the share's nodes, the node of `whole` of which it computes all or some, if it does.
    pub nodes: Vec<Option<Value>>,
}

impl Program {
    /// The rank whose share this is, or `None` for a whole program.
    pub fn rank(&self) -> Option<usize> {
        self.origin.as_ref().map(|origin| origin.rank)
    }

    /// How many ranks run the program that this is a share of, or 1 for a whole program.
    pub fn ranks(&self) -> usize {
        self.origin.as_ref().map_or(1, |origin| origin.ranks)
    }

    /// The node as it was before any split, with the program that it was in.
    pub(crate) fn unsplit(&self, value: Value) -> (&Self, &Node) {
        let original = self.origin.as_ref().and_then(|origin| Some((&*origin.whole, origin.nodes[value.0]?)));
        let (program, value) = original.unwrap_or((self, value));
        (program, program.node(value))
    }
}
