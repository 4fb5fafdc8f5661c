//! Runs `click-model` as a user would.

mod hip;
mod keys;
mod output;
#[path = "../programs/mod.rs"]
mod programs;
mod resuming;

use std::{path::Path, process::Command};

use approx::assert_abs_diff_eq;
use hotrow::BackendKind;
use programs::outcome;

const LOG: &str = include_str!("../data/log.csv");
const ARGUMENTS: &str = "--label stars --positive-at 4 --ignore when --bucket 4 --min-count 2 --keep-negatives 0.7 --bins 3 --batch 64 --seed 5";
const NO_GPUS: [(&str, &str); 3] =
    [("CUDA_VISIBLE_DEVICES", ""), ("HIP_VISIBLE_DEVICES", "-1"), ("WGPU_BACKEND", "noop")];

fn command(folder: &Path, arguments: &str) -> Command {
    programs::command(env!("CARGO_BIN_EXE_click-model"), folder, arguments)
}

/// Runs `click-model`, and returns what it printed and its dump.
fn train(log: &str, arguments: &str) -> Result<(String, String), String> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("log.csv"), log).unwrap();
    let printed = outcome(&mut command(folder.path(), &format!("log.csv --dump dump.csv {arguments}")))?;
    Ok((printed, std::fs::read_to_string(folder.path().join("dump.csv")).unwrap()))
}

fn matches_the_reference_with_any_cache(backend: BackendKind) {
    if !programs::can_open(backend, "click-model") {
        return;
    }
    let run = |placement: &str| train(LOG, &format!("{ARGUMENTS} --backend {backend} {placement}")).unwrap();
    let (printed, dump) = run("--placement device");
    assert!(printed.starts_with(&format!("backend    {backend}")), "{printed}");
    assert!(printed.ends_with(include_str!("../data/expected.txt")), "{printed}");
    let expected = include_str!("../data/expected.csv");
    assert_eq!((dump.lines().next(), dump.lines().count()), (expected.lines().next(), expected.lines().count()));
    let numbers = |text: &str| {
        text.lines().skip(1).flat_map(|line| line.split(',')).map(|cell| cell.parse().unwrap()).collect::<Vec<f64>>()
    };
    assert_abs_diff_eq!(numbers(&dump)[..], numbers(expected)[..], epsilon = 1e-5);

    let hit_rates = ["0", "4KiB", "16KiB", "1GiB"].map(|size| {
        let (printed, cached_dump) = run(&format!("--cache-size {size}"));
        assert!(cached_dump == dump, "a cache of {size} changed the dump");
        printed.split_once("hit rate").unwrap().1.split_once('%').unwrap().0.trim().parse::<f64>().unwrap()
    });
    assert!(hit_rates[0] < hit_rates[1] && hit_rates[1] < hit_rates[3], "{hit_rates:?}");

    for caches in ["--cache-size 0 --l2-size 0", "--cache-size 2KiB --l2-size 4KiB"] {
        let (printed, disk_dump) = run(&format!("--placement disk --store store {caches}"));
        assert!(disk_dump == dump, "disk tables with {caches} changed the dump");
        assert!(printed.contains(" from disk") && !printed.contains(", 0 from disk"), "{printed}");
    }
    keys::train_alike_anywhere(backend);
    resuming::a_killed_run_resumes(backend);
}

#[test]
fn on_the_cpu() {
    matches_the_reference_with_any_cache(BackendKind::Cpu);
}

#[test]
fn on_wgpu() {
    matches_the_reference_with_any_cache(BackendKind::Wgpu);
}

#[test]
fn on_cuda() {
    matches_the_reference_with_any_cache(BackendKind::Cuda);
}

#[test]
fn without_a_gpu_it_generates_a_log_and_trains_on_the_cpu() {
    let without_gpus = |arguments: &str, backend: &str| {
        let mut command = command(Path::new("."), arguments);
        outcome(command.envs(NO_GPUS).env("HOTROW_BACKEND", backend))
    };
    let printed = without_gpus("--epochs 1 --batch 2048", "").unwrap();
    assert!(printed.starts_with("backend    cpu") && printed.contains("generated"), "{printed}");
    let auc: f64 = printed.split_once("AUC ").unwrap().1[..6].parse().unwrap();
    assert!(auc > 0.65, "{printed}");

    // Where the driver is installed, what is missing is the device.
    let names_what_is_missing = |complaint: &str| {
        complaint.contains("libcuda.so.1") || complaint.contains("nvcuda.dll") || complaint.contains("no device")
    };
    for complaint in [without_gpus("--backend cuda", "").unwrap_err(), without_gpus("", "cuda").unwrap_err()] {
        assert!(names_what_is_missing(&complaint), "{complaint}");
    }
    assert!(without_gpus("--backend wgpu", "").unwrap_err().contains("Vulkan"));
    assert!(without_gpus("", "tpu").unwrap_err().contains("HOTROW_BACKEND: \"tpu\" is not a backend"));
}

#[test]
fn a_log_saved_another_way_gives_the_same_dump() {
    let dump = |log: &str| train(log, &format!("{ARGUMENTS} --backend cpu")).unwrap().1;
    let expected = dump(LOG);
    for log in [
        LOG.replace(',', "\t"),
        LOG.replace(',', ";"),
        LOG.replace(',', ", "),
        format!("\u{feff}{}", LOG.replace('\n', "\r\n\r\n")),
    ] {
        assert!(dump(&log) == expected, "{:?}", &log[..60]);
    }
}

#[test]
fn bad_files_and_arguments_are_named() {
    let rows = "1,a\n0,b\n".repeat(10);
    for (log, arguments, says) in [
        ("", "", "the file is empty"),
        ("click,item\n", "", "no rows"),
        ("1,a\n0,b\n", "", "too few rows: 2"),
        (&rows.replace('0', "1"), "", "one class: 20 of 20 rows"),
        ("1,a\n0,b,c\n", "", "line 2 has 3 cells"),
        ("1,a\nmaybe,b\n", "", "line 2, the label: \"maybe\""),
        ("1\n0\n", "", "no column besides the label"),
        (&rows, "--bucket 2", "line 1, column 2 of --bucket: \"a\" is not a number"),
        (&rows, "--label 3", "--label: \"3\" is not among the columns"),
        (LOG, "--label rating", "\"stars\""),
        (&rows, "--batch 0", "--batch"),
        (&rows, "--bins 0", "`bins`"),
        (&rows, "--keep-negatives 0", "--keep-negatives"),
        (&rows, "--lr NaN", "learning rate"),
        (&rows, "--cache-size lots", "--cache-size"),
        (&rows, "--l2-size lots", "--l2-size"),
        (&rows, "--placement disk", "--store"),
        (&rows, "--placement disk --store log.csv", "cannot open the store at log.csv"),
        (&rows, "--checkpoint ./log.csv", "same path as the log"),
        (&rows, "--checkpoint dump.csv", "same path as --dump"),
        (&rows, "--checkpoint absent/model", "cannot write absent/model"),
        (&rows, "--checkpoint .", "not a regular file"),
        (LOG, "--label stars --positive-at 4 --lr 1e30", "diverged"),
    ] {
        let complaint = train(log, &format!("--backend cpu {arguments}")).unwrap_err();
        assert!(complaint.contains(says), "{complaint}");
    }
}

#[test]
fn the_dump_cannot_replace_the_log() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("log.csv"), LOG).unwrap();
    let complaint =
        outcome(&mut command(folder.path(), &format!("log.csv {ARGUMENTS} --backend cpu --dump ./log.csv")))
            .unwrap_err();
    assert!(complaint.contains("overwrite"), "{complaint}");
    assert!(std::fs::read_to_string(folder.path().join("log.csv")).unwrap() == LOG);
}
