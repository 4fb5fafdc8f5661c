//! What the tables do when the cache's kernel runs out of the room that the host gave it.
//!
//! That is a bug in hotrow, and a changed row may have been lost. So the tables take no more work and commit nothing.

use std::sync::{Arc, OnceLock};

use hotrow_backend::records::{Fault, MISSES_FULL, OVERFLOW_AREA_FULL, POOL_FULL, VICTIMS_FULL};

use crate::{Error, Result, error};

/// The first overrun of one set of tables' cache. Clones share it.
#[derive(Clone, Default)]
pub struct Overruns {
    first: Arc<OnceLock<Error>>,
}

impl Overruns {
    /// Takes the fault of a plan or of a `collect_dirty`, and returns its error.
    pub fn note(&self, fault: &Fault) -> Error {
        let what = match fault.kind {
            MISSES_FULL => "list of misses",
            VICTIMS_FULL => "list of victims",
            OVERFLOW_AREA_FULL => "overflow area",
            POOL_FULL => "pool of rows for keys",
            _ => "room",
        };
        let error = error!(
            Device,
            "the cache overran its {what}, which is a bug in hotrow; rows may have been lost, so these \
             tables take no more work, and are never flushed or saved"
        );
        self.first.get_or_init(|| error.clone());
        error
    }

    /// Fails if an overrun's fault has arrived. It does not wait.
    pub fn check(&self) -> Result<()> {
        self.first.get().map_or(Ok(()), |error| Err(error.clone()))
    }
}
