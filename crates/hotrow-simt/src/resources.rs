//! Owners of what a driver hands out. Their destructors are what makes the driver's contract hold.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use hotrow_backend::{Counters, Error, Failure, Result, host::HostMemory};
use parking_lot::Mutex;

use crate::{Address, Driver, Handle};

type Destroy = Box<dyn FnOnce(&dyn Driver) -> Result<()> + Send>;

/// What every resource needs in order to free itself.
pub struct Context {
    pub driver: Box<dyn Driver>,
    pub counters: Arc<Counters>,
    pub failure: Failure,
    /// What was dropped while the device could not be waited for.
    put_off: Mutex<Vec<Destroy>>,
}

impl Context {
    pub fn new(driver: Box<dyn Driver>) -> Self {
        Self { driver, counters: Arc::default(), failure: Failure::default(), put_off: Mutex::default() }
    }

    /// Makes a call that queues work or tracks it. If that fails, a step may be half queued or out of order, so the
    /// device takes no more.
    pub fn queue<T>(&self, call: impl FnOnce(&dyn Driver) -> Result<T>) -> Result<T> {
        self.failure.check()?;
        call(&*self.driver).map_err(|error| self.fail(error))
    }

    /// Whatever the driver called it, it is no longer something that the caller can retry.
    fn fail(&self, error: Error) -> Error {
        let error = Error::Device(error.to_string());
        self.failure.set(error.clone());
        error
    }

    /// Destroys something that queued work may still use.
    fn destroy_when_idle(&self, destroy: impl FnOnce(&dyn Driver) -> Result<()> + Send + 'static) {
        let mut due = std::mem::take(&mut *self.put_off.lock());
        due.push(Box::new(destroy));
        self.counters.waits.add(1);
        match self.driver.synchronize() {
            Err(Error::Unfit(_)) => self.put_off.lock().append(&mut due),
            // A device that has failed runs nothing more.
            waited => {
                let outcomes = [waited].into_iter().chain(due.into_iter().map(|destroy| destroy(&*self.driver)));
                outcomes.filter_map(Result::err).for_each(|error| _ = self.fail(error));
            }
        }
    }

    fn destroy_overdue(&self) {
        if !self.put_off.lock().is_empty() {
            self.destroy_when_idle(|_| Ok(()));
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.destroy_overdue();
        // The device may still be using it.
        self.put_off.get_mut().drain(..).for_each(std::mem::forget);
    }
}

/// Device memory, or registered host memory.
pub struct Region {
    /// Who frees it; nobody, if it is the caller's.
    context: Option<Arc<Context>>,
    pub address: Address,
    pub host: Option<Arc<HostMemory>>,
}

impl Region {
    pub fn adopted(address: Address) -> Self {
        Self { context: None, address, host: None }
    }

    pub fn on_device(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        context.destroy_overdue();
        let address = context.driver.allocate(bytes).map_err(|error| error.during(format_args!("{bytes} bytes")))?;
        Ok(Self { context: Some(context.clone()), address, host: None })
    }

    pub fn on_host(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        context.destroy_overdue();
        let mut memory = HostMemory::new(bytes)?;
        memory.prepare_for_pinning()?;
        // SAFETY: the range is that of `memory`, which the region keeps until it has unregistered it.
        let address = unsafe { context.driver.register(memory.address(), memory.bytes()) }?;
        Ok(Self { context: Some(context.clone()), address, host: Some(Arc::new(memory)) })
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let Some(context) = &self.context else { return };
        let (address, host) = (self.address, self.host.take());
        // SAFETY: the memory is this region's, and the device is idle.
        context.destroy_when_idle(move |driver| unsafe {
            host.map_or_else(|| driver.free(address), |memory| driver.unregister(memory.address()))
        });
    }
}

pub struct OwnedStream {
    context: Arc<Context>,
    handle: AtomicUsize,
    /// Whether it is the caller's, and so outlives this.
    adopted: bool,
}

impl OwnedStream {
    /// # Safety
    /// The stream is the device's, and outlives this.
    pub unsafe fn adopted(context: &Arc<Context>, handle: Handle) -> Self {
        Self { context: context.clone(), handle: handle.0.into(), adopted: true }
    }

    pub fn new(context: &Arc<Context>, urgent: bool) -> Result<Self> {
        Ok(Self { context: context.clone(), handle: context.driver.create_stream(urgent)?.0.into(), adopted: false })
    }

    pub fn handle(&self) -> Handle {
        Handle(self.handle.load(Ordering::Acquire))
    }

    /// Goes on in another of the caller's streams, behind all that is queued.
    ///
    /// # Safety
    /// As for [`Self::adopted`], which made it. No other thread queues work meanwhile.
    pub unsafe fn move_to(&self, next: Handle) -> Result<()> {
        if next.0 != self.handle().0 {
            let end = self.record()?;
            // SAFETY: the event is alive, and the caller vouches for the stream.
            self.context.queue(|driver| unsafe { driver.order_after(next, end.handle) })?;
            self.handle.store(next.0, Ordering::Release);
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
        let handle = self.context.queue(|driver| unsafe { driver.record(self.handle(), timed) })?;
        Ok(OwnedEvent { context: self.context.clone(), handle })
    }

    pub fn order_after(&self, event: &OwnedEvent) -> Result<()> {
        // SAFETY: the stream and the event are alive.
        self.context.queue(|driver| unsafe { driver.order_after(self.handle(), event.handle) })
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        let owned = (!self.adopted).then(|| self.handle());
        // SAFETY: the stream is this one's.
        self.context.destroy_when_idle(move |driver| owned.map_or(Ok(()), |own| unsafe { driver.destroy_stream(own) }));
    }
}

pub struct OwnedEvent {
    context: Arc<Context>,
    handle: Handle,
}

impl OwnedEvent {
    pub fn is_done(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        self.context.queue(|driver| unsafe { driver.is_done(self.handle) })
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is alive.
        self.context.queue(|driver| unsafe { driver.wait(self.handle) })?;
        self.context.failure.check()
    }

    /// Waits for it. Both are from [`OwnedStream::record_time`] on one stream.
    pub fn time_since(&self, start: &Self) -> Result<Duration> {
        self.wait()?;
        // SAFETY: the events are alive.
        unsafe { self.context.driver.elapsed(start.handle, self.handle) }
    }
}

impl Drop for OwnedEvent {
    fn drop(&mut self) {
        // SAFETY: the event is this one's.
        if let Err(error) = unsafe { self.context.driver.destroy_event(self.handle) } {
            self.context.fail(error);
        }
    }
}

pub struct OwnedModule {
    context: Arc<Context>,
    handle: Handle,
    /// HIP does not promise to copy it.
    image: Vec<u8>,
}

impl OwnedModule {
    /// # Safety
    /// `image` came from the driver's compiler.
    pub unsafe fn load(context: &Arc<Context>, image: Vec<u8>) -> Result<Self> {
        // SAFETY: the caller vouches for the image.
        Ok(Self { context: context.clone(), handle: unsafe { context.driver.load(&image) }?, image })
    }

    pub fn function(&self, name: &str) -> Result<Handle> {
        // SAFETY: the module is alive.
        unsafe { self.context.driver.function(self.handle, name) }
    }
}

impl Drop for OwnedModule {
    fn drop(&mut self) {
        let (handle, image) = (self.handle, std::mem::take(&mut self.image));
        // SAFETY: the module is this one's, and the device is idle.
        self.context.destroy_when_idle(move |driver| unsafe { driver.unload(handle) }.map(|()| drop(image)));
    }
}
