//! Runs commands side by side, and keeps what the summary needs: times, skips and failures.

use std::{
    collections::BTreeSet,
    io::{BufRead, BufReader},
    num::NonZero,
    process::Command,
    sync::Mutex,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

/// The summary leaves out the times of shorter jobs.
const NOTABLE_TIME: Duration = Duration::from_secs(2);
/// The summary repeats so many of a failed job's last lines, where a test harness says what failed.
const LINES_OF_A_FAILURE: usize = 30;

/// How many jobs to run at once. The default is one more than the cores, so that none is idle while a job waits for the
/// disk.
pub fn at_once(asked: Option<NonZero<usize>>) -> Result<usize> {
    Ok(asked.map_or(std::thread::available_parallelism()?.get() + 1, NonZero::get))
}

pub struct Job {
    /// Shown before each line of its output, and in the summary.
    pub name: String,
    pub command: Command,
    pub proof: Proof,
}

/// What a job must print to pass, as well as ending with success. It catches a filter that no longer matches anything.
#[derive(Clone, Copy)]
pub enum Proof {
    None,
    /// The test harness counts at least one pass.
    SomeTestPassed,
    /// It counts at least one pass, and names a device that has this in its name.
    PassedOn(&'static str),
    Line(&'static str),
}

impl Proof {
    fn is_given_by(self, lines: &[String]) -> bool {
        match self {
            Self::None => true,
            Self::SomeTestPassed => {
                lines.iter().any(|line| line.contains("test result: ok.") && !line.contains("ok. 0 passed"))
            }
            Self::PassedOn(device) => {
                Self::SomeTestPassed.is_given_by(lines) && lines.iter().any(|line| line.contains(device))
            }
            Self::Line(expected) => lines.iter().any(|line| line == expected),
        }
    }
}

#[derive(Default)]
pub struct Summary(Mutex<Findings>);

#[derive(Default)]
struct Findings {
    times: Vec<(Duration, String)>,
    skipped: BTreeSet<String>,
    failed: Vec<String>,
    passed_jobs: usize,
    /// The tests that passed and that failed, as their harnesses count them.
    tests: [usize; 2],
}

impl Summary {
    fn note(&self, change: impl FnOnce(&mut Findings)) {
        change(&mut self.0.lock().expect("no thread panics while it notes a finding"));
    }

    pub fn skip(&self, what: String) {
        self.note(|findings| _ = findings.skipped.insert(what));
    }

    pub fn fail(&self, what: String) {
        self.note(|findings| findings.failed.push(what));
    }

    pub fn timed<T>(&self, name: &str, work: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let outcome = work();
        self.note(|findings| findings.times.push((start.elapsed(), name.into())));
        outcome
    }

    /// Starts the jobs in order, and runs up to `at_once` of them at a time. A failure does not stop the others.
    pub fn run(&self, jobs: Vec<Job>, at_once: usize) {
        let waiting = Mutex::new(jobs.into_iter());
        let next = || waiting.lock().ok()?.next();
        std::thread::scope(|scope| {
            for _ in 0..at_once {
                scope.spawn(|| {
                    while let Some(job) = next() {
                        let name = job.name.clone();
                        match self.timed(&name, || self.run_one(job)) {
                            Ok(()) => self.note(|findings| findings.passed_jobs += 1),
                            Err(error) => self.fail(format!("{name}: {error:#}")),
                        }
                    }
                });
            }
        });
    }

    fn run_one(&self, Job { name, mut command, proof }: Job) -> Result<()> {
        let (reader, writer) = std::io::pipe()?;
        let mut child = command.stdout(writer.try_clone()?).stderr(writer).spawn().context("cannot start it")?;
        // `command` holds the pipe's writing end, and reading stops only once that is closed.
        drop(command);
        let mut lines = Vec::new();
        for line in BufReader::new(reader).split(b'\n') {
            let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
            // HOTROW_DEBUG prints a line for each launch, which makes hundreds of thousands.
            if line.is_empty() || line.starts_with("hotrow: launching") {
                continue;
            }
            println!("[{name}] {line}");
            if let Some((_, what)) = line.split_once("SKIPPED ") {
                self.skip(what.into());
            }
            if let Some((_, result)) = line.split_once("test result: ") {
                let counts = result.split(' ').filter_map(|word| word.parse::<usize>().ok());
                self.note(|findings| findings.tests.iter_mut().zip(counts).for_each(|(total, count)| *total += count));
            }
            lines.push(line);
        }
        let status = child.wait()?;
        let last_lines = lines[lines.len().saturating_sub(LINES_OF_A_FAILURE)..].join("\n    ");
        ensure!(status.success(), "it ended with {status}, after these lines:\n    {last_lines}");
        ensure!(proof.is_given_by(&lines), "it found nothing to test");
        Ok(())
    }

    /// Prints the times, the skips and a last line of counts, and fails if any job did.
    pub fn finish(self) -> Result<()> {
        let Findings { mut times, skipped, failed, passed_jobs, tests: [passed_tests, failed_tests] } =
            self.0.into_inner()?;
        times.sort();
        println!("\nSeconds for each job, while it shared the machine with others:");
        for (time, name) in times.iter().rev().take_while(|(time, _)| *time >= NOTABLE_TIME) {
            println!("{:6}  {name}", time.as_secs());
        }
        println!("\nSkipped:{}", if skipped.is_empty() { " nothing" } else { "" });
        skipped.iter().for_each(|what| println!("  {what}"));
        if !failed.is_empty() {
            println!("\nFailed:\n  {}", failed.join("\n  "));
        }
        let (failures, skips) = (failed.len(), skipped.len());
        let counts = format!(
            "jobs: {passed_jobs} passed, {failures} failed; their tests: {passed_tests} passed, {failed_tests} failed; \
             skips listed: {skips}"
        );
        ensure!(failed.is_empty(), "{counts}");
        println!("\n{counts}");
        Ok(())
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn a_job_fails_for_its_status_or_for_testing_nothing() {
        let job = |(name, script, proof): (&str, &str, Proof)| {
            let mut command = Command::new("sh");
            command.args(["-c", script]);
            Job { name: name.into(), command, proof }
        };
        let jobs = [
            ("status", "seq 100; exit 1", Proof::None),
            ("no pass", "echo 'test result: ok. 0 passed'", Proof::SomeTestPassed),
            ("no line", "echo Failure", Proof::Line("Success")),
            ("elsewhere", "echo 'on AVX2'; echo 'test result: ok. 1 passed; 0 failed'", Proof::PassedOn("NEON")),
            ("passes", "echo 'test result: ok. 10 passed'", Proof::SomeTestPassed),
            ("line", "echo Success", Proof::Line("Success")),
        ];
        let summary = Summary::default();
        summary.run(jobs.map(job).into(), 1);
        summary.note(|findings| {
            let names: Vec<_> = findings.failed.iter().filter_map(|failure| failure.split(':').next()).collect();
            assert_eq!(names, ["status", "no pass", "no line", "elsewhere"]);
            assert!(findings.failed[0].contains(":\n    71\n") && findings.failed[0].ends_with("\n    100"));
            assert_eq!((findings.passed_jobs, findings.tests), (2, [11, 0]));
        });
        assert!(summary.finish().is_err());
    }
}
