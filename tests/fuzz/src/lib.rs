//! Checks that must hold for any bytes. Each panics if it does not, and returns whether hotrow accepted the input.
//!
//! A checksum would reject nearly every mutated file at once, so the checks of files can first repair the checksums.

mod batch;
mod files;
mod sealing;

pub use batch::batch;
pub use files::{calibrator, changes, checkpoint, store};
use hotrow::{BackendKind, Device};

// A device's first error goes to whoever waits next, so each thread has its own device.
thread_local!(static DEVICE: Device = Device::open(BackendKind::Cpu).unwrap());

fn device() -> Device {
    DEVICE.with(Device::clone)
}
