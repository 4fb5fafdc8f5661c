//! Internal to the Python package `hotrow`, and free to change: its native module.
//!
//! It knows no framework. Tensors, results included, are the caller's own, and come as DLPack capsules. Its Python
//! caller vouches for what a capsule cannot say: see [`lent::Lent`].

mod calibration;
mod device;
mod error;
mod lent;
mod log;
mod rows;
mod select;
mod settings;
mod signals;
mod state;
mod tables;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        calibration::{Calibrator, calibrate_with_arrays},
        device::Device,
        error::exit_with_failure,
        rows::{read_rows, reset_rows, write_rows},
        select::{select, select_backward, select_shapes},
        state::{load_state, scalars, state},
        tables::{Prefetched, Tables},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
