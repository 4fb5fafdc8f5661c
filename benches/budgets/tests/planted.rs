//! Changes to the WGSL that only one vendor's compiler minds, which the checks must name.

use std::process::Command;

/// Runs `hotrow-budgets`, and returns its complaint if it fails.
fn complaint(arguments: &[&str]) -> Option<String> {
    let output = Command::new(env!("CARGO_BIN_EXE_hotrow-budgets")).args(arguments).output().unwrap();
    (!output.status.success()).then(|| String::from_utf8(output.stderr).unwrap())
}

#[test]
#[ignore = "needs Mesa's compilers, which `cargo xtask check` fetches"]
fn rows_that_spill_on_intel_alone_are_named() {
    let folder = tempfile::tempdir().unwrap();
    let check = |more: &[&str]| {
        complaint(&[&["mesa", folder.path().to_str().unwrap(), "--only", "`pool` .*F32.*aligned"], more].concat())
    };
    assert_eq!((check(&["--bless"]), check(&[])), (None, None));
    let loads: String =
        (0..36).map(|row| format!("let row{row} = row_in(slot_at(start + {row}u, end), chunk).one;")).collect();
    let uses: String = (0..36).map(|row| format!("sums.one = rounded4(sums.one + decode(row{row}, chunk));")).collect();
    let start = "for (; position < end; position += 2u) {";
    let said = check(&["--replace", start, &format!("{loads}{start}{uses}")]).unwrap();
    let spills_on =
        |vendor: &str| said.lines().any(|line| line.contains(vendor) && line.contains(": spills went from 0"));
    assert!(spills_on("Intel Vulkan: `pool`") && !spills_on("AMD Vulkan"), "{said}");
    assert!(said.lines().any(|line| line.contains("AMD Vulkan") && line.contains("occupancy went")), "{said}");
}

#[test]
#[ignore = "needs Microsoft's compilers, which `cargo xtask check` fetches"]
fn a_shader_that_fxc_alone_refuses_is_named() {
    // A return that some threads may take, before a barrier.
    let change = ["--replace", "if p.skips_bad_ids != 0u { count", "if skipped > 9u { return; } { count"];
    let said = complaint(&[&["directx", "--only", "`check_ids`"], &change[..]].concat()).unwrap();
    assert!(said.contains("Microsoft's FXC refuses `check_ids` (check): error X"), "{said}");
    assert!(!said.contains("DXC"), "{said}");
}
