//! One GPU, through wgpu: its buffers and its queue, with every failure turned into an [`Error`].

mod adapter;
mod memory;
mod pipelines;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, OnceLock};

use verbatim_program::{Error, Result};
use wgpu::{Buffer, BufferUsages, CommandBuffer, CommandEncoder, DeviceType, SubmissionIndex};

pub use self::adapter::{Api, Software};
pub use self::pipelines::Pipeline;
use self::pipelines::Pipelines;

/// Metal reports larger bindings than this, and then gives wrong results past it. Kernels count words in 32 bits too.
const LARGEST_BINDING: u64 = (4 << 30) - 256;
/// The kernels' needs, beyond what WebGPU promises. Every desktop GPU of the last ten years has it.
const WORKGROUP_MEMORY: u32 = 32 << 10;

pub struct Device {
    pub raw: wgpu::Device,
    pub queue: wgpu::Queue,
    pub info: wgpu::AdapterInfo,
    pub limits: wgpu::Limits,
    pipelines: Pipelines,
    /// The first error that no scope caught, or the loss of the device. Nothing runs after it.
    failure: Arc<OnceLock<String>>,
}

/// Work that has been submitted, and the buffer that will hold its results.
pub struct Pending {
    submission: SubmissionIndex,
    /// With the number of its bytes that are wanted.
    results: Option<(Buffer, u64, Receiver<bool>)>,
}

impl Device {
    pub fn open(api: Api, software: Software) -> Result<Self> {
        let adapter = adapter::choose(api, software)?;
        let (info, limits) = (adapter.get_info(), adapter.limits());
        if limits.max_compute_workgroup_storage_size < WORKGROUP_MEMORY
            || limits.max_compute_invocations_per_workgroup < 256
        {
            let lack = format!("workgroups of 256 threads with {WORKGROUP_MEMORY} bytes of memory");
            return Err(Error::Unsupported(format!("{} has no {lack}", info.name)));
        }
        let descriptor = wgpu::DeviceDescriptor {
            required_features: adapter.features() & wgpu::Features::TIMESTAMP_QUERY,
            required_limits: limits.clone(),
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        let (raw, queue) = pollster::block_on(adapter.request_device(&descriptor))
            .map_err(|cause| Error::Device(format!("cannot open {}: {cause}", info.name)))?;
        let failure = Arc::new(OnceLock::new());
        let (uncaught, lost) = (Arc::clone(&failure), Arc::clone(&failure));
        raw.on_uncaptured_error(Arc::new(move |error| _ = uncaught.set(format!("the GPU failed: {error}"))));
        raw.set_device_lost_callback(move |_, cause| _ = lost.set(lost_device(&cause)));
        Ok(Self { pipelines: Pipelines::new(&raw), raw, queue, info, limits, failure })
    }

    /// For people: the name, the API and the driver.
    pub fn describe(&self) -> String {
        let wgpu::AdapterInfo { name, backend, driver_info, .. } = &self.info;
        let driver = if driver_info.is_empty() { String::new() } else { format!(", driver {driver_info}") };
        format!("{name} through {backend:?}{driver}")
    }

    /// Whether it is a GPU whose memory is the host's.
    pub fn is_integrated(&self) -> bool {
        self.info.device_type == DeviceType::IntegratedGpu
    }

    pub fn is_software(&self) -> bool {
        self.info.device_type == DeviceType::Cpu
    }

    pub fn largest_binding(&self) -> usize {
        self.limits.max_storage_buffer_binding_size.min(self.limits.max_buffer_size).min(LARGEST_BINDING) as usize
    }

    /// Fails if anything has gone wrong on the device.
    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |cause| Err(Error::Device(cause.clone())))
    }

    /// Whether the wait ended well. wgpu panics if it finds the device lost meanwhile.
    fn poll(&self, wait: wgpu::PollType) -> bool {
        catch_unwind(AssertUnwindSafe(|| self.raw.poll(wait))).is_ok_and(|status| status.is_ok())
    }

    /// Notes that the device has stopped answering.
    fn lose(&self) -> Error {
        Error::Device(self.failure.get_or_init(|| lost_device("")).clone())
    }

    /// Runs `work`, and returns what wgpu has to say against it. That leaves the device usable.
    fn scoped<T>(&self, purpose: &str, work: impl FnOnce() -> T) -> Result<T> {
        use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
        let scopes = [OutOfMemory, Validation, Internal].map(|filter| self.raw.push_error_scope(filter));
        let result = work();
        let errors: Vec<_> = scopes.into_iter().rev().filter_map(|scope| pollster::block_on(scope.pop())).collect();
        if !errors.is_empty() {
            // Every call fails on a lost device, and only a poll reports the loss.
            self.poll(wgpu::PollType::wait_indefinitely());
        }
        self.check()?;
        match errors.last() {
            None => Ok(result),
            Some(wgpu::Error::OutOfMemory { .. }) => {
                Err(Error::OutOfMemory(format!("the GPU has no room for {purpose}")))
            }
            Some(error) => Err(Error::Device(format!("the GPU refused {purpose}: {error}"))),
        }
    }

    /// A zeroed buffer that kernels can use, and that can be copied from and to.
    pub fn buffer(&self, bytes: usize, purpose: &str) -> Result<Buffer> {
        let usage = BufferUsages::STORAGE | BufferUsages::UNIFORM | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        self.buffer_for(usage, bytes, purpose)
    }

    /// A buffer for [`submit`](Self::submit) to read results from.
    pub fn results_buffer(&self, bytes: usize) -> Result<Buffer> {
        self.buffer_for(BufferUsages::MAP_READ | BufferUsages::COPY_DST, bytes, "results")
    }

    pub fn buffer_for(&self, usage: BufferUsages, bytes: usize, purpose: &str) -> Result<Buffer> {
        // A binding holds at least one element, of up to 16 bytes.
        let size = bytes.max(1).next_multiple_of(16) as u64;
        let (purpose, most) = (format!("{size} bytes of {purpose}"), self.limits.max_buffer_size);
        if size > most {
            return Err(Error::OutOfMemory(format!("{purpose}, where the GPU's largest buffer has {most}")));
        }
        let descriptor = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        self.scoped(&purpose, || self.raw.create_buffer(&descriptor))
    }

    /// Writes before the next submission, through a staging copy that lives until that has run.
    pub fn write(&self, buffer: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.scoped("an upload", || self.queue.write_buffer(buffer, offset as u64, bytes))
    }

    pub fn commands(&self, record: impl FnOnce(&mut CommandEncoder)) -> CommandBuffer {
        let mut encoder = self.raw.create_command_encoder(&Default::default());
        record(&mut encoder);
        encoder.finish()
    }

    /// Starts the commands. `results` is a [`results_buffer`](Self::results_buffer) with how many bytes they copy to it.
    pub fn submit(
        &self,
        commands: impl IntoIterator<Item = CommandBuffer>,
        results: Option<(&Buffer, usize)>,
    ) -> Result<Pending> {
        let submission = self.queue.submit(commands);
        self.check()?;
        let submission = submission.ok_or_else(|| self.lose())?;
        let results = results.filter(|&(_, bytes)| bytes > 0).map(|(buffer, bytes)| {
            let (sender, receiver) = channel();
            buffer.map_async(wgpu::MapMode::Read, ..bytes as u64, move |result| _ = sender.send(result.is_ok()));
            (buffer.clone(), bytes as u64, receiver)
        });
        Ok(Pending { submission, results })
    }

    /// Waits for the work, and returns its results.
    pub fn finish(&self, pending: Pending) -> Result<Vec<u32>> {
        self.check()?;
        let wait = wgpu::PollType::Wait { submission_index: Some(pending.submission), timeout: None };
        let is_mapped = self.poll(wait) && pending.results.iter().all(|(_, _, mapped)| mapped.recv() == Ok(true));
        self.check()?;
        if !is_mapped {
            return Err(self.lose());
        }
        let Some((buffer, bytes, _)) = pending.results else { return Ok(Vec::new()) };
        let view =
            buffer.get_mapped_range(..bytes).map_err(|cause| Error::Device(format!("cannot read results: {cause}")))?;
        let words = bytemuck::cast_slice(&view).to_vec();
        drop(view);
        buffer.unmap();
        Ok(words)
    }

    /// These runs of bytes, one after another, as they are after all that has been submitted.
    pub fn read(&self, runs: &[(&Buffer, Range<usize>)]) -> Result<Vec<u32>> {
        let results = self.results_buffer(runs.iter().map(|(_, run)| run.len()).sum())?;
        let mut filled = 0;
        let copies = self.commands(|encoder| {
            for (buffer, run) in runs {
                copy(encoder, (buffer, run.clone()), (&results, filled));
                filled += run.len();
            }
        });
        self.finish(self.submit([copies], Some((&results, filled)))?)
    }

    /// Waits for all that has been written or submitted, which frees its staging copies and the buffers that were dropped.
    pub fn drain(&self) -> Result<()> {
        self.finish(self.submit([], None)?).map(drop)
    }
}

/// Copies a run of bytes, which may be empty, to a place in another buffer.
pub fn copy(
    encoder: &mut CommandEncoder,
    (source, bytes): (&Buffer, Range<usize>),
    (destination, start): (&Buffer, usize),
) {
    if !bytes.is_empty() {
        encoder.copy_buffer_to_buffer(source, bytes.start as u64, destination, start as u64, bytes.len() as u64);
    }
}

fn lost_device(cause: &str) -> String {
    let cause = if cause.is_empty() { String::new() } else { format!(" ({cause})") };
    format!("the GPU was lost{cause}; its driver may have reset it")
}
