//! Working on an application's own GPU device, stream and buffers, with no copy. It needs the `interop` feature.
//!
//! A [`Device`](crate::Device) that was adopted queues its work where the application queues its own, and has done so
//! by the time a call returns. So neither side waits for the other: each sees what the other queued before.
//!
//! hotrow never writes an adopted buffer. Its results are in its own buffers, which the application may use for as
//! long as it holds their [`Tensor`](crate::Tensor). After that they are reused, by work queued later.

#[cfg(any(feature = "cuda", feature = "hip"))]
pub(crate) mod stream;
#[cfg(feature = "wgpu")]
mod wgpu_device;

/// wgpu 31, whose types the functions here take. They will keep them: a newer wgpu would come under new names.
#[cfg(feature = "wgpu")]
pub use hotrow_wgpu::wgpu;
#[cfg(any(feature = "cuda", feature = "hip"))]
pub use stream::{adopt_pointer, adopt_stream, device_pointer};
#[cfg(feature = "wgpu")]
pub use wgpu_device::{adopt_wgpu_device, adopt_wgpu_slice, wgpu_slice};
