//! Saving all the tables to one file, and loading them from one.

use std::{path::Path, sync::Arc};

use hotrow_store::{
    Contents,
    checkpoint::{Header, LearningRate, Reader, Sink, Writer, part_rows},
    disk::DiskStore,
};

use super::{Placement, Tables};
use crate::{Result, error::ensure};

impl Tables {
    /// Waits, and writes a checkpoint: a safetensors file with the newest weights and optimizer state of every table,
    /// the step counter, the learning rates and the seed. Of a disk table it has only the rows that were ever written.
    /// It replaces the file at `path` atomically and durably. It is no flush: the store stays at its last one.
    ///
    /// # Errors
    /// If the file cannot be written, or the store read or written. The path then has the earlier file, or else the
    /// whole new one. Also as for [`crate::Device::wait`]; the checkpoint is complete even if it returns bad input.
    pub fn save(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        self.write_checkpoint(path).map_err(|error| error.during(format_args!("cannot save to {}", path.display())))?;
        self.device.wait()
    }

    /// Waits, and replaces every row with a checkpoint's, whatever backend and placements it came from. The step
    /// counter, the learning rates and the seed become its too. The store is replaced atomically, as by a flush.
    /// Tables with no optimizer take the weights alone.
    ///
    /// Any other safetensors file gives weights alone, with zero state and steps. Each table takes the float tensor
    /// `NAME.weight` or `NAME`, or else the only one that ends in `.NAME.weight`, and rounds it to its precision.
    /// A lone table also takes `weight`.
    ///
    /// # Errors
    /// If a [`crate::Prefetched`] is alive, or the store cannot be written. If the file cannot be read, is damaged or
    /// from a newer release, or has other tables or another kind of optimizer. Nothing has then changed, unless the
    /// device or a second reading of the file fails. The tables then say that they are unusable, and the store may be
    /// the file's.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        self.read_from(|ours| Reader::open(path, ours))
            .map_err(|error| error.during(format_args!("cannot load {}", path.display())))
    }

    /// The seed that they were built with, or that came with their store or checkpoint.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    fn contents(&self) -> Contents {
        self.catalog.contents(self.training.as_ref().map(|training| training.optimizer), self.seed, |_| true)
    }

    /// The store, and a table's number in it, if it is on disk.
    fn stored(&self, name: &str) -> Option<(&DiskStore, usize)> {
        self.store.as_ref().and_then(|store| Some((&**store, store.contents().number_of(name).ok()?)))
    }

    fn write_checkpoint(&mut self, path: &Path) -> Result<()> {
        let (_, writer) = self.write_into(|header, listed| Writer::create(path, header, listed))?;
        Ok(writer.finish()?)
    }

    /// Writes all the rows into the sink that `start` makes, given how many each disk table lists.
    pub(crate) fn write_into<S: Sink>(
        &mut self,
        start: impl FnOnce(&Header, &[Option<u64>]) -> hotrow_backend::Result<S>,
    ) -> Result<(Header, S)> {
        self.settle()?;
        if self.store.is_some() {
            self.drain_caches()?;
            self.store.iter_mut().try_for_each(|store| store.drain())?;
        }
        let contents = Contents { steps: self.download_steps()?, ..self.contents() };
        let (mut listed, mut learning_rates) = (Vec::new(), Vec::new());
        for name in contents.tables.iter().map(|table| &table.name) {
            listed.push(self.stored(name).map(|(store, table)| store.count_written(table)).transpose()?);
            let number = self.catalog.number_of(name)?;
            learning_rates.extend(self.training.iter().map(|training| LearningRate {
                value: training.tables[number].learning_rate.into(),
                is_own: training.has_own_rate[number],
            }));
        }
        let header = Header { contents, learning_rates };
        let (mut sink, contents) = (start(&header, &listed)?, &header.contents);
        for (number, table) in contents.tables.iter().enumerate() {
            let Some((store, stored)) = self.stored(&table.name) else {
                self.read_table(&table.name, |rows| Ok(sink.append(contents, number, None, rows)?))?;
                continue;
            };
            let mut next_id = Some(0);
            while let Some(first_id) = next_id {
                let (ids, rows) = store.read_written(stored, first_id, part_rows(contents.format(number)))?;
                sink.append(contents, number, Some(&ids), &rows)?;
                next_id = ids.last().map(|last| last + 1);
            }
        }
        Ok((header, sink))
    }

    /// Replaces everything with what `open` finds for these tables.
    pub(crate) fn read_from<'a>(
        &mut self,
        open: impl FnOnce(Contents) -> hotrow_backend::Result<Reader<'a>>,
    ) -> Result<()> {
        self.check_none_alive()?;
        self.settle()?;
        let reader = open(self.contents())?;
        let Contents { seed, steps, tables, .. } = reader.contents();
        let is_on_disk = |name| self.catalog.entry(name).is_ok_and(|entry| entry.table.placement == Placement::Disk);
        let names = tables.iter().map(|table| &table.name[..]).enumerate();
        let (on_disk, in_memory): (Vec<_>, Vec<_>) = names.partition(|&(_, name)| is_on_disk(name));

        // Tables in memory have no room for a second copy, so their rows are read once just to be checked.
        in_memory.iter().try_for_each(|&(number, _)| reader.read(number, |_, _| Result::<()>::Ok(())))?;
        if let Some(store) = &mut self.store {
            let mut refill = store.refill(*seed, *steps)?;
            for (number, name) in on_disk {
                let is_whole = reader.listed(number).is_none();
                reader.read(number, |ids, rows| refill.write(name, ids, rows, is_whole))?;
            }
            refill.finish()?;
        }
        self.guarded(|tables| {
            tables.caches.iter().try_for_each(|cache| cache.forget(tables.device.launcher()))?;
            tables.demand.note_clean();
            in_memory.iter().try_for_each(|&(number, name)| tables.load_rows(&reader, number, name))?;
            tables.load_settings(&reader)?;
            Ok(tables.device.launcher().wait_idle()?)
        })
    }

    /// Sends the changed rows home, and leaves the device's caches empty.
    #[cfg(feature = "binding")]
    pub(crate) fn empty_caches(&mut self) -> Result<()> {
        self.check_none_alive()?;
        self.drain_caches()?;
        self.guarded(|tables| {
            tables.caches.iter().try_for_each(|cache| cache.forget(tables.device.launcher()))?;
            Ok(tables.device.launcher().wait_idle()?)
        })
    }

    fn check_none_alive(&self) -> Result<()> {
        let alive = Arc::strong_count(&self.finished) - 1;
        ensure!(alive == 0, InvalidInput, "{alive} prefetched batches are alive; finish or drop them first");
        Ok(())
    }

    fn load_rows(&self, reader: &Reader<'_>, number: usize, name: &str) -> Result<()> {
        let mut write = self.table_writer(name)?;
        if reader.listed(number).is_some() {
            reader.read_initial(number, &mut write)?;
        }
        reader.read(number, &mut write)
    }

    fn load_settings(&mut self, reader: &Reader<'_>) -> Result<()> {
        let Contents { seed, steps, tables, .. } = reader.contents();
        self.seed = *seed;
        self.upload_steps(*steps)?;
        if self.training.is_none() {
            return Ok(());
        }
        let numbers = tables.iter().map(|table| self.catalog.number_of(&table.name)).collect::<Result<Vec<_>>>()?;
        let rates = reader.header().map_or(&[][..], |header| &header.learning_rates);
        self.change_entries(|training| {
            for (place, &number) in numbers.iter().enumerate() {
                let entry = &mut training.tables[number];
                entry.noise_key = reader.contents().initializer(place).noise_key();
                if let Some(rate) = rates.get(place) {
                    (entry.learning_rate, training.has_own_rate[number]) = (rate.value as f32, rate.is_own);
                }
            }
        })
    }
}
