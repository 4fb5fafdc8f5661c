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
        for (environment, release) in environments.iter().zip(TORCH_RELEASES) {
            let with = format!("{what} and PyTorch {release}");
            let [first, last] =
                train(environment, &only_entry(wheels.path())?, outside.path()).context(with.clone())?;
            println!("With {with}, the loss fell from {first:.3} to {last:.3}");
        }
    }
    Ok(())
}

fn with_torch(release: &str) -> Result<Environment> {
    let environment = Environment::kept_as(&format!("torch-{release}"))?;
    succeed(environment.pip("install").args(["--no-compile", &format!("torch=={release}"), "numpy"]))?;
    Ok(environment)
}

/// Installs a wheel, and trains the DLRM example's cached tables. Returns the mean losses of its first and last ten steps.
fn train(environment: &Environment, wheel: &Path, folder: &Path) -> Result<[f64; 2]> {
    succeed(environment.pip("install").args(["--no-index", "--force-reinstall"]).arg(wheel))?;
    let version = printed(environment.program("hotrow").arg("--version"))?;
    ensure!(version.contains(env!("CARGO_PKG_VERSION")), "the command's version is {version}");
    let log = printed(environment.python().arg(root().join("examples/python/dlrm.py")).current_dir(folder))?;
    let losses =
        log.lines().filter_map(|line| line.rsplit(' ').next()).map(str::parse).collect::<Result<Vec<f64>, _>>()?;
    let ends = losses.first_chunk::<10>().zip(losses.last_chunk::<10>()).context("it printed too few losses")?;
    let [first, last] = <[_; 2]>::from(ends).map(|losses| losses.iter().sum::<f64>() / 10.0);
    ensure!(last < first - 0.05, "the loss went from {first} to {last}");
    Ok([first, last])
}
