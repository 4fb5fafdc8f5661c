//! All that tables hold, as a checkpoint's tensors.

use std::collections::BTreeMap;

use dlpark::{
    ffi::{DLDataType, DLDevice},
    legacy,
    metadata::Dynamic,
};
use hotrow::binding::{self, Dtype, HostMemory, Named, Scalars};
use pyo3::prelude::*;

use crate::{
    error::{Result, invalid},
    lent::Lent,
    tables::Tables,
};

/// The seed, the steps, the learning rate and the initial bound.
type Numbers = (u64, u64, f64, f64);

const TYPES: [(Dtype, DLDataType); 4] = [
    (Dtype::F32, DLDataType::F32),
    (Dtype::F16, DLDataType::F16),
    (Dtype::BF16, DLDataType::BF16),
    (Dtype::I64, DLDataType::I64),
];

/// The same memory, as a tensor that owns it.
fn export(Named { name, dtype, shape, data }: Named<HostMemory>) -> Result<(String, legacy::Dlpack)> {
    let (_, dtype) =
        TYPES.into_iter().find(|&(known, _)| known == dtype).ok_or_else(|| invalid(format!("`{name}` is {dtype}")))?;
    let address = data.address();
    let mut tensor =
        Dynamic::compact(shape).initialize_as(Box::new(data)).map_err(|error| invalid(error.to_string()))?;
    tensor.set_data(address.cast()).set_dtype(dtype).set_device(DLDevice::CPU);
    // SAFETY: the memory has that shape and type, and the tensor owns it.
    Ok((name, unsafe { tensor.finish() }))
}

#[pyfunction]
pub fn state(py: Python<'_>, tables: &Tables) -> Result<(Numbers, BTreeMap<String, legacy::Dlpack>)> {
    let (scalars, tensors) = tables.with(py, |tables| Ok(binding::state(tables)?))?;
    let Scalars { seed, steps, learning_rate, initial_bound, .. } = scalars;
    Ok(((seed, steps, learning_rate, initial_bound), tensors.into_iter().map(export).collect::<Result<_>>()?))
}

#[pyfunction]
pub fn load_state(py: Python<'_>, tables: &Tables, numbers: Numbers, tensors: BTreeMap<String, Lent>) -> Result<()> {
    let ((seed, steps, learning_rate, initial_bound), mut named) = (numbers, Vec::new());
    for (name, lent) in &tensors {
        let found = TYPES.into_iter().find(|&(_, known)| known.matches(lent.dtype));
        let (dtype, _) = found.ok_or_else(|| lent.wrong_type(name, "of the type that `state_dict` gives it"))?;
        named.push(Named { name: name.clone(), dtype, shape: lent.shape.clone(), data: lent.bytes(name)? });
    }
    let scalars = Scalars { seed, steps, learning_rate, built_learning_rate: None, initial_bound };
    tables.alone(py, |tables| binding::load_state(tables, &scalars, &named))
}
