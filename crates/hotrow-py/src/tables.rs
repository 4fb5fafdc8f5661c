//! Embedding tables: opening, saving and closing them. Their steps are in `steps.rs`.

use std::path::PathBuf;

use hotrow::LoadOptions;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::{
    device::{Call, Device, Length, Owned, run},
    error::{Result, invalid},
    lender::Lender,
    settings::Settings,
    signals, stats,
    steps::InFlight,
};

/// The tables, until they are closed. A drop does not flush them, because only Python knows whether the program failed.
struct Open(Option<hotrow::Tables>);

impl Open {
    fn get(&mut self) -> Result<&mut hotrow::Tables> {
        self.0.as_mut().ok_or_else(|| invalid("the tables are closed".into()))
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(hotrow::Tables::discard);
    }
}

/// The Python class `LoadSettings`.
#[derive(FromPyObject)]
struct LoadSettings {
    skips_extra_tables: bool,
    keeps_missing_tables: bool,
    resets_optimizer: bool,
    is_frozen: bool,
    renamed: Vec<(String, String)>,
}

#[pyclass(frozen, module = "hotrow._native")]
pub struct Tables {
    device: Py<Device>,
    tables: Owned<Mutex<Open>>,
    pub in_flight: InFlight,
}

impl Tables {
    pub fn call<'a, T: Send>(
        &self,
        lender: &Lender<'_>,
        work: impl FnOnce(&mut Call<'_, 'a>, &mut hotrow::Tables) -> Result<T> + Send,
    ) -> Result<T> {
        let stream = lender.stream;
        run(lender.py(), Length::Short, || {
            // First, so that a call which waits for these tables holds up no others.
            let mut open = self.tables.lock();
            self.device.get().in_turn(stream, |call| work(call, open.get()?))
        })
    }

    /// Runs short `work` that takes no tensor to the device.
    pub fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut hotrow::Tables) -> Result<T> + Send,
    ) -> Result<T> {
        self.with_length(py, Length::Short, work)
    }

    /// [`Self::with`], for work that may be long.
    pub fn with_length<T: Send>(
        &self,
        py: Python<'_>,
        length: Length,
        work: impl FnOnce(&mut hotrow::Tables) -> Result<T> + Send,
    ) -> Result<T> {
        self.with_any(py, length, |open| work(open.get()?))
    }

    /// Runs `work` even if the tables are closed.
    fn with_any<T: Send>(
        &self,
        py: Python<'_>,
        length: Length,
        work: impl FnOnce(&mut Open) -> Result<T> + Send,
    ) -> Result<T> {
        run(py, length, || {
            let mut open = self.tables.lock();
            self.device.get().aside(|_| work(&mut open))
        })
    }

    /// Spends every batch in flight, and runs long `work`. Autograd's graphs could otherwise keep a batch alive for ever.
    pub fn alone(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut hotrow::Tables) -> hotrow::Result<()> + Send,
    ) -> Result<()> {
        self.with_length(py, Length::Long, |tables| {
            self.in_flight.spend_all();
            Ok(work(tables)?)
        })
    }
}

#[pymethods]
impl Tables {
    #[new]
    fn new(py: Python<'_>, device: Py<Device>, settings: Settings) -> Result<Self> {
        let (native, build) = (device.get(), |device: &hotrow::Device| Ok(settings.builder(device)?.build()?));
        let mut tables = run(py, Length::Long, || native.aside(build))?;
        tables.interrupt_when(signals::should_stop);
        Ok(Self { device, tables: Owned::new(Mutex::new(Open(Some(tables)))), in_flight: InFlight::default() })
    }

    #[staticmethod]
    fn check(settings: Settings) -> Result<()> {
        settings.check_shapes()
    }

    /// The device bytes and the host bytes that such tables would take.
    #[staticmethod]
    fn memory_needed(py: Python<'_>, device: &Device, settings: Settings, ids_per_batch: usize) -> Result<(u64, u64)> {
        let needed =
            |call: &mut Call| Ok(settings.builder(call.device())?.ids_per_batch(ids_per_batch).memory_needed()?);
        device.call(py, None, needed).map(|needed| (needed.device_bytes, needed.host_bytes))
    }

    /// Device bytes and host bytes.
    fn memory_use(&self, py: Python<'_>) -> Result<(u64, u64)> {
        self.with(py, |tables| Ok(tables.memory_use())).map(|used| (used.device_bytes, used.host_bytes))
    }

    fn wait(&self, py: Python<'_>) -> Result<()> {
        self.with_length(py, Length::Long, |tables| Ok(tables.steps().map(drop)?))
    }

    fn needs_flush(&self, py: Python<'_>) -> Result<bool> {
        self.with(py, |tables| Ok(tables.needs_flush()))
    }

    fn flush(&self, py: Python<'_>) -> Result<()> {
        self.with_length(py, Length::Long, |tables| Ok(tables.flush()?))
    }

    fn revert(&self, py: Python<'_>) -> Result<()> {
        self.alone(py, hotrow::Tables::revert)
    }

    /// The first and the last id of each range.
    fn lost_rows(&self, py: Python<'_>, table: &str) -> Result<Vec<(i64, i64)>> {
        let lost = self.with_length(py, Length::Long, |tables| Ok(tables.lost_rows(table)?))?;
        Ok(lost.into_iter().map(|ids| (ids.start().cast_signed(), ids.end().cast_signed())).collect())
    }

    fn reset_lost_rows(&self, py: Python<'_>, table: &str) -> Result<()> {
        self.alone(py, |tables| tables.reset_lost_rows(table))
    }

    fn close(&self, py: Python<'_>) -> Result<()> {
        self.with_any(py, Length::Short, |open| {
            self.in_flight.spend_all();
            let closed = open.0.as_mut().map_or(Ok(()), hotrow::Tables::close);
            // They still have their store only if the flush failed.
            open.0.take_if(|tables| !tables.has_store());
            Ok(closed?)
        })
    }

    fn discard(&self, py: Python<'_>) -> Result<()> {
        self.with_any(py, Length::Short, |open| {
            self.in_flight.spend_all();
            *open = Open(None);
            Ok(())
        })
    }

    fn is_closed(&self, py: Python<'_>) -> Result<bool> {
        self.with_any(py, Length::Short, |open| Ok(open.0.is_none()))
    }

    fn begin_write(&self, py: Python<'_>, label: &str) -> Result<()> {
        self.with(py, |tables| {
            tables.begin_write(label);
            Ok(())
        })
    }

    fn end_write(&self, py: Python<'_>, label: &str) -> Result<()> {
        self.with(py, |tables| {
            tables.end_write(label);
            Ok(())
        })
    }

    fn is_half_written(&self, py: Python<'_>) -> Result<bool> {
        self.with(py, |tables| Ok(tables.is_half_written()))
    }

    fn take_skip_warning(&self, py: Python<'_>) -> Result<Option<String>> {
        self.with_any(py, Length::Short, |open| Ok(open.0.as_ref().and_then(hotrow::Tables::take_skip_warning)))
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> Result<()> {
        self.with_length(py, Length::Long, |tables| Ok(tables.save(path)?))
    }

    fn load(&self, py: Python<'_>, path: PathBuf, options: LoadSettings) -> Result<()> {
        let LoadSettings { skips_extra_tables, keeps_missing_tables, resets_optimizer, is_frozen, renamed } = options;
        let options =
            LoadOptions::default().skip_extra_tables(skips_extra_tables).keep_missing_tables(keeps_missing_tables);
        let options = options.reset_optimizer(resets_optimizer).frozen(is_frozen);
        let options = renamed.into_iter().fold(options, |options, (saved, name)| options.rename(saved, name));
        self.alone(py, |tables| tables.load_with(path, &options))
    }

    fn save_changes(&self, py: Python<'_>, path: PathBuf) -> Result<()> {
        self.with_length(py, Length::Long, |tables| Ok(tables.save_changes(path)?))
    }

    fn load_changes(&self, py: Python<'_>, path: PathBuf) -> Result<()> {
        self.with_length(py, Length::Long, |tables| Ok(tables.load_changes(path)?))
    }

    fn stats(&self, py: Python<'_>) -> Result<stats::Fields> {
        self.with(py, |tables| Ok(stats::fields(tables.stats()?)))
    }

    fn empty_caches(&self, py: Python<'_>) -> Result<()> {
        self.alone(py, hotrow::Tables::empty_caches)
    }

    fn learning_rate(&self, py: Python<'_>, table: &str) -> Result<f32> {
        self.with(py, |tables| Ok(tables.table_learning_rate(table)?))
    }

    fn set_learning_rate(&self, py: Python<'_>, rate: f32) -> Result<()> {
        self.with(py, |tables| Ok(tables.share_learning_rate(rate)?))
    }

    fn set_steps(&self, py: Python<'_>, steps: u64) -> Result<()> {
        self.with(py, |tables| Ok(tables.set_steps(steps)?))
    }

    fn steps(&self, py: Python<'_>) -> Result<u64> {
        self.with_length(py, Length::Long, |tables| Ok(tables.steps()?))
    }

    fn skipped_ids(&self, py: Python<'_>) -> Result<u64> {
        self.with(py, |tables| Ok(tables.skipped_ids()?))
    }

    /// Hits, misses and overflows.
    fn cache_stats(&self, py: Python<'_>) -> Result<(u64, u64, u64)> {
        self.with(py, |tables| Ok(tables.cache_stats().map(|stats| (stats.hits, stats.misses, stats.overflows))?))
    }
}
