//! One list of cases, run on every backend and path, one at a time.
//!
//! A backend that cannot be opened is printed and its cases are ignored, unless `HOTROW_REQUIRE` lists it
//! (`cpu,wgpu,cuda,hip,nvrtc`): then they fail. `large` in that list adds the cases that need much memory.

mod binning;
mod cases;
mod floats;
mod gate;
mod nvrtc;
mod order;
mod reference;
mod reference_keys;
mod required;
mod rules;
mod scenario;
mod spy;
mod target;
mod watch;

use std::sync::Arc;

use cases::{Case, Cost};
use hotrow_backend::Backend;
use libtest_mimic::{Arguments, Trial};
use required::{is_required, missing};
use target::{Rig, Target, Traits};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// A trial for each case that applies to the target. `later` describes the targets that follow it in [`target::ALL`].
///
/// On an emulated GPU, a long case runs on the backend as shipped, and on the last of the backend's variants that it
/// applies to. On the variants between the two it is ignored, unless `--include-ignored` is given.
fn trials_of(target: Target, backend: Arc<dyn Backend>, later: &[Traits]) -> Vec<Trial> {
    eprintln!("{}: {}", target.name, backend.info().name);
    let traits = target.traits(backend.info());
    let trial = |case: &'static Case| {
        let runs_later = later.iter().any(|&other| other.kind == traits.kind && (case.applies)(other));
        let is_ignored = case.cost == Cost::Long && backend.info().emulated && !traits.as_shipped && runs_later;
        let backend = backend.clone();
        let run = move || {
            let rig = Rig::new(target, backend)?;
            (case.run)(&rig)?;
            Ok(rig.finish()?)
        };
        Trial::test(format!("{}::{}", target.name, case.name), run)
            .with_kind(case.cost.tag())
            .with_ignored_flag(is_ignored)
    };
    let trials: Vec<_> = cases::of(traits).map(trial).collect();
    if trials.iter().any(Trial::has_ignored_flag) {
        eprintln!("SKIPPED long cases on {}: on an emulated GPU, they need --include-ignored", target.name);
    }
    trials
}

fn main() -> std::process::ExitCode {
    let mut arguments = Arguments::from_args();
    // Cases read their device's counters, and some hold up its worker thread, so they cannot share a backend.
    arguments.test_threads = Some(1);
    if !is_required("large") {
        eprintln!(
            "SKIPPED the largest tables and tensors: they need 16 GiB of host memory; add `large` to HOTROW_REQUIRE"
        );
    }
    if hotrow_backend::is_debugging() {
        eprintln!("SKIPPED under HOTROW_DEBUG, the cases about waits and held work: it waits after every launch");
    }
    let (mut opened, mut trials) = (Vec::new(), Vec::new());
    // A filter such as `wgpu::` names its targets, and the others are then not even opened.
    let named = arguments.filter.as_ref().and_then(|filter| Some(filter.split_once("::")?.0));
    let is_wanted = |target: &str| named.is_none_or(|named| target.ends_with(named));
    for &target in target::ALL.iter().filter(|target| is_wanted(target.name)) {
        match (target.open)() {
            Ok(backend) => opened.push((target, backend)),
            Err(error) => trials.push(missing(target.name, &target.kind.to_string(), error.to_string())),
        }
    }
    let traits: Vec<_> = opened.iter().map(|(target, backend)| target.traits(backend.info())).collect();
    for (index, (target, backend)) in opened.into_iter().enumerate() {
        trials.extend(trials_of(target, backend, &traits[index + 1..]));
    }
    if is_wanted("nvrtc") {
        trials.extend(nvrtc::trials());
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}
