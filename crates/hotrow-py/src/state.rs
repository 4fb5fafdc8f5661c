//! All that tables hold, as a checkpoint's tensors.

use std::{collections::BTreeMap, ffi::c_void, path::PathBuf};

use dlpark::{
    DlpackElement,
    ffi::{DLDataType, DLDevice},
    legacy,
    metadata::Dynamic,
};
use hotrow::binding::{self, Dtype, HostMemory, Named, OptimizerKind, Scalars};
use pyo3::prelude::*;

use crate::{
    device::Length,
    error::{Result, invalid},
    lent::Lent,
    tables::Tables,
};

/// The seed, the steps, the learning rate at building and now, and the initial bound.
type Numbers = (u64, u64, Option<f64>, f64, f64);

const TYPES: [(Dtype, DLDataType); 4] = [
    (Dtype::F32, DLDataType::F32),
    (Dtype::F16, DLDataType::F16),
    (Dtype::BF16, DLDataType::BF16),
    (Dtype::I64, DLDataType::I64),
];

/// A tensor that takes over `owner`.
///
/// # Safety
/// `owner` must hold host memory of that shape and type at `address`.
unsafe fn export<T: Send + 'static>(
    owner: T,
    address: *mut c_void,
    shape: Vec<usize>,
    dtype: DLDataType,
) -> Result<legacy::Dlpack> {
    let mut tensor =
        Dynamic::compact(shape).initialize_as(Box::new(owner)).map_err(|error| invalid(error.to_string()))?;
    tensor.set_data(address).set_dtype(dtype).set_device(DLDevice::CPU);
    // SAFETY: the caller vouches for the memory.
    Ok(unsafe { tensor.finish() })
}

/// A tensor of one dimension that takes over `values`.
pub fn export_vector<T: DlpackElement + Send + 'static>(mut values: Vec<T>) -> Result<legacy::Dlpack> {
    let (address, shape) = (values.as_mut_ptr().cast(), vec![values.len()]);
    // SAFETY: moving a vector leaves its elements where they are.
    unsafe { export(values, address, shape, DLDataType::of::<T>()) }
}

fn export_named(Named { name, dtype, shape, data }: Named<HostMemory>) -> Result<(String, legacy::Dlpack)> {
    let (_, dtype) =
        TYPES.into_iter().find(|&(known, _)| known == dtype).ok_or_else(|| invalid(format!("`{name}` is {dtype}")))?;
    let address = data.address().cast();
    // SAFETY: the memory has that shape and type.
    Ok((name, unsafe { export(data, address, shape, dtype) }?))
}

fn numbers_of(Scalars { seed, steps, built_learning_rate, learning_rate, initial_bound }: Scalars) -> Numbers {
    (seed, steps, built_learning_rate, learning_rate, initial_bound)
}

#[pyfunction]
pub fn scalars(py: Python<'_>, tables: &Tables) -> Result<Numbers> {
    tables.with(py, |tables| Ok(numbers_of(binding::scalars(tables)?)))
}

#[pyfunction]
pub fn state(py: Python<'_>, tables: &Tables) -> Result<(Numbers, BTreeMap<String, legacy::Dlpack>)> {
    let (scalars, tensors) = tables.with_length(py, Length::Long, |tables| Ok(binding::state(tables)?))?;
    Ok((numbers_of(scalars), tensors.into_iter().map(export_named).collect::<Result<_>>()?))
}

#[pyfunction]
pub fn save_as(py: Python<'_>, tables: &Tables, path: PathBuf, with_state: bool, is_private: bool) -> Result<()> {
    tables.with_length(py, Length::Long, |tables| Ok(binding::save_as(tables, &path, with_state, is_private)?))
}

#[pyfunction]
pub fn position(py: Python<'_>, tables: &Tables) -> Result<Option<String>> {
    tables.with(py, |tables| Ok(binding::position(tables)))
}

/// The name of the optimizer whose state a store holds, if it has a flush and an optimizer.
#[pyfunction]
pub fn stored_optimizer(py: Python<'_>, store: PathBuf) -> Result<Option<&'static str>> {
    Ok(py.detach(|| binding::stored_optimizer(&store))?.map(|kind| match kind {
        OptimizerKind::Sgd => "exact_sgd",
        OptimizerKind::Adagrad => "exact_adagrad",
        OptimizerKind::RowwiseAdagrad => "exact_rowwise_adagrad",
        OptimizerKind::Adam => "adam",
        OptimizerKind::PartialRowwiseAdam => "partial_rowwise_adam",
    }))
}

pub fn named_tensors(tensors: &BTreeMap<String, Lent>) -> Result<Vec<Named<&[u8]>>> {
    let mut named = Vec::new();
    for (name, lent) in tensors {
        let found = TYPES.into_iter().find(|&(_, known)| known.matches(lent.dtype));
        let (dtype, _) = found.ok_or_else(|| lent.wrong_type(name, "of the type that `state_dict` gives it"))?;
        named.push(Named { name: name.clone(), dtype, shape: lent.shape.clone(), data: lent.bytes(name)? });
    }
    Ok(named)
}

#[pyfunction]
pub fn load_state(py: Python<'_>, tables: &Tables, numbers: Numbers, tensors: BTreeMap<String, Lent>) -> Result<()> {
    let ((seed, steps, built_learning_rate, learning_rate, initial_bound), named) = (numbers, named_tensors(&tensors)?);
    let scalars = Scalars { seed, steps, built_learning_rate, learning_rate, initial_bound };
    tables.alone(py, |tables| binding::load_state(tables, &scalars, &named))
}
