//! Saving all the tables to one file, and loading them from one.

use std::path::Path;

use hotrow_backend::Key;
use hotrow_store::{
    Contents, TableLayout,
    checkpoint::{Fitting, Listing, Reader, Sequence, Sink, Writer},
};

use super::{Io, current_contents, keyed_checkpoint::KeyedLoad, whole_tables::each_unwritten_piece};
use crate::{ErrorKind, Result, error};

/// What a checkpoint is to be.
#[derive(Clone, Copy)]
pub struct Saving {
    /// Without it, the file is as if the tables had no optimizer.
    pub with_state: bool,
    /// Whether it only carries the rows to other tables. No server sees it, so no change file may follow it.
    pub is_private: bool,
}

impl Io<'_> {
    pub fn save(&mut self, path: &Path, saving: Saving) -> Result<()> {
        let saved = self.logged(format!("saving {}", path.display()), |io| io.write_checkpoint(path, saving));
        saved.map_err(|error| error.during(format_args!("cannot save to {}", path.display())))?;
        self.pipeline.wait()
    }

    pub fn load(&mut self, path: &Path, fitting: &Fitting) -> Result<()> {
        let loaded = self.logged(format!("loading {}", path.display()), |io| {
            io.pipeline.check_none_alive()?;
            let all = io.settings.contents(io.catalog);
            let reader = Reader::open(path, &all, fitting)?;
            let given = reader.contents();
            io.long_calls.expect(2 * reader.saved().bytes);
            if given.tables.len() == all.tables.len() {
                io.replace_with(&reader, fitting)?;
            } else {
                let rate_of = |(table, &own): (&TableLayout, _)| {
                    given.find_table(&table.name).map_or(own, |position| given.learning_rates[position])
                };
                io.load_some(&reader, all.tables.iter().zip(&all.learning_rates).map(rate_of).collect())?;
            }
            Ok(reader.saved().bytes)
        });
        loaded.map_err(|error| error.during(format_args!("cannot load {}", path.display())))
    }

    /// Returns the bytes of the file.
    fn write_checkpoint(&mut self, path: &Path, Saving { with_state, is_private }: Saving) -> Result<u64> {
        let (level, long_calls) = (self.level_position(), self.long_calls.clone());
        let (_, writer) = self.write_into(with_state, |contents, listed| {
            let contents = Contents { is_converted: is_private, ..contents.clone() };
            let writer = Writer::create(path, &contents, listed, level.map_or(Sequence::Starts, Sequence::Repeats))?;
            long_calls.expect(writer.bytes_left());
            Ok(writer)
        })?;
        let position = writer.finish()?;
        if level.is_none() && !is_private {
            self.track_from(Some(position), Fitting::default(), false, None);
        }
        Ok(path.metadata().map_or(0, |file| file.len()))
    }

    /// Writes all the rows into the sink that `start` makes. `start` is told, for each disk table, how many rows were
    /// ever written, since only those are saved, and for each keyed table how many keys it has.
    pub fn write_into<S: Sink>(
        &mut self,
        with_state: bool,
        start: impl FnOnce(&Contents, &[Listing]) -> Result<S>,
    ) -> Result<(Contents, S)> {
        self.pipeline.settle()?;
        if self.catalog.has_disk_tables() {
            self.drain_to_store()?;
        }
        let contents = current_contents(self.catalog, self.pipeline, self.settings)?;
        let keys = self.key_lists()?;
        let listing = |(number, table): (usize, &TableLayout)| match self.home_store(&table.name) {
            Some(store) => store.count_written(number, || self.long_calls.check_interrupt()).map(Listing::Written),
            None if table.is_keyed() => self.catalog.keyed_number_of(&table.name).map(|table| keys.listing(table)),
            None => Ok(Listing::Whole),
        };
        let listed = contents.tables.iter().enumerate().map(listing).collect::<Result<Vec<_>>>()?;
        let described = if with_state { contents.clone() } else { contents.for_serving(None)? };
        let mut sink = Described { sink: start(&described, &listed)?, with_state };
        self.check_working_memory(0, false)?;
        for (number, table @ TableLayout { name, .. }) in contents.tables.iter().enumerate() {
            if table.is_keyed() {
                self.save_keyed(&mut sink, &contents, number, &keys)?;
                continue;
            }
            let mut append = |ids: Option<&[Key]>, rows: &[u32]| {
                self.long_calls.advance(rows).and_then(|()| sink.append(&contents, number, ids, rows))
            };
            match self.home_store(name) {
                Some(store) => self.read_stored(store, name, |ids, rows| append(Some(ids), rows)),
                None => self.read_table(name, |rows| append(None, rows)),
            }?;
        }
        Ok((described, sink.sink))
    }

    /// Replaces all rows and settings with those of a reader that has all the tables, and was opened with `fitting`.
    pub fn replace_with(&mut self, reader: &Reader<'_>, fitting: &Fitting) -> Result<()> {
        self.read_all(reader, fitting, true)
    }

    /// [`Self::replace_with`] for new tables, which are dropped if it fails. So it reads the file only once.
    pub fn fill_from(&mut self, reader: &Reader<'_>) -> Result<()> {
        self.read_all(reader, &Fitting::default(), false)
    }

    fn read_all(&mut self, reader: &Reader<'_>, fitting: &Fitting, checks_first: bool) -> Result<()> {
        let load_disk_tables = |io: &mut Self| {
            let calls = io.long_calls.clone();
            let names = reader.contents().tables.iter().map(|table| &table.name[..]).enumerate();
            let (on_disk, resident): (Vec<_>, Vec<_>) = names.partition(|(_, name)| io.home_store(name).is_some());
            // Device, host and keyed tables have no room for a second copy, so their rows are first read just to be checked.
            let resident: Vec<_> = resident.into_iter().map(|(number, _)| number).collect();
            let mut checked = resident.iter().filter(|_| checks_first);
            checked.try_for_each(|&number| reader.read(number, |_, rows| calls.advance(rows)))?;
            let keyed = io.prepare_keyed_load(reader, true)?;
            io.collect_marks()?;
            if let Some(store) = io.pipeline.store_mut() {
                let mut new_contents = store.begin_replace(reader.contents())?;
                for (number, name) in on_disk {
                    let is_whole = !reader.is_listed(number);
                    reader.read(number, |ids, rows| {
                        calls.advance(rows).and_then(|()| new_contents.write(name, ids, rows, is_whole))
                    })?;
                }
                new_contents.finish()?;
                store.note_replaced();
            }
            Ok((resident, keyed))
        };
        let load_others = |io: &mut Self, (resident, keyed): (Vec<usize>, KeyedLoad)| {
            let keys = keyed.count();
            resident.into_iter().try_for_each(|number| io.load_rows(reader, number, false))?;
            io.load_keyed(reader, keyed)?;
            io.settings.resume(io.catalog, io.pipeline, reader.contents())?;
            io.track_from(reader.saved().position, fitting.clone(), reader.contents().is_converted, Some(keys));
            Ok(())
        };
        if checks_first {
            return self.replace_all(load_disk_tables, load_others);
        }
        load_disk_tables(self).and_then(|prepared| load_others(self, prepared))
    }

    /// Replaces every row: runs `prepare`, empties the caches, and runs `finish`. If `prepare` fails, it must have changed
    /// nothing. If `finish` fails, the tables refuse all work but another load or revert.
    pub(super) fn replace_all<T>(
        &mut self,
        prepare: impl FnOnce(&mut Self) -> Result<T>,
        finish: impl FnOnce(&mut Self, T) -> Result<()>,
    ) -> Result<()> {
        self.pipeline.check_none_alive()?;
        self.check_working_memory(0, true)?;
        let earlier = self.pipeline.replace_half_loaded(None);
        let prepared = self
            .pipeline
            .settle()
            .and_then(|()| prepare(self))
            .inspect_err(|_| _ = self.pipeline.replace_half_loaded(earlier))?;
        self.long_calls.forget_unfinished();
        self.pipeline.forget_cached_rows()?;
        self.stop_tracking();
        let finished = finish(self, prepared).and_then(|()| self.pipeline.launcher().wait_idle());
        self.refuse_work_after(finished)
    }

    /// Runs a write that no interrupt stops. If it fails, the tables refuse all work but a load or a revert.
    pub(super) fn as_whole(&mut self, write: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let written = self.uninterrupted(write);
        self.refuse_work_after(written)
    }

    fn refuse_work_after(&mut self, outcome: Result<()>) -> Result<()> {
        outcome.map_err(|cause| {
            let advice = "only some of the rows have been replaced, so these tables need a `load` or a `revert`";
            self.pipeline.replace_half_loaded(Some(error!(Io, "an earlier call failed: {cause}; {advice}")));
            // `InvalidInput` would promise that nothing was changed.
            if cause.kind() == ErrorKind::InvalidInput { error!(Io, "{cause}") } else { cause }.followed_by(advice)
        })
    }

    /// Writes the rows that `reader` has for its table `number`, unless that is keyed. If it has only some rows of a device
    /// or host table, the others go back to their initial values. If the store `keeps_old_rows`, the next flush must overwrite those too.
    pub(super) fn load_rows(&mut self, reader: &Reader<'_>, number: usize, keeps_old_rows: bool) -> Result<()> {
        let entry = self.catalog.entry(&reader.contents().tables[number].name)?;
        if entry.table.is_keyed() {
            return Ok(());
        }
        let piece = self.piece_for_table(entry)?;
        let mut write = |ids: &[Key], words: &[u32], is_change: bool| {
            if entry.is_on_disk() {
                // Rows would pile up in memory for a disk that has failed.
                self.pipeline.check_store()?;
            }
            let places = self.write_table_piece(&piece, entry, ids, words)?;
            self.note_written(entry.group, if is_change { &places } else { &[] });
            Ok(())
        };
        if !entry.is_on_disk() {
            let gaps = reader.first_gap(number)..entry.table.rows;
            each_unwritten_piece(reader.contents(), number, gaps, |ids, words| write(ids, words, keeps_old_rows))?;
        }
        reader.read(number, |ids, words| write(ids, words, true))
    }
}

/// A sink that may have been laid out for the weights alone, and is then given no moments.
struct Described<S> {
    sink: S,
    with_state: bool,
}

impl<S: Sink> Sink for Described<S> {
    fn write(&mut self, name: &str, data: &[u8]) -> Result<()> {
        if self.with_state || !name.ends_with("_moment") { self.sink.write(name, data) } else { Ok(()) }
    }
}
