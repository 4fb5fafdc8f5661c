//! What the disk tier asks of an embedded database.

use std::{
    ops::{ControlFlow, Range},
    path::PathBuf,
};

use hotrow_backend::{Error, Result};

use super::damage::Damage;

/// One of an engine's files.
pub struct EngineFile {
    /// From the engine's folder.
    pub path: PathBuf,
    /// Whether it is synced, never changes again and carries its own checksums. The others must be small.
    pub is_sealed: bool,
}

/// What an engine has for a key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Found {
    /// Its newest row.
    Row,
    /// Nothing, since it was never written.
    Nothing,
    /// Nothing, since its newest row was or may have been in a block that is damaged.
    Lost,
}

/// Rows by key, in a folder. It need survive no crash: the store keeps the files of a [`Engine::freeze`] for that.
pub trait Engine: Send + Sync {
    /// Fills each key's share of `rows`, whose size is the one that was put, and says which keys had one. There is at
    /// least one key, and rising keys are fastest.
    fn get(&self, keys: &[u64], rows: &mut [u8]) -> Result<Vec<Found>>;
    /// Blocks while the disk is behind. After a [`Engine::setback`] it keeps the row in memory.
    fn put(&self, key: u64, row: &[u8]) -> Result<()>;
    /// The keys whose newest rows are not yet in its files, in no order.
    fn buffered(&self) -> Vec<u64>;
    /// Shows `visit` the rows of `keys` that are in its files, in order.
    fn scan(&self, keys: Range<u64>, visit: &mut dyn FnMut(u64, &[u8]) -> ControlFlow<()>) -> Result<()>;
    /// Writes all that was put, and shows `keep` the files from which it would open as it is now, which last that long.
    /// If many of their rows are hidden by newer ones, it merges them first.
    /// Nothing else may be called meanwhile, except [`Engine::setback`].
    fn freeze(&self, keep: &mut dyn FnMut(&[EngineFile]) -> Result<()>) -> Result<()>;
    /// The first failure to write. It lost nothing, but the engine writes no more unless it is frozen.
    fn setback(&self) -> Option<Error>;
    /// What it knows of damage to its files.
    fn damage(&self) -> &Damage;
}
