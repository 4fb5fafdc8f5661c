//! Internal to the `hotrow` command, which the Python package has too. It needs no GPU, and reads a piece at a time.

mod convert;
mod inspect;
mod merge;
mod meter;
mod output;
mod verify;

use std::{
    ffi::OsString,
    io::{self, Write},
    path::{Path, PathBuf},
};

use clap::Parser;
use hotrow_backend::Result;
use hotrow_store::checkpoint::Saved;

/// Inspects, verifies and converts checkpoints, change files, stores and the folders of sharded models
#[derive(Parser)]
#[command(name = "hotrow", bin_name = "hotrow", version)]
enum Command {
    /// List the tables, the steps, the sizes and the rows that were written
    Inspect {
        /// A checkpoint, a change file, a store or a folder of shards
        path: PathBuf,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Read every row, and fail if anything is damaged
    Verify {
        /// Checkpoints, change files, stores or folders of shards
        #[arg(required = true)]
        paths: Vec<PathBuf>,
    },
    /// Write tables to a new checkpoint or store, and perhaps change them on the way
    Convert(convert::Arguments),
}

/// Runs a command line, and returns its exit status: 1 for a failure, and 2 for wrong arguments.
pub fn run(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let outcome = match Command::try_parse_from(arguments) {
        Ok(Command::Inspect { path, json }) => inspect::run(&path, json),
        Ok(Command::Verify { paths }) => verify::run(&paths),
        Ok(Command::Convert(arguments)) => convert::run(&arguments),
        Err(usage) => {
            _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    outcome.map_or_else(|error| complain(&error), |()| 0)
}

fn complain(error: &hotrow_backend::Error) -> u8 {
    _ = writeln!(io::stderr(), "hotrow: {error}");
    1
}

/// Prints a line. A reader that has gone, as `head` does, is no failure.
fn print(line: impl std::fmt::Display) -> Result<()> {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        Ok(()) | Err(_) => Ok(()),
    }
}

/// Runs `work` on what is at `path`, which its errors then name.
fn with_saved<T>(path: &Path, work: impl FnOnce(Saved<'static>) -> Result<T>) -> Result<T> {
    Saved::open(path).and_then(work).map_err(|error| error.during(path.display()))
}
