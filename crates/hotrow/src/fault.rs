//! Bad input that only the device can see: keeping the first case, and putting it into words.
//! Rows that a store's workers lost reach the caller the same way.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use hotrow_backend::{
    Buffer, Download, Launcher, Memory,
    kernel::Report,
    records::{Fault, SOUND},
};
use hotrow_store::disk::Loss;
use parking_lot::Mutex;

use crate::{Result, error::error};

type Describe = Arc<dyn Fn(&Fault) -> String + Send + Sync>;

/// A device's one fault, and all who could have caused it.
pub struct Faults {
    buffer: Buffer,
    sources: Mutex<Sources>,
}

#[derive(Default)]
struct Sources {
    describers: HashMap<u32, Describe>,
    next: u32,
    losses: Vec<Arc<Loss>>,
}

/// One set of tables, calibrator or operator, as a sender of batches.
pub struct Source {
    first: Report,
    batches: AtomicU64,
    /// Keeps its entry from being forgotten.
    _describe: Describe,
}

impl Source {
    /// The label of the next batch.
    pub fn next_batch(&self) -> Report {
        Report { batch: self.batches.fetch_add(1, Ordering::Relaxed), ..self.first.clone() }
    }
}

impl Faults {
    pub fn new(launcher: &Launcher) -> Result<Self> {
        let buffer = launcher.allocate("the fault record", size_of::<Fault>(), Memory::Device)?;
        Ok(Self { buffer, sources: Mutex::default() })
    }

    pub fn register(&self, describe: impl Fn(&Fault) -> String + Send + Sync + 'static) -> Source {
        let (mut sources, describe): (_, Describe) = (self.sources.lock(), Arc::new(describe));
        let source = sources.next;
        sources.next = source.wrapping_add(1);
        sources.describers.insert(source, describe.clone());
        Source {
            first: Report { fault: self.buffer.clone(), source, batch: 0 },
            batches: 0.into(),
            _describe: describe,
        }
    }

    /// Has every wait return a store's loss for as long as the store is open, since any result may have NaN from it.
    pub fn watch(&self, loss: Arc<Loss>) {
        self.sources.lock().losses.push(loss);
    }

    /// Downloads the ranges and the fault in one wait, and returns the fault once.
    pub fn download(&self, launcher: &Launcher, ranges: Vec<Download<'_>>) -> Result<()> {
        let mut sources = self.sources.lock();
        // A source that is gone can still have a batch queued, so it is kept until after this wait.
        let gone: Vec<_> = sources.describers.extract_if(|_, describe| Arc::strong_count(describe) == 1).collect();
        let (mut fault, mut ranges) = (Fault::default(), ranges);
        ranges.push(Download { buffer: &self.buffer, offset: 0, into: bytemuck::bytes_of_mut(&mut fault) });
        launcher.download(&mut ranges)?;
        if fault.kind == SOUND {
            sources.losses.retain(|loss| !loss.is_over());
            return Ok(sources.losses.iter().try_for_each(|loss| loss.check())?);
        }
        launcher.upload(&self.buffer, 0, &[Fault::default()])?;
        let mut known = sources.describers.iter().chain(gone.iter().map(|(source, describe)| (source, describe)));
        Err(match known.find(|(source, _)| **source == fault.source) {
            Some((_, describe)) => error!(InvalidInput, "batch {}: {}", fault.batch, describe(&fault)),
            None => error!(Device, "the device reported bad input from an unknown source: {fault:?}"),
        })
    }
}
