use std::sync::{
    OnceLock,
    atomic::{AtomicBool, Ordering},
};

use hotrow_backend::{Error, Result};

/// A failure after which a store's tables can no longer be trusted. A worker finds it, so it has to be passed on.
#[derive(Default)]
pub struct Loss {
    error: OnceLock<Error>,
    told: AtomicBool,
    closed: AtomicBool,
}

impl Loss {
    pub(super) fn record(&self, cause: Error) {
        let advice = "these tables are unusable; drop them and open the store again, which holds the last flush";
        self.error.get_or_init(|| Error::Io(format!("{cause}; {advice}")));
    }

    pub(super) fn close(&self) {
        self.closed.store(true, Ordering::Release);
    }

    pub(super) fn has_happened(&self) -> bool {
        self.error.get().is_some()
    }

    /// Returns it, on its way to the user.
    pub fn check(&self) -> Result<()> {
        self.error.get().map_or(Ok(()), |error| {
            self.told.store(true, Ordering::Release);
            Err(error.clone())
        })
    }

    /// Whether the store is closed, and has nothing left to tell.
    pub fn is_over(&self) -> bool {
        self.closed.load(Ordering::Acquire) && (!self.has_happened() || self.told.load(Ordering::Acquire))
    }
}
