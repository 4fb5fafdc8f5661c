//! The cases of `workloads.json`, and their scaled-down forms in `counts/cases.json`.

mod bag_inputs;
mod bag_shape;
mod bags;
mod calibration;
mod disk;
mod floats;
mod freshness;
mod jobs;
mod launch;
mod marking;
mod options;
mod select;
mod serving;

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
pub use disk::EngineKind;
use hotrow::{BackendKind, Device, Precision, f16};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{
    devices::Found,
    meter::{Bench, Meter},
};

/// What decides whether, and where, cases run.
#[derive(Default)]
pub struct Setting {
    /// Whether to run even the cases that are long, or meant for another kind of device.
    pub all: bool,
    /// Where the disk cases may write.
    pub disk: Option<PathBuf>,
    /// The engine that the disk cases run on, if not hotrow.
    pub engine: Option<EngineKind>,
}

enum Family {
    Calibration(calibration::Shape),
    Bags(bag_shape::Shape),
    Disk(disk::Shape),
    Freshness(bag_shape::Shape),
    Job(bag_shape::Shape),
    Launch,
    Marking(bag_shape::Shape),
    Options(bag_shape::Shape),
    Select(select::Shape),
    Serving(bag_shape::Shape),
}

/// One shape of one family of work.
pub struct Case {
    /// The `CASE` of `CASE/VARIANT`.
    pub name: String,
    family: Family,
    dtype: String,
    checksum: String,
    is_for_cpu: bool,
    is_long: bool,
    is_scaled_down: bool,
}

/// The scaled-down cases, which the exact gate runs.
pub fn scaled_down() -> Result<Vec<Case>> {
    parse(include_str!("../../counts/cases.json"), true)
}

/// Every case.
pub fn all() -> Result<Vec<Case>> {
    Ok(parse(include_str!("../../workloads.json"), false)?.into_iter().chain(scaled_down()?).collect())
}

pub(crate) fn parse(text: &str, is_scaled_down: bool) -> Result<Vec<Case>> {
    let mut cases = Vec::new();
    for (family, members) in serde_json::from_str::<Map<String, Value>>(text)? {
        for (name, fields) in Map::deserialize(members)? {
            let mut fields = Map::deserialize(fields)?;
            let [is_for_cpu, is_long] = ["cpu", "long"].map(|flag| fields.remove(flag) == Some(true.into()));
            fields.sort_keys();
            let fields = Value::from(fields);
            let family = match family.as_str() {
                "hbc" => Family::Calibration(Deserialize::deserialize(&fields)?),
                "bag" | "growth" => Family::Bags(Deserialize::deserialize(&fields)?),
                "disk" => Family::Disk(Deserialize::deserialize(&fields)?),
                "job" => Family::Job(Deserialize::deserialize(&fields)?),
                "fresh" => Family::Freshness(Deserialize::deserialize(&fields)?),
                "mark" => Family::Marking(Deserialize::deserialize(&fields)?),
                "launch" => Family::Launch,
                "options" => Family::Options(Deserialize::deserialize(&fields)?),
                "select" => Family::Select(Deserialize::deserialize(&fields)?),
                "serve" => Family::Serving(Deserialize::deserialize(&fields)?),
                other => bail!("unknown family of cases {other:?}"),
            };
            let dtype = fields["dtype"].as_str().with_context(|| format!("{name} has no dtype"))?.into();
            let checksum = format!("{:08x}", crc32fast::hash(fields.to_string().as_bytes()));
            cases.push(Case { name, family, dtype, checksum, is_for_cpu, is_long, is_scaled_down });
        }
    }
    Ok(cases)
}

impl Case {
    /// `CASE/VARIANT` for each variant.
    pub fn names(&self) -> impl Iterator<Item = String> {
        let variants = match &self.family {
            Family::Calibration(_) => calibration::VARIANTS.into(),
            Family::Bags(_) => bags::VARIANTS.into(),
            Family::Disk(_) => disk::VARIANTS.into(),
            Family::Job(_) => jobs::VARIANTS.into(),
            Family::Freshness(_) => Vec::from(freshness::VARIANTS.map(|(name, ..)| name)),
            Family::Marking(_) => marking::VARIANTS.into(),
            Family::Launch => launch::VARIANTS.into(),
            Family::Options(_) => Vec::from(options::VARIANTS.map(|(name, _)| name)),
            Family::Select(_) => select::VARIANTS.into(),
            Family::Serving(_) => Vec::from(serving::VARIANTS.map(|(name, ..)| name)),
        };
        variants.into_iter().map(|variant| format!("{}/{variant}", self.name))
    }

    /// `CASE/VARIANT` for each variant that can be called any number of times.
    pub fn repeatable_names(&self) -> impl Iterator<Item = String> {
        let is_once = self.is_on_disk() || matches!(self.family, Family::Freshness(_));
        self.names().filter(move |name| !is_once && !name.ends_with(bags::FIRST_STEP))
    }

    pub(crate) fn is_on_disk(&self) -> bool {
        matches!(self.family, Family::Disk(_))
    }

    /// Why this case is not to run on `device`, if it is not.
    pub fn skip_reason(&self, device: &Found, setting: &Setting) -> Option<&'static str> {
        let (is_disk, emulated) = (self.is_on_disk(), device.key.emulated);
        let is_for_gpus = !self.is_for_cpu && !self.is_scaled_down;
        let has_few_cores = matches!(&self.family, Family::Job(shape) if shape.cores.is_some());
        let reasons = [
            (has_few_cores && !cfg!(target_os = "linux"), "it needs Linux, to keep to a few cores"),
            (is_disk && setting.disk.is_none(), "it needs --disk"),
            (!is_disk && setting.engine.is_some(), "--engine is for the disk cases"),
            (!setting.all && self.is_long, "it is long; --all runs it"),
            (!setting.all && self.is_scaled_down && !emulated, "it is scaled down; --all runs it"),
            (!setting.all && !self.is_scaled_down && emulated, "it is too large for an emulated GPU; --all runs it"),
            (!setting.all && is_for_gpus && device.backend == BackendKind::Cpu, "it is for GPUs; --all runs it"),
        ];
        reasons.into_iter().find_map(|(holds, why)| holds.then_some(why))
    }

    /// Checks the variants that `wanted` names, and hands each to `meter`.
    pub fn run(&self, device: &Device, wanted: &[String], setting: &Setting, meter: &mut dyn Meter) -> Result<()> {
        let bench = &mut Bench { device, case: &self.name, shape: &self.checksum, wanted, meter };
        match (&self.family, self.dtype.as_str()) {
            (Family::Calibration(shape), "f32") => calibration::run::<f32>(bench, shape),
            (Family::Calibration(shape), "f16") => calibration::run::<f16>(bench, shape),
            (Family::Select(shape), "f32") => select::run::<f32>(bench, shape),
            (Family::Select(shape), "f16") => select::run::<f16>(bench, shape),
            (Family::Bags(shape), "f32") => bags::run(bench, shape, Precision::F32),
            (Family::Bags(shape), "f16") => bags::run(bench, shape, Precision::F16),
            (Family::Job(shape), "f32") => jobs::run(bench, shape),
            (Family::Options(shape), "f32") => options::run(bench, shape),
            (Family::Disk(shape), "f32") => disk::run(bench, shape, setting),
            (Family::Serving(shape), "f32") => serving::run(bench, shape),
            (Family::Freshness(shape), "f32") => freshness::run(bench, shape),
            (Family::Marking(shape), "f32") => marking::run(bench, shape),
            (Family::Launch, "f32") => launch::run(bench),
            (_, dtype) => bail!("unknown dtype {dtype:?}"),
        }
    }
}
