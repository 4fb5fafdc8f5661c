//! The Python package, as a wheel in a clean environment.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail, ensure};

use crate::{root, succeed, target, tools};

const MOST_WHEEL_BYTES: u64 = 15_000_000;
const FBGEMM_RELEASE: &str = "1.6.0";
const TORCHREC_RELEASE: &str = "1.6.1";

/// `cargo xtask python`.
pub fn run(arguments: &[String]) -> Result<()> {
    let mut tests = Environment::tools()?.with_fresh_wheel()?.pytest();
    tools::provide(&mut tests)?;
    succeed(tests.args(arguments))
}

pub fn package() -> PathBuf {
    root().join("crates/hotrow-py")
}

/// A virtual environment.
pub struct Environment(PathBuf);

impl Environment {
    /// Makes an environment among the tools, unless it is there.
    pub fn kept_as(name: &str) -> Result<Self> {
        let folder = target().join("tools").join(name);
        succeed(Command::new("python3").args(["-m", "venv"]).arg(&folder)).map(|()| Self(folder))
    }

    /// The environment of the tests. It has PyTorch, FBGEMM, TorchRec, and the package's build and test tools.
    pub fn tools() -> Result<Self> {
        ensure!(cfg!(target_os = "linux"), "FBGEMM, which the Python tests compare with, is fetched for Linux only");
        let tools = Self::kept_as("python")?;
        let fbgemm = if tools::system_has("libcuda.so.1") { "fbgemm-gpu" } else { "fbgemm-gpu-cpu" };
        let mut install = tools.pip("install");
        install.args(["--retries=1", &format!("{fbgemm}=={FBGEMM_RELEASE}"), "--requirement"]);
        succeed(install.arg(package().join("tests/requirements.txt")))
            .context("fetching PyTorch and FBGEMM with pip")?;
        succeed(tools.pip("install").args(["--retries=1", "--no-deps", &format!("torchrec=={TORCHREC_RELEASE}")]))
            .context("fetching TorchRec with pip")?;
        Ok(tools)
    }

    /// Builds the wheel, and installs it alone into a new environment, which can also import the packages of `self`.
    pub fn with_fresh_wheel(&self) -> Result<Self> {
        let clean = Self(target().join("python"));
        succeed(self.python().args(["-m", "venv", "--clear"]).arg(&clean.0))?;
        let (wheels, path) = (clean.0.join("wheels"), std::env::var_os("PATH").unwrap_or_default());
        let path = std::env::join_paths([self.0.join("bin")].into_iter().chain(std::env::split_paths(&path)))?;
        let mut build = self.pip("wheel");
        build.args(["--no-deps", "--no-build-isolation", "--wheel-dir"]).arg(&wheels).arg(package());
        succeed(build.env("PATH", path)).context("building the wheel")?;
        let wheel = only_entry(&wheels)?;
        let bytes = wheel.metadata()?.len();
        ensure!(bytes < MOST_WHEEL_BYTES, "the wheel has {bytes} bytes, and must stay under {MOST_WHEEL_BYTES}");
        succeed(clean.pip("install").arg("--no-index").arg(&wheel))?;
        fs::write(clean.packages()?.join("tools.pth"), self.packages()?.as_os_str().as_encoded_bytes())?;
        Ok(clean)
    }

    pub fn pytest(&self) -> Command {
        let mut command = self.python();
        command.args(["-m", "pytest", "--quiet"]).current_dir(package());
        command
    }

    pub fn python(&self) -> Command {
        self.program("python")
    }

    pub fn program(&self, name: &str) -> Command {
        Command::new(self.0.join("bin").join(name))
    }

    pub fn pip(&self, verb: &str) -> Command {
        let mut command = self.python();
        command.args(["-m", "pip", verb, "--quiet"]);
        command
    }

    fn packages(&self) -> Result<PathBuf> {
        Ok(only_entry(&self.0.join("lib"))?.join("site-packages"))
    }
}

pub fn only_entry(folder: &Path) -> Result<PathBuf> {
    match &fs::read_dir(folder)?.collect::<Result<Vec<_>, _>>()?[..] {
        [only] => Ok(only.path()),
        _ => bail!("{} should have just one entry", folder.display()),
    }
}
