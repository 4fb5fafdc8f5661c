//! Streams beside a device's four, on which lookups run without waiting for each other.

use std::any::Any;

/// A CUDA or HIP stream that hotrow orders after nothing, and nothing after.
pub struct SideStream {
    handle: usize,
    /// Destroys the stream, if it is hotrow's own.
    _owner: Option<Box<dyn Any + Send + Sync>>,
}

impl SideStream {
    /// A stream that lasts as long as `owner` does.
    ///
    /// # Safety
    /// `handle` is a stream of the backend that it is given to.
    pub unsafe fn owned(handle: usize, owner: impl Any + Send + Sync) -> Self {
        Self { handle, _owner: Some(Box::new(owner)) }
    }

    /// A caller's stream. Freeing a buffer does not wait for the work on it.
    ///
    /// # Safety
    /// `handle` is a stream of the backend that it is given to, and outlives the result. The buffers of the work that is
    /// queued on it are kept until that has run.
    pub unsafe fn adopted(handle: usize) -> Self {
        Self { handle, _owner: None }
    }

    /// The driver's handle.
    pub fn handle(&self) -> usize {
        self.handle
    }
}
