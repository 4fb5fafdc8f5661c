//! A checkpoint's rows with change files applied. The changed rows wait in a nameless file, and only their ids in memory.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{Read, Seek, SeekFrom, Write},
    path::Path,
};

use bytemuck::{cast_slice, cast_slice_mut};
use hotrow_backend::{Key, Result};
use hotrow_store::{
    Contents, Position,
    checkpoint::{Fitting, Listing, Reader, Saved, SavedKeys, piece_rows},
};

use crate::meter::Meter;

pub struct Merged {
    base: Reader<'static>,
    contents: Contents,
    position: Option<Position>,
    spool: File,
    /// For each table, the byte of the spool that has each changed id's newest weights. Nothing for a key that has gone.
    changed: Vec<BTreeMap<i64, Option<u64>>>,
}

impl Merged {
    /// Its file goes in `folder`.
    pub fn new(base: Reader<'static>, folder: &Path) -> Result<Self> {
        let (contents, position) = (base.contents().clone(), base.saved().position);
        let changed = vec![BTreeMap::new(); contents.tables.len()];
        Ok(Self { base, contents, position, spool: tempfile::tempfile_in(folder)?, changed })
    }

    pub fn contents(&self) -> &Contents {
        &self.contents
    }

    pub fn position(&self) -> Option<Position> {
        self.position
    }

    /// About the bytes that it reads.
    pub fn bytes(&self) -> u64 {
        self.base.saved().bytes
    }

    /// Applies the next change file.
    pub fn add(&mut self, saved: Saved<'_>) -> Result<()> {
        let (mut meter, position) = (Meter::start("reading changes", saved.bytes), saved.position);
        let (reader, mut end) =
            (Reader::of_changes(saved, &self.contents, &Fitting::default())?, self.spool.stream_position()?);
        for (table, changed) in self.changed.iter_mut().enumerate() {
            changed.extend(reader.read_removed(table)?.into_iter().map(|key| (key.0.cast_signed(), None)));
            let row_bytes = 4 * reader.contents().format(table).packed_pitch();
            reader.read(table, |ids, words| {
                changed.extend(ids.iter().map(|id| id.0.cast_signed()).zip((end..).step_by(row_bytes).map(Some)));
                end += size_of_val(words) as u64;
                meter.advance(words)?;
                Ok(self.spool.write_all(cast_slice(words))?)
            })?;
        }
        (self.contents.steps, self.position) = (reader.contents().steps, position);
        Ok(())
    }

    /// Whether only some of a table's rows are listed.
    pub fn is_listed(&self, table: usize) -> bool {
        self.base.is_listed(table)
    }

    pub fn listing(&self, table: usize) -> Result<Listing> {
        if self.contents.tables[table].is_keyed() {
            let keys = self.keys(table)?;
            return Ok(Listing::Keys { admitted: keys.ids.len() as u64, waiting: keys.waiting.len() as u64 });
        }
        let changed = &self.changed[table];
        if !self.is_listed(table) || changed.is_empty() {
            return if self.is_listed(table) {
                self.base.count(table).map(Listing::Written)
            } else {
                Ok(Listing::Whole)
            };
        }
        let mut count = changed.len();
        self.base.read(table, |ids, _| {
            count += ids.iter().filter(|id| !changed.contains_key(&id.0.cast_signed())).count();
            Ok(())
        })?;
        Ok(Listing::Written(count as u64))
    }

    /// The keys of a keyed table. One that has changed counts as just trained.
    pub fn keys(&self, table: usize) -> Result<SavedKeys> {
        let (SavedKeys { ids, ages, mut waiting }, changed) = (self.base.read_keys(table)?, &self.changed[table]);
        let kept = ids.into_iter().zip(ages).filter(|(id, _)| !changed.contains_key(id));
        let written = changed.iter().filter(|(_, row)| row.is_some()).map(|(&id, _)| (id, 0));
        waiting.retain(|waiting| !changed.contains_key(&waiting.key.0.cast_signed()));
        Ok(SavedKeys::sorted(kept.chain(written).collect(), waiting))
    }

    /// As [`Reader::read`]. A changed row has the optimizer state that it had in the checkpoint.
    pub fn read(&self, table: usize, mut visit: impl FnMut(&[Key], &[u32]) -> Result<()>) -> Result<()> {
        if self.changed[table].is_empty() {
            return self.base.read(table, visit);
        }
        let (format, mut ids, mut words) = (self.contents.format(table), Vec::new(), Vec::new());
        let (mut changed, zeros) = (self.changed[table].iter().peekable(), vec![0; format.packed_pitch()]);
        let mut push = |id: i64, row: &[u32], weights_at: Option<u64>| {
            let (start, mut spool) = (words.len(), &self.spool);
            ids.push(Key(id.cast_unsigned()));
            words.extend(row);
            if let Some(byte) = weights_at {
                spool.seek(SeekFrom::Start(byte))?;
                spool.read_exact(cast_slice_mut(&mut words[start..][..format.words() as usize]))?;
            }
            if ids.len() < piece_rows(format) {
                Ok(())
            } else {
                visit(&std::mem::take(&mut ids), &std::mem::take(&mut words))
            }
        };
        self.base.read(table, |given_ids, given| {
            for (id, row) in given_ids.iter().map(|id| id.0.cast_signed()).zip(given.chunks(zeros.len())) {
                while let Some((&new, &at)) = changed.next_if(|&(&new, _)| new < id) {
                    at.map_or(Ok(()), |at| push(new, &zeros, Some(at)))?;
                }
                match changed.next_if(|&(&new, _)| new == id) {
                    Some((_, None)) => {}
                    Some((_, &at)) => push(id, row, at)?,
                    None => push(id, row, None)?,
                }
            }
            Ok(())
        })?;
        changed.try_for_each(|(&new, &at)| at.map_or(Ok(()), |at| push(new, &zeros, Some(at))))?;
        visit(&ids, &words)
    }
}
