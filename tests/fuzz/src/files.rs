//! Fuzzes stored files: one is refused as bad input and changes nothing, or else gives something that works.

use std::{fs, path::Path};

use hotrow::{
    Adam, Batch, Calibrator, ErrorKind, Logits, Placement, Precision, Reader, Request, RowwiseAdagrad, Table, Tables,
    TablesBuilder, Tensor,
};

use crate::{device, sealing};

/// The tables of the conformance suite's files, which seed the fuzzer.
const TABLES: [(&str, u64); 2] = [("user", 6), ("item", 9)];
const FLUSH: &str = "hotrow-flush-2";
const ENGINE_FILES: [&str; 4] = ["current", "v3", "tables/0", "tables/1"];

fn declare([user, item]: [Placement; 2]) -> TablesBuilder {
    let user = Table::new("user", 6, 3).precision(Precision::F16).initial_bound(0.5).placement(user);
    let builder = Tables::builder(&device()).table(user).table(Table::new("item", 9, 4).placement(item));
    builder.cache_bytes(64).optimizer(Adam::partial_rowwise(1.0))
}

fn stored_bytes(tables: &mut Tables) -> hotrow::Result<Vec<Vec<u8>>> {
    TABLES.into_iter().map(|(name, rows)| tables.export_rows(name, 0..rows, 1)).collect()
}

fn train(tables: &mut Tables) {
    let batch = tables.prefetch(&Batch::one_hot(1, &Tensor::vector(&device(), &[4, 8]).unwrap())).unwrap();
    let shape = tables.forward(&batch).unwrap().shape().to_vec();
    tables.backward(batch, &Tensor::upload(&device(), &vec![1.0; shape[1]], &shape).unwrap()).unwrap();
    tables.steps().unwrap();
}

fn written(bytes: &[u8]) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    file
}

/// A reader believes the file's own account of its tables. It must refuse the file, or serve finite rows.
fn serve(path: &Path) {
    let builder = Reader::builder(&device()).placement(Placement::Disk).precision(Precision::Int8).host_cache_bytes(0);
    let row_0 = |reader: Reader| reader.lookup(&Request::one_hot(1, &vec![0; reader.features().len()]));
    match builder.open(path).and_then(row_0) {
        Ok(values) => assert!(values.iter().all(|value| value.is_finite()), "{values:?}"),
        Err(error) => {
            assert!([ErrorKind::InvalidInput, ErrorKind::Limit, ErrorKind::Io].contains(&error.kind()), "{error}")
        }
    }
}

/// Serves the input, and loads it with [`Tables::load`] into numbered tables and into keyed ones.
pub fn checkpoint(input: &[u8]) -> bool {
    let bytes = sealing::checkpoint(input);
    serve(written(&bytes).path());
    numbered_checkpoint(written(&bytes)) | keyed_checkpoint(written(&bytes))
}

fn keyed_checkpoint(file: tempfile::NamedTempFile) -> bool {
    let build = |placement| {
        let table = Table::keyed("t", 2).admit_after(3).expire_after(4).initial_bound(0.0).placement(placement);
        let builder = Tables::builder(&device()).table(table).table(Table::keyed("u", 2).max_keys(2));
        builder.cache_bytes(64).optimizer(RowwiseAdagrad::new(1.0)).build().unwrap()
    };
    let contents = |tables: &mut Tables| {
        ["t", "u"].map(|name| {
            let keys = tables.keys(name).unwrap();
            let rows = tables.export_rows(name, keys.iter().map(|key| key.cast_unsigned()), 1).unwrap();
            (keys, rows, tables.key_stats(name).unwrap().waiting)
        })
    };
    let (mut tables, mut again) = (build(Placement::Host), build(Placement::Device));
    tables.write_rows("t", [7], &[1.0, 2.0]).unwrap();
    let before = contents(&mut tables);
    if let Err(error) = tables.load(&file) {
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
        assert_eq!(contents(&mut tables), before);
        return false;
    }
    train(&mut tables);
    tables.save(&file).and_then(|()| again.load(&file)).unwrap();
    assert_eq!(contents(&mut again), contents(&mut tables));
    true
}

fn numbered_checkpoint(file: tempfile::NamedTempFile) -> bool {
    let mut tables = declare([Placement::Device, Placement::Host]).build().unwrap();
    let before = stored_bytes(&mut tables).unwrap();
    if let Err(error) = tables.load(&file) {
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
        assert_eq!((stored_bytes(&mut tables).unwrap(), tables.steps().unwrap()), (before, 0));
        return false;
    }
    // A checkpoint that was accepted must still open after more training and a save.
    train(&mut tables);
    let mut again = declare([Placement::Host, Placement::Device]).build().unwrap();
    tables.save(&file).and_then(|()| again.load(&file)).unwrap();
    assert_eq!(stored_bytes(&mut again).unwrap(), stored_bytes(&mut tables).unwrap());
    true
}

/// Applies the input with `load_changes`, to tables and to a reader, which must then agree.
pub fn changes(input: &[u8]) -> bool {
    let (file, device) = (written(&sealing::checkpoint(input)), device());
    let base = Path::new(env!("CARGO_MANIFEST_DIR")).join("../conformance/files/changes-1-base.safetensors");
    let tables = [Table::new("t", 3, 2), Table::keyed("k", 2)].map(|table| table.precision(Precision::Int8));
    let mut tables = tables.into_iter().fold(Tables::builder(&device), TablesBuilder::table).build().unwrap();
    let reader = Reader::builder(&device).precision(Precision::Int8).open(&base).unwrap();
    tables.load(&base).unwrap();
    let contents = |tables: &mut Tables| {
        let rows = ["t", "k"].map(|name| Vec::from_iter(tables.row_chunks(name, 9).unwrap().map(Result::unwrap)));
        Ok((rows, tables.steps().unwrap()))
    };
    let (before, outcome) = (contents(&mut tables).unwrap(), tables.load_changes(&file));
    assert_eq!(reader.load_changes(&file).is_ok(), outcome.is_ok());
    let after = contents(&mut tables).unwrap();
    assert_eq!(reader.edit(contents).unwrap(), after);
    assert!(after.0.iter().flatten().flat_map(|chunk| &chunk.weights).all(|weight| weight.is_finite()));
    outcome.inspect_err(|error| assert!(error.kind() == ErrorKind::InvalidInput && after == before, "{error}")).is_ok()
}

/// Loads the input with [`Calibrator::load`].
pub fn calibrator(input: &[u8]) -> bool {
    let (file, device) = (written(&sealing::calibrator(input)), device());
    let mut calibrator = match Calibrator::load(&device, &file) {
        Ok(calibrator) => calibrator,
        Err(error) => {
            assert!([ErrorKind::InvalidInput, ErrorKind::Limit].contains(&error.kind()), "{error}");
            return false;
        }
    };
    let logits = Tensor::vector(&device, &[f32::NEG_INFINITY, -20.0, -1.0, 0.0, 0.5, 20.0, f32::INFINITY]).unwrap();
    let values = Tensor::vector(&device, &[0, 1, -1, 0, 1, 2, i64::MAX]).unwrap();
    let logits = if calibrator.segments() > 0 { Logits::with_segments(&logits, &values) } else { (&logits).into() };
    calibrator.accumulate(logits, &Tensor::vector(&device, &[1.0; 7]).unwrap()).unwrap();
    let (predictions, bins) = calibrator.apply_with_bins(logits).unwrap();
    let (predictions, all_bins) = (predictions.read().unwrap(), calibrator.bins() * (calibrator.segments() + 1));
    assert!(predictions.iter().all(|prediction| (0.0..=1.0).contains(prediction)), "{predictions:?}");
    assert!(bins.read().unwrap().iter().all(|bin| (0..all_bins as i64).contains(bin)));
    let again = calibrator.save(&file).and_then(|()| Calibrator::load(&device, &file)).unwrap();
    assert_eq!(again.counts().unwrap(), calibrator.counts().unwrap());
    true
}

/// Opening a store whose manifest is the input.
pub fn store(input: &[u8]) -> bool {
    let (store, manifest) = (tempfile::tempdir().unwrap(), sealing::manifest(input));
    let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join("../conformance/files/store-1").join(FLUSH);
    let flush = store.path().join(FLUSH);
    fs::create_dir_all(flush.join("tables")).unwrap();
    ENGINE_FILES.iter().for_each(|name| _ = fs::copy(sample.join(name), flush.join(name)).unwrap());
    fs::write(flush.join("manifest"), &manifest).unwrap();
    serve(store.path());

    let opened = declare([Placement::Disk; 2]).store(store.path()).host_cache_bytes(0).build();
    let is_taken = opened.is_ok();
    match opened {
        // No manifest may hide a row that the files have.
        Ok(mut tables) => {
            assert_eq!(tables.read_rows("item", [1]).unwrap(), [1010.0, 1011.0, 1012.0, 1013.0]);
            assert_eq!(tables.read_rows("user", [4]).unwrap(), [40.0, 41.0, 42.0]);
            train(&mut tables);
            tables.discard();
        }
        Err(error) => assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}"),
    }
    assert!(
        ENGINE_FILES.iter().all(|name| fs::read(sample.join(name)).unwrap() == fs::read(flush.join(name)).unwrap())
    );
    assert_eq!(fs::read(flush.join("manifest")).unwrap(), manifest);
    is_taken
}
