//! `hotrow convert`.

use std::{
    path::{Path, PathBuf},
    time::Instant,
};

use bytesize::ByteSize;
use clap::ValueEnum;
use hotrow_backend::{Encoding, Result, ensure, error};
use hotrow_store::{
    Contents, Lookups,
    checkpoint::{ChangeFiles, Fitting, Form, Reader, Saved},
};

use crate::{merge::Merged, meter, output, print, with_saved};

#[derive(clap::Args)]
pub struct Arguments {
    /// A checkpoint, a store or a folder of shards. It is only read
    input: PathBuf,
    /// The checkpoint to write, or with --store the folder
    output: PathBuf,
    /// Write a store
    #[arg(long)]
    store: bool,
    /// Give every table this precision. int8 and int4 are for serving, and keep the weights alone
    #[arg(long)]
    precision: Option<Precision>,
    /// Leave out the optimizer and its state
    #[arg(long)]
    weights_only: bool,
    /// Keep this table, and leave out those that are not named. It may be repeated
    #[arg(long = "table", value_name = "NAME")]
    tables: Vec<String>,
    /// Apply these change files, given in any order. Of a folder it takes those that follow the input
    #[arg(long, value_name = "PATH", num_args = 1..)]
    changes: Vec<PathBuf>,
    /// Replace the output if it is there
    #[arg(long)]
    overwrite: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Precision {
    #[value(alias = "fp32")]
    F32,
    #[value(alias = "fp16")]
    F16,
    Bf16,
    Int8,
    Int4,
}

impl Precision {
    fn encoding(self) -> Encoding {
        match self {
            Self::F32 => Encoding::F32,
            Self::F16 => Encoding::F16,
            Self::Bf16 => Encoding::Bf16,
            Self::Int8 => Encoding::Int8,
            Self::Int4 => Encoding::Int4,
        }
    }
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let (start, path) = (Instant::now(), &arguments.output);
    let fitting = Fitting { skips_extra_tables: true, ..Fitting::default() };
    let reader = with_saved(&arguments.input, |saved| {
        let wanted = arguments.wanted_of(saved.contents())?;
        Reader::new(saved, &wanted, &fitting)
    })?;
    let folder = arguments.check_output().map_err(|error| error.during(path.display()))?;
    meter::stop_gently()?;
    let mut merged = Merged::new(reader, &folder)?;
    let count = arguments.add_changes(&mut merged)?;
    let merges = if arguments.changes.is_empty() { String::new() } else { format!(", with {count} change files") };
    let written =
        if arguments.store { output::write_store(&merged, path) } else { output::write_checkpoint(&merged, path) };
    let bytes = written.map_err(|error| {
        error.during(format_args!("cannot convert {} to {}", arguments.input.display(), path.display()))
    })?;
    let (steps, time) = (merged.contents().steps, start.elapsed());
    print(format_args!("wrote {}: {} at step {steps}{merges}, in {time:.1?}", path.display(), ByteSize(bytes)))
}

impl Arguments {
    /// The tables that the output is to have.
    fn wanted_of(&self, given: &Contents) -> Result<Contents> {
        let unknown = Vec::from_iter(self.tables.iter().filter(|name| given.find_table(name).is_err()));
        let names = Vec::from_iter(given.tables.iter().map(|table| &table.name));
        ensure!(unknown.is_empty(), InvalidInput, "it has none of the tables {unknown:?}, but only {names:?}");
        let is_kept = |name: &String| self.tables.is_empty() || self.tables.contains(name);
        let mut wanted =
            Contents { built_seed: None, key_clock: 0, position: None, ..given.only(|table| is_kept(&table.name)) };
        wanted.lookups = given.lookups.clone().map(|Lookups { features, pooling, padding_key }| Lookups {
            features: features.into_iter().filter(is_kept).collect(),
            pooling,
            padding_key,
        });
        wanted.tables.iter_mut().for_each(|table| table.number = None);
        let precision = self.precision.map(Precision::encoding);
        if precision.is_some_and(Encoding::is_quantized) {
            return wanted.for_serving(precision);
        }
        wanted.tables.iter_mut().for_each(|table| table.precision = precision.unwrap_or(table.precision));
        if self.weights_only { wanted.for_serving(None) } else { Ok(wanted) }
    }

    /// Refuses an output that would replace something unasked, or touch an input. Returns the folder that it is in.
    fn check_output(&self) -> Result<PathBuf> {
        let absolute = std::path::absolute(&self.output)?;
        let folder = absolute.parent().unwrap_or(&absolute).canonicalize()?;
        let target = absolute.canonicalize().unwrap_or_else(|_| folder.join(absolute.file_name().unwrap_or_default()));
        if let Ok(found) = target.metadata().map(|found| found.file_type()) {
            let (fits, kind) = if self.store { (found.is_dir(), "folder") } else { (found.is_file(), "regular file") };
            ensure!(fits, InvalidInput, "it is no {kind}; a store is a folder, and needs --store");
        }
        let is_within = |inner: &Path, outer: &Path| {
            inner.ancestors().any(|each| same_file::is_same_file(each, outer).unwrap_or(false))
        };
        for input in self.changes.iter().chain([&self.input]) {
            // A new file may go in a folder of change files.
            let is_listing = *input != self.input && Saved::form_of(input).is_ok_and(|form| form == Form::Store);
            let is_touched = is_within(&target, input) && (!is_listing || target.exists());
            let holds_it = input.canonicalize().is_ok_and(|input| is_within(&input, &target));
            ensure!(!is_touched && !holds_it, InvalidInput, "it would change the input {}", input.display());
        }
        let is_free = !target.exists() || target.read_dir().is_ok_and(|mut entries| entries.next().is_none());
        ensure!(self.overwrite || is_free, InvalidInput, "it is already there; --overwrite replaces it");
        Ok(folder)
    }

    /// Returns how many files it has applied.
    fn add_changes(&self, merged: &mut Merged) -> Result<usize> {
        let (mut files, mut named, mut passed) = (ChangeFiles::default(), ChangeFiles::default(), Vec::new());
        for path in &self.changes {
            if Saved::form_of(path).is_ok_and(|form| form == Form::Store) {
                files.add_folder(path)?;
            } else if !files.add(path)? || !named.add(path)? {
                return Err(error!(InvalidInput, "{} is a checkpoint, and no change file", path.display()));
            }
        }
        while let Some(path) = files.take_next(merged.position()) {
            named.take_next(merged.position());
            passed.extend(merged.position());
            with_saved(&path, |saved| merged.add(saved))?;
        }
        named.check_none_left(merged.position())?;
        files.check_is_level(merged.position(), merged.contents().steps, &passed).map(|()| passed.len())
    }
}
