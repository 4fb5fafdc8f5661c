//! Reading the logits, labels and segments.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use hotrow_examples::delimited::{Delimited, number};

use crate::Arguments;

#[derive(Clone, Copy)]
pub struct Row {
    pub logit: f32,
    pub label: bool,
    /// -1 for none.
    pub segment: i32,
}

/// Rows of both labels, and the name of each segment.
pub struct Scored {
    pub rows: Vec<Row>,
    pub segments: Vec<String>,
}

fn label_in(cell: &str) -> Option<bool> {
    let numeric = || number(cell).filter(|label| [0.0, 1.0].contains(label)).map(|label| label == 1.0);
    cell.to_ascii_lowercase().parse().ok().or_else(numeric)
}

impl Scored {
    pub fn read(arguments: &Arguments) -> Result<Self> {
        let file = Delimited::open(&arguments.file)?;
        let (logit, label) = (file.column("--logit", &arguments.logit)?, file.column("--label", &arguments.label)?);
        let segment = arguments.segment.as_ref().map(|name| file.column("--segment", name)).transpose()?;
        let differ = logit != label && segment.is_none_or(|segment| segment != logit && segment != label);
        ensure!(differ, "--logit, --label and --segment must name different columns");

        let (mut rows, mut segments, mut numbers) = (Vec::new(), Vec::new(), HashMap::new());
        file.read_rows(|line, cells| {
            let (logit, label) = (&cells[logit], &cells[label]);
            let number_of = |name: &str| {
                *numbers.entry(name.to_owned()).or_insert_with(|| {
                    segments.push(name.to_owned());
                    segments.len() as i32 - 1
                })
            };
            rows.push(Row {
                logit: (logit.parse().ok().filter(|logit: &f32| !logit.is_nan()))
                    .with_context(|| format!("line {line}: the logit {logit:?} is not a number such as -1.25"))?,
                label: label_in(label).with_context(|| format!("line {line}: the label {label:?} is not 0 or 1"))?,
                segment: segment.map(|column| &cells[column]).filter(|name| !name.is_empty()).map_or(-1, number_of),
            });
            Ok(())
        })?;
        let positives = rows.iter().filter(|row| row.label).count();
        ensure!(0 < positives && positives < rows.len(), "{positives} of {} labels are 1; check --label", rows.len());
        ensure!(segment.is_none() || !segments.is_empty(), "--segment: that column is empty");
        if rows.iter().all(|row| (0.0..=1.0).contains(&row.logit)) {
            eprintln!("warning: every logit is from 0 to 1; if they are probabilities, give ln(p / (1 - p)) instead");
        }
        Ok(Self { rows, segments })
    }
}
