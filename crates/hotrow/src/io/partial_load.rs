//! Loading some of the tables, in time that follows their size alone.

use hotrow_store::{Contents, LearningRate, Source, checkpoint::Reader};

use super::Io;
use crate::{Result, ensure};

impl Io<'_> {
    /// Replaces the tables that `reader` was opened for, the step counter and every table's rate. The seed stays,
    /// since the other tables' unwritten rows follow from it.
    pub fn load_some(&mut self, reader: &Reader<'_>, learning_rates: Vec<LearningRate>) -> Result<()> {
        self.pipeline.settle()?;
        self.check_working_memory(0, true)?;
        let given = reader.contents();
        for (number, table) in given.tables.iter().enumerate() {
            let has_unwritten_rows = reader.is_listed(number) && self.home_store(&table.name).is_some();
            ensure!(
                !has_unwritten_rows || table.initial_bound == 0.0 || given.seed == self.settings.seed,
                InvalidInput,
                "the unwritten rows of table {:?} follow from seed {}, and these tables have seed {}; load all the \
                 tables at once, or build them with that seed",
                table.name,
                given.seed,
                self.settings.seed
            );
            reader.read(number, |_, rows| self.long_calls.advance(rows))?;
        }
        let keyed = self.prepare_keyed_load(reader, true)?;
        let names: Vec<_> = given.tables.iter().map(|table| &table.name).collect();
        self.stop_tracking();
        self.as_one_write(("load", &names), |io| {
            for (number, name) in names.iter().enumerate() {
                if reader.first_gap(number) < given.tables[number].rows {
                    io.reset_written_rows(name, given.tables[number].copied_from.clone())?;
                }
                io.load_rows(reader, number, true)?;
            }
            io.load_keyed(reader, keyed)
        })?;
        self.pipeline.note_change();
        let contents = Contents { steps: given.steps, learning_rates, ..self.settings.contents(self.catalog) };
        self.settings.resume(self.catalog, self.pipeline, &contents)
    }

    /// Loads the keys of the one keyed table that `reader` was opened for. If it `replaces` them, the table loses its own.
    #[cfg(feature = "binding")]
    pub fn load_keys(&mut self, reader: &Reader<'_>, replaces: bool) -> Result<()> {
        self.pipeline.settle()?;
        self.check_working_memory(0, true)?;
        reader.read(0, |_, _| self.long_calls.check_interrupt())?;
        let keyed = self.prepare_keyed_load(reader, replaces)?;
        self.stop_tracking();
        self.as_one_write(("load", &reader.contents().tables[0].name), |io| io.load_keyed(reader, keyed))
    }

    /// If `table` is on disk, puts its written rows back to their initial values, which are from now on those of `source`.
    fn reset_written_rows(&mut self, table: &str, source: Option<Box<Source>>) -> Result<()> {
        let Some(stored) = self.home_store(table).map(|store| store.contents()) else { return Ok(()) };
        let number = stored.find_table(table)?;
        if source.is_some() || stored.tables[number].copied_from.is_some() {
            // The cache may hold rows that were never written.
            self.empty_caches()?;
            self.pipeline.store_mut().map_or(Ok(()), |store| store.set_source(number, source))?;
        }
        self.reset_lost_rows(table)?;
        self.drain_to_store()?;
        let (Some(store), entry) = (self.home_store(table), self.catalog.entry(table)?) else { return Ok(()) };
        let (piece, unwritten) = (self.piece_for_table(entry)?, store.contents().unwritten(number));
        self.read_stored(store, table, |ids, _| {
            self.write_table_piece(&piece, entry, ids, &unwritten.rows(ids, piece.format())?).map(drop)
        })
    }
}
