//! Internal to `hotrow`, and free to change: where rows live off the device. Nothing here knows a GPU.

mod memory;

pub use memory::MemoryStore;
