//! Reading text whose cells are separated by tabs, commas or semicolons.

use std::{
    fs::File,
    io::{BufRead, BufReader},
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};
use csv::StringRecord;

/// The finite number in a cell.
pub fn number(cell: &str) -> Option<f64> {
    cell.parse().ok().filter(|value: &f64| value.is_finite())
}

fn reader(path: &Path) -> Result<csv::Reader<BufReader<File>>> {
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

/// A file whose first line has been read. That is a header if no cell of it is a number.
pub struct Delimited {
    first: StringRecord,
    rest: Box<dyn Iterator<Item = csv::Result<StringRecord>>>,
}

impl Delimited {
    /// Opens a file that has at least one line.
    pub fn open(path: &Path) -> Result<Self> {
        let is_blank =
            |record: &csv::Result<StringRecord>| record.as_ref().is_ok_and(|record| record.iter().all(str::is_empty));
        let mut rest = Box::new(reader(path)?.into_records().filter(move |record| !is_blank(record)));
        Ok(Self { first: rest.next().context("the file is empty")??, rest })
    }

    /// Cells in each line.
    pub fn width(&self) -> usize {
        self.first.len()
    }

    fn header(&self) -> Option<&StringRecord> {
        self.first.iter().all(|cell| number(cell).is_none()).then_some(&self.first)
    }

    /// The columns, from 0, that the option `flag` lists: by name, by position from 1, or as a range.
    pub fn columns(&self, flag: &str, list: &str) -> Result<Vec<usize>> {
        let (header, count) = (self.header(), self.width());
        let mut found = Vec::new();
        for part in list.split(',').map(str::trim).filter(|part| !part.is_empty()) {
            let names = || header.into_iter().flatten();
            let named = names()
                .position(|name| name == part)
                .or_else(|| names().position(|name| name.eq_ignore_ascii_case(part)));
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

    /// The same for an option that names one.
    pub fn column(&self, flag: &str, name: &str) -> Result<usize> {
        let [column] = self.columns(flag, name)?[..] else { bail!("{flag} must name one column") };
        Ok(column)
    }

    /// Passes each row, of which there is at least one, to `read` with the number of its line.
    pub fn read_rows(self, mut read: impl FnMut(u64, &StringRecord) -> Result<()>) -> Result<()> {
        let (count, first_row) = (self.width(), self.header().is_none().then_some(Ok(self.first)));
        let mut rows = first_row.into_iter().chain(self.rest).peekable();
        ensure!(rows.peek().is_some(), "the file has a header and no rows");
        rows.try_for_each(|row| {
            let row = row?;
            let line = row.position().map_or(0, csv::Position::line);
            ensure!(row.len() == count, "line {line} has {} cells, and the first line has {count}", row.len());
            read(line, &row)
        })
    }
}
