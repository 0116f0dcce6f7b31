//! Times each dispatch of a step on the device.

use verbatim_program::{Error, Result, Step};
use wgpu::BufferUsages;

use super::PortableExecutor;
use super::encode::{Encoded, Turn};
use super::slices::{Cuts, cut};
use super::workspace::Workspace;

#[derive(Debug, Clone)]
pub struct KernelTime {
    pub label: String,
    pub seconds: f64,
}

impl PortableExecutor {
    /// Runs the first slice of a step of the target, with each dispatch in a pass of its own. No step may be in flight.
    pub fn profile(&mut self, step: &Step) -> Result<Vec<KernelTime>> {
        self.workspace()?.profile(step)
    }
}

impl Workspace {
    fn profile(&mut self, step: &Step) -> Result<Vec<KernelTime>> {
        let (device, pass) = (&self.device, &self.plan.passes[0]);
        if !device.raw.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
            return Err(Error::Unsupported("timing kernels on this GPU".to_owned()));
        }
        self.check(pass, step)?;
        let slices = cut(&step.segments, &self.plan.capacity, Cuts::OutsidePictures)?;
        let encoded = Encoded::new(
            &self.plan,
            pass,
            &slices[0],
            Turn { half: 0, ahead: 1, supplied: &self.supplied, adapters: &self.adapters_of(step)? },
        );
        self.step_buffer.write(device, &encoded.words)?;
        let running = pass.dispatches.iter().zip(&self.launches[0]);
        let running: Vec<_> =
            running.filter_map(|(it, launch)| Some((it, launch, it.workgroups(&encoded.shape)?))).collect();

        let count = 2 * running.len() as u32;
        let query_set = &device.raw.create_query_set(&wgpu::QuerySetDescriptor {
            label: None,
            ty: wgpu::QueryType::Timestamp,
            count,
        });
        let bytes = count as usize * size_of::<u64>();
        let ticks = device.buffer_for(BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC, bytes, "timestamps")?;
        let commands = device.commands(|encoder| {
            for (index, &(_, launch, workgroups)) in (0..).zip(&running) {
                let writes = wgpu::ComputePassTimestampWrites {
                    query_set,
                    beginning_of_pass_write_index: Some(2 * index),
                    end_of_pass_write_index: Some(2 * index + 1),
                };
                launch.record(&mut self.step_buffer.begin_pass(encoder, Some(writes)), workgroups);
            }
            encoder.resolve_query_set(query_set, 0..count, &ticks, 0);
        });
        device.submit([commands], None)?;

        let tick_seconds = f64::from(device.queue.get_timestamp_period()) * 1e-9;
        let ticks = device.read(&[(&ticks, 0..bytes)])?;
        // The low words of the two timestamps are enough.
        let times = running.iter().zip(ticks.chunks(4)).map(|((dispatch, ..), ticks)| KernelTime {
            label: format!("{} {}", dispatch.kernel.name(), dispatch.detail),
            seconds: f64::from(ticks[2].wrapping_sub(ticks[0])) * tick_seconds,
        });
        Ok(times.collect())
    }
}
