//! Writes the tensors of a checkpoint or a change file, to a file or into memory.

use std::{collections::BTreeMap, path::Path};

use bytemuck::cast_slice;
use hotrow_backend::{
    Error, Key, Result, error,
    host::{self, HostMemory},
};
use safetensors::Dtype;
use serde_json::json;

use super::{
    CHANGES_KIND, CHECKSUMS, FOLLOWS, HEADER, KIND, NEWEST_CHANGES_VERSION, Named, POSITION, WaitingKey, columns,
    ids_name, keys,
    tensors::{self, Cursor, bytes_of},
};
use crate::{Contents, Position, Replacement};

/// Where a checkpoint's tensors go, each a piece at a time.
pub trait Sink {
    /// Appends `data` to the tensor called `name`.
    fn write(&mut self, name: &str, data: &[u8]) -> Result<()>;

    /// Appends a table's next packed rows. `ids` is given if the checkpoint holds only some rows of the table.
    fn append(&mut self, contents: &Contents, table: usize, ids: Option<&[Key]>, rows: &[u32]) -> Result<()> {
        let (pitch, mut piece) = (4 * contents.format(table).packed_pitch(), Vec::new());
        ids.map_or(Ok(()), |ids| self.write(&ids_name(contents, table), cast_slice(ids)))?;
        for column in columns(contents, table) {
            piece.clear();
            cast_slice(rows).chunks(pitch).for_each(|row| piece.extend_from_slice(&row[column.bytes.clone()]));
            self.write(&column.name, &piece)?;
        }
        Ok(())
    }

    /// Appends the ages of a keyed table's next rows, and its next waiting keys.
    fn append_keys(&mut self, contents: &Contents, table: usize, ages: &[u64], waiting: &[WaitingKey]) -> Result<()> {
        let [ages_name, waiting_name] = keys::names(contents, table);
        self.write(&ages_name, cast_slice(ages)).and_then(|()| self.write(&waiting_name, cast_slice(waiting)))
    }

    /// Appends the next keys that a change file removes from a keyed table.
    fn append_removed(&mut self, contents: &Contents, table: usize, removed: &[Key]) -> Result<()> {
        self.write(&keys::removed_name(contents, table), cast_slice(removed))
    }
}

/// Which of a table's rows a checkpoint has.
#[derive(Clone, Copy)]
pub enum Listing {
    /// All of them, without ids.
    Whole,
    /// So many, with their ids.
    Written(u64),
    /// Those of a keyed table.
    Keys {
        /// How many keys have a row.
        admitted: u64,
        /// How many wait for one.
        waiting: u64,
    },
    /// Those of a keyed table that have changed.
    ChangedKeys {
        /// How many keys have a new row.
        written: u64,
        /// How many have gone.
        removed: u64,
    },
}

/// The name, type and shape of each tensor.
fn tensors_of(contents: &Contents, listed: &[Listing]) -> Vec<(String, Dtype, Vec<usize>)> {
    let mut tensors = Vec::new();
    for (table, &listed) in listed.iter().enumerate() {
        let rows = match listed {
            Listing::Whole => contents.tables[table].rows,
            Listing::Written(rows)
            | Listing::Keys { admitted: rows, .. }
            | Listing::ChangedKeys { written: rows, .. } => {
                tensors.push((ids_name(contents, table), Dtype::I64, vec![rows as usize]));
                rows
            }
        };
        if let Listing::Keys { waiting, .. } = listed {
            let shapes = [vec![rows as usize], vec![waiting as usize, keys::WAITING_COLUMNS]];
            tensors.extend(
                keys::names(contents, table).into_iter().zip(shapes).map(|(name, shape)| (name, Dtype::I64, shape)),
            );
        }
        if let Listing::ChangedKeys { removed, .. } = listed {
            tensors.push((keys::removed_name(contents, table), Dtype::I64, vec![removed as usize]));
        }
        let columns = columns(contents, table).into_iter();
        tensors.extend(columns.map(|column| (column.name.clone(), column.dtype, column.shape(rows))));
    }
    tensors
}

fn not_laid_out(name: &str) -> Error {
    error!(Io, "`{name}` was not laid out")
}

fn miscounted(name: &str) -> Error {
    error!(Io, "`{name}` has not the rows that were counted")
}

/// Where a new file stands in a sequence.
#[derive(Clone, Copy)]
pub enum Sequence {
    /// It is a checkpoint that starts a run.
    Starts,
    /// It is a checkpoint of the weights that an earlier file has at this position.
    Repeats(Position),
    /// It has the changes since this position.
    Follows(Position),
}

/// Writes a file. Dropped unfinished, it leaves any earlier file at that path as it was.
pub struct Writer {
    replacement: Replacement,
    contents: Contents,
    sequence: Sequence,
    tensors: Vec<(String, Dtype, Vec<usize>)>,
    cursors: BTreeMap<String, Cursor>,
}

impl Writer {
    /// `listed` has an entry for each table.
    pub fn create(path: &Path, contents: &Contents, listed: &[Listing], sequence: Sequence) -> Result<Self> {
        let mut tensors = tensors_of(contents, listed);
        tensors.push((CHECKSUMS.into(), Dtype::I32, vec![tensors.len() + 1]));
        let (replacement, cursors) = (Replacement::begin(path)?, BTreeMap::new());
        let mut writer = Self { replacement, contents: contents.clone(), sequence, tensors, cursors };
        writer.cursors = writer.write_header(Position::default())?.1;
        Ok(writer)
    }

    /// The bytes of the tensors that are still to be written.
    pub fn bytes_left(&self) -> u64 {
        self.cursors.values().map(Cursor::bytes_left).sum()
    }

    fn write_header(&self, position: Position) -> Result<(u32, BTreeMap<String, Cursor>)> {
        let mut metadata = match self.sequence {
            Sequence::Starts | Sequence::Repeats(_) => json!({ KIND: self.contents.version().to_string() }),
            Sequence::Follows(last) => json!({ CHANGES_KIND: NEWEST_CHANGES_VERSION.to_string(), FOLLOWS: last }),
        };
        (metadata[HEADER], metadata[POSITION]) = (json!(json!(self.contents).to_string()), json!(position));
        tensors::lay_out(self.replacement.file(), metadata, self.tensors.clone())
    }

    /// Writes the checksums, and puts the file at its path, durably. Returns its position.
    pub fn finish(mut self) -> Result<Position> {
        let of_tensors =
            self.cursors.iter().filter(|(name, _)| *name != CHECKSUMS).map(|(_, cursor)| cursor.checksum());
        let position = match self.sequence {
            Sequence::Starts => Position::of_file(&self.contents, of_tensors, None),
            Sequence::Repeats(position) => position,
            Sequence::Follows(last) => Position::of_file(&self.contents, of_tensors, Some(last)),
        };
        let (of_header, _) = self.write_header(position)?;
        let checksum =
            |(name, cursor): (&String, &Cursor)| if name == CHECKSUMS { of_header } else { cursor.checksum() };
        let checksums: Vec<_> = self.cursors.iter().map(checksum).collect();
        self.write(CHECKSUMS, cast_slice(&checksums))?;
        match self.cursors.iter().find(|(_, cursor)| cursor.bytes_left() > 0) {
            Some((name, _)) => Err(miscounted(name)),
            None => Ok(self.replacement.finish().map(|()| position)?),
        }
    }
}

impl Sink for Writer {
    fn write(&mut self, name: &str, data: &[u8]) -> Result<()> {
        let cursor = self.cursors.get_mut(name).ok_or_else(|| not_laid_out(name))?;
        Ok(cursor.write(self.replacement.file(), data)?)
    }
}

/// Collects a checkpoint's tensors in memory. Each is kept with the number of bytes written to it so far.
pub struct Collector(BTreeMap<String, (Named<HostMemory>, usize)>);

impl Collector {
    /// `listed` has an entry for each table.
    pub fn new(contents: &Contents, listed: &[Listing]) -> Result<Self> {
        let tensors = tensors_of(contents, listed);
        host::check_fits(tensors.iter().map(|(_, dtype, shape)| bytes_of(*dtype, shape)).sum())?;
        let start = |(name, dtype, shape): (String, Dtype, Vec<usize>)| {
            let data = HostMemory::new(bytes_of(dtype, &shape))?;
            Ok((name.clone(), (Named { name, dtype, shape, data }, 0)))
        };
        tensors.into_iter().map(start).collect::<Result<_>>().map(Self)
    }

    /// The tensors, in the order of their names.
    pub fn finish(self) -> Result<Vec<Named<HostMemory>>> {
        let whole = |(tensor, bytes): (Named<HostMemory>, usize)| {
            if bytes == bytes_of(tensor.dtype, &tensor.shape) { Ok(tensor) } else { Err(miscounted(&tensor.name)) }
        };
        self.0.into_values().map(whole).collect()
    }
}

impl Sink for Collector {
    fn write(&mut self, name: &str, data: &[u8]) -> Result<()> {
        let (tensor, bytes) = self.0.get_mut(name).ok_or_else(|| not_laid_out(name))?;
        let room = tensor.data.as_mut_bytes().get_mut(*bytes..*bytes + data.len()).ok_or_else(|| miscounted(name))?;
        room.copy_from_slice(data);
        *bytes += data.len();
        Ok(())
    }
}
