//! `hotrow-bench contribute`: tests and times this machine's GPU, and writes one file for the report.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use hotrow::{BackendKind, internals};
use hotrow_backend::Info;
use hotrow_results::{Run, Suite};

use crate::{
    cases::{self, Setting},
    devices::{Choice, Found},
    matrix, suite,
};

/// The cases to time, the smallest first, with the GiB that each needs on the device and on the host.
const CASES: [(&str, u64, u64); 13] = [
    ("launch", 1, 1),
    ("hbc-1m-f32", 1, 1),
    ("select-small", 1, 1),
    ("grow-base", 1, 1),
    ("grow-cached-base", 1, 2),
    ("select-wide", 2, 2),
    ("bag-cpu-zipf", 3, 1),
    ("hbc-32m-f32", 2, 4),
    ("grow-cached-rows", 1, 6),
    ("select-mixed", 4, 6),
    ("bag-onehot", 6, 2),
    ("bag-zipf", 18, 2),
    ("cached-zipf", 8, 24),
];
/// What a discrete GPU is taken to have if its driver does not say.
const LEAST_DEVICE_BYTES: u64 = 2 << 30;

/// The arguments of `contribute`.
#[derive(clap::Args)]
#[group(skip)]
pub struct Arguments {
    /// cuda, hip or wgpu, or several with commas [default: each that has a real GPU]
    #[arg(long, value_delimiter = ',')]
    backend: Vec<BackendKind>,
    /// The file to write
    #[arg(long, value_name = "FILE", default_value = "hotrow-contribution.json")]
    out: PathBuf,
    /// How long to keep starting benchmark cases, for all backends together. The suite gets twice as long
    #[arg(long, value_name = "TIME", default_value = "4min")]
    time: humantime::Duration,
    /// The conformance suite's executable [default: test-conformance, beside this program]
    #[arg(long, value_name = "FILE")]
    suite: Option<PathBuf>,
}

/// Runs the suite and the benchmark on each backend's first GPU. The file is written whatever fails, and is up to date
/// after each benchmark case, because a failure is the most useful thing to send.
pub fn run(Arguments { backend, out, time, suite }: Arguments) -> Result<()> {
    let beside = std::env::current_exe()?.with_file_name(format!("test-conformance{}", std::env::consts::EXE_SUFFIX));
    let suite = suite.unwrap_or(beside);
    ensure!(suite.is_file(), "the conformance suite is not at {}; use `cargo xtask contribute`", suite.display());
    let is_named = !backend.is_empty();
    let mut devices = Choice { backend, vendor: None, device: Some(0) }.find()?;
    devices.retain(|device| is_named || device.backend != BackendKind::Cpu && !device.key.emulated);
    ensure!(!devices.is_empty(), "this machine has no GPU that hotrow can open, for the reasons above");

    let share = Duration::from(time) / devices.len() as u32;
    // This is what the file says if the machine hangs, or the user gives up.
    let cut_short =
        Suite { passed: 0, failed: Vec::new(), unfinished: Some("was cut short".into()), output: "".into() };
    let mut runs: Vec<_> =
        devices.iter().map(|device| Run { suite: Some(cut_short.clone()), ..matrix::empty_run(device) }).collect();
    Run::write_all(&runs, &out)?;
    for (number, device) in devices.iter().enumerate() {
        println!("{}\n  {}; {}", device.key, device.key.driver, device.key.host);
        let outcome = suite::run(&suite, device.backend, 2 * share)?;
        println!("  the suite: {outcome}");
        runs[number].suite = Some(outcome);
        Run::write_all(&runs, &out)?;
    }
    for (number, device) in devices.iter().enumerate() {
        println!("{}", device.key);
        time_cases(device, share, &mut runs, number, |runs| Run::write_all(runs, &out))?;
    }

    let out = std::path::absolute(out)?;
    println!("\nWrote {}, which is plain JSON: your GPU, driver and processor, and these results.", out.display());
    match runs[0].check_commit() {
        Ok(()) => println!("Please attach it to a new issue in the repository that you got hotrow from."),
        Err(why) => println!("The report cannot take it, because {why}."),
    }
    let has_failed = |run: &Run| !run.failed.is_empty() || run.suite.as_ref().is_some_and(|suite| !suite.has_passed());
    ensure!(!runs.iter().any(has_failed), "something failed, which makes the file all the more useful");
    Ok(())
}

/// Times the cases that fit the device into `runs[number]`, until `time` is up.
fn time_cases(
    device: &Found,
    time: Duration,
    runs: &mut [Run],
    number: usize,
    save: impl Fn(&[Run]) -> Result<()>,
) -> Result<()> {
    // SAFETY: no kernel or copy is queued through it.
    let info = device.open().map(|opened| unsafe { internals::launcher(&opened) }.info().clone())?;
    let free = hotrow_backend::host::free_bytes().context("the system does not say how much memory is free")?;
    let (all, start, setting) = (cases::all()?, Instant::now(), Setting::default());
    if let Err(error) = matrix::add_ceilings(device, &mut runs[number]) {
        runs[number].failed.insert("ceilings".into(), format!("{error:#}"));
    }
    for (name, device_gib, host_gib) in CASES {
        let case = all.iter().find(|case| case.name == name).with_context(|| format!("there is no case {name}"))?;
        let (names, run) = (Vec::from_iter(case.names()), &mut runs[number]);
        let why_not = (case.skip_reason(device, &setting).map(String::from))
            .or(shortage(&info, free, device_gib, host_gib))
            .or((start.elapsed() >= time).then(|| "the time was up".into()));
        match why_not {
            Some(why) => {
                println!("  {name:36} skipped: {why}");
                run.skipped.extend(names.into_iter().map(|name| (name, why.clone())));
            }
            None => {
                // If the driver ends the process, the file shows which case was running.
                run.planned.clone_from(&names);
                save(runs)?;
                matrix::time_case(device, case, &names, &setting, true, &mut runs[number]);
            }
        }
        save(runs)?;
    }
    Ok(())
}

/// The memory that a case lacks, if any. It leaves a fifth spare, because a driver or system that is short of memory
/// often pages instead of failing.
fn shortage(info: &Info, free_bytes: u64, device_gib: u64, host_gib: u64) -> Option<String> {
    let (device_gib, host_gib) =
        if info.uses_host_memory { (0, device_gib + host_gib) } else { (device_gib, host_gib) };
    let needs =
        [(device_gib, info.memory_bytes.unwrap_or(LEAST_DEVICE_BYTES), "device"), (host_gib, free_bytes, "free host")];
    let (gib, _, kind) = needs.into_iter().find(|&(gib, bytes, _)| gib << 30 > bytes / 5 * 4)?;
    Some(format!("it needs {gib} GiB of {kind} memory, and some to spare"))
}

#[test]
fn cases_are_sized_to_the_device_and_the_host() {
    let all = cases::all().unwrap();
    assert!(CASES.iter().all(|(name, ..)| all.iter().any(|case| case.name == *name)));
    let cpu = hotrow::Device::open(BackendKind::Cpu).unwrap();
    // SAFETY: no kernel or copy is queued through it.
    let integrated = unsafe { internals::launcher(&cpu) }.info().clone();
    let card = |gib: Option<u64>| Info {
        uses_host_memory: false,
        probe_bytes: 0,
        memory_bytes: gib.map(|gib| gib << 30),
        ..integrated.clone()
    };
    let fitting = |info: &Info, free_gib: u64| {
        CASES.iter().filter(|&&(_, device, host)| shortage(info, free_gib << 30, device, host).is_none()).count()
    };
    assert_eq!([Some(80), Some(8), None].map(|gib| fitting(&card(gib), 64)), [13, 11, 6]);
    assert_eq!([fitting(&card(Some(24)), 16), fitting(&integrated, 6), fitting(&integrated, 2)], [12, 7, 0]);
}
