//! Internal to `hotrow`, and free to change: the CPU backend.
//!
//! Each stream is a thread, so work is queued and ordered exactly as on a GPU. Kernels spread over rayon threads and
//! use the vector instructions that the processor has. A brief one runs on the caller's thread if its stream is idle. Every [`Isa`] gives the same bits.

mod append;
mod binning;
mod brief;
mod cache;
mod calibration;
mod check_ids;
mod directory;
mod evict_keys;
mod find_keys;
mod floats;
mod gradient;
mod group_ids;
mod isa;
mod key_runs;
mod key_sweep;
mod lists;
mod lookahead;
mod lookup;
mod patch;
mod pending;
mod pool;
mod probe;
mod rounding;
mod rows;
mod rules;
mod run_sums;
mod runs;
mod select;
mod sort;
mod sum;
mod transfer;
mod update;
mod vector;
mod view;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::{sync::Arc, time::Instant};

use hotrow_backend::{
    Allocation, Backend, Buffer, Counters, Download, Event, Failure, HostAccess, HostJob, Info, JobAccesses, Kernel,
    Launch, Limits, Memory, Result, Stopwatch, Stream, Ticket, Worker, error,
    host::{self, HostMemory, InPlaceView, Loans},
    match_kernel,
};
pub use isa::Isa;
pub use lookup::{FetchRows, HostRequest, look_up};
use view::Buffers;
pub use view::IntegersView;

/// The host's processors as a device.
pub struct CpuBackend {
    info: Info,
    counters: Arc<Counters>,
    isa: Isa,
    streams: Vec<Worker>,
    failure: Failure,
}

impl CpuBackend {
    /// Opens the CPU, to run kernels with `isa`.
    ///
    /// # Safety
    /// Kernels run on this process's threads, so a race between them is undefined behaviour. The backend checks bounds,
    /// and that no buffer which a kernel writes overlaps another of its buffers. For all the work that the backend is
    /// ever given, the caller ensures the rest:
    ///
    /// - If work on one stream writes bytes that work on another stream touches, an event orders the two. A row's
    ///   weights and its state count apart from each other, and from the other rows of their buffer.
    /// - A kernel's buffers hold what its description says. In particular, no two runs of a group have one slot, no two
    ///   sorted positions are equal, no two moves have one destination, and no two bags share an element of the output.
    pub unsafe fn open(isa: Isa) -> Result<Self> {
        if !isa.is_available() {
            return Err(error!(Unavailable, "this processor has no {isa}"));
        }
        let failure = Failure::default();
        let start = |stream| Worker::start(&format!("hotrow-{stream:?}"), failure.clone());
        let info = Info {
            name: format!("{} threads, {isa}", host::threads()?.count()),
            vendor: String::new(),
            driver: String::new(),
            wave: None,
            emulated: false,
            uses_host_memory: true,
            probe_bytes: size_of::<probe::Probe>(),
            memory_bytes: None,
            shared_queue: false,
            host_access: HostAccess::Shared,
            limits: Limits::NONE,
        };
        let streams = Stream::ALL.into_iter().map(start).collect::<Result<_>>()?;
        Ok(Self { info, counters: Arc::default(), isa, streams, failure })
    }

    fn stream(&self, stream: Stream) -> &Worker {
        &self.streams[stream as usize]
    }

    /// Counts the launch, takes its scratch space, and returns the work that runs the kernel on some pool's thread.
    fn prepare(&self, launch: &mut Launch<'_>, kernel: Kernel) -> Result<impl FnOnce() -> Result<()> + use<>> {
        launch.admit(kernel.name(), 1, 1)?;
        let scratch_bytes = match_kernel!(&kernel, kernel => kernel.scratch_bytes());
        let scratch = scratch_bytes.map(|bytes| launch.scratch(0, bytes)).transpose()?;
        let isa = self.isa;
        Ok(move || {
            // SAFETY: this is the kernel's turn on its stream, and the caller of `open` has promised that events keep the
            // other streams off the bytes that it uses. The scratch buffer belongs to this stream.
            let buffers = Buffers(unsafe { Loans::new() });
            let context = Context { buffers: &buffers, isa, scratch: scratch.as_ref() };
            let outcome = match_kernel!(&kernel, kernel => kernel.execute(context));
            outcome.map_err(|error| error.during(format_args!("kernel `{}`", kernel.name())))
        })
    }
}

impl Backend for CpuBackend {
    fn info(&self) -> &Info {
        &self.info
    }

    fn counters(&self) -> &Arc<Counters> {
        &self.counters
    }

    fn allocate(&self, bytes: usize, _memory: Memory) -> Result<Allocation> {
        let memory = Arc::new(HostMemory::new(bytes)?);
        Ok(Allocation { handle: memory.clone(), host: Some(memory) })
    }

    fn upload(&self, buffer: &Buffer, offset: usize, data: &[u8]) -> Result<()> {
        let write = move |buffer: &Buffer, data: &[u8]| {
            // SAFETY: no other work of the compute stream is running, and the caller of `open` has promised that events
            // keep the other streams off these bytes.
            unsafe { buffer.host()?.slice_mut(offset..offset + data.len()) }.copy_from_slice(data);
            Ok(())
        };
        let compute = self.stream(Stream::Compute);
        if let Some(_held) = compute.hold_if_idle() {
            return write(buffer, data);
        }
        let mut copy = Vec::new();
        copy.try_reserve_exact(data.len()).map_err(|_| error!(OutOfMemory, "an upload of {} bytes", data.len()))?;
        copy.extend_from_slice(data);
        let buffer = buffer.clone();
        compute.push(move || write(&buffer, &copy))
    }

    fn download(&self, ranges: &mut [Download<'_>]) -> Result<()> {
        let compute = self.stream(Stream::Compute);
        let mut copy = || {
            self.failure.check()?;
            for Download { buffer, offset, into } in &mut *ranges {
                // SAFETY: the compute stream is held, and the caller of `open` has promised that events keep the other
                // streams from writing these bytes.
                into.copy_from_slice(unsafe { buffer.host()?.slice(*offset..*offset + into.len()) });
            }
            Ok(())
        };
        if let Some(_held) = compute.hold_if_idle() {
            return copy();
        }
        // Other threads may queue more work meanwhile, so the stream is held until the copies are made.
        let (_resume, resumed) = std::sync::mpsc::channel::<()>();
        let (reach, reached) = std::sync::mpsc::channel();
        compute.push(move || {
            _ = reach.send(());
            _ = resumed.recv();
            Ok(())
        })?;
        _ = reached.recv();
        copy()
    }

    fn run(&self, launch: &mut Launch<'_>, kernel: Kernel) -> Result<()> {
        let (stream, threads) = (self.stream(launch.stream()), host::threads()?);
        let may_run_here = brief::is_brief(&kernel, threads.count()) && host::can_run_alone();
        let work = self.prepare(launch, kernel)?;
        match may_run_here.then(|| stream.hold_if_idle()).flatten() {
            Some(_held) => {
                let failure = self.failure.clone();
                host::run_alone(move || failure.attempt(work))
            }
            None => stream.push(move || threads.install(work)?),
        }
    }

    fn run_timed(&self, launch: &mut Launch<'_>, kernel: Kernel) -> Result<Stopwatch> {
        let (work, (report, reported)) = (self.prepare(launch, kernel)?, std::sync::mpsc::channel());
        self.stream(launch.stream()).push(move || {
            let start = Instant::now();
            host::threads()?.install(work)?.map(|()| _ = report.send(start.elapsed()))
        })?;
        Ok(Box::new(move || reported.recv().map_err(|_| error!(Device, "a timed kernel did not finish"))))
    }

    unsafe fn run_on_host(&self, buffers: Vec<Buffer>, _: JobAccesses<'_>, job: HostJob) -> Result<()> {
        // SAFETY: only the job gets the view, and the caller keeps other work off the buffers while the job runs.
        let view = unsafe { InPlaceView::new(&buffers) }?;
        self.stream(Stream::Host).push(move || job(&view))
    }

    fn submit(&self) -> Result<()> {
        self.failure.check()
    }

    fn record(&self, stream: Stream) -> Result<Event> {
        Ok(Event(Arc::new(self.stream(stream).ticket())))
    }

    fn order_after(&self, stream: Stream, event: &Event) -> Result<()> {
        let ticket = event.handle::<Ticket>()?.clone();
        if ticket.is_done() {
            return Ok(());
        }
        self.stream(stream).push(move || {
            ticket.wait();
            Ok(())
        })
    }

    fn is_done(&self, event: &Event) -> Result<bool> {
        Ok(event.handle::<Ticket>()?.is_done())
    }

    fn wait(&self, event: &Event) -> Result<()> {
        event.handle::<Ticket>()?.wait();
        self.failure.check()
    }
}

/// How a kernel runs on the CPU. Every kernel of `hotrow_backend::kernel` must have an implementation.
trait Execute {
    /// The size of the scratch buffer that it needs, if any, which is allocated when the kernel is queued.
    fn scratch_bytes(&self) -> Option<usize> {
        None
    }

    fn execute(&self, context: Context<'_>) -> Result<()>;
}

/// What a kernel has while it runs.
#[derive(Clone, Copy)]
struct Context<'a> {
    buffers: &'a Buffers,
    isa: Isa,
    scratch: Option<&'a Buffer>,
}

impl<'a> Context<'a> {
    fn scratch(self) -> Result<&'a Buffer> {
        self.scratch.ok_or_else(|| error!(Device, "the kernel asked for no scratch buffer"))
    }
}
