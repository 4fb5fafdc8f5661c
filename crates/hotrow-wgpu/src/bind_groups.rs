//! Keeps bind groups for the next launch that binds the same bytes, since making one costs more than the launch.
//!
//! A bind group keeps its buffers alive, so it is dropped as soon as hotrow drops any of them.

use std::{
    collections::HashMap,
    ops::{Deref, Range},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use hotrow_backend::{Buffer, Result, calls};
use parking_lot::Mutex;

use crate::pipeline::Pipeline;

/// Past this many, all are dropped. A step uses a few dozen for each batch in flight.
const MOST_KEPT: usize = 1024;

/// A pipeline's number, and each binding's buffer and bytes.
type Key = (usize, Vec<(u64, Range<usize>)>);

/// The bytes of a buffer that a launch sees.
pub type Binding<'a> = (&'a Handle, Range<usize>);

/// What a [`Buffer`] of this backend holds.
pub struct Handle {
    buffer: wgpu::Buffer,
    id: u64,
    /// Nothing for a buffer whose bind groups are not kept.
    bind_groups: Option<BindGroups>,
    /// The buffer as the second queue sees it, once it has.
    pub mirror: OnceLock<Box<Handle>>,
}

impl Handle {
    /// For a caller's buffer, which the caller may destroy at any time.
    pub fn untracked(buffer: wgpu::Buffer) -> Self {
        Self { buffer, id: 0, bind_groups: None, mirror: OnceLock::new() }
    }

    pub fn of(buffer: &Buffer) -> Result<&Self> {
        buffer.handle()
    }
}

impl Deref for Handle {
    type Target = wgpu::Buffer;

    fn deref(&self) -> &wgpu::Buffer {
        &self.buffer
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if let Some(BindGroups(kept)) = &self.bind_groups {
            kept.lock().retain(|(_, bound), _| bound.iter().all(|(id, _)| *id != self.id));
        }
    }
}

#[derive(Clone, Default)]
pub struct BindGroups(Arc<Mutex<HashMap<Key, wgpu::BindGroup>>>);

impl BindGroups {
    pub fn track(&self, buffer: wgpu::Buffer) -> Handle {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Handle { buffer, id: NEXT_ID.fetch_add(1, Relaxed), bind_groups: Some(self.clone()), mirror: OnceLock::new() }
    }

    /// `bindings` are in the order of the pipeline's, and none is empty.
    pub fn get(&self, device: &wgpu::Device, pipeline: &Pipeline, bindings: &[Binding<'_>]) -> wgpu::BindGroup {
        if bindings.iter().any(|(handle, _)| handle.bind_groups.is_none()) {
            return create(device, pipeline, bindings);
        }
        let key = (pipeline.number, bindings.iter().map(|(handle, bytes)| (handle.id, bytes.clone())).collect());
        let mut kept = self.0.lock();
        if kept.len() == MOST_KEPT {
            kept.clear();
        }
        kept.entry(key).or_insert_with(|| create(device, pipeline, bindings)).clone()
    }
}

fn create(device: &wgpu::Device, pipeline: &Pipeline, bindings: &[Binding<'_>]) -> wgpu::BindGroup {
    let entries = pipeline.resources.iter().zip(bindings).map(|(resource, (handle, bytes))| {
        let (offset, size) = (bytes.start as u64, wgpu::BufferSize::new(bytes.len() as u64));
        let bound = wgpu::BufferBinding { buffer: &handle.buffer, offset, size };
        wgpu::BindGroupEntry { binding: resource.number, resource: wgpu::BindingResource::Buffer(bound) }
    });
    calls::note("bind_group");
    let (label, layout) = (Some(pipeline.entry), &pipeline.layout);
    device.create_bind_group(&wgpu::BindGroupDescriptor { label, layout, entries: &Vec::from_iter(entries) })
}
