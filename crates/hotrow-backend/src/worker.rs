//! A thread that runs queued work in order, which is a stream on the host, and the failure that stops a device.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, OnceLock, mpsc},
};

use parking_lot::{Condvar, Mutex};

use crate::{Error, ErrorKind, Result, error};

type Work = Box<dyn FnOnce() -> Result<()> + Send>;

/// The first failure of a device's queued work. It is never cleared: what ran after it cannot be trusted.
#[derive(Clone, Default)]
pub struct Failure(Arc<OnceLock<Error>>);

impl Failure {
    /// Keeps `error`, unless there is an earlier one.
    pub fn set(&self, error: Error) {
        // Kinds other than `Io` and `Device` promise that nothing was changed, and that the caller may try again.
        self.0.get_or_init(|| if error.kind() == ErrorKind::Io { error } else { error!(Device, "{error}") });
    }

    /// Returns the failure, if there is one.
    pub fn check(&self) -> Result<()> {
        self.0.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Runs `work` unless something has failed, and keeps its error. A panic becomes an error, so that no
    /// caller waits forever.
    pub fn attempt(&self, work: impl FnOnce() -> Result<()>) {
        let panicked = |_| Err(error!(Device, "queued host work panicked"));
        if let Err(error) = self.check().and_then(|()| catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(panicked)) {
            self.set(error);
        }
    }
}

/// A thread that runs work in order. It ends once it is dropped and its queue is empty.
pub struct Worker {
    /// The queue, and how many jobs have ever been put on it.
    queue: Mutex<(mpsc::Sender<Work>, u64)>,
    progress: Arc<Progress>,
}

#[derive(Default)]
struct Progress {
    finished: Mutex<u64>,
    advanced: Condvar,
}

/// A point in a [`Worker`]'s queue.
#[derive(Clone)]
pub struct Ticket {
    progress: Arc<Progress>,
    number: u64,
}

impl Worker {
    /// Starts the thread.
    pub fn start(name: &str, failure: Failure) -> Result<Self> {
        let (sender, receiver) = mpsc::channel::<Work>();
        let progress = Arc::<Progress>::default();
        let reported = progress.clone();
        let serve = move || {
            for work in receiver {
                failure.attempt(work);
                *reported.finished.lock() += 1;
                reported.advanced.notify_all();
            }
        };
        let started = std::thread::Builder::new().name(name.into()).spawn(serve);
        started.map_err(|error| error!(Device, "cannot start a thread: {error}"))?;
        Ok(Self { queue: Mutex::new((sender, 0)), progress })
    }

    /// Queues `work`.
    pub fn push(&self, work: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
        let mut queue = self.queue.lock();
        queue.0.send(Box::new(work)).map_err(|_| error!(Device, "a worker thread has stopped"))?;
        queue.1 += 1;
        Ok(())
    }

    /// If nothing is queued, returns a guard under which nothing can be. The caller may then do the worker's job itself.
    pub fn hold_if_idle(&self) -> Option<impl Sized + use<'_>> {
        Some(self.queue.lock()).filter(|queue| *self.progress.finished.lock() == queue.1)
    }

    /// The present end of the queue.
    pub fn ticket(&self) -> Ticket {
        Ticket { progress: self.progress.clone(), number: self.queue.lock().1 }
    }
}

impl Ticket {
    /// How many jobs were queued before it.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// Whether everything before it has run.
    pub fn is_done(&self) -> bool {
        *self.progress.finished.lock() >= self.number
    }

    /// Blocks until everything before it has run.
    pub fn wait(&self) {
        self.progress.advanced.wait_while(&mut self.progress.finished.lock(), |finished| *finished < self.number);
    }
}

#[test]
fn a_lasting_failure_does_not_invite_a_retry() {
    let failure = Failure::default();
    failure.attempt(|| Err(error!(OutOfMemory, "staging")));
    let kept = failure.check().unwrap_err();
    assert_eq!((kept.kind(), &kept.to_string()[..]), (ErrorKind::Device, "out of memory: staging"));
}
