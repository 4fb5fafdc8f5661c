//! Reads NVRTC's resource report. Spills and scratch are in bytes per lane, occupancy in waves per multiprocessor.

use anyhow::{Context, Result, bail};
use hotrow_cuda::Nvrtc;
use hotrow_simt::Compiled;
use object::{Object, ObjectSection};

use crate::vendor::{Launch, Target, Vendor, figure, optional_figure};

pub const NVIDIA: Vendor = Vendor {
    name: "NVIDIA",
    targets: &[Target { name: "sm_80", wave: 32 }, Target { name: "sm_90", wave: 32 }],
    open: |target| Ok(Box::new(Nvrtc::open(target.name.trim_start_matches("sm_").parse()?)?)),
    // A result from NVRTC's own cache would come with no report.
    options: &["--ptxas-options=-v", "--no-cache"],
    heading: "Compiling entry function '",
    columns: &[
        ("registers", |log, _| registers(log)),
        ("spills", |log, _| Ok(figure(log, "# bytes spill stores")? + figure(log, "# bytes spill loads")?)),
        ("scratch", |log, _| figure(log, "# bytes stack frame")),
        ("shared", |log, _| shared(log)),
        ("occupancy", |log, launch| occupancy(launch, registers(log)?, shared(log)?)),
    ],
    instructions,
};

/// A kernel's code is a section of its own, and from sm_70 on every instruction has 16 bytes.
fn instructions(compiled: &Compiled, kernel: &str) -> Result<u32> {
    let binary = object::File::parse(&*compiled.image)?;
    Ok(binary.section_by_name(&format!(".text.{kernel}")).context("the kernel has no code")?.size() as u32 / 16)
}

fn registers(log: &str) -> Result<u32> {
    figure(log, "Used # registers")
}

fn shared(log: &str) -> Result<u32> {
    Ok(optional_figure(log, "# bytes smem")?.unwrap_or(0))
}

/// NVRTC does not report occupancy, so this computes it from how a multiprocessor allots registers and shared memory.
pub fn occupancy(&Launch { target, block_threads }: &Launch<'_>, registers: u32, shared: u32) -> Result<u32> {
    const MOST_WAVES: u32 = 64;
    const QUARTER_REGISTERS: u32 = 16 << 10;
    const RESERVED_BYTES_A_BLOCK: u32 = 1 << 10;
    let shared_bytes = match target.name {
        "sm_80" => 164 << 10,
        "sm_90" => 228 << 10,
        other => bail!("the shared memory of {other} is not known"),
    };
    let block_waves = block_threads / target.wave;
    let by_registers = 4 * (QUARTER_REGISTERS / (registers.max(1).next_multiple_of(8) * target.wave));
    let by_shared = shared_bytes / (shared + RESERVED_BYTES_A_BLOCK).next_multiple_of(128);
    Ok((by_registers.min(MOST_WAVES) / block_waves).min(by_shared) * block_waves)
}
