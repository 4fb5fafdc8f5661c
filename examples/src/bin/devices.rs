//! Lists each backend's devices and their limits, or why it has none.

use std::io::{self, Write};

use anyhow::Result;
use clap::Parser;
use hotrow::{BackendKind, Device, Limits};
use hotrow_examples::program;
use indicatif::{BinaryBytes, HumanCount};

/// Lists each backend's devices and their limits, or why it has none and what to install.
#[derive(Parser)]
#[command(name = "devices")]
struct Arguments {}

fn main() -> std::process::ExitCode {
    Arguments::parse();
    program::exit_code(run(&mut io::stdout().lock()))
}

fn run(out: &mut impl Write) -> Result<()> {
    for &backend in BackendKind::ALL {
        let count = match backend.device_count() {
            Ok(count) => count,
            Err(why) => {
                writeln!(out, "{backend}: unavailable: {why}\n")?;
                continue;
            }
        };
        for ordinal in 0..count {
            match Device::open_nth(backend, ordinal) {
                Ok(device) => {
                    let caveat = if device.is_emulated() { " (emulated on the CPU)" } else { "" };
                    writeln!(out, "{backend} {ordinal}: {}{caveat}", device.name())?;
                    write_limits(out, device.limits())?;
                }
                Err(why) => writeln!(out, "{backend} {ordinal}: unavailable: {why}\n")?,
            }
        }
    }
    let best = Device::best()?;
    Ok(writeln!(out, "Device::best() opens {} ({})", best.backend(), best.name())?)
}

fn write_limits(out: &mut impl Write, limits: Limits) -> io::Result<()> {
    for (what, most) in [
        ("width", limits.width as u64),
        ("rows of a device table", limits.device_rows),
        ("rows of a host or disk table", limits.rows),
        ("tables, and features", limits.tables as u64),
        ("ids in a batch", limits.ids_per_batch as u64),
        ("elements of an output", limits.output_elements as u64),
        ("calibration bins", limits.bins as u64),
        ("bins in a segment", limits.segment_bins as u64),
    ] {
        writeln!(out, "  {what:30}{:>20}", HumanCount(most).to_string())?;
    }
    writeln!(out, "  {:30}{:>20}\n", "one tensor", BinaryBytes(limits.tensor_bytes as u64).to_string())
}
