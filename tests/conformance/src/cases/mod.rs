//! The list of cases, and the small tables that many of them share.

mod bad_input;
mod bags;
mod buffers;
mod cache;
mod calibration;
mod calibrator_files;
mod changes;
mod checkpoints;
mod disk;
mod disk_pipeline;
mod faults;
mod finite;
mod fitting;
mod fresh_readers;
mod interop;
mod keeping;
mod keys;
mod limits;
mod lost_rows;
mod options;
mod order;
mod overruns;
mod pending;
mod pipeline;
mod policies;
mod precision;
mod random;
mod readers;
mod recorded;
mod reshaping;
mod resuming;
mod select;
mod served_files;
mod serving;
mod sizing;
mod store_folders;
mod stored_files;
mod stored_keys;
mod training;
mod unfetched;

use std::path::Path;

use hotrow::{Batch, ErrorKind, Placement, Sgd, Table, Tables, TablesBuilder};

use crate::{
    Outcome,
    required::is_required,
    target::{Rig, Traits},
};

pub struct Case {
    pub name: &'static str,
    pub run: fn(&Rig) -> Outcome,
    pub cost: Cost,
    /// False for a target that lacks the path or the limit that the case tests.
    pub applies: fn(Traits) -> bool,
}

/// What a case takes to run, which decides where and when it is run.
#[derive(Clone, Copy, PartialEq)]
pub enum Cost {
    Short,
    /// Takes over five seconds on an emulated GPU, which therefore runs it on only two of a backend's targets.
    Long,
    /// Fills the device's memory, or much of the host's, so no other test may run beside it.
    Alone,
}

impl Cost {
    /// Shown in brackets before the case's name, where a filter or `--skip` can match it.
    pub fn tag(self) -> &'static str {
        match self {
            Self::Short => "",
            Self::Long => "long",
            Self::Alone => "alone",
        }
    }
}

/// Lists a file's cases, each as `function [as COST] [if APPLIES],`.
macro_rules! cases {
    ($($run:ident $(as $cost:ident)? $(if $applies:expr)?,)*) => {
        pub const CASES: &[super::Case] = &[$(super::Case {
            name: stringify!($run),
            run: $run,
            cost: [$(super::Cost::$cost,)? super::Cost::Short][0],
            applies: [$($applies as fn(crate::target::Traits) -> bool,)? |_| true][0],
        }),*];
    };
}
use cases;

/// Cases that need more memory than a test may assume. They run if `HOTROW_REQUIRE` lists `large`.
pub const LARGE: &[Case] = &[
    large("rows_past_32_bits", cache::rows_past_32_bits),
    large("elements_past_32_bits", training::elements_past_32_bits),
    large("millions_of_segments_match_the_reference", calibration::millions_of_segments_match_the_reference),
    large("counting_a_million_matches_the_reference", fitting::counting_a_million_matches_the_reference),
    Case { applies: |traits| traits.as_shipped, ..large("members_of_gigabytes", select::members_of_gigabytes) },
];

const fn large(name: &'static str, run: fn(&Rig) -> Outcome) -> Case {
    Case { name, run, cost: Cost::Alone, applies: |traits| !traits.small_bindings }
}

/// The cases that apply to a target.
pub fn of(traits: Traits) -> impl Iterator<Item = &'static Case> {
    let overlapping = [pipeline::CASES, disk_pipeline::CASES, order::CASES];
    let [pipeline, disk_pipeline, order] = if hotrow_backend::is_debugging() { [&[][..]; 3] } else { overlapping };
    let stored = [disk::CASES, disk_pipeline, checkpoints::CASES, stored_files::CASES, store_folders::CASES];
    let safe = [faults::CASES, finite::CASES, keeping::CASES, resuming::CASES, unfetched::CASES, lost_rows::CASES];
    let tables = [
        bags::CASES,
        bad_input::CASES,
        buffers::CASES,
        cache::CASES,
        policies::CASES,
        sizing::CASES,
        pipeline,
        random::CASES,
    ];
    let options = [limits::CASES, options::CASES, training::CASES, pending::CASES, precision::CASES, serving::CASES];
    let operators = [calibration::CASES, fitting::CASES, calibrator_files::CASES, select::CASES];
    tables
        .into_iter()
        .chain(options)
        .chain(stored)
        .chain([keys::CASES, stored_keys::CASES, readers::CASES, served_files::CASES])
        .chain([changes::CASES, fresh_readers::CASES, reshaping::CASES])
        .chain(safe)
        // The operators build no tables, and a `-staged` or `-swapping` target differs only in how it builds tables.
        .chain(operators.into_iter().filter(move |_| traits.as_shipped || traits.kind == hotrow::BackendKind::Wgpu))
        .chain([order, overruns::CASES, recorded::CASES, interop::CASES])
        .chain(is_required("large").then_some(LARGE))
        .flatten()
        .filter(move |case| (case.applies)(traits))
}

const PLACEMENTS: [Placement; 2] = [Placement::Device, Placement::Host];
const ALL_PLACEMENTS: [Placement; 3] = [Placement::Device, Placement::Host, Placement::Disk];
/// The bytes of a row of width 4 under SGD.
const ROW_BYTES: u64 = 16;

/// `W[table][row][column] = 1000 table + 10 row + column + change`.
fn pattern(table: usize, rows: impl IntoIterator<Item = u64>, width: usize, change: f32) -> Vec<f32> {
    let row = move |row: u64| (0..width).map(move |column| (1000 * table + 10 * row as usize + column) as f32 + change);
    rows.into_iter().flat_map(row).collect()
}

/// Tables "t0", "t1" and so on, under SGD at rate 1.
fn declared(builder: TablesBuilder, placement: Placement, shapes: &[(u64, usize)]) -> TablesBuilder {
    let table = |(number, &(rows, width))| Table::new(format!("t{number}"), rows, width).placement(placement);
    (0..).zip(shapes).map(table).fold(builder, TablesBuilder::table).optimizer(Sgd::new(1.0))
}

/// The tables of [`declared`], built and filled with [`pattern`].
fn patterned(builder: TablesBuilder, placement: Placement, shapes: &[(u64, usize)]) -> Outcome<Tables> {
    let mut tables = declared(builder, placement, shapes).build()?;
    for (number, &(rows, width)) in shapes.iter().enumerate() {
        tables.write_rows(&format!("t{number}"), 0..rows, &pattern(number, 0..rows, width, 0.0))?;
    }
    Ok(tables)
}

/// Tables filled with [`pattern`], behind a cache of two rows of width 4.
fn small(rig: &Rig, placement: Placement, shapes: &[(u64, usize)]) -> Outcome<Tables> {
    patterned(rig.builder().cache_bytes(2 * ROW_BYTES), placement, shapes)
}

/// Settings for disk tables, with a cache of two rows of width 4 and an L2 cache of about `host_rows` rows.
fn over_store(rig: &Rig, store: &Path, host_rows: u64) -> TablesBuilder {
    rig.builder().store(store).cache_bytes(2 * ROW_BYTES).host_cache_bytes(host_rows * (ROW_BYTES + 10))
}

/// Settings with tiny caches for any placement.
fn tiny_caches(rig: &Rig, placement: Placement) -> Outcome<TablesBuilder> {
    Ok(if placement == Placement::Disk {
        over_store(rig, &rig.folder()?, 8)
    } else {
        rig.builder().cache_bytes(2 * ROW_BYTES)
    })
}

/// One step with a gradient of ones. Returns its output, unread.
fn train(rig: &Rig, tables: &mut Tables, batch: &Batch) -> Outcome<hotrow::Tensor<f32>> {
    let handle = tables.prefetch(batch)?;
    let output = tables.forward(&handle)?;
    tables.backward(handle, &rig.ones(output.shape())?)?;
    Ok(output)
}

#[track_caller]
fn assert_error<T>(outcome: hotrow::Result<T>, kind: ErrorKind, parts: &[&str]) {
    let Err(error) = outcome else { panic!("no error, where one should say {parts:?}") };
    assert_eq!(error.kind(), kind, "{error}");
    for part in parts {
        assert!(error.to_string().contains(part), "{error:?} does not say {part:?}");
    }
}

/// The values of a bad batch's output, after a first read that fails and says `parts`.
#[track_caller]
fn values_of_bad(output: &hotrow::Tensor<f32>, parts: &[&str]) -> Outcome<Vec<f32>> {
    assert_error(output.read(), ErrorKind::InvalidInput, parts);
    Ok(output.read()?)
}
