//! Embeddings of a row's last few tokens, from a table that is too large for any device.
//!
//! The table is never loaded. A [`NgramReader`] stands in front of a back end's executor, reads the few rows that each
//! step needs from the checkpoint, and hands them over as numbers.

mod history;
mod reader;

use std::sync::Arc;

use self::history::History;
pub use self::reader::{NgramReader, SuppliedRows, TakesRows};
use crate::{Builder, Limits, Matrix, Op, Program, Result, Value};

/// One row of the table for each head, side by side.
///
/// A head's hash is the XOR of `token[t - j] * multipliers[j]` over `j < tokens`, in 64 bits. A token from before
/// position 0, or from before an earlier `boundary`, reads as `boundary`.
#[derive(Debug, Clone)]
pub struct Ngram {
    pub table: Matrix,
    pub heads: Arc<[NgramHead]>,
    pub multipliers: Arc<[i64]>,
    pub boundary: u32,
}

/// It reads the table's row `first_row + hash mod rows`, where the remainder is never negative.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct NgramHead {
    /// How many tokens it hashes, with the row's own.
    pub tokens: usize,
    pub first_row: usize,
    pub rows: usize,
}

impl Ngram {
    /// The row of the table that each head reads. `tokens` ends with the row's own. It has the stream's earlier ones
    /// before that, or at least as many as there are multipliers in all.
    pub fn table_rows(&self, tokens: &[u32]) -> impl Iterator<Item = usize> {
        let (&own, earlier) = tokens.split_last().expect("a row has a token");
        let in_sight = earlier.iter().rev().copied().take_while(|&token| token != self.boundary);
        let newest_first = [own].into_iter().chain(in_sight).chain(std::iter::repeat(self.boundary));
        let terms: Vec<i64> = self
            .multipliers
            .iter()
            .zip(newest_first)
            .map(|(factor, token)| factor.wrapping_mul(token.into()))
            .collect();
        self.heads.iter().map(move |head| {
            let hash = terms[..head.tokens].iter().fold(0, |hash, term| hash ^ term);
            head.first_row + hash.rem_euclid(head.rows as i64) as usize
        })
    }

    /// The op's output for one row; `tokens` is as for [`table_rows`](Self::table_rows).
    pub fn embed(&self, tokens: &[u32]) -> Result<Vec<f32>> {
        let rows = self.table_rows(tokens).map(|row| self.table.decode(row..row + 1));
        Ok(rows.collect::<Result<Vec<_>>>()?.concat())
    }
}

impl Program {
    /// What an [`NgramReader`] adds to a slot's saved bytes. A back end counts it in its [`Footprint`](crate::Footprint).
    pub fn history_bytes(&self, limits: &Limits) -> usize {
        let remembered = self.ngrams().map(|(_, ngram)| ngram.multipliers.len() - 1).max();
        remembered.map_or(0, |remembered| History::saved_bytes(remembered + limits.tentative))
    }

    pub fn ngrams(&self) -> impl Iterator<Item = (Value, &Ngram)> {
        self.values()
            .filter_map(|(value, node)| if let Op::Ngram(ngram) = &node.op { Some((value, ngram)) } else { None })
    }
}

impl Builder {
    /// The program must have folded state too, since a stream's last tokens are kept with its slot.
    pub fn ngram(&mut self, ngram: Ngram) -> Value {
        let fits = |head: &NgramHead| {
            let end_row = head.first_row.checked_add(head.rows).filter(|_| head.rows > 0);
            (1..=ngram.multipliers.len()).contains(&head.tokens) && end_row.is_some_and(|end| end <= ngram.table.rows())
        };
        self.require(!ngram.heads.is_empty() && ngram.heads.iter().all(fits), || {
            format!("the n-gram heads do not fit {:?}", ngram.table)
        });
        self.push(ngram.heads.len() * ngram.table.columns(), Op::Ngram(ngram))
    }
}
