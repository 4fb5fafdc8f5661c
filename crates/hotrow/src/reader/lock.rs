//! The lock between a reader's lookups and whatever replaces their version.

use std::sync::{
    PoisonError,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use crossbeam_utils::sync::{ShardedLock, ShardedLockReadGuard, ShardedLockWriteGuard};
use parking_lot::Mutex;

/// A lookup locks only its own thread's shard, so that threads write no cache line in common. A panic poisons nothing.
pub struct VersionLock<T> {
    value: ShardedLock<T>,
    /// Holds new lookups back for a writer. A busy thread would otherwise take its shard again before the writer woke.
    gate: Mutex<()>,
    is_gate_shut: AtomicBool,
}

impl<T> VersionLock<T> {
    pub fn new(value: T) -> Self {
        Self { value: value.into(), gate: Mutex::default(), is_gate_shut: false.into() }
    }

    #[inline]
    pub fn read(&self) -> ShardedLockReadGuard<'_, T> {
        if self.is_gate_shut.load(Relaxed) {
            drop(self.gate.lock());
        }
        self.value.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn write(&self) -> ShardedLockWriteGuard<'_, T> {
        let _gate = self.gate.lock();
        self.is_gate_shut.store(true, Relaxed);
        let value = self.value.write().unwrap_or_else(PoisonError::into_inner);
        self.is_gate_shut.store(false, Relaxed);
        value
    }
}

#[test]
fn a_writer_waits_only_for_the_lookup_that_is_running() {
    let lock = VersionLock::new(false);
    let running = lock.read();
    std::thread::scope(|scope| {
        scope.spawn(|| *lock.write() = true);
        while !lock.is_gate_shut.load(Relaxed) {
            std::thread::yield_now();
        }
        // By now the writer sleeps.
        std::thread::sleep(std::time::Duration::from_millis(20));
        drop(running);
        assert!(*lock.read());
    });
}
