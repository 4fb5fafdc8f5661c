//! Keeping the engine's block cache from growing the process.
//!
//! glibc keeps a freed block for the thread that allocated it. Any thread may fill the cache, so in time each could
//! hold that much.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

const LEAST_PERIOD: Duration = Duration::from_secs(2);
/// The heap is the whole program's, and may be vast. This keeps trimming to half a percent of the time.
const PERIOD_IN_TRIMS: u32 = 200;

static NEXT: Mutex<Option<Instant>> = Mutex::new(None);

/// Now and then, gives the heap's free pages back to the system.
pub fn trim_if_due() {
    let (Some(mut next), start) = (NEXT.try_lock(), Instant::now()) else { return };
    if start < *next.get_or_insert(start + LEAST_PERIOD) {
        return;
    }
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it touches only memory that is free.
    unsafe {
        libc::malloc_trim(0)
    };
    *next = Some(start + LEAST_PERIOD.max(PERIOD_IN_TRIMS * start.elapsed()));
}
