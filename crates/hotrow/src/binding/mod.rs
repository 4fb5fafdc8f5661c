//! Hooks for the Python package. Not part of the public API.

mod memory;
mod state;
mod tables;

pub use memory::{CallStart, Delivery, MovableStream, adopt, call_start, download, unwritten};
pub use state::{
    Dtype, HostMemory, Named, OptimizerKind, Scalars, add_keys, load_state, position, save_as, scalars, state,
    stored_optimizer,
};
pub use tables::{check_optimizer, initial_rows};

pub use crate::ops::{
    calibration::arrays::{ArrayCalibrator, Arrays, Bins, Doubles},
    select::{select_backward_into, select_into},
};
