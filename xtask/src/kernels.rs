//! `cargo xtask kernels`.

use anyhow::Result;

use crate::{cargo, root, succeed, tools};

pub fn run(bless: bool) -> Result<()> {
    let mut command = cargo();
    command.args(["run", "--quiet", "--package=hotrow-budgets", "--"]).arg(root().join("shaders/budgets"));
    tools::provide_compilers(command.args(bless.then_some("--bless")))?;
    succeed(&mut command)
}
