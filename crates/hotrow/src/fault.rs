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

use hotrow_backend::{Download, Launcher, kernel::Report, records::Fault};
use parking_lot::Mutex;

use crate::{Error, Result};

/// How one batch turned out. Its handle and its outputs share this.
#[derive(Default)]
pub struct Outcome {
    batch: u64,
    error: OnceLock<Error>,
    is_trained: AtomicBool,
}

impl Outcome {
    /// Lets the tables' next batch bring this one's error, because a training loop may keep its outputs and read none.
    pub fn note_trained(&self) {
        self.is_trained.store(true, Relaxed);
    }
}

/// An error that no call has returned yet.
struct Unreported {
    source: u64,
    check: u64,
    outcome: Weak<Outcome>,
    error: Error,
}

/// One device's faults.
#[derive(Default)]
pub struct Faults {
    /// The oldest first.
    unreported: Mutex<Vec<Unreported>>,
    sources: AtomicU64,
    checks: AtomicU64,
}

/// Turns a fault into an error, or into nothing if it is only a note, as a skipped id is.
pub type Describe = dyn Fn(&Fault) -> Option<Error> + Send + Sync;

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

    /// Returns the oldest error of any check of input after the first `checks`.
    pub fn take_since(&self, checks: u64) -> Result<()> {
        self.take(|unreported| unreported.check >= checks)
    }

    /// Returns a batch's error, even if another call has returned it already.
    pub fn take_of(&self, outcome: &Arc<Outcome>) -> Result<()> {
        let Some(error) = outcome.error.get() else { return Ok(()) };
        self.unreported.lock().retain(|unreported| unreported.outcome.as_ptr() != Arc::as_ptr(outcome));
        Err(error.clone())
    }

    /// Returns the oldest error that is `wanted`. Later wanted errors of its source are removed, and counted in its text.
    fn take(&self, wanted: impl Fn(&Unreported) -> bool) -> Result<()> {
        let mut unreported = self.unreported.lock();
        let Some(oldest) = unreported.iter().position(&wanted).map(|index| unreported.remove(index)) else {
            return Ok(());
        };
        Err(match unreported.extract_if(.., |later| later.source == oldest.source && wanted(later)).count() {
            0 => oldest.error,
            later => oldest.error.followed_by(format_args!("{later} later batches were bad too")),
        })
    }
}

/// The faults of one set of tables, calibrator or operator.
pub struct Source {
    faults: Arc<Faults>,
    number: u64,
    batches: AtomicU64,
    pub describe: Arc<Describe>,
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
        let describe = self.describe.clone();
        launcher.checking(self.listener(outcome, move |fault| describe(fault)), queue)
    }

    /// Returns a function that takes a fault of the batch, and passes the error that `describe` makes of it to whoever
    /// should hear.
    pub fn listener<D: FnOnce(&Fault) -> Option<Error> + Send>(
        &self,
        outcome: &Arc<Outcome>,
        describe: D,
    ) -> impl FnOnce(Fault) + Send + use<D> {
        let (faults, source) = (self.faults.clone(), self.number);
        let (batch, outcome, check) = (outcome.batch, Arc::downgrade(outcome), faults.checks.fetch_add(1, Relaxed));
        move |fault: Fault| {
            let Some(error) = describe(&fault).map(|error| error.during(format_args!("batch {batch}"))) else { return };
            outcome.upgrade().inspect(|outcome| _ = outcome.error.set(error.clone()));
            faults.unreported.lock().push(Unreported { source, check, outcome, error });
        }
    }

    /// Returns an error that has arrived, unless a read of its batch's output may yet return it. It does not wait.
    pub fn poll(&self) -> Result<()> {
        let is_unread =
            |unreported: &Unreported| unreported.outcome.upgrade().is_none_or(|batch| batch.is_trained.load(Relaxed));
        self.faults.take(|unreported| unreported.source == self.number && is_unread(unreported))
    }

    /// Waits and downloads the ranges. Then returns the oldest error of any of its batches.
    pub fn download(&self, launcher: &Launcher, ranges: &mut [Download<'_>]) -> Result<()> {
        launcher.download(ranges)?;
        self.take()
    }

    /// Returns the oldest error that has arrived for any of its batches.
    pub fn take(&self) -> Result<()> {
        self.faults.take(|unreported| unreported.source == self.number)
    }
}

/// Logs or prints an error of a destructor, which has no caller to return it to.
pub fn complain(what: impl Display) {
    if tracing::enabled!(tracing::Level::ERROR) {
        tracing::error!("{what}");
    } else {
        _ = std::io::Write::write_fmt(&mut std::io::stderr(), format_args!("hotrow: {what}\n"));
    }
}
