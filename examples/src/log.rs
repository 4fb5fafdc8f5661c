//! Reading a click log: a label and some categorical columns for each row.

use std::{
    collections::HashMap,
    fs::File,
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use csv::StringRecord;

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

fn number(cell: &str) -> Option<f64> {
    cell.parse().ok().filter(|value: &f64| value.is_finite())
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

/// The columns that `list` names, from 0.
fn positions(flag: &str, list: &str, header: Option<&StringRecord>, count: usize) -> Result<Vec<usize>> {
    let mut found = Vec::new();
    for part in list.split(',').map(str::trim).filter(|part| !part.is_empty()) {
        let names = || header.into_iter().flatten();
        let named =
            names().position(|name| name == part).or_else(|| names().position(|name| name.eq_ignore_ascii_case(part)));
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        match (named, first.parse::<usize>(), last.parse::<usize>()) {
            (Some(position), ..) => found.push(position),
            (None, Ok(first), Ok(last)) if 1 <= first && first <= last && last <= count => {
                found.extend(first - 1..last)
            }
            _ if header.is_some() => {
                bail!("{flag}: {part:?} is not among the columns {:?}", names().collect::<Vec<_>>())
            }
            _ => bail!("{flag}: {part:?} is not among the columns, which have no header and go from 1 to {count}"),
        }
    }
    Ok(found)
}

fn open(path: &Path) -> Result<csv::Reader<BufReader<File>>> {
    let mut file = BufReader::with_capacity(1 << 20, File::open(path)?);
    let start = file.fill_buf()?;
    ensure!(!start.contains(&0), "this is not UTF-8 text; if it is compressed or UTF-16, convert it first");
    let mut lines = start.split(|byte| b"\r\n".contains(byte));
    let first_line = lines.find(|line| !line.trim_ascii().is_empty()).unwrap_or_default();
    let delimiter = [b'\t', b',', b';'].into_iter().find(|delimiter| first_line.contains(delimiter)).unwrap_or(b',');
    Ok(csv::ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .trim(csv::Trim::All)
        .from_reader(file))
}

impl LogArguments {
    /// Reads the log at `path`.
    pub fn read(&self, path: &Path) -> Result<Log> {
        self.parse(path).with_context(|| format!("cannot read {}", path.display()))
    }

    fn parse(&self, path: &Path) -> Result<Log> {
        let is_blank =
            |record: &csv::Result<StringRecord>| record.as_ref().is_ok_and(|record| record.iter().all(str::is_empty));
        let mut records = open(path)?.into_records().filter(|record| !is_blank(record));
        let first = records.next().context("the file is empty")??;
        let (count, header) = (first.len(), first.iter().all(|cell| number(cell).is_none()).then_some(&first));
        let [label] = positions("--label", &self.label, header, count)?[..] else {
            bail!("--label must name one column")
        };
        let (ignored, bucketed) =
            (positions("--ignore", &self.ignore, header, count)?, positions("--bucket", &self.bucket, header, count)?);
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
        for record in header.is_none().then(|| Ok(first.clone())).into_iter().chain(records) {
            let record = record?;
            let line = record.position().map_or(0, csv::Position::line);
            ensure!(record.len() == count, "line {line} has {} cells, and the first line has {count}", record.len());
            let value = number(&record[label])
                .with_context(|| format!("line {line}: the label {:?} is not a number", &record[label]))?;
            labels.push(value >= self.positive_at);
            for column in &mut columns {
                column
                    .push(&record[column.position])
                    .with_context(|| format!("line {line}, column {}", column.position + 1))?;
            }
        }
        let clicks = labels.iter().filter(|&&click| click).count();
        ensure!(!labels.is_empty(), "the file has a header and no rows");
        ensure!(
            0 < clicks && clicks < labels.len(),
            "{clicks} of {} rows are clicks; check --label and --positive-at",
            labels.len()
        );
        Ok(Log { labels, columns: columns.into_iter().map(|column| column.tokens).collect() })
    }
}
