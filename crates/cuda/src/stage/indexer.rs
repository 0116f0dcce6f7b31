//! The indexer of sparse attention. See `kernels/indexer.cu`.

use verbatim_program::{CacheSpec, Choose, Error, Program, Result, RowSet};

use super::{Grid, Launch, LaunchContext, Stage};
use crate::kernel::argument::Pointer;
use crate::kernel::constants::OCTET;
use crate::kernel::entries::{CHOOSE, ChooseArguments, SCORE, ScoreArguments};
use crate::kernel::source::Defines;
use crate::layout::Reservations;
use crate::layout::scratch::Floats;

/// A row's queries must fit a block's static shared memory, and a key a thread's registers.
const MOST_HEADS: usize = 64;
const WIDEST_HEAD: usize = 256;
/// The rows that are ranked at once: about two for each processor. At a million positions their ranks take 256 MiB.
const WAVE_ROWS: usize = 256;
/// The keys that a warp ranks at once.
const TILE_KEYS: usize = 16;
const SCORE_THREADS: usize = 256;
/// The blocks of `score` for each processor. They keep enough loads in flight to reach memory's bandwidth.
const SCORE_BLOCKS_EACH: usize = 4;
const CHOOSE_THREADS: usize = 1024;

/// An indexer's inputs, both whole.
#[derive(Debug, Clone, Copy)]
pub struct IndexerInputs {
    pub query: Floats,
    pub weights: Option<Floats>,
}

pub struct Indexer {
    defines: Defines,
    inputs: IndexerInputs,
    cache: Pointer<u8>,
    page_bytes: u64,
    /// One for each block of the longest context, for each row of a wave.
    ranks: Pointer<u32>,
    rank_stride: usize,
    chosen: Floats,
}

impl Indexer {
    pub fn new(
        memory: &mut Reservations,
        program: &Program,
        choose: &Choose,
        inputs: IndexerInputs,
        chosen: Floats,
    ) -> Result<Self> {
        let CacheSpec { head_width, group, .. } = program.caches()[choose.cache.0];
        let heads = program.node(choose.query).width / head_width;
        if heads > MOST_HEADS || head_width > WIDEST_HEAD || !head_width.is_multiple_of(OCTET) {
            return Err(Error::Unsupported(format!("an indexer with {heads} heads of {head_width} on CUDA")));
        }
        let defines = Defines::default()
            .with("HEAD", head_width)
            .with("HEADS", heads)
            .flag("WEIGHTED", inputs.weights.is_some())
            .with("BLOCK", choose.selection.block)
            .with("BUDGET", choose.selection.budget)
            .with("PAGE_GROUP", group);
        let rank_stride = memory.limits.context.div_ceil(choose.selection.block).next_multiple_of(TILE_KEYS);
        let wave_rows = memory.scratch.most(RowSet::All).min(WAVE_ROWS);
        Ok(Self {
            defines,
            inputs,
            cache: memory.state.cache(choose.cache, group),
            page_bytes: memory.state.page_bytes(group),
            ranks: memory.scratch.array(wave_rows * rank_stride),
            rank_stride,
            chosen,
        })
    }

    fn score(&self, first_row: usize, rows: usize, context: &LaunchContext) -> Launch {
        let Self { inputs: IndexerInputs { query, weights }, cache, page_bytes, ranks, rank_stride, .. } = *self;
        let shares = (SCORE_BLOCKS_EACH * context.gpu.processors / rows).max(1);
        let arguments = ScoreArguments {
            first_row,
            queries: query.first,
            query_stride: query.stride,
            weights: weights.map(|weights| weights.first),
            weight_stride: weights.map_or(0, |weights| weights.stride),
            cache,
            page_bytes,
            ranks,
            rank_stride,
        };
        let defines = self.defines.clone().with("THREADS", SCORE_THREADS);
        Launch::new(SCORE, &defines, Grid::new([shares, rows], SCORE_THREADS), arguments)
    }

    fn choose(&self, first_row: usize, rows: usize) -> Launch {
        let Self { ranks, rank_stride, chosen, .. } = *self;
        let arguments =
            ChooseArguments { first_row, ranks, rank_stride, chosen: chosen.first, chosen_stride: chosen.stride };
        let defines = self.defines.clone().with("THREADS", CHOOSE_THREADS);
        Launch::new(CHOOSE, &defines, Grid::new([rows, 1], CHOOSE_THREADS), arguments)
    }
}

impl Stage for Indexer {
    fn rows(&self) -> RowSet {
        RowSet::All
    }

    fn launches(&self, context: &LaunchContext) -> Vec<Launch> {
        let all_rows = if context.shape.is_one_row { 1 } else { context.shape.rows };
        let wave = |first_row: usize| {
            let rows = WAVE_ROWS.min(all_rows - first_row);
            [self.score(first_row, rows, context), self.choose(first_row, rows)]
        };
        (0..all_rows).step_by(WAVE_ROWS).flat_map(wave).collect()
    }
}
