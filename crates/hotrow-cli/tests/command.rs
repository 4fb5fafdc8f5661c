//! Runs `hotrow` as a user would.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use hotrow::{
    Adam, BackendKind, Batch, Device, Moment, Placement, Precision, Reader, Request, Table, Tables, TablesBuilder,
    Tensor,
};
use serde_json::{Value, json};

const NAMES: [&str; 4] = ["dense", "sparse", "keyed", "keyed too"];

struct Folder(tempfile::TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn at(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// What it prints, or else what it complains of.
    fn run(&self, arguments: &str) -> Result<String, String> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_hotrow"));
        let output = command.args(arguments.split(' ')).current_dir(&self.0).output().unwrap();
        assert!(matches!(output.status.code(), Some(0..=2)), "{output:?}");
        let [out, error] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        if output.status.success() { Ok(out) } else { Err(error) }
    }

    #[track_caller]
    fn refuses(&self, arguments: &str, why: &str) {
        let complaint = self.run(arguments).unwrap_err();
        assert!(complaint.contains(why), "{complaint}");
    }

    fn inspect(&self, name: &str) -> Value {
        serde_json::from_str(&self.run(&format!("inspect {name} --json")).unwrap()).unwrap()
    }
}

fn cpu() -> Device {
    Device::open(BackendKind::Cpu).unwrap()
}

fn declare(device: &Device, store: &Path) -> Tables {
    let tables = [
        Table::new("dense", 50, 4),
        Table::new("sparse", 1 << 40, 4).placement(Placement::Disk),
        Table::keyed("keyed", 4).admit_after(2).expire_after(2),
        Table::keyed("keyed too", 4),
    ];
    let builder = Tables::builder(device).store(store).cache_bytes(0).host_cache_bytes(0).optimizer(Adam::new(0.5));
    tables.into_iter().fold(builder, TablesBuilder::table).build().unwrap()
}

/// Trains three ids from `first` in each table. The first comes twice, so it is admitted and the others wait.
fn step(device: &Device, tables: &mut Tables, first: i64) {
    let ids = [[first, first, first + 1, first + 2]; 4].concat();
    let batch = tables.prefetch(&Batch::one_hot(4, &Tensor::vector(device, &ids).unwrap())).unwrap();
    tables.backward(batch, &Tensor::upload(device, &[1.0; 64], &[4, 16]).unwrap()).unwrap();
}

/// A trainer with the store "store", the checkpoint "model", and the change files 1 to 11 in "changes".
fn trained(folder: &Folder) -> Tables {
    let device = cpu();
    let mut tables = declare(&device, &folder.at("store"));
    step(&device, &mut tables, 40);
    step(&device, &mut tables, 30);
    tables.save(folder.at("model")).and_then(|()| tables.flush()).unwrap();
    fs::create_dir(folder.at("changes")).unwrap();
    for number in 1..=11 {
        step(&device, &mut tables, 3 * number);
        tables.save_changes(folder.at(&format!("changes/{number}.safetensors"))).unwrap();
    }
    tables
}

fn served(path: &Path, precision: Precision) -> (u64, Vec<f32>) {
    let reader = Reader::builder(&cpu()).precision(precision).open(path).unwrap();
    let ids = Vec::from_iter((0..50).cycle().take(50 * reader.features().len()));
    (reader.steps(), reader.lookup(&Request::one_hot(50, &ids)).unwrap())
}

#[test]
fn inspect_lists_each_kind() {
    let folder = Folder::new();
    let _open = trained(&folder);
    let written = |summary: &Value| {
        Vec::from_iter(summary["tables"].as_array().unwrap().iter().map(|table| table["rows_written"].clone()))
    };
    let [model, store, changes] = ["model", "store", "changes/2.safetensors"].map(|name| folder.inspect(name));
    assert_eq!([&model["kind"], &store["kind"], &changes["kind"]], ["checkpoint", "store", "changes"]);
    assert_eq!([written(&model), written(&store), written(&changes)], [[50, 2, 6, 6], [6, 2, 6, 6], [3, 1, 3, 3]]);
    assert_eq!([&model["steps"], &changes["steps"], &model["number"], &changes["number"]], [2, 4, 0, 2]);
    assert!(model["run"] == changes["run"] && model["bytes"] == fs::metadata(folder.at("model")).unwrap().len());
    let keyed = json!({"name": "keyed", "rows": null, "width": 4, "precision": "f32", "rows_written": 1, "bytes": 16, "keys_removed": 1});
    assert_eq!(changes["tables"][1], keyed);
    let text = folder.run("inspect model").unwrap();
    assert!(text.contains("at step 2") && text.contains("optimizer adam") && text.contains("1099511627776"), "{text}");
    folder.refuses("inspect absent", "absent");
    folder.refuses("inspect", "Usage");
}

#[test]
fn verify_names_each_damaged_path() {
    let folder = Folder::new();
    trained(&folder).discard();
    assert_eq!(folder.run("verify model store changes/1.safetensors").unwrap().matches("all sound").count(), 3);
    let flip = |path: PathBuf, from_end: usize| {
        let mut bytes = fs::read(&path).unwrap();
        let at = bytes.len().saturating_sub(from_end).max(40);
        bytes[at] ^= 1;
        fs::write(path, bytes).unwrap();
    };
    flip(folder.at("model"), 100);
    flip(folder.at("changes/2.safetensors"), 100);
    flip(folder.at("store/hotrow-flush-1/tables/0"), usize::MAX);
    let complaint = folder.run("verify model changes/1.safetensors changes/2.safetensors store").unwrap_err();
    assert!(
        ["model: ", "2.safetensors: ", "store: ", "3 of 4"].iter().all(|part| complaint.contains(part)),
        "{complaint}"
    );
}

#[test]
fn a_store_and_a_checkpoint_convert_to_each_other_and_train_on() {
    let (folder, device) = (Folder::new(), cpu());
    trained(&folder).discard();
    folder.run("convert model from-model --store").and(folder.run("convert store from-store")).unwrap();
    folder.run("convert store copy --store").unwrap();
    let outcome = |store: &str, checkpoint: Option<&str>| {
        let mut tables = declare(&device, &folder.at(store));
        checkpoint.into_iter().for_each(|name| tables.load(folder.at(name)).unwrap());
        // Key 31 has waited, and key 40 expires.
        step(&device, &mut tables, 29);
        let state = NAMES.map(|name| tables.read_state(name, 28..43, Moment::Second).unwrap());
        let weights = NAMES.map(|name| tables.read_rows(name, 28..43).unwrap());
        (weights, state, tables.keys("keyed").unwrap(), tables.steps().unwrap())
    };
    let expected = outcome("store", None);
    assert_eq!((&expected.2[..], expected.3), (&[29, 30, 31][..], 3));
    assert!(
        [outcome("from-model", None), outcome("new", Some("from-store")), outcome("copy", None)]
            .iter()
            .all(|each| *each == expected)
    );
}

#[test]
fn convert_quantizes_chooses_and_merges() {
    let folder = Folder::new();
    let mut tables = trained(&folder);
    tables.save(folder.at("last")).unwrap();
    let named = Vec::from_iter((1..=11).rev().map(|number| format!("changes/{number}.safetensors"))).join(" ");
    for (arguments, precision) in [
        (format!("model out --changes {named}"), Precision::F32),
        ("model out --overwrite --changes changes --precision int4".into(), Precision::Int4),
        ("store out --overwrite --changes changes --precision f16 --weights-only".into(), Precision::F16),
        ("model served --store --changes changes --precision int8".into(), Precision::Int8),
    ] {
        folder.run(&format!("convert {arguments}")).unwrap();
        let out = arguments.split(' ').nth(1).unwrap();
        assert_eq!(served(&folder.at(out), precision), served(&folder.at("last"), precision), "{arguments}");
        assert_eq!(folder.inspect(out)["optimizer"].is_null(), precision != Precision::F32);
    }

    // What it writes takes the change files that follow.
    folder.run("convert last one --table sparse --precision int8").unwrap();
    tables.write_rows("sparse", [7], &[2.0; 4]).and_then(|()| tables.save_changes(folder.at("next"))).unwrap();
    for (name, features) in [("one", 1), ("served", 4)] {
        let reader = Reader::open(&cpu(), folder.at(name)).unwrap();
        reader.load_changes(folder.at("next")).unwrap();
        assert_eq!(reader.lookup(&Request::one_hot(1, &vec![7; features])).unwrap()[features / 4 * 4..][..4], [2.0; 4]);
    }
}

#[test]
fn convert_never_touches_its_input_and_refuses_what_it_would_get_wrong() {
    let folder = Folder::new();
    trained(&folder).discard();
    let before = fs::read(folder.at("model")).unwrap();
    fs::hard_link(folder.at("model"), folder.at("alias")).unwrap();
    for paths in [
        "model model",
        "model ./store/../model",
        "model alias",
        "store store --store",
        "store store/x",
        "model . --store",
    ] {
        folder.refuses(&format!("convert {paths} --overwrite"), "would change the input");
    }
    folder.refuses("convert model changes/1.safetensors --overwrite --changes changes", "would change the input");
    folder.refuses("convert store model", "--overwrite");
    folder.refuses("convert model out --table item", "[\"item\"]");
    folder.refuses("convert model out --changes changes/1.safetensors changes/3.safetensors", "need number 2 first");
    folder.refuses("convert model out --changes model", "no change file");
    folder.refuses("convert changes/1.safetensors out", "is a change file");
    folder.refuses("convert model changes --overwrite", "needs --store");
    assert!(folder.run("convert model newer --changes changes").unwrap().contains("with 11 change files"));
    folder.refuses("convert newer out --changes changes/1.safetensors", "already have number 11");
    assert!(fs::read(folder.at("model")).unwrap() == before && !folder.at("out").exists());
}

#[test]
fn a_failed_conversion_leaves_nothing() {
    let folder = Folder::new();
    let mut tables = trained(&folder);
    tables.write_rows("keyed too", [5], &[1e30; 4]).and_then(|()| tables.save(folder.at("vast"))).unwrap();
    for kind in ["", " --store"] {
        folder.refuses(&format!("convert vast out --precision int8{kind}"), "keyed too");
        assert!(!folder.at("out").exists());
    }
}
