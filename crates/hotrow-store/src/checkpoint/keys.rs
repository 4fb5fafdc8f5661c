//! What a file has of a keyed table beside its ids and rows: each key's age and the keys that wait, or in a change file the
//! keys that have gone.

use bytemuck::{Pod, Zeroable, cast_vec};
use hotrow_backend::{Key, Result, key_map::KeyRecord};

use super::{file::TablesFile, ids_name};
use crate::{Contents, files::damaged};

/// A key that has no row yet.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct WaitingKey {
    /// The key.
    pub key: Key,
    /// How often it has occurred.
    pub count: u64,
    /// The steps since it last did.
    pub age: u64,
}

pub(super) const WAITING_COLUMNS: usize = size_of::<WaitingKey>() / size_of::<i64>();

/// A keyed table's keys. Each list of keys is in ascending order.
#[derive(Default)]
pub struct SavedKeys {
    /// The keys that have a row.
    pub ids: Vec<i64>,
    /// For each of `ids`, the steps since it was last trained.
    pub ages: Vec<u64>,
    /// The keys that wait.
    pub waiting: Vec<WaitingKey>,
}

impl SavedKeys {
    /// Puts keys with their ages, and waiting keys, in order.
    pub fn sorted(mut aged: Vec<(i64, u64)>, mut waiting: Vec<WaitingKey>) -> Self {
        aged.sort_unstable();
        waiting.sort_unstable_by_key(|waiting| waiting.key.0.cast_signed());
        let (ids, ages) = aged.into_iter().unzip();
        Self { ids, ages, waiting }
    }

    /// Errors call its parts by the names that they have in a file of `table`.
    pub(crate) fn check(&self, table: &str) -> Result<()> {
        let is_age = |age: u64| age <= KeyRecord::MOST_AGE;
        if let Some(age) = self.ages.iter().find(|&&age| !is_age(age)) {
            return Err(damaged(format_args!("`{table}.ages` has {}", age.cast_signed())));
        }
        let mut last = None;
        for &WaitingKey { key: Key(key), count, age } in &self.waiting {
            let key = key.cast_signed();
            let is_new = last.replace(key) < Some(key) && self.ids.binary_search(&key).is_err();
            if !is_new || !(1..=Contents::MOST_OCCURRENCES).contains(&count) || !is_age(age) {
                return Err(damaged(format_args!(
                    "`{table}.waiting` has {key} out of order, with a row, or with a wrong count or age"
                )));
            }
        }
        Ok(())
    }
}

/// The names of a keyed table's tensors of ages and of waiting keys.
pub(super) fn names(contents: &Contents, table: usize) -> [String; 2] {
    ["ages", "waiting"].map(|part| format!("{}.{part}", contents.tables[table].name))
}

pub(super) fn removed_name(contents: &Contents, table: usize) -> String {
    format!("{}.removed", contents.tables[table].name)
}

fn read_list<T: Pod>(file: &TablesFile<'_>, name: &str) -> Result<Vec<T>> {
    file.read_integers(name, &[file.length_of(name)])
}

pub(super) fn read(file: &TablesFile<'_>, table: usize) -> Result<SavedKeys> {
    let (ids, [ages, waiting]) = (read_list(file, &ids_name(&file.stored, table))?, names(&file.stored, table));
    Ok(SavedKeys {
        ages: file.read_integers(&ages, &[ids.len()])?,
        waiting: file.read_integers(&waiting, &[file.length_of(&waiting), WAITING_COLUMNS])?,
        ids,
    })
}

pub(super) fn read_removed(file: &TablesFile<'_>, table: usize) -> Result<Vec<Key>> {
    let (ids, name) = (read_list::<i64>(file, &ids_name(&file.stored, table))?, removed_name(&file.stored, table));
    let removed = read_list::<i64>(file, &name)?;
    if !removed.is_sorted_by(|one, next| one < next) || removed.iter().any(|key| ids.binary_search(key).is_ok()) {
        return Err(damaged(format_args!("`{name}` is out of order, or has a key that has a row")));
    }
    Ok(cast_vec(removed))
}
