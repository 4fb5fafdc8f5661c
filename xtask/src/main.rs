//! The workspace's chores: `cargo xtask --help` lists them.

mod api;
mod bench;
mod built;
mod bundle;
mod consumer;
mod contribute;
mod counts;
mod debian;
mod installs;
mod jobs;
mod kernels;
mod mesa;
mod platforms;
mod python;
mod report;
mod sim;
mod test;
mod tools;

use std::{
    ffi::OsString,
    num::NonZero,
    path::{Path, PathBuf},
    process::{Command, ExitCode, Stdio},
};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use test::Scope;

/// Chores of the hotrow workspace.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Chore {
    /// Run every test that this machine can, and list what it cannot
    Test {
        /// Run only what a change most often breaks, and list the rest
        #[arg(long)]
        quick: bool,
        #[command(flatten)]
        jobs: Jobs,
    },
    /// Do `test`, `kernels`, `platforms hlsl`, `counts`, `api`, `consumer` and `report --check`, side by side
    Check(Jobs),
    /// Build the Python wheel, install it into a clean environment, and run its tests
    Python {
        /// Arguments for pytest
        #[arg(last = true)]
        pytest: Vec<String>,
    },
    /// Run a command with a simulated AMD GPU in place of ROCm
    Sim(sim::Arguments),
    /// Run the suite on emulated Arm, Windows, DirectX 12 and other Vulkan drivers
    Platforms(platforms::Arguments),
    /// Compile every GPU kernel for AMD, Intel and NVIDIA, and fail if one uses more than its budget
    Kernels {
        /// Rewrite the budgets with what the kernels use now
        #[arg(long)]
        bless: bool,
    },
    /// Count what a step asks of the CPU, wgpu and simulated HIP, and fail if that is not the baseline
    Counts {
        /// Rewrite the baselines with the present counts
        #[arg(long)]
        bless: bool,
    },
    /// List the public Rust API, and fail if that is not crates/hotrow/api.txt
    Api {
        /// Rewrite api.txt. What a release has offered must stay in it
        #[arg(long)]
        bless: bool,
    },
    /// Package the crates, and train with them from a crate outside the checkout: with each feature, and through git
    Consumer,
    /// Install the Python package from an sdist, a git URL and a wheel, and train with the oldest and the newest PyTorch
    Installs,
    /// Time every case on every backend and device of this machine
    Bench(bench::Arguments),
    /// Test and time this machine's GPU in about ten minutes, and write one file to send in
    Contribute {
        /// Arguments for `hotrow-bench contribute`, such as --backend, --out or --time
        #[arg(last = true)]
        more: Vec<OsString>,
    },
    /// Write an HTML page of the benchmark history, and the tables in the docs
    Report(report::Arguments),
    /// Pack the test, example and benchmark executables, for a GPU host that has no Rust
    Bundle {
        /// The archive to write [default: target/hotrow-bundle.tar.xz]
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
    },
}

#[derive(clap::Args)]
struct Jobs {
    /// How many programs to run at once [default: one more than the cores]
    #[arg(long, short, value_name = "N")]
    jobs: Option<NonZero<usize>>,
}

fn main() -> Result<ExitCode> {
    match Chore::parse() {
        Chore::Test { quick, jobs: Jobs { jobs } } => test::run(if quick { Scope::Quick } else { Scope::Tests }, jobs)?,
        Chore::Check(Jobs { jobs }) => test::run(Scope::Check, jobs)?,
        Chore::Python { pytest } => python::run(&pytest)?,
        Chore::Sim(arguments) => return sim::run(arguments),
        Chore::Platforms(arguments) => platforms::run(arguments)?,
        Chore::Contribute { more } => contribute::run(&more)?,
        Chore::Kernels { bless } => kernels::run(bless)?,
        Chore::Counts { bless } => counts::run(bless)?,
        Chore::Api { bless } => api::run(bless)?,
        Chore::Consumer => consumer::run()?,
        Chore::Installs => installs::run()?,
        Chore::Bench(arguments) => return bench::run(arguments),
        Chore::Report(arguments) => report::run(arguments)?,
        Chore::Bundle { out } => bundle::run(&out.unwrap_or_else(|| target().join("hotrow-bundle.tar.xz")))?,
    }
    Ok(ExitCode::SUCCESS)
}

fn root() -> &'static Path {
    let xtask = Path::new(env!("CARGO_MANIFEST_DIR"));
    xtask.parent().unwrap_or(xtask)
}

fn target() -> PathBuf {
    root().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

fn cargo() -> Command {
    let mut command = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    command.current_dir(root());
    command
}

fn succeed(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    let status = command.status().with_context(|| format!("cannot run {program}"))?;
    ensure!(status.success(), "{program} ended with {status}");
    Ok(())
}

/// Runs a command that must succeed, and returns its standard output.
fn printed(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.stderr(Stdio::inherit()).output().with_context(|| format!("cannot run {program}"))?;
    ensure!(output.status.success(), "{program} ended with {}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}
