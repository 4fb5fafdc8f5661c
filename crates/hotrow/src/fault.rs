//! Bad input that only the device can see, on its way to the caller.
//!
//! A fault belongs to its batch. Reading the batch's output fails, and so does waiting for its tables or its device.
//! If nobody is left to read that output, or the batch was trained on, the tables' next batch brings the error instead.

use std::{
    fmt::Display,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use hotrow_backend::{
    Download, Launcher,
    kernel::Report,
    records::{BAD_GRADIENT, Fault},
};
use parking_lot::Mutex;

use crate::{Error, Result};

/// How one batch turned out. Its handle and its outputs share this.
#[derive(Default)]
pub struct Outcome {
    batch: u64,
    error: OnceLock<Error>,
    is_trained: AtomicBool,
    /// Whether a gradient that is not finite only skips its step, as under a loss scale.
    pub may_overflow: AtomicBool,
}

impl Outcome {
    /// A training loop may keep its outputs for ever, and read none.
    pub fn note_trained(&self) {
        self.is_trained.store(true, Relaxed);
    }
}

/// An error that no call has returned yet.
struct Unheard {
    source: u64,
    check: u64,
    outcome: Weak<Outcome>,
    error: Error,
}

/// One device's faults.
#[derive(Default)]
pub struct Faults {
    /// The oldest first.
    unheard: Mutex<Vec<Unheard>>,
    sources: AtomicU64,
    checks: AtomicU64,
}

/// Puts a fault into words. It gives nothing for one that is no error.
type Describe = dyn Fn(&Fault) -> Option<Error> + Send + Sync;

impl Faults {
    pub fn register(self: &Arc<Self>, describe: impl Fn(&Fault) -> Option<Error> + Send + Sync + 'static) -> Source {
        let number = self.sources.fetch_add(1, Relaxed);
        Source { faults: self.clone(), number, batches: 0.into(), describe: Arc::new(describe) }
    }

    /// How many checks of input have been queued.
    #[cfg(feature = "binding")]
    pub fn checks(&self) -> u64 {
        self.checks.load(Relaxed)
    }

    /// Returns the oldest error that came after the first `checks`.
    pub fn take_since(&self, checks: u64) -> Result<()> {
        self.take(|unheard| unheard.check >= checks)
    }

    /// Returns a batch's error, whoever else has heard of it.
    pub fn take_of(&self, outcome: &Arc<Outcome>) -> Result<()> {
        let Some(error) = outcome.error.get() else { return Ok(()) };
        self.unheard.lock().retain(|unheard| unheard.outcome.as_ptr() != Arc::as_ptr(outcome));
        Err(error.clone())
    }

    /// Returns the oldest error that is `wanted`, which also stands for the other wanted ones of its source.
    fn take(&self, wanted: impl Fn(&Unheard) -> bool) -> Result<()> {
        let mut unheard = self.unheard.lock();
        let Some(oldest) = unheard.iter().position(&wanted).map(|place| unheard.remove(place)) else { return Ok(()) };
        Err(match unheard.extract_if(.., |later| later.source == oldest.source && wanted(later)).count() {
            0 => oldest.error,
            later => oldest.error.followed_by(format_args!("{later} later batches were bad too")),
        })
    }
}

/// One set of tables, calibrator or operator, as a sender of batches.
pub struct Source {
    faults: Arc<Faults>,
    number: u64,
    batches: AtomicU64,
    describe: Arc<Describe>,
}

impl Source {
    pub fn next_batch(&self) -> Arc<Outcome> {
        Arc::new(Outcome { batch: self.batches.fetch_add(1, Relaxed), ..Outcome::default() })
    }

    /// Has `queue` run kernels that check a batch, as for [`Launcher::checking`].
    pub fn check<T>(
        &self,
        launcher: &Launcher,
        outcome: &Arc<Outcome>,
        queue: impl FnOnce(Report) -> Result<T>,
    ) -> Result<T> {
        let (faults, describe, source) = (self.faults.clone(), self.describe.clone(), self.number);
        let may_overflow = outcome.may_overflow.load(Relaxed);
        let (batch, outcome, check) = (outcome.batch, Arc::downgrade(outcome), faults.checks.fetch_add(1, Relaxed));
        let listener = move |fault: Fault| {
            if may_overflow && fault.kind == BAD_GRADIENT {
                return;
            }
            let Some(error) = describe(&fault).map(|error| error.during(format_args!("batch {batch}"))) else { return };
            outcome.upgrade().inspect(|outcome| _ = outcome.error.set(error.clone()));
            faults.unheard.lock().push(Unheard { source, check, outcome, error });
        };
        launcher.checking(listener, queue)
    }

    /// Returns an error that has arrived, and that no read of an output is going to. It does not wait.
    pub fn poll(&self) -> Result<()> {
        let is_unread =
            |unheard: &Unheard| unheard.outcome.upgrade().is_none_or(|batch| batch.is_trained.load(Relaxed));
        self.faults.take(|unheard| unheard.source == self.number && is_unread(unheard))
    }

    /// Waits and downloads the ranges. Then returns the oldest error of any of its batches.
    pub fn download(&self, launcher: &Launcher, ranges: &mut [Download<'_>]) -> Result<()> {
        launcher.download(ranges)?;
        self.take()
    }

    /// Returns the oldest error that has arrived for any of its batches.
    pub fn take(&self) -> Result<()> {
        self.faults.take(|unheard| unheard.source == self.number)
    }
}

/// For an error in a destructor, which has no caller to return it to.
pub fn complain(what: impl Display) {
    if tracing::enabled!(tracing::Level::ERROR) {
        tracing::error!("{what}");
    } else {
        _ = std::io::Write::write_fmt(&mut std::io::stderr(), format_args!("hotrow: {what}\n"));
    }
}
