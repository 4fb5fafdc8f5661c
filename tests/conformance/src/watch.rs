//! A backend around another. It guards buffers, poisons outputs, checks the order of streams, fails on request, and
//! holds host jobs at a gate.

use std::{ops::Range, sync::Arc};

use hotrow_backend::{
    Allocation, Backend, Buffer, Counters, Download, Event, HostAccess, HostJob, Info, JobAccesses, Kernel, Landing,
    Launch, Memory, Result, SideStream, Stopwatch, Stream, error,
    kernel::{Accesses, CollectDirty, Op, PlanCache, Region, Share},
};
use parking_lot::Mutex;

use crate::{
    Outcome,
    gate::Gate,
    order::{Call, Clock, EventNumber, Order},
};

/// Fills outputs before a kernel writes them. Such bytes are NaN as floats, and -1 as integers.
const POISON: u8 = 0xff;
const GUARD: [u8; 256] = [0xa5; 256];

/// Changes a kernel before the backend that it is given runs it.
type ChangeKernel = Box<dyn FnMut(&dyn Backend, &mut Kernel) + Send>;

pub struct Watched {
    inner: Arc<dyn Backend>,
    /// The kinds of memory that get guards.
    to_guard: Mutex<&'static [Memory]>,
    /// Every buffer that has a guard, which is its last bytes.
    guarded: Mutex<Vec<Buffer>>,
    /// How many allocations succeed before one fails.
    pub allocations_left: Mutex<Option<usize>>,
    /// How many more allocations fail straight after the one that `allocations_left` fails.
    pub further_failures: Mutex<usize>,
    /// A larger allocation of device memory fails.
    pub most_device_bytes: Mutex<Option<usize>>,
    /// The name of a kernel that fails once.
    pub failing_kernel: Mutex<Option<&'static str>>,
    /// Blocks and threads that the next kernel asks the launcher for, and does not use.
    pub extra_launch: Mutex<Option<(usize, usize)>>,
    /// Is shown each kernel that the launcher has checked.
    pub change_kernel: Mutex<Option<ChangeKernel>>,
    pub gate: Arc<Gate>,
    order: Mutex<Order>,
}

impl Watched {
    pub fn new(inner: Arc<dyn Backend>, to_guard: &'static [Memory]) -> Self {
        Self {
            inner,
            to_guard: Mutex::new(to_guard),
            guarded: Mutex::default(),
            allocations_left: Mutex::default(),
            further_failures: Mutex::default(),
            most_device_bytes: Mutex::default(),
            failing_kernel: Mutex::default(),
            extra_launch: Mutex::default(),
            change_kernel: Mutex::default(),
            gate: Arc::default(),
            order: Mutex::default(),
        }
    }

    /// Runs `work` with no guards on the buffers that it allocates, because guarded ones are kept until the case ends.
    pub fn without_guards<T>(&self, work: impl FnOnce() -> T) -> T {
        let to_guard = std::mem::take(&mut *self.to_guard.lock());
        let outcome = work();
        *self.to_guard.lock() = to_guard;
        outcome
    }

    /// What later work on `stream` will wait for.
    pub fn now(&self, stream: Stream) -> Clock {
        self.order.lock().now(stream)
    }

    /// Returns the order checker as it was before `work`, and the calls that `work` made.
    pub fn keeping_calls(&self, work: impl FnOnce() -> Outcome) -> Outcome<(Order, Vec<Call>)> {
        let before = self.order.lock().clone();
        self.order.lock().kept_calls = Some(Vec::new());
        let outcome = work();
        let calls = self.order.lock().kept_calls.take().unwrap_or_default();
        outcome.map(|()| (before, calls))
    }

    pub fn check_guards(&self) -> Outcome {
        let buffers = std::mem::take(&mut *self.guarded.lock());
        let mut guards = vec![[0; GUARD.len()]; buffers.len()];
        let ranges = buffers.iter().zip(&mut guards);
        let ranges = ranges.map(|(buffer, into)| Download { buffer, offset: buffer.bytes() - GUARD.len(), into });
        self.inner.download(&mut ranges.collect::<Vec<_>>())?;
        match buffers.iter().zip(guards).find(|(_, guard)| *guard != GUARD) {
            Some((buffer, _)) => Err(format!("a buffer of {} bytes was overrun", buffer.bytes() - GUARD.len()).into()),
            None => Ok(()),
        }
    }

    fn before_kernel(&self, launch: &Launch<'_>, kernel: &Kernel) -> Result<()> {
        if self.failing_kernel.lock().take_if(|name| *name == kernel.name()).is_some() {
            return Err(error!(Device, "injected"));
        }
        if let Some((blocks, threads)) = self.extra_launch.lock().take() {
            launch.admit("extra", blocks, threads)?;
        }
        // The order checker knows the four streams alone, and an upload of poison would race with a side stream.
        if launch.side_stream.is_some() {
            return Ok(());
        }
        let mut accesses = kernel.accesses();
        if let Kernel::PlanCache(PlanCache { report, .. }) | Kernel::CollectDirty(CollectDirty { report, .. }) = kernel
            && self.info().host_access != HostAccess::Shared
        {
            // Such a backend has one queue, which orders these fault records before their download with no edge.
            accesses.each.retain(|access| access.region != report.into());
        }
        self.check_order(launch.stream(), kernel.name(), accesses)?;
        match kernel {
            Kernel::Pool(step) if step.share != Share::Rest => self.poison(&step.output)?,
            Kernel::Lookup(step) => self.poison(&step.output)?,
            Kernel::WeightGradient(step) => self.poison(&step.results)?,
            Kernel::ScreenGradient(step) => step.screened.iter().try_for_each(|screened| self.poison(screened))?,
            Kernel::Op(Op::Calibrate(step)) => {
                step.bin_ids.iter().chain([&step.predictions]).try_for_each(|output| self.poison(output))?
            }
            Kernel::Op(Op::SelectRows(step)) => {
                step.0.members.iter().try_for_each(|member| self.poison(&member.by_pick))?
            }
            Kernel::Op(Op::SumPicks(step)) => {
                step.0.members.iter().try_for_each(|member| self.poison(&member.by_row))?
            }
            _ => {}
        }
        Ok(())
    }

    fn check_order(&self, stream: Stream, name: &'static str, accesses: Accesses) -> Result<()> {
        self.order.lock().apply(Call::Work(stream, name, accesses))
    }

    fn poison(&self, buffer: &Buffer) -> Result<()> {
        self.inner.upload(buffer, 0, &vec![POISON; buffer.bytes()])
    }
}

impl Backend for Watched {
    fn info(&self) -> &Info {
        self.inner.info()
    }

    fn counters(&self) -> &Arc<Counters> {
        self.inner.counters()
    }

    fn allocate(&self, bytes: usize, memory: Memory) -> Result<Allocation> {
        if memory == Memory::Device && self.most_device_bytes.lock().is_some_and(|most| bytes > most) {
            return Err(error!(OutOfMemory, "injected"));
        }
        let mut left = self.allocations_left.lock();
        if left.take_if(|left| *left == 0).is_some() {
            let mut further = self.further_failures.lock();
            (*left, *further) = ((*further > 0).then_some(0), further.saturating_sub(1));
            return Err(error!(OutOfMemory, "injected"));
        }
        *left = left.map(|left| left - 1);
        if !self.to_guard.lock().contains(&memory) {
            return self.inner.allocate(bytes, memory);
        }
        let allocation = self.inner.allocate(bytes + GUARD.len(), memory)?;
        let whole = Buffer::new(allocation.clone(), bytes + GUARD.len(), None);
        self.inner.upload(&whole, bytes, &GUARD)?;
        self.guarded.lock().push(whole);
        Ok(allocation)
    }

    fn upload(&self, buffer: &Buffer, offset: usize, data: &[u8]) -> Result<()> {
        let written = Region::within(buffer, offset, data.len());
        self.check_order(Stream::Compute, "upload", Accesses::default().writes([written]))?;
        self.inner.upload(buffer, offset, data)
    }

    fn download(&self, ranges: &mut [Download<'_>]) -> Result<()> {
        if self.gate.holds(Stream::Compute) {
            self.gate.note_caller(true);
        }
        let read = ranges.iter().map(|range| Region::within(range.buffer, range.offset, range.into.len()));
        self.check_order(Stream::Compute, "download", Accesses::default().reads(read))?;
        let reached = self.order.lock().record(Stream::Compute)?;
        self.inner.download(ranges)?;
        self.order.lock().apply(Call::Waited(reached))
    }

    unsafe fn download_later(&self, stream: Stream, buffer: &Buffer, bytes: Range<usize>) -> Result<Landing> {
        let read = Region::within(buffer, bytes.start, bytes.len());
        self.check_order(stream, "download", Accesses::default().reads([read]))?;
        // SAFETY: the caller promises that nothing writes the range while the landing runs.
        unsafe { self.inner.download_later(stream, buffer, bytes) }
    }

    fn run(&self, launch: &mut Launch<'_>, mut kernel: Kernel) -> Result<()> {
        self.before_kernel(launch, &kernel)?;
        self.change_kernel.lock().iter_mut().for_each(|change| change(&*self.inner, &mut kernel));
        self.inner.run(launch, kernel)
    }

    fn run_timed(&self, launch: &mut Launch<'_>, kernel: Kernel) -> Result<Stopwatch> {
        self.before_kernel(launch, &kernel)?;
        self.inner.run_timed(launch, kernel)
    }

    unsafe fn run_on_host(&self, buffers: Vec<Buffer>, accesses: JobAccesses<'_>, job: HostJob) -> Result<()> {
        let declared = accesses();
        let is_declared = |buffer| declared.each.iter().any(|access| access.region.overlaps(&Region::from(buffer)));
        if !buffers.iter().all(is_declared) {
            return Err(error!(Device, "a host job is lent a buffer that it does not say it reads or writes"));
        }
        self.check_order(Stream::Host, "host job", declared)?;
        // SAFETY: the caller keeps other work off the buffers until the job has run, however long it is held.
        unsafe { self.inner.run_on_host(buffers, accesses, self.gate.hold_job(job)) }
    }

    fn open_side_stream(&self) -> Result<Option<SideStream>> {
        self.inner.open_side_stream()
    }

    fn record_side_stream(&self, stream: &SideStream) -> Result<Event> {
        self.inner.record_side_stream(stream)
    }

    fn wait_for_side_stream(&self, stream: &SideStream) -> Result<()> {
        self.inner.wait_for_side_stream(stream)
    }

    fn submit(&self) -> Result<()> {
        self.inner.submit()
    }

    fn record(&self, stream: Stream) -> Result<Event> {
        let number = self.order.lock().record(stream)?;
        let event = Event(Arc::new((self.inner.record(stream)?, number)));
        self.gate.note_event(stream, &event);
        Ok(event)
    }

    fn order_after(&self, stream: Stream, event: &Event) -> Result<()> {
        if self.gate.holds_event(event) {
            self.gate.hold_stream(stream);
            // Such a device cannot wait for a host job, so the caller blocks instead.
            if self.info().host_access != HostAccess::Shared {
                self.gate.note_caller(true);
            }
        }
        let (inner, number) = event.handle::<(Event, EventNumber)>()?;
        self.order.lock().apply(Call::OrderAfter(stream, *number))?;
        self.inner.order_after(stream, inner)
    }

    fn is_done(&self, event: &Event) -> Result<bool> {
        self.inner.is_done(event.handle::<(Event, EventNumber)>().map_or(event, |(inner, _)| inner))
    }

    fn wait(&self, event: &Event) -> Result<()> {
        if self.gate.holds_event(event) {
            self.gate.note_caller(true);
        }
        // An event of a side stream has no number.
        let Ok((inner, number)) = event.handle::<(Event, EventNumber)>() else { return self.inner.wait(event) };
        self.inner.wait(inner)?;
        self.order.lock().apply(Call::Waited(*number))
    }
}
