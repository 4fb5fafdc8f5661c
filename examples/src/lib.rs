//! What the example programs share: reading delimited files and click logs, scoring predictions, and plotting.
//! None of it uses hotrow.

pub mod chart;
pub mod dataset;
pub mod delimited;
pub mod dump;
pub mod generate;
pub mod log;
pub mod metrics;
pub mod precision;
pub mod program;
pub mod random;
pub mod shuffle;

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;
