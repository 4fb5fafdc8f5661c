//! The `launch` case: what the host pays for the smallest public call, which is one launch.

use anyhow::{Result, ensure};
use hotrow::{Calibrator, Tensor};

use crate::meter::{Bench, Pace};

pub const VARIANTS: [&str; 2] = ["queued", "awaited"];

pub fn run(bench: &mut Bench) -> Result<()> {
    let device = bench.device;
    let (calibrator, logit) = (Calibrator::builder(device, 2).build()?, Tensor::upload(device, &[0.0f32], &[1])?);
    let prediction = calibrator.apply(&logit)?.read()?;
    ensure!(prediction == [0.5], "a logit of 0 gave {prediction:?}");
    let launches = device.counters().launches;
    let mut call = || Ok(calibrator.apply(&logit).map(drop)?);
    call()?;
    ensure!(device.counters().launches == launches + 1, "the call is not one launch");
    bench.measure("queued", Pace::Brief, 8, &mut call)?;
    bench.measure("awaited", Pace::Brief, 8, &mut || call().and_then(|()| Ok(device.wait()?))).map(drop)
}
