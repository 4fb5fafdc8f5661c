//! Internal to the Python package `hotrow`, and free to change: its native module.
//!
//! Tensors, results included, are PyTorch's own, and come through DLPack: see [`lender`] and [`lent::Lent`].

mod allocator;
mod calibration;
mod device;
mod error;
mod keys;
mod lender;
mod lent;
mod log;
mod reader;
mod rows;
mod select;
mod settings;
mod signals;
mod state;
mod stats;
mod steps;
mod tables;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        calibration::{Calibrator, calibrate_with_arrays},
        device::Device,
        error::exit_with_failure,
        keys::{add_keys, described_keys, key_stats, keys},
        lender::{is_eager, set_hooks},
        reader::Reader,
        rows::{initial_rows, read_rows, reset_rows, write_rows, written_ids},
        select::{select, select_shapes},
        settings::{check_optimizer, keyed_cache_bytes},
        state::{load_state, position, save_as, scalars, state, stored_optimizer},
        steps::{Prefetched, Steps},
        tables::Tables,
    };

    /// Runs the `hotrow` command, and returns its exit status.
    #[pyo3::pyfunction]
    fn run_command(py: pyo3::Python<'_>, arguments: Vec<std::ffi::OsString>) -> u8 {
        py.detach(|| hotrow_cli::run(arguments))
    }

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
