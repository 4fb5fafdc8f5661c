//! Reads tables' rows from a checkpoint, a PyTorch `state_dict` or plain weights, and checks them.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    path::Path,
};

use bytemuck::cast_slice_mut;
use hotrow_backend::{Encoding, Key, Result, RowFormat, error, host};
use rayon::prelude::*;
use safetensors::Dtype;

use super::{
    CHECKSUMS, Column, HEADER, KIND, NEWEST_VERSION, Named, columns, ids_name, piece_rows,
    plain::{self, PlainWeights},
    state::{self, Scalars},
    tensors::{Cursor, TensorFile},
};
use crate::{
    Contents,
    conversion::{Converter, TASK_ROWS},
    files::{check_version, damaged},
};

/// A checkpoint, a PyTorch state or plain weights, whose layout fits some tables. Its rows are checked as they are
/// read.
pub struct Reader<'a> {
    pub(super) file: TensorFile<'a>,
    /// The tables, with the seed, steps and learning rates that they are to have.
    ours: Contents,
    kind: Kind,
}

enum Kind {
    /// Weights alone, with the name of each table's tensor.
    Plain(Vec<String>),
    /// A checkpoint or a PyTorch state, which also has a seed, steps and any optimizer state.
    Whole {
        /// The description of the tables that it holds.
        stored: Contents,
        /// Each tensor's checksum, by name. A PyTorch state has none.
        checksums: Option<Checksums>,
        /// Version 1 allowed NaN and infinity in tables, and such a file must still load.
        is_version_1: bool,
    },
}

type Checksums = BTreeMap<String, u32>;

/// A checkpoint's description of its tables, its checksums, and whether it is of version 1. Nothing for another file.
fn header_of(file: &TensorFile<'_>) -> Result<Option<(Contents, Checksums, bool)>> {
    let Some(version) = file.text(KIND) else { return Ok(None) };
    let is_version_1 = check_version(version, NEWEST_VERSION)? == 1;
    let mut names = file.metadata.offset_keys();
    names.sort_unstable();
    let mut checksums = vec![0; names.len()];
    let cursor = file.cursor(CHECKSUMS, Dtype::I32, &[names.len()]);
    cursor.map_err(damaged)?.read(file, cast_slice_mut(&mut checksums))?;
    let checksums: Checksums = names.into_iter().zip(checksums).collect();
    if checksums[CHECKSUMS] != file.header_checksum {
        return Err(damaged("the checksum of its header is wrong"));
    }
    let stored = serde_json::from_str(file.text(HEADER).unwrap_or_default()).map_err(damaged)?;
    Ok(Some((stored, checksums, is_version_1)))
}

impl<'a> Reader<'a> {
    /// Opens the file at `path` for the tables of `ours`.
    pub fn open(path: &Path, ours: Contents) -> Result<Self> {
        let file = TensorFile::open(path)?;
        let Some((stored, checksums, is_version_1)) = header_of(&file)? else {
            return Self::without_header(file, ours);
        };
        Self::checked(file, stored, Some(checksums), is_version_1, ours)
    }

    /// Opens the checkpoint at `path` for its own tables, with their weights alone, and in `precision` if that is given.
    pub fn open_for_serving(path: &Path, precision: Option<Encoding>) -> Result<Self> {
        let file = TensorFile::open(path)?;
        let (stored, checksums, is_version_1) = header_of(&file)?.ok_or_else(|| {
            let advice = "fill tables from it, and serve what their `save` writes (`save_checkpoint` in Python)";
            error!(
                InvalidInput,
                "it is a safetensors file that does not describe its tables, and no checkpoint; {advice}"
            )
        })?;
        stored.check_tables(&stored, |_| false)?;
        let mut reader = Self {
            file,
            ours: stored.for_serving(precision)?,
            kind: Kind::Whole { stored, checksums: Some(checksums), is_version_1 },
        };
        for table in 0..reader.ours.tables.len() {
            if reader.listed(table).is_none() {
                reader.ours.tables[table].copied_from = None;
            }
        }
        Ok(reader)
    }

    /// A hash of all that a checkpoint holds, from its checksums.
    pub fn digest(&self) -> u64 {
        let Kind::Whole { checksums, .. } = &self.kind else { return 0 };
        BuildHasherDefault::<DefaultHasher>::default().hash_one(checksums)
    }

    /// Opens a PyTorch state in memory for the tables of `ours`.
    pub fn in_memory(scalars: Scalars, tensors: &[Named<&'a [u8]>], ours: Contents) -> Result<Self> {
        if !(0.0..=f32::MAX).contains(&(scalars.learning_rate as f32)) {
            return Err(error!(InvalidInput, "its learning rate is {}", scalars.learning_rate));
        }
        Self::of_state(TensorFile::in_memory(tensors)?, scalars, ours)
    }

    fn without_header(mut file: TensorFile<'a>, ours: Contents) -> Result<Self> {
        // This is a checkpoint that lost its metadata. Read as plain weights, it would silently lose its state too.
        if file.info(CHECKSUMS).is_some() {
            return Err(damaged(format_args!("it has `{CHECKSUMS}`, but its metadata has no `{KIND}`")));
        }
        let names = plain::find_tensors(&file, &ours)?;
        if let Some(prefix) = state::prefix_of(&file, &names[0], &ours.tables[0].name) {
            file.prefix = prefix.into();
            // Tables with no optimizer read a dense state as plain weights, which may then be of another precision.
            if ours.optimizer.is_some() || (0..names.len()).any(|table| file.info(&ids_name(&ours, table)).is_some()) {
                return Scalars::read(&file, &ours).and_then(|scalars| Self::of_state(file, scalars, ours));
            }
            file.prefix.clear();
        }
        names
            .iter()
            .zip(&ours.tables)
            .try_for_each(|(name, table)| PlainWeights::open(&file, name, table).map(drop))?;
        Ok(Self { file, ours: Contents { steps: 0, ..ours }, kind: Kind::Plain(names) })
    }

    fn of_state(file: TensorFile<'a>, scalars: Scalars, ours: Contents) -> Result<Self> {
        let stored = scalars.header(&file, &ours)?;
        Self::checked(file, stored, None, scalars.built_learning_rate.is_none(), ours)
    }

    fn checked(
        file: TensorFile<'a>,
        stored: Contents,
        checksums: Option<Checksums>,
        is_version_1: bool,
        mut ours: Contents,
    ) -> Result<Self> {
        stored.check_tables(&ours, |_| false)?;
        // If either side has no optimizer, no state is loaded, so none can be misread.
        if stored.optimizer.is_some() && ours.optimizer.is_some() {
            stored.check_optimizer(&ours)?;
        }
        // Adam's bias correction assumes that the moments have had `steps` steps, so fresh moments start from 0.
        ours.steps = if stored.optimizer.is_none() && ours.optimizer.is_some() { 0 } else { stored.steps };
        ours.seed = stored.seed;
        ours.resume_rates(&stored);
        let has_unwritten_rows =
            |&table: &usize| !ours.tables[table].is_keyed() && file.info(&ids_name(&ours, table)).is_some();
        for table in Vec::from_iter((0..stored.tables.len()).filter(has_unwritten_rows)) {
            let (theirs, own) = (&stored.tables[table], &mut ours.tables[table]);
            theirs.check_initial_bound(own)?;
            if theirs.copied_from.is_some() && ours.optimizer.is_some() {
                return Err(error!(
                    InvalidInput,
                    "its table {:?} is a copy for serving, and cannot be trained", own.name
                ));
            }
            own.copied_from = theirs.copied_from.clone();
        }
        Ok(Self { file, ours, kind: Kind::Whole { stored, checksums, is_version_1 } })
    }

    /// The tables that it was opened for, with the seed, steps and learning rates that they are to have.
    pub fn contents(&self) -> &Contents {
        &self.ours
    }

    /// How many of a table's rows the file holds, if it lists them by id. The other rows have their initial values.
    pub fn listed(&self, table: usize) -> Option<u64> {
        let name = ids_name(&self.ours, table);
        (self.file.info(&name).is_some() && matches!(self.kind, Kind::Whole { .. }))
            .then(|| self.length_of(&name) as u64)
    }

    /// A tensor's first dimension, or 0 if it has none or is missing.
    pub(super) fn length_of(&self, name: &str) -> usize {
        self.file.info(name).and_then(|tensor| tensor.shape.first().copied()).unwrap_or(0)
    }

    /// Checks the checksum of a tensor that `cursor` has read to its end, if the file has checksums.
    pub(super) fn check_sum(&self, name: &str, cursor: &Cursor) -> Result<()> {
        match &self.kind {
            Kind::Whole { checksums: Some(checksums), .. } if checksums.get(name) != Some(&cursor.checksum()) => {
                Err(damaged(format_args!("the checksum of `{name}` is wrong")))
            }
            Kind::Whole { .. } | Kind::Plain(_) => Ok(()),
        }
    }

    /// Passes `visit` the ids and packed rows that the file has of a table, a piece at a time. Checksums are compared
    /// at the end, so the rows can be trusted only if this succeeds.
    pub fn read(&self, table: usize, visit: impl FnMut(&[Key], &[u32]) -> Result<()>) -> Result<()> {
        let (format, layout, listed) = (self.ours.format(table), &self.ours.tables[table], self.listed(table));
        let (stored, is_version_1) = match &self.kind {
            Kind::Whole { stored, is_version_1, .. } => (stored, *is_version_1),
            Kind::Plain(names) => {
                let mut weights = PlainWeights::open(&self.file, &names[table], layout)?;
                return self.pieces(table, layout.rows, visit, |ids, rows| {
                    weights
                        .read(&self.file, ids, rows, format)
                        .and_then(|()| self.check_values(table, format, ids, rows))
                });
            }
        };
        let (count, ids_name) = (listed.unwrap_or(layout.rows), ids_name(stored, table));
        let mut listed_ids =
            listed.map(|count| self.file.cursor(&ids_name, Dtype::I64, &[count as usize])).transpose()?;
        let start = |column: Column| Ok((self.file.cursor(&column.name, column.dtype, &column.shape(count))?, column));
        let mut columns = columns(stored, table).into_iter().map(start).collect::<Result<Vec<_>>>()?;
        let (mut piece, mut last_id, mut repaired) = (Vec::new(), None, 0);
        let format = RowFormat { encoding: stored.tables[table].precision, ..format };
        let mut read_stored = |ids: &mut [Key], rows: &mut [u32]| {
            if let Some(cursor) = &mut listed_ids {
                cursor.read(&self.file, cast_slice_mut(ids))?;
                for &Key(id) in &*ids {
                    let (is_inside, id) = (layout.is_keyed() || id < layout.rows, id.cast_signed());
                    if !is_inside || last_id.replace(id) >= Some(id) {
                        return Err(damaged(format_args!("`{ids_name}` has {id}, out of order or outside its table")));
                    }
                }
            }
            for (cursor, Column { bytes, .. }) in &mut columns {
                piece.resize(ids.len() * bytes.len(), 0);
                cursor.read(&self.file, &mut piece)?;
                // Tables with no optimizer take no moments.
                let rows =
                    cast_slice_mut(rows).chunks_mut(4 * format.packed_pitch()).filter(|_| bytes.end <= format.bytes());
                rows.zip(piece.chunks(bytes.len())).for_each(|(row, given)| row[bytes.clone()].copy_from_slice(given));
            }
            for row in rows.chunks_mut(format.packed_pitch()).filter(|row| is_version_1 && !format.is_finite(row)) {
                format.make_finite(row);
                repaired += 1;
            }
            self.check_values(table, format, ids, rows)
        };
        let mut unconverted = Vec::new();
        self.pieces(table, count, visit, |ids, rows| {
            if format.encoding == layout.precision {
                return read_stored(ids, rows);
            }
            unconverted.clear();
            unconverted.resize(ids.len() * format.packed_pitch(), 0);
            read_stored(ids, &mut unconverted).and_then(|()| self.convert(table, ids, (&unconverted, format), rows))
        })?;
        let named = listed_ids.iter().map(|cursor| (cursor, &ids_name));
        named
            .chain(columns.iter().map(|(cursor, column)| (cursor, &column.name)))
            .try_for_each(|(cursor, name)| self.check_sum(name, cursor))?;
        if repaired > 0 {
            let name = &layout.name;
            tracing::warn!(
                "{repaired} rows of table {name:?} were not finite: NaN loads as 0, and infinity as the largest float"
            );
        }
        Ok(())
    }

    /// Gives rows of another format the table's precision.
    fn convert(&self, table: usize, ids: &[Key], (given, from): (&[u32], RowFormat), rows: &mut [u32]) -> Result<()> {
        let (to, name) = (self.ours.format(table), &self.ours.tables[table].name);
        let rows = given.par_chunks(from.packed_pitch()).zip(rows.par_chunks_mut(to.packed_pitch())).zip(ids);
        let refused = rows.with_min_len(TASK_ROWS).map_init(
            || Converter::new(from.encoding, to),
            |converter, ((given, row), id)| converter.convert(given, row).err().map(|why| (id.0.cast_signed(), why)),
        );
        host::threads()?.install(|| refused.find_map_first(|refusal| refusal))?.map_or(Ok(()), |(id, why)| {
            Err(error!(InvalidInput, "row {id} of table {name:?} is {why} {:?}", to.encoding))
        })
    }

    /// Refuses a row that is not finite, or has a negative second moment.
    fn check_values(&self, table: usize, format: RowFormat, ids: &[Key], rows: &[u32]) -> Result<()> {
        let name = &self.ours.tables[table].name;
        let squares = self.ours.optimizer.map_or(0..0, |optimizer| optimizer.moments(format.width as usize)[1].clone());
        for (id, row) in ids.iter().map(|id| id.0.cast_signed()).zip(rows.chunks(format.packed_pitch())) {
            let squares = &row[format.words() as usize..][squares.clone()];
            if !format.is_finite(row) || squares.iter().fold(false, |any, &bits| any | (f32::from_bits(bits) < 0.0)) {
                return Err(error!(
                    InvalidInput,
                    "row {id} of table {name:?} is not finite, or has a negative second moment"
                ));
            }
        }
        Ok(())
    }

    /// Has `fill` make `count` rows a piece at a time, and passes each piece to `visit`. `fill` is given zeroed rows,
    /// and ids that count up from 0, which it may overwrite.
    fn pieces(
        &self,
        table: usize,
        count: u64,
        mut visit: impl FnMut(&[Key], &[u32]) -> Result<()>,
        mut fill: impl FnMut(&mut [Key], &mut [u32]) -> Result<()>,
    ) -> Result<()> {
        let (format, mut rows) = (self.ours.format(table), Vec::new());
        // The file's rows may be larger than the table's, if they have optimizer state or a wider precision.
        let stored = match &self.kind {
            Kind::Plain(_) => RowFormat { encoding: Encoding::F32, ..format },
            Kind::Whole { stored, .. } => stored.format(table),
        };
        let each = piece_rows(format).min(piece_rows(stored));
        for first in (0..count).step_by(each) {
            let mut ids: Vec<_> = (first..count.min(first + each as u64)).map(Key).collect();
            rows.clear();
            rows.resize(ids.len() * format.packed_pitch(), 0);
            let filled = fill(&mut ids, &mut rows);
            self.file.check_unchanged().and(filled)?;
            visit(&ids, &rows)?;
        }
        Ok(())
    }
}
