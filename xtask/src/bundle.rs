//! `cargo xtask bundle`.

use std::{
    path::Path,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{cargo, root, succeed, target};

const FOLDER: &str = "hotrow-bundle";

pub fn run(archive: &Path) -> Result<()> {
    let folder = target().join(FOLDER);
    if folder.exists() {
        std::fs::remove_dir_all(&folder)?;
    }
    std::fs::create_dir_all(&folder)?;
    let build = [
        "build",
        "--release",
        "--workspace",
        "--exclude=xtask",
        "--exclude=hotrow-budgets",
        "--exclude=hotrow-fuzz",
        "--exclude=hotrow-hip-sim",
        "--exclude=hotrow-results",
        "--features=hip",
        "--bins",
        "--tests",
        "--message-format=json-render-diagnostics",
    ];
    let built = cargo().args(build).stderr(Stdio::inherit()).output().context("cannot run cargo")?;
    ensure!(built.status.success(), "the build failed");
    for message in serde_json::Deserializer::from_slice(&built.stdout).into_iter::<Value>() {
        let message = message?;
        let (Some(executable), Some(name)) = (message["executable"].as_str(), message["target"]["name"].as_str())
        else {
            continue;
        };
        let is_test = message["profile"]["test"] == true;
        // The gates' tests run programs and read files of the repository.
        if is_test && (name == "gates" || !has_tests(executable)?) {
            continue;
        }
        let packed = folder.join(if is_test { format!("test-{name}") } else { name.into() });
        succeed(Command::new("strip").arg(executable).arg("-o").arg(packed))?;
    }
    std::fs::copy(root().join("xtask/run-tests"), folder.join("run-tests"))?;
    succeed(
        Command::new("cp")
            .arg("-R")
            .args(["benches/counts", "benches/bench_fbgemm.py", "benches/workloads.json"].map(|path| root().join(path)))
            .arg(&folder),
    )?;

    // The executables share most of their code, which a large dictionary stores once.
    let mut tar = Command::new("tar");
    succeed(
        tar.env("XZ_OPT", "--lzma2=preset=1,dict=64MiB").arg("-cJf").arg(archive).arg("-C").arg(target()).arg(FOLDER),
    )?;
    println!("{}: {:.1} MiB", archive.display(), archive.metadata()?.len() as f64 / f64::from(1 << 20));
    Ok(())
}

fn has_tests(executable: &str) -> Result<bool> {
    let listing = Command::new(executable).arg("--list").output()?;
    ensure!(listing.status.success(), "{executable} cannot list its tests");
    Ok(String::from_utf8_lossy(&listing.stdout).contains(": test"))
}
