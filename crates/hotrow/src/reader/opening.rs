//! Making a reader's tables from what a checkpoint or a store says of itself.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use hotrow_store::{
    Contents, Lookups, Position, Progress, TableLayout,
    checkpoint::{self, Fitting, Form, Saved},
    disk::{Flush, Identity},
};

use super::{
    Reader,
    placements::{Candidate, Placements},
};
use crate::{
    BadIds, Device, ErrorKind, Placement, Pooling, Precision, Result, Table, Tables, TablesBuilder, error, limits::MOST,
};

/// The default L2 cache has this many times the bytes of the file, within these bounds.
const HOST_CACHE_A_BYTE: u64 = 4;
const HOST_CACHE_BYTES: [u64; 2] = [1 << 20, 256 << 20];
/// About what the map of keys takes for each key.
const BYTES_A_KEY: u64 = 48;

/// The settings with which a [`Reader`] opens a checkpoint or a store. Each has a default.
#[derive(Clone, Debug)]
#[must_use]
pub struct ReaderBuilder {
    /// Has the settings that need nothing of the file.
    pub(crate) tables: TablesBuilder,
    device: Device,
    precision: Option<Precision>,
    placement: Option<Placement>,
    cache_bytes: Option<u64>,
    host_cache_bytes: Option<u64>,
    pooling: Option<Pooling>,
    features: Vec<String>,
}

/// Tells one flush or checkpoint from the next.
#[derive(Clone, Copy, PartialEq)]
pub enum Opened {
    Nothing,
    Flush(Identity),
    Checkpoint(u64),
}

/// A path that a reader serves.
pub struct Source {
    settings: ReaderBuilder,
    path: PathBuf,
    /// Those of the version in use.
    placements: Option<Placements>,
    pub opened: Opened,
}

/// Where change files have brought a reader.
#[derive(Default)]
pub struct Served {
    pub position: Option<Position>,
    pub steps: u64,
    /// Empty unless it has applied some since it was opened or refreshed.
    pub passed: Vec<Position>,
}

impl Served {
    /// Whether change files have brought it to a version, or past it. A store that was flushed between two of them has no
    /// position, but only its steps.
    fn has_reached(&self, position: Option<Position>, steps: u64) -> bool {
        let is_known = |position| self.position == Some(position) || self.passed.contains(&position);
        !self.passed.is_empty() && position.map_or(steps <= self.steps, is_known)
    }
}

enum File {
    Flush(Arc<Flush>),
    Checkpoint(Box<checkpoint::Reader<'static>>),
}

impl ReaderBuilder {
    pub(super) fn new(device: &Device) -> Self {
        Self {
            tables: Tables::builder(device).allow_padding(false),
            device: device.clone(),
            precision: None,
            placement: None,
            cache_bytes: None,
            host_cache_bytes: None,
            pooling: None,
            features: Vec::new(),
        }
    }

    /// Converts every table as it is read, with the bytes that [`Tables::copy_table`] gives. By default each keeps its own.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision: Some(precision), ..self }
    }

    /// Where every table's rows live. By default the smallest tables go on the device, up to two fifths of its memory, the
    /// next in host memory, up to two fifths of what is free, and the rest on disk. A table that goes on disk is read
    /// where it is in a store, and is copied from a checkpoint to the system's temporary folder.
    pub fn placement(self, placement: Placement) -> Self {
        Self { placement: Some(placement), ..self }
    }

    /// The most device memory for cached rows. The default is a tenth of the host and disk tables, up to a tenth of the
    /// device's memory. The CPU needs no such cache.
    pub fn cache_bytes(self, bytes: u64) -> Self {
        Self { cache_bytes: Some(bytes), ..self }
    }

    /// The most host memory for the rows of disk tables. The default is four times the file, from 1 to 256 MiB.
    pub fn host_cache_bytes(self, bytes: u64) -> Self {
        Self { host_cache_bytes: Some(bytes), ..self }
    }

    /// How bags are pooled. The default is as they were in training.
    pub fn pooling(self, pooling: Pooling) -> Self {
        Self { pooling: Some(pooling), ..self }
    }

    /// Adds a feature that reads the table called `table`. If none is added, the features are those of training. Of a
    /// checkpoint it reads only the tables that the features use. Those of a store must use every table.
    pub fn feature(mut self, table: impl Into<String>) -> Self {
        self.features.push(table.into());
        self
    }

    /// What an id outside its table does. The default is [`BadIds::Refuse`].
    pub fn bad_ids(self, bad_ids: BadIds) -> Self {
        Self { tables: self.tables.bad_ids(bad_ids), ..self }
    }

    /// Whether a request may have ids past its last offset, which are then ignored. The default is that it may not.
    pub fn allow_padding(self, allows_padding: bool) -> Self {
        Self { tables: self.tables.allow_padding(allows_padding), ..self }
    }

    /// See [`Tables::interrupt_when`].
    #[cfg(any(feature = "binding", feature = "internals"))]
    #[doc(hidden)]
    pub fn interrupt_when(mut self, is_interrupted: fn() -> bool) -> Self {
        self.tables.long_calls.interrupt_when(is_interrupted);
        self
    }

    /// Opens the checkpoint at `path`, or the last flush of the store there. It only reads them, and takes no lock. So a
    /// store may be on a read-only disk, and may be open in a trainer and in other readers.
    ///
    /// # Errors
    /// If nothing is at `path`, or it is neither, is damaged or is from a newer release. If a setting does not fit its
    /// tables, a row is out of the range of the precision, or the tables do not fit.
    pub fn open(self, path: impl AsRef<Path>) -> Result<Reader> {
        let given = path.as_ref();
        let path =
            std::path::absolute(given).map_err(|cause| error!(InvalidInput, "cannot open {given:?}: {cause}"))?;
        let mut source = Source { settings: self, path, placements: None, opened: Opened::Nothing };
        let (tables, opened) =
            source.open_newer(&Served::default())?.ok_or_else(|| error!(Io, "{} has no version", given.display()))?;
        Reader::new(tables, Some(Source { opened, ..source }))
    }
}

impl Source {
    /// The tables that are now at the path, unless they are those that were [opened](Self::opened), or change files
    /// have brought the `served` ones as far.
    pub fn open_newer(&mut self, served: &Served) -> Result<Option<(Tables, Opened)>> {
        let opened = self.open_unnamed(served);
        opened.map_err(|error| error.during(format_args!("cannot open {}", self.path.display())))
    }

    fn open_unnamed(&mut self, served: &Served) -> Result<Option<(Tables, Opened)>> {
        let progress = Arc::new(Progress::start(format!("opening {} for serving", self.path.display())));
        let precision = self.settings.precision.map(Precision::encoding);
        let (contents, opened, file) = if Saved::form_of(&self.path)? == Form::Store {
            if self.opened == Opened::Flush(Flush::last_in(&self.path)?) {
                return Ok(None);
            }
            let flush = Flush::open(&self.path)?;
            (flush.contents.for_serving(precision)?, Opened::Flush(flush.identity), File::Flush(Arc::new(flush)))
        } else {
            let (saved, features) = (Saved::open(&self.path)?, &self.settings.features);
            let all = saved.contents().for_serving(precision)?;
            let used = all.only(|table| features.is_empty() || features.contains(&table.name));
            let fitting = Fitting { skips_extra_tables: true, ..Fitting::default() };
            features.iter().try_for_each(|name| all.find_table(name).map(drop))?;
            let (digest, ours) = (saved.digest, Contents { lookups: all.lookups, ..used });
            let reader = checkpoint::Reader::new(saved, &ours, &fitting)?;
            (reader.contents().clone(), Opened::Checkpoint(digest), File::Checkpoint(Box::new(reader)))
        };
        let (position, bytes) = match &file {
            File::Flush(flush) => (flush.contents.position, flush.bytes),
            File::Checkpoint(reader) => (reader.saved().position, reader.saved().bytes),
        };
        if opened == self.opened || served.has_reached(position, contents.steps) {
            return Ok(None);
        }
        let mut settings = self.settings.clone();
        settings.tables.long_calls = settings.tables.long_calls.reporting_to(progress.clone());
        let usual = bytes.saturating_mul(HOST_CACHE_A_BYTE).clamp(HOST_CACHE_BYTES[0], HOST_CACHE_BYTES[1]);
        settings.tables = settings.tables.host_cache_bytes(settings.host_cache_bytes.unwrap_or(usual));
        contents.tables.iter().try_for_each(|layout| Table::of(layout).check())?;
        let (info, wanted) = (self.settings.device.launcher().info(), self.settings.placement);
        let (candidates, earlier) = (candidates(&contents, &file)?, self.placements.as_ref());
        let choose = |uses_device| Placements::choose(info, &candidates, wanted, uses_device, earlier);
        let mut placements = choose(true);
        let mut tables = match self.build(settings.clone(), &contents, &file, &placements) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory && wanted.is_none() => {
                tracing::warn!("the tables do not fit on the device, and will be served from off it: {error}");
                placements = choose(false);
                self.build(settings.clone(), &contents, &file, &placements)
            }
            built => built,
        }?;
        self.placements = Some(placements);
        tables.long_calls.stop_reporting();
        progress.finish(bytes);
        Ok(Some((tables, opened)))
    }

    fn build(
        &self,
        settings: ReaderBuilder,
        contents: &Contents,
        file: &File,
        placements: &Placements,
    ) -> Result<Tables> {
        let ReaderBuilder { mut tables, cache_bytes, .. } = settings;
        tables.padding_key = contents.lookups.as_ref().and_then(|lookups| lookups.padding_key);
        let (features, pooling) = self.lookups_of(contents)?;
        let placement_of =
            |layout: &TableLayout| placements.by_name.get(&layout.name).copied().unwrap_or(Placement::Host);
        let declared = contents.tables.iter().map(|layout| Table::of(layout).placement(placement_of(layout)));
        let builder = features.into_iter().fold(declared.fold(tables, TablesBuilder::table), TablesBuilder::feature);
        let mut builder = builder.pooling(pooling).cache_bytes(cache_bytes.unwrap_or(placements.cache_bytes));
        match file {
            File::Flush(flush) => {
                builder.store.flush = Some(flush.clone());
                let tables = builder.store(&self.path).build_unlogged(true)?;
                if !tables.catalog.has_disk_tables() {
                    flush.close_files();
                }
                Ok(tables)
            }
            File::Checkpoint(reader) => {
                if contents.tables.iter().any(|layout| placement_of(layout) == Placement::Disk) {
                    builder = builder.temporary_store()?;
                }
                let mut tables = builder.build_unlogged(true)?;
                tables.io().fill_from(reader).map(|()| tables)
            }
        }
    }

    fn lookups_of(&self, contents: &Contents) -> Result<(Vec<String>, Pooling)> {
        let (given, pooling) = (&self.settings.features, self.settings.pooling);
        let Some(Lookups { features, pooling: recorded, .. }) = &contents.lookups else {
            let mut names = Vec::from_iter(contents.tables.iter().map(|table| table.name.clone()));
            // So "table2" comes before "table10".
            names.sort_by_cached_key(|name| (name.trim_end_matches(char::is_numeric).to_owned(), name.len()));
            let (features, chosen) =
                (if given.is_empty() { names } else { given.clone() }, pooling.unwrap_or_default());
            if pooling.is_none() || given.is_empty() && features.len() > 1 {
                let path = self.path.display();
                tracing::warn!(
                    "{path} does not say how it was looked up, and is served with {chosen:?} over {features:?}"
                );
            }
            return Ok((features, chosen));
        };
        let pooling = pooling.or(recorded.map(Pooling::of)).ok_or_else(|| {
            let done = "left out padding, took a maximum, or divided its shards' sums";
            error!(
                InvalidInput,
                "its module {done}, which a reader does not; choose a `pooling` (`pooling_mode` in Python)"
            )
        })?;
        Ok((if given.is_empty() { features } else { given }.clone(), pooling))
    }
}

/// Each table by itself, but the keyed ones together, since they may share their rows.
fn candidates(contents: &Contents, file: &File) -> Result<Vec<Candidate>> {
    let (keyed, others): (Vec<_>, Vec<_>) = contents.tables.iter().enumerate().partition(|(_, table)| table.is_keyed());
    let row_bytes = |table: usize| contents.format(table).bytes() as u64;
    let counts: Vec<(usize, u64)> = match file {
        File::Flush(flush) => {
            let count = |(pool, name): (usize, &String)| Ok((contents.find_table(name)?, flush.places_in(pool)?));
            contents.live_pools().map(count).collect::<Result<_>>()?
        }
        File::Checkpoint(reader) => {
            keyed.iter().map(|&(table, _)| Ok((table, reader.count(table)?))).collect::<Result<_>>()?
        }
    };
    let bytes = counts.into_iter().map(|(table, keys)| keys.saturating_mul(row_bytes(table) + BYTES_A_KEY));
    let keyed_bytes = bytes.fold(0, u64::saturating_add);
    let names = Vec::from_iter(keyed.into_iter().map(|(_, table)| table.name.clone()));
    let together = (!names.is_empty()).then_some(Candidate { names, bytes: keyed_bytes, fits_slots: true });
    let alone = |(number, table): (usize, &TableLayout)| Candidate {
        names: vec![table.name.clone()],
        bytes: table.rows.saturating_mul(row_bytes(number)),
        fits_slots: table.rows <= MOST.device_rows / 2,
    };
    Ok(others.into_iter().map(alone).chain(together).collect())
}
