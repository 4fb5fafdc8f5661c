//! How fast a device can copy, which no case can beat.

use anyhow::Result;
use hotrow::{Device, internals};
use hotrow_backend::{HostAccess, Memory, Stream, kernel::CopyBytes};
use hotrow_results::Ceilings;

use crate::{meter::Pace, timer};

/// Far more than any cache.
const BYTES: usize = 512 << 20;
/// An emulated device's rates mean little, and the simulator has little memory.
const EMULATED_BYTES: usize = 16 << 20;

pub fn measure(device: &Device) -> Result<Ceilings> {
    let (launcher, bytes) = (internals::launcher(device), if device.is_emulated() { EMULATED_BYTES } else { BYTES });
    let bytes = bytes.min(launcher.info().limits.binding_bytes);
    let allocate = |memory| launcher.allocate("a copy", bytes, memory);
    let (on_device, on_host, to) =
        (allocate(Memory::Device)?, allocate(Memory::HostVisible)?, allocate(Memory::Device)?);
    let copy = |from: &hotrow_backend::Buffer, to: &hotrow_backend::Buffer| {
        launcher.run(
            Stream::Compute,
            CopyBytes { from: from.clone(), from_offset: 0, to: to.clone(), to_offset: 0, bytes },
        )?;
        Ok(launcher.end_step()?)
    };
    // A ceiling is the best that was seen.
    let rate = |pace, call: &mut dyn FnMut() -> Result<()>| {
        let samples = timer::time(device, pace, &mut || call())?.samples_us;
        anyhow::Ok(bytes as f64 / samples.into_iter().fold(f64::INFINITY, f64::min) / 1e3)
    };
    // Memory that was never written may all be one page of zeros.
    let mut values = vec![0u8; bytes];
    fastrand::Rng::with_seed(1).fill(&mut values);
    launcher.upload(&on_device, 0, &values)?;
    copy(&on_device, &on_host)?;
    let memory = 2.0 * rate(Pace::Repeated, &mut || copy(&on_device, &to))?;
    let link = match launcher.info().host_access {
        HostAccess::None => rate(Pace::Once(2), &mut || Ok(launcher.upload(&to, 0, &values)?))?,
        _ => rate(Pace::Repeated, &mut || copy(&on_host, &to))?,
    };
    Ok(Ceilings { memory, link })
}
