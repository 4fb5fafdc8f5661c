//! Optional tools that let tests run without a GPU. They are fetched into `target/tools`, on Linux.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{succeed, target};

/// Gives `tests` the tools that the system lacks. Returns why any could not be fetched.
pub fn provide(tests: &mut Command) -> Result<Vec<String>> {
    let (mut failures, mut libraries) = (Vec::new(), Vec::new());
    if !cfg!(target_os = "linux") {
        return Ok(failures);
    }
    if !["libnvrtc.so.13", "libnvrtc.so.12"].into_iter().any(system_has) {
        match fetched("nvrtc", fetch_nvrtc) {
            Ok(folder) => libraries.push(folder.join("nvidia/cu13/lib")),
            Err(error) => failures.push(format!("fetching NVRTC with pip: {error:#}")),
        }
    }
    if !has_vulkan() {
        match fetched("lavapipe", fetch_lavapipe) {
            Ok(folder) => {
                libraries.push(folder.join("loader"));
                tests.env("VK_DRIVER_FILES", folder.join("share/vulkan/icd.d"));
            }
            Err(error) => failures.push(format!("fetching software Vulkan with micromamba: {error:#}")),
        }
    }
    libraries.extend(std::env::var_os("LD_LIBRARY_PATH").iter().flat_map(std::env::split_paths));
    tests.env("LD_LIBRARY_PATH", std::env::join_paths(libraries)?);
    Ok(failures)
}

fn system_has(library: &str) -> bool {
    // SAFETY: these are the vendors' own libraries, which the tests are about to load anyway.
    unsafe { libloading::Library::new(library) }.is_ok()
}

fn has_vulkan() -> bool {
    let has_files = |folder: &str| Path::new(folder).read_dir().is_ok_and(|mut files| files.next().is_some());
    let has_driver = std::env::var_os("VK_DRIVER_FILES").is_some()
        || ["/usr/share/vulkan/icd.d", "/etc/vulkan/icd.d"].into_iter().any(has_files);
    has_driver && system_has("libvulkan.so.1")
}

/// The tool's folder, filled by `fetch` unless an earlier run finished doing so.
fn fetched(name: &str, fetch: fn(&Path) -> Result<()>) -> Result<PathBuf> {
    let folder = target().join("tools").join(name);
    let finished = folder.join(".finished");
    if !finished.exists() {
        eprintln!("Fetching {name} into {}", folder.display());
        if folder.exists() {
            std::fs::remove_dir_all(&folder)?;
        }
        fetch(&folder)?;
        std::fs::write(finished, "")?;
    }
    Ok(folder)
}

fn fetch_nvrtc(folder: &Path) -> Result<()> {
    let options = ["-m", "pip", "install", "--quiet", "--no-deps", "--only-binary=:all:", "--retries=1", "--target"];
    succeed(Command::new("python3").args(options).arg(folder).arg("nvidia-cuda-nvrtc==13.0.*"))
}

fn fetch_lavapipe(folder: &Path) -> Result<()> {
    let options =
        ["create", "--yes", "--quiet", "--channel=conda-forge", "mesa-lavapipe", "libvulkan-loader", "--prefix"];
    succeed(Command::new("micromamba").args(options).arg(folder))?;
    // The loader alone goes on the library path, so that the environment's other libraries shadow nothing.
    std::fs::create_dir(folder.join("loader"))?;
    std::fs::copy(folder.join("lib/libvulkan.so.1"), folder.join("loader/libvulkan.so.1"))
        .context("no Vulkan loader")?;
    Ok(())
}
