use std::{collections::BTreeMap, path::Path};

use bytemuck::cast_slice_mut;
use hotrow_backend::{Encoding, Error, Result, RowFormat};
use safetensors::Dtype;

use super::{
    CHECKSUMS, Column, HEADER, Header, KIND, Named, VERSION, columns, ids_name, part_rows,
    plain::PlainWeights,
    tensors::{Cursor, TensorFile},
};
use crate::{
    Contents,
    files::{check_version, damaged},
};

/// A checkpoint, or plain weights, whose layout fits some tables. Its rows are checked as they are read.
pub struct Reader<'a> {
    file: TensorFile<'a>,
    /// The tables, with the file's seed and steps.
    ours: Contents,
    /// Nothing for plain weights.
    header: Option<Header>,
    /// Nothing for plain weights, or tensors in memory.
    checksums: Option<BTreeMap<String, u32>>,
}

impl<'a> Reader<'a> {
    /// Opens it for the tables of `ours`.
    pub fn open(path: &Path, ours: Contents) -> Result<Self> {
        let file = TensorFile::open(path)?;
        let Some(version) = file.text(KIND) else {
            // Taken for plain weights, it would silently lose its state.
            if file.metadata.info(CHECKSUMS).is_some() {
                return Err(damaged(format_args!("it has `{CHECKSUMS}`, but its metadata has no `{KIND}`")));
            }
            (0..ours.tables.len()).try_for_each(|table| PlainWeights::find(&file, &ours.tables, table).map(drop))?;
            return Ok(Self { file, ours: Contents { steps: 0, ..ours }, header: None, checksums: None });
        };
        check_version(version, VERSION)?;
        let mut names = file.metadata.offset_keys();
        names.sort_unstable();
        let mut checksums = vec![0; names.len()];
        file.cursor(CHECKSUMS, Dtype::I32, &[names.len()])?.read(&file, cast_slice_mut(&mut checksums))?;
        let checksums: BTreeMap<_, u32> = names.into_iter().zip(checksums).collect();
        if checksums[CHECKSUMS] != file.header_checksum {
            return Err(damaged("the checksum of its header is wrong"));
        }

        let header = serde_json::from_str(file.text(HEADER).unwrap_or_default()).map_err(damaged)?;
        Self::checked(file, header, Some(checksums), ours)
    }

    /// The same for a checkpoint's header and tensors in memory.
    pub fn lent(header: Header, tensors: &[Named<&'a [u8]>], ours: Contents) -> Result<Self> {
        Self::checked(TensorFile::lent(tensors)?, header, None, ours)
    }

    fn checked(
        file: TensorFile<'a>,
        header: Header,
        checksums: Option<BTreeMap<String, u32>>,
        ours: Contents,
    ) -> Result<Self> {
        let (stored, rates) = (&header.contents, &header.learning_rates);
        stored.check_tables(&ours)?;
        // Without one on either side, there is no state to mistake.
        if stored.optimizer.is_some() && ours.optimizer.is_some() {
            stored.check_optimizer(&ours)?;
        }
        let are_rates = rates.iter().all(|rate| (0.0..=f32::MAX).contains(&(rate.value as f32)));
        if !are_rates || rates.len() != stored.optimizer.map_or(0, |_| stored.tables.len()) {
            return Err(damaged("its learning rates are wrong"));
        }
        // Adam's correction counts on moments that have had that many steps.
        let steps = if stored.optimizer.is_none() && ours.optimizer.is_some() { 0 } else { stored.steps };
        let ours = Contents { seed: stored.seed, steps, ..ours };
        let reader = Self { file, ours, checksums, header: Some(header.clone()) };
        for table in (0..stored.tables.len()).filter(|&table| reader.listed(table).is_some()) {
            stored.tables[table].check_initial_bound(&reader.ours.tables[table])?;
        }
        Ok(reader)
    }

    /// The tables that it was opened for, with the seed and the steps that they are to have.
    pub fn contents(&self) -> &Contents {
        &self.ours
    }

    /// What it says of itself, unless it is plain weights.
    pub fn header(&self) -> Option<&Header> {
        self.header.as_ref()
    }

    /// How many rows of a table it lists, if it leaves the others at their initial values.
    pub fn listed(&self, table: usize) -> Option<u64> {
        let ids = self.header.as_ref().and_then(|_| self.file.metadata.info(&ids_name(&self.ours, table)))?;
        Some(ids.shape.first().copied().unwrap_or(0) as u64)
    }

    /// Shows `visit` the ids and packed rows that it has of a table, in parts. They are sound only if this succeeds.
    pub fn read<E: From<Error>>(
        &self,
        table: usize,
        visit: impl FnMut(&[u64], &[u32]) -> Result<(), E>,
    ) -> Result<(), E> {
        let (format, layout, listed) = (self.ours.format(table), &self.ours.tables[table], self.listed(table));
        let Some(Header { contents: stored, .. }) = &self.header else {
            let mut weights = PlainWeights::find(&self.file, &self.ours.tables, table)?;
            return self.parts(table, layout.rows, visit, |ids, rows| weights.read(&self.file, ids, rows, format));
        };
        let (count, ids_name) = (listed.unwrap_or(layout.rows), ids_name(stored, table));
        let mut listed_ids =
            listed.map(|count| self.file.cursor(&ids_name, Dtype::I64, &[count as usize])).transpose()?;
        let start = |column: Column| Ok((self.file.cursor(&column.name, column.dtype, &column.shape(count))?, column));
        let mut columns = columns(stored, table).into_iter().map(start).collect::<Result<Vec<_>>>()?;
        let (mut part, mut least_id) = (Vec::new(), 0);
        self.parts(table, count, visit, |ids, rows| {
            if let Some(cursor) = &mut listed_ids {
                cursor.read(&self.file, cast_slice_mut(ids))?;
                for &id in &*ids {
                    if !(least_id..layout.rows).contains(&id) {
                        return Err(damaged(format_args!("`{ids_name}` has {id}, out of order or outside its table")));
                    }
                    least_id = id + 1;
                }
            }
            for (cursor, Column { bytes, .. }) in &mut columns {
                part.resize(ids.len() * bytes.len(), 0);
                cursor.read(&self.file, &mut part)?;
                // Tables with no optimizer take no moments.
                let rows =
                    cast_slice_mut(rows).chunks_mut(4 * format.packed_pitch()).filter(|_| bytes.end <= format.bytes());
                rows.zip(part.chunks(bytes.len())).for_each(|(row, given)| row[bytes.clone()].copy_from_slice(given));
            }
            Ok(())
        })?;
        listed_ids.iter().try_for_each(|cursor| self.check(&ids_name, cursor))?;
        Ok(columns.iter().try_for_each(|(cursor, column)| self.check(&column.name, cursor))?)
    }

    /// Shows `visit` every row of a table as it is before it is written.
    pub fn read_initial<E: From<Error>>(
        &self,
        table: usize,
        visit: impl FnMut(&[u64], &[u32]) -> Result<(), E>,
    ) -> Result<(), E> {
        let (format, initializer) = (self.ours.format(table), self.ours.initializer(table));
        self.parts(table, self.ours.tables[table].rows, visit, |ids, rows| {
            for (&id, row) in ids.iter().zip(rows.chunks_mut(format.packed_pitch())) {
                initializer.fill(id, format, &mut row[..format.words() as usize]);
            }
            Ok(())
        })
    }

    /// Has `fill` make `count` rows. Their ids start as their places, and their words as zeros.
    fn parts<E: From<Error>>(
        &self,
        table: usize,
        count: u64,
        mut visit: impl FnMut(&[u64], &[u32]) -> Result<(), E>,
        mut fill: impl FnMut(&mut [u64], &mut [u32]) -> Result<()>,
    ) -> Result<(), E> {
        let (format, mut rows) = (self.ours.format(table), Vec::new());
        // The file's rows may be larger than ours: by their state, or as floats.
        let stored = self
            .header
            .as_ref()
            .map_or(RowFormat { encoding: Encoding::F32, ..format }, |header| header.contents.format(table));
        let each = part_rows(format).min(part_rows(stored));
        for first in (0..count).step_by(each) {
            let mut ids: Vec<_> = (first..count.min(first + each as u64)).collect();
            rows.clear();
            rows.resize(ids.len() * format.packed_pitch(), 0);
            fill(&mut ids, &mut rows)?;
            visit(&ids, &rows)?;
        }
        Ok(())
    }

    fn check(&self, name: &str, cursor: &Cursor) -> Result<()> {
        if self.checksums.as_ref().is_none_or(|checksums| checksums.get(name) == Some(&cursor.checksum())) {
            return Ok(());
        }
        Err(damaged(format_args!("the checksum of `{name}` is wrong")))
    }
}
