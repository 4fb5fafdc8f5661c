//! `click-model --keys`.

use std::fs;

use hotrow::BackendKind;

use crate::{ARGUMENTS, LOG, command, outcome, train};

fn auc(printed: &str) -> f64 {
    printed.split_once("AUC ").unwrap().1[..6].parse().unwrap()
}

pub fn train_alike_anywhere(backend: BackendKind) {
    let run = |more: &str| train(LOG, &format!("{ARGUMENTS} --keys --backend {backend} {more}")).unwrap();
    let (printed, dump) = run("--placement device");
    assert!(auc(&printed) > auc(include_str!("../data/expected.txt")) - 0.02, "{printed}");
    for placement in ["--cache-size 4KiB", "--placement disk --store store --cache-size 2KiB --l2-size 4KiB"] {
        assert!(run(placement).1 == dump, "{placement} changed the dump");
    }
}

#[test]
fn the_keys_are_the_tokens_that_a_dictionary_would_number() {
    let run = |more: &str| train(LOG, &format!("{ARGUMENTS} --backend cpu --epochs 1 {more}")).unwrap().0;
    let ids: u64 = run("").split_once(" columns, ").unwrap().1.split_once(' ').unwrap().0.parse().unwrap();
    // Each of the three columns also has an id for its rare tokens.
    let printed = run("--keys");
    assert!(printed.contains(&format!("keys       {} have a row", ids - 3)), "{printed}");
}

#[test]
fn a_checkpoint_resumes_only_the_same_run() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("log.csv"), LOG).unwrap();
    let run = |more: &str| {
        let arguments = format!("log.csv --label stars --positive-at 4 --backend cpu --dump dump.csv {more}");
        outcome(&mut command(folder.path(), &arguments)).map(|_| fs::read(folder.path().join("dump.csv")).unwrap())
    };
    run("--keys --min-count 2 --checkpoint saved --epochs 1").unwrap();
    assert!(run("--keys --min-count 2 --checkpoint saved").unwrap() == run("--keys --min-count 2").unwrap());
    for other in ["--min-count 2", "--keys --min-count 3"] {
        assert!(run(&format!("{other} --checkpoint saved")).unwrap_err().contains("--keys, --min-count"));
    }
}
