//! Two sets of the same tables that get the same random calls. One is resident, and the other behind tiny caches.

use std::path::Path;

use fastrand::Rng;
use hotrow::{
    Adam, Batch, CachePolicy, Device, Moment, Placement, Precision, Prefetched, Table, Tables, TablesBuilder, Tensor,
    internals::{self, Tuning},
};
use libtest_mimic::Failed;

/// Each table's name, rows, width and precision, and where the cached twin has it.
const TABLES: [(&str, u64, usize, Precision, Placement); 5] = [
    ("a", 3000, 8, Precision::F32, Placement::Host),
    ("b", 40, 8, Precision::F32, Placement::Host),
    ("c", 500, 33, Precision::F16, Placement::Host),
    ("d", 2000, 4, Precision::F32, Placement::Disk),
    ("e", 60, 8, Precision::F32, Placement::Device),
];
/// The same for the keyed tables, each with the keys that it sees at a time. New keys never stop coming.
const KEYED: [(&str, u64, usize, Precision, Placement); 4] = [
    ("admitting", 900, 8, Precision::F32, Placement::Host),
    ("capped", 2000, 8, Precision::F32, Placement::Host),
    ("stored", 700, 5, Precision::Bf16, Placement::Disk),
    ("resident", 50, 4, Precision::F32, Placement::Device),
];
const MOST_IN_FLIGHT: usize = 4;
const MOST_PENDING: usize = 3;
const MOST_SAMPLES: usize = 48;
const MOST_BAG: usize = 6;
/// A read waits for the device, which would hide a race. So up to this many outputs are kept, and then read together.
const MOST_UNREAD: usize = 40;
const WARM_UP_SAVES: usize = 40;

struct InFlight {
    handles: [Prefetched; 2],
    is_trainable: bool,
}

pub struct Twins {
    device: Device,
    rng: Rng,
    seed: u64,
    /// The twin on the device, and then the cached twin.
    tables: [Tables; 2],
    /// Loads each checkpoint. Building new tables each time would empty the pool of tensors, and hide its growth.
    loaded: Tables,
    in_flight: Vec<InFlight>,
    /// The batches in the pending gradient.
    pending: usize,
    /// Outputs of both twins that are not yet compared, each pair with its step.
    unread: Vec<(u64, [Tensor<f32>; 2])>,
    step: u64,
    rewound_at: u64,
    flushes: u64,
    saves: u64,
    folder: tempfile::TempDir,
}

fn both<T>(mut make: impl FnMut(usize) -> hotrow::Result<T>) -> hotrow::Result<[T; 2]> {
    Ok([make(0)?, make(1)?])
}

fn build(device: &Device, seed: u64, store: Option<&Path>) -> hotrow::Result<Tables> {
    let table = |(name, rows, width, precision, placement)| {
        let table = match name {
            "admitting" => Table::keyed(name, width).admit_after(3).expire_after(25),
            "capped" => Table::keyed(name, width).max_keys(300),
            "stored" => Table::keyed(name, width).admit_after(2).expire_after(40).max_keys(200),
            "resident" => Table::keyed(name, width).expire_after(5),
            _ => Table::new(name, rows, width),
        };
        table.precision(precision).placement(store.map_or(Placement::Device, |_| placement))
    };
    let builder = TABLES.into_iter().chain(KEYED).map(table).fold(Tables::builder(device), TablesBuilder::table);
    let builder = builder.optimizer(Adam::partial_rowwise(0.01).weight_decay(0.1)).seed(seed);
    let Some(store) = store else { return builder.build() };
    let policy = if seed.is_multiple_of(2) { CachePolicy::Frequency } else { CachePolicy::Lru };
    // Each path takes turns with each policy, and the buffers start so small that they must grow with batches in flight.
    let path = [internals::Path::Swapping, internals::Path::Staged, internals::Path::Direct][(seed % 3) as usize];
    let builder = internals::tuned(builder, Tuning { path: Some(path), starts_empty: true, ..Tuning::default() });
    builder.store(store).cache_bytes(16 << 10).host_cache_bytes(4 << 10).cache_policy(policy).build()
}

impl Twins {
    pub fn new(device: &Device, seed: u64) -> Result<Self, Failed> {
        let folder = tempfile::tempdir()?;
        let tables = [build(device, seed, None)?, build(device, seed, Some(&folder.path().join("store")))?];
        let loaded = build(device, seed, None)?;
        let (device, rng, in_flight, unread) = (device.clone(), Rng::with_seed(seed), Vec::new(), Vec::new());
        Ok(Self {
            device,
            rng,
            seed,
            tables,
            loaded,
            in_flight,
            pending: 0,
            unread,
            step: 0,
            rewound_at: 0,
            flushes: 0,
            saves: 0,
            folder,
        })
    }

    /// Brings the store's bounded caches and merges into use, which a short run would take for growth. So it would the room
    /// that keyed tables keep for their largest batch, so it ends with one that is larger than any that is drawn.
    pub fn warm_up(&mut self) -> Result<(), Failed> {
        (0..WARM_UP_SAVES).try_for_each(|_| self.run(3).and_then(|()| Ok(self.flush()?)).and_then(|()| self.save()))?;
        let samples = 4 * MOST_SAMPLES;
        let ids = Tensor::vector(&self.device, &vec![0; samples * (TABLES.len() + KEYED.len())])?;
        Ok(both(|twin| self.tables[twin].prefetch(&Batch::one_hot(samples, &ids))).map(drop)?)
    }

    /// Drops the batches in flight or pending, and starts the seed's calls again. The tables keep what they have learnt.
    pub fn rewind(&mut self) {
        self.in_flight.clear();
        self.tables.iter_mut().for_each(Tables::discard_gradient);
        self.pending = 0;
        (self.rng, self.rewound_at) = (Rng::with_seed(self.seed), self.step);
    }

    /// Each step takes one batch to its end.
    pub fn run(&mut self, steps: u64) -> Result<(), Failed> {
        for _ in 0..steps {
            self.step += 1;
            for _ in self.in_flight.len()..self.rng.usize(1..=MOST_IN_FLIGHT) {
                self.prefetch()?;
            }
            self.finish_a_batch()?;
            if self.pending >= self.rng.usize(1..=MOST_PENDING) {
                self.update()?;
            }
            match self.rng.usize(..200) {
                0..10 => {
                    let batch = self.batch()?;
                    self.unread.push((self.step, both(|twin| self.tables[twin].lookup(&batch))?));
                }
                10..14 => self.flush()?,
                14..16 => self.save()?,
                16..22 => self.compare_outputs()?,
                _ if self.unread.len() >= MOST_UNREAD => self.compare_outputs()?,
                _ => {}
            }
        }
        self.compare_outputs()
    }

    /// Compares every row, and says what was done.
    pub fn finish(mut self) -> Result<String, Failed> {
        self.flush()?;
        self.save()?;
        let [resident, cached] = &mut self.tables;
        compare_rows(resident, cached).map_err(|why| format!("seed {}, at the end: {why}", self.seed))?;
        for (name, ..) in KEYED {
            let stats = cached.key_stats(name)?;
            assert_eq!(stats, resident.key_stats(name)?, "seed {}, table {name}", self.seed);
            assert!(stats.expiries + stats.evictions > 0, "{stats:?}");
        }
        let (stats, trained) = (cached.cache_stats()?, cached.steps()?);
        assert!(trained > 0 && stats.evictions > 0 && stats.overflows > 0 && stats.write_backs > 0, "{stats:?}");
        let Self { step, flushes, saves, .. } = self;
        Ok(format!("{step} steps, {trained} trained, {flushes} flushes, {saves} saves, {stats:?}"))
    }

    fn batch(&mut self) -> hotrow::Result<Batch> {
        // Small batches leave ways unpinned, and so evict. Large ones overflow.
        let most = if ((self.step - self.rewound_at) / 20).is_multiple_of(2) { MOST_SAMPLES } else { MOST_SAMPLES / 8 };
        let (samples, mut ids, mut offsets) = (self.rng.usize(..=most), Vec::new(), vec![0]);
        for (number, (_, rows, ..)) in TABLES.into_iter().chain(KEYED).enumerate() {
            for _ in 0..samples {
                // Skewed, with hot rows that move on now and then.
                let id = |rng: &mut Rng| {
                    let rank = (rows as f64).powf(rng.f64()) as u64;
                    let key = (rank + self.step / 3).wrapping_mul(0xd1b5_4a32_d192_ed03);
                    (if number < TABLES.len() { (rank * 7919 + self.step / 700) % rows } else { key }) as i64
                };
                ids.extend((0..self.rng.usize(..=MOST_BAG)).map(|_| id(&mut self.rng)));
                offsets.push(ids.len() as i32);
            }
        }
        let batch = Batch::new(samples, &Tensor::vector(&self.device, &ids)?, &Tensor::vector(&self.device, &offsets)?);
        Ok(if self.rng.usize(..4) == 0 { batch.weights(&self.floats(&[ids.len()])?) } else { batch })
    }

    fn floats(&mut self, shape: &[usize]) -> hotrow::Result<Tensor<f32>> {
        let values: Vec<_> = (0..shape.iter().product()).map(|_: usize| self.rng.f32() - 0.5).collect();
        Tensor::upload(&self.device, &values, shape)
    }

    fn prefetch(&mut self) -> hotrow::Result<()> {
        let (batch, is_trainable) = (self.batch()?, self.rng.usize(..5) > 0);
        let prefetch = if is_trainable { Tables::prefetch } else { Tables::prefetch_forward_only };
        let handles = both(|twin| prefetch(&mut self.tables[twin], &batch))?;
        self.in_flight.push(InFlight { handles, is_trainable });
        Ok(())
    }

    /// Picks a batch in flight at random, and drops it, evaluates it, trains on it or adds it to the pending gradient.
    fn finish_a_batch(&mut self) -> hotrow::Result<()> {
        let InFlight { handles, is_trainable } = self.in_flight.swap_remove(self.rng.usize(..self.in_flight.len()));
        let fate = self.rng.usize(..10);
        if fate == 0 {
            return Ok(());
        }
        let outputs = both(|twin| self.tables[twin].forward(&handles[twin]))?;
        if is_trainable && fate > 1 {
            let gradient = self.floats(outputs[0].shape())?;
            let is_fused = fate > 4;
            let pass = if is_fused { Tables::backward } else { Tables::accumulate };
            self.tables.iter_mut().zip(handles).try_for_each(|(tables, handle)| pass(tables, handle, &gradient))?;
            self.pending += usize::from(!is_fused);
        }
        self.unread.push((self.step, outputs));
        Ok(())
    }

    /// Applies the pending gradient, half the time after clipping it.
    fn update(&mut self) -> hotrow::Result<()> {
        if self.rng.bool() {
            self.unread.push((self.step, both(|twin| self.tables[twin].clip_gradient_norm(5.0))?));
        }
        self.pending = 0;
        self.tables.iter_mut().try_for_each(Tables::update)
    }

    fn compare_outputs(&mut self) -> Result<(), Failed> {
        for (step, [resident, cached]) in self.unread.drain(..) {
            compare("an output", resident.read(), cached.read())
                .map_err(|why| format!("seed {}, step {step}: {why}", self.seed))?;
        }
        Ok(())
    }

    fn flush(&mut self) -> hotrow::Result<()> {
        self.flushes += 1;
        self.tables[1].flush()
    }

    /// Loads the cached twin's checkpoint into other tables, which must then match the resident twin.
    fn save(&mut self) -> Result<(), Failed> {
        self.saves += 1;
        let path = self.folder.path().join("checkpoint");
        self.tables[1].save(&path)?;
        self.loaded.load(&path)?;
        let compared = compare_rows(&mut self.tables[0], &mut self.loaded);
        Ok(compared.map_err(|why| format!("seed {}, the save at step {}: {why}", self.seed, self.step))?)
    }
}

fn compare(what: &str, one: hotrow::Result<Vec<f32>>, other: hotrow::Result<Vec<f32>>) -> Result<(), String> {
    let (one, other) = (one.map_err(|error| error.to_string())?, other.map_err(|error| error.to_string())?);
    // NaN would have the same bits in both, and hide all else.
    let is_same = one.iter().all(|value| value.is_finite())
        && bytemuck::cast_slice::<_, u32>(&one) == bytemuck::cast_slice::<_, u32>(&other);
    if is_same { Ok(()) } else { Err(format!("{what} differs, or is not finite")) }
}

fn compare_rows(one: &mut Tables, other: &mut Tables) -> Result<(), String> {
    let mut ids = Vec::from(TABLES.map(|(name, rows, ..)| (name, Vec::from_iter(0..rows))));
    for (name, ..) in KEYED {
        let [keys, others] = [&mut *one, &mut *other].map(|tables| {
            let found = tables.keys(name).and_then(|keys| Ok((keys, tables.key_stats(name)?.waiting)));
            found.map_err(|error| error.to_string())
        });
        if keys != others {
            return Err(format!("the keys of table {name} differ"));
        }
        ids.push((name, keys?.0.into_iter().map(i64::cast_unsigned).collect()));
    }
    for (name, ids) in ids {
        let ids = || ids.iter().copied();
        compare(&format!("table {name}"), one.read_rows(name, ids()), other.read_rows(name, ids()))?;
        for moment in [Moment::First, Moment::Second] {
            let [one, other] = [&mut *one, &mut *other].map(|tables| tables.read_state(name, ids(), moment));
            compare(&format!("the state of table {name}"), one, other)?;
        }
    }
    Ok(())
}
