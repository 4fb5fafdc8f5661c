//! The `options` cases: what each option costs, on one shape of device tables.

use anyhow::{Context, Result, ensure};
use hotrow::{BadIds, Device, ErrorKind, Precision, Tables, TablesBuilder, f16};

use super::{
    bag_inputs::{Inputs, ROTATING_BATCHES, Rule, rotating},
    bag_shape::Shape,
    floats::Real,
};
use crate::meter::{Bench, Pace, Work};

const MAX_GRADIENT: f32 = 1.0;

/// Checks one variant on tables of its own, and measures it.
type Run = fn(&mut Trial) -> Result<()>;

pub const VARIANTS: [(&str, Run); 20] = [
    ("forward", |trial| trial.look_up::<f32>(trial.plain, Precision::F32, 32)),
    ("forward-to-f16", |trial| trial.look_up::<f16>(trial.plain, Precision::F32, 32)),
    ("forward-weighted", |trial| trial.look_up::<f32>(trial.weighted, Precision::F32, 32)),
    ("forward-f16", |trial| trial.look_up::<f32>(trial.plain, Precision::F16, 16)),
    ("forward-int8", |trial| trial.look_up::<f32>(trial.plain, Precision::Int8, 8)),
    ("forward-int4", |trial| trial.look_up::<f32>(trial.plain, Precision::Int4, 4)),
    ("forward-skipped", |trial| trial.bad_ids(BadIds::Skip, false)),
    ("forward-refused", |trial| trial.bad_ids(BadIds::Refuse, false)),
    ("train", |trial| trial.train_by(Rule::default())),
    ("train-weighted", |trial| trial.train(trial.weighted, trial.builder(), Rule::default(), f32::INFINITY)),
    ("weights-gradient", |trial| trial.weights_gradient()),
    ("train-skipped", |trial| trial.bad_ids(BadIds::Skip, true)),
    ("train-refused", |trial| trial.bad_ids(BadIds::Refuse, true)),
    ("train-unchecked", |trial| {
        trial.train(trial.plain, trial.builder().check_gradients(false), Rule::default(), f32::INFINITY)
    }),
    ("train-clipped", |trial| {
        trial.train(trial.plain, trial.builder().max_gradient(MAX_GRADIENT), Rule::default(), MAX_GRADIENT)
    }),
    ("train-sgd", |trial| trial.train_by(Rule::Sgd)),
    ("train-regularized", |trial| trial.train_by(Rule::Regularized)),
    ("train-adagrad", |trial| trial.train_by(Rule::Adagrad)),
    ("train-partial-adam", |trial| trial.train_by(Rule::PartialAdam)),
    ("train-adam", |trial| trial.train_by(Rule::Adam)),
];

pub struct Trial<'a, 'b> {
    bench: &'a mut Bench<'b>,
    variant: &'a str,
    plain: &'a Inputs<'a>,
    weighted: &'a Inputs<'a>,
}

pub fn run(bench: &mut Bench, shape: &Shape) -> Result<()> {
    let inputs = || Inputs::new(bench.device, shape, ROTATING_BATCHES);
    let (plain, weighted) = (&inputs()?, &inputs()?.weighted(bench.device)?);
    for (variant, run) in VARIANTS {
        if bench.wants(variant) {
            run(&mut Trial { bench, variant, plain, weighted }).context(variant)?;
        }
    }
    Ok(())
}

impl Trial<'_, '_> {
    fn builder(&self) -> TablesBuilder {
        self.plain.shape.builder(self.bench.device, Precision::F32).optimizer(Rule::default().optimizer())
    }

    fn look_up<T: Real>(&mut self, inputs: &Inputs, precision: Precision, weight_bits: usize) -> Result<()> {
        let tables = &mut inputs.shape.builder(self.bench.device, precision).build()?;
        // Quantized tables start as zeros, which would pass any check, and which the CPU would read from one page.
        if weight_bits <= 8 {
            let drawn = &mut inputs.shape.builder(self.bench.device, Precision::F32).build()?;
            (0..inputs.shape.tables)
                .map(|table| table.to_string())
                .try_for_each(|name| tables.copy_table(&name, drawn, &name))?;
        }
        inputs.check_forward(&inputs.read_rows(tables)?, &tables.lookup_as::<T>(&inputs.batches[0])?)?;
        let call = rotating(&inputs.batches, |batch| Ok(tables.lookup_as::<T>(batch)?));
        self.bench.repeat(self.variant, inputs.forward_bytes(weight_bits, size_of::<T>()), call)
    }

    fn train_by(&mut self, rule: Rule) -> Result<()> {
        self.train(self.plain, self.builder(), rule, f32::INFINITY)
    }

    fn train(&mut self, inputs: &Inputs, builder: TablesBuilder, rule: Rule, max_gradient: f32) -> Result<()> {
        let tables = &mut builder.optimizer(rule.optimizer()).build()?;
        let before = inputs.read_rows(tables)?;
        inputs.check_forward(&before, &inputs.train(tables, &inputs.batches[0])?)?;
        inputs.check_update(&before, &inputs.read_rows(tables)?, rule, max_gradient, 0.0)?;
        let bytes = inputs.train_bytes(32, tables)?;
        self.bench.repeat(self.variant, bytes, rotating(&inputs.batches, |batch| inputs.train(tables, batch)))
    }

    fn weights_gradient(&mut self) -> Result<()> {
        let (inputs, tables) = (self.weighted, &mut self.builder().build()?);
        let (rows, batch) = (inputs.read_rows(tables)?, tables.prefetch(&inputs.batches[0])?);
        inputs.check_weights_gradient(&rows, &tables.weights_gradient(&batch, &inputs.gradient)?)?;
        let call = || Ok(tables.weights_gradient(&batch, &inputs.gradient).map(drop)?);
        // It moves as many bytes as a weighted forward pass, in the other direction for the output and the weights.
        self.bench.repeat(self.variant, inputs.forward_bytes(32, 4), call)
    }

    /// Measures batches in which every id is outside its table.
    fn bad_ids(&mut self, policy: BadIds, training: bool) -> Result<()> {
        let (inputs, device) = (self.plain, self.bench.device);
        let bad = inputs.shape.batches(device, ROTATING_BATCHES, inputs.shape.rows(0) as i64)?;
        let tables = &mut self.builder().bad_ids(policy).build()?;
        let call = |tables: &mut Tables, batch: &_| {
            if training { inputs.train(tables, batch) } else { Ok(tables.lookup(batch)?) }
        };
        let output = call(tables, &bad[0])?;
        wait_under(policy, device)?;
        ensure!(output.read().is_err() == (policy == BadIds::Refuse), "the output does not follow the policy");
        ensure!(output.read()?.iter().all(|&pooled| pooled == 0.0) && tables.steps()? == 0, "bad ids had an effect");
        let work = &mut WithBadIds { policy, call: rotating(&bad, |batch| call(tables, batch)) };
        self.bench.measure(self.variant, Pace::Repeated, inputs.forward_bytes(0, 4), work).map(drop)
    }
}

/// Waits for batches of bad ids, and checks that they give an error exactly if `policy` refuses them.
fn wait_under(policy: BadIds, device: &Device) -> Result<()> {
    match device.wait() {
        Err(error) if policy == BadIds::Refuse && error.kind() == ErrorKind::InvalidInput => Ok(()),
        Ok(()) if policy == BadIds::Refuse => anyhow::bail!("bad ids were not refused"),
        outcome => Ok(outcome?),
    }
}

struct WithBadIds<F> {
    policy: BadIds,
    call: F,
}

impl<F: FnMut() -> Result<()>> Work for WithBadIds<F> {
    fn call(&mut self) -> Result<()> {
        // A call that returns an earlier batch's error has not queued its own batch, so it is made again.
        (self.call)().or_else(|error| match error.downcast_ref::<hotrow::Error>().map(hotrow::Error::kind) {
            Some(ErrorKind::InvalidInput) if self.policy == BadIds::Refuse => (self.call)(),
            _ => Err(error),
        })
    }

    fn wait(&mut self, device: &Device) -> Result<()> {
        wait_under(self.policy, device)
    }
}
