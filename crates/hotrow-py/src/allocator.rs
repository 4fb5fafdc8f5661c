//! New tensors from PyTorch's allocator, through its stable C interface, which takes less time than a call of `torch.empty`.

use std::{ffi::c_void, path::Path, ptr};

use dlpark::ffi::{DLDataType, DLDevice, DLDeviceType};
use libloading::Library;
use pyo3::{exceptions::PyImportError, ffi::PyCapsule_New, prelude::*};

use crate::lent::ALIGNMENT;

/// An `AtenTensorHandle`.
type Handle = *mut c_void;
/// 0 for success.
type Status = i32;

/// The types that a result can have, with their names in PyTorch.
pub const DTYPES: [(DLDataType, &str); 4] = [
    (DLDataType::F32, "float32"),
    (DLDataType::F16, "float16"),
    (DLDataType::BF16, "bfloat16"),
    (DLDataType::I64, "int64"),
];

pub struct Allocator {
    empty_strided: unsafe extern "C" fn(i64, *const i64, *const i64, i32, i32, i32, *mut Handle) -> Status,
    reinterpret: unsafe extern "C" fn(Handle, i64, *const i64, *const i64, i64, *mut Handle) -> Status,
    data_ptr: unsafe extern "C" fn(Handle, *mut *mut c_void) -> Status,
    delete: unsafe extern "C" fn(Handle) -> Status,
    /// PyTorch's number for each of [`DTYPES`].
    dtypes: Vec<i32>,
    /// PyTorch's numbers for the CPU and for a GPU.
    device_types: [i32; 2],
    _library: Library,
}

/// A tensor that Python does not have yet.
pub struct Unwrapped<'a> {
    allocator: &'a Allocator,
    handle: Handle,
    pub address: usize,
}

impl Allocator {
    /// `path` is that of PyTorch's `torch_cpu` library.
    pub fn load(path: &Path) -> PyResult<Self> {
        // SAFETY: PyTorch has already loaded the library, and its header `aoti_torch/c/shim.h` fixes these signatures.
        let load = || unsafe {
            let library = Library::new(path)?;
            let number = |name: String| library.get::<extern "C" fn() -> i32>(name.as_bytes()).map(|number| number());
            let device_type = |name: &str| number(format!("aoti_torch_device_type_{name}"));
            Ok(Self {
                empty_strided: *library.get(b"aoti_torch_empty_strided")?,
                reinterpret: *library.get(b"aoti_torch__reinterpret_tensor")?,
                data_ptr: *library.get(b"aoti_torch_get_data_ptr")?,
                delete: *library.get(b"aoti_torch_delete_tensor_object")?,
                dtypes: DTYPES
                    .iter()
                    .map(|(_, name)| number(format!("aoti_torch_dtype_{name}")))
                    .collect::<Result<_, _>>()?,
                device_types: [device_type("cpu")?, device_type("cuda")?],
                _library: library,
            })
        };
        load().map_err(|error: libloading::Error| {
            PyImportError::new_err(format!("cannot use PyTorch's library: {error}"))
        })
    }

    /// A contiguous tensor whose storage is padded to a multiple of [`ALIGNMENT`]. It gives nothing for another type than
    /// [`DTYPES`], or if PyTorch fails. The interface cannot say why it did.
    pub fn allocate(&self, shape: &[usize], dtype: DLDataType, device: DLDevice) -> Option<Unwrapped<'_>> {
        let code = self.dtypes[DTYPES.iter().position(|(known, _)| known.matches(dtype))?];
        let is_on_gpu = device.device_type != DLDeviceType::CPU;
        let (device_type, index) =
            (self.device_types[usize::from(is_on_gpu)], if is_on_gpu { device.device_id } else { -1 });
        let lengths = Vec::from_iter(shape.iter().map(|&length| length as i64));
        let (mut strides, mut count) = (vec![0; shape.len()], 1_i64);
        for (stride, &length) in strides.iter_mut().zip(&lengths).rev() {
            (*stride, count) = (count, count.checked_mul(length.max(1))?);
        }
        let spare =
            if shape.contains(&0) { 0 } else { (-count).rem_euclid((8 * ALIGNMENT / usize::from(dtype.bits)) as i64) };
        let (rank, lengths, strides) = (shape.len() as i64, lengths.as_ptr(), strides.as_ptr());
        // SAFETY: each array has as many values as its rank says, and a view of the padded tensor lies within it.
        unsafe {
            if spare == 0 {
                return self.make(|into| (self.empty_strided)(rank, lengths, strides, code, device_type, index, into));
            }
            let room = count.checked_add(spare)?;
            let padded = self.make(|into| (self.empty_strided)(1, &room, &1, code, device_type, index, into))?;
            self.make(|into| (self.reinterpret)(padded.handle, rank, lengths, strides, 0, into))
        }
    }

    /// `call` must write a new handle if it succeeds.
    unsafe fn make(&self, call: impl FnOnce(*mut Handle) -> Status) -> Option<Unwrapped<'_>> {
        let (mut handle, mut address) = (ptr::null_mut(), ptr::null_mut());
        let mut tensor = (call(&raw mut handle) == 0).then(|| Unwrapped { allocator: self, handle, address: 0 })?;
        // SAFETY: the handle is alive.
        (unsafe { (self.data_ptr)(handle, &mut address) } == 0).then_some(())?;
        tensor.address = address as usize;
        Some(tensor)
    }
}

impl Unwrapped<'_> {
    /// A capsule for `torch._C._aoti`, which makes a Python tensor of it and takes over the handle.
    pub fn into_capsule(self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        let handle = std::mem::ManuallyDrop::new(self).handle;
        // SAFETY: this returns a new reference, or null with an error set.
        unsafe { Bound::from_owned_ptr_or_err(py, PyCapsule_New(handle, ptr::null(), None)) }
    }
}

impl Drop for Unwrapped<'_> {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and is not used again.
        unsafe { (self.allocator.delete)(self.handle) };
    }
}
