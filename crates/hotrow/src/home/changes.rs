//! What has changed since the tables' last checkpoint or change file.

use hotrow_backend::{Key, Launcher, Place, kernel::MarkPage};
use hotrow_store::{Position, checkpoint::Fitting};

use super::marks::Marks;
use crate::{MemoryUse, Result, heap, tables::Catalog};

pub struct Changes {
    /// That of the last file.
    pub position: Position,
    /// How that file's tables were matched with these, if it was loaded.
    pub fitting: Fitting,
    /// Whether the weights and keys are still the file's.
    pub is_level: bool,
    /// Nothing if the tables only stand for the file's, as a reader's do, and so can follow its run but not continue it.
    pub rows: Option<ChangedRows>,
}

/// A disk group's changed rows are with the store, which notes them as they are written back.
pub struct ChangedRows {
    /// For each group, unless it is on disk or is a pool.
    pub marks: Vec<Option<Marks>>,
    pub pools: Vec<SavedPool>,
    /// The keys' clock at the last file. A key that was trained later has changed.
    pub key_clock: u64,
}

/// The key that each row of a pool had at the last file. A key's record is reused once it has gone, so only this copy can
/// say which keys have.
#[derive(Default)]
pub struct SavedPool {
    keys: Vec<Key>,
    /// One more than the number of the key's table, or 0 for no key.
    owners: Vec<u16>,
    /// Whether the host has written the row since.
    is_written: Vec<bool>,
}

/// The number of a keyed table, and one of its keys.
pub type Owned = (usize, Key);

impl SavedPool {
    /// Makes room for a pool of so many rows.
    pub fn grow_to(&mut self, rows: usize) -> Result<()> {
        fn grow<T: Clone + Default>(values: &mut Vec<T>, count: usize) -> Result<()> {
            heap::reserve(values, count - values.len()).map(|()| values.resize(count, T::default()))
        }
        grow(&mut self.keys, rows).and(grow(&mut self.owners, rows)).and(grow(&mut self.is_written, rows))
    }

    /// The key that a row had, and whether the host has written the row since.
    pub fn get(&self, Place(place): Place) -> (Option<Owned>, bool) {
        let table = usize::from(self.owners[place as usize]).checked_sub(1);
        (table.map(|table| (table, self.keys[place as usize])), self.is_written[place as usize])
    }

    pub fn set(&mut self, Place(place): Place, key: Option<Owned>) {
        let (owner, key) = key.map_or((0, Key(0)), |(table, key)| (table as u16 + 1, key));
        (self.owners[place as usize], self.keys[place as usize], self.is_written[place as usize]) = (owner, key, false);
    }
}

impl ChangedRows {
    /// Marks for the groups in memory, and pools that are still empty. Unless the tables are `trained`, only the host marks.
    pub fn new(launcher: &Launcher, catalog: &Catalog, trained: bool) -> Result<Self> {
        let marks_of = |group: usize| {
            let shape = &catalog.groups[group];
            let is_marked = !shape.is_pool() && !catalog.is_on_disk(group);
            is_marked.then(|| Marks::new(trained.then_some(launcher), group, shape.rows.clone())).transpose()
        };
        let marks = (0..catalog.groups.len()).map(marks_of).collect::<Result<_>>()?;
        Ok(Self { marks, pools: catalog.pools().iter().map(|_| SavedPool::default()).collect(), key_clock: 0 })
    }
}

impl Changes {
    /// Notes that a step is coming, and returns the marks that it must set.
    pub fn begin_step(&mut self) -> impl Iterator<Item = MarkPage> {
        self.is_level = false;
        self.rows.iter().flat_map(|rows| &rows.marks).flatten().flat_map(Marks::pages)
    }

    /// Notes that the host has written some of a group's rows.
    pub fn mark_written(&mut self, group: usize, places: &[Place]) {
        self.is_level = false;
        let Some(ChangedRows { marks, pools, .. }) = &mut self.rows else { return };
        marks[group].iter_mut().for_each(|marks| marks.mark_written(places));
        let Some(pool) = (group + pools.len()).checked_sub(marks.len()) else { return };
        for &Place(place) in places {
            // A row past the end has a new key, which counts as a change anyway.
            pools[pool].is_written.get_mut(place as usize).into_iter().for_each(|is_written| *is_written = true);
        }
    }

    pub fn memory(&self) -> MemoryUse {
        let Some(rows) = &self.rows else { return MemoryUse::default() };
        let of_pools = rows.pools.iter().map(|pool| pool.keys.len() * (size_of::<Key>() + size_of::<u16>() + 1));
        rows.marks.iter().flatten().map(Marks::memory).sum::<MemoryUse>() + MemoryUse::on_host(of_pools.sum())
    }
}
