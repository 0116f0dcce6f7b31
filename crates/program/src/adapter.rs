//! Low-rank adapters (LoRA): changes to a program's products that differ from one segment to the next.
//!
//! For a row whose [`Segment::adapter`](crate::Segment::adapter) has a [`LowRank`] for the weight of an
//! [`Op::Linear`], that op gives `weight * x + bias + up * (down * x)`. Every other row has the bits that it has in a
//! program without adapters. [`AdapterOrder`] says how the sums are made.

use std::collections::BTreeMap;

use crate::matrix::Cut;
use crate::{Error, Matrix, Op, Program, Result, Segment, Step};

/// The most adapters that an executor holds at once.
pub const MAX_ADAPTERS: usize = 32;
pub const MAX_ADAPTER_RANK: usize = 256;

/// The place of a loaded adapter, below [`MAX_ADAPTERS`].
pub type AdapterId = u32;

/// The change `up * down` to one weight. Both are floats, and any scale is part of `up`.
#[derive(Debug, Clone)]
pub struct LowRank {
    /// `[rank, inputs]`.
    pub down: Matrix,
    /// `[outputs, rank]`.
    pub up: Matrix,
}

/// Changes to some weights, by their [names](Matrix::name). So one adapter fits any weights of one structure, and any
/// rank's share of them.
#[derive(Debug, Clone, Default)]
pub struct Adapter {
    changes: BTreeMap<String, LowRank>,
}

/// How the sums of an adapter's two products are made.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AdapterOrder {
    /// Each is one chain, as any product of float weights. Their result is added after the bias.
    Added,
    /// `down` is summed in this many parts, which are cut as a [`SplitRule`](crate::SplitRule) cuts. The steps of `up`
    /// then go on from the first part of the op's own sum, once that has its scale and its bias.
    Continued { down_parts: usize },
}

impl LowRank {
    pub fn rank(&self) -> usize {
        self.down.rows()
    }
}

impl Adapter {
    /// Adds the change to the whole weight of this name.
    pub fn insert(&mut self, name: &str, change: LowRank) -> Result<()> {
        let rank = change.rank();
        if rank > MAX_ADAPTER_RANK {
            return Err(Error::Unsupported(format!(
                "an adapter of rank {rank} for {name} (the most is {MAX_ADAPTER_RANK})"
            )));
        }
        if change.up.columns() != rank {
            return Err(Error::InvalidProgram(format!("{:?} does not follow {:?}", change.up, change.down)));
        }
        self.changes.insert(name.to_owned(), change);
        Ok(())
    }

    pub fn changes(&self) -> impl Iterator<Item = (&str, &LowRank)> {
        self.changes.iter().map(|(name, change)| (name.as_str(), change))
    }

    /// The change to `weight`. If that is some rows or columns of a whole weight, the change is cut likewise.
    pub fn change_of(&self, weight: &Matrix) -> Result<Option<LowRank>> {
        let Some((whole, cut)) = weight.origin() else {
            let Some(change) = self.changes.get(weight.name()) else { return Ok(None) };
            let shape = [change.up.rows(), change.down.columns()];
            if shape != [weight.rows(), weight.columns()] {
                return Err(Error::InvalidProgram(format!(
                    "the adapter's change to {weight:?} has the shape {shape:?}"
                )));
            }
            return Ok(Some(change.clone()));
        };
        let Some(LowRank { down, up }) = self.change_of(whole)? else { return Ok(None) };
        Ok(Some(match cut {
            Cut::Rows(runs) => LowRank { down, up: up.select_rows(runs.iter().cloned())? },
            &Cut::Every { step, first } => LowRank { down, up: up.select_every(step, first)? },
            Cut::Columns(runs) => LowRank { down: down.select_column_runs(runs.iter().cloned())?, up },
        }))
    }
}

impl Program {
    /// The same program, for an executor that can take adapters. A step that uses none has the same bits and launches.
    #[must_use]
    pub fn with_adapters(self) -> Self {
        Self { takes_adapters: true, ..self }
    }

    /// Only a target's pass does, and never its draft pass.
    pub fn takes_adapters(&self) -> bool {
        self.takes_adapters
    }

    /// All that an adapter can change: the weight of each [`Op::Linear`] whose inputs are in the checkpoint's order.
    pub fn adaptable_weights(&self) -> impl Iterator<Item = &Matrix> {
        self.nodes.iter().filter_map(|node| match &node.op {
            Op::Linear { input, weight, .. } if !matches!(self.nodes[input.0].op, Op::Reorder { .. }) => Some(weight),
            _ => None,
        })
    }

    /// The whole weight of this name, if an adapter's change to it would reach every product that uses it.
    pub fn adaptable_weight(&self, name: &str) -> Option<&Matrix> {
        let is_named = |matrix: &&Matrix| matrix.name() == name;
        let products = self.nodes.iter().filter(|node| !matches!(node.op, Op::Embed { .. }));
        let uses = products.flat_map(|node| node.op.matrices()).filter(is_named).count();
        let adaptable: Vec<&Matrix> = self.adaptable_weights().filter(is_named).collect();
        let part = adaptable.first().copied().filter(|_| adaptable.len() == uses);
        std::iter::successors(part, |part| part.origin().map(|(whole, _)| whole)).last()
    }
}

/// An executor's adapters, each in that back end's own form.
#[derive(Debug)]
pub struct AdapterTable<T>(BTreeMap<AdapterId, T>);

impl<T> Default for AdapterTable<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> AdapterTable<T> {
    /// Does [`Executor::set_adapter`](crate::Executor::set_adapter) for an executor of `program`.
    pub fn set(
        &mut self,
        program: &Program,
        id: AdapterId,
        adapter: Option<&Adapter>,
        load: impl FnOnce(&Adapter) -> Result<T>,
    ) -> Result<()> {
        if !program.takes_adapters() || id as usize >= MAX_ADAPTERS {
            return Err(Error::InvalidStep(format!("the program has no place {id} for an adapter")));
        }
        match adapter {
            Some(adapter) => self.0.insert(id, load(adapter)?),
            None => self.0.remove(&id),
        };
        Ok(())
    }

    /// The adapters that `step` names, in order of id. Fails if one is not loaded.
    pub fn used_by(&self, step: &Step) -> Result<Vec<(AdapterId, &T)>> {
        let mut ids: Vec<AdapterId> = step.segments.iter().filter_map(|segment| segment.adapter).collect();
        ids.sort_unstable();
        ids.dedup();
        let loaded = |id| match self.0.get(&id) {
            Some(adapter) => Ok((id, adapter)),
            None => Err(Error::InvalidStep(format!("adapter {id} is not loaded"))),
        };
        ids.into_iter().map(loaded).collect()
    }

    /// The adapter of each of the step's rows, or nothing if no row has one. Fails if one is not loaded.
    pub fn of_rows(&self, step: &Step) -> Result<Vec<Option<&T>>> {
        if self.used_by(step)?.is_empty() {
            return Ok(Vec::new());
        }
        let rows = |segment: &Segment| vec![segment.adapter.map(|id| &self.0[&id]); segment.tokens.len()];
        Ok(step.segments.iter().flat_map(rows).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::{Adapter, LowRank};
    use crate::{FloatType, Matrix};

    fn counting(name: &str, shape: [usize; 2]) -> Matrix {
        let values: Vec<f32> = (0..shape[0] * shape[1]).map(|value| value as f32).collect();
        Matrix::from_values(name, shape, FloatType::F32, &values).unwrap()
    }

    #[test]
    fn a_change_is_cut_as_its_weight_was() {
        let mut adapter = Adapter::default();
        adapter.insert("w", LowRank { down: counting("a", [1, 4]), up: counting("b", [6, 1]) }).unwrap();
        let rows = counting("w", [6, 4]).select_rows([4..6, 0..2]).unwrap();
        let part = rows.select_columns(1..3).unwrap().select_rows(Some(1..3)).unwrap();
        let LowRank { down, up } = adapter.change_of(&part).unwrap().unwrap();
        assert_eq!((down.decode(0..1).unwrap(), up.decode(0..2).unwrap()), (vec![1.0, 2.0], vec![5.0, 0.0]));
        assert!(adapter.change_of(&counting("v", [6, 4])).unwrap().is_none());
        assert!(adapter.change_of(&counting("w", [5, 4])).is_err());
    }
}
