//! Internal to `hotrow`, and free to change: the [`Backend`] trait, the kernels it runs, and the one [`Launcher`]
//! through which they all go. Nothing here knows a vendor.
//!
//! - Kernels are data ([`Kernel`]), so a new one does not widen the trait. Each is a coarse step that a backend may
//!   do in several launches.
//! - Work is queued on four [`Stream`]s and ordered by events alone, so no algorithm blocks its caller.
//! - Host work is queued like any other ([`Backend::run_on_host`]), so the device can wait for it.

#[cfg(not(target_pointer_width = "64"))]
compile_error!("hotrow needs a 64-bit target");

mod backend;
mod buffer;
pub mod calls;
mod counters;
pub mod declarations;
mod encoding;
mod error;
mod format;
pub mod host;
pub mod init;
pub mod kernel;
pub mod key_map;
mod launch;
mod launcher;
mod numbers;
mod reading;
pub mod records;
mod reports;
mod rows;
mod side_stream;
pub mod sort;
pub mod streaming;
pub mod teams;
mod worker;

pub use backend::{
    Backend, Download, Event, HostAccess, HostJob, HostView, Info, JobAccesses, Landing, Limits, Stopwatch, Stream,
};
pub use buffer::{Allocation, Buffer, Memory, WeakBuffer};
pub use counters::{Counter, Counters};
pub use encoding::{Encoding, saturate};
pub use error::{Error, ErrorKind, Result};
pub use format::Format;
pub use kernel::Kernel;
pub use launch::{Launch, is_debugging};
pub use launcher::{Launcher, check_range};
pub use numbers::{Key, Place, Row, Slot};
pub use reading::Reading;
pub use rows::{Page, RowFormat, RowOrder, Rows, Slots};
pub use side_stream::SideStream;
pub use worker::{Failure, Ticket, Worker};

// Sizes and row numbers are converted freely, and their limits assume it.
const _: () = assert!(usize::BITS == 64, "hotrow needs a 64-bit target");
