//! `hotrow inspect`.

use std::path::Path;

use bytesize::ByteSize;
use hotrow_backend::Result;
use hotrow_store::{
    Lookups, OptimizerKind,
    checkpoint::{Form, Reader, Saved},
};
use serde::Serialize;

use crate::{print, with_saved};

#[derive(Serialize)]
struct Summary {
    kind: &'static str,
    is_sharded: bool,
    bytes: u64,
    steps: u64,
    seed: u64,
    optimizer: Option<OptimizerKind>,
    run: Option<String>,
    number: Option<u64>,
    lookups: Option<Lookups>,
    tables: Vec<TableSummary>,
}

#[derive(Serialize)]
struct TableSummary {
    name: String,
    /// Nothing if it is keyed.
    rows: Option<u64>,
    width: u32,
    precision: String,
    rows_written: u64,
    /// Those of the written rows, with their optimizer state.
    bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    keys_removed: Option<u64>,
}

pub fn run(path: &Path, is_json: bool) -> Result<()> {
    let summary = with_saved(path, summarize)?;
    if is_json { print(format_args!("{:#}", serde_json::json!(summary))) } else { print(describe(&summary)) }
}

fn summarize(saved: Saved<'_>) -> Result<Summary> {
    let reader = Reader::of_all(saved)?;
    let (saved, contents) = (reader.saved(), reader.contents());
    let table = |number: usize| {
        let (layout, rows_written) = (&contents.tables[number], reader.count(number)?);
        let removes = saved.follows.is_some() && layout.is_keyed();
        Ok(TableSummary {
            name: layout.name.clone(),
            rows: (!layout.is_keyed()).then_some(layout.rows),
            width: layout.width,
            precision: format!("{:?}", layout.precision).to_lowercase(),
            rows_written,
            bytes: rows_written.saturating_mul(contents.format(number).bytes() as u64),
            keys_removed: removes.then(|| reader.read_removed(number)).transpose()?.map(|keys| keys.len() as u64),
        })
    };
    Ok(Summary {
        kind: match saved.form {
            Form::Store => "store",
            Form::File | Form::Shards if saved.follows.is_some() => "changes",
            Form::File | Form::Shards => "checkpoint",
        },
        is_sharded: saved.form == Form::Shards,
        bytes: saved.bytes,
        steps: contents.steps,
        seed: contents.seed,
        optimizer: contents.optimizer,
        run: saved.position.map(|position| format!("{:016x}", position.run)),
        number: saved.position.map(|position| position.number),
        lookups: contents.lookups.clone(),
        tables: (0..contents.tables.len()).map(table).collect::<Result<_>>()?,
    })
}

fn describe(summary: &Summary) -> String {
    let Summary { kind, bytes, steps, seed, .. } = summary;
    let sharded = if summary.is_sharded { "sharded " } else { "" };
    let optimizer = serde_json::json!(summary.optimizer).as_str().unwrap_or("none").to_owned();
    let mut lines = vec![format!(
        "{sharded}{kind} of {}, at step {steps}, with seed {seed} and optimizer {optimizer}",
        ByteSize(*bytes)
    )];
    lines.extend(summary.run.iter().zip(summary.number).map(|(run, number)| format!("number {number} of run {run}")));
    let cells = summary.tables.iter().map(|table| {
        let removed = table.keys_removed.map(|count| format!(", and {count} removed")).unwrap_or_default();
        [
            table.name.escape_debug().to_string(),
            table.rows.map_or("keyed".into(), |rows| rows.to_string()),
            table.width.to_string(),
            table.precision.clone(),
            format!("{}{removed}", table.rows_written),
            ByteSize(table.bytes).to_string(),
        ]
    });
    let headings = ["table", "rows", "width", "precision", "written", "size"].map(String::from);
    let rows = Vec::from_iter([headings].into_iter().chain(cells));
    let width_of = |column: usize| rows.iter().map(|row| row[column].chars().count()).fold(0, usize::max);
    let widths: [usize; 6] = std::array::from_fn(width_of);
    for row in &rows {
        let padded =
            row.iter().zip(widths).map(|(cell, width)| cell.clone() + &" ".repeat(width + 2 - cell.chars().count()));
        lines.push(String::from_iter(padded).trim_end().into());
    }
    lines.join("\n")
}
