//! One safetensors file of tables: a checkpoint, a change file, a PyTorch `state_dict` or plain weights.

use std::collections::BTreeMap;

use bytemuck::{Pod, cast_slice_mut};
use hotrow_backend::{Key, Result, RowFormat, error, host};
use safetensors::Dtype;

use super::{
    CHANGES_KIND, CHECKSUMS, Column, FOLLOWS, HEADER, KIND, NEWEST_CHANGES_VERSION, NEWEST_VERSION, POSITION,
    SavedKeys, columns,
    holder::{Batch, Holder, NextRows},
    ids_name, keys,
    tensors::{Cursor, TensorFile},
};
use crate::{
    Contents, Position,
    files::{check_version, damaged},
};

pub struct TablesFile<'a> {
    pub file: TensorFile<'a>,
    pub stored: Contents,
    pub kind: Kind,
}

pub enum Kind {
    /// Weights alone, with the name of each table's tensor.
    Plain(Vec<String>),
    /// Version 1 allowed NaN and infinity in tables, and such a file must still load.
    State { is_version_1: bool },
    /// A checkpoint or a change file.
    Own(Header),
}

pub struct Header {
    pub version: u32,
    /// Each tensor's checksum, by name.
    pub checksums: BTreeMap<String, u32>,
    pub position: Position,
    /// Set for a change file.
    pub follows: Option<Position>,
}

impl Header {
    /// Reads and checks a file's header, with its description of its tables. Nothing if hotrow did not write the file.
    pub fn of(file: &TensorFile<'_>) -> Result<Option<(Self, Contents)>> {
        let (version, is_changes) = match (file.text(KIND), file.text(CHANGES_KIND)) {
            (Some(version), _) => (check_version(version, NEWEST_VERSION)?, false),
            (None, Some(version)) => (check_version(version, NEWEST_CHANGES_VERSION)?, true),
            // Read as plain weights, a checkpoint that lost its metadata would silently lose its state too.
            (None, None) if file.info(CHECKSUMS).is_some() => {
                return Err(damaged(format_args!("it has `{CHECKSUMS}`, but its metadata has no `{KIND}`")));
            }
            (None, None) => return Ok(None),
        };
        let mut names = file.metadata.offset_keys();
        names.sort_unstable();
        let mut checksums = vec![0; names.len()];
        let cursor = file.cursor(CHECKSUMS, Dtype::I32, &[names.len()]);
        cursor.map_err(damaged)?.read(file, cast_slice_mut(&mut checksums))?;
        let checksums: BTreeMap<_, _> = names.into_iter().zip(checksums).collect();
        if checksums[CHECKSUMS] != file.header_checksum {
            return Err(damaged("the checksum of its header is wrong"));
        }
        let stored: Contents = serde_json::from_str(file.text(HEADER).unwrap_or_default()).map_err(damaged)?;
        stored.check_is_sound()?;
        if is_changes && stored.optimizer.is_some() {
            return Err(damaged("it is a change file, and has an optimizer"));
        }
        let follows = is_changes.then(|| file.text(FOLLOWS).unwrap_or_default().parse()).transpose()?;
        let of_tensors = checksums.iter().filter(|(name, _)| *name != CHECKSUMS).map(|(_, &checksum)| checksum);
        let position = file.text(POSITION).map_or(Ok(Position::of_file(&stored, of_tensors, follows)), str::parse)?;
        Ok(Some((Self { version, checksums, position, follows }, stored)))
    }
}

impl TablesFile<'_> {
    /// A tensor's first dimension, or 0 if it has none or is missing.
    pub fn length_of(&self, name: &str) -> usize {
        self.file.info(name).and_then(|tensor| tensor.shape.first().copied()).unwrap_or(0)
    }

    /// A whole `I64` tensor of this shape, with one `T` for each of its rows.
    pub fn read_integers<T: Pod>(&self, name: &str, shape: &[usize]) -> Result<Vec<T>> {
        let mut cursor = self.file.cursor(name, Dtype::I64, shape)?;
        host::check_fits(cursor.bytes_left() as usize)?;
        let mut values =
            bytemuck::try_zeroed_vec(shape[0]).map_err(|()| error!(OutOfMemory, "`{name}` on the host"))?;
        cursor.read(&self.file, cast_slice_mut(&mut values))?;
        self.check_sum(name, &cursor).map(|()| values)
    }

    /// Checks the checksum of a tensor that `cursor` has read to its end, if the file has checksums.
    fn check_sum(&self, name: &str, cursor: &Cursor) -> Result<()> {
        match &self.kind {
            Kind::Own(header) if header.checksums.get(name) != Some(&cursor.checksum()) => {
                Err(damaged(format_args!("the checksum of `{name}` is wrong")))
            }
            Kind::Own(_) | Kind::State { .. } | Kind::Plain(_) => Ok(()),
        }
    }

    fn may_be_infinite(&self) -> bool {
        match &self.kind {
            Kind::Own(header) => header.version == 1 && header.follows.is_none(),
            Kind::State { is_version_1 } => *is_version_1,
            Kind::Plain(_) => false,
        }
    }
}

impl Holder for TablesFile<'_> {
    fn contents(&self) -> &Contents {
        &self.stored
    }

    fn is_listed(&self, table: usize) -> bool {
        let has_ids = || self.file.info(&ids_name(&self.stored, table)).is_some();
        match &self.kind {
            Kind::Plain(_) => false,
            Kind::Own(Header { follows: Some(_), .. }) => true,
            Kind::Own(_) | Kind::State { .. } => self.stored.tables[table].is_keyed() || has_ids(),
        }
    }

    fn count(&self, table: usize) -> Result<u64> {
        let listed = self.is_listed(table).then(|| self.length_of(&ids_name(&self.stored, table)) as u64);
        Ok(listed.unwrap_or(self.stored.tables[table].rows))
    }

    fn rows(&self, table: usize, format: RowFormat) -> Result<NextRows<'_>> {
        let (count, name, mut columns) =
            (self.count(table)?, ids_name(&self.stored, table), columns(&self.stored, table));
        if let Kind::Plain(names) = &self.kind {
            columns[0].name.clone_from(&names[table]);
        }
        let ids = self.is_listed(table).then(|| self.file.cursor(&name, Dtype::I64, &[count as usize])).transpose()?;
        let start = |column: Column| Ok((self.file.cursor(&column.name, column.dtype, &column.shape(count))?, column));
        let mut walk = Walk {
            from: self,
            table,
            format,
            left: 0..count,
            ids: ids.map(|cursor| (cursor, name)),
            columns: columns.into_iter().map(start).collect::<Result<_>>()?,
            last_id: None,
            repaired: 0,
            bytes: Vec::new(),
        };
        Ok(Box::new(move |batch, most| {
            let outcome = walk.next(batch, most);
            self.file.check_unchanged().and(outcome)
        }))
    }

    fn keys(&self, table: usize) -> Result<SavedKeys> {
        keys::read(self, table)
    }

    fn removed(&self, table: usize) -> Result<Vec<Key>> {
        keys::read_removed(self, table)
    }
}

/// A position among one table's rows.
struct Walk<'a> {
    from: &'a TablesFile<'a>,
    table: usize,
    format: RowFormat,
    left: std::ops::Range<u64>,
    ids: Option<(Cursor, String)>,
    columns: Vec<(Cursor, Column)>,
    last_id: Option<i64>,
    repaired: u64,
    bytes: Vec<u8>,
}

impl Walk<'_> {
    fn next(&mut self, batch: &mut Batch, most: usize) -> Result<()> {
        let (file, layout, format) = (&self.from.file, &self.from.stored.tables[self.table], self.format);
        batch.reset(self.left.start, (self.left.end - self.left.start).min(most as u64) as usize, format);
        self.left.start += batch.ids.len() as u64;
        if batch.ids.is_empty() {
            return self.finish();
        }
        if let Some((cursor, name)) = &mut self.ids {
            cursor.read(file, cast_slice_mut(&mut batch.ids))?;
            for &Key(id) in &batch.ids {
                let (is_inside, id) = (layout.is_keyed() || id < layout.rows, id.cast_signed());
                if !is_inside || self.last_id.replace(id) >= Some(id) {
                    return Err(damaged(format_args!("`{name}` has {id}, out of order or outside its table")));
                }
            }
        }
        for (cursor, Column { bytes, .. }) in &mut self.columns {
            self.bytes.resize(batch.ids.len() * bytes.len(), 0);
            cursor.read(file, &mut self.bytes)?;
            // Moments that are not wanted are still read, for their checksums.
            let rows = cast_slice_mut(&mut batch.words).chunks_mut(4 * format.packed_pitch());
            let rows = rows.filter(|_| bytes.end <= format.bytes()).zip(self.bytes.chunks(bytes.len()));
            rows.for_each(|(row, given)| row[bytes.clone()].copy_from_slice(given));
        }
        let rows = batch.words.chunks_mut(format.packed_pitch()).filter(|_| self.from.may_be_infinite());
        for row in rows.filter(|row| !format.is_finite(row)) {
            format.make_finite(row);
            self.repaired += 1;
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        let ids = self.ids.iter().map(|(cursor, name)| (cursor, name));
        ids.chain(self.columns.iter().map(|(cursor, column)| (cursor, &column.name)))
            .try_for_each(|(cursor, name)| self.from.check_sum(name, cursor))?;
        let (repaired, name) = (std::mem::take(&mut self.repaired), &self.from.stored.tables[self.table].name);
        if repaired > 0 {
            tracing::warn!(
                "{repaired} rows of table {name:?} were not finite: NaN loads as 0, and infinity as the largest float"
            );
        }
        Ok(())
    }
}
