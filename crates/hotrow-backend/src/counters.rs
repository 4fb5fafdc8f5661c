//! Running totals of a device's launches, waits, allocations and copies. Tests hold a step to them.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// One running total.
#[derive(Debug, Default)]
pub struct Counter(AtomicU64);

impl Counter {
    /// Adds to the total.
    pub fn add(&self, amount: usize) {
        self.0.fetch_add(amount as u64, Relaxed);
    }

    /// The total so far.
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// What a device has been asked to do since it was opened.
#[derive(Debug, Default)]
pub struct Counters {
    /// Kernel launches, copies and clears.
    pub launches: Counter,
    /// The threads of those launches.
    pub threads: Counter,
    /// Command buffers handed to a queue, on a backend that collects its commands before it submits them.
    pub submits: Counter,
    /// Times the calling thread waited for a result.
    pub waits: Counter,
    /// Times the calling thread waited because it was a full pipeline ahead of the device.
    pub stalls: Counter,
    /// Buffers allocated, in device or host-visible memory.
    pub allocations: Counter,
    /// Bytes that the host handed to the device.
    pub bytes_uploaded: Counter,
    /// Bytes that the host took from the device.
    pub bytes_downloaded: Counter,
    /// Nanoseconds that host jobs have run for.
    pub host_job_nanos: Counter,
    /// Bytes of device memory held now.
    pub device_bytes: Counter,
    /// The most that `device_bytes` has been.
    pub peak_device_bytes: Counter,
}

impl Counters {
    pub(crate) fn hold(&self, bytes: usize) {
        let held = self.device_bytes.0.fetch_add(bytes as u64, Relaxed) + bytes as u64;
        self.peak_device_bytes.0.fetch_max(held, Relaxed);
    }

    pub(crate) fn release(&self, bytes: usize) {
        self.device_bytes.0.fetch_sub(bytes as u64, Relaxed);
    }
}
