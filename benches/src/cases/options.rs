//! The `options` cases: what each option costs, on one shape of device tables. FBGEMM does not run these.

use anyhow::{Result, ensure};
use fastrand::Rng;
use hotrow::{
    Adagrad, Adam, BadIds, Batch, Device, ErrorKind, Optimizer, Precision, RowwiseAdagrad, Sgd, Tensor, WeightDecay,
    f16,
};

use crate::{
    bags::{self, LEARNING_RATE, ROTATING_BATCHES, Shape, rotate},
    timing::{self, Figures},
};

type Variants = Vec<(&'static str, Figures)>;

struct Inputs<'a> {
    device: &'a Device,
    shape: &'a Shape,
    good: Vec<Batch>,
    gradient: Tensor<f32>,
}

pub fn run(device: &Device, shape: &Shape) -> Result<Variants> {
    let values = timing::normal(&mut Rng::with_seed(1), shape.batch * shape.tables * shape.dim);
    let gradient = Tensor::upload(device, &values, &[shape.batch, shape.tables * shape.dim])?;
    let inputs = Inputs { device, shape, good: batches(device, shape, 0)?, gradient };
    Ok([inputs.kinds_of_batch()?, inputs.bad_ids()?, inputs.optimizers()?, inputs.precisions()?].concat())
}

/// With `shift` added to every id.
fn batches(device: &Device, shape: &Shape, shift: i64) -> Result<Vec<Batch>> {
    let offsets = shape.offsets(device)?;
    let batch = |number| {
        let ids: Vec<_> = shape.draw_ids(number).into_iter().map(|id| id + shift).collect();
        Ok(Batch::new(shape.batch, &Tensor::upload(device, &ids, &[ids.len()])?, &offsets))
    };
    (0..ROTATING_BATCHES).map(batch).collect()
}

impl Inputs<'_> {
    fn trained(&self) -> hotrow::TablesBuilder {
        self.shape.builder(self.device, Precision::F32).optimizer(RowwiseAdagrad::new(LEARNING_RATE))
    }

    fn train(&self, tables: &mut hotrow::Tables, batches: &[Batch]) -> Result<Figures> {
        rotate(self.device, batches, |batch| bags::train(tables, batch, &self.gradient))
    }

    fn look_up(&self, tables: &mut hotrow::Tables, batches: &[Batch]) -> Result<Figures> {
        rotate(self.device, batches, |batch| Ok(tables.lookup(batch).map(drop)?))
    }

    fn kinds_of_batch(&self) -> Result<Variants> {
        let (mut tables, ids) = (self.trained().build()?, self.shape.tables * self.shape.batch * self.shape.bag);
        let weights = Tensor::upload(self.device, &timing::normal(&mut Rng::with_seed(2), ids), &[ids])?;
        let weighted: Vec<_> = self.good.iter().map(|batch| batch.clone().weights(&weights)).collect();
        let mut results = vec![
            ("forward", self.look_up(&mut tables, &self.good)?),
            ("train", self.train(&mut tables, &self.good)?),
            ("forward-to-f16", rotate(self.device, &self.good, |batch| Ok(tables.lookup_as::<f16>(batch).map(drop)?))?),
            ("forward-weighted", self.look_up(&mut tables, &weighted)?),
            ("train-weighted", self.train(&mut tables, &weighted)?),
        ];
        let handle = tables.prefetch(&weighted[0])?;
        let of_weights = || Ok(tables.weights_gradient(&handle, &self.gradient).map(drop)?);
        results.push(("weights-gradient", timing::warm_and_measure(self.device, of_weights)?));
        Ok(results)
    }

    fn bad_ids(&self) -> Result<Variants> {
        let bad = batches(self.device, self.shape, self.shape.rows as i64)?;
        let mut skipping = self.trained().bad_ids(BadIds::Skip).build()?;
        let mut results = vec![
            ("forward-skipped", self.look_up(&mut skipping, &bad)?),
            ("train-skipped", self.train(&mut skipping, &bad)?),
        ];
        ensure!(skipping.skipped_ids()? > 0 && skipping.steps()? == 0, "bad ids were not skipped");
        drop(skipping);

        // Each wait returns the error, so these end their rounds themselves.
        let mut refusing = self.trained().build()?;
        let refused = || {
            let is_refused = self.device.wait().is_err_and(|error| error.kind() == ErrorKind::InvalidInput);
            ensure!(is_refused, "bad ids were not refused");
            Ok(())
        };
        let look_up = || Ok(refusing.lookup(&bad[0]).map(drop)?);
        results.push(("forward-refused", timing::warm_and_measure_until(self.device, look_up, refused)?));
        let train = || bags::train(&mut refusing, &bad[0], &self.gradient);
        results.push(("train-refused", timing::warm_and_measure_until(self.device, train, refused)?));
        Ok(results)
    }

    fn optimizers(&self) -> Result<Variants> {
        let with = |optimizer: Optimizer| self.trained().optimizer(optimizer);
        let regularized = RowwiseAdagrad::new(LEARNING_RATE).weight_decay(WeightDecay::L2(0.01)).max_norm(1.0);
        let builders = [
            ("train-checked", self.trained().check_gradients(true)),
            ("train-clipped", self.trained().max_gradient(1.0)),
            ("train-sgd", with(Sgd::new(LEARNING_RATE).into())),
            ("train-regularized", with(regularized.into())),
            ("train-adagrad", with(Adagrad::new(LEARNING_RATE).into())),
            ("train-partial-adam", with(Adam::partial_rowwise(LEARNING_RATE).into())),
            ("train-adam", with(Adam::new(LEARNING_RATE).into())),
        ];
        builders.into_iter().map(|(name, builder)| Ok((name, self.train(&mut builder.build()?, &self.good)?))).collect()
    }

    fn precisions(&self) -> Result<Variants> {
        let precisions =
            [("forward-f16", Precision::F16), ("forward-int8", Precision::Int8), ("forward-int4", Precision::Int4)];
        let time = |(name, precision)| {
            Ok((name, self.look_up(&mut self.shape.builder(self.device, precision).build()?, &self.good)?))
        };
        precisions.into_iter().map(time).collect()
    }
}

#[test]
fn a_small_shape_runs_every_variant() {
    let shape = serde_json::json!({"tables": 2, "rows": 100, "dim": 8, "batch": 16, "bag": 3, "alpha": 1.05});
    let results =
        run(&Device::open(hotrow::BackendKind::Cpu).unwrap(), &serde_json::from_value(shape).unwrap()).unwrap();
    assert!(results.len() == 20 && results.iter().all(|(_, figures)| figures[0].1 > 0.0));
}
