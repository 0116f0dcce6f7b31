//! How much memory a GPU has free. wgpu does not say, so this asks Vulkan or Metal.

use verbatim_program::{Error, Result};
use wgpu::DeviceType;

use super::Device;

impl Device {
    pub fn free_memory(&self) -> Result<usize> {
        // A GPU that shares the host's memory can have only what the host has left, whatever its driver says.
        let host = (self.info.device_type != DeviceType::DiscreteGpu).then(verbatim_host::free_memory).flatten();
        let free = [unused_budget(&self.raw), host].into_iter().flatten().min();
        free.ok_or_else(|| Error::Unsupported("this GPU does not say how much memory it has".to_owned()))
    }
}

/// What is left of the working set that Metal recommends.
#[cfg(target_vendor = "apple")]
fn unused_budget(device: &wgpu::Device) -> Option<usize> {
    use objc2_metal::MTLDevice;

    // SAFETY: the handle is only read from, and is not destroyed.
    let device = unsafe { device.as_hal::<wgpu::hal::api::Metal>() }?;
    let device = device.raw_device();
    Some((device.recommendedMaxWorkingSetSize() as usize).saturating_sub(device.currentAllocatedSize()))
}

/// What is left of the budget for the largest heap on the device, or its size if the driver keeps no budgets.
#[cfg(not(target_vendor = "apple"))]
fn unused_budget(device: &wgpu::Device) -> Option<usize> {
    use ash::vk;

    // SAFETY: the handle is only read from, and is not destroyed.
    let device = unsafe { device.as_hal::<wgpu::hal::api::Vulkan>() }?;
    let (instance, physical) = (device.shared_instance().raw_instance(), device.raw_physical_device());
    // SAFETY: the physical device is this instance's.
    let properties = unsafe { instance.get_physical_device_memory_properties(physical) };
    let heaps = properties.memory_heaps_as_slice().iter().enumerate();
    let local = heaps.filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    let (index, heap) = local.max_by_key(|(_, heap)| heap.size)?;
    if !device.enabled_device_extensions().contains(&ash::ext::memory_budget::NAME) {
        return Some(heap.size as usize);
    }
    let mut budgets = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut query = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budgets);
    // SAFETY: as above, and the extension that defines the budgets is enabled.
    unsafe { instance.get_physical_device_memory_properties2(physical, &mut query) };
    Some(budgets.heap_budget[index].saturating_sub(budgets.heap_usage[index]) as usize)
}
