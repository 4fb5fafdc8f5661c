//! `cargo xtask test`.

use std::{
    collections::BTreeSet,
    io::{BufRead, BufReader},
    process::Stdio,
};

use anyhow::{Context, Result, ensure};

use crate::{cargo, tools};

/// What a machine with no GPU can run. Under CI, skipping any of it is a failure.
const REQUIRED_IN_CI: &str = "cpu,wgpu,nvrtc";

pub fn run() -> Result<()> {
    let mut command = cargo();
    command.args(["test", "--workspace", "--no-fail-fast"]).stderr(Stdio::piped());
    let mut skipped = BTreeSet::from_iter(tools::provide(&mut command)?);
    if std::env::var_os("CI").is_some() && std::env::var_os("HOTROW_REQUIRE").is_none() {
        command.env("HOTROW_REQUIRE", REQUIRED_IN_CI);
    }
    let mut tests = command.spawn().context("cannot run cargo")?;
    for line in BufReader::new(tests.stderr.take().context("cargo has no error stream")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        eprintln!("{line}");
        skipped.extend(line.split_once("SKIPPED ").map(|(_, what)| what.to_owned()));
    }
    let status = tests.wait()?;
    println!("\nSkipped on this machine:{}", if skipped.is_empty() { " nothing" } else { "" });
    skipped.iter().for_each(|what| println!("  {what}"));
    ensure!(status.success(), "some tests failed");
    Ok(())
}
