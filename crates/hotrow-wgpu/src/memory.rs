//! Allocating the buffers that kernels use.

use std::sync::Arc;

use hotrow_backend::{Allocation, HostAccess, Memory, Result, Stream, error};
use wgpu::BufferUsages;

use crate::{WgpuBackend, bind_groups::Handle, vulkan};

pub const USAGE: BufferUsages = BufferUsages::STORAGE.union(BufferUsages::COPY_SRC).union(BufferUsages::COPY_DST);
pub const DEVICE_USAGE: BufferUsages = USAGE.union(BufferUsages::UNIFORM);
/// The usage `MAP_READ` is what puts a buffer in host memory. It is never mapped.
const HOST_USAGE: BufferUsages = USAGE.union(BufferUsages::MAP_READ);
/// A buffer of this size is worth an allocation and a submit of its own. Some drivers allow only 4,096 allocations.
const LARGE_BYTES: usize = 16 << 20;

impl WgpuBackend {
    /// The most bytes that one submit zeroes or initializes. AMD's and Windows' watchdogs reset a device whose submit
    /// takes about two seconds, and a slow link moves this much in a tenth of one.
    pub(crate) fn bulk_bytes(&self) -> usize {
        self.info.limits.binding_bytes.min(256 << 20)
    }

    pub(crate) fn allocate_zeroed(&self, bytes: usize, memory: Memory) -> Result<Allocation> {
        let on_host = memory == Memory::HostVisible && self.info.host_access == HostAccess::Kernels;
        if on_host || self.info.uses_host_memory {
            hotrow_backend::host::check_fits(bytes)?;
        }
        self.gpu.failure.check()?;
        let dedicated = (!on_host && bytes >= LARGE_BYTES).then(|| vulkan::dedicated_buffer(&self.gpu.device, bytes));
        let buffer = match dedicated.flatten() {
            Some(buffer) => buffer.map_err(|error| error.during(format_args!("{bytes} bytes")))?,
            None => self.gpu.create_buffer(bytes, if on_host { HOST_USAGE } else { DEVICE_USAGE })?,
        };
        if bytes >= LARGE_BYTES.min(self.bulk_bytes() / 2) {
            self.zero_in_pieces(&buffer)?;
        } else if self.fetcher.is_some() {
            // wgpu zeroes a buffer at its first use on the first queue, which could erase what the second had written.
            self.gpu.encode(|encoder| encoder.clear_buffer(&buffer, 0, None));
        }
        Ok(Allocation { handle: Arc::new(self.gpu.bind_groups.track(buffer)), host: None })
    }

    /// A buffer as the queue of `stream` sees it.
    pub(crate) fn seen_by<'a>(&self, stream: Stream, handle: &'a Handle) -> Result<&'a Handle> {
        let Some(fetcher) = self.fetcher.as_ref().filter(|_| stream == Stream::Fetch) else { return Ok(handle) };
        if let Some(mirror) = handle.mirror.get() {
            return Ok(mirror);
        }
        // The first queue may not have zeroed the buffer yet.
        fetcher.follow(&self.gpu, &self.gpu.latest())?;
        let mirror =
            vulkan::mirror(handle, &fetcher.device).ok_or_else(|| error!(Device, "a buffer is not Vulkan's"))??;
        Ok(handle.mirror.get_or_init(|| Box::new(fetcher.bind_groups.track(mirror))))
    }

    /// wgpu would zero a buffer of its own at the first use, in one submit with all the other buffers of that step.
    fn zero_in_pieces(&self, buffer: &wgpu::Buffer) -> Result<()> {
        let (bytes, piece) = (buffer.size(), self.bulk_bytes() as u64);
        (0..bytes).step_by(piece as usize).try_for_each(|start| {
            let length = Some(piece.min(bytes - start));
            self.gpu.watching(|| self.gpu.encode(|encoder| encoder.clear_buffer(buffer, start, length)));
            self.gpu.submit().map(drop)
        })
    }
}
