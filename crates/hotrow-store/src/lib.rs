//! Internal to `hotrow`, and free to change: where rows live off the device. Nothing here knows a GPU.
//!
//! What it writes is not free to change. docs/formats.md describes the store and the checkpoint.

pub mod checkpoint;
mod contents;
mod conversion;
pub mod disk;
mod files;
mod leftovers;
mod memory;
mod position;
mod progress;

pub use contents::{Contents, LearningRate, Lookups, OptimizerKind, Origin, Pooling, Source, TableLayout};
pub use conversion::Unwritten;
pub use files::Replacement;
pub use memory::MemoryStore;
pub use position::Position;
pub use progress::Progress;

// Values are written as memory has them.
const _: () = assert!(cfg!(target_endian = "little"));
