//! Long calls that Ctrl-C can stop.
//!
//! Python runs a signal's handler on its main thread, and the handler may call hotrow. So the work goes to another thread,
//! and the caller, which holds no lock, runs the handlers meanwhile. One that calls hotrow waits for the work to end.

use std::{
    cell::OnceCell,
    panic::resume_unwind,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

use pyo3::{exceptions::PyMemoryError, prelude::*};

use crate::{error::Result, log};

const TIME_BETWEEN_CHECKS: Duration = Duration::from_millis(20);

thread_local! {
    static STOP: OnceCell<Arc<AtomicBool>> = const { OnceCell::new() };
}

/// Whether a handler has raised since this thread's work began.
pub fn should_stop() -> bool {
    STOP.with(|stop| stop.get().is_some_and(|stop| stop.load(Relaxed)))
}

/// Runs `work`, which asks [`should_stop`] now and then. A handler's exception takes the place of its result.
/// The caller must have let go of the GIL.
pub fn interruptibly<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let (stop, (running, ended)) = (Arc::new(AtomicBool::new(false)), mpsc::channel::<()>());
    thread::scope(|scope| {
        let worker = thread::Builder::new().name("hotrow-call".into()).spawn_scoped(scope, || {
            let _running = running;
            STOP.with(|ours| _ = ours.set(stop.clone()));
            work()
        });
        let worker = worker.map_err(|error| PyMemoryError::new_err(format!("cannot start a thread: {error}")))?;
        let mut handled = Ok(());
        while handled.is_ok() && ended.recv_timeout(TIME_BETWEEN_CHECKS) == Err(RecvTimeoutError::Timeout) {
            handled = Python::attach(|py| py.check_signals().and_then(|()| log::pass_on(py)));
        }
        stop.store(true, Relaxed);
        let outcome = worker.join().unwrap_or_else(|panic| resume_unwind(panic));
        handled?;
        outcome
    })
}
