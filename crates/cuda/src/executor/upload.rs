//! Reads, packs and copies weights to the GPU, a few tiles at a time on every core.

use std::ops::Range;
use std::sync::Arc;

use rayon::iter::{ParallelBridge, ParallelIterator};
use verbatim_program::{Progress, Result};

use crate::driver::{Gpu, Memory, Stream};
use crate::kernel::records::Finish;
use crate::layout::pack::{Pack, TILE, Workspace};
use crate::layout::weights::WeightLayout;

/// The size of one copy: large enough to hide its fixed cost, and small enough to stay in a core's cache.
const COPY_BYTES: usize = 2 << 20;

/// Allocates the weights' memory and fills it.
pub fn upload_weights(gpu: &Arc<Gpu>, stream: &Stream, weights: &WeightLayout, progress: Progress) -> Result<Memory> {
    let memory = Memory::zeroed(stream, weights.bytes)?;
    for (offset, values) in &weights.constants {
        stream.write(&memory, *offset, values)?;
    }
    // The zeroing must end before other streams write.
    stream.wait()?;
    let runs = weights.packs.iter().flat_map(|(offset, pack)| {
        let (tiles, run_tiles) = (pack.tiles(), COPY_BYTES.div_ceil(pack.tile_bytes()));
        (0..tiles).step_by(run_tiles).map(move |first| TileRun {
            pack,
            pack_offset: *offset,
            tiles: first..tiles.min(first + run_tiles),
        })
    });
    runs.par_bridge().try_for_each_init(Uploader::default, |uploader, run| {
        let stored_bytes = uploader.pack(&run)?;
        uploader.copy(gpu, &run, &memory)?;
        progress(stored_bytes);
        Ok(())
    })?;
    Ok(memory)
}

/// Some neighbouring tiles of one pack.
struct TileRun<'a> {
    pack: &'a Pack,
    pack_offset: usize,
    tiles: Range<usize>,
}

/// What one thread keeps from run to run.
#[derive(Default)]
struct Uploader {
    workspace: Workspace,
    words: Vec<u32>,
    finishes: Vec<Finish>,
    stream: Option<Stream>,
}

impl Uploader {
    /// Fills `words` and `finishes`, and returns how many bytes of the checkpoint that took.
    fn pack(&mut self, run: &TileRun) -> Result<usize> {
        let tile_words = run.pack.tile_bytes() / size_of::<u32>();
        self.words.clear();
        self.words.resize(run.tiles.len() * tile_words, 0);
        self.finishes.clear();
        self.finishes.resize(run.tiles.len() * TILE, Finish::default());
        let places = self.words.chunks_exact_mut(tile_words).zip(self.finishes.chunks_exact_mut(TILE));
        let mut stored_bytes = 0;
        for (tile, (words, finishes)) in run.tiles.clone().zip(places) {
            stored_bytes += run.pack.write_tile(tile, &mut self.workspace, words, finishes)?;
        }
        Ok(stored_bytes)
    }

    fn copy(&mut self, gpu: &Arc<Gpu>, run: &TileRun, memory: &Memory) -> Result<()> {
        gpu.bind()?;
        let stream = match &self.stream {
            Some(stream) => stream,
            None => self.stream.insert(Stream::new(gpu)?),
        };
        let first_finish = run.pack.finishes_offset() + run.tiles.start * TILE * size_of::<Finish>();
        stream.write(memory, run.pack_offset + run.tiles.start * run.pack.tile_bytes(), &self.words)?;
        stream.write(memory, run.pack_offset + first_finish, &self.finishes)
    }
}
