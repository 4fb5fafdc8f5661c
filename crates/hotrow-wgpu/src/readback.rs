//! Copies to the host, for callers and for host jobs.

use std::{
    borrow::Cow,
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use hotrow_backend::{Buffer, Download, Error, HostView, Landing, Result, error};
use wgpu::BufferUsages;

use crate::{bind_groups::Handle, queue::Gpu};

const LEAST_READBACK_BYTES: usize = 1 << 20;
const MOST_READBACK_BYTES: usize = 16 << 20;
const LEAST_LANDING_BYTES: usize = 8 << 10;
/// A *round* fills the readback buffer once, and ends with its own number as a stamp.
const STAMP_BYTES: usize = size_of::<u64>();
const ROUND_BYTES: usize = MOST_READBACK_BYTES - 256;

fn failed(error: impl std::fmt::Display) -> Error {
    error!(Device, "reading a buffer back: {error}")
}

impl Gpu {
    /// Waits for the queue and reads the ranges, in as few rounds through one lasting buffer as they fit.
    pub fn download(&self, ranges: &mut [Download<'_>]) -> Result<()> {
        for range in ranges.iter().filter(|range| !range.into.is_empty()) {
            if !Handle::of(range.buffer)?.usage().contains(BufferUsages::COPY_SRC) {
                return Err(error!(InvalidInput, "a buffer cannot be read back without the usage COPY_SRC"));
            }
        }
        let mut lasting = self.readback.lock();
        let all_bytes: usize = ranges.iter().map(|range| range.into.len().next_multiple_of(4)).sum();
        let needed = (all_bytes + STAMP_BYTES).clamp(LEAST_READBACK_BYTES, MOST_READBACK_BYTES).next_power_of_two();
        let create = || self.create_buffer(needed, BufferUsages::MAP_READ | BufferUsages::COPY_DST);
        let readback = lasting.take().filter(|kept| kept.size() >= needed as u64).map_or_else(create, Ok)?;
        let readback = &*lasting.insert(readback);
        let (mut round, mut used) = (Vec::new(), 0);
        for Download { buffer, offset, into } in ranges {
            let offsets = ((buffer.start() + *offset) as u64..).step_by(ROUND_BYTES);
            for (piece, offset) in into.chunks_mut(ROUND_BYTES).zip(offsets) {
                let bytes = piece.len().next_multiple_of(4);
                if used + bytes > ROUND_BYTES {
                    self.collect(readback, std::mem::take(&mut used), std::mem::take(&mut round))?;
                }
                let (source, to) = (Handle::of(buffer)?, used as u64);
                self.encode(|encoder| encoder.copy_buffer_to_buffer(source, offset, readback, to, bytes as u64));
                used += bytes;
                round.push(piece);
            }
        }
        self.collect(readback, used, round)
    }

    /// See [`hotrow_backend::Backend::download_later`].
    pub fn download_later(self: &Arc<Self>, source: &wgpu::Buffer, bytes: Range<usize>) -> Result<Landing> {
        let (length, (sender, mapped)) = (bytes.len() as u64, std::sync::mpsc::channel());
        let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
        let idle = self.landings.lock().pop().filter(|idle| idle.size() >= length);
        let copy = idle.map_or_else(|| self.create_buffer(bytes.len().max(LEAST_LANDING_BYTES), usage), Ok)?;
        self.encode(|encoder| {
            encoder.copy_buffer_to_buffer(source, bytes.start as u64, &copy, 0, length);
            encoder.map_buffer_on_submit(&copy, wgpu::MapMode::Read, ..length, move |outcome| _ = sender.send(outcome));
        });
        let gpu = self.clone();
        Ok(Box::new(move |into| {
            // The copy has run, but the callback comes only with a poll, which may be another thread's.
            let outcome = match mapped.try_recv() {
                Ok(outcome) => outcome,
                Err(_) => gpu.poll(wgpu::PollType::Poll).and_then(|()| mapped.recv().map_err(failed))?,
            };
            gpu.failure.check().and(outcome.map_err(failed))?;
            into.copy_from_slice(&copy.get_mapped_range(..length).map_err(failed)?);
            copy.unmap();
            gpu.landings.lock().push(copy);
            Ok(())
        }))
    }

    /// Stamps a round, waits for it, and copies its `bytes` to `pieces`. The stamp shows that the round ran: on Metal
    /// and DirectX 12 a submit that failed may seem done, and leave the last round's bytes.
    fn collect(&self, readback: &wgpu::Buffer, bytes: usize, pieces: Vec<&mut [u8]>) -> Result<()> {
        let stamp = (self.rounds.fetch_add(1, Relaxed) + 1).to_le_bytes();
        self.upload(readback, bytes, &stamp)?;
        self.collect_stamped(readback, bytes, stamp, pieces)
    }

    fn collect_stamped(
        &self,
        readback: &wgpu::Buffer,
        bytes: usize,
        stamp: [u8; STAMP_BYTES],
        pieces: Vec<&mut [u8]>,
    ) -> Result<()> {
        let submission = self.submit()?;
        let (sender, mapped) = std::sync::mpsc::channel();
        let range = ..(bytes + STAMP_BYTES) as u64;
        self.watching(|| readback.map_async(wgpu::MapMode::Read, range, move |outcome| _ = sender.send(outcome)));
        self.wait(&submission)?;
        // Another thread's poll may be the one that runs the callback.
        mapped.recv().map_err(failed)?.map_err(failed)?;
        let view = readback.get_mapped_range(range).map_err(failed)?;
        if view[bytes..] != stamp {
            self.failure.set(failed("the device did not run its commands"));
        }
        pieces.into_iter().fold(0, |start, piece| {
            piece.copy_from_slice(&view[start..start + piece.len()]);
            start + piece.len().next_multiple_of(4)
        });
        drop(view);
        readback.unmap();
        self.failure.check()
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
        self.gpu.upload(Handle::of(&self.buffers[buffer])?, 4 * words.start, bytemuck::cast_slice(&copy))
    }
}

#[test]
fn a_round_that_did_not_run_fails_the_device() {
    let (opened, _) = match crate::adapter::open(crate::Options::default()) {
        Err(why) if !std::env::var("HOTROW_REQUIRE").is_ok_and(|list| list.contains("wgpu")) => {
            use std::io::Write;
            return writeln!(std::io::stderr(), "SKIPPED a failed download on wgpu: {why}").unwrap();
        }
        opened => opened.unwrap(),
    };
    let gpu = Gpu::new(opened, false, Default::default(), Default::default());
    gpu.download(&mut []).unwrap();
    let readback = gpu.readback.lock().clone().unwrap();
    let error = gpu.collect_stamped(&readback, 0, 2u64.to_le_bytes(), Vec::new()).unwrap_err();
    assert!(error.to_string().contains("did not run") && gpu.download(&mut []).is_err(), "{error}");
}
