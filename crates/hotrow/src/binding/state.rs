//! A checkpoint as tensors in memory, for tables that share one learning rate and one initial bound.

use std::collections::HashSet;

pub use hotrow_backend::host::HostMemory;
pub use hotrow_store::checkpoint::{Named, Scalars};
use hotrow_store::{
    Contents,
    checkpoint::{Collector, Reader},
};
pub use safetensors::Dtype;

use crate::{Result, Tables};

/// [`Tables::save`], into memory.
pub fn state(tables: &mut Tables) -> Result<(Scalars, Vec<Named<HostMemory>>)> {
    let (contents, collector) = tables.write_into(Collector::new)?;
    Ok((Scalars::of(&contents)?, collector.finish()?))
}

/// Waits, and returns that state's scalars alone.
pub fn scalars(tables: &Tables) -> Result<Scalars> {
    Ok(Scalars::of(&Contents { steps: tables.download_steps()?, ..tables.contents() })?)
}

/// [`Tables::load`], from memory. If some tables have no `NAME.weight` among the tensors, they and the seed stay.
pub fn load_state(tables: &mut Tables, scalars: &Scalars, tensors: &[Named<&[u8]>]) -> Result<()> {
    let names: HashSet<_> = tensors.iter().filter_map(|tensor| tensor.name.strip_suffix(".weight")).collect();
    let all = tables.contents();
    let given = all.only(|table| names.contains(&table.name[..]));
    let loaded = if given.tables.len() == all.tables.len() {
        tables.read_from(|ours| Reader::lent(*scalars, tensors, ours))
    } else {
        let rates = scalars.resumed_rates(&all);
        Reader::lent(*scalars, tensors, given).map_err(Into::into).and_then(|reader| tables.load_some(&reader, rates))
    };
    loaded.map_err(|error| error.during("cannot load the state"))
}
