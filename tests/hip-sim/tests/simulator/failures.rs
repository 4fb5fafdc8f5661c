//! A failure of the runtime comes back as an error, with no panic, no wrong row and nothing left behind.

use std::cell::Cell;

use hotrow::{
    BackendKind, Batch, Device, ErrorKind, Placement, Result, Sgd, Table, Tables, Tensor,
    internals::{Path, Tuning, tuned},
};
use hotrow_hip::HipDriver;
use hotrow_simt::{Driver, Source};

use crate::{controls, heap};

const INVALID_VALUE: u32 = 1;
pub const OUT_OF_MEMORY: u32 = 2;
const ILLEGAL_ADDRESS: u32 = 700;
/// A status that no ROCm release has.
const UNKNOWN: u32 = 123_456;

pub const STEPS: i64 = 3;
const ROWS: u64 = 16;
const WIDTH: usize = 4;
const NAMES: [&str; 2] = ["near", "far"];

fn open() -> Result<Device> {
    Device::open(BackendKind::Hip)
}

thread_local! {
    /// The path that `build` gives its host table.
    static PATH: Cell<Option<Path>> = const { Cell::new(None) };
}

/// A table of zeros on the device, and one behind a cache of two rows.
pub fn build(device: &Device) -> Result<Tables> {
    let table = |name, placement| Table::new(name, ROWS, WIDTH).initial_bound(0.0).placement(placement);
    let builder = Tables::builder(device).table(table("near", Placement::Device)).table(table("far", Placement::Host));
    let builder = tuned(builder, Tuning { path: PATH.get(), ..Tuning::default() });
    builder.cache_bytes(8 * WIDTH as u64).optimizer(Sgd::new(1.0)).build()
}

/// Takes 1 from rows `step` to `step + 3` of each table, so each step both keeps and evicts rows.
pub fn train(device: &Device, tables: &mut Tables, step: i64) -> Result<()> {
    let ids = Tensor::upload(device, &[0, 1, 2, 3, 0, 1, 2, 3].map(|id| id + step), &[8])?;
    let batch = tables.prefetch(&Batch::new(1, &ids, &Tensor::upload(device, &[0, 4, 8], &[3])?))?;
    let pooled = tables.forward(&batch)?;
    tables.backward(batch, &Tensor::upload(device, &[1.0; 2 * WIDTH], pooled.shape())?)
}

pub fn check_rows(tables: &mut Tables) -> Result<()> {
    let mut expected = [-1.0, -2.0, -3.0, -3.0, -2.0, -1.0].map(|weight| [weight; WIDTH]).concat();
    expected.resize(ROWS as usize * WIDTH, 0.0);
    tables.flush()?;
    NAMES.iter().try_for_each(|name| tables.read_rows(name, 0..ROWS).map(|rows| assert_eq!(rows, expected, "{name}")))
}

/// From opening a device to checking the rows that were trained on it.
pub fn whole_run() -> Result<Tables> {
    let device = open()?;
    let mut tables = build(&device)?;
    (0..STEPS).try_for_each(|step| train(&device, &mut tables, step))?;
    check_rows(&mut tables)?;
    Ok(tables)
}

/// Calls `attempt` with 0, 1 and so on until it returns false, once for each path of a host table, since they call the
/// driver differently. Returns how often it returned true. No attempt may leak.
pub fn sweep(mut attempt: impl FnMut(u32) -> bool) -> u32 {
    let on_path = |path| {
        PATH.set(path);
        controls::reset();
        sweep_one_path(&mut attempt)
    };
    [Some(Path::Staged), None].map(on_path).iter().sum()
}

fn sweep_one_path(mut attempt: impl FnMut(u32) -> bool) -> u32 {
    // This compiles the kernels, and starts what lasts for the whole process.
    whole_run().unwrap();
    let goes_on = |&skip: &u32| {
        controls::reset();
        let before = (controls::live(), heap::bytes());
        let more = attempt(skip);
        assert_eq!((controls::live(), heap::bytes()), before, "handles or heap leaked after {skip} calls");
        assert_eq!(controls::last_error(), 0, "an error was left for the next user of HIP");
        more
    };
    (0..).take_while(goes_on).count() as u32
}

pub fn any_call_may_fail() {
    // With another device current, the calls that switch to hotrow's and back can fail too.
    for (status, current) in [(OUT_OF_MEMORY, 0), (UNKNOWN, 1)] {
        let calls = sweep(|skip| {
            controls::swap_device(current);
            controls::fail("*", skip, status);
            let outcome = whole_run();
            let failed = !controls::disarm();
            // A call that frees something has no one to tell, so its failure is the next call's.
            let outcome = outcome.and_then(|tables| tables.steps());
            // With no room for a tensor, hotrow frees its spare ones and asks again. The rows were then checked.
            let recovered = status == OUT_OF_MEMORY && outcome.is_ok();
            assert!(outcome.is_err() == failed || recovered, "call {skip}: {outcome:?}");
            if let Err(error) = outcome {
                let says = if status == UNKNOWN { "status 123456" } else { "out of memory" };
                assert!(error.to_string().contains(says) && error.to_string().contains("hip"), "{error}");
                assert!(status == OUT_OF_MEMORY || error.kind() != ErrorKind::OutOfMemory, "{error}");
            }
            assert_eq!(controls::take_fault(), None);
            failed
        });
        assert!(calls > 300, "{calls}");
    }
}

pub fn any_call_of_the_teardown_may_fail() {
    let calls = sweep(|skip| {
        let device = open().unwrap();
        let mut tables = build(&device).unwrap();
        (0..STEPS).try_for_each(|step| train(&device, &mut tables, step)).unwrap();
        controls::fail("*", skip, UNKNOWN);
        drop((tables, device));
        assert_eq!(controls::take_fault(), None, "queued work used what had been freed, after {skip} calls");
        !controls::disarm()
    });
    assert!(calls > 30, "{calls}");
}

pub fn any_call_of_the_compiler_may_fail() {
    let driver = HipDriver::open(0).unwrap();
    let any = hotrow_simt::sources(driver.properties().wave).next().unwrap();
    let source = Source { text: "#warning so that there is a log".into(), ..any };
    let calls = sweep(|skip| {
        controls::fail("*", skip, UNKNOWN);
        let complaint = driver.compiler().compile(&source, &[]).err().map(|error| error.to_string());
        assert_eq!(complaint.is_none(), controls::disarm());
        complaint.inspect(|complaint| assert!(complaint.contains("status 123456"), "{complaint}")).is_some()
    });
    assert!(calls >= 5, "{calls}");
    let error = driver.compiler().compile(&Source { text: "nonsense".into(), ..source }, &[]).err().unwrap();
    assert!(error.to_string().contains("compiling check_ids.cu") && error.to_string().contains("nonsense"), "{error}");
}

pub fn a_kernel_may_fault_with_work_queued_behind_it() {
    let launches = sweep(|skip| {
        controls::fail("update", skip, ILLEGAL_ADDRESS);
        let outcome = whole_run().map(drop);
        assert_eq!(outcome.is_err(), controls::take_fault().is_some());
        outcome.is_err_and(|error| {
            assert!(error.kind() == ErrorKind::Device && error.to_string().contains("IllegalAddress"), "{error}");
            true
        })
    });
    assert!(launches >= STEPS as u32, "{launches}");
}

/// Makes a call again if it ran out of memory.
fn retrying<T>(mut call: impl FnMut() -> Result<T>) -> T {
    call().unwrap_or_else(|error| {
        assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
        call().unwrap()
    })
}

pub fn running_out_of_memory_loses_nothing() {
    for (name, status) in [("hipMalloc", OUT_OF_MEMORY), ("hipHostRegister", INVALID_VALUE)] {
        let allocations = sweep(|skip| {
            controls::fail(name, skip, status);
            let device = retrying(open);
            let mut tables = retrying(|| build(&device));
            (0..STEPS).for_each(|step| retrying(|| train(&device, &mut tables, step)));
            retrying(|| check_rows(&mut tables));
            !controls::disarm()
        });
        assert!(allocations >= 3, "{name}: {allocations}");
    }
}

/// The simulator's second device refuses all work.
pub fn the_threads_own_device_stays_current() {
    let before = controls::live();
    controls::swap_device(1);
    let outcome = whole_run().map(drop);
    assert_eq!(controls::swap_device(0), 1);
    outcome.unwrap();
    assert_eq!(controls::live(), before);
}
