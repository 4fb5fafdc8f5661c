//! `cargo xtask bundle`: packs the tests and programs for a GPU host that has no Rust.

use std::{path::Path, process::Command};

use anyhow::{Result, ensure};

use crate::{
    built::{Built, Executable, Kind},
    root, succeed, target,
};

const FOLDER: &str = "hotrow-bundle";

pub fn run(archive: &Path) -> Result<()> {
    let folder = target().join(FOLDER);
    if folder.exists() {
        std::fs::remove_dir_all(&folder)?;
    }
    std::fs::create_dir_all(&folder)?;
    let left_out = ["xtask", "hotrow-budgets", "hotrow-fuzz", "hotrow-hip-sim", "hotrow-results"];
    let options: Vec<_> = left_out.into_iter().flat_map(|package| ["--exclude", package]).collect();
    for Executable { name, path, kind, .. } in
        Built::with(&[&options[..], &["--release", "--bins", "--tests"]].concat())?.0
    {
        let is_test = kind != Kind::Program;
        // The `gates` tests need the repository's programs and files, which a bundle lacks.
        if is_test && (name == "gates" || !has_tests(&path)?) {
            continue;
        }
        let packed = folder.join(if is_test { format!("test-{name}") } else { name });
        succeed(Command::new("strip").arg(path).arg("-o").arg(packed))?;
    }
    std::fs::copy(root().join("xtask/run-tests"), folder.join("run-tests"))?;
    succeed(
        Command::new("cp")
            .arg("-R")
            .args(
                ["benches/counts", "benches/bench_fbgemm.py", "benches/bench_jobs.py", "benches/workloads.json"]
                    .map(|path| root().join(path)),
            )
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

fn has_tests(executable: &Path) -> Result<bool> {
    let listing = Command::new(executable).arg("--list").output()?;
    ensure!(listing.status.success(), "{} cannot list its tests", executable.display());
    Ok(String::from_utf8_lossy(&listing.stdout).contains(": test"))
}
