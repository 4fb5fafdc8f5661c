//! Internal to `hotrow`, and free to change: the backend for native GPU APIs, written once over a narrow [`Driver`].
//!
//! Nothing here assumes a wave width. Kernels are compiled when first used, and kept on disk.

mod backend;
mod compile;
mod driver;
mod kernels;
mod resources;
mod staging;

pub use backend::SimtBackend;
pub use compile::{Compiler, DiskCache, Source, sources};
pub use driver::{Address, Driver, Handle, HostCall, Properties};
