//! Reference-counted memory that kernels can use, whichever backend allocated it.

use std::{
    any::Any,
    ops::Range,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering},
    },
};

use crate::{Counters, Result, error, host::HostMemory};

/// Where a buffer lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// The device's own memory.
    Device,
    /// Host memory that kernels can use. Under [`crate::HostAccess::None`] it is device memory.
    HostVisible,
}

/// Memory as a backend hands it out. Dropping it must be safe while queued work still uses it.
#[derive(Clone)]
pub struct Allocation {
    /// The backend's own handle.
    pub handle: Arc<dyn Any + Send + Sync>,
    /// The host's view of the memory, if the host can touch it in place.
    pub host: Option<Arc<HostMemory>>,
}

/// A shared, zero-initialized range of memory that kernels can use.
#[derive(Clone)]
pub struct Buffer(Arc<Owner>);

/// A reference to a [`Buffer`] that does not keep it alive.
pub struct WeakBuffer(Weak<Owner>);

impl WeakBuffer {
    /// The buffer, if it is still there.
    pub fn upgrade(&self) -> Option<Buffer> {
        self.0.upgrade().map(Buffer)
    }
}

struct Owner {
    id: u64,
    allocation: Allocation,
    start: usize,
    bytes: usize,
    charged_to: Option<Arc<Counters>>,
}

impl Buffer {
    /// Wraps the first `bytes` of an allocation, and charges them as device memory if counters are given.
    pub fn new(allocation: Allocation, bytes: usize, charged_to: Option<Arc<Counters>>) -> Self {
        if let Some(counters) = &charged_to {
            counters.hold(bytes);
        }
        Self::within(allocation, 0, bytes, charged_to)
    }

    /// Wraps `bytes` of a caller's own memory, from byte `start` of what `handle` stands for.
    pub fn adopted(handle: Arc<dyn Any + Send + Sync>, start: usize, bytes: usize) -> Self {
        Self::within(Allocation { handle, host: None }, start, bytes, None)
    }

    /// Some of its bytes, for kernels alone.
    pub fn part(&self, bytes: Range<usize>) -> Self {
        assert!(bytes.end <= self.bytes(), "bytes {bytes:?} of a buffer of {}", self.bytes());
        Self::adopted(self.0.allocation.handle.clone(), self.start() + bytes.start, bytes.len())
    }

    fn within(allocation: Allocation, start: usize, bytes: usize, charged_to: Option<Arc<Counters>>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self(Arc::new(Owner { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), allocation, start, bytes, charged_to }))
    }

    /// A reference that does not keep the buffer alive.
    pub fn downgrade(&self) -> WeakBuffer {
        WeakBuffer(Arc::downgrade(&self.0))
    }

    /// Where it starts in its handle: 0, unless it was adopted or is a part.
    pub fn start(&self) -> usize {
        self.0.start
    }

    /// A number that only its clones share.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// The size in bytes.
    pub fn bytes(&self) -> usize {
        self.0.bytes
    }

    /// The handle that the owning backend made.
    pub fn handle<T: Any>(&self) -> Result<&T> {
        self.0.allocation.handle.downcast_ref().ok_or_else(|| error!(Device, "a buffer of another backend"))
    }

    /// The bytes as the host sees them.
    pub fn host(&self) -> Result<&Arc<HostMemory>> {
        self.0.allocation.host.as_ref().ok_or_else(|| error!(Device, "a buffer that the host cannot touch"))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        if let Some(counters) = &self.charged_to {
            counters.release(self.bytes);
        }
    }
}
