//! Brings a few of the device's counts to the host while later work runs.

use crate::{Buffer, Event, HostAccess, Landing, Launcher, Memory, Result, Stream, kernel::CopyBytes};

/// Room for a copy of the start of a buffer, as the compute stream left it at some point.
pub struct Reading {
    copy: Buffer,
    bytes: usize,
    under_way: parking_lot::Mutex<Option<(Landing, Event)>>,
}

impl Reading {
    /// Allocates room for `bytes`.
    pub fn new(launcher: &Launcher, bytes: usize) -> Result<Self> {
        let memory =
            if launcher.info().host_access == HostAccess::Shared { Memory::HostVisible } else { Memory::Device };
        Ok(Self { copy: launcher.allocate("a copy of counts", bytes, memory)?, bytes, under_way: None.into() })
    }

    /// Queues the copy, in place of any that has not been finished.
    pub fn start(&mut self, launcher: &Launcher, from: &Buffer) -> Result<()> {
        let (from, to, bytes) = (from.clone(), self.copy.clone(), self.bytes);
        *self.under_way.get_mut() = None;
        launcher.run(Stream::Compute, CopyBytes { from, from_offset: 0, to, to_offset: 0, bytes })?;
        // SAFETY: `finish` calls the landing only after the event, which follows the copy. Only this method writes the
        // buffer, and it first drops the last landing.
        let landing = unsafe { launcher.backend().download_later(Stream::Compute, &self.copy, 0..bytes) }?;
        *self.under_way.get_mut() = Some((landing, launcher.record(Stream::Compute)?));
        Ok(())
    }

    /// Returns the counts, if a copy was started. If the device has not come that far, it blocks and counts a stall.
    pub fn finish(&mut self, launcher: &Launcher) -> Result<Option<Vec<u64>>> {
        let Some((landing, arrival)) = self.under_way.get_mut().take() else { return Ok(None) };
        launcher.stall_until(&arrival)?;
        let mut counts = vec![0; self.bytes / size_of::<u64>()];
        landing(bytemuck::cast_slice_mut(&mut counts)).map(|()| Some(counts))
    }
}
