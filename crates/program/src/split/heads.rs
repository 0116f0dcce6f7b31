//! Deals the heads of attention and of recurrences to ranks.

use std::ops::Range;

use super::cut::Cut;
use crate::{Attend, AttendChosen, CacheSpec, DraftOp, FoldSpec, Node, Op, Partition, Program, SparseOp};

/// The heads of an op's output, which read its key heads in equal groups of neighbours.
#[derive(Debug, Clone, Copy)]
pub struct Heads {
    pub outputs: usize,
    pub output_width: usize,
    pub keys: usize,
    pub key_width: usize,
}

impl Heads {
    pub fn of(program: &Program, node: &Node) -> Option<Self> {
        if let Op::Attend(Attend { cache, .. })
        | Op::Draft(DraftOp::Attend { attend: Attend { cache, .. }, .. })
        | Op::Sparse(SparseOp::Attend(AttendChosen { cache, .. })) = &node.op
        {
            let keys = Self::of_cache(program.caches()[cache.0]);
            return Some(Self { outputs: node.width / keys.output_width, ..keys });
        }
        let Op::Recur(recur) = &node.op else { return None };
        let FoldSpec::Recur { key_heads, key_width, value_heads, value_width, .. } = program.folds()[recur.fold.0]
        else {
            unreachable!("the builder gives a recurrence its own kind of state");
        };
        Some(Self { outputs: value_heads, output_width: value_width, keys: key_heads, key_width })
    }

    /// A cache's heads, as if one output read each.
    pub fn of_cache(cache: CacheSpec) -> Self {
        Self { outputs: cache.heads, output_width: cache.head_width, keys: cache.heads, key_width: cache.head_width }
    }

    /// A rank's key heads. They depend on no count of outputs, so layers that share a cache agree on them.
    /// With more ranks than key heads, neighbouring ranks each have a copy of one.
    pub fn keys_of(&self, rank: usize, ranks: usize) -> Range<usize> {
        let first = self.keys * rank / ranks;
        first..(self.keys * (rank + 1) / ranks).max(first + 1)
    }

    /// A rank's output heads: those of its key heads, divided between the ranks that have copies of them.
    pub fn outputs_of(&self, rank: usize, ranks: usize) -> Range<usize> {
        let keys = self.keys_of(rank, ranks);
        let has_a_copy = |&other: &usize| self.keys_of(other, ranks) == keys;
        let (place, copies) = ((0..rank).filter(has_a_copy).count(), (0..ranks).filter(has_a_copy).count());
        let group = self.outputs / self.keys;
        let (first, count) = (keys.start * group, keys.len() * group);
        first + count * place / copies..first + count * (place + 1) / copies
    }

    pub fn output_columns(&self, ranks: usize) -> Partition {
        Partition::from_ends((0..ranks).map(|rank| self.outputs_of(rank, ranks).end * self.output_width))
    }

    pub fn key_columns(&self, ranks: usize) -> Cut {
        Cut::new((0..ranks).map(|rank| self.keys_of(rank, ranks))).map(|head| head * self.key_width)
    }
}

#[cfg(test)]
mod tests {
    use super::Heads;

    #[test]
    fn every_head_goes_to_one_rank_that_has_its_key_head() {
        for (keys, group) in (1..=9).flat_map(|keys| (1..=7).map(move |group| (keys, group))) {
            let heads = Heads { outputs: keys * group, output_width: 1, keys, key_width: 1 };
            for ranks in 1..=heads.outputs {
                let mut next = 0;
                for rank in 0..ranks {
                    let own = heads.outputs_of(rank, ranks);
                    assert!(own.start == next && !own.is_empty(), "{heads:?}, rank {rank} of {ranks}");
                    assert_eq!(heads.keys_of(rank, ranks), own.start / group..own.end.div_ceil(group));
                    next = own.end;
                }
                assert_eq!(next, heads.outputs);
            }
        }
    }
}
