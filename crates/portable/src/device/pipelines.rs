//! Compiles kernels, each once, and binds buffers to them. Drivers keep what they compile between runs.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use verbatim_program::Result;
use wgpu::{BindGroup, BindGroupLayout, BindingResource, BufferBindingType};

use super::Device;
use crate::kernel::Kernel;

#[derive(Clone)]
pub struct Pipeline {
    pub raw: wgpu::ComputePipeline,
    /// Of bind group 1.
    layout: BindGroupLayout,
}

pub struct Pipelines {
    /// Of bind group 0, which has the slice of a step.
    step_layout: BindGroupLayout,
    known: Mutex<HashMap<Kernel, Arc<OnceLock<Result<Pipeline>>>>>,
}

impl Pipelines {
    pub fn new(device: &wgpu::Device) -> Self {
        Self { step_layout: layout(device, [false; 2]), known: Mutex::default() }
    }
}

/// A uniform, and then storage buffers.
fn layout(device: &wgpu::Device, are_writable: impl IntoIterator<Item = bool>) -> BindGroupLayout {
    let storage = are_writable.into_iter().map(|is_writable| BufferBindingType::Storage { read_only: !is_writable });
    let entry = |(binding, ty)| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
        count: None,
    };
    let entries: Vec<_> = (0..).zip([BufferBindingType::Uniform].into_iter().chain(storage)).map(entry).collect();
    device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries })
}

impl Device {
    pub fn pipeline(&self, kernel: &Kernel) -> Result<Pipeline> {
        let mut known = self.pipelines.known.lock().unwrap_or_else(PoisonError::into_inner);
        let place = Arc::clone(known.entry(kernel.clone()).or_default());
        drop(known);
        place.get_or_init(|| self.scoped(&format!("the kernel {}", kernel.name()), || self.compile(kernel))).clone()
    }

    fn compile(&self, kernel: &Kernel) -> Pipeline {
        let source =
            wgpu::ShaderModuleDescriptor { label: None, source: wgpu::ShaderSource::Wgsl(kernel.source().into()) };
        // SAFETY: every loop ends, no divisor is zero, and each index comes from lowering or has passed `Step::check`.
        let module = unsafe { self.raw.create_shader_module_trusted(source, wgpu::ShaderRuntimeChecks::unchecked()) };
        let own_layout = layout(&self.raw, kernel.buffers.iter().map(|buffer| buffer.is_writable));
        let layouts = self.raw.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label: None,
            bind_group_layouts: &[Some(&self.pipelines.step_layout), Some(&own_layout)],
            immediate_size: 0,
        });
        let raw = self.raw.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: Some(&layouts),
            module: &module,
            entry_point: Some("main"),
            // No kernel uses a word of workgroup memory that it has not written.
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                zero_initialize_workgroup_memory: false,
            },
            cache: None,
        });
        Pipeline { raw, layout: own_layout }
    }

    /// Bind group 0, with a slice's frame, all its words, and the adapters.
    pub fn bind_step(&self, resources: [BindingResource; 3]) -> Result<BindGroup> {
        self.bind_group(&self.pipelines.step_layout, resources.into())
    }

    /// Bind group 1, with the kernel's parameters and then its buffers.
    pub fn bind(&self, pipeline: &Pipeline, resources: Vec<BindingResource>) -> Result<BindGroup> {
        self.bind_group(&pipeline.layout, resources)
    }

    fn bind_group(&self, layout: &BindGroupLayout, resources: Vec<BindingResource>) -> Result<BindGroup> {
        let entries: Vec<_> =
            (0..).zip(resources).map(|(binding, resource)| wgpu::BindGroupEntry { binding, resource }).collect();
        let descriptor = wgpu::BindGroupDescriptor { label: None, layout, entries: &entries };
        self.scoped("a kernel's buffers", || self.raw.create_bind_group(&descriptor))
    }
}
