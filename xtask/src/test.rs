//! `cargo xtask test` and `cargo xtask check`: builds once, and then runs the tests and checks side by side.
//!
//! Many tests use one core, or wait for the disk. docs/testing.md says what runs where, and must change with this file.

use std::{num::NonZero, process::Command};

use anyhow::{Result, anyhow};

use crate::{
    built::{Built, Kind, WORKSPACE},
    cargo, counts,
    jobs::{self, Job, Proof, Summary},
    kernels::{self, Portable},
    python::Environment,
    sim::{Simulator, WAVES},
    tools,
};

/// What a machine with no GPU can run. Under CI, skipping any of it is a failure.
const REQUIRED_IN_CI: &str = "cpu,wgpu,nvrtc,rocm,sim,python";
/// Test programs that this file runs by name. Every other one is run whole, in every scope.
const RUN_BY_NAME: [&str; 6] = ["conformance", "durability", "gates", "memory", "planted", "soak"];
/// The tests that need the simulator, other than the conformance suite, and their arguments.
const SIMULATED: [&str; 4] = [
    "simulator --skip=failures::",
    "soak hip::",
    "click_model --include-ignored --skip=with_real_compilers hip::",
    "gates --ignored simulated",
];
const LEFT_OUT_WHEN_QUICK: [&str; 5] = [
    "wgpu's variants, hip-staged, 32-lane waves, and CUDA",
    "[long] cases on wgpu and HIP, [alone] cases, and all but 4 seeds of the property test on wgpu and HIP",
    "the tests of durability, memory limits, the benchmark gates and the simulator itself, and the soak",
    "the Python package",
    "documentation tests, HOTROW_DEBUG, Criterion, and the real compilers",
];

#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    /// What a change most often breaks.
    Quick,
    /// Every test.
    Tests,
    /// Every test, and the checks that have chores of their own.
    Check,
}

pub fn run(scope: Scope, at_once: Option<NonZero<usize>>) -> Result<()> {
    let summary = Summary::default();
    let suite = Suite::prepare(scope, &summary)?;
    let (together, alone) = match scope {
        Scope::Quick => (suite.quick()?, Vec::new()),
        Scope::Tests | Scope::Check => (suite.full()?, suite.alone()?),
    };
    summary.run(together, jobs::at_once(at_once)?);
    summary.run(alone, 1);
    summary.finish()
}

/// What the jobs run, and run with. A tool that this machine lacks is `None`, and the summary says so.
struct Suite<'a> {
    scope: Scope,
    summary: &'a Summary,
    /// The value of `HOTROW_REQUIRE`.
    required: String,
    built: Built,
    provided: tools::Provided,
    has_compilers: bool,
    /// Mesa's and Microsoft's compilers, which only `check` fetches.
    portable: Option<Portable>,
    python: Option<Environment>,
    simulator: Option<Simulator>,
}

impl<'a> Suite<'a> {
    fn prepare(scope: Scope, summary: &'a Summary) -> Result<Self> {
        let default = if std::env::var_os("CI").is_some() { REQUIRED_IN_CI } else { "" };
        let required = std::env::var("HOTROW_REQUIRE").unwrap_or(default.into());
        let lacks = |name: &str, why: anyhow::Error| {
            let what = format!("{name}: {why:#}");
            let is_required = required.split(',').any(|required| required.trim() == name);
            if is_required { summary.fail(what) } else { summary.skip(what) }
        };
        let is_full = scope != Scope::Quick;
        let fetch = || {
            let compilers = || tools::provide_compilers(&mut cargo()).map_err(|why| lacks("rocm", why)).is_ok();
            let portable = (scope == Scope::Check).then(Portable::fetch);
            let portable = portable.and_then(|tools| tools.map_err(|why| summary.fail(format!("{why:#}"))).ok());
            (tools::Provided::fetch(), is_full && compilers(), portable)
        };
        let build_for_release = || {
            let simulator = Simulator::check_needs().map_err(|why| lacks("sim", why)).ok();
            let simulator = simulator.map(|()| Simulator::build()).transpose()?;
            let python =
                is_full.then(Environment::tools).and_then(|tools| tools.map_err(|why| lacks("python", why)).ok());
            anyhow::Ok((simulator, python.map(|tools| tools.with_fresh_wheel()).transpose()?))
        };
        let targets = ["--tests", "--examples", "--bench=kernels", "--bin", kernels::PROGRAM, "--bin", counts::PROGRAM];
        std::thread::scope(|threads| {
            let fetching = threads.spawn(|| summary.timed("fetching tools", fetch));
            let releasing = threads.spawn(|| summary.timed("building the simulator and the wheel", build_for_release));
            let built = summary.timed("building the tests", || Built::with(&targets))?;
            let (provided, has_compilers, portable) = fetching.join().map_err(|_| anyhow!("fetching panicked"))?;
            let (simulator, python) = releasing.join().map_err(|_| anyhow!("building panicked"))??;
            provided.failures.iter().cloned().for_each(|failure| summary.skip(failure));
            let required = required.clone();
            Ok(Self { scope, summary, required, built, provided, has_compilers, portable, python, simulator })
        })
    }

    fn quick(&self) -> Result<Vec<Job>> {
        LEFT_OUT_WHEN_QUICK.iter().for_each(|what| self.summary.skip(format!("by --quick: {what}")));
        let sample = |target: &str| {
            let mut job = self.conformance(target, &format!("{target}:: --skip=[long]"))?;
            job.command.env("HOTROW_SEEDS", "4");
            anyhow::Ok(job)
        };
        let mut jobs = vec![or_skipped(sample("wgpu")?)];
        if let Some(simulator) = &self.simulator {
            jobs.push(simulator.job(sample("hip")?, WAVES[0]));
        }
        for target in ["cpu", "cpu-swapping", "cpu-staged"] {
            jobs.push(self.conformance(target, &format!("{target}::"))?);
        }
        jobs.extend(self.other_tests()?);
        jobs.iter_mut().for_each(|job| _ = job.command.arg("--quiet"));
        jobs.push(counts::job(&self.built, "cpu")?);
        Ok(jobs)
    }

    /// The longest jobs come first, so that none is left to run alone at the end.
    fn full(&self) -> Result<Vec<Job>> {
        let is_check = self.scope == Scope::Check;
        let mut jobs = vec![or_skipped(self.conformance("wgpu", "wgpu --skip=wgpu-baseline")?)];
        if let Some(python) = &self.python {
            jobs.push(self.job("python", python.pytest(), Proof::None)?);
        }
        jobs.push(or_skipped(self.test("durability")?));
        if let Some(simulator) = &self.simulator {
            // The staged path is host code around the same kernels, so one wave width is enough for it.
            jobs.push(simulator.job(self.test("conformance hip")?, WAVES[0]));
            jobs.push(simulator.job(self.test("conformance hip::")?, WAVES[1]));
        }
        // This starts later than the other wgpu job, so that the driver's cache has the shaders that the two share.
        jobs.push(or_skipped(self.conformance("wgpu-baseline", "wgpu-baseline")?));
        if is_check {
            jobs.push(kernels::native_job(&self.built)?);
            if let Some(portable) = &self.portable {
                jobs.extend([
                    kernels::hlsl_job(&self.built, portable)?,
                    kernels::mesa_job(&self.built, &portable.debian)?,
                ]);
                let Job { name, mut command, proof } = self.test("planted --ignored")?;
                jobs.push(Job { name, command: portable.give_to(&mut command), proof });
            }
            for chore in ["consumer", "api", "report --check"] {
                let mut command = Command::new(std::env::current_exe()?);
                command.args(chore.split(' '));
                jobs.push(Job { name: chore.into(), command, proof: Proof::None });
            }
        }
        jobs.push(self.conformance("except wgpu", "--skip=wgpu")?);
        let mut debugging = self.conformance("with HOTROW_DEBUG", "cpu:: --skip=[long]")?;
        debugging.command.env("HOTROW_DEBUG", "1");
        jobs.extend([debugging, self.test("soak")?, self.test("gates")?]);

        if let Some(simulator) = &self.simulator {
            if is_check {
                jobs.extend(counts::jobs(&self.built, simulator)?);
            }
            for test in SIMULATED {
                for wave in WAVES {
                    jobs.push(simulator.job(self.test(test)?, wave));
                }
            }
            // These are about failing calls, memory and streams, which no wave width bears on.
            jobs.push(
                simulator.job(Job { name: "failing calls".into(), ..self.test("simulator failures::")? }, WAVES[0]),
            );
            if let Some(mut pytest) = self.python.as_ref().map(Environment::pytest) {
                pytest.arg("tests/simulated");
                jobs.push(simulator.job(self.job("python", pytest, Proof::None)?, WAVES[0]));
            }
        } else if is_check {
            self.summary.fail("counts: the exact gate needs the simulator".into());
        }
        if self.has_compilers {
            for (kind, name) in [(Kind::UnitTests, kernels::PROGRAM), (Kind::IntegrationTests, "click_model")] {
                let mut command = self.built.command(kind, name)?;
                tools::provide_compilers(command.args(["--ignored", "with_real_compilers"]))?;
                jobs.push(Job { name: format!("{name} with real compilers"), command, proof: Proof::SomeTestPassed });
            }
        }
        let mut documentation = cargo();
        documentation.args(["test", "--doc", "--no-fail-fast"]).args(WORKSPACE);
        jobs.push(self.job("documentation", documentation, Proof::SomeTestPassed)?);
        // Without `--bench`, each of Criterion's benchmarks makes one call and checks its output.
        let mut criterion = self.built.command(Kind::Benchmarks, "kernels")?;
        criterion.arg("^cpu/hbc-5k");
        jobs.push(self.job("criterion", criterion, Proof::Line("Success"))?);
        jobs.extend(self.other_tests()?);
        Ok(jobs)
    }

    /// Tests that fill the device's memory or measure the host's, and so cannot share the machine.
    fn alone(&self) -> Result<Vec<Job>> {
        Ok(vec![self.test("conformance [alone]")?, or_skipped(self.test("memory")?)])
    }

    /// A job for each test program that is not in [`RUN_BY_NAME`], so that a new one is never missed.
    fn other_tests(&self) -> Result<Vec<Job>> {
        let mut jobs = Vec::new();
        for test in &self.built.0 {
            let name = match test.kind {
                Kind::UnitTests => format!("{} units", test.name),
                Kind::IntegrationTests if !RUN_BY_NAME.contains(&test.name.as_str()) => test.name.clone(),
                Kind::IntegrationTests | Kind::Program | Kind::Benchmarks => continue,
            };
            jobs.push(self.job(&name, test.command(), Proof::None)?);
        }
        Ok(jobs)
    }

    /// The conformance cases that `arguments` select, except those that must run alone.
    fn conformance(&self, label: &str, arguments: &str) -> Result<Job> {
        let job = self.test(&format!("conformance --skip=[alone] {arguments}"))?;
        Ok(Job { name: format!("conformance {label}"), ..job })
    }

    /// `line` is the name of a test program, and then its arguments.
    fn test(&self, line: &str) -> Result<Job> {
        let (name, arguments) = line.split_once(' ').unwrap_or((line, ""));
        let mut command = self.built.command(Kind::IntegrationTests, name)?;
        command.args(arguments.split_whitespace());
        self.job(name, command, Proof::SomeTestPassed)
    }

    fn job(&self, name: &str, mut command: Command, proof: Proof) -> Result<Job> {
        self.provided.give_to(command.env("HOTROW_REQUIRE", &self.required))?;
        Ok(Job { name: name.into(), command, proof })
    }
}

/// For tests that some machines cannot run at all. The program then passes none, and prints why.
fn or_skipped(job: Job) -> Job {
    Job { proof: Proof::None, ..job }
}
