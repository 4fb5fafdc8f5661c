//! Reading and writing chosen rows, through tensors on the host.

use std::ops::Range;

use dlpark::legacy;
use hotrow::{Moment, Table, binding};
use pyo3::prelude::*;

use crate::{
    device::Length,
    error::{Result, invalid},
    lent::Lent,
    settings::{Initial, PRECISIONS, choose},
    state::export_vector,
    tables::Tables,
};

/// Rows are read in parts of about this size, so that a table needs no second copy.
const PART_BYTES: usize = 32 << 20;

#[derive(FromPyObject)]
pub enum Rows {
    Range(u64, u64),
    Listed(Lent),
}

impl Rows {
    fn count(&self) -> usize {
        match self {
            Self::Range(start, end) => end.saturating_sub(*start) as usize,
            Self::Listed(ids) => ids.len(),
        }
    }

    /// All the ids, of a table that is not keyed.
    pub fn all(&self) -> Result<impl Iterator<Item = u64>> {
        self.ids(0..self.count(), false)
    }

    /// The ids at these positions, which may be negative if they `are_keys`.
    fn ids(&self, positions: Range<usize>, are_keys: bool) -> Result<Box<dyn Iterator<Item = u64> + '_>> {
        let ids = match self {
            Self::Range(start, _) => return Ok(Box::new(positions.map(move |place| start + place as u64))),
            Self::Listed(ids) => &ids.values::<i64>("ids")?[positions.clone()],
        };
        match ids.iter().zip(positions).find(|(id, _)| **id < 0 && !are_keys) {
            Some((id, position)) => Err(invalid(format!("id {id} at position {position} is negative"))),
            None => Ok(Box::new(ids.iter().map(|&id| id as u64))),
        }
    }
}

/// The moment that `part` names, or nothing if it names the weights.
fn moment_of(part: &str) -> Result<Option<Moment>> {
    match part {
        "weight" => Ok(None),
        "first_moment" => Ok(Some(Moment::First)),
        "second_moment" => Ok(Some(Moment::Second)),
        _ => Err(invalid(format!("a row has no {part:?}"))),
    }
}

/// Fills `into` with the rows' weights or one of their moments, as `part` says and as they are stored.
#[pyfunction]
pub fn read_rows(py: Python<'_>, tables: &Tables, table: &str, part: &str, rows: Rows, mut into: Lent) -> Result<()> {
    tables.with_length(py, Length::of_bytes(into.bytes("result")?.len()), |tables| {
        let (moment, count, into) = (moment_of(part)?, rows.count(), into.bytes_mut("result")?);
        let row_bytes = (into.len() / count.max(1)).max(1);
        let part_rows = PART_BYTES.div_ceil(row_bytes);
        for (into, first) in into.chunks_mut(part_rows * row_bytes).zip((0..).step_by(part_rows)) {
            let ids = rows.ids(first..count.min(first + part_rows), tables.is_keyed(table))?;
            match moment {
                None => tables.export_rows_into(table, ids, into)?,
                Some(moment) => into.copy_from_slice(bytemuck::cast_slice(&tables.read_state(table, ids, moment)?)),
            }
        }
        Ok(())
    })
}

/// Replaces the rows' weights or one of their moments, as `part` says. `values` are `float32`, or else weights as they are stored.
#[pyfunction]
pub fn write_rows(py: Python<'_>, tables: &Tables, table: &str, part: &str, rows: Rows, values: Lent) -> Result<()> {
    tables.with_length(py, Length::of_bytes(values.bytes("values")?.len()), |tables| {
        let ids = rows.ids(0..rows.count(), tables.is_keyed(table))?;
        Ok(match moment_of(part)? {
            Some(moment) => tables.write_state(table, ids, moment, values.values("values")?),
            None if values.is::<f32>() => tables.write_rows(table, ids, values.values("values")?),
            None => tables.import_rows(table, ids, values.bytes("values")?, 1),
        }?)
    })
}

/// Sets the rows' optimizer state to zero.
#[pyfunction]
pub fn reset_rows(py: Python<'_>, tables: &Tables, table: &str, rows: Rows) -> Result<()> {
    tables.with_length(py, Length::Long, |tables| {
        let ids = rows.ids(0..rows.count(), tables.is_keyed(table))?;
        Ok(tables.reset_state(table, ids)?)
    })
}

/// The first `most` of a range of ids whose rows a disk table has ever trained or written.
#[pyfunction]
pub fn written_ids(
    py: Python<'_>,
    tables: &Tables,
    table: &str,
    ids: (u64, u64),
    most: usize,
) -> Result<legacy::Dlpack> {
    let ids = tables.with_length(py, Length::Long, |tables| Ok(tables.written_ids(table, ids.0..ids.1, most)?))?;
    export_vector(ids.into_iter().map(u64::cast_signed).collect())
}

/// Fills the matrix `into`, whose type is `precision`, with the initial weights of these rows of a shard.
#[pyfunction]
pub fn initial_rows(
    py: Python<'_>,
    initial: Initial,
    seed: u64,
    precision: &str,
    rows: Rows,
    mut into: Lent,
) -> Result<()> {
    let &[_, width] = &into.shape[..] else { return Err(invalid("the result is not a matrix".into())) };
    let shard = initial.of(Table::new("shard", 1, width).precision(choose(precision, PRECISIONS)?));
    py.detach(|| Ok(binding::initial_rows(&shard, seed, rows.ids(0..rows.count(), false)?, into.bytes_mut("result")?)?))
}
