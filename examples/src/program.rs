//! What a command-line program owes its user.

use std::{
    fmt::Display,
    fs::{File, OpenOptions},
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

/// Prints an error with its causes, on one line. A reader such as `head` that has had enough is no error.
pub fn exit_code(outcome: Result<()>) -> ExitCode {
    match outcome {
        Err(error)
            if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) =>
        {
            tell(format_args!("error: {error:#}"));
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

/// Prints a line to standard error. Unlike `eprintln!`, it does not panic if nobody reads that.
pub fn tell(line: impl Display) {
    _ = writeln!(io::stderr(), "{line}");
}

/// Standard output.
pub struct Printer {
    /// Whether the program has files to write, and so goes on when a reader such as `head` has had enough.
    pub outlasts_reader: bool,
}

impl Write for Printer {
    fn write(&mut self, text: &[u8]) -> io::Result<usize> {
        match io::stdout().write(text) {
            Err(error) if self.outlasts_reader && error.kind() == io::ErrorKind::BrokenPipe => Ok(text.len()),
            written => written,
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush()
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

/// Finds out before a long run that `path` cannot be written, or is the input. An earlier file there stays as it is.
pub fn check_writable(flag: &str, path: &Path, input: Option<&Path>) -> Result<()> {
    ensure!(input.map(resolved) != Some(resolved(path)), "{flag} would overwrite the log itself");
    let probe = || if is_stream(path) { Ok(()) } else { begin_replacing(path).map(drop) };
    probe().with_context(|| format!("cannot write {}", path.display()))
}

/// Makes what `fill` writes the file at `path`. If that fails, an earlier file there stays as it is.
pub fn write_file(path: &Path, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let fill = |file: &File| {
        let mut buffered = BufWriter::new(file);
        fill(&mut buffered).and_then(|()| buffered.flush())
    };
    let write = || {
        if is_stream(path) {
            return fill(&File::create(path)?);
        }
        let partial = begin_replacing(path)?;
        fill(partial.as_file())?;
        partial.as_file().sync_all()?;
        Ok(partial.persist(resolved(path)).map(drop)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// A pipe or a device, such as `/dev/stdout`, is written and not replaced.
fn is_stream(path: &Path) -> bool {
    path.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir())
}

/// An empty file beside `path`, with the permissions of the file that it is to replace.
fn begin_replacing(path: &Path) -> io::Result<NamedTempFile> {
    let partial = tempfile::Builder::new().make_in(resolved(path).with_file_name(""), |new| File::create_new(new))?;
    if path.exists() {
        // Opening it refuses a folder, and a file that is read-only.
        partial.as_file().set_permissions(OpenOptions::new().append(true).open(path)?.metadata()?.permissions())?;
    }
    Ok(partial)
}
