//! Joins the files that the ranks of a sharded model have each written into whole tables.

use std::{collections::BTreeMap, path::Path};

use hotrow_backend::{Key, Result, RowFormat, error};
use serde::Deserialize;

use super::{
    SavedKeys,
    holder::{Batch, Holder, NextRows},
};
use crate::{
    Contents, Lookups, Origin, TableLayout,
    files::{check_version, damaged},
};

/// The file that lists the others. It is written last, so a folder that has it is complete.
pub const INDEX: &str = "hotrow-shards.json";
const NEWEST_VERSION: u32 = 1;

#[derive(Deserialize)]
pub struct Index {
    /// Each file's name, with the position that it must be at.
    pub files: BTreeMap<String, crate::Position>,
    /// Each table's rows, or 0 if it is keyed, and its width.
    tables: BTreeMap<String, (u64, u32)>,
    lookups: Lookups,
}

impl Index {
    pub fn read(folder: &Path) -> Result<Self> {
        let index: serde_json::Value = serde_json::from_slice(&std::fs::read(folder.join(INDEX))?).map_err(damaged)?;
        check_version(&index["version"].to_string(), NEWEST_VERSION)?;
        let index: Self = serde_json::from_value(index).map_err(damaged)?;
        let is_elsewhere = |name: &String| Path::new(name).file_name() != Some(name.as_ref());
        if index.files.is_empty() || index.files.keys().any(is_elsewhere) {
            return Err(damaged(format_args!("`{INDEX}` lists no files, or one in another folder")));
        }
        Ok(index)
    }
}

/// One table of one file.
#[derive(Clone, Copy)]
struct Shard {
    file: usize,
    table: usize,
    first_row: u64,
    first_column: u32,
}

/// The weights of several files.
pub struct Joined {
    files: Vec<Box<dyn Holder>>,
    contents: Contents,
    /// Each table's *bands*. The shards of a band have the same rows, and are in the order of their columns.
    bands: Vec<Vec<Vec<Shard>>>,
}

impl Joined {
    pub fn new(files: Vec<Box<dyn Holder>>, index: Index) -> Result<Self> {
        let mut shards = BTreeMap::<_, Vec<_>>::new();
        for (file, holder) in files.iter().enumerate() {
            for (table, layout) in holder.contents().tables.iter().enumerate() {
                let whole = || Origin { table: layout.name.clone(), row: 0, column: 0 };
                let Origin { table: name, row: first_row, column: first_column } =
                    layout.origin.clone().unwrap_or_else(whole);
                shards.entry(name).or_default().push(Shard { file, table, first_row, first_column });
            }
        }
        let steps = files.iter().map(|file| file.contents().steps).fold(0, u64::max);
        let contents = Contents { steps, lookups: Some(index.lookups), ..files[0].contents().only(|_| false) };
        let mut joined = Self { files, contents: Contents { optimizer: None, ..contents }, bands: Vec::new() };
        for (name, (rows, width)) in index.tables {
            let own = shards.remove(&name).unwrap_or_default();
            joined.add(name, rows, width, own)?;
        }
        let mut features = joined.contents.lookups.iter().flat_map(|lookups| &lookups.features);
        features.try_for_each(|name| joined.contents.find_table(name).map(drop)).map_err(damaged)?;
        joined.contents.check_is_sound().map(|()| joined)
    }

    fn layout(&self, shard: Shard) -> &TableLayout {
        &self.files[shard.file].contents().tables[shard.table]
    }

    fn add(&mut self, name: String, rows: u64, width: u32, mut shards: Vec<Shard>) -> Result<()> {
        // A table with fewer rows than there are ranks has empty shards past its end.
        shards.retain(|shard| rows == 0 || shard.first_row < rows);
        shards.sort_by_key(|shard| (shard.first_row, shard.first_column));
        let bands = shards.chunk_by(|one, next| rows > 0 && one.first_row == next.first_row);
        let bands = Vec::from_iter(bands.map(<[_]>::to_vec));
        let untiled = || damaged(format_args!("its shards do not make up table {name:?}"));
        let first = *shards.first().ok_or_else(untiled)?;
        let (precision, mut end_row) = (self.layout(first).precision, 0_u64);
        for band in &bands {
            let (band_rows, mut end_column) = (self.layout(band[0]).rows, 0_u32);
            for &shard in band {
                let own = self.layout(shard);
                let is_next = (shard.first_row, shard.first_column, own.rows) == (end_row, end_column, band_rows);
                let has_seed = self.files[shard.file].contents().seed == self.contents.seed;
                let needs_seed = self.files[shard.file].is_listed(shard.table) && own.initial_bound != 0.0;
                if !is_next || own.precision != precision || precision.is_quantized() || needs_seed && !has_seed {
                    return Err(untiled());
                }
                end_column = end_column.saturating_add(own.width);
            }
            end_row = end_row.checked_add(band_rows).filter(|_| end_column == width).ok_or_else(untiled)?;
        }
        if end_row != rows {
            return Err(untiled());
        }
        let layout = TableLayout { name, rows, width, origin: None, ..self.layout(first).clone() };
        self.contents.tables.push(layout);
        self.bands.push(bands);
        Ok(())
    }

    fn firsts(&self, table: usize) -> impl Iterator<Item = (&dyn Holder, usize)> {
        self.bands[table].iter().map(|band| (&*self.files[band[0].file], band[0].table))
    }

    /// The whole rows of one band.
    fn band_rows<'a>(&'a self, band: &'a [Shard], format: RowFormat) -> Result<NextRows<'a>> {
        let start = |&shard: &Shard| {
            let own = RowFormat { width: self.layout(shard).width, ..format };
            Ok((shard, own, self.files[shard.file].rows(shard.table, own)?))
        };
        let (mut shards, mut part) = (band.iter().map(start).collect::<Result<Vec<_>>>()?, Batch::default());
        Ok(Box::new(move |batch, most| {
            for (shard, own, next) in &mut shards {
                next(&mut part, most)?;
                if shard.first_column == 0 {
                    batch.reset(0, part.ids.len(), format);
                    batch.ids.clone_from(&part.ids);
                }
                if part.ids != batch.ids {
                    let name = &self.layout(*shard).name;
                    return Err(error!(InvalidInput, "shard {name:?} has other rows than the shards beside it"));
                }
                let [start, bytes] = [shard.first_column, own.width].map(|count| format.encoding.bytes(count as usize));
                let rows = batch.words.chunks_mut(format.packed_pitch()).zip(part.words.chunks(own.packed_pitch()));
                for (row, given) in rows {
                    let (row, given): (&mut [u8], &[u8]) = (bytemuck::cast_slice_mut(row), bytemuck::cast_slice(given));
                    row[start..][..bytes].copy_from_slice(&given[..bytes]);
                }
            }
            batch.ids.iter_mut().for_each(|id| *id = *id + band[0].first_row);
            Ok(())
        }))
    }
}

/// The rows of bands whose keys interleave, in order.
fn merged(bands: Vec<NextRows<'_>>, pitch: usize) -> NextRows<'_> {
    let count = bands.len();
    // Each band's present batch, and how many of its rows have been taken. A band leaves the list at its end.
    let mut walks = Vec::from_iter(bands.into_iter().map(|next| (next, Batch::default(), 0)));
    Box::new(move |batch, most| {
        batch.clear();
        while batch.ids.len() < most {
            for (next, own, taken) in walks.iter_mut().filter(|(_, own, taken)| *taken == own.ids.len()) {
                *taken = next(own, most.div_ceil(count)).map(|()| 0)?;
            }
            walks.retain(|(_, own, _)| !own.ids.is_empty());
            let least = walks.iter_mut().min_by_key(|(_, own, taken)| own.ids[*taken].0.cast_signed());
            let Some((_, own, taken)) = least else { break };
            batch.ids.push(own.ids[*taken]);
            batch.words.extend(&own.words[*taken * pitch..][..pitch]);
            *taken += 1;
            if let Some(&Key(key)) = batch.ids.last()
                && walks.iter().any(|(_, own, taken)| own.ids.get(*taken) == Some(&Key(key)))
            {
                return Err(damaged(format_args!("two of its shards have key {}", key.cast_signed())));
            }
        }
        Ok(())
    })
}

impl Holder for Joined {
    fn contents(&self) -> &Contents {
        &self.contents
    }

    fn is_listed(&self, table: usize) -> bool {
        self.firsts(table).any(|(file, own)| file.is_listed(own))
    }

    fn count(&self, table: usize) -> Result<u64> {
        self.firsts(table).try_fold(0_u64, |sum, (file, own)| Ok(sum.saturating_add(file.count(own)?)))
    }

    fn rows(&self, table: usize, format: RowFormat) -> Result<NextRows<'_>> {
        let bands = self.bands[table].iter().rev().map(|band| self.band_rows(band, format));
        let mut bands = bands.collect::<Result<Vec<_>>>()?;
        if self.contents.tables[table].is_keyed() {
            return Ok(merged(bands, format.packed_pitch()));
        }
        Ok(Box::new(move |batch, most| {
            batch.clear();
            while let Some(next) = bands.last_mut().filter(|_| batch.ids.is_empty()) {
                next(batch, most)?;
                bands.pop_if(|_| batch.ids.is_empty());
            }
            Ok(())
        }))
    }

    fn keys(&self, table: usize) -> Result<SavedKeys> {
        let (mut aged, mut all_waiting) = (Vec::new(), Vec::new());
        for (file, own) in self.firsts(table) {
            let SavedKeys { ids, ages, waiting } = file.keys(own)?;
            aged.extend(ids.into_iter().zip(ages));
            all_waiting.extend(waiting);
        }
        Ok(SavedKeys::sorted(aged, all_waiting))
    }

    fn removed(&self, table: usize) -> Result<Vec<Key>> {
        let mut removed = self.firsts(table).map(|(file, own)| file.removed(own)).collect::<Result<Vec<_>>>()?.concat();
        removed.sort_unstable_by_key(|key| key.0.cast_signed());
        removed.dedup();
        Ok(removed)
    }
}
