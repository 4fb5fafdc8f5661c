//! The [`Backend`] for CUDA and HIP. It owns a device's streams and loaded kernels, and turns each call into calls of
//! its [`Driver`].

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::{Arc, mpsc},
    time::Duration,
};

use hotrow_backend::{
    Allocation, Backend, Buffer, Counters, Download, Event, HostAccess, HostJob, HostView, Info, JobAccesses, Kernel,
    Launch, Memory, Result, SideStream, Stopwatch, Stream, check_range, host::InPlaceView,
};
use parking_lot::Mutex;

use crate::{
    Address, DiskCache, Driver, Handle, Source,
    context::Context,
    host_jobs::HostJobs,
    kernels::{self, Module, Variant, address_of},
    resources::{OwnedEvent, OwnedModule, OwnedStream, Region},
    staging::Staging,
};

/// The longest that timing a kernel holds up its stream. Queueing the kernel may itself wait for the stream, so a hold
/// with no limit could deadlock.
const LONGEST_HOLD: Duration = Duration::from_millis(2);

/// A GPU behind a [`Driver`].
pub struct SimtBackend {
    pub(crate) context: Arc<Context>,
    info: Info,
    streams: Vec<OwnedStream>,
    /// Zeroes new memory, without waiting behind queued work.
    setup_stream: OwnedStream,
    /// Declared after the streams, so that it is dropped only once their work has run.
    host_jobs: HostJobs,
    staging: Mutex<Staging>,
    cache: DiskCache,
    loaded: Mutex<Loaded>,
}

#[derive(Default)]
struct Loaded {
    modules: HashMap<(&'static str, Variant), OwnedModule>,
    functions: HashMap<(&'static str, Variant, &'static str), Handle>,
}

impl SimtBackend {
    /// Makes a backend whose streams are all its own.
    pub fn open(driver: Box<dyn Driver>) -> Result<Self> {
        // SAFETY: no stream is given.
        unsafe { Self::on_stream(driver, None) }
    }

    /// Makes a backend that uses the caller's stream `compute`, if one is given, as [`Stream::Compute`].
    ///
    /// # Safety
    /// The stream belongs to the driver's device, and outlives the backend.
    pub unsafe fn on_stream(driver: Box<dyn Driver>, compute: Option<Handle>) -> Result<Self> {
        let device = driver.properties();
        let info = Info {
            name: device.name.clone(),
            vendor: device.vendor.into(),
            driver: device.driver.clone(),
            wave: Some(device.wave),
            emulated: device.emulated,
            uses_host_memory: device.integrated,
            probe_bytes: 0,
            memory_bytes: Some(device.memory_bytes),
            shared_queue: compute.is_some(),
            host_access: HostAccess::Shared,
            limits: device.limits,
        };
        let context = Arc::new(Context::new(driver));
        // A cache's small kernels must not queue behind the large ones that they overlap with.
        let streams = Stream::ALL.into_iter().map(|stream| match (stream, compute) {
            // SAFETY: the caller promises that the stream is the device's, and outlives the backend.
            (Stream::Compute, Some(handle)) => Ok(unsafe { OwnedStream::adopted(&context, handle) }),
            _ => OwnedStream::new(&context, stream != Stream::Compute),
        });
        Ok(Self {
            info,
            streams: streams.collect::<Result<_>>()?,
            setup_stream: OwnedStream::new(&context, true)?,
            host_jobs: HostJobs::new(&context),
            staging: Mutex::new(Staging::new(&context)?),
            cache: DiskCache::standard(),
            loaded: Mutex::default(),
            context,
        })
    }

    /// Makes another of the caller's streams [`Stream::Compute`], and orders it after all the work queued so far.
    ///
    /// # Safety
    /// The backend came from [`Self::on_stream`] with a stream. `compute` belongs to the same device, and lives for as
    /// long as the backend uses it. No other thread queues work meanwhile.
    pub unsafe fn move_to(&self, compute: Handle) -> Result<()> {
        // SAFETY: the caller promises that the compute stream is adopted, and that `compute` lives long enough.
        unsafe { self.stream(Stream::Compute).move_to(compute) }
    }

    pub(crate) fn stream(&self, stream: Stream) -> &OwnedStream {
        &self.streams[stream as usize]
    }

    /// Marks the present end of a stream that is alive.
    pub(crate) fn record_on(&self, stream: Handle) -> Result<Event> {
        // SAFETY: the crate's callers hold an `OwnedStream` or a `SideStream` with this handle.
        Ok(Event(Arc::new(unsafe { OwnedEvent::record(&self.context, stream, false) }?)))
    }

    pub(crate) fn function(&self, module: &Module, variant: Variant, name: &'static str) -> Result<Handle> {
        let Loaded { modules, functions } = &mut *self.loaded.lock();
        if let Some(&function) = functions.get(&(module.file.name, variant, name)) {
            return Ok(function);
        }
        let loaded = match modules.entry((module.file.name, variant)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let driver = &self.context.driver;
                let image =
                    self.cache.image(driver.compiler(), &Source::new(module, variant, driver.properties().wave))?;
                // SAFETY: the image is the compiler's, fresh or under a checksum.
                entry.insert(unsafe { OwnedModule::load(&self.context, image) }?)
            }
        };
        Ok(*functions.entry((module.file.name, variant, name)).or_insert(loaded.function(name)?))
    }
}

/// A caller's device memory as a buffer.
///
/// # Safety
/// The range stays allocated, on the device of whichever backend is given the buffer, until the work on it has run.
pub unsafe fn adopt_memory(address: Address, bytes: usize) -> Buffer {
    // SAFETY: the caller promises that the range stays allocated.
    Buffer::adopted(Arc::new(unsafe { Region::adopted(address) }), 0, bytes)
}

/// The address of byte `offset` of a buffer, if the `bytes` from there on are inside it.
fn address_in(buffer: &Buffer, offset: usize, bytes: usize) -> Result<Address> {
    check_range("copy", buffer, offset, bytes)?;
    Ok(address_of(buffer)? + offset as Address)
}

impl Backend for SimtBackend {
    fn info(&self) -> &Info {
        &self.info
    }

    fn counters(&self) -> &Arc<Counters> {
        &self.context.counters
    }

    fn allocate(&self, bytes: usize, memory: Memory) -> Result<Allocation> {
        let region = match memory {
            Memory::HostVisible => Region::on_host(&self.context, bytes)?,
            Memory::Device => {
                let region = Region::on_device(&self.context, bytes)?;
                let stream = self.setup_stream.handle();
                // SAFETY: the range is the region's.
                self.context.queue(|driver| unsafe { driver.zero(stream, region.address, bytes) })?;
                self.setup_stream.record()?.wait()?;
                region
            }
        };
        Ok(Allocation { host: region.host.clone(), handle: Arc::new(region) })
    }

    fn upload(&self, buffer: &Buffer, offset: usize, data: &[u8]) -> Result<()> {
        let to = address_in(buffer, offset, data.len())?;
        // SAFETY: the range is inside the buffer, and every upload is on the compute stream.
        unsafe { self.staging.lock().upload(self.stream(Stream::Compute), to, data) }
    }

    fn download(&self, ranges: &mut [Download<'_>]) -> Result<()> {
        let stream = self.stream(Stream::Compute);
        let queued = ranges.iter_mut().filter(|range| !range.into.is_empty()).try_for_each(|range| {
            let from = address_in(range.buffer, range.offset, range.into.len())?;
            let to = range.into.as_mut_ptr() as Address;
            // SAFETY: the range is inside the buffer, and one of the waits below comes before the borrow ends.
            self.context.queue_relaxed(|driver| unsafe { driver.copy(stream.handle(), to, from, range.into.len()) })
        });
        queued.and_then(|()| stream.record()?.wait()).inspect_err(|_| _ = self.context.wait_idle())
    }

    fn run(&self, launch: &mut Launch<'_>, kernel: Kernel) -> Result<()> {
        kernels::run(self, launch, &kernel)
    }

    fn run_timed(&self, launch: &mut Launch<'_>, kernel: Kernel) -> Result<Stopwatch> {
        // The stream is held until all is queued, or the clock would also count the host's time between launches.
        let (stream, (_holding, held)) = (self.stream(launch.stream()), mpsc::channel::<()>());
        let hold = move |_: &dyn HostView| {
            _ = held.recv_timeout(LONGEST_HOLD);
            Ok(())
        };
        // SAFETY: the view has no buffers.
        self.host_jobs.queue(stream, Box::new(hold), unsafe { InPlaceView::new(&[]) }?)?;
        let start = stream.record_time()?;
        self.run(launch, kernel)?;
        let end = stream.record_time()?;
        Ok(Box::new(move || end.time_since(&start)))
    }

    unsafe fn run_on_host(&self, buffers: Vec<Buffer>, _: JobAccesses<'_>, job: HostJob) -> Result<()> {
        // SAFETY: only the job gets the view, and the caller keeps other work off the buffers while the job runs.
        self.host_jobs.queue(self.stream(Stream::Host), job, unsafe { InPlaceView::new(&buffers) }?)
    }

    fn open_side_stream(&self) -> Result<Option<SideStream>> {
        let stream = OwnedStream::new(&self.context, true)?;
        // SAFETY: the stream is this backend's.
        Ok(Some(unsafe { SideStream::owned(stream.handle().0, stream) }))
    }

    fn record_side_stream(&self, stream: &SideStream) -> Result<Event> {
        self.record_on(Handle(stream.handle()))
    }

    fn wait_for_side_stream(&self, stream: &SideStream) -> Result<()> {
        // SAFETY: the maker of a `SideStream` vouches for its handle.
        self.context.queue_relaxed(|driver| unsafe { driver.wait_for_stream(Handle(stream.handle())) })?;
        self.context.failure.check()
    }

    fn submit(&self) -> Result<()> {
        self.context.failure.check()
    }

    fn record(&self, stream: Stream) -> Result<Event> {
        Ok(Event(Arc::new(self.stream(stream).record()?)))
    }

    fn order_after(&self, stream: Stream, event: &Event) -> Result<()> {
        self.stream(stream).order_after(event.handle()?)
    }

    fn is_done(&self, event: &Event) -> Result<bool> {
        event.handle::<OwnedEvent>()?.is_done()
    }

    fn wait(&self, event: &Event) -> Result<()> {
        event.handle::<OwnedEvent>()?.wait()
    }
}
