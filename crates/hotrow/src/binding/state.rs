//! A checkpoint as tensors in memory, for tables that share one learning rate and one initial bound.

pub use hotrow_backend::host::HostMemory;
pub use hotrow_store::checkpoint::Named;
use hotrow_store::{
    Contents,
    checkpoint::{Collector, Header, LearningRate, Reader},
};
pub use safetensors::Dtype;

use crate::{Result, Tables, error::ensure};

/// All of it but the tensors.
#[expect(missing_docs)]
pub struct Scalars {
    pub seed: u64,
    pub steps: u64,
    pub learning_rate: f64,
    pub initial_bound: f64,
}

/// [`Tables::save`], into memory.
pub fn state(tables: &mut Tables) -> Result<(Scalars, Vec<Named<HostMemory>>)> {
    let (header, collector) = tables.write_into(|header, listed| Collector::new(&header.contents, listed))?;
    let Header { contents: Contents { seed, steps, tables, .. }, learning_rates } = header;
    let learning_rate = learning_rates.first().map_or(0.0, |rate| rate.value);
    let is_shared = learning_rates.iter().all(|rate| rate.value == learning_rate);
    ensure!(is_shared, InvalidInput, "the tables differ in their learning rates, and a state holds one");
    Ok((Scalars { seed, steps, learning_rate, initial_bound: tables[0].initial_bound }, collector.finish()?))
}

/// [`Tables::load`], from memory.
pub fn load_state(tables: &mut Tables, scalars: &Scalars, tensors: &[Named<&[u8]>]) -> Result<()> {
    let Scalars { seed, steps, learning_rate, initial_bound } = *scalars;
    let open = |ours: Contents| {
        let mut contents = Contents { seed, steps, ..ours.clone() };
        contents.tables.iter_mut().for_each(|table| table.initial_bound = initial_bound);
        let learning_rates = vec![LearningRate { value: learning_rate, is_own: false }; contents.tables.len()];
        Reader::lent(Header { contents, learning_rates }, tensors, ours)
    };
    tables.read_from(open).map_err(|error| error.during("cannot load the state"))
}
