//! Uploads go through pinned memory, because a copy from ordinary memory may wait for the stream.

use std::sync::Arc;

use hotrow_backend::{Error, Result};

use crate::{
    Address,
    resources::{Context, OwnedEvent, OwnedStream, Region},
};

const BLOCK_BYTES: usize = 4 << 20;
const BLOCKS: usize = 16;

/// A ring of pinned blocks, each filled before the next is begun.
pub struct Staging {
    context: Arc<Context>,
    ring: Region,
    /// When each block's copies are over.
    emptied: [Option<OwnedEvent>; BLOCKS],
    /// The first free byte of the ring.
    next: usize,
}

impl Staging {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let ring = Region::on_host(context, BLOCKS * BLOCK_BYTES)?;
        Ok(Self { context: context.clone(), ring, emptied: Default::default(), next: 0 })
    }

    /// # Safety
    /// `to` has room for `data`, and every call names the same stream.
    pub unsafe fn upload(&mut self, stream: &OwnedStream, mut to: Address, mut data: &[u8]) -> Result<()> {
        let memory = self.ring.host.as_ref().ok_or_else(|| Error::Device("staging memory is not mapped".into()))?;
        while !data.is_empty() {
            let block = self.next / BLOCK_BYTES;
            if let Some(emptied) = self.emptied[block].take()
                && !emptied.is_done()?
            {
                self.context.counters.stalls.add(1);
                emptied.wait()?;
            }
            let (piece, rest) = data.split_at(data.len().min(BLOCK_BYTES - self.next % BLOCK_BYTES));
            // SAFETY: no queued copy reads this part of the ring any more, and the caller vouches for `to`.
            unsafe {
                let staged = memory.slice_mut(self.next..self.next + piece.len());
                staged.copy_from_slice(piece);
                self.context
                    .queue(|driver| driver.copy(stream.handle(), to, staged.as_ptr() as Address, piece.len()))?;
            }
            (to, data) = (to + piece.len() as Address, rest);
            self.next = (self.next + piece.len()).next_multiple_of(256) % memory.bytes();
            if self.next.is_multiple_of(BLOCK_BYTES) {
                self.emptied[block] = Some(stream.record()?);
            }
        }
        Ok(())
    }
}
