//! The two gates, with regressions planted for them to find.

mod exact;
#[cfg(unix)]
mod timing;
