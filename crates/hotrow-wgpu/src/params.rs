//! The uniform buffers that carry launches' parameters, where those cannot be immediate.

use hotrow_backend::Result;
use wgpu::BufferUsages;

use crate::{
    bind_groups::{Binding, Handle},
    queue::Gpu,
};

/// A launch's parameters start at a multiple of this, the largest alignment that a uniform binding can demand.
const ALIGNMENT: usize = 256;
/// The size of one buffer.
pub const BLOCK_BYTES: usize = 64 << 10;

/// The parameters of the next submit.
#[derive(Default)]
pub struct ParamsBlocks {
    bytes: Vec<u8>,
    /// More are added as needed, so that no kernel is split between submits.
    blocks: Vec<Handle>,
}

impl ParamsBlocks {
    /// Adds one launch's parameters, within one block, and returns where they will be.
    pub fn stage(&mut self, gpu: &Gpu, params: &[u8]) -> Result<Binding<'_>> {
        let aligned = self.bytes.len().next_multiple_of(ALIGNMENT);
        let start = aligned.max((aligned + params.len() - 1) / BLOCK_BYTES * BLOCK_BYTES);
        if self.blocks.len() == start / BLOCK_BYTES {
            let block = gpu.create_buffer(BLOCK_BYTES, BufferUsages::UNIFORM | BufferUsages::COPY_DST)?;
            self.blocks.push(gpu.bind_groups.track(block));
        }
        self.bytes.resize(start, 0);
        self.bytes.extend_from_slice(params);
        Ok((&self.blocks[start / BLOCK_BYTES], start % BLOCK_BYTES..start % BLOCK_BYTES + params.len()))
    }

    /// Writes them so that they land after earlier submits, and before the next.
    pub fn write(&mut self, queue: &wgpu::Queue) {
        for (block, bytes) in self.blocks.iter().zip(self.bytes.chunks(BLOCK_BYTES)) {
            queue.write_buffer(block, 0, bytes);
        }
        self.bytes.clear();
    }
}
