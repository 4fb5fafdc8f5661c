//! A training run whose every value follows from its step counter.

use std::path::Path;

use hotrow::{
    Adam, BackendKind, Batch, Device, Moment, Placement, Precision, Result, Table, Tables, TablesBuilder, Tensor,
    internals,
};
use hotrow_store::disk::DiskTuning;

const ROWS: u64 = 400;
const SAMPLES: usize = 48;
/// Each table's name, width, precision, and placement over a store. Those from [`FIRST_KEYED`] on are keyed.
const TABLES: [(&str, usize, Precision, Placement); 6] = [
    ("0", 8, Precision::F32, Placement::Disk),
    ("1", 5, Precision::F16, Placement::Disk),
    ("2", 2, Precision::F32, Placement::Device),
    ("3", 3, Precision::Bf16, Placement::Host),
    ("4", 6, Precision::F32, Placement::Disk),
    ("5", 2, Precision::F16, Placement::Host),
];
const FIRST_KEYED: usize = 4;

pub struct Model {
    device: Device,
    pub tables: Tables,
}

impl Model {
    /// Its caches and the engine's buffers are so small that files are written and merged at almost every step.
    pub fn on_disk(store: &Path) -> Result<Self> {
        Self::new(None, |builder| {
            let builder = builder.store(store).cache_bytes(4 << 10).host_cache_bytes(8 << 10);
            internals::disk_tuned(builder, DiskTuning { buffer_bytes: Some(12 << 10), ..DiskTuning::default() })
        })
    }

    pub fn in_memory() -> Result<Self> {
        Self::new(Some(Placement::Device), |builder| builder)
    }

    fn new(placement: Option<Placement>, settle: impl FnOnce(TablesBuilder) -> TablesBuilder) -> Result<Self> {
        let device = Device::open(BackendKind::Cpu)?;
        let table = |(name, width, precision, usual): (&str, _, _, _)| {
            let table = match name {
                "4" => Table::keyed(name, width).expire_after(6),
                "5" => Table::keyed(name, width).admit_after(2).expire_after(9).max_keys(40),
                _ => Table::new(name, ROWS, width),
            };
            table.precision(precision).placement(placement.unwrap_or(usual))
        };
        let builder = TABLES.into_iter().map(table).fold(Tables::builder(&device), TablesBuilder::table);
        let builder = builder.optimizer(Adam::new(0.1)).seed(7);
        Ok(Self { tables: settle(builder).build()?, device })
    }

    /// Trains step number `steps`, counted from 0.
    pub fn train(&mut self, steps: u64) -> Result<()> {
        let (mut rng, width) = (fastrand::Rng::with_seed(steps), TABLES.iter().map(|table| table.1).sum());
        let mut ids: Vec<_> = (0..TABLES.len() * SAMPLES).map(|_| rng.i64(0..ROWS as i64)).collect();
        // New keys keep coming, so a row soon belongs to another key than it did at the last flush.
        ids[FIRST_KEYED * SAMPLES..].iter_mut().for_each(|id| *id = (*id / 2 - 10 * steps as i64) << 40);
        let gradient: Vec<_> = (0..SAMPLES * width).map(|_| rng.f32() - 0.5).collect();
        let batch =
            self.tables.prefetch(&Batch::one_hot(SAMPLES, &Tensor::upload(&self.device, &ids, &[ids.len()])?))?;
        self.tables.backward(batch, &Tensor::upload(&self.device, &gradient, &[SAMPLES, width])?)
    }

    fn values(&mut self) -> Result<Values> {
        let mut values = Values::default();
        for (number, (table, ..)) in TABLES.into_iter().enumerate() {
            let mut ids = Vec::from_iter(0..ROWS);
            if number >= FIRST_KEYED {
                ids = self.tables.keys(table)?.into_iter().map(i64::cast_unsigned).collect();
                values.keys.push((ids.clone(), self.tables.key_stats(table)?.waiting));
            }
            values.floats.extend(self.tables.read_rows(table, ids.clone())?);
            values.floats.extend(self.tables.read_state(table, ids.clone(), Moment::First)?);
            values.floats.extend(self.tables.read_state(table, ids, Moment::Second)?);
        }
        Ok(values)
    }
}

#[derive(Default, PartialEq)]
struct Values {
    floats: Vec<f32>,
    /// Each keyed table's keys, and how many more are waiting.
    keys: Vec<(Vec<u64>, u64)>,
}

/// The values after each step, from tables that never see a file.
pub struct History {
    model: Model,
    values: Vec<Values>,
}

impl History {
    pub fn new() -> Result<Self> {
        let mut model = Model::in_memory()?;
        Ok(Self { values: vec![model.values()?], model })
    }

    /// Checks that every row and moment belongs to the model's step counter, and returns the counter.
    pub fn whole_steps(&mut self, model: &mut Model) -> Result<u64> {
        let steps = model.tables.steps()?;
        while self.values.len() as u64 <= steps {
            self.model.train(self.values.len() as u64 - 1)?;
            self.values.push(self.model.values()?);
        }
        assert!(model.values()? == self.values[steps as usize], "the rows are not those of step {steps}");
        Ok(steps)
    }

    pub fn of_store(&mut self, store: &Path) -> Result<u64> {
        self.whole_steps(&mut Model::on_disk(store)?)
    }

    pub fn of_checkpoint(&mut self, path: &Path) -> Result<u64> {
        let mut model = Model::in_memory()?;
        model.tables.load(path)?;
        self.whole_steps(&mut model)
    }
}
