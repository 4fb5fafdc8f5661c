//! Where a store keeps keyed tables. Those that shared their rows when they were flushed form a *pool*. The engine has two
//! *shelves* for each, which it numbers as it does tables: one of rows and one of keys, both by the row's place. One more
//! shelf has the keys that wait and have no row.
//!
//! Tables that are opened with other placements may need other pools. The old ones are then *left over*: their keys are added
//! to the new ones, and the next flush retires them. A retired pool's number is never used again.

use bytemuck::{Pod, Zeroable, bytes_of};
use hotrow_backend::{Key, Place, Result, error, records::ADMITTED_KEY};

use super::{DiskGroup, DiskRows, DiskStore, engine_key, split_engine_key};
use crate::{Contents, files::damaged};

/// The engine's number of the first shelf. All tables have lower ones.
const FIRST_SHELF: usize = 1 << 15;
const MOST_POOLS: usize = FIRST_SHELF / 2 - 1;
/// No place is this high.
pub(super) const SHELF_PLACES: u64 = 1 << 30;

/// One kind of the engine's values that belongs to no single table.
#[derive(Clone, Copy)]
pub enum Shelf {
    /// The keys that have no row.
    Waiting,
    /// The rows of the pool with this number.
    Rows(usize),
    /// The keys of the pool with this number.
    Keys(usize),
}

impl Shelf {
    fn number(self) -> usize {
        match self {
            Self::Waiting => 0,
            Self::Rows(pool) => 2 * pool + 1,
            Self::Keys(pool) => 2 * pool + 2,
        }
    }

    pub(super) fn engine_number(self) -> usize {
        FIRST_SHELF + self.number()
    }
}

/// One key on a shelf.
#[derive(Clone, Copy)]
pub struct StoredKey {
    /// Where it is on the shelf.
    pub place: Place,
    /// Its table's position in [`Contents::tables`].
    pub table: usize,
    /// The key.
    pub key: Key,
    /// See [`Contents::key_clock`].
    pub trained_at: u64,
    /// [`ADMITTED_KEY`], how often it has occurred while it waits, or 0 if the place has no key.
    pub count: u32,
}

/// A key as the engine has it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Value {
    key: Key,
    trained_at: u64,
    count: u32,
    /// The engine's number of its table.
    table: u32,
}

/// Gives each group of keyed tables a pool: a stored one whose tables it has all of, or else a new one.
pub(super) fn assign_pools(contents: &mut Contents, groups: &[DiskGroup]) -> Result<Vec<Option<usize>>> {
    for names in &contents.pools {
        let format_of = |name: &String| {
            contents
                .position_of(name)
                .filter(|&table| contents.tables[table].is_keyed())
                .map(|table| contents.format(table))
        };
        if !names.iter().all(|name| format_of(name).is_some_and(|format| Some(format) == format_of(&names[0]))) {
            return Err(damaged("the tables of one of its pools are wrong"));
        }
    }
    let mut assigned = Vec::new();
    for group in groups {
        let mut names = Vec::from_iter(group.tables.iter().map(|&(_, table)| contents.tables[table].name.clone()));
        names.sort_unstable();
        let is_ours =
            |stored: &Vec<String>| !stored.is_empty() && stored.iter().all(|name| names.binary_search(name).is_ok());
        let pool = contents.tables[group.tables[0].1]
            .is_keyed()
            .then(|| contents.pools.iter().position(is_ours).unwrap_or(contents.pools.len()));
        if let Some(pool) = pool {
            contents.pools.resize(contents.pools.len().max(pool + 1), Vec::new());
            contents.pools[pool] = names;
        }
        assigned.push(pool);
    }
    if contents.pools.len() > MOST_POOLS {
        return Err(error!(
            Limit,
            "it would have {} pools of keyed tables, and the limit is {MOST_POOLS}",
            contents.pools.len()
        ));
    }
    Ok(assigned)
}

impl DiskStore {
    /// What stands for a shelf in the methods that take a table's position.
    pub fn position_of(&self, shelf: Shelf) -> usize {
        self.contents.tables.len() + shelf.number()
    }

    /// The engine's number of the shelf at a position, unless a table is there.
    pub(super) fn shelf_at(&self, position: usize) -> Option<usize> {
        position.checked_sub(self.contents.tables.len()).map(|number| FIRST_SHELF + number)
    }

    /// The pool of one of [`super::DiskSettings::groups`], if it is keyed.
    pub fn pool_of_group(&self, group: usize) -> Option<usize> {
        self.pools[..self.groups].get(group).copied().flatten()
    }

    /// The pools that have tables, and are no group's.
    pub fn left_over_pools(&self) -> Vec<usize> {
        self.pools[self.groups..]
            .iter()
            .flatten()
            .copied()
            .filter(|&pool| !self.contents.pools[pool].is_empty())
            .collect()
    }

    /// The rows of a group's pool, or of one that is left over.
    pub fn pool_rows(&self, pool: usize) -> DiskRows {
        self.rows(self.pools.iter().take_while(|&&own| own != Some(pool)).count())
    }

    /// Replaces what a shelf has at some places.
    pub fn put_keys(&self, shelf: Shelf, mut keys: impl Iterator<Item = StoredKey>) -> Result<()> {
        self.shared.with(|open| {
            keys.try_for_each(|StoredKey { place, table, key, trained_at, count }| {
                let value = Value { key, trained_at, count, table: self.contents.engine_number(table) as u32 };
                let value = if count == 0 { Value::zeroed() } else { value };
                open.engine.put(engine_key(shelf.engine_number(), Key(place.0)), bytes_of(&value))
            })
        })
    }

    /// All the keys of a shelf, by place. None may have been put since the store was opened or reverted.
    pub fn read_keys(&self, shelf: Shelf) -> Result<Vec<StoredKey>> {
        let mut tables = vec![None; self.contents.tables.len()];
        for (position, table) in self.contents.tables.iter().enumerate().filter(|(_, table)| table.is_keyed()) {
            let is_ours = match shelf {
                Shelf::Waiting => true,
                Shelf::Rows(pool) | Shelf::Keys(pool) => self.contents.pools[pool].contains(&table.name),
            };
            tables[self.contents.engine_number(position)] = is_ours.then_some(position);
        }
        let is_possible = |Value { count, trained_at, .. }: &Value| {
            let has_row = *count == ADMITTED_KEY && !matches!(shelf, Shelf::Waiting);
            (has_row || u64::from(*count) <= Contents::MOST_OCCURRENCES) && *trained_at <= self.contents.key_clock + 1
        };
        let (position, mut keys, mut outcome) = (self.position_of(shelf), Vec::new(), Ok(()));
        self.each_written(position, |at, bytes| {
            let value = bytes.and_then(|bytes| bytemuck::try_pod_read_unaligned(bytes).ok()).filter(is_possible);
            match (value, value.and_then(|value| *tables.get(value.table as usize)?)) {
                (Some(Value { count: 0, .. }), _) => {}
                _ if keys.try_reserve(1).is_err() => {
                    outcome = Err(error!(OutOfMemory, "{} keys on the host", keys.len()))
                }
                (Some(Value { key, trained_at, count, .. }), Some(table)) => {
                    keys.push(StoredKey { place: Place(split_engine_key(at).1.0), table, key, trained_at, count });
                }
                _ => outcome = Err(damaged("one of its keys is wrong")),
            }
        })?;
        if !self.lost(position)?.is_empty() {
            outcome = Err(damaged("keys of its keyed tables are lost; restore it from a backup, or load a checkpoint"));
        }
        self.shared.named(outcome).map(|()| keys)
    }
}
