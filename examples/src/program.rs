//! What a command-line program owes its user.

use std::{
    fs::OpenOptions,
    io,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, ensure};

/// Prints an error with its causes, on one line. A reader such as `head` that has had enough is no error.
pub fn exit_code(outcome: Result<()>) -> ExitCode {
    match outcome {
        Err(error)
            if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) =>
        {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

/// One spelling for each file, which need not exist yet.
pub fn resolved(path: &Path) -> PathBuf {
    let in_folder = || {
        let path = std::path::absolute(path).ok()?;
        Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
    };
    path.canonicalize().ok().or_else(in_folder).unwrap_or_else(|| path.into())
}

/// Refuses to let the option `flag` write over the input.
pub fn check_output(flag: &str, output: &Path, input: &Path) -> Result<()> {
    ensure!(resolved(output) != resolved(input), "{flag} would overwrite the log itself");
    Ok(())
}

/// Finds out before a long run that `path` cannot be written, or is the input. An earlier file there stays as it is.
pub fn check_writable(flag: &str, path: &Path, input: Option<&Path>) -> Result<()> {
    let opened = OpenOptions::new().create(true).append(true).open(path);
    opened.with_context(|| format!("cannot write {}", path.display()))?;
    input.into_iter().try_for_each(|input| check_output(flag, path, input))
}
