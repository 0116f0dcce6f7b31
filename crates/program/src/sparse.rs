//! Attention that reads only the keys that an *indexer* has chosen.
//!
//! Positions are cut into *blocks*, aligned to position 0. The indexer keeps one key for each finished block, scores those
//! against the row's query, and chooses the best. The row then attends to the chosen blocks and to the unfinished one.
//!
//! ```text
//! pool ─ keep (one key for each block) ─ choose ─┐
//! keep (each position's keys and values) ────────┴─ attend
//! ```
//!
//! All of this state is paged, so it is rolled back by starting earlier, and a draft pass can use it.

use std::ops::Range;

use crate::{Builder, CacheId, CacheKind, CacheSpec, Op, PAGE_TOKENS, Value, Vector};

#[derive(Debug, Clone)]
pub enum SparseOp {
    Keep(Keep),
    Pool(Pool),
    Choose(Choose),
    Attend(AttendChosen),
}

/// Stores rows in a cache, for the ops after it. It has no output.
///
/// A cache of [`CacheKind::Pairs`] takes a `value`, and any other none.
#[derive(Debug, Clone, Copy)]
pub struct Keep {
    pub key: Value,
    pub value: Option<Value>,
    pub cache: CacheId,
}

/// A weighted mean of the latest rows, with weights of its own for each column.
///
/// The cache has a window of `w` positions and one head, whose keys are gates. Over the `j < w` for which the position
/// `p = t - (w - 1) + j` exists, in ascending order, column `c` is
/// `sum_j softmax_j(gate[p, c] + offsets[j * width + c]) * value[p, c]`.
#[derive(Debug, Clone)]
pub struct Pool {
    pub cache: CacheId,
    pub offsets: Vector,
}

/// Scores each finished block as `sum_h weights[h] * max(query[h] . key, 0)`, and gives the indices of the best
/// [`Selection::chosen`] in ascending order, followed by zeros. With no weights, all are one.
///
/// Ties go to the earlier block, the two zeros are equal, and NaN is above every number. The cache is an index of one
/// head.
#[derive(Debug, Clone, Copy)]
pub struct Choose {
    pub query: Value,
    pub weights: Option<Value>,
    pub cache: CacheId,
    pub selection: Selection,
}

/// [`Attend`](crate::Attend) over the keys of [`Selection::positions`], which all heads share. They are summed as if they
/// were at positions 0, 1, 2 and so on, so a row that chooses every block has the bits of plain attention.
///
/// The cache has pairs or latents.
#[derive(Debug, Clone, Copy)]
pub struct AttendChosen {
    pub query: Value,
    /// The output of a [`Choose`] with the same `selection`.
    pub chosen: Value,
    pub selection: Selection,
    pub cache: CacheId,
    pub scale: f32,
    /// This many of the first of those keys are hidden. It is for a draft pass, whose position 0 means nothing.
    pub hidden: usize,
}

/// How many keys a row attends to. That follows from its position alone.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Selection {
    /// The positions in a block. It divides [`PAGE_TOKENS`].
    pub block: usize,
    /// The most blocks that a row chooses.
    pub budget: usize,
}

impl Selection {
    /// The blocks that are finished at `position`, with any that the row there ends.
    pub fn finished(self, position: usize) -> usize {
        (position + 1) / self.block
    }

    pub fn chosen(self, position: usize) -> usize {
        self.finished(position).min(self.budget)
    }

    /// The positions of the unfinished block. A row that ends a block has none, and sees itself only if that is chosen.
    pub fn tail(self, position: usize) -> Range<usize> {
        self.finished(position) * self.block..position + 1
    }

    /// The number of keys that the row at `position` sees. It is never zero.
    pub fn keys(self, position: usize) -> usize {
        self.chosen(position) * self.block + self.tail(position).len()
    }

    /// The rows before this position see every key.
    pub fn first_sparse_position(self) -> usize {
        (self.budget + 1) * self.block - 1
    }

    /// Where those keys are, in ascending order. `chosen` is the row's output of [`Choose`].
    pub fn positions(self, position: usize, chosen: &[f32]) -> impl Iterator<Item = usize> {
        let of_block = move |&index: &f32| index as usize * self.block..(index as usize + 1) * self.block;
        chosen[..self.chosen(position)].iter().flat_map(of_block).chain(self.tail(position))
    }
}

impl SparseOp {
    pub(crate) fn inputs_mut(&mut self) -> Vec<&mut Value> {
        match self {
            Self::Keep(Keep { key, value, .. }) => [key].into_iter().chain(value).collect(),
            Self::Pool(_) => vec![],
            Self::Choose(Choose { query, weights, .. }) => [query].into_iter().chain(weights).collect(),
            Self::Attend(AttendChosen { query, chosen, .. }) => vec![query, chosen],
        }
    }

    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Keep(_) => "keep",
            Self::Pool(_) => "pool",
            Self::Choose(_) => "choose",
            Self::Attend(_) => "attend chosen",
        }
    }
}

impl Builder {
    /// A new, empty cache, for [`keep`](Self::keep) to fill.
    pub fn new_cache(&mut self, kind: CacheKind, [heads, head_width]: [usize; 2], window: Option<usize>) -> CacheId {
        let stride = kind.stride();
        self.require(heads * head_width > 0, || "a cache with no columns".to_owned());
        self.require(PAGE_TOKENS.is_multiple_of(stride), || {
            format!("blocks of {stride} positions do not divide a page of {PAGE_TOKENS}")
        });
        let group = self.page_group(window);
        self.caches.push(CacheSpec { kind, heads, head_width, group });
        CacheId(self.caches.len() - 1)
    }

    pub fn keep(&mut self, cache: CacheId, key: Value, value: Option<Value>) {
        let CacheSpec { kind, heads, head_width, .. } = self.cache(cache);
        let widths_fit = [key].into_iter().chain(value).all(|kept| self.width(kept) == heads * head_width);
        self.require(widths_fit && value.is_some() == (kind == CacheKind::Pairs), || {
            format!("the rows to keep do not fit a cache of {heads} heads of {head_width}")
        });
        self.push(0, Op::Sparse(SparseOp::Keep(Keep { key, value, cache })));
    }

    pub fn pool(&mut self, cache: CacheId, offsets: Vector) -> Value {
        let CacheSpec { kind, heads, head_width, group } = self.cache(cache);
        let offsets_fit = self.page_groups[group].window.is_some_and(|window| offsets.len() == window * head_width);
        self.require(kind == CacheKind::Pairs && heads == 1 && offsets_fit, || {
            format!("{} offsets do not fit the cache that is pooled", offsets.len())
        });
        self.push(head_width, Op::Sparse(SparseOp::Pool(Pool { cache, offsets })))
    }

    /// Chooses up to `budget` blocks. The cache says how long a block is.
    pub fn choose(&mut self, query: Value, weights: Option<Value>, cache: CacheId, budget: usize) -> Value {
        let (width, CacheSpec { kind, heads, head_width, group }) = (self.width(query), self.cache(cache));
        let cache_fits =
            matches!(kind, CacheKind::Index { .. }) && heads == 1 && self.page_groups[group].window.is_none();
        let weights_fit = weights.is_none_or(|weights| self.width(weights) * head_width == width);
        self.require(cache_fits && width.is_multiple_of(head_width) && weights_fit && budget > 0, || {
            format!("an indexer's {width} query columns cannot choose {budget} keys of {head_width}")
        });
        let selection = Selection { block: kind.stride(), budget };
        self.push(budget, Op::Sparse(SparseOp::Choose(Choose { query, weights, cache, selection })))
    }

    pub fn attend_chosen(&mut self, [query, chosen]: [Value; 2], cache: CacheId, scale: f32, hidden: usize) -> Value {
        let Op::Sparse(SparseOp::Choose(Choose { selection, .. })) = self.nodes[chosen.0].op else {
            self.require(false, || "attention's keys were not chosen by an indexer".to_owned());
            return query;
        };
        let CacheSpec { kind, group, .. } = self.cache(cache);
        self.require(!matches!(kind, CacheKind::Index { .. }) && self.page_groups[group].window.is_none(), || {
            "chosen keys need a cache of every position".to_owned()
        });
        let width = self.query_width(query, cache);
        self.push(width, Op::Sparse(SparseOp::Attend(AttendChosen { query, chosen, selection, cache, scale, hidden })))
    }
}

#[cfg(test)]
mod tests {
    use super::Selection;

    #[test]
    fn a_row_sees_its_chosen_blocks_and_the_unfinished_one() {
        let selection = Selection { block: 4, budget: 2 };
        let positions = |position, chosen: [f32; 2]| selection.positions(position, &chosen).collect::<Vec<_>>();
        assert_eq!(positions(1, [0.0, 0.0]), [0, 1]);
        assert_eq!(positions(11, [0.0, 1.0]), [0, 1, 2, 3, 4, 5, 6, 7]);
        assert_eq!(positions(13, [0.0, 2.0]), [0, 1, 2, 3, 8, 9, 10, 11, 12, 13]);
        assert_eq!([10, 11].map(|position| selection.keys(position)), [11, 8]);
        assert_eq!(selection.first_sparse_position(), 11);
    }
}
