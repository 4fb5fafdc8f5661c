//! `cargo xtask installs`: the Python package as someone gets it who has no checkout.

use std::{ffi::OsString, path::Path};

use anyhow::{Context, Result, ensure};

use crate::{
    printed,
    python::{Environment, only_entry, package},
    root, succeed,
};

/// The oldest and the newest that docs/pytorch.md names.
const TORCH_RELEASES: [&str; 2] = ["2.5.0", "2.16.0"];

pub fn run() -> Result<()> {
    let (outside, tools) = (tempfile::tempdir()?, Environment::tools()?);
    let (sdists, builds) = (outside.path().join("sdists"), outside.path().join("target"));
    succeed(tools.program("maturin").args(["sdist", "--out"]).arg(&sdists).current_dir(package()))?;
    // The sdist is first, since Cargo would take an earlier build for that of its files, which have old dates.
    let sources: [(&str, OsString); 3] = [
        ("an sdist", only_entry(&sdists)?.into()),
        ("the git URL", format!("git+file://{}#subdirectory=crates/hotrow-py", root().display()).into()),
        ("the checkout's wheel", package().into()),
    ];
    let environments = TORCH_RELEASES.iter().map(|release| with_torch(release)).collect::<Result<Vec<_>>>()?;
    for (what, source) in sources {
        let wheels = tempfile::tempdir()?;
        let mut build = tools.pip("wheel");
        build.args(["--no-deps", "--no-cache-dir", "--wheel-dir"]).arg(wheels.path()).arg(source);
        succeed(build.env("CARGO_TARGET_DIR", &builds).current_dir(outside.path())).context(what)?;
        for environment in &environments {
            print!("With {what}, {}", train(environment, &only_entry(wheels.path())?).context(what)?);
        }
    }
    Ok(())
}

fn with_torch(release: &str) -> Result<Environment> {
    let environment = Environment::kept_as(&format!("torch-{release}"))?;
    succeed(environment.pip("install").args(["--no-compile", &format!("torch=={release}"), "numpy"]))?;
    Ok(environment)
}

/// Installs a wheel, and trains a cached table with it. Returns what that printed.
fn train(environment: &Environment, wheel: &Path) -> Result<String> {
    succeed(environment.pip("install").args(["--no-index", "--force-reinstall"]).arg(wheel))?;
    let version = printed(environment.program("hotrow").arg("--version"))?;
    ensure!(version.contains(env!("CARGO_PKG_VERSION")), "the command's version is {version}");
    printed(environment.python().arg(package().join("tests/installed.py")))
}
