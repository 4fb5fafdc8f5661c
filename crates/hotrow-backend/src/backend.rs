//! The [`Backend`] trait, which is all that a kind of device must implement, and the types in its methods.

use std::{any::Any, borrow::Cow, ops::Range, sync::Arc, time::Duration};

use crate::{Allocation, Buffer, Counters, Kernel, Launch, Memory, Result, SideStream, error, kernel::Accesses};

/// A queue of work. One stream runs in order; two are ordered only by events, and may overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    /// Everything that touches a caller's tensors: checks, forward, backward, uploads and downloads.
    Compute,
    /// Sorting ids, and everything that touches the cache's directory.
    Plan,
    /// Moving rows into the cache and out of it.
    Fetch,
    /// Host jobs, and nothing else.
    Host,
}

impl Stream {
    /// Every stream, in the order of `stream as usize`.
    pub const ALL: [Self; 4] = [Self::Compute, Self::Plan, Self::Fetch, Self::Host];
}

/// A point in a stream.
#[derive(Clone)]
pub struct Event(pub Arc<dyn Any + Send + Sync>);

impl Event {
    /// The handle that the owning backend made.
    pub fn handle<T: Any>(&self) -> Result<&T> {
        self.0.downcast_ref().ok_or_else(|| error!(Device, "an event of another backend"))
    }
}

/// Who can touch [`Memory::HostVisible`] in place. Unless this is [`Self::Shared`], [`Stream::Compute`] and
/// [`Stream::Plan`] must share one queue, because the launcher then reads back their faults together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostAccess {
    /// Kernels and the host.
    Shared,
    /// Kernels alone. The host reaches it through copies.
    Kernels,
    /// Nobody: the device has no host-visible memory, so all host rows go through staging buffers.
    None,
}

/// The sizes that the launcher holds work to.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Bytes in one buffer.
    pub buffer_bytes: usize,
    /// Bytes of one buffer that a launch can see. Rows, directories and tensors span several such bindings.
    pub binding_bytes: usize,
    /// Blocks in one launch.
    pub blocks: usize,
    /// Threads in one block.
    pub block_threads: usize,
    /// Threads in one launch.
    pub launch_threads: usize,
    /// Ids that one sort takes.
    pub sorted_ids: usize,
}

impl Limits {
    /// No limit but the address space.
    pub const NONE: Self = Self {
        buffer_bytes: isize::MAX as usize,
        binding_bytes: isize::MAX as usize,
        blocks: usize::MAX,
        block_threads: usize::MAX,
        launch_threads: usize::MAX,
        sorted_ids: usize::MAX,
    };

    /// The most items that one binding holds besides a header or an end marker.
    pub fn binding_room(self, element_bytes: usize) -> usize {
        self.binding_bytes / element_bytes - 1
    }

    /// A quarter more than `count`, so that batches of uneven size settle quickly, as far as a binding allows.
    pub fn with_headroom(self, count: usize, element_bytes: usize) -> usize {
        (count + count / 4).min(self.binding_room(element_bytes)).max(count)
    }
}

/// What a device is and can do.
#[derive(Clone, Debug)]
pub struct Info {
    /// The name that its driver gives it.
    pub name: String,
    /// Who makes it, or for a GPU that is emulated, the emulation. Empty for the CPU.
    pub vendor: String,
    /// The software that runs it, with versions. Empty for the CPU.
    pub driver: String,
    /// Lanes in a wave, where kernels are compiled for that.
    pub wave: Option<u32>,
    /// Whether it is a GPU that the CPU emulates.
    pub emulated: bool,
    /// Whether its "device memory" is the host's, which an allocation must then fit.
    pub uses_host_memory: bool,
    /// The bytes of [`crate::kernel::Directory::probes`] that a plan needs for each run.
    pub probe_bytes: usize,
    /// The size of its memory, if its driver says.
    pub memory_bytes: Option<u64>,
    /// Whether the caller also queues work on it, so that hotrow's work must be submitted before a call returns.
    pub shared_queue: bool,
    /// How rows in host memory can reach it.
    pub host_access: HostAccess,
    /// Its limits.
    pub limits: Limits,
}

impl Info {
    /// Whether host rows reach it over a link. An emulated GPU is taken to have one, so that it runs what a card would.
    pub fn has_link(&self) -> bool {
        !self.uses_host_memory || self.emulated
    }
}

/// One range to read back.
pub struct Download<'a> {
    /// The source.
    pub buffer: &'a Buffer,
    /// The first byte, a multiple of 4.
    pub offset: usize,
    /// The destination.
    pub into: &'a mut [u8],
}

/// The host-visible buffers lent to a [`HostJob`], by their index in its list. Ranges count 32-bit words.
pub trait HostView {
    /// Reads a range.
    fn read(&self, buffer: usize, words: Range<usize>) -> Result<Cow<'_, [u32]>>;
    /// Overwrites a range with what `fill` writes.
    fn write(&self, buffer: usize, words: Range<usize>, fill: &mut dyn FnMut(&mut [u32]) -> Result<()>) -> Result<()>;
}

/// Work for a worker thread. It may run inside a driver's callback, so it must own no [`Buffer`] or [`Event`].
pub type HostJob = Box<dyn FnOnce(&dyn HostView) -> Result<()> + Send>;

/// Says what a [`HostJob`] reads and writes. Only the order checker calls it.
pub type JobAccesses<'a> = &'a dyn Fn() -> Accesses;

/// Copies out the bytes of a [`Backend::download_later`]. It may be called once a later event of its stream has
/// happened, and then does not wait for the device.
pub type Landing = Box<dyn FnOnce(&mut [u8]) -> Result<()> + Send>;

/// Waits for a kernel, and says how long the device spent on it. [`crate::ErrorKind::Unavailable`] if the device has no clock.
pub type Stopwatch = Box<dyn FnOnce() -> Result<Duration> + Send>;

/// A device. Only the [`crate::Launcher`] calls it. A failure of queued work is returned by every later wait.
pub trait Backend: Send + Sync {
    /// What the device is and can do.
    fn info(&self) -> &Info;
    /// The device's counters. A backend adds only the waits that the launcher cannot see.
    fn counters(&self) -> &Arc<Counters>;
    /// Allocates zeroed memory, ready for use on any stream.
    fn allocate(&self, bytes: usize, memory: Memory) -> Result<Allocation>;
    /// Queues a copy from the host on [`Stream::Compute`]. Offset and length are multiples of 4.
    fn upload(&self, buffer: &Buffer, offset: usize, data: &[u8]) -> Result<()>;
    /// Waits for [`Stream::Compute`] and reads the ranges back.
    fn download(&self, ranges: &mut [Download<'_>]) -> Result<()>;
    /// Starts to read a range back, as `stream` leaves it so far, without waiting. The buffer is
    /// [`Memory::HostVisible`] under [`HostAccess::Shared`].
    ///
    /// # Safety
    /// The [`Landing`] may be called only once the work that writes the range has run, and no later work may write the
    /// range until that call has returned.
    unsafe fn download_later(&self, _stream: Stream, buffer: &Buffer, bytes: Range<usize>) -> Result<Landing> {
        let memory = buffer.host()?.clone();
        Ok(Box::new(move |into| {
            // SAFETY: the caller of `download_later` has promised that nothing writes the range during this call.
            into.copy_from_slice(unsafe { memory.slice(bytes) });
            Ok(())
        }))
    }
    /// Queues a kernel on `launch.stream()`, passing each of its launches through [`Launch::admit`].
    fn run(&self, launch: &mut Launch<'_>, kernel: Kernel) -> Result<()>;
    /// Queues a kernel between two readings of the device's clock. It costs the host much more than [`Self::run`].
    fn run_timed(&self, launch: &mut Launch<'_>, kernel: Kernel) -> Result<Stopwatch>;
    /// Queues a job on [`Stream::Host`], with the buffers that it may touch.
    ///
    /// # Safety
    /// The job may be lent the buffers as slices, so events must keep all other work off them while it runs.
    unsafe fn run_on_host(&self, buffers: Vec<Buffer>, accesses: JobAccesses<'_>, job: HostJob) -> Result<()>;
    /// Makes a stream beside the four, if the backend has such streams.
    fn open_side_stream(&self) -> Result<Option<SideStream>> {
        Ok(None)
    }

    /// Marks the present end of a side stream.
    fn record_side_stream(&self, _stream: &SideStream) -> Result<Event> {
        Err(error!(Unavailable, "this backend has no side streams"))
    }

    /// Blocks until a side stream's work has run, in fewer calls of the driver than an event takes.
    fn wait_for_side_stream(&self, stream: &SideStream) -> Result<()> {
        self.wait(&self.record_side_stream(stream)?)
    }

    /// Starts any work that the backend has been collecting.
    fn submit(&self) -> Result<()>;
    /// Marks the present end of a stream.
    fn record(&self, stream: Stream) -> Result<Event>;
    /// Makes later work on `stream` run after `event`.
    fn order_after(&self, stream: Stream, event: &Event) -> Result<()>;
    /// Whether everything before `event` has run.
    fn is_done(&self, event: &Event) -> Result<bool>;
    /// Blocks until everything before `event` has run.
    fn wait(&self, event: &Event) -> Result<()>;
}
