//! An executor's packed weights. They cross between the host and the device a few megabytes at a time. So they are held
//! once, also where the device shares the host's memory.

use rayon::prelude::{IndexedParallelIterator, ParallelIterator, ParallelSliceMut};
use verbatim_program::{Error, Progress, Result, Rows};
use wgpu::Buffer;

use crate::device::Device;
use crate::layout::WORD_BYTES;
use crate::layout::stacks::{Stack, Stacks};

/// The packed bytes that the host holds, and as many again in staging copies.
const BATCH_BYTES: usize = 32 << 20;

/// Each piece of each stack, in order.
pub struct Weights {
    on_device: Vec<Buffer>,
    /// While they are released, in batches. The files are not read again, since they may have changed.
    on_host: Vec<Vec<Vec<u32>>>,
}

impl Weights {
    /// Packs them on the host's threads.
    pub fn load(device: &Device, stacks: &Stacks, progress: Progress) -> Result<Self> {
        let (mut uploads, mut on_device, mut packed) = (Uploads::new(device), Vec::new(), Vec::new());
        for stack in stacks.iter() {
            let panel_bytes = stack.panels.panel_words() * WORD_BYTES;
            let batch = BATCH_BYTES.div_ceil(panel_bytes);
            for piece in &stack.pieces {
                let buffer = device.buffer(piece.panels.len() * panel_bytes, "weights")?;
                for first in piece.panels.clone().step_by(batch) {
                    packed.clear();
                    packed.resize(batch.min(piece.panels.end - first) * stack.panels.panel_words(), 0);
                    pack(stack, first, &mut packed, progress)?;
                    uploads.write(&buffer, (first - piece.panels.start) * panel_bytes, &packed)?;
                }
                on_device.push(buffer);
            }
        }
        device.drain().map(|()| Self { on_device, on_host: Vec::new() })
    }

    /// A failure leaves them where they were, as it does in [`on_device`](Self::on_device).
    pub fn move_to_host(&mut self, device: &Device) -> Result<()> {
        let bytes: usize = self.on_device.iter().map(|buffer| buffer.size() as usize).sum();
        if let Some(free) = verbatim_host::free_memory().filter(|&free| free < bytes) {
            return Err(Error::OutOfMemory(format!("the weights take {bytes} bytes, and the host has {free} free")));
        }
        let read = |buffer: &Buffer| {
            let end = buffer.size() as usize;
            (0..end).step_by(BATCH_BYTES).map(|at| device.read(&[(buffer, at..end.min(at + BATCH_BYTES))])).collect()
        };
        self.on_host.extend(self.on_device.iter().map(read).collect::<Result<Vec<_>>>()?);
        self.on_device.clear();
        Ok(())
    }

    /// Brings them back if they were moved.
    pub fn on_device(&mut self, device: &Device) -> Result<&[Buffer]> {
        let mut uploads = Uploads::new(device);
        let write = |batches: &Vec<Vec<u32>>| {
            let buffer = device.buffer(batches.iter().map(Vec::len).sum::<usize>() * WORD_BYTES, "weights")?;
            (0..).zip(batches).try_for_each(|(index, words)| uploads.write(&buffer, index * BATCH_BYTES, words))?;
            Ok(buffer)
        };
        self.on_device.extend(self.on_host.iter().map(write).collect::<Result<Vec<_>>>()?);
        self.on_host.clear();
        Ok(&self.on_device)
    }
}

/// Writes to a device, and waits for it often enough that staging copies do not pile up.
struct Uploads<'a> {
    device: &'a Device,
    staged_bytes: usize,
}

impl<'a> Uploads<'a> {
    fn new(device: &'a Device) -> Self {
        Self { device, staged_bytes: 0 }
    }

    fn write(&mut self, buffer: &Buffer, offset: usize, words: &[u32]) -> Result<()> {
        if self.staged_bytes >= BATCH_BYTES {
            self.device.drain()?;
            self.staged_bytes = 0;
        }
        self.staged_bytes += size_of_val(words);
        self.device.write(buffer, offset, bytemuck::cast_slice(words))
    }
}

fn pack(stack: &Stack, first_panel: usize, packed: &mut [u32], progress: Progress) -> Result<()> {
    packed.par_chunks_mut(stack.panels.panel_words()).enumerate().try_for_each_init(
        Rows::default,
        |rows, (index, panel)| {
            let (matrix, range) = stack.rows_of(first_panel + index);
            matrix.read(range.clone(), rows)?;
            stack.panels.pack(rows, panel);
            progress(range.len() * matrix.format().stored_bytes(matrix.columns()));
            Ok(())
        },
    )
}
