//! What the launcher lends a backend while it queues one kernel: a check of each launch, and scratch buffers.

use std::{io::Write, sync::LazyLock};

use crate::{Buffer, Event, Launcher, Memory, Result, SideStream, Stream, error};

/// Whether the environment variable `HOTROW_DEBUG` asks for a wait after every launch.
pub fn is_debugging() -> bool {
    static ASKED: LazyLock<bool> =
        LazyLock::new(|| std::env::var_os("HOTROW_DEBUG").is_some_and(|value| !value.is_empty() && value != "0"));
    *ASKED
}

/// What a backend has while it runs one kernel.
pub struct Launch<'a> {
    pub(crate) launcher: &'a Launcher,
    pub(crate) stream: Stream,
    pub(crate) scratch: &'a mut Vec<Option<Buffer>>,
    /// The stream to queue on in place of [`Self::stream`], if there is one.
    pub side_stream: Option<&'a SideStream>,
    /// Where a backend leaves the end of a lookup's checks, if the lookup asks for that.
    pub checked: Option<Event>,
}

impl Launch<'_> {
    /// The stream to queue on.
    pub fn stream(&self) -> Stream {
        self.stream
    }

    /// Checks and counts one launch. False means that it is empty and must be skipped.
    pub fn admit(&self, name: &str, blocks: usize, block_threads: usize) -> Result<bool> {
        let limits = self.launcher.info().limits;
        for (needed, allowed, unit) in [
            (block_threads, limits.block_threads, "threads a block"),
            (blocks, limits.blocks, "blocks a launch"),
            (blocks.saturating_mul(block_threads), limits.launch_threads, "threads a launch"),
        ] {
            if needed > allowed {
                return Err(error!(Limit, "`{name}` needs {needed} {unit}, and this device allows {allowed}"));
            }
        }
        if blocks == 0 {
            return Ok(false);
        }
        // ROCm ends the process at a memory fault, which leaves only this line to name the kernel.
        if is_debugging() {
            _ = writeln!(std::io::stderr(), "hotrow: launching `{name}`, {blocks} x {block_threads} threads");
        }
        self.launcher.counters().launches.add(1);
        self.launcher.counters().threads.add(blocks * block_threads);
        Ok(true)
    }

    /// Under `HOTROW_DEBUG`, waits for this stream, so that a failure of the device is blamed on the last launch.
    pub fn settle(&self) -> Result<()> {
        if is_debugging() && self.side_stream.is_none() { self.launcher.wait_for(self.stream) } else { Ok(()) }
    }

    /// This stream's scratch buffer `number`, starting with `values`. The stream must be [`Stream::Compute`].
    pub fn scratch_from<T: bytemuck::Pod>(&mut self, number: usize, values: &[T]) -> Result<Buffer> {
        debug_assert_eq!(self.stream, Stream::Compute);
        let buffer = self.scratch(number, size_of_val(values))?;
        self.launcher.upload(&buffer, 0, values).map(|()| buffer)
    }

    /// This stream's scratch buffer `number`, with at least `bytes`, holding whatever the last kernel left there.
    pub fn scratch(&mut self, number: usize, bytes: usize) -> Result<Buffer> {
        self.scratch_by(number + 1, bytes, |launcher, bytes| launcher.allocate("scratch space", bytes, Memory::Device))
    }

    /// This stream's scratch buffer for a copy of a tensor, with at least `bytes`. Kernels may see it through several
    /// bindings, whereas the numbered scratch buffers must each fit one.
    pub fn spanning_scratch(&mut self, bytes: usize) -> Result<Buffer> {
        self.scratch_by(0, bytes, Launcher::allocate_spanning)
    }

    fn scratch_by(
        &mut self,
        number: usize,
        bytes: usize,
        allocate: fn(&Launcher, usize) -> Result<Buffer>,
    ) -> Result<Buffer> {
        if self.scratch.len() <= number {
            self.scratch.resize(number + 1, None);
        }
        if let Some(buffer) = self.scratch[number].take().filter(|buffer| buffer.bytes() >= bytes) {
            return Ok(self.scratch[number].insert(buffer).clone());
        }
        let roomy = self.launcher.info().limits.with_headroom(bytes, 1);
        Ok(self.scratch[number].insert(allocate(self.launcher, roomy)?).clone())
    }
}
