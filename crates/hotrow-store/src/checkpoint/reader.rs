//! Reads saved tables as the caller's tables take them, and checks their rows.

use std::path::Path;

use hotrow_backend::{Key, Result, RowFormat, error, host};
use rayon::prelude::*;

use super::{
    Fitting, Named, Saved, SavedKeys, Scalars, fitting::Fitted, foreign, holder::Batch, piece_rows, tensors::TensorFile,
};
use crate::{
    Contents,
    conversion::{Converter, TASK_ROWS},
};

/// Saved tables that fit the caller's. Each method takes a table's position in [`Self::contents`].
pub struct Reader<'a> {
    saved: Saved<'a>,
    fitted: Fitted,
}

impl<'a> Reader<'a> {
    /// Opens a checkpoint, a store, a PyTorch state or plain weights for the tables of `ours`.
    pub fn open(path: &Path, ours: &Contents, fitting: &Fitting) -> Result<Self> {
        Self::new(Saved::open_or(path, |file| foreign::open(file, ours, fitting))?, ours, fitting)
    }

    /// Opens a PyTorch state in memory for the tables of `ours`.
    pub fn in_memory(scalars: Scalars, tensors: &[Named<&'a [u8]>], ours: &Contents) -> Result<Self> {
        if !(0.0..=f32::MAX).contains(&(scalars.learning_rate as f32)) {
            return Err(error!(InvalidInput, "its learning rate is {}", scalars.learning_rate));
        }
        let file = foreign::of_state(TensorFile::in_memory(tensors)?, scalars, ours)?;
        Self::new(Saved::of_file(file), ours, &Fitting::default())
    }

    /// Reads `saved`, which must not be changes, for the tables of `ours`.
    pub fn new(saved: Saved<'a>, ours: &Contents, fitting: &Fitting) -> Result<Self> {
        if saved.follows.is_some() {
            return Err(error!(
                InvalidInput,
                "it is a change file; start from its checkpoint, and give it to `load_changes`, or to `--changes`"
            ));
        }
        Ok(Self { fitted: fitting.fit(&saved, ours)?, saved })
    }

    /// Reads the changes in `saved` for the weights of `ours`, which were loaded with `fitting`.
    pub fn of_changes(saved: Saved<'a>, ours: &Contents, fitting: &Fitting) -> Result<Self> {
        if saved.follows.is_none() {
            return Err(error!(InvalidInput, "it is a checkpoint or a store, and no change file"));
        }
        let fitting = Fitting { skips_extra_tables: true, ..fitting.clone() };
        Ok(Self { fitted: fitting.fit(&saved, &ours.for_serving(None)?)?, saved })
    }

    /// Reads all of `saved` as it is.
    pub fn of_all(saved: Saved<'a>) -> Result<Self> {
        Ok(Self { fitted: Fitting::default().fit(&saved, saved.contents())?, saved })
    }

    /// What it reads.
    pub fn saved(&self) -> &Saved<'a> {
        &self.saved
    }

    /// Those of the caller's tables that it has, with the seed, steps and learning rates that they are to have.
    pub fn contents(&self) -> &Contents {
        &self.fitted.ours
    }

    /// Whether it lists a table's rows by id.
    pub fn is_listed(&self, table: usize) -> bool {
        self.saved.holder.is_listed(self.fitted.sources[table])
    }

    /// The id from which on a table's rows may be missing, and so have their initial values.
    pub fn first_gap(&self, table: usize) -> u64 {
        if self.is_listed(table) { 0 } else { self.saved.contents().tables[self.fitted.sources[table]].rows }
    }

    /// See [`Saved::count`].
    pub fn count(&self, table: usize) -> Result<u64> {
        self.saved.count(self.fitted.sources[table])
    }

    /// Reads and checks the keys of a keyed table.
    pub fn read_keys(&self, table: usize) -> Result<SavedKeys> {
        let source = self.fitted.sources[table];
        let keys = self.saved.holder.keys(source)?;
        keys.check(&self.saved.contents().tables[source].name).map(|()| keys)
    }

    /// Reads and checks the keys that a change file removes from a table.
    pub fn read_removed(&self, table: usize) -> Result<Vec<Key>> {
        let is_keyed = self.contents().tables[table].is_keyed();
        if is_keyed { self.saved.holder.removed(self.fitted.sources[table]) } else { Ok(Vec::new()) }
    }

    /// Passes `visit` the ids and packed rows that it has of a table, a piece at a time and in ascending order as `i64`.
    /// Checksums are compared at the end, so the rows can be trusted only if this succeeds.
    pub fn read(&self, table: usize, mut visit: impl FnMut(&[Key], &[u32]) -> Result<()>) -> Result<()> {
        let (source, format) = (self.fitted.sources[table], self.contents().format(table));
        let stored = self.saved.contents().format(source);
        let given = if self.fitted.takes_state { stored } else { stored.without_state() };
        let (mut next, most) = (self.saved.holder.rows(source, given)?, piece_rows(format).min(piece_rows(stored)));
        let (mut batch, mut converted) = (Batch::default(), Vec::new());
        loop {
            next(&mut batch, most)?;
            if batch.ids.is_empty() {
                return Ok(());
            }
            self.check_values(table, given, &batch)?;
            if given != format {
                converted.clear();
                converted.resize(batch.ids.len() * format.packed_pitch(), 0);
                self.convert(table, &batch, given, &mut converted)?;
            }
            visit(&batch.ids, if given == format { &batch.words } else { &converted })?;
        }
    }

    /// Gives rows of another format the table's precision, and its state if they have that.
    fn convert(&self, table: usize, given: &Batch, from: RowFormat, rows: &mut [u32]) -> Result<()> {
        let (to, name) = (self.contents().format(table), &self.contents().tables[table].name);
        let rows = given.words.par_chunks(from.packed_pitch()).zip(rows.par_chunks_mut(to.packed_pitch()));
        let refused = rows.zip(&given.ids).with_min_len(TASK_ROWS).map_init(
            || Converter::new(from.encoding, to),
            |converter, ((given, row), id)| {
                let ((weights, state), state_words) = (row.split_at_mut(to.words() as usize), from.state as usize);
                state[..state_words].copy_from_slice(&given[from.words() as usize..][..state_words]);
                converter.convert(given, weights).err().map(|why| (id.0.cast_signed(), why))
            },
        );
        host::threads()?.install(|| refused.find_map_first(|refusal| refusal))?.map_or(Ok(()), |(id, why)| {
            Err(error!(InvalidInput, "row {id} of table {name:?} is {why} {:?}", to.encoding))
        })
    }

    /// Refuses a row that is not finite, or has a negative second moment.
    fn check_values(&self, table: usize, format: RowFormat, batch: &Batch) -> Result<()> {
        let (name, optimizer) = (&self.contents().tables[table].name, self.contents().optimizer);
        let moments = optimizer.filter(|_| format.state > 0).map(|optimizer| optimizer.moments(format.width as usize));
        let squares = moments.map_or(0..0, |[_, second]| second);
        for (id, row) in batch.ids.iter().map(|id| id.0.cast_signed()).zip(batch.words.chunks(format.packed_pitch())) {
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
}
