//! The keys of keyed tables.

use std::collections::BTreeMap;

use dlpark::legacy;
use hotrow::binding;
use pyo3::prelude::*;

use crate::{
    device::Length,
    error::Result,
    lent::Lent,
    state::{export_vector, named_tensors},
    stats::key_fields,
    tables::Tables,
};

/// The keys that have a row, in ascending order.
#[pyfunction]
pub fn keys(py: Python<'_>, tables: &Tables, table: &str) -> Result<legacy::Dlpack> {
    export_vector(tables.with_length(py, Length::Long, |tables| Ok(tables.keys(table)?))?)
}

/// The counts of keys, waiting keys, admissions, expiries and evictions.
#[pyfunction]
pub fn key_stats(py: Python<'_>, tables: &Tables, table: &str) -> Result<[u64; 5]> {
    tables.with_length(py, Length::Long, |tables| Ok(key_fields(tables.key_stats(table)?)))
}

/// Three numbers for each key, in ascending order: the key, its count if it waits and otherwise 0, and its age.
#[pyfunction]
pub fn described_keys(py: Python<'_>, tables: &Tables, table: &str) -> Result<legacy::Dlpack> {
    export_vector(tables.with_length(py, Length::Long, |tables| Ok(tables.described_keys(table)?))?.into_flattened())
}

/// Adds the keys that the tensors of a state have for one table, in place of all its own if it `replaces` them.
#[pyfunction]
pub fn add_keys(
    py: Python<'_>,
    tables: &Tables,
    table: &str,
    tensors: BTreeMap<String, Lent>,
    replaces: bool,
) -> Result<()> {
    let named = named_tensors(&tensors)?;
    tables.alone(py, |tables| binding::add_keys(tables, table, &named, replaces))
}
