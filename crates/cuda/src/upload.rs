//! Reads, packs and copies weights to the device, a few tiles at a time on every core.

use std::ops::Range;
use std::sync::Arc;

use verbatim_program::{Progress, Result};

use crate::driver::{Device, Memory, Stream};
use crate::pack::{FINISH_BYTES, Pack, TILE, Workspace};
use crate::parallel;
use crate::weights::Weights;

/// Large enough to hide the cost of a copy, and small enough to stay in a core's cache.
const BATCH_BYTES: usize = 2 << 20;

#[derive(Default)]
struct Worker {
    workspace: Workspace,
    words: Vec<u32>,
    finishes: Vec<[f32; 2]>,
    stream: Option<Stream>,
}

pub fn upload_weights(device: &Arc<Device>, stream: &Stream, weights: &Weights, progress: Progress) -> Result<Memory> {
    let memory = Memory::zeroed(stream, weights.bytes)?;
    for (offset, values) in &weights.constants {
        stream.write(&memory, *offset, values)?;
    }
    stream.wait()?;
    let batches = weights.packs.iter().flat_map(|(offset, pack)| {
        let (tiles, size) = (pack.tiles(), BATCH_BYTES.div_ceil(pack.tile_bytes()));
        (0..tiles).step_by(size).map(move |first| (*offset, pack, first..tiles.min(first + size)))
    });
    parallel::for_each(batches.collect(), |worker: &mut Worker, (offset, pack, tiles)| {
        let read = worker.pack(pack, tiles.clone())?;
        let stream = match &worker.stream {
            Some(stream) => stream,
            None => worker.stream.insert(device.bind().and_then(|()| Stream::new(device))?),
        };
        stream.write(&memory, offset + tiles.start * pack.tile_bytes(), &worker.words)?;
        stream.write(&memory, offset + pack.finishes_offset() + tiles.start * TILE * FINISH_BYTES, &worker.finishes)?;
        progress(read);
        Ok(())
    })?;
    Ok(memory)
}

impl Worker {
    /// Returns the stored bytes read.
    fn pack(&mut self, pack: &Pack, tiles: Range<usize>) -> Result<usize> {
        let tile_words = pack.tile_bytes() / 4;
        self.words.clear();
        self.words.resize(tiles.len() * tile_words, 0);
        self.finishes.clear();
        self.finishes.resize(tiles.len() * TILE, [0.0; 2]);
        let places = self.words.chunks_exact_mut(tile_words).zip(self.finishes.chunks_exact_mut(TILE));
        tiles
            .zip(places)
            .map(|(tile, (words, finishes))| pack.write_tile(tile, &mut self.workspace, words, finishes))
            .sum()
    }
}
