//! A device, and the way that every call reaches it, without the GIL. Calls that take tensors run one at a time, on the
//! caller's stream. The others run beside those, so that a save or a load holds up no other module.

use std::{ffi::c_void, fmt::Display, mem::ManuallyDrop, ops::Deref, sync::OnceLock};

use dlpark::DlpackElement;
use hotrow::{
    BackendKind, Element, Tensor,
    binding::{self, ArrayCalibrator, CallStart, Delivery, Doubles, MovableStream},
};
use parking_lot::{Mutex, RwLock};
use pyo3::{exceptions::PyRuntimeError, prelude::*};

use crate::{
    error::{Result, invalid},
    lent::Lent,
    log, signals,
};

/// For a call whose tensors are on a GPU: the backend that owns them, the GPU's number, and the stream.
pub type Stream = Option<(BackendKind, u16, usize)>;

/// Whether this is a fork of the process that first asked. The library's threads are then gone.
pub fn is_forked() -> bool {
    static FIRST: OnceLock<u32> = OnceLock::new();
    *FIRST.get_or_init(std::process::id) != std::process::id()
}

pub fn check_process() -> Result<()> {
    let advice = "hotrow was in use when this process was forked, and cannot work in it; use the 'spawn' start method";
    if is_forked() { Err(PyRuntimeError::new_err(advice).into()) } else { Ok(()) }
}

/// Something that a forked process must not drop, since that would wait for threads that it does not have.
pub struct Owned<T>(ManuallyDrop<T>);

impl<T> Owned<T> {
    pub fn new(value: T) -> Self {
        Self(ManuallyDrop::new(value))
    }
}

impl<T> Deref for Owned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if !is_forked() {
            // SAFETY: the value is not used after its owner is dropped.
            unsafe { ManuallyDrop::drop(&mut self.0) }
        }
    }
}

/// Whether a call may take long enough for Ctrl-C to matter.
#[derive(Clone, Copy)]
pub enum Length {
    Short,
    Long,
}

impl Length {
    /// The length of a call that moves `bytes` of rows. A long call starts a thread, which a small one is not worth.
    pub fn of_bytes(bytes: usize) -> Self {
        if bytes < 256 << 10 { Self::Short } else { Self::Long }
    }

    /// Runs `work`. The caller must have let go of the GIL.
    pub fn run<T: Send>(self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        match self {
            Self::Short => work(),
            Self::Long => signals::interruptibly(work),
        }
    }
}

struct Opened {
    device: hotrow::Device,
    ordinal: u16,
    stream: Option<MovableStream>,
    /// The caller's stream that it is on.
    current: usize,
    arrays: ArrayCalibrator,
}

impl Opened {
    /// Moves to the caller's stream. It refuses another GPU's, which would fail the device for good.
    fn move_to(&mut self, (backend, ordinal, stream): (BackendKind, u16, usize), others: &RwLock<()>) -> Result<()> {
        let (ours, our_ordinal) = (self.device.backend(), self.ordinal);
        match &mut self.stream {
            Some(own) if (backend, ordinal) == (ours, our_ordinal) => {
                if stream != self.current {
                    let _alone = others.write();
                    // SAFETY: the caller vouches for its stream, and the borrow and the lock keep other calls out.
                    unsafe { own.move_to(stream as *mut c_void) }?;
                    self.current = stream;
                }
                Ok(())
            }
            Some(_) => {
                Err(invalid(format!("the tensors are on {backend}:{ordinal}, and the work is on {ours}:{our_ordinal}")))
            }
            None => {
                Err(invalid(format!("the tensors are on a GPU, which the {ours} backend cannot use; pass CPU tensors")))
            }
        }
    }
}

#[pyclass(frozen, module = "hotrow._native")]
pub struct Device {
    opened: Owned<Mutex<Opened>>,
    device: Owned<hotrow::Device>,
    /// Each call that takes no tensor shares this, since the stream must not change under it.
    others: RwLock<()>,
}

#[pymethods]
impl Device {
    /// `ordinal` chooses among the GPUs of CUDA and HIP.
    #[new]
    fn new(py: Python<'_>, backend: &str, ordinal: u16) -> Result<Self> {
        check_process()?;
        log::start();
        let kind: BackendKind = backend.parse()?;
        let (device, stream) = py.detach(|| match kind {
            BackendKind::Cuda | BackendKind::Hip => {
                MovableStream::open(kind, ordinal).map(|(device, stream)| (device, Some(stream)))
            }
            _ => hotrow::Device::open(kind).map(|device| (device, None)),
        })?;
        let opened =
            Opened { arrays: ArrayCalibrator::new(&device), device: device.clone(), ordinal, stream, current: 0 };
        Ok(Self { opened: Owned::new(Mutex::new(opened)), device: Owned::new(device), others: RwLock::default() })
    }

    fn has_failed(&self, py: Python<'_>) -> Result<bool> {
        self.call(py, None, |call| Ok(call.device().has_failed()))
    }

    fn wait(&self, py: Python<'_>) -> Result<()> {
        self.call(py, None, |call| Ok(call.device().wait()?))
    }

    /// Its waits, allocations, and bytes uploaded and downloaded.
    fn counters(&self, py: Python<'_>) -> Result<(u64, u64, u64, u64)> {
        let counters = self.call(py, None, |call| Ok(call.device().counters()))?;
        Ok((counters.waits, counters.allocations, counters.bytes_uploaded, counters.bytes_downloaded))
    }
}

impl Device {
    /// Runs `work`. Results on the host are complete when it returns, and those on a GPU are queued on `stream`.
    pub fn call<'a, T: Send>(
        &self,
        py: Python<'_>,
        stream: Stream,
        work: impl FnOnce(&mut Call<'_, 'a>) -> Result<T> + Send,
    ) -> Result<T> {
        run(py, Length::Short, || self.in_turn(stream, work))
    }

    /// [`Self::call`], for a caller that has let go of the GIL.
    pub fn in_turn<'a, T>(&self, stream: Stream, work: impl FnOnce(&mut Call<'_, 'a>) -> Result<T>) -> Result<T> {
        let opened = &mut *self.opened.lock();
        stream.into_iter().try_for_each(|stream| opened.move_to(stream, &self.others))?;
        let start = binding::call_start(&opened.device);
        let mut call = Call { opened, start, is_on_gpu: stream.is_some(), borrows_host: false, deliveries: Vec::new() };
        let outcome = work(&mut call);
        call.finish(outcome)
    }

    /// Runs `work` that takes no tensor to the device, beside other calls. The caller must have let go of the GIL.
    pub fn aside<T>(&self, work: impl FnOnce(&hotrow::Device) -> T) -> T {
        let _stream_stays = self.others.read();
        work(&self.device)
    }
}

/// Runs `work` without the GIL, and then passes on what it has logged.
pub fn run<T: Send>(py: Python<'_>, length: Length, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    check_process()?;
    let outcome = py.detach(|| length.run(work));
    log::pass_on(py)?;
    outcome
}

/// One call's use of a device, and of tensors that live for `'a`.
pub struct Call<'d, 'a> {
    opened: &'d mut Opened,
    start: CallStart,
    is_on_gpu: bool,
    /// Whether the CPU's kernels have been given the caller's memory.
    borrows_host: bool,
    deliveries: Vec<Delivery<'a>>,
}

impl<'a> Call<'_, 'a> {
    pub fn device(&self) -> &hotrow::Device {
        &self.opened.device
    }

    pub fn arrays(&mut self) -> &mut ArrayCalibrator {
        &mut self.opened.arrays
    }

    /// The caller's tensor, in place or as a copy. `name` is the argument's name, for errors.
    pub fn input<T>(&mut self, lent: &'a Lent, name: impl Display) -> Result<Tensor<T>>
    where
        T: Element + DlpackElement,
    {
        if self.is_in_place(lent, &name)? {
            return self.adopt(lent.pointer(name)?, lent, false);
        }
        Ok(Tensor::upload(self.device(), lent.values(name)?, &lent.shape)?)
    }

    pub fn result<T: Element + DlpackElement>(&mut self, lent: &'a mut Lent) -> Result<Tensor<T>> {
        let pointer = lent.pointer("result")?;
        if self.is_in_place(lent, "result")? {
            return self.adopt(pointer, lent, true);
        }
        let tensor = binding::unwritten(self.device(), &lent.shape)?;
        self.deliveries.push(Delivery::new(&tensor, lent.bytes_mut("result")?));
        Ok(tensor)
    }

    pub fn doubles(&mut self, lent: &'a Lent, name: &str) -> Result<Doubles<'a>> {
        if !self.is_in_place(lent, name)? {
            return Ok(Doubles::Host(lent.values(name)?));
        }
        Ok(Doubles::Device(self.adopt(lent.pointer::<f64>(name)?.cast(), lent, false)?))
    }

    /// A calibrator's boundaries. The host reads them if it can, since it then caches the edges that it solves for.
    pub fn boundaries(&mut self, lent: &'a Lent, name: &str) -> Result<Doubles<'a>> {
        if self.is_on_gpu { self.doubles(lent, name) } else { Ok(Doubles::Host(lent.values(name)?)) }
    }

    fn adopt<T: Element>(&mut self, pointer: *mut T, lent: &Lent, is_result: bool) -> Result<Tensor<T>> {
        self.borrows_host |= lent.is_on_host();
        // SAFETY: `is_in_place` has found the memory where the device's kernels can use it. If that is the host, `finish`
        // waits for them. The lender vouches that a result has room and overlaps nothing.
        Ok(unsafe { binding::adopt(self.device(), pointer, &lent.shape, is_result) }?)
    }

    /// Whether kernels can use a tensor where it is. One on the host can also be copied.
    fn is_in_place(&self, lent: &Lent, name: impl Display) -> Result<bool> {
        let is_on_our_gpu = !lent.is_on_host() && lent.device.device_id == i32::from(self.opened.ordinal);
        match (self.is_on_gpu, lent.is_on_host()) {
            (true, _) if is_on_our_gpu => Ok(true),
            (false, true) => Ok(self.device().backend() == BackendKind::Cpu),
            _ => Err(invalid(format!("`{name}` is not on the same device as the call's other tensors"))),
        }
    }

    fn finish<T>(mut self, outcome: Result<T>) -> Result<T> {
        if outcome.is_err() {
            self.deliveries.clear();
        }
        if self.borrows_host || !self.deliveries.is_empty() {
            let waited = binding::download(&self.opened.device, &mut self.deliveries, self.start);
            self.borrows_host = false;
            return outcome.and_then(|value| Ok(waited.map(|()| value)?));
        }
        outcome
    }
}

impl Drop for Call<'_, '_> {
    /// After a panic too, the CPU's kernels must be done with the caller's memory before it is given back.
    fn drop(&mut self) {
        if self.borrows_host {
            _ = self.device().wait();
        }
    }
}
