//! What the example programs share: reading a click log, and scoring predictions. None of it uses hotrow.

pub mod dataset;
pub mod dump;
pub mod generate;
pub mod log;
pub mod metrics;
pub mod random;

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;
