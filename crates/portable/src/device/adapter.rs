//! Chooses among a machine's GPUs.

use std::fmt;

use verbatim_program::{Error, Result};
use wgpu::{Adapter, Backends, DeviceType};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Api {
    Vulkan,
    Metal,
}

impl Api {
    /// The one that this operating system has.
    pub const NATIVE: Self = if cfg!(target_vendor = "apple") { Self::Metal } else { Self::Vulkan };
}

impl fmt::Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// Whether a driver that computes on the CPU, such as lavapipe, counts as a GPU. It is far slower than the CPU back end.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Software {
    Allowed,
    Skipped,
}

/// The first GPU with memory of its own, or else the first of any kind.
pub fn choose(api: Api, software: Software) -> Result<Adapter> {
    if api != Api::NATIVE {
        return Err(Error::NoDevice(format!("this system has {}, and not {api}", Api::NATIVE)));
    }
    let backends = if api == Api::Metal { Backends::METAL } else { Backends::VULKAN };
    let plain = wgpu::InstanceDescriptor::new_without_display_handle();
    let instance =
        wgpu::Instance::new(wgpu::InstanceDescriptor { backends, flags: wgpu::InstanceFlags::empty(), ..plain });
    let rank = |adapter: &Adapter| match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => Some(0),
        DeviceType::IntegratedGpu => Some(1),
        DeviceType::VirtualGpu | DeviceType::Other => Some(2),
        DeviceType::Cpu => (software == Software::Allowed).then_some(3),
    };
    let adapters = pollster::block_on(instance.enumerate_adapters(backends));
    adapters.into_iter().filter(|adapter| rank(adapter).is_some()).min_by_key(rank).ok_or_else(|| {
        let needs = if api == Api::Vulkan { " (it needs a driver, and the loader libvulkan.so.1)" } else { "" };
        Error::NoDevice(format!("no GPU was found through {api}{needs}"))
    })
}
