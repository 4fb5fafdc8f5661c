//! What `hotrow-bench` writes, and the history keeps.

use std::{collections::BTreeMap, fmt, fs, path::Path};

use anyhow::{Context, Result, ensure};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Map, Value};

/// The version of these files.
pub const FORMAT: u32 = 1;

/// Everything that decides a time, except the commit. Results are compared only if their keys are equal.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key {
    /// Who makes the device.
    pub vendor: String,
    /// The device's name.
    pub device: String,
    /// The hotrow backend that runs on it.
    pub backend: String,
    /// The driver and other software under the backend, with versions.
    pub driver: String,
    /// The host's processor, and how many of its threads are used.
    pub host: String,
    /// Whether the device is software Vulkan or the simulator, whose times say nothing of any GPU's.
    pub emulated: bool,
}

impl fmt::Display for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let caveat = if self.emulated { " (emulated on the CPU: not a GPU's speed)" } else { "" };
        write!(formatter, "{}: {} on {}{caveat}", self.vendor, self.backend, self.device)
    }
}

/// The rates of plain copies, in GB a second.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Ceilings {
    /// Within the device's memory, counting bytes read and bytes written.
    pub memory: f64,
    /// From the host's memory to the device's.
    pub link: f64,
}

impl Ceilings {
    /// The share of the memory ceiling or of the link ceiling that a call reaches, whichever is higher, from 0 to 1.
    pub fn share(self, measured: &Measurement) -> f64 {
        (measured.memory_bytes / self.memory).max(measured.link_bytes / self.link) / 1e3 / measured.wall_us
    }
}

/// One variant of one case. Every figure is for one call.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Measurement {
    /// A checksum of the case's shape. Results are compared only if their shapes are equal.
    pub shape: String,
    /// How many calls each sample is the mean of.
    pub calls: usize,
    /// The wall time of each round, in order.
    pub samples_us: Vec<f64>,
    /// The median of `samples_us`.
    pub wall_us: f64,
    /// The median time that the caller spent in the call, without the round's wait.
    pub host_us: f64,
    /// The sum of `kernels_us`, if they were timed. Streams overlap, so it may pass the wall time.
    pub device_us: Option<f64>,
    /// Each kernel's time by the device's clock, measured in a separate round.
    pub kernels_us: BTreeMap<String, f64>,
    /// The fewest bytes that the work can read and write in the device's memory.
    pub memory_bytes: f64,
    /// The bytes that were counted between host and device, in the busier direction.
    pub link_bytes: f64,
    /// See [`Ceilings::share`].
    pub ceiling_share: Option<f64>,
    /// Figures that only some cases have.
    #[serde(flatten)]
    pub notes: BTreeMap<String, f64>,
}

/// One build's results on one device. Results are named `CASE/VARIANT`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Run {
    /// See [`FORMAT`].
    pub format: u32,
    /// Where it ran.
    #[serde(flatten)]
    pub key: Key,
    /// The device's number on its backend.
    pub ordinal: u16,
    /// The commit that was built. It ends in `-dirty` if the source had uncommitted changes.
    pub commit: String,
    /// When the commit was made, in UTC.
    pub committed: String,
    /// When the run was made, in UTC.
    pub date: String,
    /// Set if the run is not of hotrow with its default settings. It can then only be recorded as a [`Peer`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peer: Option<String>,
    /// The device's bandwidth, as measured before the cases.
    pub ceilings: Option<Ceilings>,
    /// The variants that are still to run.
    pub planned: Vec<String>,
    /// The variants that have run.
    pub results: IndexMap<String, Measurement>,
    /// The variants that were skipped, with the reason for each.
    pub skipped: IndexMap<String, String>,
    /// The variants that gave an error or a wrong result, with the message for each.
    pub failed: IndexMap<String, String>,
    /// Other programs' results, measured on the same machine along with this run.
    pub peers: Vec<Peer>,
    /// The outcome of the conformance suite on this device, which only `contribute` runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub suite: Option<Suite>,
}

/// How the conformance suite went.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Suite {
    /// How many cases passed.
    pub passed: usize,
    /// The cases that failed.
    pub failed: Vec<String>,
    /// Why it stopped before its last case, if it did.
    pub unfinished: Option<String>,
    /// The end of what it printed, unless it passed.
    pub output: String,
}

impl Suite {
    /// Whether it ran to its end, had cases, and failed none.
    pub fn has_passed(&self) -> bool {
        self.passed > 0 && self.failed.is_empty() && self.unfinished.is_none()
    }
}

impl fmt::Display for Suite {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} passed", self.passed)?;
        if !self.failed.is_empty() {
            write!(formatter, ", {} failed ({})", self.failed.len(), self.failed.join(", "))?;
        }
        self.unfinished.iter().try_for_each(|why| write!(formatter, ", and then it {why}"))
    }
}

/// Another program's results.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Peer {
    /// Its name, and after a space any version.
    pub peer: String,
    /// What it ran on.
    #[serde(alias = "device")]
    pub hardware: String,
    /// The backend that it used, if it is hotrow.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backend: Option<String>,
    /// Its figures. A variant with several settings has `-SETTING` after its name.
    pub results: IndexMap<String, Map<String, Value>>,
}

/// Fails unless `commit` names source that others can check out.
pub(crate) fn check_commit(commit: &str) -> Result<()> {
    let is_commit = !commit.is_empty() && commit.bytes().all(|digit| digit.is_ascii_hexdigit());
    ensure!(is_commit, "it was built from {commit:?}; commit the changes in a git checkout, and run it again");
    Ok(())
}

pub(crate) fn read<T: DeserializeOwned>(path: &Path, parse: impl FnOnce(Value) -> Result<T>) -> Result<T> {
    let parsed = || parse(serde_json::from_slice(&fs::read(path)?)?);
    parsed().with_context(|| format!("cannot read results from {}", path.display()))
}

impl Run {
    /// Reads what [`Self::write_all`] wrote.
    pub fn read_all(path: &Path) -> Result<Vec<Self>> {
        let parse = |run: Value| {
            ensure!(run["format"] == FORMAT, "their format is {}, and this build reads {FORMAT}", run["format"]);
            let run: Self = serde_json::from_value(run)?;
            for (name, Measurement { samples_us, wall_us, .. }) in &run.results {
                ensure!(
                    !samples_us.is_empty() && samples_us.iter().chain([wall_us]).all(|&time| time > 0.0),
                    "{name} has no time"
                );
            }
            Ok(run)
        };
        read(path, |file| match file {
            Value::Array(runs) => runs.into_iter().map(parse).collect(),
            run => Ok(vec![parse(run)?]),
        })
    }

    /// Writes one run as a JSON object, and any other number as an array.
    pub fn write_all(runs: &[Self], path: &Path) -> Result<()> {
        let text =
            if let [run] = runs { serde_json::to_string_pretty(run) } else { serde_json::to_string_pretty(runs) };
        fs::write(path, text? + "\n").with_context(|| format!("cannot write {}", path.display()))
    }

    /// Fails unless it is an optimized build of a commit, with no changes.
    pub fn check_commit(&self) -> Result<()> {
        check_commit(&self.commit)
    }

    /// The names of its results, and of those of the peers that are hotrow, which may have variants of their own.
    pub(crate) fn names(&self) -> impl Iterator<Item = &String> {
        let own_peers = self.peers.iter().filter(|peer| peer.backend.is_some());
        self.results.keys().chain(own_peers.flat_map(|peer| peer.results.keys()))
    }

    /// The figures of `peer` for the result `name`, at the peer's fastest setting.
    pub fn of_peer(&self, peer: &str, name: &str) -> Option<&Map<String, Value>> {
        let results = || self.peers.iter().filter(|found| found.is_called(peer)).flat_map(|found| &found.results);
        // `forward-cold` is a variant of its own, and not a setting of `forward`.
        let is_setting = |label: &str| {
            label.strip_prefix(name).is_some_and(|rest| rest.starts_with('-')) && !self.results.contains_key(label)
        };
        let timed = results().filter(|(label, _)| *label == name || is_setting(label));
        let timed = timed.filter_map(|(_, figures)| Some((figures.get("wall_us")?.as_f64()?, figures)));
        timed.min_by(|one, other| one.0.total_cmp(&other.0)).map(|(_, figures)| figures)
    }

    /// How many times as fast as `peer` hotrow is, for the result `name`.
    pub fn speed_up(&self, peer: &str, name: &str) -> Option<f64> {
        Some(self.of_peer(peer, name)?["wall_us"].as_f64()? / self.results.get(name)?.wall_us)
    }
}

impl Peer {
    /// Reads the output of `bench_fbgemm.py`, or of `hotrow-bench` with `--engine` or `--label`.
    pub fn read(path: &Path) -> Result<Self> {
        read(path, |peer| Ok(serde_json::from_value(peer)?))
    }

    pub(crate) fn is_called(&self, name: &str) -> bool {
        self.peer.split(' ').next() == Some(name)
    }
}

#[cfg(test)]
mod tests {
    use approx::assert_relative_eq;

    use super::*;
    use crate::testing::{peer, run};

    #[test]
    fn a_peer_counts_at_its_fastest_setting() {
        let mut ours = run("NVIDIA", "a", &[("x/train", 10.0), ("x/forward", 10.0), ("x/forward-cold", 10.0)]);
        ours.peers = vec![peer(
            &ours,
            &[("x/train-lru", 50.0), ("x/train-lfu", 30.0), ("x/forward", 20.0), ("x/forward-cold", 5.0)],
        )];
        assert_eq!(
            ["x/train", "x/forward", "y/train"].map(|name| ours.speed_up("fbgemm", name)),
            [Some(3.0), Some(2.0), None]
        );
        assert_eq!(ours.speed_up("rocksdb", "x/train"), None);
    }

    #[test]
    fn the_share_is_of_the_nearer_ceiling() {
        let ceilings = Ceilings { memory: 1000.0, link: 50.0 };
        let moving = |link_bytes| Measurement { wall_us: 1000.0, memory_bytes: 2e8, link_bytes, ..Default::default() };
        assert_relative_eq!(ceilings.share(&moving(0.0)), 0.2);
        assert_relative_eq!(ceilings.share(&moving(2.5e7)), 0.5);
    }

    #[test]
    fn files_come_back_or_say_what_is_wrong() {
        let (folder, good) = (tempfile::tempdir().unwrap(), run("AMD", "a", &[("x/train", 10.0)]));
        let path = folder.path().join("runs.json");
        let read_back = |runs: &[Run]| Run::write_all(runs, &path).and_then(|()| Run::read_all(&path));
        for count in 0..3 {
            assert_eq!(read_back(&vec![good.clone(); count]).unwrap().len(), count);
        }
        for (bad, why) in
            [(Run { format: 2, ..good }, "format is 2"), (run("AMD", "a", &[("x/train", 0.0)]), "x/train has no time")]
        {
            let error = format!("{:#}", read_back(&[bad]).unwrap_err());
            assert!(error.contains("runs.json") && error.contains(why), "{error}");
        }
    }
}
