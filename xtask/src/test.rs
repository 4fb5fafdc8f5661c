//! `cargo xtask test`.

use std::{
    collections::BTreeSet,
    io::{BufRead, BufReader},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::{cargo, python::Environment, sim::Simulator, tools};

/// What a machine with no GPU can run. Under CI, skipping any of it is a failure.
const REQUIRED_IN_CI: &str = "cpu,wgpu,nvrtc,rocm,sim,python";
const WITH_REAL_COMPILERS: &str = "--bin=hotrow-budgets --test=click_model -- --ignored with_real_compilers";
const SIMULATED: [&str; 5] = [
    "--test=conformance -- hip",
    "--test=soak -- hip::",
    "--test=click_model -- --include-ignored --skip=with_real_compilers hip::",
    "--test=simulator",
    "--test=gates -- --ignored simulated",
];
const SIMULATED_IN_PYTHON: &str = "tests/simulated";

#[derive(Default)]
struct Report {
    skipped: BTreeSet<String>,
    failed: Vec<String>,
}

pub fn run() -> Result<()> {
    let default = if std::env::var_os("CI").is_some() { REQUIRED_IN_CI } else { "" };
    let required = std::env::var("HOTROW_REQUIRE").unwrap_or(default.into());
    let mut report = Report::default();

    let mut everything = tests("");
    report.skipped.extend(tools::provide(&mut everything)?);
    everything.env("HOTROW_REQUIRE", &required);
    report.add("the workspace", read(everything, "")?);

    let mut debugging = tests("--test=conformance -- cpu::");
    debugging.env("HOTROW_DEBUG", "1");
    report.add_chosen("HOTROW_DEBUG", read(debugging, "")?);

    // Run as tests, Criterion's benchmarks check their output and make one call.
    let mut criterion = read(tests("--bench=kernels -- ^cpu/hbc-5k"), "")?;
    criterion.succeeded &= criterion.lines.iter().any(|line| line == "Success");
    report.add("Criterion", criterion);

    let mut compiling = tests(WITH_REAL_COMPILERS);
    match tools::provide_compilers(&mut compiling) {
        Ok(()) => report.add_chosen("real compilers", read(compiling, "")?),
        Err(error) => report.lacks("rocm", &required, error),
    }

    let python = Environment::tools().map_err(|error| report.lacks("python", &required, error)).ok();
    let python = python.map(|tools| tools.with_fresh_wheel()).transpose()?;
    if let Some(mut pytest) = python.as_ref().map(Environment::pytest) {
        tools::provide(pytest.env("HOTROW_REQUIRE", &required))?;
        report.add("Python", read(pytest, "")?);
    }

    match Simulator::check_needs() {
        Ok(()) => run_simulated(&Simulator::build()?, python.as_ref(), &mut report)?,
        Err(error) => report.lacks("sim", &required, error),
    }

    println!("\nSkipped on this machine:{}", if report.skipped.is_empty() { " nothing" } else { "" });
    report.skipped.iter().for_each(|what| println!("  {what}"));
    ensure!(report.failed.is_empty(), "tests failed: {}", report.failed.join("; "));
    Ok(())
}

/// The simulator uses one core, so both widths run at once.
fn run_simulated(simulator: &Simulator, python: Option<&Environment>, report: &mut Report) -> Result<()> {
    let at_width = |wave| {
        let in_python = python.map(|python| {
            let mut pytest = python.pytest();
            pytest.arg(SIMULATED_IN_PYTHON);
            (SIMULATED_IN_PYTHON, pytest)
        });
        let run = |(selection, mut command): (&str, Command)| {
            simulator.serve(command.env("HOTROW_REQUIRE", "hip"), wave);
            (format!("wave {wave} {selection}"), read(command, &format!("[wave {wave}] ")))
        };
        SIMULATED
            .map(|selection| (selection, tests(selection)))
            .into_iter()
            .chain(in_python)
            .map(run)
            .collect::<Vec<_>>()
    };
    let outputs = std::thread::scope(|scope| {
        [64, 32].map(|wave| scope.spawn(move || at_width(wave))).map(|thread| thread.join().ok())
    });
    for outputs in outputs {
        for (name, output) in outputs.context("running the simulated tests panicked")? {
            report.add_chosen(&name, output?);
        }
    }
    Ok(())
}

/// Every selection is made from the whole workspace, so that all share one build.
fn tests(selection: &str) -> Command {
    let mut command = cargo();
    command.args(["test", "--workspace", "--features=hip", "--no-fail-fast"]).args(selection.split_whitespace());
    command
}

struct Output {
    succeeded: bool,
    lines: Vec<String>,
}

/// Runs a command, and shows each line of its output after `label`.
fn read(mut command: Command, label: &str) -> Result<Output> {
    let (reader, writer) = std::io::pipe()?;
    let mut child = command.stdout(writer.try_clone()?).stderr(writer).spawn().context("cannot run cargo")?;
    // The pipe ends only when the command has let go of it too.
    drop(command);
    let show = |line: Vec<u8>| {
        let line = String::from_utf8_lossy(&line).into_owned();
        // HOTROW_DEBUG prints these by the hundred thousand.
        if !line.starts_with("hotrow: launching") {
            println!("{label}{line}");
        }
        line
    };
    let lines = BufReader::new(reader).split(b'\n').map(|line| line.map(show)).collect::<Result<_, _>>()?;
    Ok(Output { succeeded: child.wait()?.success(), lines })
}

impl Report {
    fn add(&mut self, name: &str, output: Output) {
        self.skipped.extend(output.lines.iter().filter_map(|line| Some(line.split_once("SKIPPED ")?.1.to_owned())));
        self.failed.extend((!output.succeeded).then(|| name.to_owned()));
    }

    /// For tests that were picked by name, where finding none is a failure. What they skip is listed already.
    fn add_chosen(&mut self, name: &str, output: Output) {
        let found_none = output.lines.iter().any(|line| line.contains("test result: ok. 0 passed"));
        self.failed.extend((found_none || !output.succeeded).then(|| name.to_owned()));
    }

    fn lacks(&mut self, name: &str, required: &str, why: anyhow::Error) {
        let what = format!("{name}: {why:#}");
        if required.split(',').any(|required| required.trim() == name) {
            self.failed.push(what);
        } else {
            self.skipped.insert(what);
        }
    }
}
