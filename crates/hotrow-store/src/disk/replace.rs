//! Replaces all of a store's rows at once, as a load does, by filling a second engine and switching to it.

use bytemuck::cast_slice;
use hotrow_backend::{Key, Result};

use super::{DiskStore, Engine, Scratch, engine_key};
use crate::Contents;

/// A store's next contents, in an engine of their own. Dropped unfinished, it leaves the store as it was.
pub struct NewContents<'a> {
    store: &'a mut DiskStore,
    contents: Contents,
    engine: Box<dyn Engine>,
    scratch: Scratch,
}

impl DiskStore {
    /// Starts new contents with no rows, whose unwritten rows are those of `loaded`, which has the same tables.
    pub fn begin_replace(&mut self, loaded: &Contents) -> Result<NewContents<'_>> {
        // A freeze frees the old engine's write buffers, so that two engines do not hold buffers at once.
        if self.shared.with(|open| Ok(open.engine.write_failure().is_none()))? {
            self.write(|open| open.engine.freeze(&mut |_| Ok(())))?;
        }
        let scratch = self.shared.with(|open| open.folder()?.scratch())?;
        let engine = self.shared.named(self.tuning.open_engine(scratch.path()))?;
        let mut contents = Contents { seed: loaded.seed, ..self.contents.clone() };
        for (table, loaded) in contents.tables.iter_mut().zip(&loaded.tables) {
            table.copied_from = loaded.copied_from.clone();
        }
        Ok(NewContents { contents, store: self, engine, scratch })
    }
}

impl NewContents<'_> {
    /// Adds packed rows of the table called `name`. With `skip_initial`, rows at their initial values are left out.
    pub fn write(&mut self, name: &str, ids: &[Key], rows: &[u32], skip_initial: bool) -> Result<()> {
        let table = self.contents.find_table(name)?;
        let (format, unwritten) = (self.contents.format(table), self.contents.unwritten(table));
        let mut initial = vec![0; format.bytes() / 4];
        for (&id, row) in ids.iter().zip(rows.chunks(format.packed_pitch())) {
            let row = &row[..initial.len()];
            if skip_initial {
                unwritten.fill(id, format, &mut initial[..format.words() as usize]);
                if row == initial {
                    continue;
                }
            }
            self.store
                .shared
                .named(self.engine.put(engine_key(self.contents.engine_number(table), id), cast_slice(row)))?;
        }
        self.store.shared.named(self.engine.write_failure().map_or(Ok(()), Err))
    }

    /// Replaces the store's rows with these. A failure changes nothing. The last flush stays. No worker may be busy.
    pub fn finish(self) -> Result<()> {
        self.store.shared.named(self.engine.freeze(&mut |_| Ok(())))?;
        self.store.replace(self.contents, self.engine, self.scratch)
    }
}
