//! `cargo xtask counts`.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::{cargo, root, sim::Simulator, succeed, target, tools};

/// Holds the backends that need no card to their baselines. Missing any of them is a failure.
pub fn run(bless: bool) -> Result<()> {
    // With a test among the targets, the features are those of `cargo xtask test`, and the two share one build.
    succeed(cargo().args(["build", "--workspace", "--features=hip", "--bin=hotrow-bench", "--test=gates"]))?;
    let counts = |backends: &str| {
        let mut command = Command::new(target().join("debug/hotrow-bench"));
        command
            .arg("counts")
            .arg(root().join("benches/counts"))
            .args(["--backend", backends])
            .args(bless.then_some("--bless"));
        command
    };
    let (mut commands, simulator) = (vec![counts("cpu,wgpu")], Simulator::build()?);
    tools::provide(&mut commands[0])?.iter().for_each(|failure| eprintln!("{failure}"));
    for wave in [64, 32] {
        let mut simulated = counts("hip");
        simulator.serve(&mut simulated, wave);
        commands.push(simulated);
    }
    let running = commands.iter_mut().map(Command::spawn).collect::<Result<Vec<_>, _>>()?;
    let statuses = running.into_iter().map(|mut child| child.wait()).collect::<Result<Vec<_>, _>>()?;
    ensure!(
        statuses.iter().all(|status| status.success()),
        "the exact gate failed; `cargo xtask counts --bless` accepts new counts"
    );
    Ok(())
}
