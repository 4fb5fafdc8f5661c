//! Loading some of the tables, in time that follows their size alone.

use hotrow_store::{Contents, LearningRate, checkpoint::Reader};

use super::Io;
use crate::{Result, ensure, heap::zeroed};

impl Io<'_> {
    /// Replaces the tables that `reader` was opened for, the step counter and every table's rate. The seed stays,
    /// since the other tables' unwritten rows follow from it.
    pub fn load_some(&mut self, reader: &Reader<'_>, learning_rates: Vec<LearningRate>) -> Result<()> {
        self.pipeline.settle()?;
        self.check_working_memory(0, true)?;
        let given = reader.contents();
        for (number, table) in given.tables.iter().enumerate() {
            let has_unwritten_rows = reader.listed(number).is_some() && self.home_store(&table.name).is_some();
            ensure!(
                !has_unwritten_rows || table.initial_bound == 0.0 || given.seed == self.settings.seed,
                InvalidInput,
                "the unwritten rows of table {:?} follow from seed {}, and these tables have seed {}; load all the \
                 tables at once, or build them with that seed",
                table.name,
                given.seed,
                self.settings.seed
            );
            reader.read(number, |_, _| self.long_calls.check_interrupt())?;
        }
        let keyed = self.prepare_keyed_load(reader, true)?;
        let names: Vec<_> = given.tables.iter().map(|table| &table.name).collect();
        self.as_one_write(("load", &names), |io| {
            for (number, name) in names.iter().enumerate() {
                if reader.listed(number).is_some() {
                    io.reset_written_rows(name)?;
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
    pub fn load_keys(&mut self, reader: &Reader<'_>, replaces: bool) -> Result<()> {
        self.pipeline.settle()?;
        self.check_working_memory(0, true)?;
        reader.read(0, |_, _| self.long_calls.check_interrupt())?;
        let keyed = self.prepare_keyed_load(reader, replaces)?;
        self.as_one_write(("load", &reader.contents().tables[0].name), |io| io.load_keyed(reader, keyed))
    }

    /// Puts the written rows of `table` back to their initial values, if it is on disk.
    fn reset_written_rows(&mut self, table: &str) -> Result<()> {
        if self.home_store(table).is_some() {
            self.reset_lost_rows(table)?;
            self.drain_to_store()?;
        }
        let (Some(store), entry) = (self.home_store(table), self.catalog.entry(table)?) else { return Ok(()) };
        let (piece, format) = (self.piece_for_table(entry)?, self.pipeline.format(entry.group));
        let initializer = entry.table.initializer(self.settings.seed);
        self.read_stored(store, table, |ids, _| {
            let mut words = zeroed(ids.len() * format.packed_pitch())?;
            for (&id, row) in ids.iter().zip(words.chunks_mut(format.packed_pitch())) {
                initializer.fill(id, format, &mut row[..format.words() as usize]);
            }
            self.write_table_piece(&piece, entry, ids, &words).map(drop)
        })
    }
}
