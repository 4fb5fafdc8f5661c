//! Calls that go through many rows a part at a time, and so can stop between two parts, and log their progress.

use std::{
    collections::HashSet,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use hotrow_store::Progress;

use super::Io;
use crate::{Result, ensure};

#[derive(Clone, Default)]
pub struct LongCalls {
    interrupt: Option<Arc<dyn Fn() -> bool + Send + Sync>>,
    /// A hash of each write that has changed some of its rows, and not yet all.
    unfinished: HashSet<u64>,
    /// That of the call that is running, if it is logged.
    progress: Option<Arc<Progress>>,
}

impl std::fmt::Debug for LongCalls {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("LongCalls").finish_non_exhaustive()
    }
}

fn hash_of(write: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    write.hash(&mut hasher);
    hasher.finish()
}

impl LongCalls {
    pub fn interrupt_when(&mut self, is_asked: impl Fn() -> bool + Send + Sync + 'static) {
        self.interrupt = Some(Arc::new(is_asked));
    }

    pub fn check_interrupt(&self) -> Result<()> {
        ensure!(!self.interrupt.as_ref().is_some_and(|is_asked| is_asked()), Interrupted, "it was interrupted");
        Ok(())
    }

    /// A copy that counts its bytes in `progress`.
    pub fn reporting_to(&self, progress: Arc<Progress>) -> Self {
        Self { progress: Some(progress), ..self.clone() }
    }

    pub fn stop_reporting(&mut self) {
        self.progress = None;
    }

    /// Adds to the bytes that the call is expected to go through.
    pub fn expect(&self, bytes: u64) {
        self.progress.iter().for_each(|progress| progress.expect(bytes));
    }

    /// Counts a part's words, and then checks for an interrupt.
    pub fn advance(&self, words: &[u32]) -> Result<()> {
        self.progress.iter().for_each(|progress| progress.advance(size_of_val(words)));
        self.check_interrupt()
    }

    /// Notes that a write has begun. `write` identifies it, so that repeating the same write can finish it.
    pub fn begin(&mut self, write: impl Hash) {
        self.unfinished.insert(hash_of(write));
    }

    pub fn end(&mut self, write: impl Hash) {
        if !self.unfinished.is_empty() {
            self.unfinished.remove(&hash_of(write));
        }
    }

    pub fn forget_unfinished(&mut self) {
        self.unfinished.clear();
    }

    pub fn check_none_unfinished(&self) -> Result<()> {
        ensure!(
            self.unfinished.is_empty(),
            Io,
            "a write of rows stopped part way, and half of one is not committed unasked; repeat it, or call `revert` \
             to undo it, or `flush` to keep it"
        );
        Ok(())
    }
}

impl Io<'_> {
    /// Runs a call that logs what it is `doing`. `work` returns the size to log at its end.
    pub fn logged(&mut self, doing: String, work: impl FnOnce(&mut Self) -> Result<u64>) -> Result<()> {
        let progress = Arc::new(Progress::start(doing));
        let outer = self.long_calls.progress.replace(progress.clone());
        let outcome = work(self);
        self.long_calls.progress = outer;
        outcome.map(|bytes| progress.finish(bytes))
    }

    /// Runs `work` that no interrupt may stop part way.
    pub fn uninterrupted<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let interrupt = self.long_calls.interrupt.take();
        let outcome = work(self);
        self.long_calls.interrupt = interrupt;
        outcome
    }
}
