//! `hotrow verify`.

use std::path::PathBuf;

use hotrow_backend::{Result, ensure};
use hotrow_store::checkpoint::{Reader, Saved};

use crate::{complain, meter::Meter, print, with_saved};

/// Goes on past a damaged path, so that one run names them all.
pub fn run(paths: &[PathBuf]) -> Result<()> {
    let mut failed = 0;
    for path in paths {
        match with_saved(path, read_all) {
            Ok(rows) => print(format_args!("{}: {rows} rows, all sound", path.display()))?,
            Err(error) => failed += usize::from(complain(&error)),
        }
    }
    ensure!(failed == 0, InvalidInput, "{failed} of {} failed", paths.len());
    Ok(())
}

/// Returns how many rows there are.
fn read_all(saved: Saved<'_>) -> Result<usize> {
    let (mut meter, is_changes, mut rows) = (Meter::start("verifying", saved.bytes), saved.follows.is_some(), 0);
    let reader = Reader::of_all(saved)?;
    for (table, layout) in reader.contents().tables.iter().enumerate() {
        if is_changes {
            reader.read_removed(table)?;
        } else if layout.is_keyed() {
            reader.read_keys(table)?;
        }
        reader.read(table, |ids, words| {
            rows += ids.len();
            meter.advance(words)
        })?;
    }
    Ok(rows)
}
