//! One call's use of PyTorch: its tensors, the current stream, and new tensors for its results.
//!
//! Python's own overhead would be most of a small call, so this is done here. The module links no part of PyTorch, and
//! reaches it through [`Hooks`].

use std::{path::PathBuf, sync::Arc};

use dlpark::{
    ffi::{DLDataType, DLDevice},
    python::consumer::exchange::ExchangeApi,
};
use parking_lot::RwLock;
use pyo3::{
    exceptions::{PyNotImplementedError, PyRuntimeError, PyTypeError},
    intern,
    prelude::*,
    types::{PyFloat, PyInt, PyList, PyTuple},
};

use crate::{
    allocator::{Allocator, DTYPES},
    device::{Device, Stream},
    error::Result,
    lent::Lent,
};

/// The Python class `Hooks`, which describes each field.
#[derive(FromPyObject)]
pub struct Hooks {
    plain_types: Vec<Py<PyAny>>,
    observers: Vec<Py<PyAny>>,
    refuse_tracing: Py<PyAny>,
    dense_capsule: Py<PyAny>,
    padded_result: Py<PyAny>,
    gpu_backend: String,
    is_capturing: Py<PyAny>,
    raw_stream: Py<PyAny>,
    stream_at: Py<PyAny>,
    operator_device: Py<PyAny>,
    dtypes: [Py<PyAny>; DTYPES.len()],
    #[pyo3(attribute("library"), from_py_with = load_allocator)]
    allocator: Allocator,
    wrap_tensors: Py<PyAny>,
}

fn load_allocator(path: &Bound<'_, PyAny>) -> PyResult<Allocator> {
    Allocator::load(&path.extract::<PathBuf>()?)
}

static HOOKS: RwLock<Option<Arc<Hooks>>> = RwLock::new(None);

#[pyfunction]
pub fn set_hooks(hooks: Hooks) {
    let earlier = HOOKS.write().replace(Arc::new(hooks));
    drop(earlier);
}

impl Hooks {
    fn get() -> PyResult<Arc<Self>> {
        HOOKS.read().clone().ok_or_else(|| PyRuntimeError::new_err("`hotrow.torch` has not been imported"))
    }

    fn dtype(&self, dtype: DLDataType) -> Option<&Py<PyAny>> {
        DTYPES.iter().zip(&self.dtypes).find_map(|((known, _), object)| known.matches(dtype).then_some(object))
    }

    fn is_plain(&self, value: &Bound<'_, PyAny>) -> bool {
        self.plain_types.iter().any(|plain| plain.as_ptr() == value.get_type_ptr().cast())
    }

    fn is_observed(&self, py: Python<'_>) -> PyResult<bool> {
        self.observers.iter().try_fold(false, |is, observer| Ok(is || observer.call0(py)?.is_truthy(py)?))
    }
}

/// Whether an operator with these arguments may bypass PyTorch's dispatcher: nothing would observe it there, and they are
/// numbers, and plain tensors or lists of them, of which the first has memory.
#[pyfunction]
pub fn is_eager(arguments: &Bound<'_, PyTuple>) -> PyResult<bool> {
    let (hooks, py, mut first) = (Hooks::get()?, arguments.py(), None);
    let mut is_plain =
        |value: Bound<'_, PyAny>| hooks.is_plain(&value) && (first.get_or_insert(value.unbind()), true).1;
    let are_plain = arguments.iter().all(|argument| {
        if let Ok(list) = argument.cast_exact::<PyList>() {
            list.iter().all(&mut is_plain)
        } else if let Ok(tuple) = argument.cast_exact::<PyTuple>() {
            tuple.iter().all(&mut is_plain)
        } else {
            argument.is_exact_instance_of::<PyInt>() || argument.is_exact_instance_of::<PyFloat>() || is_plain(argument)
        }
    });
    let Some(first) = first.filter(|_| are_plain) else { return Ok(false) };
    Ok(!hooks.is_observed(py)? && !first.getattr(py, intern!(py, "is_meta"))?.is_truthy(py)?)
}

pub struct Lender<'py> {
    hooks: Arc<Hooks>,
    /// DLPack's C interface, which PyTorch has from 2.10.
    exchange: Option<ExchangeApi>,
    /// The call's first tensor. Results are made on its device.
    first: Bound<'py, PyAny>,
    device: DLDevice,
    /// Whether its results can come straight from the allocator, with no subclass or mode to have a say.
    is_direct: bool,
    /// The current stream as PyTorch's object, if inputs on a GPU must be kept for it.
    stream_object: Option<Bound<'py, PyAny>>,
    pub stream: Stream,
    /// Whether a CUDA graph is capturing the stream.
    pub is_captured: bool,
}

impl<'py> Lender<'py> {
    /// Starts a call on the device of `first`, and lends that tensor. On a GPU, the work goes on the current stream.
    pub fn start(first: &Bound<'py, PyAny>) -> Result<(Self, Lent)> {
        let (mut lender, lent) = Self::start_backward(first)?;
        // The caller may free an input that another stream allocated, as soon as the call returns.
        if let Some((_, index, handle)) = lender.stream {
            lender.stream_object = Some(lender.hooks.stream_at.bind(first.py()).call1((index, handle))?);
        }
        lender.keep_for_stream(first, lent).map(|lent| (lender, lent))
    }

    /// [`Self::start`] for a backward pass, whose tensors autograd keeps for the stream.
    pub fn start_backward(first: &Bound<'py, PyAny>) -> Result<(Self, Lent)> {
        let (lender, lent) = Self::start_reading(first)?;
        // The driver's error would come too late, and leave the tables unusable.
        if lender.is_captured {
            let advice =
                "a CUDA graph cannot capture this work of hotrow's, only a lookup of tables from `hotrow.torch.load`";
            return Err(PyNotImplementedError::new_err(advice).into());
        }
        Ok((lender, lent))
    }

    /// [`Self::start`] for a reader, which uses its tensors as PyTorch's own operators do, and which a graph may capture.
    pub fn start_reading(first: &Bound<'py, PyAny>) -> Result<(Self, Lent)> {
        let (hooks, py) = (Hooks::get()?, first.py());
        let is_observed = hooks.is_observed(py)?;
        if is_observed {
            hooks.refuse_tracing.call0(py)?;
        }
        let mut lender = Self {
            exchange: ExchangeApi::from_object(first.as_borrowed())?,
            first: first.clone(),
            device: DLDevice::CPU,
            is_direct: !is_observed && hooks.is_plain(first),
            stream_object: None,
            stream: None,
            is_captured: false,
            hooks,
        };
        let lent = lender.view(first)?.map_or_else(|| lender.copy(first, None), Ok)?;
        if !lent.is_on_host() {
            let (hooks, index) = (&lender.hooks, lent.device.device_id as u16);
            let handle: usize = hooks.raw_stream.call1(py, (index,))?.extract(py)?;
            // The default stream is never captured.
            lender.is_captured = handle != 0 && hooks.is_capturing.call0(py)?.is_truthy(py)?;
            lender.device = lent.device;
            lender.stream = Some((hooks.gpu_backend.parse()?, index, handle));
        }
        Ok((lender, lent))
    }

    pub fn py(&self) -> Python<'py> {
        self.first.py()
    }

    /// The device that runs an operator on the call's tensors.
    pub fn operator_device(&self) -> Result<Py<Device>> {
        let (index, backend) = (self.stream.map(|(_, index, _)| index), std::env::var_os("HOTROW_BACKEND"));
        let device = self.hooks.operator_device.call1(self.py(), (index, backend))?;
        Ok(device.extract(self.py()).map_err(PyErr::from)?)
    }

    /// Lends a tensor where it is if kernels can read it there, and otherwise a copy.
    pub fn lend(&self, tensor: &Bound<'py, PyAny>) -> Result<Lent> {
        self.keep_for_stream(tensor, self.view(tensor)?.map_or_else(|| self.copy(tensor, None), Ok)?)
    }

    /// [`Self::lend`], as `float32`.
    pub fn lend_floats(&self, tensor: &Bound<'py, PyAny>) -> Result<Lent> {
        let in_place = self.view(tensor)?.filter(Lent::is::<f32>);
        self.keep_for_stream(tensor, in_place.map_or_else(|| self.copy(tensor, self.hooks.dtype(DLDataType::F32)), Ok)?)
    }

    pub fn lend_any(&self, tensor: Option<&Bound<'py, PyAny>>) -> Result<Option<Lent>> {
        tensor.map(|tensor| self.lend(tensor)).transpose()
    }

    /// The element type of a `torch.dtype` that a result can have.
    pub fn dtype_of(&self, dtype: &Bound<'py, PyAny>) -> Result<DLDataType> {
        let found = DTYPES.iter().zip(&self.hooks.dtypes).find(|(_, object)| object.is(dtype));
        Ok(found
            .map(|((known, _), _)| *known)
            .ok_or_else(|| PyTypeError::new_err(format!("a result cannot be {dtype}")))?)
    }

    /// Allocates and lends results of these shapes and types. They belong to the current stream, like any operator's.
    pub fn results<'s>(
        &self,
        wanted: impl Iterator<Item = (&'s [usize], DLDataType)> + Clone,
    ) -> Result<(Vec<Bound<'py, PyAny>>, Vec<Lent>)> {
        let (py, hooks) = (self.py(), &self.hooks);
        let allocate = |(shape, dtype)| hooks.allocator.allocate(shape, dtype, self.device);
        let Some(made) = self.is_direct.then(|| wanted.clone().map(allocate).collect::<Option<Vec<_>>>()).flatten()
        else {
            // If the allocator has failed, this raises PyTorch's own error.
            let through_python = |(shape, dtype)| {
                let tensor = hooks.padded_result.bind(py).call1((&self.first, shape, hooks.dtype(dtype)))?;
                self.capsule(&tensor, None, false).map(|lent| (tensor, lent))
            };
            return wanted.map(through_python).collect();
        };
        let addresses = Vec::from_iter(made.iter().map(|tensor| tensor.address));
        let capsules = made.into_iter().map(|tensor| tensor.into_capsule(py)).collect::<PyResult<Vec<_>>>()?;
        let tensors: Vec<Bound<'py, PyAny>> = hooks.wrap_tensors.bind(py).call1((capsules,))?.extract()?;
        let lent = tensors.iter().zip(addresses).zip(wanted);
        let lent =
            lent.map(|((tensor, address), (shape, dtype))| Lent::of(tensor, address, shape.into(), dtype, self.device));
        let lent = lent.collect();
        Ok((tensors, lent))
    }

    /// [`Self::results`], for one.
    pub fn result(&self, shape: &[usize], dtype: DLDataType) -> Result<(Bound<'py, PyAny>, Lent)> {
        let (mut tensors, mut lent) = self.results([(shape, dtype)].into_iter())?;
        Ok((tensors.remove(0), lent.remove(0)))
    }

    /// The tensor in place, if PyTorch can give a view of it that kernels can use.
    fn view(&self, tensor: &Bound<'py, PyAny>) -> Result<Option<Lent>> {
        let Some(exchange) = self.exchange.as_ref().filter(|_| self.hooks.is_plain(tensor)) else { return Ok(None) };
        let viewed = exchange.with_tensor_view_no_sync(tensor.as_borrowed(), |view, _| Lent::in_place(tensor, view));
        // A tensor that has no view, such as a sparse one, gets its error from the copy.
        let Ok(Some(lent)) = viewed else { return Ok(None) };
        Ok((!tensor.call_method0(intern!(self.py(), "is_neg"))?.is_truthy()?).then_some(lent))
    }

    fn copy(&self, tensor: &Bound<'py, PyAny>, dtype: Option<&Py<PyAny>>) -> Result<Lent> {
        self.capsule(tensor, dtype, true)
    }

    fn capsule(&self, tensor: &Bound<'py, PyAny>, dtype: Option<&Py<PyAny>>, may_copy: bool) -> Result<Lent> {
        Ok(self.hooks.dense_capsule.bind(self.py()).call1((tensor, dtype, may_copy))?.extract()?)
    }

    /// Stops PyTorch from reusing the memory of `tensor`, if it is freed, until the stream has run this call's work.
    fn keep_for_stream(&self, tensor: &Bound<'py, PyAny>, lent: Lent) -> Result<Lent> {
        if let Some(stream) = self.stream_object.as_ref().filter(|_| !lent.is_on_host() && self.hooks.is_plain(tensor))
        {
            tensor.call_method1(intern!(self.py(), "record_stream"), (stream,))?;
        }
        Ok(lent)
    }
}
