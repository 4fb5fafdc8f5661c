//! What a case hands over to be timed or counted.

use anyhow::Result;
use hotrow::{CacheStats, Device};
use hotrow_results::Measurement;

/// The call that a variant repeats.
pub trait Work {
    /// Queues it once.
    fn call(&mut self) -> Result<()>;

    /// Waits for the calls so far.
    fn wait(&mut self, device: &Device) -> Result<()> {
        Ok(device.wait()?)
    }

    /// Ends a round of calls.
    fn finish(&mut self, device: &Device) -> Result<()> {
        self.wait(device)
    }

    /// The totals of any cache that it uses.
    fn cache_stats(&self) -> Result<CacheStats> {
        Ok(CacheStats::default())
    }

    /// So many calls, and their end.
    fn round(&mut self, device: &Device, calls: usize) -> Result<()> {
        (0..calls).try_for_each(|_| self.call())?;
        self.finish(device)
    }
}

impl<F: FnMut() -> Result<()>> Work for F {
    fn call(&mut self) -> Result<()> {
        self()
    }
}

/// How often a variant may be called.
#[derive(Clone, Copy)]
pub enum Pace {
    /// Without limit.
    Repeated,
    /// The same, and a call is so brief that a round needs many.
    Brief,
    /// Each call takes a new batch, so it warms up with this many and not by the clock.
    Fresh(usize),
    /// It changes what follows it, and has one round of this many calls.
    Once(usize),
}

/// One variant of one case.
pub struct Variant<'a> {
    /// `CASE/VARIANT`.
    pub name: String,
    /// See [`Pace`].
    pub pace: Pace,
    /// See [`Measurement::memory_bytes`].
    pub memory_bytes: usize,
    /// See [`Work`].
    pub work: &'a mut dyn Work,
}

/// Something that times or counts variants.
pub trait Meter {
    /// Runs one. A meter that keeps a time returns it, for the case to add notes to.
    fn measure(&mut self, device: &Device, variant: Variant<'_>) -> Result<Option<&mut Measurement>>;
}

/// A case's way to its meter.
pub(crate) struct Bench<'a> {
    pub device: &'a Device,
    pub case: &'a str,
    /// See [`Measurement::shape`].
    pub shape: &'a str,
    /// Full names.
    pub wanted: &'a [String],
    pub meter: &'a mut dyn Meter,
}

impl Bench<'_> {
    pub fn wants(&self, variant: &str) -> bool {
        self.wanted.contains(&format!("{}/{variant}", self.case))
    }

    /// If the variant is not wanted, this still does whatever those after it rely on.
    pub fn measure(
        &mut self,
        variant: &str,
        pace: Pace,
        memory_bytes: usize,
        work: &mut dyn Work,
    ) -> Result<Option<&mut Measurement>> {
        if !self.wants(variant) {
            return match pace {
                Pace::Repeated | Pace::Brief => Ok(None),
                Pace::Fresh(calls) | Pace::Once(calls) => work.round(self.device, calls).map(|()| None),
            };
        }
        let variant = Variant { name: format!("{}/{variant}", self.case), pace, memory_bytes, work };
        let mut measured = self.meter.measure(self.device, variant)?;
        measured.iter_mut().for_each(|measured| measured.shape = self.shape.into());
        Ok(measured)
    }

    pub fn repeat(&mut self, variant: &str, memory_bytes: usize, mut call: impl FnMut() -> Result<()>) -> Result<()> {
        self.measure(variant, Pace::Repeated, memory_bytes, &mut call).map(drop)
    }
}
