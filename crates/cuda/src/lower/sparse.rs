//! Lowers the ops around an indexer. Rows to keep wait for the next op that reads a cache, and share its row-wise kernel.

use verbatim_program::{AttendChosen, CacheSpec, Choose, Error, Keep, Result, Sight, SparseOp, Value};

use super::Lowering;
use crate::kernel::constants::OCTET;
use crate::stage::attention::{AttentionInputs, ChosenKeys};
use crate::stage::indexer::{Indexer, IndexerInputs};
use crate::stage::rowwise::chain::Sink;

/// A thread holds all the rows of a pool in registers.
const MOST_POOLED_ROWS: usize = 16;

impl Lowering<'_, '_> {
    pub(super) fn sparse(&mut self, node: Value, op: &SparseOp) -> Result<()> {
        match op {
            SparseOp::Keep(keep) => self.keep(node, keep),
            SparseOp::Pool(pool) => {
                let rows = pool.offsets.len() / self.program.node(node).width;
                if rows > MOST_POOLED_ROWS {
                    return Err(Error::Unsupported(format!("a pool of {rows} rows on CUDA")));
                }
                // The chain that wants the pool reads the cache.
                self.run_waiting_stores()
            }
            SparseOp::Choose(choose) => self.choose(node, choose),
            SparseOp::Attend(attend) => self.attend_chosen(node, attend),
        }
    }

    fn keep(&mut self, node: Value, &Keep { key, value, cache }: &Keep) -> Result<()> {
        let CacheSpec { head_width, .. } = self.program.caches()[cache.0];
        if !head_width.is_multiple_of(OCTET) {
            return Err(Error::Unsupported(format!("a cache with heads of {head_width} on CUDA")));
        }
        let sink = match value {
            Some(value) => Sink::Cache { key, value, cache },
            None => Sink::Keys { key, cache },
        };
        self.waiting_stores.push((node, sink));
        Ok(())
    }

    fn choose(&mut self, node: Value, choose: &Choose) -> Result<()> {
        let inputs: Vec<Value> = [choose.query].into_iter().chain(choose.weights).collect();
        let sinks = self.sinks_for_whole_floats(&inputs);
        self.run_with_waiting_stores(sinks, &[])?;
        let floats = |value: Value| self.stored.floats[&value];
        let inputs = IndexerInputs { query: floats(choose.query), weights: choose.weights.map(floats) };
        let chosen = self.output_floats(node);
        self.stages.push(Indexer::new(&mut self.memory, self.program, choose, inputs, chosen)?);
        Ok(())
    }

    fn attend_chosen(&mut self, node: Value, attend: &AttendChosen) -> Result<()> {
        let &AttendChosen { query, chosen, selection, cache, scale, hidden } = attend;
        let chosen = ChosenKeys { selection, blocks: self.in_floats(chosen)? };
        let inputs = AttentionInputs { cache, scale, sinks: None, chosen: Some(chosen) };
        let (stage, queries) = self.attention_stage(node, query, Sight { first: hidden, ..Sight::CAUSAL }, inputs)?;
        self.run_with_waiting_stores(vec![queries], &[node])?;
        self.stages.push(stage);
        Ok(())
    }
}
