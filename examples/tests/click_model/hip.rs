//! `click-model --backend hip`: on a card, on the simulator, and on ROCm with no card.

use hotrow::BackendKind;

use crate::{ARGUMENTS, LOG, NO_GPUS, command, matches_the_reference_with_any_cache, outcome, train};

fn run(arguments: &str, variables: &[(&str, &str)]) -> Result<String, String> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("log.csv"), LOG).unwrap();
    let mut command = command(folder.path(), &format!("log.csv {ARGUMENTS} {arguments}"));
    outcome(command.envs(variables.iter().copied()))
}

#[test]
fn matches_the_reference() {
    matches_the_reference_with_any_cache(BackendKind::Hip);
}

#[test]
#[ignore = "needs ROCm, which `cargo xtask test` fetches"]
fn with_real_compilers_and_no_card_there_is_no_device() {
    let complaint = run("--backend hip", &NO_GPUS).unwrap_err();
    assert!(complaint.starts_with("error: cannot open the hip backend: HIP 6."), "{complaint}");
    assert!(complaint.contains("finds no device") && complaint.lines().count() == 1, "{complaint}");
    assert!(run("", &NO_GPUS).unwrap().starts_with("backend    cpu"));
}

#[test]
#[ignore = "needs `cargo xtask sim`"]
fn simulated_speed_is_not_passed_off_as_a_gpus() {
    let printed = train(LOG, &format!("{ARGUMENTS} --epochs 1 --backend hip")).unwrap().0;
    let line = |start: &str| printed.lines().find(|line| line.starts_with(start)).unwrap();
    assert!(line("backend").contains("not an AMD GPU") && line("speed").contains("not a GPU's speed"), "{printed}");
}

#[test]
#[ignore = "needs `cargo xtask sim`"]
fn a_simulated_failure_that_cannot_happen_is_reported() {
    let complaint = |failure| run("--backend hip --lr NaN", &[("HOTROW_SIM_FAIL", failure)]).unwrap_err();
    assert!(complaint("hipMaloc:0:2").contains("the failure of `hipMaloc` never came"));
    assert!(complaint("hipMalloc:0:0").contains("HOTROW_SIM_FAIL is not valid"));
}

#[test]
#[ignore = "needs `cargo xtask sim`"]
fn simulated_faults_name_their_kernel_when_debugging() {
    let last_line = |debug| {
        let variables = [("HOTROW_SIM_FAIL", "sum_segments:2:700"), ("HOTROW_DEBUG", debug)];
        run("--backend hip", &variables).unwrap_err().lines().last().unwrap().to_owned()
    };
    let (plain, debugging) = (last_line("0"), last_line("1"));
    assert!(plain.contains("hipErrorIllegalAddress") && !plain.contains("sum_segments"), "{plain}");
    assert!(debugging.contains("hipErrorIllegalAddress") && debugging.contains("launch `sum_segments`"), "{debugging}");
}
