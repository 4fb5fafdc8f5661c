use std::{collections::BTreeMap, path::Path};

use bytemuck::cast_slice;
use hotrow_backend::{Error, Result};
use safetensors::Dtype;
use serde_json::json;

use super::{
    CHECKSUMS, HEADER, Header, KIND, VERSION, columns, ids_name,
    tensors::{self, Cursor},
};
use crate::{Contents, Replacement};

/// A checkpoint on its way to a path. Dropped unfinished, it leaves what was there.
pub struct Writer {
    replacement: Replacement,
    contents: Contents,
    header_checksum: u32,
    cursors: BTreeMap<String, Cursor>,
}

impl Writer {
    /// `listed` says, for each table, how many rows will come with their ids, or else that all will come without.
    pub fn create(path: &Path, header: &Header, listed: &[Option<u64>]) -> Result<Self> {
        let (contents, mut tensors) = (header.contents.clone(), Vec::new());
        for (table, &listed) in listed.iter().enumerate() {
            let rows = listed.unwrap_or(contents.tables[table].rows);
            tensors.extend(listed.map(|rows| (ids_name(&contents, table), Dtype::I64, vec![rows as usize])));
            let columns = columns(&contents, table).into_iter();
            tensors.extend(columns.map(|column| (column.name.clone(), column.dtype, column.shape(rows))));
        }
        tensors.push((CHECKSUMS.into(), Dtype::I32, vec![tensors.len() + 1]));
        let metadata = json!({ KIND: VERSION.to_string(), HEADER: json!(header).to_string() });
        let replacement = Replacement::begin(path)?;
        let (header_checksum, cursors) = tensors::lay_out(replacement.file(), metadata, tensors)?;
        Ok(Self { replacement, contents, header_checksum, cursors })
    }

    /// Adds a table's next rows, packed, with their ids if it lists them.
    pub fn append(&mut self, table: usize, ids: Option<&[u64]>, rows: &[u32]) -> Result<()> {
        let (pitch, mut part) = (4 * self.contents.format(table).packed_pitch(), Vec::new());
        ids.map_or(Ok(()), |ids| self.write(&ids_name(&self.contents, table), cast_slice(ids)))?;
        for column in columns(&self.contents, table) {
            part.clear();
            cast_slice(rows).chunks(pitch).for_each(|row| part.extend_from_slice(&row[column.bytes.clone()]));
            self.write(&column.name, &part)?;
        }
        Ok(())
    }

    /// Puts it at its path, durably.
    pub fn finish(mut self) -> Result<()> {
        let checksum = |(name, cursor): (&String, &Cursor)| {
            if name == CHECKSUMS { self.header_checksum } else { cursor.checksum() }
        };
        let checksums: Vec<_> = self.cursors.iter().map(checksum).collect();
        self.write(CHECKSUMS, cast_slice(&checksums))?;
        match self.cursors.iter().find(|(_, cursor)| cursor.bytes_left() > 0) {
            Some((name, _)) => Err(Error::Io(format!("`{name}` has fewer rows than were counted"))),
            None => Ok(self.replacement.finish()?),
        }
    }

    fn write(&mut self, name: &str, data: &[u8]) -> Result<()> {
        let cursor = self.cursors.get_mut(name).ok_or_else(|| Error::Io(format!("`{name}` was not laid out")))?;
        Ok(cursor.write(self.replacement.file(), data)?)
    }
}
