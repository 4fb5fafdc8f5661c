//! Reading change files. All of one is read, checked and converted in host memory first, so that nothing in the file can stop
//! it part way.

use std::{collections::BTreeMap, ops::Range, path::Path};

use hotrow_backend::{Key, RowFormat};
use hotrow_store::{
    Contents, Position,
    checkpoint::{Fitting, Reader, Saved},
};

use super::{Io, LongCalls};
use crate::{Result, ensure, error, heap, tables::Catalog};

/// What a change file must fit. It needs nothing more of the tables while it is read.
pub struct Target {
    catalog: Catalog,
    contents: Contents,
    pub position: Option<Position>,
    fitting: Fitting,
}

/// A change file's rows, in the precision of the tables.
pub struct Staged {
    pub position: Position,
    pub steps: u64,
    /// The size of the file.
    pub bytes: u64,
    pub(super) fitting: Fitting,
    /// Only those that have changes.
    pub tables: Vec<StagedTable>,
}

pub struct StagedTable {
    pub name: String,
    /// Its position among the catalog's entries.
    pub number: usize,
    pub format: RowFormat,
    /// In ascending order as `i64`, as `removed` is.
    pub ids: Vec<Key>,
    /// The packed weights of each of `ids`.
    pub words: Vec<u32>,
    pub removed: Vec<Key>,
}

fn position_of(keys: &[Key], key: Key) -> Option<usize> {
    keys.binary_search_by_key(&key.0.cast_signed(), |key| key.0.cast_signed()).ok()
}

impl Staged {
    /// The changes of consecutive files, as those of one. There must be at least one.
    pub fn joined(mut files: Vec<Self>) -> Result<Self> {
        let (bytes, mut parts) = (files.iter().map(|file| file.bytes).sum(), BTreeMap::<_, Vec<_>>::new());
        for table in files.iter_mut().rev().flat_map(|file| file.tables.drain(..)) {
            parts.entry(table.name.clone()).or_default().push(table);
        }
        let last = files.pop().ok_or_else(|| error!(InvalidInput, "there is no change file"))?;
        Ok(Self { bytes, tables: parts.into_values().map(StagedTable::joined).collect::<Result<_>>()?, ..last })
    }
}

impl StagedTable {
    /// One table's changes, the newest first, as one.
    fn joined(mut parts: Vec<Self>) -> Result<Self> {
        if parts.len() == 1 {
            return Ok(parts.swap_remove(0));
        }
        let (Self { number, format, .. }, name, mut changes) = (&parts[0], parts[0].name.clone(), Vec::new());
        let mut joined =
            Self { name, number: *number, format: *format, ids: Vec::new(), words: Vec::new(), removed: Vec::new() };
        for (age, part) in parts.iter().enumerate() {
            let rows = part.ids.iter().zip((0..).map(Some)).chain(part.removed.iter().map(|key| (key, None)));
            rows.into_iter().try_for_each(|(id, row)| heap::push(&mut changes, (id.0.cast_signed(), age, row)))?;
        }
        changes.sort_unstable();
        changes.dedup_by_key(|&mut (id, ..)| id);
        heap::reserve(&mut joined.words, changes.len() * joined.format.packed_pitch())?;
        for (id, age, row) in changes {
            let list = if row.is_some() { &mut joined.ids } else { &mut joined.removed };
            heap::push(list, Key(id.cast_unsigned()))?;
            joined.words.extend(row.map_or(&[][..], |row| parts[age].words_of(row..row + 1)));
        }
        Ok(joined)
    }

    /// How many changes it has. They are numbered with its rows first, and then its removed keys.
    pub fn change_count(&self) -> usize {
        self.ids.len() + self.removed.len()
    }

    /// The id or the key of a change.
    pub fn id_of(&self, change: usize) -> Key {
        change.checked_sub(self.ids.len()).map_or_else(|| self.ids[change], |removed| self.removed[removed])
    }

    /// The number of the change that removes `key`.
    pub fn removal_of(&self, key: Key) -> Option<usize> {
        position_of(&self.removed, key).map(|removed| self.ids.len() + removed)
    }

    pub fn words_of(&self, rows: Range<usize>) -> &[u32] {
        &self.words[rows.start * self.format.packed_pitch()..rows.end * self.format.packed_pitch()]
    }
}

impl Target {
    /// Reads the next file, and from then on awaits the one after it.
    pub fn read(&mut self, path: &Path, long_calls: &LongCalls) -> Result<Staged> {
        let saved = Saved::open(path)?;
        saved.follows.map_or(Ok(()), |follows| Position::check_is_next(self.position, follows))?;
        let (position, bytes) = (saved.position.unwrap_or_default(), saved.bytes);
        let (reader, mut tables) = (Reader::of_changes(saved, &self.contents, &self.fitting)?, Vec::new());
        for (number, layout) in reader.contents().tables.iter().enumerate() {
            let (format, mut ids, mut words) = (reader.contents().format(number), Vec::new(), Vec::new());
            reader.read(number, |given_ids, given| {
                if ids.is_empty() {
                    // Only now is the count known to agree with the size of the file.
                    let count = reader.count(number)? as usize;
                    heap::reserve(&mut ids, count).and(heap::reserve(&mut words, count * format.packed_pitch()))?;
                }
                ids.extend(given_ids);
                words.extend(given);
                long_calls.advance(given)
            })?;
            let mut removed = reader.read_removed(number)?;
            // One shard may remove a key that another now has.
            removed.retain(|&key| position_of(&ids, key).is_none());
            let (name, number) = (layout.name.clone(), self.catalog.number_of(&layout.name)?);
            tables.push(StagedTable { name, number, format, ids, words, removed });
        }
        tables.retain(|table| table.change_count() > 0);
        self.position = Some(position);
        Ok(Staged { position, steps: reader.contents().steps, bytes, fitting: self.fitting.clone(), tables })
    }
}

impl Io<'_> {
    pub fn change_target(&mut self) -> Result<Target> {
        self.pipeline.check_usable()?;
        let changes = self.pipeline.changes.as_ref();
        ensure!(
            changes.is_none_or(|changes| changes.is_level),
            InvalidInput,
            "these tables have been trained or written since their last checkpoint or change file"
        );
        let (position, fitting) = changes.map(|changes| (changes.position, changes.fitting.clone())).unzip();
        let (catalog, contents) = (self.catalog.clone(), self.settings.contents(self.catalog));
        Ok(Target { catalog, contents, position, fitting: fitting.unwrap_or_default() })
    }
}
