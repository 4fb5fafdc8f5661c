//! Reading a click log: a label and some categorical columns for each row.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use crate::{
    delimited::{Decimal, Delimited, Numbers, Row, check_classes},
    generate::generate,
};

/// Which file to read, and how. Columns are given by name, by position from 1, or as a range: `rating`, `1`, `2-14`.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct LogArguments {
    /// A log with commas, tabs, semicolons, `|` or `::`, which may be gzipped. With no file, a log is generated
    pub file: Option<PathBuf>,
    /// The column of labels, by name or by position from 1
    #[arg(long, default_value = "1", requires = "file")]
    label: String,
    /// A label of at least this is a click. True and yes count as 1, and false and no as 0
    #[arg(long, default_value_t = 1.0, requires = "file", allow_negative_numbers = true)]
    positive_at: f64,
    /// Columns to leave out, such as `timestamp` or `1,5-7`
    #[arg(long, default_value = "", requires = "file")]
    ignore: String,
    /// Columns of counts, to put in logarithmic buckets
    #[arg(long, default_value = "", requires = "file")]
    bucket: String,
    /// The decimal mark, for a file whose numbers leave it in doubt
    #[arg(long, requires = "file")]
    decimal: Option<Decimal>,
}

/// How a log holds a token: as its number within its column, from 0, or as a key.
pub trait Token: Copy + From<u32> {
    /// The token for `text`. `numbers` has the column's numbers so far.
    fn of(text: &[u8], numbers: &mut HashMap<Box<[u8]>, u32>) -> Self;
}

impl Token for u32 {
    fn of(text: &[u8], numbers: &mut HashMap<Box<[u8]>, u32>) -> Self {
        let next = numbers.len() as u32;
        numbers.get(text).copied().unwrap_or_else(|| *numbers.entry(text.into()).or_insert(next))
    }
}

/// A key is a hash, so it needs no dictionary.
impl Token for i64 {
    fn of(text: &[u8], _: &mut HashMap<Box<[u8]>, u32>) -> Self {
        xxhash_rust::xxh3::xxh3_64(text).cast_signed()
    }
}

/// A log's labels and tokens.
pub struct Log<T = u32> {
    /// Whether each row is a click.
    pub labels: Vec<bool>,
    /// Each column's token for each row.
    pub columns: Vec<Vec<T>>,
}

/// A column being read.
struct Column<T> {
    position: usize,
    /// Reads the column's counts, if `--bucket` names it.
    counts: Option<Numbers>,
    numbers: HashMap<Box<[u8]>, u32>,
    tokens: Vec<T>,
    is_blank: bool,
}

/// The token of a count above 2. Smaller counts and empty cells are their own tokens.
fn bucket(counts: Numbers, cell: &str) -> Result<Option<String>> {
    if cell.is_empty() {
        return Ok(None);
    }
    let count = counts.finite(cell)?;
    Ok((count > 2.0).then(|| format!("b{}", count.ln().powi(2) as u64)))
}

impl<T: Token> Column<T> {
    fn push(&mut self, row: &Row) -> Result<()> {
        let bucket = self.counts.map(|counts| bucket(counts, &row.text(self.position))).transpose()?.flatten();
        let token = bucket.as_ref().map_or(row.bytes(self.position), String::as_bytes);
        self.tokens.push(T::of(token, &mut self.numbers));
        self.is_blank &= token.is_empty();
        Ok(())
    }
}

impl LogArguments {
    /// Reads the log, or generates one from `seed`. Also says where it came from.
    pub fn load<T: Token>(&self, seed: u64) -> Result<(Log<T>, String)> {
        let Some(path) = &self.file else { return Ok((generate(seed), "generated, since no file was given".into())) };
        Ok((self.parse(path).with_context(|| format!("cannot read {}", path.display()))?, path.display().to_string()))
    }

    fn parse<T: Token>(&self, path: &Path) -> Result<Log<T>> {
        let file = Delimited::open(path, &self.label, self.decimal)?;
        let (count, label) = (file.width(), file.column("--label", &self.label)?);
        let (ignored, bucketed) = (file.columns("--ignore", &self.ignore)?, file.columns("--bucket", &self.bucket)?);
        let column = |position| Column {
            position,
            counts: bucketed.contains(&position).then(|| file.numbers(position)),
            numbers: HashMap::new(),
            tokens: Vec::new(),
            is_blank: true,
        };
        let mut columns: Vec<_> =
            (0..count).filter(|position| *position != label && !ignored.contains(position)).map(column).collect();

        let (mut labels, last_is_unnamed) = (Vec::new(), file.last_is_unnamed());
        file.read_rows(label, |row, value| {
            labels.push(value >= self.positive_at);
            for column in &mut columns {
                column
                    .push(row)
                    .with_context(|| format!("line {}, column {} of --bucket", row.line, column.position + 1))?;
            }
            Ok(())
        })?;
        columns.pop_if(|last| last_is_unnamed && last.position + 1 == count && last.is_blank);
        ensure!(!columns.is_empty(), "there is no column besides the label");
        check_classes(labels.len(), labels.iter().filter(|&&click| click).count(), "check --label and --positive-at")?;
        Ok(Log { labels, columns: columns.into_iter().map(|column| column.tokens).collect() })
    }
}
