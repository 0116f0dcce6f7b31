//! Indexers, and the caches that they and their attention read.

use verbatim_program::{CacheId, Choose, Keep, Pool, Result, RowSet, SparseOp, Value};

use super::{Lowered, Lowering};
use crate::kernel::File;
use crate::plan::{Dispatch, Grid, Resource, StepTable, View};

const POOL_THREADS: usize = 64;
const INDEX_THREADS: usize = 64;
/// For each row. At longer contexts their threads take several blocks.
const MOST_INDEX_WORKGROUPS: usize = 256;
const CHOOSE_THREADS: usize = 128;

impl Lowering<'_> {
    pub(super) fn sparse_node(&mut self, op: &SparseOp, output: Value) -> Result<Lowered> {
        Ok(match op {
            &SparseOp::Keep(Keep { key, value, cache }) => {
                return self.store(key, value, cache).map(|()| Lowered::Nothing);
            }
            SparseOp::Pool(pool) => Lowered::InMemory(self.pool(pool, self.program.node(output).width)),
            SparseOp::Choose(choose) => Lowered::InMemory(self.choose(choose)),
            SparseOp::Attend(attend) => Lowered::Formula(self.attend_chosen(attend)?),
        })
    }

    /// A dispatch with `across` workgroups for each row, which reads a cache of one head by words.
    fn over_cache(&mut self, file: File, [threads, across]: [usize; 2], cache: CacheId) -> Dispatch {
        let spec = self.program.caches()[cache.0];
        Dispatch::new(threads, &[File::Cache, file], RowSet::All, Grid::Rows { across, times: 1 })
            .on_scratch()
            .bind("cache", "u32", Resource::State(cache.0))
            .with("pages", self.table(StepTable::Pages { group: spec.group, most_keys: None }))
            .with("head_width", spec.head_width)
    }

    fn pool(&mut self, pool: &Pool, width: usize) -> View {
        let output = self.float_buffer(RowSet::All, width);
        let dispatch = self.over_cache(File::Pool, [POOL_THREADS, width.div_ceil(POOL_THREADS)], pool.cache);
        self.emit(
            dispatch
                .with("window", pool.offsets.len() / width)
                .with("offsets", &pool.offsets)
                .with_view("output", output),
        );
        output
    }

    fn choose(&mut self, choose: &Choose) -> View {
        let (query, weights) = (self.floats(choose.query), choose.weights.map(|weights| self.floats(weights)));
        let blocks = self.limits.context.div_ceil(choose.selection.block);
        let (keys, output) =
            (self.buffer(RowSet::All, blocks), self.float_buffer(RowSet::All, choose.selection.budget));
        let with_keys = |dispatch: Dispatch| {
            dispatch
                .with_view("keys", keys)
                .with("block", choose.selection.block)
                .with("budget", choose.selection.budget)
        };
        let workgroups = blocks.div_ceil(INDEX_THREADS).min(MOST_INDEX_WORKGROUPS);
        let scoring = with_keys(self.over_cache(File::Index, [INDEX_THREADS, workgroups], choose.cache))
            .with("workgroups", workgroups)
            .with_view("query", query)
            .with("heads", self.program.node(choose.query).width / self.program.caches()[choose.cache.0].head_width)
            .with("weights", weights)
            .with("weights_stride", weights.map(|weights| weights.stride));
        self.emit(scoring);
        let choosing = Dispatch::new(CHOOSE_THREADS, &[File::Choose], RowSet::All, Grid::Rows { across: 1, times: 1 });
        self.emit(with_keys(choosing.on_scratch()).with_view("output", output));
        output
    }
}
