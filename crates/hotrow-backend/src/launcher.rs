//! The layer between hotrow and every backend, so that checks, counts and limits are written once.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use bytemuck::Pod;
use parking_lot::Mutex;

use crate::{
    Backend, Buffer, Counters, Download, Error, Event, HostJob, HostView, Info, JobAccesses, Kernel, Launch, Memory,
    Result, SideStream, Stopwatch, Stream, error,
    kernel::Report,
    records::Fault,
    reports::{RING_BYTES, Reports},
};

/// Steps that a caller may queue before it is made to wait for the device.
const PIPELINE_STEPS: usize = 16;
/// Calls that count as a step when none of them ends one, as in a loop of forward passes.
const CALLS_PER_STEP: usize = 4;
/// Calls of calibration or select that count as a step. There are many, because some take less time than marking the
/// end of a step does.
const OPERATORS_PER_STEP: usize = 16;

/// The one way to a [`Backend`]. It checks sizes, skips empty work, names kernels in errors, and counts.
pub struct Launcher {
    backend: Arc<dyn Backend>,
    /// Each stream's scratch buffers. The lock also keeps the launches of one kernel together.
    scratch: [Mutex<Vec<Option<Buffer>>>; Stream::ALL.len()],
    /// Whether each stream has ever been given work. Calibration and select use only [`Stream::Compute`].
    used: [AtomicBool; Stream::ALL.len()],
    pipeline: Mutex<Pipeline>,
    /// The ring of fault records. It stays locked while a call that has taken a record queues its kernels.
    reports: Mutex<Reports>,
    /// A second ring for [`Stream::Plan`], where streams overlap: a download must not wait for the plans of later
    /// batches, so their records arrive apart from the others. On wgpu the two streams share a queue, and so a ring.
    plan_reports: Option<Mutex<Reports>>,
    /// While kernels are being timed, the name and stopwatch of each one queued so far.
    stopwatches: Mutex<Option<Vec<(&'static str, Stopwatch)>>>,
}

#[derive(Default)]
struct Pipeline {
    /// The ends of the latest steps, the oldest first.
    steps: VecDeque<Event>,
    /// Calls since the last step ended.
    calls: usize,
}

impl Launcher {
    /// Takes charge of a backend.
    pub fn new(backend: Arc<dyn Backend>) -> Result<Self> {
        // A kernel that finds no fault never touches its record, so in host memory a sound step pays for no copy.
        let is_shared = backend.info().host_access == crate::HostAccess::Shared;
        let reports = |stream| -> Result<_> {
            let ring = backend.allocate(RING_BYTES, if is_shared { Memory::HostVisible } else { Memory::Device })?;
            let ring = Buffer::new(ring, RING_BYTES, (!is_shared).then(|| backend.counters().clone()));
            Ok(Mutex::new(Reports::new(stream, ring)))
        };
        Ok(Self {
            reports: reports(Stream::Compute)?,
            plan_reports: is_shared.then(|| reports(Stream::Plan)).transpose()?,
            backend,
            scratch: Default::default(),
            used: Stream::ALL.map(|stream| (stream == Stream::Compute).into()),
            pipeline: Mutex::default(),
            stopwatches: Mutex::default(),
        })
    }

    /// What the device is and can do.
    pub fn info(&self) -> &Info {
        self.backend.info()
    }

    /// What it has been asked to do.
    pub fn counters(&self) -> &Arc<Counters> {
        self.backend.counters()
    }

    /// Allocates zeroed device memory for a tensor, which kernels may see through several bindings.
    pub fn allocate_spanning(&self, bytes: usize) -> Result<Buffer> {
        self.allocate_within("a tensor", bytes, Memory::Device, self.info().limits.buffer_bytes, "buffer")
    }

    /// Allocates zeroed memory that kernels see whole. `what` names it in errors.
    pub fn allocate(&self, what: &str, bytes: usize, memory: Memory) -> Result<Buffer> {
        self.allocate_within(what, bytes, memory, self.info().limits.binding_bytes, "binding")
    }

    /// Allocates device memory that holds `values`.
    pub fn allocate_from<T: Pod>(&self, what: &str, values: &[T]) -> Result<Buffer> {
        let buffer = self.allocate(what, size_of_val(values), Memory::Device)?;
        self.upload(&buffer, 0, values)?;
        Ok(buffer)
    }

    fn allocate_within(&self, what: &str, bytes: usize, memory: Memory, limit: usize, unit: &str) -> Result<Buffer> {
        if bytes > limit {
            return Err(error!(Limit, "{what} needs {bytes} bytes, and this device allows {limit} a {unit}"));
        }
        let bytes = bytes.max(1).next_multiple_of(16);
        let allocation = self.backend.allocate(bytes, memory).map_err(|error| error.during(what))?;
        self.counters().allocations.add(1);
        let on_device = memory == Memory::Device || self.info().host_access == crate::HostAccess::None;
        Ok(Buffer::new(allocation, bytes, on_device.then(|| self.counters().clone())))
    }

    /// The bytes of the scratch buffers, which all tables and operators of the device share.
    pub fn scratch_bytes(&self) -> usize {
        self.scratch.iter().map(|buffers| buffers.lock().iter().flatten().map(Buffer::bytes).sum::<usize>()).sum()
    }

    /// Frees the scratch buffers. Kernels allocate them again at the size that they then need.
    pub fn free_scratch(&self) {
        self.scratch.iter().for_each(|buffers| buffers.lock().clear());
    }

    /// Queues a copy of `values` to byte `offset` of a buffer, on [`Stream::Compute`]. Zeros fill its last word.
    pub fn upload<T: Pod>(&self, buffer: &Buffer, offset: usize, values: &[T]) -> Result<()> {
        let data: &[u8] = bytemuck::cast_slice(values);
        check_range("upload", buffer, offset, data.len().next_multiple_of(4))?;
        self.counters().bytes_uploaded.add(data.len());
        let (words, rest) = data.split_at(data.len() / 4 * 4);
        if !words.is_empty() {
            self.backend.upload(buffer, offset, words)?;
        }
        if rest.is_empty() {
            return Ok(());
        }
        let mut last_word = [0; 4];
        last_word[..rest.len()].copy_from_slice(rest);
        self.backend.upload(buffer, offset + words.len(), &last_word)
    }

    /// Waits for [`Stream::Compute`], reads the ranges back, and hands over the faults of all earlier calls, but for
    /// those of plans that have yet to run.
    pub fn download(&self, ranges: &mut [Download<'_>]) -> Result<()> {
        for range in ranges.iter() {
            check_range("download", range.buffer, range.offset, range.into.len())?;
            self.counters().bytes_downloaded.add(range.into.len());
        }
        self.counters().waits.add(1);
        let mut reports = self.reports.lock();
        let taken = reports.close(&*self.backend).map(|_| reports.taken())?;
        drop(reports);
        self.backend.download(ranges)?;
        self.reports.lock().land(&*self.backend, taken)?;
        self.plan_reports.iter().try_for_each(|reports| reports.lock().poll_all(&*self.backend))
    }

    /// Has `queue` run kernels that check input, on [`Stream::Compute`]. It must not download, or end a call or step.
    /// If they find a fault, `listener` gets it during a later step or download, and must not call the launcher.
    pub fn checking<T, E: From<Error>>(
        &self,
        listener: impl FnOnce(Fault) + Send + 'static,
        queue: impl FnOnce(Report) -> Result<T, E>,
    ) -> Result<T, E> {
        let mut reports = self.reports.lock();
        queue(reports.take(&*self.backend, Box::new(listener))?)
    }

    /// Has `queue` run kernels that can find a fault, on [`Stream::Plan`]. It must do nothing else. If they find one,
    /// `listener` gets it once they have run: during a later step or download, or at the latest during
    /// [`Self::wait_for_faults`]. The listener must not call the launcher.
    pub fn checking_plans(
        &self,
        listener: impl FnOnce(Fault) + Send + 'static,
        queue: impl FnOnce(Report) -> Result<()>,
    ) -> Result<()> {
        let mut reports = self.plan_reports.as_ref().unwrap_or(&self.reports).lock();
        queue(reports.take(&*self.backend, Box::new(listener))?)
    }

    fn rings(&self) -> impl Iterator<Item = &Mutex<Reports>> {
        [&self.reports].into_iter().chain(&self.plan_reports)
    }

    /// Whether a call may have a fault that has not been handed over.
    pub fn awaits_faults(&self) -> bool {
        self.rings().any(|reports| !reports.lock().is_idle())
    }

    /// Blocks until every stream has run all that is now queued, and hands over the faults of all earlier calls.
    pub fn wait_for_faults(&self) -> Result<()> {
        let close = |reports: &Mutex<Reports>| {
            let mut reports = reports.lock();
            reports.close(&*self.backend).map(|_| reports.taken())
        };
        let taken = self.rings().map(close).collect::<Result<Vec<_>>>()?;
        self.wait_idle()?;
        self.rings().zip(taken).try_for_each(|(reports, taken)| reports.lock().land(&*self.backend, taken))
    }

    /// Queues a kernel.
    pub fn run(&self, stream: Stream, kernel: impl Into<Kernel>) -> Result<()> {
        let kernel = kernel.into();
        if kernel.is_empty() {
            return Ok(());
        }
        self.used[stream as usize].store(true, Ordering::Relaxed);
        let name = kernel.name();
        let scratch = &mut self.scratch[stream as usize].lock();
        let mut launch = Launch { launcher: self, stream, scratch, side_stream: None, checked: None };
        let queued = kernel.check().and_then(|()| self.queue(&mut launch, kernel));
        // The caller may change or destroy its own buffers as soon as a call returns, even with an error.
        let started = if self.info().shared_queue && stream == Stream::Compute { self.submit() } else { Ok(()) };
        queued
            .and(started)
            .and_then(|()| launch.settle())
            .map_err(|error| error.during(format_args!("kernel `{name}`")))
    }

    /// Queues a kernel that needs no scratch space on a side stream, and takes no lock. Returns [`Launch::checked`].
    pub fn run_aside(&self, stream: &SideStream, kernel: impl Into<Kernel>) -> Result<Option<Event>> {
        let (kernel, scratch, side_stream) = (kernel.into(), &mut Vec::new(), Some(stream));
        let (name, mut launch) =
            (kernel.name(), Launch { launcher: self, stream: Stream::Compute, scratch, side_stream, checked: None });
        let queued = kernel.check().and_then(|()| self.backend.run(&mut launch, kernel));
        queued.map(|()| launch.checked).map_err(|error| error.during(format_args!("kernel `{name}`")))
    }

    /// See [`Backend::open_side_stream`].
    pub fn open_side_stream(&self) -> Result<Option<SideStream>> {
        self.backend.open_side_stream()
    }

    /// See [`Backend::record_side_stream`].
    pub fn record_side_stream(&self, stream: &SideStream) -> Result<Event> {
        self.backend.record_side_stream(stream)
    }

    /// See [`Backend::wait_for_side_stream`].
    pub fn wait_for_side_stream(&self, stream: &SideStream) -> Result<()> {
        self.counters().waits.add(1);
        self.backend.wait_for_side_stream(stream)
    }

    /// See [`Backend::is_done`].
    pub fn is_done(&self, event: &Event) -> Result<bool> {
        self.backend.is_done(event)
    }

    /// Blocks until everything before `event` has run.
    pub fn wait(&self, event: &Event) -> Result<()> {
        self.counters().waits.add(1);
        self.backend.wait(event)
    }

    fn queue(&self, launch: &mut Launch<'_>, kernel: Kernel) -> Result<()> {
        if self.stopwatches.lock().is_none() {
            return self.backend.run(launch, kernel);
        }
        let timed = (kernel.name(), self.backend.run_timed(launch, kernel)?);
        if let Some(stopwatches) = &mut *self.stopwatches.lock() {
            stopwatches.push(timed);
        }
        Ok(())
    }

    /// Times every kernel from now on.
    pub fn start_timing(&self) {
        *self.stopwatches.lock() = Some(Vec::new());
    }

    /// Stops timing, waits for the kernels that were timed, and sums the device's time by their name.
    pub fn stop_timing(&self) -> Result<BTreeMap<&'static str, Duration>> {
        let (stopwatches, mut sums) = (self.stopwatches.lock().take(), BTreeMap::new());
        for (name, stopwatch) in stopwatches.into_iter().flatten() {
            *sums.entry(name).or_default() += stopwatch()?;
        }
        Ok(sums)
    }

    /// Queues a job on [`Stream::Host`], with the buffers that it may touch, and counts its time.
    ///
    /// # Safety
    /// Events must keep all other work off the buffers while the job runs.
    pub unsafe fn run_on_host(&self, buffers: Vec<Buffer>, accesses: JobAccesses<'_>, job: HostJob) -> Result<()> {
        self.used[Stream::Host as usize].store(true, Ordering::Relaxed);
        let counters = self.counters().clone();
        let timed = move |view: &dyn HostView| {
            let start = Instant::now();
            job(view).inspect(|()| counters.host_job_nanos.add(start.elapsed().as_nanos() as usize))
        };
        // SAFETY: the caller keeps other work off the buffers while the job runs.
        unsafe { self.backend.run_on_host(buffers, accesses, Box::new(timed)) }
    }

    /// See [`Backend::record`].
    pub fn record(&self, stream: Stream) -> Result<Event> {
        // Plans' fault records arrive with the next event of their stream. So they need no event of their own, and
        // have arrived by the time any other stream's work that follows the plan has run.
        let reports = self.plan_reports.as_ref().filter(|_| stream == Stream::Plan);
        let arrival = reports.map(|reports| reports.lock().close(&*self.backend)).transpose()?;
        arrival.flatten().map_or_else(|| self.backend.record(stream), Ok)
    }

    /// Makes later work on `stream` run after `event`, if there is one.
    pub fn order_after<'a>(&self, stream: Stream, event: impl Into<Option<&'a Event>>) -> Result<()> {
        event.into().map_or(Ok(()), |event| self.backend.order_after(stream, event))
    }

    /// Makes later work on `stream` run after all that is now queued on `other`.
    pub fn follow(&self, stream: Stream, other: Stream) -> Result<()> {
        self.order_after(stream, &self.record(other)?)
    }

    /// Blocks until every stream has run all that is now queued.
    pub fn wait_idle(&self) -> Result<()> {
        self.counters().waits.add(1);
        // All are recorded first, so that an idle stream's event has happened by the time it is waited for.
        let ends =
            Stream::ALL.map(|stream| self.used[stream as usize].load(Ordering::Relaxed).then(|| self.record(stream)));
        ends.into_iter().flatten().try_for_each(|end| self.backend.wait(&end?))
    }

    pub(crate) fn wait_for(&self, stream: Stream) -> Result<()> {
        self.wait(&self.backend.record(stream)?)
    }

    /// Ends a public call that is part of a step.
    pub fn end_call(&self) -> Result<()> {
        self.count_call(CALLS_PER_STEP)
    }

    /// Ends a call of calibration or select. It starts the call's work, because no other call need follow.
    pub fn end_operator(&self) -> Result<()> {
        self.submit()?;
        self.count_call(OPERATORS_PER_STEP)
    }

    fn count_call(&self, per_step: usize) -> Result<()> {
        let mut pipeline = self.pipeline.lock();
        pipeline.calls += 1;
        let enough = pipeline.calls >= per_step;
        drop(pipeline);
        if enough { self.end_step() } else { Ok(()) }
    }

    /// See [`Backend::submit`].
    pub fn submit(&self) -> Result<()> {
        self.backend.submit()
    }

    /// Starts the step's work, hands over the faults of steps that have run, and holds back a caller that is a full
    /// pipeline ahead, which bounds every queue.
    pub fn end_step(&self) -> Result<()> {
        let mut reports = self.reports.lock();
        let end = reports.close(&*self.backend)?.map_or_else(|| self.record(Stream::Compute), Ok)?;
        self.backend.submit()?;
        reports.poll(&*self.backend)?;
        drop(reports);
        self.plan_reports.iter().try_for_each(|reports| reports.lock().poll(&*self.backend))?;
        let mut pipeline = self.pipeline.lock();
        pipeline.calls = 0;
        pipeline.steps.push_back(end);
        let oldest = if pipeline.steps.len() > PIPELINE_STEPS { pipeline.steps.pop_front() } else { None };
        drop(pipeline);
        oldest.map_or(Ok(()), |oldest| self.stall_until(&oldest))
    }

    /// Holds back a caller that is too far ahead of the device, until `event` has happened.
    pub(crate) fn stall_until(&self, event: &Event) -> Result<()> {
        if !self.backend.is_done(event)? {
            self.counters().stalls.add(1);
            self.backend.wait(event)?;
        }
        Ok(())
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.backend
    }
}

/// Checks that a copy starts on a word, and lies inside `buffer`. `what` names the copy in the error.
pub fn check_range(what: &str, buffer: &Buffer, offset: usize, bytes: usize) -> Result<()> {
    if offset.checked_add(bytes).is_some_and(|end| end <= buffer.bytes()) && offset.is_multiple_of(4) {
        return Ok(());
    }
    Err(error!(Limit, "{what} of {bytes} bytes at {offset} does not fit a buffer of {}", buffer.bytes()))
}
