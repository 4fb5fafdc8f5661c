//! Timing commands by the device's clock.

use std::{sync::Arc, time::Duration};

use hotrow_backend::{Buffer, Download, Result, Stopwatch, error};
use wgpu::{BufferUsages, Features};

use crate::{
    bind_groups::Handle,
    queue::{Gpu, scoped},
};

pub const CLOCK: Features = Features::TIMESTAMP_QUERY.union(Features::TIMESTAMP_QUERY_INSIDE_ENCODERS);

/// Runs `add`, which adds commands, and times them.
pub fn around(gpu: &Arc<Gpu>, add: impl FnOnce() -> Result<()>) -> Result<Stopwatch> {
    if !gpu.device.features().contains(CLOCK) {
        add()?;
        return Ok(Box::new(|| Err(error!(Unavailable, "this adapter has no timestamps between commands"))));
    }
    let mut ticks = [0u64; 2];
    let descriptor = wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count: 2 };
    let readings = scoped(&gpu.device, || gpu.device.create_query_set(&descriptor))?;
    let resolved = gpu.create_buffer(size_of_val(&ticks), BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC)?;
    gpu.encode(|encoder| encoder.write_timestamp(&readings, 0));
    add()?;
    gpu.encode(|encoder| encoder.write_timestamp(&readings, 1));
    let gpu = gpu.clone();
    Ok(Box::new(move || {
        gpu.encode(|encoder| encoder.resolve_query_set(&readings, 0..2, &resolved, 0));
        let buffer = &Buffer::adopted(Arc::new(Handle::untracked(resolved)), 0, size_of_val(&ticks));
        gpu.download(&mut [Download { buffer, offset: 0, into: bytemuck::cast_slice_mut(&mut ticks) }])?;
        Ok(Duration::from_secs_f64(ticks[1].saturating_sub(ticks[0]) as f64 * gpu.nanos_a_tick() / 1e9))
    }))
}
