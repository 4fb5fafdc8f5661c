//! The facade's calls between steps: reading and writing rows, checkpoints and the store. `io/` carries them out.

use std::{ops::RangeInclusive, path::Path};

use super::{LoadOptions, Moment, RowLayout, Tables};
use crate::{
    Result,
    fault::complain,
    io::{Io, Saving, Version},
};

impl Tables {
    /// Waits, and returns the keys that have a row in a [keyed table](crate::Table::keyed), in ascending order.
    ///
    /// # Errors
    /// If there is no such keyed table, there has been a [bad batch](crate#bad-input), or the device has failed.
    pub fn keys(&mut self, table: &str) -> Result<Vec<i64>> {
        self.io().keys(table)
    }

    /// Waits, and returns the newest weights of the rows of `table` that have these ids, row after row.
    /// It leaves the cache as it is. A key that has no row reads zeros, here and in the other calls that read rows.
    ///
    /// # Errors
    /// If there is no such table or id, there has been a [bad batch](crate#bad-input), or the device has failed.
    pub fn read_rows(&mut self, table: &str, ids: impl IntoIterator<Item = u64>) -> Result<Vec<f32>> {
        self.io().read_rows(table, ids, Version::Newest)
    }

    /// Waits, and replaces the weights of the rows of `table` that have these ids, with the nearest that its precision
    /// can hold. Their optimizer state stays. If an id comes twice, its last weights count. Batches that are already
    /// prefetched see the new weights. In a keyed table the keys count as just trained, and one that has no row gets one
    /// at once, with zero state.
    ///
    /// # Errors
    /// If there is no such table or id, `weights` is not one row for each id, or a row is not finite or is
    /// out of the precision's range. If the keys are more than `max_keys`, or there is no room for them. No row has then changed. If it is interrupted, or the store fails, it may stop
    /// part way: [`Self::close`] then commits nothing until it is repeated.
    pub fn write_rows(&mut self, table: &str, ids: impl IntoIterator<Item = u64>, weights: &[f32]) -> Result<()> {
        self.io().write_rows(table, ids, weights)
    }

    /// Waits, and returns the newest weights of the rows of `table` that have these ids as they are stored, in a
    /// [`RowLayout`]. A number for `layout` is FBGEMM's `row_alignment`.
    ///
    /// # Errors
    /// If the layout's alignment is not from 1 to 4096, and as for [`Self::read_rows`].
    pub fn export_rows(
        &mut self,
        table: &str,
        ids: impl IntoIterator<Item = u64>,
        layout: impl Into<RowLayout>,
    ) -> Result<Vec<u8>> {
        self.io().export_rows(table, ids, layout.into())
    }

    /// Waits, and replaces weights as [`Self::write_rows`] does, but from a [`RowLayout`], and with no rounding.
    ///
    /// # Errors
    /// If there is no such table or id, the layout's alignment is not from 1 to 4096, `bytes` is not one row for each id, or
    /// a weight, scale or bias is not finite.
    pub fn import_rows(
        &mut self,
        table: &str,
        ids: impl IntoIterator<Item = u64>,
        bytes: &[u8],
        layout: impl Into<RowLayout>,
    ) -> Result<()> {
        self.io().import_rows(table, ids, bytes, layout.into())
    }

    /// Replaces all the weights of `table` with those of `source_table` in `source`, a part at a time. The two may
    /// differ in precision, placement and device, so this quantizes a trained table for serving. From a disk table
    /// to a quantized disk table with no [`crate::Prefetched`] alive, it takes time and space for the written rows alone.
    /// Otherwise it visits every row that the tables declare. A keyed table takes the keys of a keyed source in place of its
    /// own, all as just trained.
    ///
    /// # Errors
    /// If either has no such table, their rows or widths differ, or this one's precision cannot hold a row. No row has
    /// then changed. Also after a [bad batch](crate#bad-input).
    pub fn copy_table(&mut self, table: &str, source: &mut Self, source_table: &str) -> Result<()> {
        self.io().copy_table(table, &mut source.io(), source_table)
    }

    /// Waits, and returns one moment of the newest optimizer state of the rows of `table` that have these ids, row
    /// after row. It leaves the cache as it is.
    ///
    /// # Errors
    /// If there is no such table, id or moment, there has been a [bad batch](crate#bad-input), or the device has failed.
    pub fn read_state(&mut self, table: &str, ids: impl IntoIterator<Item = u64>, moment: Moment) -> Result<Vec<f32>> {
        self.io().read_state(table, ids, moment)
    }

    /// Waits, and replaces one moment of the optimizer state of the rows of `table` that have these ids.
    /// The weights and any other moment stay. If an id comes twice, its last values
    /// count. Batches that are already prefetched see the new state.
    ///
    /// # Errors
    /// If there is no such table, id, key or moment, or `values` has the wrong length. If a value is not finite, or a second
    /// moment is negative. It may stop part way, as [`Self::write_rows`] may.
    pub fn write_state(
        &mut self,
        table: &str,
        ids: impl IntoIterator<Item = u64>,
        moment: Moment,
        values: &[f32],
    ) -> Result<()> {
        self.io().write_state(table, ids, moment, values)
    }

    /// Waits, and sets all the optimizer state of the rows of `table` that have these ids to zero, as for rows that
    /// are given to new ids.
    /// Their weights stay.
    ///
    /// # Errors
    /// If there is no optimizer, or no such table, id or key.
    pub fn reset_state(&mut self, table: &str, ids: impl IntoIterator<Item = u64>) -> Result<()> {
        self.io().reset_state(table, ids)
    }

    /// Waits, and writes a checkpoint: a safetensors file with the newest weights and optimizer state of every table,
    /// the step counter, the learning rates and the seed. Of a disk table it has only the rows that were ever written.
    /// It replaces the file at `path` atomically and durably. It is no flush: the store stays at its last one.
    ///
    /// # Errors
    /// If the file cannot be written, or a row cannot be read from the store. The path then has the earlier file, or else the
    /// whole new one. Also after a [bad batch](crate#bad-input); the checkpoint is complete even if it returns bad input.
    pub fn save(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.io().save(path.as_ref(), Saving { with_state: true, is_private: false })
    }

    /// Waits, and writes a change file: the weights of the rows that have been trained or written, and the keys that have
    /// gone, since the last checkpoint or change file that the tables saved or loaded. It has no optimizer state. It replaces
    /// the file at `path` atomically and durably. A server needs every file in turn, so give each a new name.
    ///
    /// ```
    /// use hotrow::{Device, Reader, Request, Table, Tables};
    ///
    /// let (device, folder) = (Device::best()?, tempfile::tempdir()?);
    /// let [model, changes] = ["model", "changes-1"].map(|name| folder.path().join(name));
    /// let mut trained = Tables::builder(&device).table(Table::new("item", 100, 2)).build()?;
    /// trained.save(&model)?;
    /// let reader = Reader::open(&device, &model)?;
    ///
    /// trained.write_rows("item", [7], &[1.0, 2.0])?;
    /// trained.save_changes(&changes)?;
    /// reader.load_changes(&changes)?;
    /// assert_eq!(reader.lookup(&Request::one_hot(1, &[7]))?, [1.0, 2.0]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// If there is no such last file, the tables took it with another precision, name, size or pooling, a checkpoint is at
    /// `path`, or a write of rows has stopped part way. If the file cannot be written: the next one then
    /// has its changes too. Also after a [bad batch](crate#bad-input); the file is complete even if a batch was bad.
    pub fn save_changes(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.io().save_changes(path.as_ref())
    }

    /// Waits, and applies the change file that follows the last checkpoint or change file that the tables loaded. It takes
    /// the file's step counter too. Optimizer state stays as it is, and so does the cache. The changed rows take host memory
    /// until it returns.
    ///
    /// # Errors
    /// If the tables have been trained or written since their last file. If this one is damaged, is not the next of its run, or
    /// does not fit the tables, or there is no room. Nothing has then changed. If the device or the store fails part way, the
    /// tables refuse other work until a load or a revert succeeds.
    pub fn load_changes(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.io().load_changes(path.as_ref())
    }

    /// Waits, and replaces every row with a checkpoint's, whatever backend and placements it came from. The step
    /// counter and the seed come from the checkpoint too. So does each learning rate, unless the table is built with
    /// another rate than it was when it was saved. Tables with no optimizer take the weights alone. A table may
    /// have another precision than the file's, and more rows, which get their initial values. It is a change like any other:
    /// the next flush commits it, and until then [`Self::revert`] undoes it.
    ///
    /// A safetensors file of the Python package's `state_dict` loads in the same way.
    /// Any other safetensors file gives weights alone, with zero state and steps. Each table takes the float tensor
    /// `NAME.weight` or `NAME`, or else the only one that ends in `.NAME.weight`, and rounds it to its precision.
    /// A lone table also takes `weight`.
    ///
    /// # Errors
    /// If a [`crate::Prefetched`] is alive, or the store cannot be written. If the file cannot be read, is damaged or
    /// from a newer release, has other tables or another kind of optimizer, or has a value that is not finite. The error
    /// lists every mismatch. Nothing
    /// has then changed, unless the file changes meanwhile or the call is interrupted. The tables then refuse other
    /// work until a load or a revert succeeds.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.load_with(path, &LoadOptions::default())
    }

    /// [`Self::load`], for a file with more tables, fewer, other names or another optimizer.
    ///
    /// # Errors
    /// As for [`Self::load`].
    pub fn load_with(&mut self, path: impl AsRef<Path>, options: &LoadOptions) -> Result<()> {
        self.io().load(path.as_ref(), &options.0)
    }

    /// Waits for all queued work, then writes every changed row that is on the device back to its table, pinned rows
    /// included. The rows stay cached.
    ///
    /// With a [store](crate::TablesBuilder::store), it then commits the rows of all tables that have changed, the step
    /// counter and the learning rates. They are durable when it returns: after a crash the store reopens as this flush
    /// left it, or as a later one did, and never as a mixture.
    ///
    /// # Errors
    /// If the store cannot be written. It still holds the last flush and the tables their newest rows, so this can be
    /// called again once there is room. Also after a [bad batch](crate#bad-input); the flush is complete even if a batch was bad.
    pub fn flush(&mut self) -> Result<()> {
        self.io().flush()
    }

    /// Flushes if there is a store and anything has changed, and then frees the store for others. The tables take no
    /// more work. Closing them again does nothing.
    ///
    /// # Errors
    /// As for [`Self::flush`], or if a write of rows has stopped part way. The tables then stay open, unless the error is
    /// only that of a bad batch.
    pub fn close(&mut self) -> Result<()> {
        self.io().close()
    }

    /// Closes the tables with no flush. The store stays at its last one.
    pub fn discard(&mut self) {
        self.pipeline.close();
    }

    /// Waits, and goes back to the last flush: the rows, their state, the step counter, the learning rates and the
    /// seed. Tables that have never had one go back to how they were built.
    ///
    /// # Errors
    /// If there is no store, a [`crate::Prefetched`] is alive, keyed tables have a pending gradient, or the store cannot be
    /// read. If that stops it part way,
    /// the tables refuse other work until a revert or a load succeeds.
    pub fn revert(&mut self) -> Result<()> {
        self.io().revert()
    }

    /// Whether there is a store, and a flush would commit anything to it.
    pub fn needs_flush(&self) -> bool {
        self.pipeline.store().is_some_and(|store| store.needs_flush)
    }

    /// Waits, sends the changed rows home, and leaves the device's cache empty. This changes speed and nothing else.
    ///
    /// # Errors
    /// If a [`crate::Prefetched`] is alive, or the store cannot be written.
    pub fn empty_caches(&mut self) -> Result<()> {
        self.io().empty_caches()
    }

    /// Waits, reads all that the store has of `table`, and returns the ids whose rows were in damaged blocks, in order.
    /// Reading such a row fails, and so does a save, until it is written again with [`Self::write_rows`], which
    /// leaves it zero state, or put back with [`Self::reset_lost_rows`].
    ///
    /// Where the written ids lie far apart, a range also has the unwritten ones between them. A device or host table
    /// that is open has lost nothing: the next flush writes its rows again. A keyed table has a range for each key.
    ///
    /// # Errors
    /// If there is no such table, or the store cannot be read, or a damaged file cannot be written anew.
    pub fn lost_rows(&mut self, table: &str) -> Result<Vec<RangeInclusive<u64>>> {
        self.io().lost_rows(table)
    }

    /// Gives the [lost rows](Self::lost_rows) of `table` their initial values and zero state, as if they had never been
    /// written. A keyed table loses their keys. The next flush commits that.
    ///
    /// # Errors
    /// As for [`Self::lost_rows`], or if there are some and a [`crate::Prefetched`] is alive.
    pub fn reset_lost_rows(&mut self, table: &str) -> Result<()> {
        self.io().reset_lost_rows(table)
    }

    /// Has long calls stop with [`crate::ErrorKind::Interrupted`] between two parts, if `is_asked` returns true.
    /// The long calls are the reads and writes of rows or state, [`Self::save`], [`Self::load`], [`Self::flush`] and
    /// [`Self::revert`]. The store stays at its last flush.
    pub fn interrupt_when(&mut self, is_asked: impl Fn() -> bool + Send + Sync + 'static) {
        self.long_calls.interrupt_when(is_asked);
    }

    pub(crate) fn io(&mut self) -> Io<'_> {
        let Self { catalog, pipeline, settings, long_calls, .. } = self;
        Io { catalog, pipeline, settings, long_calls }
    }
}

impl Drop for Tables {
    fn drop(&mut self) {
        // A panic may have come half way through changes that the program meant to be committed together.
        if self.pipeline.store().is_some()
            && !std::thread::panicking()
            && let Err(error) = self.close()
        {
            let outcome =
                if self.pipeline.store().is_some() { "were not flushed" } else { "had an error that nobody has read" };
            complain(format_args!("tables that were dropped {outcome}: {error}"));
        }
    }
}
