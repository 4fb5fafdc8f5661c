//! Copies to the host, for callers and for host jobs.

use std::{borrow::Cow, ops::Range, sync::Arc};

use hotrow_backend::{Buffer, Download, Error, HostView, Result};
use wgpu::BufferUsages;

use crate::queue::Gpu;

const LEAST_READBACK_BYTES: usize = 1 << 20;
const READBACK_BYTES: usize = 16 << 20;

fn failed(error: impl std::fmt::Display) -> Error {
    Error::Device(format!("reading a buffer back: {error}"))
}

impl Gpu {
    /// Waits for the queue and reads the ranges, in as few rounds through one lasting buffer as they fit.
    pub fn download(&self, ranges: &mut [Download<'_>]) -> Result<()> {
        for range in ranges.iter().filter(|range| !range.into.is_empty()) {
            if !range.buffer.handle::<wgpu::Buffer>()?.usage().contains(BufferUsages::COPY_SRC) {
                return Err(Error::Unfit("a buffer cannot be read back without the usage COPY_SRC".into()));
            }
        }
        let mut lasting = self.readback.lock();
        let all_bytes: usize = ranges.iter().map(|range| range.into.len().next_multiple_of(4)).sum();
        let needed = all_bytes.clamp(LEAST_READBACK_BYTES, READBACK_BYTES).next_power_of_two();
        let create = || self.create_buffer(needed, BufferUsages::MAP_READ | BufferUsages::COPY_DST);
        let readback = lasting.take().filter(|kept| kept.size() >= needed as u64).map_or_else(create, Ok)?;
        let readback = &*lasting.insert(readback);
        let (mut round, mut used) = (Vec::new(), 0);
        for Download { buffer, offset, into } in ranges {
            let offsets = ((buffer.start() + *offset) as u64..).step_by(READBACK_BYTES);
            for (piece, offset) in into.chunks_mut(READBACK_BYTES).zip(offsets) {
                let bytes = piece.len().next_multiple_of(4);
                if used + bytes > READBACK_BYTES {
                    self.collect(readback, std::mem::take(&mut used), std::mem::take(&mut round))?;
                }
                let (source, to) = (buffer.handle()?, used as u64);
                self.encode(|encoder| encoder.copy_buffer_to_buffer(source, offset, readback, to, bytes as u64));
                used += bytes;
                round.push(piece);
            }
        }
        self.collect(readback, used, round)
    }

    fn collect(&self, readback: &wgpu::Buffer, bytes: usize, pieces: Vec<&mut [u8]>) -> Result<()> {
        let submission = self.submit()?;
        let (sender, mapped) = std::sync::mpsc::channel();
        let range = ..bytes.max(4) as u64;
        self.watching(|| readback.map_async(wgpu::MapMode::Read, range, move |outcome| _ = sender.send(outcome)));
        self.wait(&submission)?;
        // Another thread's poll may be the one that runs the callback.
        mapped.recv().map_err(failed)?.map_err(failed)?;
        let view = readback.get_mapped_range(range).map_err(failed)?;
        pieces.into_iter().fold(0, |start, piece| {
            piece.copy_from_slice(&view[start..start + piece.len()]);
            start + piece.len().next_multiple_of(4)
        });
        drop(view);
        readback.unmap();
        Ok(())
    }
}

/// A host job's buffers, which are in device memory and so are copied.
pub struct CopyingView {
    pub gpu: Arc<Gpu>,
    pub buffers: Vec<Buffer>,
}

impl HostView for CopyingView {
    fn read(&self, buffer: usize, words: Range<usize>) -> Result<Cow<'_, [u32]>> {
        let mut copy = vec![0; words.len()];
        if !copy.is_empty() {
            let into = bytemuck::cast_slice_mut(&mut copy);
            self.gpu.download(&mut [Download { buffer: &self.buffers[buffer], offset: 4 * words.start, into }])?;
        }
        Ok(Cow::Owned(copy))
    }

    fn write(&self, buffer: usize, words: Range<usize>, fill: &mut dyn FnMut(&mut [u32]) -> Result<()>) -> Result<()> {
        let mut copy = vec![0; words.len()];
        fill(&mut copy)?;
        self.gpu.upload(self.buffers[buffer].handle()?, 4 * words.start, bytemuck::cast_slice(&copy))
    }
}
