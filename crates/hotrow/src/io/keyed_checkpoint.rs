//! The keyed tables' part of a checkpoint. It has each key's age, and not when it was trained, so that it can be loaded
//! beside tables with any clock.

use hotrow_backend::{Key, key_map::KeyRecord, records::ADMITTED_KEY};
use hotrow_store::{
    Contents,
    checkpoint::{Listing, Reader, SavedKeys, Sink, WaitingKey, piece_rows},
};

use super::{Io, Piece, Version, key_records::Found};
use crate::Result;

/// The keys of all the keyed tables, as they were at one time.
#[derive(Default)]
pub struct KeyLists {
    now: u64,
    /// For each keyed table, the admitted keys and then the waiting ones, each in ascending order.
    tables: Vec<[Vec<Found>; 2]>,
}

impl KeyLists {
    pub fn listing(&self, table: usize) -> Listing {
        let [admitted, waiting] = self.tables[table].each_ref().map(|keys| keys.len() as u64);
        Listing::Keys { admitted, waiting }
    }

    fn age_of(&self, found: &Found) -> u64 {
        found.record.age_at(self.now)
    }
}

/// The keyed tables that a reader has, checked, and with room made for them.
pub struct KeyedLoad {
    tables: Vec<TableLoad>,
    /// Whether they lose the keys that they have.
    replaces: bool,
}

impl KeyedLoad {
    /// How many keys get a row.
    pub fn count(&self) -> u64 {
        self.tables.iter().map(|table| table.keys.ids.len() as u64).sum()
    }
}

struct TableLoad {
    in_reader: usize,
    among_keyed: usize,
    keys: SavedKeys,
}

impl Io<'_> {
    pub(super) fn key_lists(&mut self) -> Result<KeyLists> {
        if self.catalog.pools().is_empty() {
            return Ok(KeyLists::default());
        }
        let admitted = self.list_keys(|_, record| record.count == ADMITTED_KEY)?;
        let waiting = self.list_keys(|_, record| record.count != ADMITTED_KEY)?;
        Ok(KeyLists { now: self.key_clock()?, tables: admitted.into_iter().zip(waiting).map(Into::into).collect() })
    }

    /// Writes the keyed table that is `number` in `contents`.
    pub(super) fn save_keyed(
        &self,
        sink: &mut impl Sink,
        contents: &Contents,
        number: usize,
        lists: &KeyLists,
    ) -> Result<()> {
        let name = &contents.tables[number].name;
        let ([admitted, waiting], piece) =
            (&lists.tables[self.catalog.keyed_number_of(name)?], self.piece_for_table(self.catalog.entry(name)?)?);
        for keys in admitted.chunks(piece.room()) {
            let (ids, places): (Vec<_>, Vec<_>) = keys.iter().map(|found| (found.record.key, found.place)).unzip();
            let words = piece.read(self.pipeline, &places, Version::Newest)?;
            self.long_calls.advance(&words).and_then(|()| sink.append(contents, number, Some(&ids), &words))?;
            sink.append_keys(contents, number, &Vec::from_iter(keys.iter().map(|found| lists.age_of(found))), &[])?;
        }
        waiting.chunks(piece_rows(piece.format())).try_for_each(|keys| {
            let saved = |found: &Found| WaitingKey {
                key: found.record.key,
                count: found.record.count.into(),
                age: lists.age_of(found),
            };
            sink.append_keys(contents, number, &[], &Vec::from_iter(keys.iter().map(saved)))
        })
    }

    /// Reads the keys of a reader's keyed tables, and makes room for them. It changes nothing that a user can see.
    pub(super) fn prepare_keyed_load(&mut self, reader: &Reader<'_>, replaces: bool) -> Result<KeyedLoad> {
        let mut tables = Vec::new();
        for (in_reader, table) in reader.contents().tables.iter().enumerate().filter(|(_, table)| table.is_keyed()) {
            let among_keyed = self.catalog.keyed_number_of(&table.name)?;
            tables.push(TableLoad { in_reader, among_keyed, keys: reader.read_keys(in_reader)? });
        }
        if !tables.is_empty() {
            let (census, mut rows, mut waiting) =
                (replaces.then(|| self.pipeline.census(true)).transpose()?, vec![0; self.catalog.pools().len()], 0);
            for TableLoad { among_keyed, keys, .. } in &tables {
                let present = census.as_ref().map(|census| census.tables[*among_keyed]).unwrap_or_default();
                // Waiting keys pass through rows, a piece at a time.
                let passing = keys
                    .waiting
                    .len()
                    .min(piece_rows(self.pipeline.format(self.catalog.keyed_entries()[*among_keyed].group)));
                rows[self.pool_of(*among_keyed)] += (keys.ages.len().max(passing) as u64).saturating_sub(present.keys);
                waiting += (keys.waiting.len() as u64).saturating_sub(present.waiting);
            }
            self.pipeline.reserve_keys(rows, waiting)?;
        }
        Ok(KeyedLoad { tables, replaces })
    }

    /// Loads the keys and rows of a reader's keyed tables.
    pub(super) fn load_keyed(&mut self, reader: &Reader<'_>, KeyedLoad { tables, replaces }: KeyedLoad) -> Result<()> {
        if tables.is_empty() {
            return Ok(());
        }
        let ages =
            tables.iter().flat_map(|table| table.keys.ages.iter().chain(table.keys.waiting.iter().map(|key| &key.age)));
        let mut is_loaded = vec![false; self.catalog.keyed_entries().len()];
        tables.iter().for_each(|table| is_loaded[table.among_keyed] = true);
        let (oldest, mut now) = (ages.copied().fold(0, u64::max), self.key_clock()?);
        if replaces || oldest > now {
            // Twice the age, so that later keys seldom call for this again.
            now = self.forget_keys(|table| replaces && is_loaded[table], if replaces { oldest } else { 2 * oldest })?;
        }
        let piece_of = |io: &Self, table: &TableLoad| {
            let group = io.catalog.keyed_entries()[table.among_keyed].group;
            let format = io.pipeline.format(group);
            Piece::new(
                io.pipeline,
                group,
                piece_rows(format).min(table.keys.ages.len().max(table.keys.waiting.len())),
                format,
            )
        };
        for table in &tables {
            for keys in table.keys.waiting.chunks(piece_of(self, table)?.room()) {
                self.long_calls.check_interrupt()?;
                let record =
                    |key: &WaitingKey| KeyRecord::new(table.among_keyed, key.key, now - key.age, key.count as u32);
                self.add_keys(table.among_keyed, &Vec::from_iter(keys.iter().map(record)), None)?;
            }
        }
        for table in &tables {
            let (piece, mut ages) = (piece_of(self, table)?, table.keys.ages.iter());
            reader.read(table.in_reader, |ids, words| {
                let mut pieces =
                    ids.chunks(piece.room()).zip(words.chunks(piece.room() * piece.format().packed_pitch()));
                pieces.try_for_each(|(ids, words): (&[Key], _)| {
                    self.long_calls.advance(words)?;
                    let record = |(&key, age)| KeyRecord::new(table.among_keyed, key, now - age, ADMITTED_KEY);
                    self.add_keys(
                        table.among_keyed,
                        &Vec::from_iter(ids.iter().zip(&mut ages).map(record)),
                        Some((&piece, words)),
                    )
                })
            })?;
        }
        replaces.then(|| self.pipeline.census(true)).transpose()?;
        self.pipeline.evict_keys()
    }
}
