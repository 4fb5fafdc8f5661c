//! Checking a caller's own wgpu device, and passing buffers between the caller and hotrow.

use std::{collections::HashMap, sync::Arc};

use hotrow_backend::{Buffer, Result, WeakBuffer, error};
use parking_lot::Mutex;

use crate::{bind_groups::Handle, queue::scoped};

/// Refuses a device whose limits are lower than the kernels need. WebGPU's default limits are enough.
pub(crate) fn check_device(device: &wgpu::Device, queue: &wgpu::Queue) -> Result<()> {
    if device.queue() != *queue {
        return Err(error!(InvalidInput, "`queue` belongs to another device"));
    }
    let (limits, least) = (device.limits(), wgpu::Limits::default());
    macro_rules! check {
        ($($limit:ident)*) => {$(
            if limits.$limit < least.$limit {
                let (name, given, needed) = (stringify!($limit), limits.$limit, least.$limit);
                return Err(error!(InvalidInput, "the device's `{name}` is {given}, and hotrow needs {needed}"));
            }
        )*};
    }
    check! {
        max_storage_buffers_per_shader_stage max_compute_invocations_per_workgroup max_compute_workgroup_size_x
        max_compute_workgroup_storage_size max_compute_workgroups_per_dimension max_bindings_per_bind_group
        max_dynamic_uniform_buffers_per_pipeline_layout max_dynamic_storage_buffers_per_pipeline_layout
    }
    let (binding, alignment) = (limits.max_storage_buffer_binding_size, limits.min_storage_buffer_offset_alignment);
    if binding.min(limits.max_buffer_size) < 64 << 10 || alignment.max(limits.min_uniform_buffer_offset_alignment) > 256
    {
        return Err(error!(InvalidInput, "hotrow needs bindings of 64 KiB, at any multiple of 256 bytes"));
    }
    Ok(())
}

/// The passing of buffers between a caller and the backend that has adopted its device.
pub struct Exchange {
    device: wgpu::Device,
    /// The backend's buffers that the caller has been given a slice of, by id.
    lent: Mutex<HashMap<u64, WeakBuffer>>,
}

impl Exchange {
    /// For a device that has been adopted.
    pub fn new(device: &wgpu::Device) -> Self {
        Self { device: device.clone(), lent: Mutex::default() }
    }

    /// Wraps the first `bytes` of a caller's slice as a buffer. `bytes` must not be 0.
    pub fn adopt(&self, slice: wgpu::BufferSlice<'_>, bytes: usize) -> Result<Buffer> {
        let (buffer, offset, words) = (slice.buffer(), slice.offset(), bytes.next_multiple_of(4) as u64);
        let is_ours = |lent: Buffer| Handle::of(&lent).is_ok_and(|lent| **lent == *buffer);
        if self.lent.lock().values().filter_map(WeakBuffer::upgrade).any(is_ours) {
            return Err(error!(
                InvalidInput,
                "the slice is of one of hotrow's own buffers, which it reuses; pass that tensor instead"
            ));
        }
        let device = &self.device;
        if slice.size() < bytes as u64 || buffer.size() - offset < words {
            return Err(error!(InvalidInput, "the slice has {} bytes, and its shape needs {words}", slice.size()));
        }
        // A trial binding finds a wrong usage or offset, or another device's buffer, before they can spoil a submit.
        let trial = || {
            let ty = wgpu::BufferBindingType::Storage { read_only: true };
            let ty = wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None };
            let entries =
                &[wgpu::BindGroupLayoutEntry { binding: 0, visibility: wgpu::ShaderStages::COMPUTE, ty, count: None }];
            let layout = &device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries });
            let resource =
                wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer, offset, size: wgpu::BufferSize::new(4) });
            let entries = &[wgpu::BindGroupEntry { binding: 0, resource }];
            device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries })
        };
        scoped(device, trial).map_err(|error| error!(InvalidInput, "the slice cannot be bound as storage: {error}"))?;
        Ok(Buffer::adopted(Arc::new(Handle::untracked(buffer.clone())), offset as usize, words as usize))
    }

    /// Notes that the caller is given a slice of one of the backend's own buffers.
    pub fn lend(&self, buffer: &Buffer) {
        let mut lent = self.lent.lock();
        if lent.insert(buffer.id(), buffer.downgrade()).is_none() {
            lent.retain(|_, lent| lent.upgrade().is_some());
        }
    }
}

/// The first `bytes` of a buffer, as whole words and at least one.
pub fn slice_of(buffer: &Buffer, bytes: usize) -> Result<wgpu::BufferSlice<'_>> {
    let start = buffer.start() as u64;
    Ok(Handle::of(buffer)?.slice(start..start + bytes.max(1).next_multiple_of(4) as u64))
}
