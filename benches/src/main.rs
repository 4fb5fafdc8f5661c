//! Times hotrow on the cases of `workloads.json`. docs/performance.md defines the work.

mod bags;
mod calibration;
mod disk;
mod floats;
mod options;
mod select;
mod timing;
mod workloads;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use hotrow::{BackendKind, Device};
use regex::Regex;
use serde_json::{Map, Value, json};
use timing::Figures;

/// Times hotrow on the cases that it shares with FBGEMM, and on its options.
#[derive(Parser)]
struct Arguments {
    /// cpu, wgpu, cuda or hip (build with `--features hip`) [default: the best that is there]
    #[arg(long)]
    backend: Option<BackendKind>,
    /// Run only the cases whose name matches
    #[arg(long, value_name = "REGEX", default_value = "")]
    only: Regex,
    /// Write the results to this JSON file
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    disk: disk::Arguments,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let device = arguments.backend.map_or_else(Device::best, Device::open)?;
    let (backend, threads) = (device.backend(), rayon::current_num_threads());
    println!("{backend} on {}, with {threads} host threads", device.name());
    let emulated = device.is_emulated();
    let mut cases = workloads::all()?;
    cases.retain(|(name, _)| arguments.only.is_match(name));
    ensure!(!cases.is_empty(), "no case matches --only {}", arguments.only);

    let (mut results, mut skipped, mut failures) = (Map::new(), Map::new(), 0);
    for (name, case) in cases {
        if let Some(why) = case.skip_reason(backend, &arguments.disk) {
            println!("{name:28} skipped: {why}");
            skipped.insert(name, why.into());
        } else {
            // A device of its own, so that each case has its own peak memory.
            match case.run(&Device::open(backend)?, &arguments.disk) {
                Ok(variants) => {
                    results.extend(variants.iter().map(|(variant, figures)| show(&name, variant, figures, emulated)))
                }
                Err(error) => {
                    println!("{name:28} FAILED: {error:#}");
                    failures += 1;
                }
            }
        }
        if let Some(path) = &arguments.out {
            let report = json!({
                "backend": backend.to_string(), "hardware": device.name(), "emulated": emulated,
                "host_threads": threads, "results": results, "skipped": skipped,
            });
            std::fs::write(path, format!("{report:#}\n"))
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
    }
    ensure!(failures == 0, "{failures} cases failed");
    Ok(())
}

fn show(case: &str, variant: &str, figures: &Figures, emulated: bool) -> (String, Value) {
    let name = format!("{case}/{variant}");
    let caveat = if emulated { " (emulated on the CPU: not a GPU's speed)" } else { "" };
    println!(
        "{name:28} {}{caveat}",
        figures.iter().map(|(key, value)| format!("{key}={value:.1}")).collect::<Vec<_>>().join(" ")
    );
    (name, figures.iter().map(|&(key, value)| (key, (value * 10.0).round() / 10.0)).collect())
}
