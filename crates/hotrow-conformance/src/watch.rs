//! A backend around another, which guards buffers, poisons outputs, fails on request, and holds host jobs at a gate.

use std::sync::Arc;

use hotrow_backend::{
    Allocation, Backend, Buffer, Counters, Download, Error, Event, HostAccess, HostJob, Info, Kernel, Launch, Memory,
    Result, Stream,
};
use parking_lot::{Condvar, Mutex};

use crate::Outcome;

/// As floats these are NaN, and as integers -1.
const POISON: u8 = 0xff;
const GUARD: [u8; 256] = [0xa5; 256];

pub struct Watched {
    inner: Arc<dyn Backend>,
    /// Every buffer, with its guard at the end. None under `HOTROW_NO_GUARDS`, so that a sanitizer sees the true ends.
    guarded: Mutex<Option<Vec<Buffer>>>,
    /// How many allocations succeed before one fails.
    pub allocations_left: Mutex<Option<usize>>,
    /// The name of a kernel that fails once.
    pub failing_kernel: Mutex<Option<&'static str>>,
    pub gate: Arc<Gate>,
}

/// While it is shut, host jobs wait at it, and it tracks what is ordered after them.
#[derive(Default)]
pub struct Gate {
    state: Mutex<GateState>,
    changed: Condvar,
}

#[derive(Default)]
struct GateState {
    shut: bool,
    held_streams: Vec<Stream>,
    held_events: Vec<Event>,
    /// Whether a caller has begun to wait for held work, or else has returned.
    caller_is_held: Option<bool>,
}

impl Gate {
    /// Runs `test` with the gate shut, and opens it whatever happens.
    pub fn shut_during<T>(&self, test: impl FnOnce() -> T) -> T {
        self.state.lock().shut = true;
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(test));
        self.open();
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    pub fn open(&self) {
        let ended = std::mem::take(&mut *self.state.lock());
        self.changed.notify_all();
        drop(ended);
    }

    /// Whether work queued on `stream` now would have to wait for the gate.
    pub fn holds(&self, stream: Stream) -> bool {
        self.state.lock().held_streams.contains(&stream)
    }

    /// Blocks until a caller waits for held work (true), or says that it has [`Self::returned`] (false).
    pub fn caller_is_held(&self) -> bool {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| state.caller_is_held.is_none());
        state.caller_is_held == Some(true)
    }

    pub fn returned(&self) {
        self.note_caller(false);
    }

    fn note_caller(&self, is_held: bool) {
        let mut state = self.state.lock();
        if state.shut {
            state.caller_is_held.get_or_insert(is_held);
            self.changed.notify_all();
        }
    }

    fn holds_event(&self, event: &Event) -> bool {
        self.state.lock().held_events.iter().any(|held| Arc::ptr_eq(&held.0, &event.0))
    }
}

impl Watched {
    pub fn new(inner: Arc<dyn Backend>) -> Self {
        let guarded = Mutex::new(std::env::var_os("HOTROW_NO_GUARDS").is_none().then(Vec::new));
        Self {
            inner,
            guarded,
            allocations_left: Mutex::default(),
            failing_kernel: Mutex::default(),
            gate: Arc::default(),
        }
    }

    /// Guarded buffers are kept until the end of the case. Those that `work` allocates are not.
    pub fn without_guards<T>(&self, work: impl FnOnce() -> T) -> T {
        let guarded = self.guarded.lock().take();
        let outcome = work();
        *self.guarded.lock() = guarded;
        outcome
    }

    pub fn check_guards(&self) -> Outcome {
        let buffers = self.guarded.lock().take().unwrap_or_default();
        let mut guards = vec![[0; GUARD.len()]; buffers.len()];
        let ranges = buffers.iter().zip(&mut guards);
        let ranges = ranges.map(|(buffer, into)| Download { buffer, offset: buffer.bytes() - GUARD.len(), into });
        self.inner.download(&mut ranges.collect::<Vec<_>>())?;
        match buffers.iter().zip(guards).find(|(_, guard)| *guard != GUARD) {
            Some((buffer, _)) => Err(format!("a buffer of {} bytes was overrun", buffer.bytes() - GUARD.len()).into()),
            None => Ok(()),
        }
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
        let mut left = self.allocations_left.lock();
        if left.take_if(|left| *left == 0).is_some() {
            return Err(Error::OutOfMemory("injected".into()));
        }
        *left = left.map(|left| left - 1);
        let Some(guarded) = &mut *self.guarded.lock() else { return self.inner.allocate(bytes, memory) };
        let allocation = self.inner.allocate(bytes + GUARD.len(), memory)?;
        let whole = Buffer::new(allocation.clone(), bytes + GUARD.len(), None);
        self.inner.upload(&whole, bytes, &GUARD)?;
        guarded.push(whole);
        Ok(allocation)
    }

    fn upload(&self, buffer: &Buffer, offset: usize, data: &[u8]) -> Result<()> {
        self.inner.upload(buffer, offset, data)
    }

    fn download(&self, ranges: &mut [Download<'_>]) -> Result<()> {
        if self.gate.holds(Stream::Compute) {
            self.gate.note_caller(true);
        }
        self.inner.download(ranges)
    }

    fn run(&self, launch: &mut Launch<'_>, kernel: Kernel) -> Result<()> {
        if self.failing_kernel.lock().take_if(|name| *name == kernel.name()).is_some() {
            return Err(Error::Device("injected".into()));
        }
        match &kernel {
            Kernel::Pool(step) => self.poison(&step.output)?,
            Kernel::Calibrate(step) => {
                step.bin_ids.iter().chain([&step.predictions]).try_for_each(|output| self.poison(output))?
            }
            _ => {}
        }
        self.inner.run(launch, kernel)
    }

    fn run_on_host(&self, buffers: Vec<Buffer>, job: HostJob) -> Result<()> {
        let mut state = self.gate.state.lock();
        if !state.shut {
            drop(state);
            return self.inner.run_on_host(buffers, job);
        }
        state.held_streams.push(Stream::Host);
        drop(state);
        let gate = self.gate.clone();
        let held: HostJob = Box::new(move |view| {
            gate.changed.wait_while(&mut gate.state.lock(), |state| state.shut);
            job(view)
        });
        self.inner.run_on_host(buffers, held)
    }

    fn submit(&self) -> Result<()> {
        self.inner.submit()
    }

    fn record(&self, stream: Stream) -> Result<Event> {
        let event = self.inner.record(stream)?;
        if self.gate.holds(stream) {
            self.gate.state.lock().held_events.push(event.clone());
        }
        Ok(event)
    }

    fn order_after(&self, stream: Stream, event: &Event) -> Result<()> {
        if self.gate.holds_event(event) {
            self.gate.state.lock().held_streams.push(stream);
            // There, the caller does the waiting.
            if self.info().host_access != HostAccess::Shared {
                self.gate.note_caller(true);
            }
        }
        self.inner.order_after(stream, event)
    }

    fn is_done(&self, event: &Event) -> Result<bool> {
        self.inner.is_done(event)
    }

    fn wait(&self, event: &Event) -> Result<()> {
        if self.gate.holds_event(event) {
            self.gate.note_caller(true);
        }
        self.inner.wait(event)
    }
}
