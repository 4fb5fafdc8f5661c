//! Owners of a driver's memory, streams, events and modules. They uphold [`crate::Driver`]'s safety contract: each
//! keeps its handle alive, and frees it only once the work that may use it has run.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use hotrow_backend::{Result, host::HostMemory};

use crate::{Address, Handle, context::Context};

/// Device memory, or registered host memory.
pub struct Region {
    /// `None` for the caller's own memory, which hotrow does not free.
    context: Option<Arc<Context>>,
    pub address: Address,
    pub host: Option<Arc<HostMemory>>,
}

impl Region {
    /// # Safety
    /// The memory at `address` stays allocated until the work on it has run.
    pub unsafe fn adopted(address: Address) -> Self {
        Self { context: None, address, host: None }
    }

    pub fn on_device(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        context.destroy_deferred();
        let address = context
            .request(|driver| driver.allocate(bytes))
            .map_err(|error| error.during(format_args!("{bytes} bytes")))?;
        Ok(Self { context: Some(context.clone()), address, host: None })
    }

    pub fn on_host(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        context.destroy_deferred();
        let mut memory = HostMemory::new(bytes)?;
        memory.prepare_for_pinning()?;
        // SAFETY: the range is that of `memory`, which the region keeps until it has unregistered it.
        let address = context.request(|driver| unsafe { driver.register(memory.address(), memory.bytes()) })?;
        Ok(Self { context: Some(context.clone()), address, host: Some(Arc::new(memory)) })
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let Some(context) = &self.context else { return };
        let (address, host) = (self.address, self.host.take());
        // SAFETY: the memory is this region's, and all of hotrow's queued work has run.
        context.destroy_when_idle(move |driver| unsafe {
            host.as_ref().map_or_else(|| driver.free(address), |memory| driver.unregister(memory.address()))
        });
    }
}

pub struct OwnedStream {
    context: Arc<Context>,
    handle: Arc<AtomicUsize>,
    /// Whether the stream is the caller's, so that hotrow must not destroy it.
    adopted: bool,
}

impl OwnedStream {
    /// # Safety
    /// The stream belongs to the context's device, and outlives the returned value.
    pub unsafe fn adopted(context: &Arc<Context>, handle: Handle) -> Self {
        // SAFETY: the caller promises that the stream outlives `Self`, whose drop releases it.
        Self { context: context.clone(), handle: unsafe { context.track_stream(handle) }, adopted: true }
    }

    pub fn new(context: &Arc<Context>, high_priority: bool) -> Result<Self> {
        let handle = context.request(|driver| driver.create_stream(high_priority))?;
        // SAFETY: the stream is new, and only its release destroys it.
        Ok(Self { context: context.clone(), handle: unsafe { context.track_stream(handle) }, adopted: false })
    }

    pub fn handle(&self) -> Handle {
        Handle(self.handle.load(Ordering::Acquire))
    }

    /// Switches to `next`, another of the caller's streams, and orders it after all the work queued so far.
    ///
    /// # Safety
    /// `self` came from [`Self::adopted`]. `next` belongs to the same device, and lives for as long as `self` uses it.
    /// No other thread queues work meanwhile.
    pub unsafe fn move_to(&self, next: Handle) -> Result<()> {
        if next.0 != self.handle().0 {
            // SAFETY: the stream is alive.
            unsafe { self.context.check_uncaptured(self.handle()) }?;
            let end = self.record()?;
            // SAFETY: the event is alive, and the caller vouches for the stream.
            self.context.queue(|driver| unsafe { driver.order_after(next, end.handle) })?;
            // SAFETY: the caller promises that `next` lives for as long as `self` uses it.
            unsafe { self.context.replace_stream(&self.handle, next) };
        }
        Ok(())
    }

    pub fn record(&self) -> Result<OwnedEvent> {
        self.mark(false)
    }

    pub fn record_time(&self) -> Result<OwnedEvent> {
        self.mark(true)
    }

    fn mark(&self, timed: bool) -> Result<OwnedEvent> {
        // SAFETY: the stream is alive.
        unsafe { OwnedEvent::record(&self.context, self.handle(), timed) }
    }

    pub fn order_after(&self, event: &OwnedEvent) -> Result<()> {
        // SAFETY: the stream and the event are alive.
        self.context.queue(|driver| unsafe { driver.order_after(self.handle(), event.handle) })
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        // SAFETY: the stream is tracked, `self` owns it unless it is adopted, and nothing uses it after this.
        unsafe { self.context.release_stream(&self.handle, self.adopted) };
    }
}

pub struct OwnedEvent {
    context: Arc<Context>,
    handle: Handle,
}

impl OwnedEvent {
    /// # Safety
    /// The stream is the device's, and is alive.
    pub unsafe fn record(context: &Arc<Context>, stream: Handle, timed: bool) -> Result<Self> {
        // SAFETY: the caller vouches for the stream.
        let handle = context.queue(|driver| unsafe { driver.record(stream, timed) })?;
        Ok(Self { context: context.clone(), handle })
    }

    pub fn is_done(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        self.context.queue_relaxed(|driver| match unsafe { driver.is_done(self.handle) } {
            // A poll must not block until a capture is over.
            Err(error) if crate::context::is_forbidden(&error) => Ok(false),
            outcome => outcome,
        })
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is alive.
        self.context.queue_relaxed(|driver| unsafe { driver.wait(self.handle) })?;
        self.context.failure.check()
    }

    /// Waits for this event. It and `start` must come from [`OwnedStream::record_time`] on one stream.
    pub fn time_since(&self, start: &Self) -> Result<Duration> {
        self.wait()?;
        // SAFETY: the events are alive.
        self.context.request(|driver| unsafe { driver.elapsed(start.handle, self.handle) })
    }
}

impl Drop for OwnedEvent {
    fn drop(&mut self) {
        // SAFETY: `self` owns the event.
        if let Err(error) = unsafe { self.context.driver.destroy_event(self.handle) } {
            self.context.fail(error);
        }
    }
}

pub struct OwnedModule {
    context: Arc<Context>,
    handle: Handle,
    /// Kept while the module is loaded, because HIP does not promise to copy it.
    image: Vec<u8>,
}

impl OwnedModule {
    /// # Safety
    /// `image` came from the driver's compiler.
    pub unsafe fn load(context: &Arc<Context>, image: Vec<u8>) -> Result<Self> {
        // SAFETY: the caller vouches for the image.
        Ok(Self { context: context.clone(), handle: context.request(|driver| unsafe { driver.load(&image) })?, image })
    }

    pub fn function(&self, name: &str) -> Result<Handle> {
        // SAFETY: the module is alive.
        self.context.request(|driver| unsafe { driver.function(self.handle, name) })
    }
}

impl Drop for OwnedModule {
    fn drop(&mut self) {
        let (handle, image) = (self.handle, std::mem::take(&mut self.image));
        self.context.destroy_when_idle(move |driver| {
            let _kept_until_unloaded = &image;
            // SAFETY: `self` owned the module, and all of hotrow's queued work has run.
            unsafe { driver.unload(handle) }
        });
    }
}
