//! Reads, packs and copies weights to the GPU, a few tiles at a time on every core.

use std::ops::Range;
use std::sync::Arc;

use rayon::iter::{ParallelBridge, ParallelIterator};
use verbatim_program::{Adapter, Progress, Result};

use crate::driver::{Gpu, Memory, Pinned, Stream};
use crate::kernel::records::Finish;
use crate::layout::adapters::{AdapterLayout, PlacedAdapter};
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
    let most_words = runs.clone().map(|run| run.words()).max().unwrap_or(0);
    runs.par_bridge().try_for_each_init(Uploader::default, |uploader, run| {
        uploader.upload(gpu, &run, &memory, most_words).map(progress)
    })?;
    Ok(memory)
}

/// Allocates an adapter's memory and fills it.
pub fn upload_adapter(stream: &Stream, layout: &AdapterLayout, adapter: &Adapter) -> Result<(Memory, PlacedAdapter)> {
    let pieces = layout.pack(adapter)?;
    let memory = Memory::zeroed(stream, pieces.iter().map(|piece| size_of_val(&piece[..])).sum())?;
    let mut offset = 0;
    for piece in pieces.iter().filter(|piece| !piece.is_empty()) {
        stream.write(&memory, offset, piece)?;
        offset += size_of_val(&piece[..]);
    }
    let placed = PlacedAdapter::new(adapter, memory.address(0, 0));
    Ok((memory, placed))
}

/// Some neighbouring tiles of one pack.
struct TileRun<'a> {
    pack: &'a Pack,
    pack_offset: usize,
    tiles: Range<usize>,
}

impl TileRun<'_> {
    /// Of its tiles and their finishes.
    fn words(&self) -> usize {
        self.tiles.len() * (self.pack.tile_bytes() + TILE * size_of::<Finish>()) / size_of::<u32>()
    }
}

/// What one thread keeps from run to run.
#[derive(Default)]
struct Uploader {
    workspace: Workspace,
    /// The GPU fetches from this by itself. Other memory would first be copied again, by the driver.
    words: Option<Pinned>,
    stream: Option<Stream>,
}

impl Uploader {
    /// Returns how many bytes of the checkpoint the run took.
    fn upload(&mut self, gpu: &Arc<Gpu>, run: &TileRun, memory: &Memory, most_words: usize) -> Result<usize> {
        gpu.bind()?;
        let (stream, pinned) = match (&mut self.stream, &mut self.words) {
            (Some(stream), Some(pinned)) => (stream, pinned),
            (stream, pinned) => (stream.insert(Stream::new(gpu)?), pinned.insert(Pinned::zeroed(gpu, most_words)?)),
        };
        // SAFETY: every copy from it has been waited for.
        let words = &mut unsafe { pinned.words() }[..run.words()];
        words.fill(0);
        let tile_words = run.pack.tile_bytes() / size_of::<u32>();
        let (codes, finishes) = words.split_at_mut(run.tiles.len() * tile_words);
        let finishes: &mut [Finish] = bytemuck::cast_slice_mut(finishes);
        let places = codes.chunks_exact_mut(tile_words).zip(finishes.chunks_exact_mut(TILE));
        let mut stored_bytes = 0;
        for (tile, (codes, finishes)) in run.tiles.clone().zip(places) {
            stored_bytes += run.pack.write_tile(tile, &mut self.workspace, codes, finishes)?;
        }
        let first_finish = run.pack.finishes_offset() + run.tiles.start * TILE * size_of::<Finish>();
        // SAFETY: the second copy waits for both.
        unsafe { stream.start_write(memory, run.pack_offset + run.tiles.start * run.pack.tile_bytes(), codes) }?;
        stream.write(memory, run.pack_offset + first_finish, finishes).map(|()| stored_bytes)
    }
}
