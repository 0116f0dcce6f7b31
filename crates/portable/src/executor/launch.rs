//! Dispatches with their kernels compiled and their buffers bound, which is done once, at load.

use std::collections::HashSet;
use std::num::NonZero;
use std::ops::Range;

use rayon::prelude::{IntoParallelIterator, ParallelIterator};
use verbatim_program::{Error, Result};
use wgpu::{BindGroup, BindingResource, Buffer, CommandEncoder, ComputePass, ComputePassTimestampWrites};

use super::recordings::Recordings;
use crate::device::{Device, Pipeline};
use crate::kernel::records::Frame;
use crate::kernel::{Edit, Kernel};
use crate::layout::WORD_BYTES;
use crate::plan::{ALIGNMENT, Dispatch, Resource, Word};

/// The buffers that [`Resource`]s name.
pub struct Memory {
    pub scratch: Buffer,
    pub pieces: Vec<Buffer>,
    pub state: Vec<Buffer>,
    pub sheet: Buffer,
}

pub struct Launch {
    pipeline: Pipeline,
    buffers: BindGroup,
}

/// The words that a dispatch's parameters take.
fn room(dispatch: &Dispatch) -> usize {
    (dispatch.words.len() + 1).next_multiple_of(ALIGNMENT)
}

impl Launch {
    /// Of a dispatch's parameters and constants on the device. Experts' biases are among those, and are not small.
    pub fn bytes(dispatch: &Dispatch) -> usize {
        let lists =
            dispatch.words.iter().filter_map(|word| if let Word::List(list) = word { Some(list) } else { None });
        (room(dispatch) + lists.flat_map(|list| list.words()).map(<[u32]>::len).sum::<usize>()) * WORD_BYTES
    }

    /// `places` are those of the pass's buffers in the scratch.
    pub fn prepare_all(
        device: &Device,
        dispatches: &[Dispatch],
        memory: &Memory,
        places: &[Range<usize>],
        edit: Option<Edit>,
    ) -> Result<Vec<Self>> {
        let kernels: HashSet<Kernel> = dispatches.iter().map(|dispatch| dispatch.kernel.edited(edit)).collect();
        kernels.into_par_iter().try_for_each(|kernel| device.pipeline(&kernel).map(drop))?;

        let parameters = device.buffer(dispatches.iter().map(room).sum::<usize>() * WORD_BYTES, "parameters")?;
        let no_constants = device.buffer(0, "constants")?;
        let (mut words, mut launches) = (Vec::new(), Vec::new());
        for dispatch in dispatches {
            let (start, mut constants) = (words.len(), Vec::new());
            words.extend(dispatch.words.iter().map(|word| resolve(word, places, &mut constants)));
            words.resize(start + room(dispatch), 0);
            let mut own_constants = no_constants.clone();
            if !constants.is_empty() {
                own_constants = device.buffer(constants.len() * WORD_BYTES, "constants")?;
                device.write(&own_constants, 0, bytemuck::cast_slice(&constants))?;
            }
            let buffers = dispatch.resources.iter().map(|resource| match *resource {
                Resource::Scratch => memory.scratch.as_entire_binding(),
                Resource::Buffer(id) => part(&memory.scratch, places[id.0].clone()),
                Resource::Constants => own_constants.as_entire_binding(),
                Resource::Piece(index) => memory.pieces[index].as_entire_binding(),
                Resource::Sheet => memory.sheet.as_entire_binding(),
                Resource::State(index) => memory.state[index].as_entire_binding(),
            });
            let pipeline = device.pipeline(&dispatch.kernel.edited(edit))?;
            let buffers =
                device.bind(&pipeline, [part(&parameters, start..words.len())].into_iter().chain(buffers).collect())?;
            launches.push(Self { pipeline, buffers });
        }
        device.write(&parameters, 0, bytemuck::cast_slice(&words))?;
        Ok(launches)
    }

    pub fn record(&self, pass: &mut ComputePass, [x, y, z]: [usize; 3]) {
        pass.set_pipeline(&self.pipeline.raw);
        pass.set_bind_group(1, &self.buffers, &[]);
        pass.dispatch_workgroups(x as u32, y as u32, z as u32);
    }
}

/// A list is appended to `constants`.
fn resolve(word: &Word, places: &[Range<usize>], constants: &mut Vec<u32>) -> u32 {
    let end = constants.len() as u32;
    match word {
        Word::Number(number) => return *number,
        Word::Start(view) => return (places[view.buffer.0].start + view.start) as u32,
        Word::List(list) => list.words().into_iter().for_each(|words| constants.extend_from_slice(words)),
    }
    end
}

fn part(buffer: &Buffer, words: Range<usize>) -> BindingResource<'_> {
    let (offset, size) = ((words.start * WORD_BYTES) as u64, NonZero::new((words.len() * WORD_BYTES) as u64));
    BindingResource::Buffer(wgpu::BufferBinding { buffer, offset, size })
}

/// The words that describe a slice. It grows with the masks, penalties and pictures that steps bring.
pub struct StepBuffer {
    buffer: Buffer,
    adapters: Buffer,
    bound: BindGroup,
    /// They bind this buffer and these adapters, and so go with them.
    pub recordings: Recordings,
}

impl StepBuffer {
    pub fn new(device: &Device, bytes: usize, adapters: &Buffer) -> Result<Self> {
        let buffer = device.buffer(bytes.max(size_of::<Frame>()), "a step")?;
        let frame = part(&buffer, 0..size_of::<Frame>() / WORD_BYTES);
        let bound = device.bind_step([frame, buffer.as_entire_binding(), adapters.as_entire_binding()])?;
        Ok(Self { buffer, adapters: adapters.clone(), bound, recordings: Recordings::default() })
    }

    /// A pass for launches that read this buffer.
    pub fn begin_pass<'a>(
        &self,
        encoder: &'a mut CommandEncoder,
        timestamp_writes: Option<ComputePassTimestampWrites>,
    ) -> ComputePass<'a> {
        let mut pass = encoder.begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes });
        pass.set_bind_group(0, &self.bound, &[]);
        pass
    }

    /// Takes effect between what has been submitted and what will be.
    pub fn write(&mut self, device: &Device, words: &[u32]) -> Result<()> {
        let (bytes, most) = (size_of_val(words), device.largest_binding());
        if bytes > most {
            return Err(Error::OutOfMemory(format!(
                "a step has {bytes} bytes of masks, penalties and pictures, and the GPU can bind {most}"
            )));
        }
        if bytes as u64 > self.buffer.size() {
            *self = Self::new(device, bytes.next_power_of_two().min(most / 16 * 16), &self.adapters)?;
        }
        device.write(&self.buffer, 0, bytemuck::cast_slice(words))
    }
}

/// A dispatch that is part of no program, over a scratch of its own.
pub struct Standalone<'a> {
    device: &'a Device,
    pub scratch: Buffer,
    launch: Launch,
    step: StepBuffer,
}

impl<'a> Standalone<'a> {
    pub fn new(device: &'a Device, dispatch: Dispatch, scratch_bytes: usize, edit: Option<Edit>) -> Result<Self> {
        let memory = Memory {
            scratch: device.buffer(scratch_bytes, "scratch")?,
            pieces: Vec::new(),
            state: Vec::new(),
            sheet: device.buffer(0, "a sheet")?,
        };
        let launch = Launch::prepare_all(device, &[dispatch], &memory, &[], edit)?.remove(0);
        Ok(Self {
            device,
            scratch: memory.scratch,
            launch,
            step: StepBuffer::new(device, 0, &device.buffer(0, "adapters")?)?,
        })
    }

    /// Runs it `times` times, and waits.
    pub fn run(&self, workgroups: usize, times: usize) -> Result<()> {
        let commands = self.device.commands(|encoder| {
            let mut pass = self.step.begin_pass(encoder, None);
            (0..times).for_each(|_| self.launch.record(&mut pass, [workgroups, 1, 1]));
        });
        self.device.finish(self.device.submit([commands], None)?).map(drop)
    }
}
