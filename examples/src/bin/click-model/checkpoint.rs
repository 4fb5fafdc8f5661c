//! `--checkpoint`. Every parameter is in a table, so the tables' checkpoint is the whole model.

use std::io::Write;

use anyhow::{Context, Result, ensure};
use hotrow_examples::{
    dataset::Dataset,
    program::{resolved, tell},
};

use crate::{
    Arguments, finite_logits,
    model::Model,
    run_mark::{OTHER_RUN, RunMark},
};

fn steps_an_epoch(data: &Dataset, arguments: &Arguments) -> u64 {
    data.train.len().div_ceil(arguments.batch.get()).max(1) as u64
}

/// Fails before the first epoch if the checkpoint could not be saved. It leaves no file, which a later run would load.
pub fn check_path(arguments: &Arguments) -> Result<()> {
    let Some(path) = &arguments.checkpoint else { return Ok(()) };
    for (other, what) in [(&arguments.log.file, "the log"), (&arguments.dump, "--dump"), (&arguments.store, "--store")]
    {
        ensure!(other.as_deref().map(resolved) != Some(resolved(path)), "--checkpoint has the same path as {what}");
    }
    // The checkpoint may be inside the store's folder, so that folder must exist.
    if let Some(store) = &arguments.store {
        std::fs::create_dir_all(store).with_context(|| format!("cannot make the folder {}", store.display()))?;
    }
    let probe = tempfile::tempfile_in(resolved(path).with_file_name(""));
    probe.map(drop).with_context(|| format!("cannot write {}", path.display()))
}

/// Loads the checkpoint, or draws initial weights if there is none. Returns how many epochs are already done.
pub fn resume_or_start(
    model: &mut Model<'_>,
    data: &Dataset,
    arguments: &Arguments,
    mark: &RunMark,
    out: &mut impl Write,
) -> Result<usize> {
    let path = match &arguments.checkpoint {
        Some(path) if path.try_exists().with_context(|| format!("cannot read {}", path.display()))? => path,
        _ => return model.draw_factors(arguments.seed).map(|()| 0),
    };
    // `load` would take a store's folder too, but the next save could not replace it.
    ensure!(path.is_file(), "--checkpoint {} is not a regular file", path.display());
    model.tables.load(path).with_context(|| format!("--checkpoint must be whole, and not from {OTHER_RUN}"))?;
    let steps = model.tables.steps()?;
    ensure!(steps > 0, "{} holds weights, and is not a checkpoint of this program", path.display());
    if model.tables.seed() == mark.of_sizes {
        tell(format_args!("note: {} was begun by release 0.1.0, which did not record the log", path.display()));
    } else {
        ensure!(model.tables.seed() == mark.full, "{} is from {OTHER_RUN}", path.display());
    }
    model.set_learning_rates(arguments.lr, arguments.linear_lr)?;
    let epochs = (steps / steps_an_epoch(data, arguments)) as usize;
    let surplus = if epochs > arguments.epochs { ", which is past --epochs" } else { "" };
    writeln!(out, "resumed    after epoch {epochs}{surplus}")?;
    Ok(epochs)
}

/// Saves the model, unless its logits for the last batch show that it has diverged. The old file then stays.
pub fn save(model: &mut Model<'_>, data: &Dataset, arguments: &Arguments) -> Result<()> {
    let Some(path) = &arguments.checkpoint else { return Ok(()) };
    let last_rows = data.train.end.saturating_sub(arguments.batch.get())..data.train.end;
    finite_logits(model, last_rows, arguments)?;
    Ok(model.tables.save(path)?)
}
