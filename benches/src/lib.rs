//! hotrow's benchmarks. docs/benchmarks.md describes them.
//!
//! A case builds its inputs, checks its output, and hands each variant to a [`meter::Meter`], which times or counts it.

pub mod cases;
mod ceilings;
pub mod contribute;
mod cores;
pub mod counts;
pub mod devices;
pub mod matrix;
pub mod meter;
pub mod pairs;
mod suite;
mod timer;
