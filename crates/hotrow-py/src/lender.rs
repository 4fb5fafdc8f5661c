//! One call's use of PyTorch: its tensors, the current stream, and new tensors for its results.
//!
//! Python's own overhead would be most of a small call, so this is done here. The module links no part of PyTorch, and
//! reaches it through [`Hooks`].

use std::sync::Arc;

use dlpark::python::consumer::exchange::ExchangeApi;
use parking_lot::RwLock;
use pyo3::{
    exceptions::{PyNotImplementedError, PyRuntimeError},
    intern,
    prelude::*,
    types::{PyDict, PyFloat, PyInt, PyList, PyTuple},
};

use crate::{
    device::{Device, Stream},
    error::Result,
    lent::{ALIGNMENT, Lent},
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
    float32: Py<PyAny>,
    int64: Py<PyAny>,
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

/// The type of a result's elements.
#[derive(Clone, Copy)]
pub enum Dtype<'a, 'py> {
    /// That of the call's first tensor.
    OfFirst,
    Float32,
    Int64,
    /// A `torch.dtype`.
    Given(&'a Bound<'py, PyAny>),
}

pub struct Lender<'py> {
    hooks: Arc<Hooks>,
    /// DLPack's C interface, which PyTorch has from 2.10.
    exchange: Option<ExchangeApi>,
    /// The call's first tensor. Results are made on its device.
    first: Bound<'py, PyAny>,
    first_element_bytes: usize,
    /// On a GPU, the current stream as PyTorch's object.
    stream_object: Option<Bound<'py, PyAny>>,
    pub stream: Stream,
}

impl<'py> Lender<'py> {
    /// Starts a call on the device of `first`, and lends that tensor. On a GPU, the work goes on the current stream.
    pub fn start(first: &Bound<'py, PyAny>) -> Result<(Self, Lent)> {
        let (hooks, py) = (Hooks::get()?, first.py());
        if hooks.is_observed(py)? {
            hooks.refuse_tracing.call0(py)?;
        }
        let exchange = ExchangeApi::from_object(first.as_borrowed())?;
        let mut lender =
            Self { hooks, exchange, first: first.clone(), first_element_bytes: 0, stream_object: None, stream: None };
        let lent = lender.view(first)?.map_or_else(|| lender.copy(first, None), Ok)?;
        lender.first_element_bytes = lent.dtype.bits.div_ceil(8).into();
        if !lent.is_on_host() {
            let (hooks, index) = (&lender.hooks, lent.device.device_id as u16);
            // The driver's error would come too late, and leave the tables unusable.
            if hooks.is_capturing.call0(py)?.is_truthy(py)? {
                return Err(PyNotImplementedError::new_err("a CUDA graph cannot capture hotrow's work").into());
            }
            let handle: usize = hooks.raw_stream.call1(py, (index,))?.extract(py)?;
            lender.stream_object = Some(hooks.stream_at.bind(py).call1((index, handle))?);
            lender.stream = Some((hooks.gpu_backend.parse()?, index, handle));
        }
        lender.keep_for_stream(first, lent).map(|lent| (lender, lent))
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
        self.keep_for_stream(tensor, in_place.map_or_else(|| self.copy(tensor, Some(&self.hooks.float32)), Ok)?)
    }

    pub fn lend_any(&self, tensor: Option<&Bound<'py, PyAny>>) -> Result<Option<Lent>> {
        tensor.map(|tensor| self.lend(tensor)).transpose()
    }

    /// Allocates and lends a result. It belongs to the current stream, like any operator's result.
    pub fn result(&self, shape: &[usize], dtype: Dtype<'_, 'py>) -> Result<(Bound<'py, PyAny>, Lent)> {
        let (py, hooks) = (self.py(), &self.hooks);
        let (dtype, element_bytes) = match dtype {
            Dtype::OfFirst => (None, self.first_element_bytes),
            Dtype::Float32 => (Some(hooks.float32.bind(py)), 4),
            Dtype::Int64 => (Some(hooks.int64.bind(py)), 8),
            Dtype::Given(dtype) => (Some(dtype), dtype.getattr(intern!(py, "itemsize"))?.extract()?),
        };
        let (bytes, lengths) =
            (shape.iter().fold(element_bytes, |bytes, &length| bytes.wrapping_mul(length)), PyTuple::new(py, shape)?);
        let tensor = if bytes % ALIGNMENT == 0 && !shape.is_empty() && hooks.is_plain(&self.first) {
            let options = dtype.map(|dtype| {
                let options = PyDict::new(py);
                options.set_item(intern!(py, "dtype"), dtype).map(|()| options)
            });
            // The lengths are passed one by one: PyTorch takes as long to parse a list of them as to allocate.
            self.first.call_method(intern!(py, "new_empty"), lengths, options.transpose()?.as_ref())?
        } else {
            hooks.padded_result.bind(py).call1((&self.first, lengths, dtype))?
        };
        let lent = self.view(&tensor)?.map_or_else(|| self.capsule(&tensor, None, false), Ok)?;
        Ok((tensor, lent))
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
