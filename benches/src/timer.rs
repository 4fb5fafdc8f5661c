//! Timing, and random inputs.

use std::time::{Duration, Instant};

use anyhow::Result;
use fastrand::Rng;
use hotrow::{BackendKind, Device};

pub const ROUNDS: usize = 5;
/// Under Vulkan a GPU slows its clock while the host checks results, and takes about 0.3 s of work to raise it.
const GPU_WARM_UP: Duration = Duration::from_millis(500);

/// Named measurements.
pub type Figures = Vec<(&'static str, f64)>;

/// The median, least and most wall time a call over the rounds. Each round ends with one wait.
pub fn measure(device: &Device, calls: usize, call: impl FnMut() -> Result<()>) -> Result<Figures> {
    device.wait()?;
    time_rounds(calls, call, || Ok(device.wait()?))
}

fn time_rounds(calls: usize, mut call: impl FnMut() -> Result<()>, wait: impl Fn() -> Result<()>) -> Result<Figures> {
    let mut rounds = [0.0; ROUNDS];
    for micros in &mut rounds {
        let start = Instant::now();
        (0..calls).try_for_each(|_| call())?;
        wait()?;
        *micros = start.elapsed().as_secs_f64() * 1e6 / calls as f64;
    }
    rounds.sort_by(f64::total_cmp);
    Ok(vec![("wall_us", rounds[ROUNDS / 2]), ("min_us", rounds[0]), ("max_us", rounds[ROUNDS - 1])])
}

pub fn warm_and_measure(device: &Device, call: impl FnMut() -> Result<()>) -> Result<Figures> {
    warm_and_measure_until(device, call, || Ok(device.wait()?))
}

/// The same with the caller's way to wait.
pub fn warm_and_measure_until(
    device: &Device,
    mut call: impl FnMut() -> Result<()>,
    wait: impl Fn() -> Result<()>,
) -> Result<Figures> {
    (0..3).try_for_each(|_| call())?;
    let (start, is_gpu) = (Instant::now(), device.backend() != BackendKind::Cpu);
    while is_gpu && start.elapsed() < GPU_WARM_UP {
        call()?;
    }
    wait()?;
    time_rounds(if is_gpu { 40 } else { 4 }, call, wait)
}

/// Standard normal values.
pub fn normal(rng: &mut Rng, count: usize) -> Vec<f32> {
    (0..count).map(|_| (-2.0 * (1.0 - rng.f32()).ln()).sqrt() * (std::f32::consts::TAU * rng.f32()).cos()).collect()
}
