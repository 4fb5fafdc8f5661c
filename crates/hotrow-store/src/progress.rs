//! The log of a long call: a line now and then while it runs, and one at its end.

use std::time::{Duration, Instant};

use bytesize::ByteSize;
use parking_lot::Mutex;

const TIME_BETWEEN_LINES: Duration = Duration::from_secs(5);

/// Counts the bytes that a call has gone through.
pub struct Progress {
    doing: String,
    start: Instant,
    counts: Mutex<Counts>,
}

struct Counts {
    done: u64,
    expected: u64,
    next_line: Duration,
}

impl Progress {
    /// `doing` is as in "saving model.safetensors".
    pub fn start(doing: String) -> Self {
        Self {
            doing,
            start: Instant::now(),
            counts: Counts { done: 0, expected: 0, next_line: TIME_BETWEEN_LINES }.into(),
        }
    }

    /// Adds to the bytes that it is expected to go through.
    pub fn expect(&self, bytes: u64) {
        let mut counts = self.counts.lock();
        counts.expected = counts.expected.saturating_add(bytes);
    }

    /// Counts bytes, and logs a line if one is due.
    pub fn advance(&self, bytes: usize) {
        let (mut counts, time) = (self.counts.lock(), self.start.elapsed());
        counts.done += bytes as u64;
        if time >= counts.next_line {
            counts.next_line = time + TIME_BETWEEN_LINES;
            let share =
                (100 * u128::from(counts.done)).checked_div(counts.expected.into()).filter(|&share| share < 100);
            let share = share.map(|share| format!(" ({share}%)")).unwrap_or_default();
            tracing::info!(target: "hotrow", "{}: {}{share} after {time:.0?}", self.doing, ByteSize(counts.done));
        }
    }

    /// The bytes so far.
    pub fn done(&self) -> u64 {
        self.counts.lock().done
    }

    /// Logs its end, with the size of what it has written, read or built.
    pub fn finish(&self, bytes: u64) {
        tracing::info!(target: "hotrow", "finished {}: {} in {:.1?}", self.doing, ByteSize(bytes), self.start.elapsed());
    }
}
