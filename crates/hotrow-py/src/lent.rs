//! The caller's tensors.

use std::fmt::Display;

use dlpark::{
    DlpackElement,
    ffi::{DLDataType, DLDataTypeCode, DLDevice, DLDeviceType, DLTensor},
    python::{ImportedDlpack, from_dlpack},
};
use pyo3::{
    exceptions::{PyBufferError, PyTypeError},
    prelude::*,
};

use crate::error::{Error, Result, invalid};

/// Kernels load and store this many bytes at once.
pub const ALIGNMENT: usize = 16;

/// What keeps a lent tensor's memory.
#[expect(dead_code, reason = "it is only kept")]
enum Owner {
    Capsule(ImportedDlpack),
    Tensor(Py<PyAny>),
}

/// A tensor that is lent for one call. As an argument, it is a DLPack capsule.
///
/// The caller vouches that a result overlaps no other tensor, and has room up to a multiple of 16 bytes. A GPU's memory
/// must not be reused until the work that the call queues has run.
pub struct Lent {
    _owner: Owner,
    address: usize,
    bytes: usize,
    pub shape: Vec<usize>,
    pub dtype: DLDataType,
    pub device: DLDevice,
}

impl<'py> FromPyObject<'_, 'py> for Lent {
    type Error = PyErr;

    fn extract(capsule: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let owner = from_dlpack(capsule, None, None)?;
        let tensor = owner.validate().map_err(|error| PyBufferError::new_err(error.to_string()))?;
        let (address, bytes) = (tensor.data_ptr() as usize + tensor.byte_offset() as usize, tensor.num_bytes());
        if bytes > 0 && (address == 0 || !is_row_major(tensor.shape(), tensor.strides())) {
            return Err(PyBufferError::new_err("a tensor has no memory of its own, or is not in row-major order"));
        }
        let shape = tensor.shape().iter().map(|&length| length as usize).collect();
        Ok(Self {
            address,
            bytes,
            shape,
            dtype: tensor.dtype(),
            device: tensor.device(),
            _owner: Owner::Capsule(owner),
        })
    }
}

impl Lent {
    /// The `tensor` that `view` describes, if it is aligned and in row-major order, on the host or a GPU.
    pub fn in_place(tensor: &Bound<'_, PyAny>, view: &DLTensor) -> Option<Self> {
        // SAFETY: PyTorch has just filled the view, so its shape and strides are live arrays of its rank.
        let (lengths, strides) = unsafe { (view.shape().ok()?, view.strides().ok()?) };
        let shape = Vec::from_iter(lengths.iter().map(|&length| length as usize));
        let (address, dtype, device) = (view.data as usize + view.byte_offset as usize, view.dtype, view.device);
        let is_known = matches!(device.device_type, DLDeviceType::CPU | DLDeviceType::CUDA | DLDeviceType::ROCM);
        let is_dense = shape.contains(&0) || address != 0 && address % ALIGNMENT == 0 && is_row_major(lengths, strides);
        (is_known && is_dense).then(|| Self::of(tensor, address, shape, dtype, device))
    }

    /// A `tensor` whose values lie at `address` in row-major order.
    pub fn of(
        tensor: &Bound<'_, PyAny>,
        address: usize,
        shape: Vec<usize>,
        dtype: DLDataType,
        device: DLDevice,
    ) -> Self {
        let bytes = shape.iter().product::<usize>() * usize::from(dtype.bits.div_ceil(8));
        Self { _owner: Owner::Tensor(tensor.clone().unbind()), address, bytes, shape, dtype, device }
    }

    /// Takes a tensor of more than two dimensions as a matrix of its rows.
    pub fn into_rows(mut self) -> Self {
        if let [ref leading @ .., width] = self.shape[..]
            && leading.len() > 1
        {
            self.shape = vec![leading.iter().product(), width];
        }
        self
    }

    /// Its number of elements.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is<T: DlpackElement>(&self) -> bool {
        self.dtype.is::<T>()
    }

    /// The error for a tensor of the wrong type. `name` is the argument's name.
    pub fn wrong_type(&self, name: impl Display, needed: impl Display) -> Error {
        PyTypeError::new_err(format!("`{name}` is {}, and must be {needed}", name_of(self.dtype))).into()
    }

    pub fn pointer<T: DlpackElement>(&self, name: impl Display) -> Result<*mut T> {
        if self.is::<T>() {
            Ok(self.address as *mut T)
        } else {
            Err(self.wrong_type(name, name_of(DLDataType::of::<T>())))
        }
    }

    pub fn is_on_host(&self) -> bool {
        matches!(self.device.device_type, DLDeviceType::CPU | DLDeviceType::CUDAHOST | DLDeviceType::ROCMHOST)
    }

    fn host_range(&self, name: impl Display) -> Result<*mut [u8]> {
        if !self.is_on_host() {
            return Err(invalid(format!("`{name}` is on a GPU, and must be on the CPU")));
        }
        let start = if self.bytes == 0 { std::ptr::dangling_mut::<u64>().cast() } else { self.address as *mut u8 };
        Ok(std::ptr::slice_from_raw_parts_mut(start, self.bytes))
    }

    pub fn bytes(&self, name: impl Display) -> Result<&[u8]> {
        // SAFETY: the range is the tensor's, which `self` keeps alive.
        Ok(unsafe { &*self.host_range(name)? })
    }

    /// The bytes of a host tensor that is to hold a result.
    pub fn bytes_mut(&mut self, name: impl Display) -> Result<&mut [u8]> {
        // SAFETY: the range is the tensor's, which `self` keeps alive, and a result overlaps no other tensor.
        Ok(unsafe { &mut *self.host_range(name)? })
    }

    pub fn values<T: DlpackElement + bytemuck::Pod>(&self, name: impl Display) -> Result<&[T]> {
        self.pointer::<T>(&name)?;
        bytemuck::try_cast_slice(self.bytes(&name)?).map_err(|_| invalid(format!("`{name}` is not aligned")))
    }
}

/// Whether the values lie in row-major order with no gap. A dimension of length 1 may have any stride.
fn is_row_major(shape: &[i64], strides: Option<&[i64]>) -> bool {
    let mut stepped = shape.iter().zip(strides.unwrap_or_default()).rev().filter(|(length, _)| **length > 1);
    stepped.try_fold(1, |inner, (length, &stride)| (stride == inner).then(|| inner * length)).is_some()
}

fn name_of(dtype: DLDataType) -> String {
    let family = match dtype.code {
        DLDataTypeCode::INT => "int",
        DLDataTypeCode::UINT => "uint",
        DLDataTypeCode::FLOAT => "float",
        DLDataTypeCode::BFLOAT => "bfloat",
        DLDataTypeCode::COMPLEX => "complex",
        DLDataTypeCode::BOOL => return "bool".into(),
        _ => return "of another type".into(),
    };
    format!("{family}{}", dtype.bits)
}

/// Evaluates `$body` with `$type` as the first of the listed types that a tensor has.
macro_rules! with_type {
    ($lent:expr, $name:expr, [$($each:ty),*] $needed:literal, $type:ident => $body:expr) => {
        $(if $lent.is::<$each>() {
            type $type = $each;
            $body
        } else)* {
            Err($lent.wrong_type($name, $needed))
        }
    };
}

macro_rules! with_float {
    ($lent:expr, $name:expr, $($body:tt)*) => {
        $crate::lent::with_type!($lent, $name, [f32, hotrow::f16, hotrow::bf16] "float32, float16 or bfloat16", $($body)*)
    };
}

macro_rules! with_integer {
    ($lent:expr, $name:expr, $($body:tt)*) => {
        $crate::lent::with_type!($lent, $name, [i64, i32] "int32 or int64", $($body)*)
    };
}

pub(crate) use {with_float, with_integer, with_type};
