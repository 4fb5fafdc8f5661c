//! Calls that go through many rows a part at a time, and so can stop between two parts.

use std::{
    collections::HashSet,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use crate::{Result, ensure};

#[derive(Clone, Default)]
pub struct LongCalls {
    interrupt: Option<Arc<dyn Fn() -> bool + Send + Sync>>,
    /// A hash of each write that has changed some of its rows, and not yet all.
    unfinished: HashSet<u64>,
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
