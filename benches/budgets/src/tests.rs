//! Tests of reading and comparing budgets, and that the real compilers' reports show a spill.

use hotrow_simt::Source;

use crate::{Budgets, amd::AMD, nvidia, nvidia::NVIDIA, sheet::Sheet, vendor::Vendor};

const BUDGET: &str = "# Written by `cargo xtask kernels --bless`, with cc 1
module,kernel,target,registers,occupancy
a.cu,one,gfx1,20,8
a.cu,two,gfx1,30,4
";

fn changed(old: &str, new: &str) -> anyhow::Result<[Vec<String>; 2]> {
    let changes = BUDGET.replace(old, new).parse::<Sheet>()?.against(&BUDGET.parse()?)?;
    Ok([changes.worse, changes.better])
}

#[test]
fn more_is_worse_except_for_occupancy() {
    assert_eq!(BUDGET.parse::<Sheet>().unwrap().to_string(), BUDGET);
    let [worse, better] = changed("20,8", "21,9").unwrap();
    assert_eq!(worse, ["`one` (a.cu) on gfx1: registers went from 20 to 21"]);
    assert_eq!(better, ["`one` (a.cu) on gfx1: occupancy went from 8 to 9"]);
    let [worse, better] = changed("30,4", "29,3").unwrap();
    assert_eq!(worse, ["`two` (a.cu) on gfx1: occupancy went from 4 to 3"]);
    assert_eq!(better, ["`two` (a.cu) on gfx1: registers went from 30 to 29"]);
}

#[test]
fn instructions_have_a_small_allowance() {
    let sheet =
        |count: u32| BUDGET.replace("registers", "instructions").replace("20,", &format!("{count},")).parse::<Sheet>();
    let changes = |count| sheet(count).unwrap().against(&sheet(200).unwrap()).unwrap();
    let found = [193, 194, 206, 207].map(changes).map(|changes| (changes.better.len(), changes.worse.len()));
    assert_eq!(found, [(1, 0), (0, 0), (0, 0), (0, 1)]);
}

#[test]
fn no_kernel_comes_or_goes_unseen() {
    let [worse, _] = changed("two", "three").unwrap();
    assert_eq!(
        worse,
        ["`three` (a.cu) on gfx1 has no budget", "`two` (a.cu) on gfx1 has a budget, and was not compiled"]
    );
}

#[test]
fn what_cannot_be_compared_is_refused() {
    for (old, new, says) in [
        ("cc 1", "cc 2", "the budget is for cc 1, and the compiler is cc 2"),
        ("registers", "spills", "columns"),
        ("30,4", "30", "line 4"),
        ("30,4", "30,x", "line 4"),
        ("two", "one", "line 4 repeats"),
        ("# Written", "Written", "line 1"),
    ] {
        let complaint = changed(old, new).unwrap_err().to_string();
        assert!(complaint.contains(says), "{complaint}");
    }
}

#[test]
fn nvidia_occupancy_is_held_down_by_registers_or_shared_memory() {
    let launch = crate::vendor::Launch { target: &NVIDIA.targets[1], block_threads: 256 };
    let on_sm_90 = |(registers, shared)| nvidia::occupancy(&launch, registers, shared).unwrap();
    assert_eq!([(32, 0), (33, 0), (48, 0), (64, 0), (255, 0), (32, 48 << 10)].map(on_sm_90), [64, 48, 40, 32, 8, 32]);
}

/// The source of `pool`, changed to hold `rows` rows in registers at once.
fn pool_with(rows: u32) -> impl Fn(u32) -> Vec<Source> {
    move |wave| {
        let mut source = hotrow_simt::sources(wave).find(|source| source.name == "pool.cu").unwrap();
        let (before, after) = source.text.split_once("ROWS_IN_FLIGHT = ").unwrap();
        source.text = format!("{before}ROWS_IN_FLIGHT = {rows};{}", after.split_once(';').unwrap().1);
        vec![source]
    }
}

fn catches_a_kernel_that_spills(vendor: &Vendor) {
    let folder = tempfile::tempdir().unwrap();
    let check = |rows, bless| {
        let budgets = Budgets { folder: folder.path().into(), bless };
        budgets.check(vendor.name, &vendor.measure(&pool_with(rows)).unwrap()).map_err(|error| format!("{error:#}"))
    };
    let complaint = check(4, false).unwrap_err();
    assert!(complaint.contains("cannot read"), "{complaint}");
    check(4, true).unwrap();
    check(4, false).unwrap();
    let complaint = check(160, false).unwrap_err();
    for target in vendor.targets {
        for column in ["spills", "scratch"] {
            let line = format!("`pool` (pool.cu ENCODING=0 WEIGHTED=0) on {}: {column} went from 0 to", target.name);
            assert!(complaint.contains(&line), "{complaint}");
        }
        assert!(complaint.contains(&format!("on {}: instructions went from", target.name)), "{complaint}");
    }
}

#[test]
#[ignore = "needs ROCm, which `cargo xtask test` fetches"]
fn with_real_compilers_hiprtc_catches_a_kernel_that_spills() {
    catches_a_kernel_that_spills(&AMD);
}

#[test]
#[ignore = "needs NVRTC 13, which `cargo xtask test` fetches"]
fn with_real_compilers_nvrtc_catches_a_kernel_that_spills() {
    catches_a_kernel_that_spills(&NVIDIA);
}
