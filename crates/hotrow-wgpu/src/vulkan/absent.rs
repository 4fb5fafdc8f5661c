//! Stands in for this folder on Apple's systems, where wgpu has no Vulkan.

use hotrow_backend::Result;

use crate::queue::Opened;

pub enum Pairing {}

impl Pairing {
    pub fn submit(&self, _: &wgpu::Queue, _: wgpu::CommandBuffer, _: u64, _: u64) -> Option<wgpu::SubmissionIndex> {
        match *self {}
    }
}

pub fn memory_bytes(_: &wgpu::Device) -> Option<u64> {
    None
}

pub fn dedicated_buffer(_: &wgpu::Device, _: usize) -> Option<Result<wgpu::Buffer>> {
    None
}

pub fn open_two_queues(_: &wgpu::Adapter, _: &wgpu::DeviceDescriptor<'_>) -> Option<Result<[Opened; 2]>> {
    None
}

pub fn mirror(_: &wgpu::Buffer, _: &wgpu::Device) -> Option<Result<wgpu::Buffer>> {
    None
}
