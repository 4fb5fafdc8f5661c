//! Serving: tables that only answer lookups, from any number of threads at once.
//!
//! A [`Reader`] holds one `Version`, which is a set of tables with no optimizer. Their homes are thus always up to date,
//! and a lookup needs no cache to be right. `version.rs` chooses how a request is answered.

mod changes;
mod lanes;
mod learner;
mod lock;
mod opening;
mod patch;
mod placements;
mod request;
mod shared;
mod version;
mod warming;

use std::{fmt, path::Path, sync::Arc};

use lanes::Lanes;
use lock::VersionLock;
pub use opening::ReaderBuilder;
use opening::Source;
use parking_lot::Mutex;
pub use request::Request;
use version::Version;

use crate::{
    CacheStats, Device, Float, MemoryUse, Placement, Pooling, Precision, Result, RowChunk, Stats, Tables, ensure, heap,
};

/// Tables for serving, which any number of threads look up at once. A lookup gives the bits that [`Tables::lookup`] does.
/// It changes nothing, so it waits for no other, and one that is bad fails alone.
///
/// ```
/// use hotrow::{Device, Precision, Reader, Request, Table, Tables};
///
/// let (device, folder) = (Device::best()?, tempfile::tempdir()?);
/// let path = folder.path().join("model.safetensors");
/// let mut trained = Tables::builder(&device).table(Table::new("item", 100, 2)).build()?;
/// trained.write_rows("item", [7, 8], &[1.0, 1.0, 2.0, 2.0])?;
/// trained.save(&path)?;
///
/// let reader = Reader::builder(&device).precision(Precision::Int8).open(&path)?;
/// // Two samples, whose bags are [7, 8] and [7].
/// assert_eq!(reader.lookup(&Request::new(2, &[7, 8, 7], &[0, 2, 3]))?, [3.0, 3.0, 1.0, 1.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Reader {
    device: Device,
    /// A panic in `edit` leaves a version that refuses lookups, if it leaves one that is not whole.
    version: VersionLock<Version>,
    lanes: Arc<Lanes>,
    /// Where it was opened from, if it was. The lock keeps refreshes and edits in turn.
    source: Mutex<Option<Source>>,
}

/// One feature of a [`Reader`]'s requests, and the table that it reads.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Feature {
    /// The table's name.
    pub table: String,
    /// The table's rows, or nothing if it is keyed.
    pub rows: Option<u64>,
    /// The weights in a row.
    pub width: usize,
    /// How they are stored.
    pub precision: Precision,
    /// Where the rows live.
    pub placement: Placement,
}

impl Reader {
    /// Starts the settings for opening a checkpoint or a store.
    pub fn builder(device: &Device) -> ReaderBuilder {
        ReaderBuilder::new(device)
    }

    /// [`ReaderBuilder::open`], with the default settings.
    ///
    /// # Errors
    /// As for [`ReaderBuilder::open`].
    pub fn open(device: &Device, path: impl AsRef<Path>) -> Result<Self> {
        Self::builder(device).open(path)
    }

    pub(crate) fn over(tables: Tables) -> Result<Self> {
        Self::new(tables, None)
    }

    fn new(tables: Tables, source: Option<Source>) -> Result<Self> {
        let device = tables.pipeline.device().clone();
        let lanes = Arc::new(Lanes::new(&device));
        Ok(Self { version: VersionLock::new(Version::new(tables, &lanes)?), device, lanes, source: source.into() })
    }

    /// Pools a request, and returns the values of an output of [`Self::output_shape`].
    ///
    /// # Errors
    /// As for [`Self::lookup_into`].
    pub fn lookup(&self, request: &Request<'_>) -> Result<Vec<f32>> {
        let version = self.version.read();
        let mut output = heap::zeroed(version.output_shape(request)?.iter().product())?;
        version.look_up(request, &mut output).map(|()| output)
    }

    /// Pools a request into `output`, which has the elements of [`Self::output_shape`]. On the CPU a small request runs
    /// on the calling thread, and allocates nothing.
    ///
    /// # Errors
    /// If the request has a bad id or offset, has the wrong number of offsets or weights, or passes a limit. If `output`
    /// has the wrong length, or a row cannot be read from disk. No other request is affected.
    #[inline]
    pub fn lookup_into<T: Float>(&self, request: &Request<'_>, output: &mut [T]) -> Result<()> {
        let version = self.version.read();
        let (shape, given) = (version.output_shape(request)?, output.len());
        ensure!(
            given == shape[0] * shape[1],
            InvalidInput,
            "the result has shape {shape:?}, and `output` has {given} elements"
        );
        version.look_up(request, output)
    }

    /// The shape of a request's result: a row for each sample with the features side by side, or under [`Pooling::None`]
    /// a row for each id.
    ///
    /// # Errors
    /// If the request has the wrong number of offsets or weights, or passes a limit.
    pub fn output_shape(&self, request: &Request<'_>) -> Result<[usize; 2]> {
        self.version.read().output_shape(request)
    }

    /// The features of a request, in order.
    pub fn features(&self) -> Vec<Feature> {
        self.version.read().features()
    }

    /// How bags are pooled.
    pub fn pooling(&self) -> Pooling {
        self.version.read().pooling()
    }

    /// The count of training steps of the flush, the checkpoint or the change file that it serves.
    pub fn steps(&self) -> u64 {
        self.version.read().steps
    }

    /// Moves to the store's newest flush, or to the checkpoint that is now at its path. Returns whether that is another
    /// version. Lookups go on meanwhile, and each sees one whole version. The new one starts with the old one's hot rows in
    /// its cache. Both take memory until it returns. It stays as it is if change files have brought it to that
    /// version, or past it.
    ///
    /// # Errors
    /// If it was not opened from a path, the new version cannot be opened, or that has other features or pooling. It then
    /// goes on serving the old one.
    pub fn refresh(&self) -> Result<bool> {
        let mut source = self.source.lock();
        let Some(source) = source.as_mut() else {
            return Err(crate::error!(InvalidInput, "this reader was not opened from a checkpoint or a store"));
        };
        self.refresh_from(source)
    }

    fn refresh_from(&self, source: &mut Source) -> Result<bool> {
        self.lanes.check_none_captured()?;
        let shared = self.version.read().shared.clone();
        let Some((mut tables, opened)) = source.open_newer(&self.served())? else { return Ok(false) };
        // Tables that no longer work have no cache to take over.
        if shared.tables.lock().pipeline.check_usable().is_ok() {
            warming::warm(&mut tables, &shared.tables)?;
        }
        let newer = Version::new(tables, &self.lanes)?;
        self.version.read().check_is_followed_by(&newer)?;
        let mut version = self.version.write();
        self.lanes.check_none_captured()?;
        let older = std::mem::replace(&mut *version, newer);
        drop((version, older));
        source.opened = opened;
        Ok(true)
    }

    /// Lends its tables to `edit`, to write or read their rows. Lookups wait until it returns. A later refresh replaces
    /// what was written.
    ///
    /// # Errors
    /// The error of `edit`. If that leaves the tables unable to work, lookups return their error too.
    pub fn edit<T>(&self, edit: impl FnOnce(&mut Tables) -> Result<T>) -> Result<T> {
        let _turn = self.source.lock();
        self.finish_patch()?;
        self.version.write().edit(edit)
    }

    /// [`Tables::row_chunks`]. Lookups go on meanwhile. Each chunk is of one whole version, which a refresh or a change file may
    /// replace before the next.
    ///
    /// # Errors
    /// As for [`Tables::row_chunks`].
    pub fn row_chunks(&self, table: &str, rows: usize) -> Result<impl Iterator<Item = Result<RowChunk>> + use<'_>> {
        let (chunks, table) = (self.read(|tables| tables.id_chunks(table, rows))?, table.to_owned());
        Ok(chunks.map(move |ids| self.read(|tables| tables.read_chunk(&table, ids))))
    }

    /// Lends its tables to `read`, which changes nothing that lookups use, between two versions.
    fn read<T>(&self, read: impl FnOnce(&mut Tables) -> Result<T>) -> Result<T> {
        let _turn = self.source.lock();
        self.finish_patch()?;
        let shared = self.version.read().shared.clone();
        let _no_learning = shared.is_patched.lock();
        read(&mut shared.tables.lock())
    }

    /// All its statistics. Those of the caches count from its last refresh, as [`Self::cache_stats`] says.
    ///
    /// # Errors
    /// If the device has failed.
    pub fn stats(&self) -> Result<Stats> {
        let shared = self.version.read().shared.clone();
        let stats = shared.tables.lock().stats_despite_faults()?;
        Ok(Stats { steps: self.steps(), ..stats })
    }

    /// A warning about the ids that [`crate::BadIds::Skip`] has skipped since this was last called.
    pub fn take_skip_warning(&self) -> Option<String> {
        self.version.read().skipped.take()
    }

    /// What the device's cache has done since the last refresh. It counts the distinct rows of the requests that the cache has learnt from.
    ///
    /// # Errors
    /// If the device has failed.
    pub fn cache_stats(&self) -> Result<CacheStats> {
        self.version.read().tables().pipeline.cache_stats_despite_faults(None)
    }

    /// The memory that its tables hold now.
    pub fn memory_use(&self) -> MemoryUse {
        self.version.read().tables().memory_use()
    }
}

/// For the Python package.
#[cfg(feature = "binding")]
#[doc(hidden)]
impl Reader {
    /// [`Self::output_shape`], for so many `ids`, and these `counts` of offsets and of weights.
    pub fn shape_of_counts(
        &self,
        samples: usize,
        ids: usize,
        counts: (Option<usize>, Option<usize>),
    ) -> Result<[usize; 2]> {
        self.version.read().shape_of_counts(samples, ids, counts)
    }

    /// Whether [`Self::lookup_on`] works.
    pub fn has_lanes(&self) -> bool {
        self.version.read().has_lanes()
    }

    /// Pools a batch of the caller's GPU tensors on its `stream`. It returns once the batch has been checked. If the stream
    /// `is_captured` in a graph, it does not wait, and each run of the graph gives NaN for a bad batch.
    ///
    /// # Safety
    /// `stream` belongs to the reader's GPU. The tensors stay allocated until the work has run, and the reader for as long
    /// as a graph does.
    #[expect(unsafe_code, reason = "only the caller can vouch for a raw stream")]
    pub unsafe fn lookup_on<T: Float>(
        &self,
        (stream, is_captured): (usize, bool),
        batch: &crate::Batch,
        output: &crate::Tensor<T>,
    ) -> Result<()> {
        let stream = crate::interop::stream::shared_stream(stream as *mut _)?;
        // SAFETY: the caller vouches for the stream, and a lane keeps the tables until its work has run.
        let stream = unsafe { hotrow_backend::SideStream::adopted(stream.0) };
        self.version.read().look_up_on(&stream, is_captured, batch, output)
    }

    /// Returns the error of a bad batch that a graph has run since this was last called.
    pub fn check_graphs(&self) -> Result<()> {
        let version = self.version.read();
        self.lanes.captured_faults().iter().try_for_each(|fault| version.check(Some(*fault)))
    }

    /// [`Tables::keys`], while lookups go on.
    pub fn keys(&self, table: &str) -> Result<Vec<i64>> {
        self.read(|tables| tables.keys(table))
    }

    /// [`Tables::read_rows`], while lookups go on.
    pub fn read_rows(&self, table: &str, ids: impl IntoIterator<Item = u64>) -> Result<Vec<f32>> {
        self.read(|tables| tables.read_rows(table, ids))
    }

    /// Its device.
    pub fn device(&self) -> &Device {
        &self.device
    }
}

#[cfg(feature = "internals")]
impl Reader {
    pub(crate) fn cached_ids(&self) -> Result<warming::Hot> {
        warming::hot_ids(&self.version.read().shared.clone().tables, false)
    }

    pub(crate) fn without_learning<T>(&self, work: impl FnOnce() -> T) -> T {
        let shared = self.version.read().shared.clone();
        let _no_learning = shared.is_patched.lock();
        work()
    }

    pub(crate) fn learn_now(&self) -> Result<usize> {
        let shared = self.version.read().shared.clone();
        let has_lanes = self.version.read().has_lanes();
        shared.learn(has_lanes)
    }
}

impl fmt::Debug for Reader {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Reader");
        fields.field("device", &self.device).field("features", &self.features()).finish_non_exhaustive()
    }
}
