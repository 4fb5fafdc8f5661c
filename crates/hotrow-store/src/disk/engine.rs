//! What the disk tier asks of a key-value library. Every key here is an *engine key*: see [`super::engine_key`].

use std::{
    ops::{ControlFlow, Range},
    path::PathBuf,
};

use hotrow_backend::{Error, Result};

use super::damage::Damage;

/// One of an engine's files.
pub struct EngineFile {
    /// Relative to the engine's folder.
    pub path: PathBuf,
    /// Whether it is an SSTable: synced, never changed again, and with checksums of its own, so that a flush can
    /// hard-link it. A flush copies the other files, so they must be small.
    pub is_sstable: bool,
}

/// What an engine has for an engine key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Found {
    /// Its newest row.
    Row,
    /// Nothing, since it was never written.
    Nothing,
    /// Nothing, since its newest row was or may have been in a block that is damaged.
    Lost,
}

/// Rows by engine key, in a folder. It needs no log and need survive no crash, because a flush keeps the files that
/// [`Engine::freeze`] lists.
pub trait Engine: Send + Sync {
    /// Reads the row of each key into its equal share of `rows`, which must be the size that was put. Returns what was
    /// found for each key. There is at least one key, and ascending keys are fastest.
    fn get(&self, keys: &[u64], rows: &mut [u8]) -> Result<Vec<Found>>;
    /// Writes a row, and blocks while the disk is behind. After a [`Engine::write_failure`] it keeps the row in memory.
    fn put(&self, key: u64, row: &[u8]) -> Result<()>;
    /// The keys whose newest rows are in memory and not yet in a file, in no order.
    fn buffered(&self) -> Vec<u64>;
    /// Passes `visit` the rows of `keys` that are in the engine's files, in order.
    fn scan(&self, keys: Range<u64>, visit: &mut dyn FnMut(u64, &[u8]) -> ControlFlow<()>) -> Result<()>;
    /// Writes all rows to files, and passes `keep` the files from which the engine would reopen as it is now. They are
    /// valid until `keep` returns. If many of their rows are superseded by newer ones, it merges them first.
    /// No other method may be called meanwhile, except [`Engine::write_failure`].
    fn freeze(&self, keep: &mut dyn FnMut(&[EngineFile]) -> Result<()>) -> Result<()>;
    /// The first failure to write a file. No row was lost, but the engine writes no more files except in a freeze.
    fn write_failure(&self) -> Option<Error>;
    /// The size of its files.
    fn file_bytes(&self) -> u64;
    /// What it knows of damage to its files.
    fn damage(&self) -> &Damage;
}
