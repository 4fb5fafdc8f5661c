//! What a checkpoint has of a keyed table beside its ids and rows: each key's age, and the keys that wait.

use bytemuck::{Pod, Zeroable, cast_slice_mut};
use hotrow_backend::{Key, Result, error, host, key_map::KeyRecord};
use safetensors::Dtype;

use super::{Reader, ids_name};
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

/// A keyed table's ages and waiting keys.
pub struct SavedKeys {
    /// For each row, the steps since it was last trained.
    pub ages: Vec<u64>,
    /// In ascending order, as `i64`.
    pub waiting: Vec<WaitingKey>,
}

/// The names of a keyed table's tensors of ages and of waiting keys.
pub(super) fn names(contents: &Contents, table: usize) -> [String; 2] {
    ["ages", "waiting"].map(|part| format!("{}.{part}", contents.tables[table].name))
}

impl Reader<'_> {
    /// Reads and checks what the file has of a keyed table's keys.
    pub fn read_keys(&self, table: usize) -> Result<SavedKeys> {
        let (ids_name, [ages_name, waiting_name]) = (ids_name(self.contents(), table), names(self.contents(), table));
        let (rows, waiting) = (self.length_of(&ids_name), self.length_of(&waiting_name));
        let ids = self.read_integers::<i64>(&ids_name, &[rows])?;
        let ages = self.read_integers::<u64>(&ages_name, &[rows])?;
        let waiting = self.read_integers::<WaitingKey>(&waiting_name, &[waiting, WAITING_COLUMNS])?;
        let is_age = |age: u64| age <= KeyRecord::MOST_AGE;
        if let Some(age) = ages.iter().find(|&&age| !is_age(age)) {
            return Err(damaged(format_args!("`{ages_name}` has {}", age.cast_signed())));
        }
        let mut last = None;
        for &WaitingKey { key: Key(key), count, age } in &waiting {
            let key = key.cast_signed();
            let is_new = last.replace(key) < Some(key) && ids.binary_search(&key).is_err();
            if !is_new || !(1..=Contents::MOST_OCCURRENCES).contains(&count) || !is_age(age) {
                return Err(damaged(format_args!(
                    "`{waiting_name}` has {key} out of order, with a row, or with a wrong count or age"
                )));
            }
        }
        Ok(SavedKeys { ages, waiting })
    }

    /// A whole `I64` tensor of this shape, with one `T` for each of its rows.
    fn read_integers<T: Pod>(&self, name: &str, shape: &[usize]) -> Result<Vec<T>> {
        let mut cursor = self.file.cursor(name, Dtype::I64, shape)?;
        host::check_fits(cursor.bytes_left() as usize)?;
        let mut values =
            bytemuck::try_zeroed_vec(shape[0]).map_err(|()| error!(OutOfMemory, "`{name}` on the host"))?;
        cursor.read(&self.file, cast_slice_mut(&mut values))?;
        self.check_sum(name, &cursor).map(|()| values)
    }
}
