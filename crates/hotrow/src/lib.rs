//! Embedding tables that are larger than GPU memory, on any vendor's GPU.
//!
//! ```
//! use hotrow::{Batch, Device, Placement, RowwiseAdagrad, Table, Tables, Tensor};
//!
//! let device = Device::best()?;
//! let mut tables = Tables::builder(&device)
//!     .table(Table::new("item", 100_000, 16).placement(Placement::Host))
//!     .cache_bytes(1 << 20)
//!     .optimizer(RowwiseAdagrad::new(0.01))
//!     .build()?;
//!
//! // Two samples, whose bags are [7, 42] and [7].
//! let (ids, offsets) = (Tensor::vector(&device, &[7, 42, 7])?, Tensor::vector(&device, &[0, 2, 3])?);
//! let batch = tables.prefetch(&Batch::new(2, &ids, &offsets))?;
//! let pooled = tables.forward(&batch)?;
//! assert_eq!(pooled.shape(), [2, 16]);
//! tables.backward(batch, &Tensor::upload(&device, &[0.5; 32], &[2, 16])?)?;
//! tables.flush()?;
//! # Ok::<(), hotrow::Error>(())
//! ```
//!
//! | Feature | Adds |
//! |---|---|
//! | `cuda`, `wgpu` (both default), `hip` | That [`BackendKind`]. The CPU is always there. |
//! | `interop` | The module `interop`, for an application's own device, stream and buffers |
//!
//! # Errors
//!
//! An [`Error`] has a kind to match on, and a text that names the argument, table, position or library at fault.
//!
//! ```
//! use hotrow::{Device, ErrorKind, Table, Tables};
//!
//! let error = Tables::builder(&Device::best()?).table(Table::new("item", 10, 20_000)).build().unwrap_err();
//! assert_eq!(error.kind(), ErrorKind::Limit);
//! assert_eq!(error.to_string(), r#"table "item" has width 20000, and the limit is 16384"#);
//! # Ok::<(), hotrow::Error>(())
//! ```
//!
//! # Bad input
//!
//! Calls queue work and return, so a call cannot refuse what only the device can see, such as an id outside its table.
//! That makes a *bad batch*, which changes no row. Reading its output fails, and so does a call that waits for its
//! tables, its calibrator or its device. If it was trained on, or its output was dropped unread, a later call that
//! starts a batch returns the error within a few steps, and does not take its own batch.

#![deny(unsafe_code)]
#![cfg_attr(not(feature = "binding"), warn(missing_debug_implementations, clippy::missing_errors_doc))]

mod backend_kind;
#[cfg(feature = "binding")]
#[doc(hidden)]
pub mod binding;
mod cache;
mod device;
mod fault;
mod heap;
mod home;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals;
#[cfg(feature = "interop")]
pub mod interop;
mod io;
mod keys;
mod limits;
mod memory;
mod ops;
mod pipeline;
mod reader;
mod tables;
mod tensor;

pub use backend_kind::BackendKind;
pub use cache::{CachePolicy, CacheStats};
pub use device::{Counters, Device};
pub use half::{bf16, f16};
pub use home::StoreStats;
#[doc(inline)]
pub use hotrow_backend::{Error, ErrorKind};
use hotrow_backend::{ensure, error};
pub use keys::KeyStats;
pub use limits::Limits;
pub use memory::MemoryUse;
pub use ops::calibration::{CalibrationReport, Calibrator, CalibratorBuilder, Logits, ReliabilityRow, Scores};
pub use ops::select::{group_index_select, group_index_select_backward, group_index_select_shapes};
pub use pipeline::Prefetched;
pub use reader::{Feature, Reader, ReaderBuilder, Request};
pub use tables::{
    Adagrad, Adam, BadIds, Batch, LoadOptions, Moment, Optimizer, Placement, Pooling, Precision, Prefetcher, Rounding,
    RowChunk, RowLayout, RowwiseAdagrad, Samples, Sgd, Stats, Table, TableStats, Tables, TablesBuilder, WeightDecay,
};
pub use tensor::{Element, Float, Integer, Tensor};

/// The result of a call.
pub type Result<T> = std::result::Result<T, Error>;

// Users may rely on these, so losing one must not compile.
const _: () = {
    const fn shared<T: Send + Sync>() {}
    shared::<(Device, Tensor<f32>, Batch, Prefetched, Tables, TablesBuilder, Calibrator, Error)>();
    shared::<(Reader, ReaderBuilder, Request<'_>)>();
};
