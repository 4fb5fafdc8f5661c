//! The device's own memory: its size, and dedicated allocations of it.

use ash::vk;
use hotrow_backend::Result;
use wgpu::hal::{api::Vulkan, vulkan as hal};

use super::{convert, version_of};
use crate::queue::scoped;

fn memory_properties(device: &hal::Device) -> vk::PhysicalDeviceMemoryProperties {
    // SAFETY: this only reads a property of a live device.
    unsafe {
        device.shared_instance().raw_instance().get_physical_device_memory_properties(device.raw_physical_device())
    }
}

/// The size of the device's largest heap of its own.
pub fn memory_bytes(device: &wgpu::Device) -> Option<u64> {
    // SAFETY: nothing is destroyed through the handle.
    let memory = memory_properties(&*unsafe { device.as_hal::<Vulkan>() }?);
    let heaps = memory.memory_heaps_as_slice().iter();
    heaps.filter(|heap| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL)).map(|heap| heap.size).max()
}

/// A buffer of device memory in a *dedicated allocation*, which is one that the driver knows to hold that buffer alone.
/// A driver may map such memory with larger pages: on an H100, random rows over 16 GB of any other take twice as long.
///
/// Unlike wgpu's own buffers, it does not start zeroed.
pub fn dedicated_buffer(device: &wgpu::Device, bytes: usize) -> Option<Result<wgpu::Buffer>> {
    // SAFETY: nothing of wgpu's is destroyed through the handle.
    let vulkan = unsafe { device.as_hal::<Vulkan>() }?;
    if version_of(vulkan.shared_instance(), vulkan.raw_physical_device()) < vk::API_VERSION_1_1 {
        return None;
    }
    let wrap = |allocated| {
        let (size, usage) = (bytes as u64, crate::memory::DEVICE_USAGE);
        let descriptor = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        // SAFETY: the buffer is this device's, and has the descriptor's size and usages. Its caller zeroes it first.
        scoped(device, || unsafe { device.create_buffer_from_hal::<Vulkan>(allocated, &descriptor) })
    };
    Some(allocate(&vulkan, bytes as u64).map_err(convert).and_then(wrap))
}

fn allocate(vulkan: &hal::Device, bytes: u64) -> Result<hal::Buffer, vk::Result> {
    use vk::BufferUsageFlags as Usage;
    let usage = Usage::STORAGE_BUFFER | Usage::UNIFORM_BUFFER | Usage::TRANSFER_SRC | Usage::TRANSFER_DST;
    let (device, properties) = (vulkan.raw_device(), memory_properties(vulkan));
    // SAFETY: each call is given live handles of one device. They are destroyed once: here on a failure, and otherwise
    // by wgpu, when the last work that uses the buffer has run.
    unsafe {
        let buffer = device.create_buffer(&vk::BufferCreateInfo::default().size(bytes).usage(usage), None)?;
        let needs = device.get_buffer_memory_requirements(buffer);
        // Vulkan lists the fastest and plainest kind of memory first.
        let suits = |&(index, kind): &(u32, &vk::MemoryType)| {
            needs.memory_type_bits >> index & 1 == 1
                && kind.property_flags.contains(vk::MemoryPropertyFlags::DEVICE_LOCAL)
        };
        let bind_memory = || {
            let kind = (0..).zip(properties.memory_types_as_slice()).find(suits);
            let (index, _) = kind.ok_or(vk::Result::ERROR_OUT_OF_DEVICE_MEMORY)?;
            let mut dedicated = vk::MemoryDedicatedAllocateInfo::default().buffer(buffer);
            let wanted = vk::MemoryAllocateInfo::default().allocation_size(needs.size).memory_type_index(index);
            let memory = device.allocate_memory(&wanted.push_next(&mut dedicated), None)?;
            device.bind_buffer_memory(buffer, memory, 0).inspect_err(|_| device.free_memory(memory, None))?;
            Ok(hal::Buffer::from_raw_managed(buffer, memory, 0, needs.size))
        };
        bind_memory().inspect_err(|_| device.destroy_buffer(buffer, None))
    }
}
