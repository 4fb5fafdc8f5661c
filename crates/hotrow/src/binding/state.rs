//! A checkpoint as tensors in memory, for tables that share one learning rate and one initial bound.

use std::{collections::HashSet, path::Path};

pub use hotrow_backend::host::HostMemory;
pub use hotrow_store::{
    OptimizerKind,
    checkpoint::{Named, Scalars},
};
use hotrow_store::{
    checkpoint::{Collector, Fitting, Reader},
    disk::DiskStore,
};
pub use safetensors::Dtype;

use crate::{
    Result, Tables,
    io::{Saving, current_contents},
};

/// [`Tables::save`], into memory.
pub fn state(tables: &mut Tables) -> Result<(Scalars, Vec<Named<HostMemory>>)> {
    let (contents, collector) = tables.io().write_into(true, Collector::new)?;
    Ok((Scalars::of(&contents)?, collector.finish()?))
}

/// [`Tables::save`], perhaps as if the tables had no optimizer, so that tables with any can load the file. One that
/// `is_private` only carries the rows to other tables, and starts no run of change files.
pub fn save_as(tables: &mut Tables, path: &Path, with_state: bool, is_private: bool) -> Result<()> {
    tables.io().save(path, Saving { with_state, is_private })
}

/// The place in its sequence of the last checkpoint or change file, if the tables are still as it has them.
pub fn position(tables: &mut Tables) -> Option<String> {
    tables.io().level_position().map(String::from)
}

/// The optimizer that a store was last flushed with, if it has a flush and an optimizer.
pub fn stored_optimizer(store: &Path) -> Result<Option<OptimizerKind>> {
    Ok(DiskStore::flushed_contents(store)?.and_then(|contents| contents.optimizer))
}

/// Waits, and returns the seed, the step count and the learning rate that [`state`] would give.
pub fn scalars(tables: &Tables) -> Result<Scalars> {
    Scalars::of(&current_contents(&tables.catalog, &tables.pipeline, &tables.settings)?)
}

/// Adds the keys that a state's tensors have for one keyed table, in place of all its own if it `replaces` them. Nothing else
/// changes. Unless it replaces them, it takes time that follows the new keys.
pub fn add_keys(tables: &mut Tables, table: &str, tensors: &[Named<&[u8]>], replaces: bool) -> Result<()> {
    tables.catalog.keyed_number_of(table)?;
    let given = tables.settings.contents(&tables.catalog).only(|ours| ours.name == table);
    let reader = Reader::in_memory(Scalars::of(&given)?, tensors, &given);
    reader
        .and_then(|reader| tables.io().load_keys(&reader, replaces))
        .map_err(|error| error.during("cannot load the keys"))
}

/// [`Tables::load`], from memory. If some tables have no `NAME.weight` among the tensors, they and the seed stay.
pub fn load_state(tables: &mut Tables, scalars: &Scalars, tensors: &[Named<&[u8]>]) -> Result<()> {
    let names: HashSet<_> = tensors.iter().filter_map(|tensor| tensor.name.strip_suffix(".weight")).collect();
    let all = tables.settings.contents(&tables.catalog);
    let given = all.only(|table| names.contains(&table.name[..]));
    let loaded = if given.tables.len() == all.tables.len() {
        let reader = tables.pipeline.check_none_alive().and_then(|()| Reader::in_memory(*scalars, tensors, &all));
        reader.and_then(|reader| tables.io().replace_with(&reader, &Fitting::default()))
    } else {
        let rates = scalars.resumed_rates(&all);
        Reader::in_memory(*scalars, tensors, &given).and_then(|reader| tables.io().load_some(&reader, rates))
    };
    loaded.map_err(|error| error.during("cannot load the state"))
}
