//! What a command-line program owes its user.

use std::{path::Path, process::ExitCode};

use anyhow::{Result, ensure};

/// Prints an error with its causes, on one line.
pub fn exit_code(outcome: Result<()>) -> ExitCode {
    outcome.inspect_err(|error| eprintln!("error: {error:#}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// Refuses to let the option `flag` write over the input.
pub fn check_output(flag: &str, output: &Path, input: &Path) -> Result<()> {
    let is_input = input.canonicalize().is_ok_and(|input| output.canonicalize().ok() == Some(input));
    ensure!(!is_input, "{flag} would overwrite the log itself");
    Ok(())
}
