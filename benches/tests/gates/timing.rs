//! `hotrow-bench` as a program. No verdict here depends on a real time.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
    sync::Mutex,
};

use hotrow_results::{FORMAT, Key, Measurement, Run};

/// A script cannot run while a child that another test is starting still has it open for writing.
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

/// Runs `hotrow-bench`, and returns whether it succeeded and all that it printed.
fn bench(folder: &Path, arguments: &str) -> (bool, String) {
    let _alone = ONE_AT_A_TIME.lock();
    let output = Command::new(env!("CARGO_BIN_EXE_hotrow-bench"))
        .current_dir(folder)
        .args(arguments.split(' '))
        .output()
        .unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

/// A stand-in for a build on a machine with an AMD and an NVIDIA card, which gives these times and logs its calls.
fn build(folder: &Path, name: &str, times: [f64; 2]) -> PathBuf {
    let mut listings = Vec::new();
    for ((vendor, backend), wall_us) in [("AMD", "hip"), ("NVIDIA", "cuda")].into_iter().zip(times) {
        let key = Key { vendor: vendor.into(), device: "card".into(), backend: backend.into(), ..Key::default() };
        let mut run = Run { format: FORMAT, key, commit: name.into(), ..Run::default() };
        listings.push(Run { planned: vec!["bag/train".into()], ..run.clone() });
        run.results
            .insert("bag/train".into(), Measurement { wall_us, samples_us: vec![wall_us], ..Default::default() });
        Run::write_all(&[run], &folder.join(format!("{name}-{backend}"))).unwrap();
    }
    Run::write_all(&listings, &folder.join(format!("{name}-list"))).unwrap();
    let script = r#"#!/bin/sh
case "$*" in *--list*) what=list ;; *--backend=hip*) what=hip ;; *) what=cuda ;; esac
for last_argument; do :; done
echo "NAME-$what" >> calls
echo "$0" >> files
cp "NAME-$what" "$last_argument"
"#
    .replace("NAME", name);
    let (path, _alone) = (folder.join(name), ONE_AT_A_TIME.lock());
    fs::write(&path, script).and_then(|()| fs::set_permissions(&path, fs::Permissions::from_mode(0o755))).unwrap();
    path
}

#[test]
fn ten_percent_on_amd_alone_fails_the_gate() {
    let folder = tempfile::tempdir().unwrap();
    for (name, times) in [("old", [100.0, 100.0]), ("new", [110.0, 50.0])] {
        build(folder.path(), name, times);
    }
    let (passed, said) = bench(folder.path(), "compare old new --out verdicts.json");
    let (table, error) = said.split_once("error: ").unwrap();
    assert!(
        !passed && error.contains("AMD: hip on card: bag/train is slower: +10.0%") && !error.contains("NVIDIA"),
        "{said}"
    );
    assert!(table.contains("faster        -50.0%"), "{said}");
    let calls = fs::read_to_string(folder.path().join("calls")).unwrap().replace('\n', " ");
    assert!(
        calls.starts_with("old-list new-list old-hip new-hip old-cuda new-cuda new-hip old-hip new-cuda old-cuda ")
    );
    let files = fs::read_to_string(folder.path().join("files")).unwrap();
    assert_eq!(BTreeSet::from_iter(files.lines()).len(), calls.split_whitespace().count(), "two runs shared a file");
    let verdicts: serde_json::Value =
        serde_json::from_slice(&fs::read(folder.path().join("verdicts.json")).unwrap()).unwrap();
    assert!(verdicts["findings"][0]["verdict"] == "slower" && verdicts["findings"][0]["pairs_us"][0][1] == 110.0);

    assert!(bench(folder.path(), "compare old old").0);
    let (passed, said) = bench(folder.path(), "compare old old --pairs 3");
    assert!(!passed && said.contains("at least 7"), "{said}");
    fs::remove_file(folder.path().join("new-cuda")).unwrap();
    let (passed, said) = bench(folder.path(), "compare new new");
    assert!(!passed && said.contains("new ended with"), "{said}");
}

#[test]
fn every_variant_of_a_family_gives_a_whole_result() {
    let folder = tempfile::tempdir().unwrap();
    let (passed, said) = bench(folder.path(), "--backend cpu --only ^tiny- --all --disk . --out run.json");
    assert!(passed, "{said}");
    let [run] = &Run::read_all(&folder.path().join("run.json")).unwrap()[..] else { panic!("not one run") };
    let names: Vec<_> =
        hotrow_bench::cases::scaled_down().unwrap().iter().flat_map(|case| case.names().collect::<Vec<_>>()).collect();
    let expected = names.iter().filter(|name| cfg!(target_os = "linux") || !name.ends_with("cold"));
    assert!(run.results.keys().eq(expected) && run.planned.is_empty(), "{said}");
    assert!([&run.key.vendor, &run.key.device, &run.key.driver, &run.commit].iter().all(|text| !text.is_empty()));
    for (name, measured) in &run.results {
        let is_one_call = measured.calls == 1;
        assert!(measured.ceiling_share.is_some() && measured.shape.len() == 8, "{name}");
        assert!(is_one_call || measured.device_us > Some(0.0) && measured.memory_bytes > 0.0, "{name}");
    }
    // 5,000 logits and predictions of 4 bytes, and bin ids of 8.
    assert_eq!(run.results["tiny-hbc-f32/plain"].memory_bytes, 80_000.0);
    let cached = &run.results["tiny-cached/train"];
    // A row and its state are 516 bytes, and the mean of the missed rows is rounded.
    assert_eq!((cached.link_bytes / 516.0).round(), cached.notes["missed_rows"], "{cached:?}");
    assert!(cached.samples_us.len() == 5 && cached.kernels_us.contains_key("plan_cache"));
}

#[test]
fn what_cannot_run_is_listed_or_refused() {
    let folder = tempfile::tempdir().unwrap();
    let (passed, said) = bench(folder.path(), "--backend cpu --list --only disk-10x|^bag-zipf$|bag-small/train");
    let lines: Vec<_> =
        said.lines().skip(2).map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    assert!(passed, "{said}");
    assert_eq!(
        lines,
        ["disk-10x skipped: it needs --disk", "bag-small/train", "bag-zipf skipped: it is for GPUs; --all runs it"]
    );
    for (arguments, why) in [
        ("--only nothing", "no case matches"),
        ("--backend cpu --vendor nobody", "no device of nobody"),
        ("--backend cpu --device 1", "one device"),
        ("--backend cpu --out no/such/folder", "cannot write"),
        ("compare missing missing", "cannot run missing"),
    ] {
        let (passed, said) = bench(folder.path(), arguments);
        assert!(!passed && said.contains(why), "{arguments}: {said}");
    }
}

#[test]
fn a_contribution_is_written_even_if_its_suite_fails() {
    let folder = tempfile::tempdir().unwrap();
    let suite = folder.path().join("suite");
    let script = "#!/bin/sh\nprintf 'test %sone ... ok\\ntest %stwo ... ' $1 $1\nkill -9 $$\n";
    let alone = ONE_AT_A_TIME.lock();
    fs::write(&suite, script).and_then(|()| fs::set_permissions(&suite, fs::Permissions::from_mode(0o755))).unwrap();
    drop(alone);
    let (passed, said) = bench(folder.path(), "contribute --backend cpu --suite suite --time 500ms");
    assert!(!passed && said.contains("1 passed, and then it ended with signal: 9 (SIGKILL) in cpu::two"), "{said}");
    let [run] = &Run::read_all(&folder.path().join("hotrow-contribution.json")).unwrap()[..] else { panic!("{said}") };
    assert!(run.suite.as_ref().is_some_and(|suite| suite.passed == 1) && run.skipped.contains_key("bag-zipf/train"));
    let (passed, said) = bench(folder.path(), "contribute");
    assert!(!passed && said.contains("use `cargo xtask contribute`"), "{said}");
}
