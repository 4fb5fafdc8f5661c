//! Replays the fuzzer's seeds, and each input that it has ever failed on. hotrow must accept exactly the inputs whose
//! names start with `taken-`.

use std::{fs, path::Path};

fn replay(target: &str, check: fn(&[u8]) -> bool) {
    let mut verdicts = Vec::new();
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("inputs").join(target)).unwrap() {
        let (name, path) = entry.map(|entry| (entry.file_name(), entry.path())).unwrap();
        let is_taken = check(&fs::read(path).unwrap());
        assert_eq!(is_taken, name.to_string_lossy().starts_with("taken-"), "{name:?}");
        verdicts.push(is_taken);
    }
    assert!(verdicts.contains(&true) && verdicts.contains(&false));
}

#[test]
fn batch() {
    replay("batch", hotrow_fuzz::batch);
}

#[test]
fn calibrator() {
    replay("calibrator", hotrow_fuzz::calibrator);
}

#[test]
fn changes() {
    replay("changes", hotrow_fuzz::changes);
}

#[test]
fn checkpoint() {
    replay("checkpoint", hotrow_fuzz::checkpoint);
}

#[test]
fn store() {
    replay("store", hotrow_fuzz::store);
}
