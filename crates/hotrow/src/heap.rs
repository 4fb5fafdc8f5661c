//! Vectors whose size follows the caller's input. With no room they give an error, where a `Vec` aborts the process.

use bytemuck::Pod;
use hotrow_backend::host;

use crate::{Result, error};

/// A large vector must leave this much memory free, for the small allocations that follow it.
const LEFT_BYTES: usize = 4 << 20;
const LARGE_BYTES: usize = 1 << 20;

/// Checks that `count` values of `T` fit, and then calls `allocate`, which gives nothing if it fails.
fn checked<T, R>(count: usize, allocate: impl FnOnce() -> Option<R>) -> Result<R> {
    let bytes = count.saturating_mul(size_of::<T>());
    if bytes >= LARGE_BYTES {
        host::check_fits(bytes)?;
        host::check_spare(bytes.saturating_add(LEFT_BYTES))?;
    }
    allocate().ok_or_else(|| error!(OutOfMemory, "{count} values on the host"))
}

pub fn zeroed<T: Pod>(count: usize) -> Result<Vec<T>> {
    checked::<T, _>(count, || bytemuck::try_zeroed_vec(count).ok())
}

/// Adds room for `count` more values.
pub fn reserve<T>(values: &mut Vec<T>, count: usize) -> Result<()> {
    checked::<T, _>(count, || values.try_reserve_exact(count).ok())
}

/// Appends a value, and doubles the vector's room if it is full.
pub fn push<T>(values: &mut Vec<T>, value: T) -> Result<()> {
    if values.len() == values.capacity() {
        reserve(values, values.len().max(1))?;
    }
    values.push(value);
    Ok(())
}

pub fn collect<T>(values: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let mut collected = Vec::new();
    reserve(&mut collected, values.len())?;
    collected.extend(values);
    Ok(collected)
}
