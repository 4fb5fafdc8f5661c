//! Internal to `hotrow`, and free to change: the backend for Vulkan, Metal and DirectX 12, through wgpu.
//!
//! All streams share one queue, and a step's work is collected into one submit. The exception is [`Stream::Fetch`], which
//! has a second queue where Vulkan offers one. No queue can wait for the host: ordering a stream after a host job blocks
//! the caller, and is counted.

mod adapter;
mod bind_groups;
pub mod interop;
mod kernels;
mod memory;
mod module;
mod pages;
mod params;
mod pipeline;
mod queue;
mod readback;
mod sample;
mod shader;
mod stopwatch;
#[cfg(test)]
mod tests;
#[cfg_attr(target_vendor = "apple", path = "vulkan/absent.rs")]
mod vulkan;

use std::{
    ops::{Range, RangeInclusive},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

pub use adapter::{Options, count_adapters};
use bind_groups::Handle;
use hotrow_backend::{
    Allocation, Backend, Buffer, Counters, Download, Event, HostJob, Info, JobAccesses, Kernel, Landing, Launch,
    Memory, Result, Stopwatch, Stream, Ticket, Worker, calls,
};
use queue::{Gpu, Opened, Submission};
use readback::CopyingView;
pub use sample::sample;
pub use shader::Shader;
pub use wgpu;

/// A GPU behind wgpu.
pub struct WgpuBackend {
    info: Info,
    /// The queue of [`Stream::Fetch`], if it has its own. It is dropped first, which waits for its work, because wgpu
    /// frees all of `gpu`'s buffers when that is dropped after a failure, even those that a mirror holds.
    fetcher: Option<Arc<Gpu>>,
    gpu: Arc<Gpu>,
    /// See [`adapter::wave_lanes`].
    wave_lanes: RangeInclusive<u32>,
    /// The storage buffers that one launch may bind.
    most_bindings: usize,
    /// Stands in for a binding that a launch does not touch.
    placeholder: Handle,
    host_jobs: Worker,
    /// How many host jobs a caller has waited for.
    awaited_jobs: AtomicU64,
}

/// What an [`Event`] stands for here.
enum Point {
    Queue(Stream, Arc<Submission>),
    HostJobs(Ticket),
}

impl WgpuBackend {
    /// Opens the most capable adapter.
    pub fn open(options: Options) -> Result<Self> {
        let (first, second) = adapter::open(options)?;
        Self::over(adapter::describe(&first.device, options.binding_bytes), first, second)
    }

    /// Works on a caller's device and its queue.
    pub fn adopt(device: &wgpu::Device, queue: &wgpu::Queue) -> Result<Self> {
        interop::check_device(device, queue)?;
        let opened = Opened { device: device.clone(), queue: queue.clone(), pairing: None };
        Self::over(Info { shared_queue: true, ..adapter::describe(device, None) }, opened, None)
    }

    /// The device that it works on.
    pub fn device(&self) -> &wgpu::Device {
        &self.gpu.device
    }

    fn gpu_of(&self, stream: Stream) -> &Arc<Gpu> {
        self.fetcher.as_ref().filter(|_| stream == Stream::Fetch).unwrap_or(&self.gpu)
    }

    /// Lets go of the buffers that only finished fetches still hold.
    fn release_fetched(&self) -> Result<()> {
        self.fetcher.iter().try_for_each(|fetcher| fetcher.is_done(&fetcher.latest()).map(drop))
    }

    fn over(info: Info, first: Opened, second: Option<Opened>) -> Result<Self> {
        let gpu = Arc::new(Gpu::new(first, info.shared_queue, Default::default(), Default::default()));
        let beside = |second| Arc::new(Gpu::new(second, false, gpu.counters.clone(), gpu.failure.clone()));
        Ok(Self {
            info,
            fetcher: second.map(beside),
            most_bindings: adapter::storage_bindings(&gpu.device),
            wave_lanes: adapter::wave_lanes(&gpu.device),
            placeholder: gpu.bind_groups.track(gpu.create_buffer(256, memory::USAGE)?),
            host_jobs: Worker::start("hotrow-Host", gpu.failure.clone())?,
            awaited_jobs: 0.into(),
            gpu,
        })
    }
}

impl Backend for WgpuBackend {
    fn info(&self) -> &Info {
        &self.info
    }

    fn counters(&self) -> &Arc<Counters> {
        &self.gpu.counters
    }

    fn allocate(&self, bytes: usize, memory: Memory) -> Result<Allocation> {
        self.release_fetched()?;
        self.allocate_zeroed(bytes, memory)
    }

    fn upload(&self, buffer: &Buffer, offset: usize, data: &[u8]) -> Result<()> {
        self.gpu.upload(Handle::of(buffer)?, offset, data)
    }

    fn download(&self, ranges: &mut [Download<'_>]) -> Result<()> {
        self.gpu.download(ranges)
    }

    unsafe fn download_later(&self, _: Stream, buffer: &Buffer, bytes: Range<usize>) -> Result<Landing> {
        self.gpu.download_later(Handle::of(buffer)?, bytes)
    }

    fn run(&self, launch: &mut Launch<'_>, kernel: Kernel) -> Result<()> {
        self.gpu_of(launch.stream()).add_kernel(|| kernels::run(self, launch, &kernel))
    }

    fn run_timed(&self, launch: &mut Launch<'_>, kernel: Kernel) -> Result<Stopwatch> {
        // Without this submit, a full block of parameters could start one between the two readings of the clock.
        let gpu = self.gpu_of(launch.stream());
        gpu.submit()?;
        stopwatch::around(gpu, || self.run(launch, kernel))
    }

    unsafe fn run_on_host(&self, buffers: Vec<Buffer>, _: JobAccesses<'_>, job: HostJob) -> Result<()> {
        // The job's copies join the queue behind all that is on it now, which is the order that it needs.
        self.gpu.submit()?;
        let view = CopyingView { gpu: self.gpu.clone(), buffers };
        self.host_jobs.push(move || job(&view))?;
        // The job's copies split the caller's passes and submits wherever they fall, which would make counts vary.
        if calls::is_counting() {
            self.host_jobs.ticket().wait();
        }
        Ok(())
    }

    fn submit(&self) -> Result<()> {
        self.fetcher.iter().chain([&self.gpu]).try_for_each(|gpu| gpu.submit().map(drop))?;
        self.release_fetched()
    }

    fn record(&self, stream: Stream) -> Result<Event> {
        Ok(Event(Arc::new(match stream {
            Stream::Host => Point::HostJobs(self.host_jobs.ticket()),
            // The moves start at once, while the caller queues what is to run beside them.
            Stream::Fetch if self.fetcher.is_some() => Point::Queue(stream, self.gpu_of(stream).submit()?),
            Stream::Compute | Stream::Plan | Stream::Fetch => Point::Queue(stream, self.gpu.latest()),
        })))
    }

    fn order_after(&self, stream: Stream, event: &Event) -> Result<()> {
        match event.handle()? {
            // A host job's copies are on the first queue, so it too is ordered there.
            Point::Queue(other, submission) => self.gpu_of(stream).follow(self.gpu_of(*other), submission),
            Point::HostJobs(_) if stream == Stream::Host => self.gpu.failure.check(),
            Point::HostJobs(ticket) => {
                // The wait is counted even if the job is done, so that the count depends only on the order of calls.
                let is_new = self.awaited_jobs.fetch_max(ticket.number(), Relaxed) < ticket.number();
                self.gpu.counters.waits.add(is_new.into());
                ticket.wait();
                self.gpu_of(stream).follow(&self.gpu, &self.gpu.latest())
            }
        }
    }

    fn is_done(&self, event: &Event) -> Result<bool> {
        match event.handle()? {
            Point::Queue(stream, submission) => self.gpu_of(*stream).is_done(submission),
            Point::HostJobs(ticket) => Ok(ticket.is_done()),
        }
    }

    fn wait(&self, event: &Event) -> Result<()> {
        match event.handle()? {
            Point::Queue(stream, submission) => self.gpu_of(*stream).wait(submission),
            Point::HostJobs(ticket) => {
                ticket.wait();
                self.awaited_jobs.fetch_max(ticket.number(), Relaxed);
                // A job is not over until the queue has run its uploads.
                self.gpu.wait(&self.gpu.latest())
            }
        }
    }
}
