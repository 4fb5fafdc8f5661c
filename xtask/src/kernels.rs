//! `cargo xtask kernels`.

use std::process::ExitCode;

use anyhow::{Context, Result};

use crate::{cargo, root, tools};

pub fn run(bless: bool) -> Result<ExitCode> {
    let mut command = cargo();
    command.args(["run", "--quiet", "--package=hotrow-budgets", "--"]).arg(root().join("shaders/budgets"));
    tools::provide_compilers(command.args(bless.then_some("--bless")))?;
    Ok(if command.status().context("cannot run cargo")?.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
