//! The [`Engine`] of a store that is open for reading. It gives a [`Flush`]'s rows as they are, or with their weights
//! alone in the precision that they are served in.

use std::{
    collections::HashMap,
    ops::{ControlFlow, Range},
    sync::Arc,
};

use bytemuck::{cast_slice, cast_slice_mut};
use hotrow_backend::{Error, Result, RowFormat, error};
use parking_lot::RwLock;

use super::{
    Damage, Engine, EngineFile, Flush, Found, Shelf, index_cache::IndexCache, search::Lookup, split_engine_key,
    tree::attempt,
};
use crate::{Contents, conversion::Converter, files::damaged};

pub struct ReadOnly {
    flush: Arc<Flush>,
    indexes: IndexCache,
    /// How the rows of each table and pool are stored and are served, and what errors call them, by engine number.
    formats: HashMap<usize, (RowFormat, RowFormat, String)>,
    /// Rows that are written stay in memory. Change files write some, and so do keyed tables that open in other pools.
    written: RwLock<HashMap<u64, Box<[u8]>>>,
}

pub fn read_only() -> Error {
    error!(InvalidInput, "it is open for reading only")
}

impl ReadOnly {
    /// `served` has the flush's tables, in the same order.
    pub fn new(flush: Arc<Flush>, served: &Contents, index_bytes: usize) -> Result<Self> {
        let (stored, mut formats) = (&flush.contents, HashMap::new());
        for (table, layout) in stored.tables.iter().enumerate() {
            let name = format!("table {:?}", layout.name);
            formats.insert(stored.engine_number(table), (stored.format(table), served.format(table), name));
        }
        for (pool, name) in stored.live_pools() {
            let (table, number) = (stored.find_table(name)?, Shelf::Rows(pool).engine_number());
            formats.insert(number, (stored.format(table), served.format(table), "the keyed tables".into()));
        }
        Ok(Self { flush, indexes: IndexCache::new(index_bytes), formats, written: RwLock::default() })
    }
}

/// Converts stored values one after another.
struct Serving<'a> {
    engine: &'a ReadOnly,
    /// The converter of the engine number that the last row had.
    last: Option<(usize, Converter)>,
    stored: Vec<u32>,
    served: Vec<u32>,
}

impl<'a> Serving<'a> {
    fn new(engine: &'a ReadOnly) -> Self {
        Self { engine, last: None, stored: Vec::new(), served: Vec::new() }
    }

    /// A row as it is served. The records of keys stay as they are.
    fn of<'b>(&'b mut self, key: u64, value: &'b [u8]) -> Result<&'b [u8]> {
        let (number, id) = split_engine_key(key);
        let Some((from, to, name)) = self.engine.formats.get(&number) else { return Ok(value) };
        if value.len() != from.bytes() {
            return Err(damaged("a row has the wrong size"));
        }
        if from.encoding == to.encoding {
            return Ok(&value[..to.bytes()]);
        }
        let weights = &value[..4 * from.words() as usize];
        self.stored.resize(from.words() as usize, 0);
        self.served.resize(to.words() as usize, 0);
        cast_slice_mut(&mut self.stored).copy_from_slice(weights);
        // Version 1 of the store could hold NaN and infinity.
        from.without_state().make_finite(&mut self.stored);
        self.last.take_if(|(last, _)| *last != number);
        let (_, converter) = self.last.get_or_insert_with(|| (number, Converter::new(from.encoding, *to)));
        let converted = converter.convert(&self.stored, &mut self.served);
        converted.map_err(|why| error!(InvalidInput, "row {id} of {name} is {why} {:?}", to.encoding))?;
        Ok(cast_slice(&self.served))
    }
}

impl Engine for ReadOnly {
    fn get(&self, keys: &[u64], rows: &mut [u8]) -> Result<Vec<Found>> {
        let snapshot = self.flush.snapshot()?;
        let (mut search, mut serving) = (snapshot.search(&self.indexes), Serving::new(self));
        let (row_bytes, written) = (rows.len() / keys.len(), self.written.read());
        let find = |(&key, row): (&u64, &mut [u8])| {
            let mut copy = |found: &[u8]| match found.len() == row_bytes {
                true => {
                    row.copy_from_slice(found);
                    Ok(Found::Row)
                }
                false => Err(damaged("a row has the wrong size")),
            };
            if let Some(found) = written.get(&key) {
                return copy(found);
            }
            match attempt(|| search.find(key))? {
                // The fault is the store's, and not the request's.
                Lookup::Row(stored) => copy(serving.of(key, &stored).map_err(|error| error!(Io, "{error}"))?),
                Lookup::Absent if !self.flush.damage.covers(key) => Ok(Found::Nothing),
                Lookup::Absent | Lookup::Damaged => Ok(Found::Lost),
            }
        };
        keys.iter().zip(rows.chunks_mut(row_bytes)).map(find).collect()
    }

    fn put(&self, key: u64, row: &[u8]) -> Result<()> {
        self.written.write().insert(key, row.into());
        Ok(())
    }

    fn buffered(&self) -> Vec<u64> {
        self.written.read().keys().copied().collect()
    }

    fn scan(&self, keys: Range<u64>, visit: &mut dyn FnMut(u64, &[u8]) -> ControlFlow<()>) -> Result<()> {
        let (snapshot, mut serving, mut outcome) = (self.flush.snapshot()?, Serving::new(self), Ok(()));
        let serve = |key, stored: &[u8]| match serving.of(key, stored) {
            Ok(row) => visit(key, row),
            Err(error) => {
                outcome = Err(error);
                ControlFlow::Break(())
            }
        };
        attempt(|| snapshot.scan(&self.indexes, keys, serve)).and(outcome)
    }

    fn freeze(&self, _: &mut dyn FnMut(&[EngineFile]) -> Result<()>) -> Result<()> {
        Err(read_only())
    }

    fn write_failure(&self) -> Option<Error> {
        None
    }

    fn file_bytes(&self) -> u64 {
        self.flush.bytes
    }

    fn damage(&self) -> &Damage {
        &self.flush.damage
    }
}
