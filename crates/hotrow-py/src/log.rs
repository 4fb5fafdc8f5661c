//! Passes the library's log to Python's `logging`. Its lines wait for the thread of a call, since a thread that took the GIL
//! to log could hold up one that has it.

use std::fmt::Debug;

use parking_lot::Mutex;
use pyo3::prelude::*;
use tracing::{Event, Level, Metadata, Subscriber, field::Field, span};

static PENDING: Mutex<Vec<(Level, String)>> = Mutex::new(Vec::new());

struct Collector;

impl Subscriber for Collector {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event()
            && *metadata.level() <= if metadata.target() == "hotrow" { Level::INFO } else { Level::WARN }
    }

    fn event(&self, event: &Event<'_>) {
        event.record(&mut |field: &Field, value: &dyn Debug| {
            if field.name() == "message" {
                PENDING.lock().push((*event.metadata().level(), format!("{value:?}")));
            }
        });
    }

    // No span is enabled.
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

/// Starts to collect lines. This module has its own copy of `tracing`, so no other subscriber is displaced.
pub fn start() {
    // Setting it fails only if `start` has run before.
    _ = tracing::subscriber::set_global_default(Collector);
}

/// Logs the collected lines. It fails if a signal's handler raises meanwhile, as for Ctrl-C.
pub fn pass_on(py: Python<'_>) -> PyResult<()> {
    let pending = std::mem::take(&mut *PENDING.lock());
    for (level, message) in pending {
        let method = if level == Level::INFO { "info" } else { "warning" };
        py.import("logging")?.call_method1("getLogger", ("hotrow",))?.call_method1(method, (message,))?;
    }
    Ok(())
}
