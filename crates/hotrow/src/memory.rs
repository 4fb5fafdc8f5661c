//! Counting the memory of a set of tables. They allocate through an [`Allocator`], so the same code that builds them
//! can say beforehand what they will take.

use std::{cell::Cell, iter::Sum, ops::Add, sync::Arc};

use bytemuck::Pod;
use hotrow_backend::{
    Buffer, HostAccess, Info, Launcher, Memory, RowFormat, RowOrder, Rows, Stream, host, kernel::CopyBytes,
};

use crate::Result;

/// The memory of a set of [`crate::Tables`]: their rows, their cache, and the buffers of their batches. It leaves out
/// tensors, which belong to the caller, and what the driver takes for itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUse {
    /// Bytes of device memory. On the CPU and on an integrated GPU, these come out of host memory too.
    pub device_bytes: u64,
    /// Bytes of host memory. A store counts as its whole L2 cache and write buffers, even before they fill.
    pub host_bytes: u64,
}

impl MemoryUse {
    pub(crate) fn on_device(bytes: usize) -> Self {
        Self { device_bytes: bytes as u64, host_bytes: 0 }
    }

    pub(crate) fn on_host(bytes: usize) -> Self {
        Self { device_bytes: 0, host_bytes: bytes as u64 }
    }
}

impl Add for MemoryUse {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            device_bytes: self.device_bytes.saturating_add(other.device_bytes),
            host_bytes: self.host_bytes.saturating_add(other.host_bytes),
        }
    }
}

impl Sum for MemoryUse {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), Add::add)
    }
}

/// Allocates zeroed memory, and sums it. Each method takes a `what` that names the memory in errors.
pub(crate) struct Allocator<'a> {
    launcher: &'a Launcher,
    /// Whether it only sums. The buffers that it then returns have no memory, and its arrays have no rows.
    is_dry: bool,
    used: Cell<MemoryUse>,
}

impl<'a> Allocator<'a> {
    pub fn new(launcher: &'a Launcher) -> Self {
        Self { launcher, is_dry: false, used: Cell::default() }
    }

    pub fn dry(launcher: &'a Launcher) -> Self {
        Self { is_dry: true, ..Self::new(launcher) }
    }

    /// An allocator like this one, with a sum of its own.
    pub fn fresh(&self) -> Self {
        Self { used: Cell::default(), ..*self }
    }

    pub fn info(&self) -> &Info {
        self.launcher.info()
    }

    pub fn used(&self) -> MemoryUse {
        self.used.get()
    }

    /// Counts memory that is allocated elsewhere.
    pub fn note(&self, more: MemoryUse) {
        self.used.set(self.used() + more);
    }

    fn is_on_host(&self, memory: Memory) -> bool {
        memory == Memory::HostVisible && self.info().host_access != HostAccess::None
    }

    fn count(&self, bytes: usize, memory: Memory) {
        self.note(if self.is_on_host(memory) { MemoryUse::on_host(bytes) } else { MemoryUse::on_device(bytes) });
    }

    pub fn buffer(&self, what: &str, bytes: usize, memory: Memory) -> Result<Buffer> {
        self.count(bytes, memory);
        if self.is_dry {
            Ok(Buffer::adopted(Arc::new(()), 0, bytes))
        } else {
            self.launcher.allocate(what, bytes, memory)
        }
    }

    /// Device memory that holds `values`.
    pub fn holding<T: Pod>(&self, what: &str, values: &[T]) -> Result<Buffer> {
        let buffer = self.buffer(what, size_of_val(values), Memory::Device)?;
        if !self.is_dry {
            self.launcher.upload(&buffer, 0, values)?;
        }
        Ok(buffer)
    }

    pub fn rows(&self, what: &str, count: u64, format: RowFormat, order: RowOrder, memory: Memory) -> Result<Rows> {
        let row_bytes = match order {
            RowOrder::Planar => format.bytes(),
            RowOrder::Packed => 4 * format.packed_pitch(),
        };
        let bytes = (count as usize).saturating_mul(row_bytes);
        self.count(bytes, memory);
        if self.is_dry {
            return Ok(Rows::none(format));
        }
        if memory == Memory::HostVisible || self.info().uses_host_memory {
            host::check_fits(bytes).map_err(|error| error.during(what))?;
        }
        let page = |bytes| self.launcher.allocate(what, bytes, memory);
        Rows::allocate(count, format, order, self.info().limits.binding_bytes, page)
    }
}

/// Queues the copy of all the rows `from` one array `to` the start of a longer one of the same format and `order`.
pub(crate) fn copy_rows(launcher: &Launcher, from: &Rows, to: &Rows, order: RowOrder) -> Result<()> {
    /// One submit for a whole table could outlast a driver's watchdog.
    const PIECE_WORDS: usize = 64 << 20;
    for (from, to) in from.pages.iter().zip(&*to.pages) {
        let rows = from.rows as usize;
        let state =
            (from.state_start, to.state_start, if order == RowOrder::Planar { rows * from.state_pitch } else { 0 });
        for (from_start, to_start, words) in [(0, 0, rows * from.pitch), state] {
            for first in (0..words).step_by(PIECE_WORDS) {
                let (from_offset, to_offset) = (4 * (from_start + first), 4 * (to_start + first));
                let (from, to, bytes) = (from.buffer.clone(), to.buffer.clone(), 4 * PIECE_WORDS.min(words - first));
                launcher.run(Stream::Compute, CopyBytes { from, from_offset, to, to_offset, bytes })?;
                launcher.submit()?;
            }
        }
    }
    Ok(())
}
