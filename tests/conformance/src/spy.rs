//! A wrapper around a store's engine, through which a case sees, delays or fails its calls.

use std::{
    ops::{ControlFlow, Range},
    sync::Arc,
};

use hotrow::{TablesBuilder, internals};
use hotrow_backend::{Error, Result};
use hotrow_store::disk::{Damage, DiskTuning, Engine, EngineFile, Found};

#[derive(Clone, Copy, PartialEq)]
pub enum Call<'a> {
    Get,
    Put(u64, &'a [u8]),
    Freeze,
}

type See = dyn Fn(Call<'_>) -> Result<()> + Send + Sync;

struct Spy(Box<dyn Engine>, Arc<See>);

/// Has `see` run before each call of the engine. It may delay the call, or fail it.
pub fn spied(builder: TablesBuilder, see: impl Fn(Call<'_>) -> Result<()> + Send + Sync + 'static) -> TablesBuilder {
    let see: Arc<See> = Arc::new(see);
    let wrap = move |engine| Box::new(Spy(engine, see.clone())) as Box<dyn Engine>;
    internals::disk_tuned(builder, DiskTuning { wrap: Some(Arc::new(wrap)), ..DiskTuning::default() })
}

impl Engine for Spy {
    fn get(&self, keys: &[u64], rows: &mut [u8]) -> Result<Vec<Found>> {
        keys.iter().try_for_each(|_| self.1(Call::Get)).and_then(|()| self.0.get(keys, rows))
    }

    fn put(&self, key: u64, row: &[u8]) -> Result<()> {
        self.1(Call::Put(key, row)).and_then(|()| self.0.put(key, row))
    }

    fn buffered(&self) -> Vec<u64> {
        self.0.buffered()
    }

    fn file_bytes(&self) -> u64 {
        self.0.file_bytes()
    }

    fn damage(&self) -> &Damage {
        self.0.damage()
    }

    fn scan(&self, keys: Range<u64>, visit: &mut dyn FnMut(u64, &[u8]) -> ControlFlow<()>) -> Result<()> {
        self.0.scan(keys, visit)
    }

    fn freeze(&self, keep: &mut dyn FnMut(&[EngineFile]) -> Result<()>) -> Result<()> {
        self.1(Call::Freeze).and_then(|()| self.0.freeze(keep))
    }

    fn write_failure(&self) -> Option<Error> {
        self.0.write_failure()
    }
}
