//! Reading the logits, labels and segments.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use hotrow_examples::{
    delimited::{Delimited, check_classes},
    program::tell,
};

use crate::{Arguments, rows::Rows};

/// Rows of both labels, and the name of each segment.
pub struct Scored {
    pub rows: Rows,
    pub segments: Vec<String>,
}

impl Scored {
    pub fn read(arguments: &Arguments) -> Result<Self> {
        let file = Delimited::open(&arguments.file, &arguments.label, arguments.decimal)?;
        let (logit, label) = (file.column("--logit", &arguments.logit)?, file.column("--label", &arguments.label)?);
        let segment = arguments.segment.as_ref().map(|name| file.column("--segment", name)).transpose()?;
        let differ = logit != label && segment.is_none_or(|segment| segment != logit && segment != label);
        ensure!(differ, "--logit, --label and --segment must name different columns");

        let mut rows = Rows { segments: segment.map(|_| Vec::new()), ..Rows::default() };
        let (mut segments, mut numbers) = (Vec::new(), HashMap::new());
        let logits = file.numbers(logit);
        file.read_rows(label, |row, value| {
            let (line, logit, label) = (row.line, row.text(logit), row.text(label));
            let logit = logits.read(&logit).with_context(|| format!("line {line}, the logit"))?;
            ensure!(value == 0.0 || value == 1.0, "line {line}, the label: {label:?} is not 0 or 1");
            let number_of = |column| {
                *numbers.entry(row.bytes(column).to_owned()).or_insert_with(|| {
                    segments.push(row.text(column).into_owned());
                    segments.len() as i32 - 1
                })
            };
            let segment = segment.filter(|&column| !row.bytes(column).is_empty()).map_or(-1, number_of);
            rows.logits.push(logit);
            rows.labels.push(value == 1.0);
            rows.segments.iter_mut().for_each(|segments| segments.push(segment));
            Ok(())
        })?;
        check_classes(rows.len(), rows.labels.iter().filter(|&&label| label).count(), "check --label")?;
        ensure!(segment.is_none() || !segments.is_empty(), "--segment: that column is empty");
        if rows.logits.iter().all(|logit| (0.0..=1.0).contains(logit)) {
            tell("warning: every logit is from 0 to 1; if they are probabilities, give ln(p / (1 - p)) instead");
        }
        Ok(Self { rows, segments })
    }
}
