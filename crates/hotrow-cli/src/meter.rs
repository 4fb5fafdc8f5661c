//! Shows progress on standard error: as a bar on a terminal, and otherwise as a line now and then.

use std::{
    io::{self, Write},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use bytesize::ByteSize;
use hotrow_backend::{Result, ensure, error};
use indicatif::{ProgressBar, ProgressStyle};

const TIME_BETWEEN_LINES: Duration = Duration::from_secs(5);

static MUST_STOP: AtomicBool = AtomicBool::new(false);

/// Has Ctrl-C stop the command at its next piece, so that it can remove what it has half written.
pub fn stop_gently() -> Result<()> {
    ctrlc::set_handler(|| MUST_STOP.store(true, Relaxed)).map_err(|cause| error!(Io, "cannot handle Ctrl-C: {cause}"))
}

pub struct Meter {
    bar: ProgressBar,
    last_line: Instant,
}

impl Meter {
    /// For work on about so many `bytes`.
    pub fn start(doing: &'static str, bytes: u64) -> Self {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes} of {total_bytes}, {eta} left");
        let bar = ProgressBar::new(bytes)
            .with_message(doing)
            .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        Self { bar, last_line: Instant::now() }
    }

    /// Fails once a signal has asked the command to stop.
    pub fn advance(&mut self, words: &[u32]) -> Result<()> {
        ensure!(!MUST_STOP.load(Relaxed), Interrupted, "it was interrupted");
        self.bar.inc(size_of_val(words) as u64);
        if self.bar.is_hidden() && self.last_line.elapsed() >= TIME_BETWEEN_LINES {
            self.last_line = Instant::now();
            let [done, all] = [self.bar.position(), self.bar.length().unwrap_or(0)].map(ByteSize);
            _ = writeln!(io::stderr(), "{}: {done} of {all}", self.bar.message());
        }
        Ok(())
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
