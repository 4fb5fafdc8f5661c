//! Reading a click log: a label and some categorical columns for each row.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use crate::{
    delimited::{Delimited, number},
    generate::generate,
};

/// Which file to read, and how. Columns are given by name, by position from 1, or as a range: `rating`, `1`, `2-14`.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct LogArguments {
    /// A comma- or tab-separated log. Its first line is a header if no cell of it is a number. With no file, a log
    /// is generated
    pub file: Option<PathBuf>,
    /// The column of labels, by name or by position from 1
    #[arg(long, default_value = "1", requires = "file")]
    label: String,
    /// A label of at least this is a click
    #[arg(long, default_value_t = 1.0, requires = "file", allow_negative_numbers = true)]
    positive_at: f64,
    /// Columns to leave out, such as `timestamp` or `1,5-7`
    #[arg(long, default_value = "", requires = "file")]
    ignore: String,
    /// Columns of counts, to put in logarithmic buckets
    #[arg(long, default_value = "", requires = "file")]
    bucket: String,
}

/// A log, with each column's tokens numbered from 0.
pub struct Log {
    /// Whether each row is a click.
    pub labels: Vec<bool>,
    /// Each column's token for each row.
    pub columns: Vec<Vec<u32>>,
}

/// A column being read.
struct Column {
    position: usize,
    bucketed: bool,
    numbers: HashMap<String, u32>,
    tokens: Vec<u32>,
}

/// The token of a count above 2. Smaller counts and empty cells are their own tokens.
fn bucket(cell: &str) -> Result<Option<String>> {
    if cell.is_empty() {
        return Ok(None);
    }
    let count = number(cell).with_context(|| format!("{cell:?} is not a number, so --bucket cannot take it"))?;
    Ok((count > 2.0).then(|| format!("b{}", count.ln().powi(2) as u64)))
}

impl Column {
    fn push(&mut self, cell: &str) -> Result<()> {
        let bucket = if self.bucketed { bucket(cell)? } else { None };
        let (token, next) = (bucket.as_deref().unwrap_or(cell), self.numbers.len() as u32);
        let number = self.numbers.get(token).copied().unwrap_or(next);
        if number == next {
            self.numbers.insert(token.into(), number);
        }
        self.tokens.push(number);
        Ok(())
    }
}

impl LogArguments {
    /// Reads the log, or generates one from `seed`. Also says where it came from.
    pub fn load(&self, seed: u64) -> Result<(Log, String)> {
        let Some(path) = &self.file else { return Ok((generate(seed), "generated, since no file was given".into())) };
        Ok((self.parse(path).with_context(|| format!("cannot read {}", path.display()))?, path.display().to_string()))
    }

    fn parse(&self, path: &Path) -> Result<Log> {
        let file = Delimited::open(path)?;
        let (count, label) = (file.width(), file.column("--label", &self.label)?);
        let (ignored, bucketed) = (file.columns("--ignore", &self.ignore)?, file.columns("--bucket", &self.bucket)?);
        let column = |position| Column {
            position,
            bucketed: bucketed.contains(&position),
            numbers: HashMap::new(),
            tokens: Vec::new(),
        };
        let mut columns: Vec<_> =
            (0..count).filter(|position| *position != label && !ignored.contains(position)).map(column).collect();
        ensure!(!columns.is_empty(), "there is no column besides the label; cells must be separated by commas or tabs");

        let mut labels = Vec::new();
        file.read_rows(|line, record| {
            let value = number(&record[label])
                .with_context(|| format!("line {line}: the label {:?} is not a number", &record[label]))?;
            labels.push(value >= self.positive_at);
            for column in &mut columns {
                column
                    .push(&record[column.position])
                    .with_context(|| format!("line {line}, column {}", column.position + 1))?;
            }
            Ok(())
        })?;
        let clicks = labels.iter().filter(|&&click| click).count();
        ensure!(
            0 < clicks && clicks < labels.len(),
            "{clicks} of {} rows are clicks; check --label and --positive-at",
            labels.len()
        );
        Ok(Log { labels, columns: columns.into_iter().map(|column| column.tokens).collect() })
    }
}
