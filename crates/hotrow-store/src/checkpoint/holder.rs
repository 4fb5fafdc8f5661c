//! What reading asks of anything that holds tables: a safetensors file, or the last flush of a store.

use hotrow_backend::{Key, Result, RowFormat};

use super::SavedKeys;
use crate::Contents;

/// Some rows of one table, in ascending order of their ids as `i64`.
#[derive(Default)]
pub struct Batch {
    pub ids: Vec<Key>,
    /// Packed.
    pub words: Vec<u32>,
}

/// Replaces a batch with up to so many further rows. It leaves the batch empty at the end, and only then has it compared
/// every checksum.
pub type NextRows<'a> = Box<dyn FnMut(&mut Batch, usize) -> Result<()> + 'a>;

/// Each method takes a table's position in [`Self::contents`].
pub trait Holder: Send + Sync {
    fn contents(&self) -> &Contents;
    /// Whether it lists the table's rows by id, and so may lack some.
    fn is_listed(&self, table: usize) -> bool;
    /// How many of the table's rows it has. A store reads them all to find out.
    fn count(&self, table: usize) -> Result<u64>;
    /// `format` is the table's own, perhaps without its state.
    fn rows(&self, table: usize, format: RowFormat) -> Result<NextRows<'_>>;
    /// For a keyed table.
    fn keys(&self, table: usize) -> Result<SavedKeys>;
    /// The keys that a change file removes from a keyed table, in ascending order as `i64`.
    fn removed(&self, table: usize) -> Result<Vec<Key>>;
}

impl Batch {
    /// Makes it `count` zeroed rows, whose ids count up from `first`.
    pub fn reset(&mut self, first: u64, count: usize, format: RowFormat) {
        self.clear();
        self.ids.extend((first..).take(count).map(Key));
        self.words.resize(count * format.packed_pitch(), 0);
    }

    pub fn clear(&mut self) {
        self.ids.clear();
        self.words.clear();
    }
}
