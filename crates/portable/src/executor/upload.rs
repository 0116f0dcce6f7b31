//! Packs weights on the host's threads and sends them to the device, a few megabytes at a time. So they are held once,
//! also where the device shares the host's memory.

use rayon::prelude::{IndexedParallelIterator, ParallelIterator, ParallelSliceMut};
use verbatim_program::{Progress, Result, Rows};
use wgpu::Buffer;

use crate::device::Device;
use crate::layout::WORD_BYTES;
use crate::layout::stacks::{Stack, Stacks};

/// The packed bytes that the host holds, and as many again in staging copies.
const BATCH_BYTES: usize = 32 << 20;

/// A buffer for each piece of each stack.
pub fn upload(device: &Device, stacks: &Stacks, progress: Progress) -> Result<Vec<Buffer>> {
    let (mut buffers, mut packed, mut staged_bytes) = (Vec::new(), Vec::new(), 0);
    for stack in stacks.iter() {
        let panel_bytes = stack.panels.panel_words() * WORD_BYTES;
        let batch = BATCH_BYTES.div_ceil(panel_bytes);
        for piece in &stack.pieces {
            let buffer = device.buffer(piece.panels.len() * panel_bytes, "weights")?;
            for first in piece.panels.clone().step_by(batch) {
                packed.clear();
                packed.resize(batch.min(piece.panels.end - first) * stack.panels.panel_words(), 0);
                pack(stack, first, &mut packed, progress)?;
                if staged_bytes >= BATCH_BYTES {
                    device.drain()?;
                    staged_bytes = 0;
                }
                device.write(&buffer, (first - piece.panels.start) * panel_bytes, bytemuck::cast_slice(&packed))?;
                staged_bytes += packed.len() * WORD_BYTES;
            }
            buffers.push(buffer);
        }
    }
    device.drain().map(|()| buffers)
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
