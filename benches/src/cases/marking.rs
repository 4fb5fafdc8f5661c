//! The `mark` cases: what it costs a training step to note its rows for the next change file.

use std::time::Instant;

use anyhow::Result;
use hotrow::{Precision, Table, Tables, internals};
use hotrow_results::median;

use super::{bag_inputs::Inputs, bag_shape::Shape};
use crate::meter::{Bench, Pace};

pub const VARIANTS: [&str; 1] = ["train"];
const BATCHES: usize = 64;
/// A difference of 1% is below the noise between runs. So rounds with and without marks alternate, on the same tables.
const PAIRS: usize = 40;
const STEPS_A_ROUND: usize = 16;

pub fn run(bench: &mut Bench, shape: &Shape) -> Result<()> {
    let (device, optimizer) = (bench.device, shape.optimizer.optimizer());
    let (inputs, row_bytes) =
        (Inputs::new(device, shape, BATCHES)?, |width| Table::new("", 1, width).bytes_per_row(optimizer).unwrap_or(0));
    let builder = shape.tables_builder(device, Precision::F32).cache_bytes(shape.cache_bytes(row_bytes));
    let (tables, mut batches) = (&mut builder.optimizer(optimizer).build()?, inputs.batches.iter().cycle());
    let mut step =
        |tables: &mut Tables| batches.by_ref().take(1).try_for_each(|batch| inputs.train(tables, batch).map(drop));
    let mut round = |tables: &mut Tables, is_marked: bool| -> Result<f64> {
        internals::track_changes(tables, is_marked)?;
        let start = Instant::now();
        (0..STEPS_A_ROUND).try_for_each(|_| step(tables))?;
        Ok(device.wait().map(|()| start.elapsed().as_secs_f64())?)
    };
    (0..shape.warm_steps / STEPS_A_ROUND).try_for_each(|number| round(tables, number % 2 == 0).map(drop))?;
    let pair = |number: usize| {
        // The order changes once for each turn of the batches, so that each side gets them all.
        let is_first = (number / 2).is_multiple_of(2);
        let (first, second) = (round(tables, is_first)?, round(tables, !is_first)?);
        Ok(if is_first { first / second } else { second / first })
    };
    let cost = median(&(0..PAIRS).map(pair).collect::<Result<Vec<_>>>()?) - 1.0;
    internals::track_changes(tables, true)?;
    if let Some(measured) = bench.measure(VARIANTS[0], Pace::Fresh(STEPS_A_ROUND), 0, &mut || step(tables))? {
        measured.notes.insert("marking_percent".into(), (1e4 * cost).round() / 100.0);
    }
    Ok(())
}
