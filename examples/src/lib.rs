//! What the example programs share: reading delimited files and click logs, and scoring predictions. None of it uses hotrow.

pub mod dataset;
pub mod delimited;
pub mod dump;
pub mod generate;
pub mod log;
pub mod metrics;
pub mod program;
pub mod random;

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;
