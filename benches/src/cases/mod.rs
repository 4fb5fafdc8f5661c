//! The cases of `workloads.json`.

use anyhow::{Result, bail};
use hotrow::{BackendKind, Device, Precision, f16};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{bags, calibration, disk, options, select, timing::Figures};

#[derive(Deserialize)]
struct Shared {
    dtype: String,
    #[serde(default)]
    cpu: bool,
}

enum Work {
    Calibration(calibration::Shape),
    Bags(bags::Shape),
    Disk(disk::Shape),
    Options(bags::Shape),
    Select(select::Shape),
}

pub struct Case {
    shared: Shared,
    work: Work,
}

pub fn all() -> Result<Vec<(String, Case)>> {
    let families: Map<String, Value> = serde_json::from_str(include_str!("../workloads.json"))?;
    let mut cases = Vec::new();
    for (family, members) in families {
        for (name, fields) in Map::deserialize(members)? {
            let work = match family.as_str() {
                "hbc" => Work::Calibration(Deserialize::deserialize(&fields)?),
                "bag" => Work::Bags(Deserialize::deserialize(&fields)?),
                "disk" => Work::Disk(Deserialize::deserialize(&fields)?),
                "options" => Work::Options(Deserialize::deserialize(&fields)?),
                "select" => Work::Select(Deserialize::deserialize(&fields)?),
                other => bail!("unknown family of cases {other:?}"),
            };
            cases.push((name, Case { shared: Shared::deserialize(&fields)?, work }));
        }
    }
    Ok(cases)
}

impl Case {
    pub fn skip_reason(&self, backend: BackendKind, disk: &disk::Arguments) -> Option<String> {
        if matches!(self.work, Work::Disk(_)) && disk.folder.is_none() {
            return Some("the case needs --disk".into());
        }
        (backend == BackendKind::Cpu && !self.shared.cpu).then(|| "the case is for GPUs".into())
    }

    /// The figures of each variant.
    pub fn run(&self, device: &Device, disk: &disk::Arguments) -> Result<Vec<(&'static str, Figures)>> {
        match (&self.work, self.shared.dtype.as_str()) {
            (Work::Calibration(shape), "f32") => calibration::run::<f32>(device, shape),
            (Work::Calibration(shape), "f16") => calibration::run::<f16>(device, shape),
            (Work::Select(shape), "f32") => select::run::<f32>(device, shape),
            (Work::Select(shape), "f16") => select::run::<f16>(device, shape),
            (Work::Bags(shape), "f32") => bags::run(device, shape, Precision::F32),
            (Work::Bags(shape), "f16") => bags::run(device, shape, Precision::F16),
            (Work::Options(shape), "f32") => options::run(device, shape),
            (Work::Disk(shape), "f32") => disk::run(device, shape, disk),
            (_, dtype) => bail!("unknown dtype {dtype:?}"),
        }
    }
}

#[test]
fn the_cpu_runs_the_cases_marked_for_it() {
    let no_disk = disk::Arguments::default();
    let runnable =
        all().unwrap().into_iter().filter(|(_, case)| case.skip_reason(BackendKind::Cpu, &no_disk).is_none());
    assert_eq!(
        runnable.map(|(name, _)| name).collect::<Vec<_>>(),
        ["hbc-1m-f32", "select-wide", "bag-small", "bag-cpu-zipf", "options-cpu-zipf"]
    );
}
