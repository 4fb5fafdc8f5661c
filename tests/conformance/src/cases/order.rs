//! Tests of the order checker itself: its rules, and that it would notice any edge missing from the real pipeline.

use std::collections::VecDeque;

use hotrow::{
    ErrorKind, Placement, Prefetched, Tables,
    internals::{self, Tuning},
};
use hotrow_backend::{
    Download, JobAccesses, Memory,
    Stream::{self, Compute, Fetch, Host, Plan},
    kernel::{Accesses, CopyBytes, Effect, Mode, Reach, Region, Storage},
};

use super::{ROW_BYTES, assert_error, cases, patterned};
use crate::{
    Outcome,
    order::{Call, Clock, Order},
    target::Rig,
};

cases! {
    the_checker_lets_streams_share_a_buffer_but_not_its_bytes if |traits| traits.is_the_cpu(),
    the_checker_follows_chains_of_events if |traits| traits.is_the_cpu(),
    the_checker_puts_a_fetch_after_other_plans_write_backs if |traits| traits.is_the_cpu(),
    the_checker_puts_a_write_back_after_the_fetch_of_its_rows if |traits| traits.is_the_cpu(),
    the_checker_keeps_moves_out_of_slots_in_use if |traits| traits.is_the_cpu(),
    the_checker_refuses_an_undeclared_host_job if |traits| traits.is_the_cpu(),
    the_checker_misses_no_dropped_edge,
}

const UNORDERED: &str = "is not ordered after";

fn the_checker_lets_streams_share_a_buffer_but_not_its_bytes(rig: &Rig) -> Outcome {
    // SAFETY: the checker refuses each copy that would race, before it is queued.
    let launcher = unsafe { internals::launcher(&rig.device) };
    let arena = launcher.allocate("an arena", 256, Memory::Device)?;
    let copy = |stream, from_offset, to_offset| {
        launcher.run(stream, CopyBytes { from: arena.clone(), from_offset, to: arena.clone(), to_offset, bytes: 32 })
    };
    let upload = |offset| launcher.upload(&arena, offset, &[0_u32]);
    let download = |offset| launcher.download(&mut [Download { buffer: &arena, offset, into: &mut [0; 4] }]);
    // The plan stream reads 32..64 and writes 96..128.
    copy(Plan, 32, 96)?;
    for refused in [copy(Fetch, 68, 192), copy(Fetch, 192, 124), copy(Fetch, 192, 4), upload(60), download(96)] {
        assert_error(refused, ErrorKind::Device, &[UNORDERED, "`copy_bytes` on Plan"]);
    }
    copy(Fetch, 32, 128)?;
    [28, 64, 92, 160].into_iter().try_for_each(upload)?;
    assert_error(copy(Plan, 160, 224), ErrorKind::Device, &[UNORDERED, "`upload` on Compute"]);
    [32, 92].into_iter().try_for_each(download)?;
    launcher.follow(Compute, Plan)?;
    download(96)?;
    assert_error(upload(32), ErrorKind::Device, &[UNORDERED, "`copy_bytes` on Fetch"]);
    launcher.wait_idle()?;
    Ok(upload(32)?)
}

/// The parts of a made-up cache, which all lie in one arena.
#[derive(Clone, Copy)]
enum Area {
    Tally,
    Slots,
    Published,
    Batch(usize),
    Misses(usize),
    Victims(usize),
}

impl From<Area> for Region {
    fn from(area: Area) -> Self {
        let number = match area {
            Area::Tally => 0,
            Area::Slots => 1,
            Area::Published => 2,
            Area::Batch(batch) => 3 * batch + 3,
            Area::Misses(batch) => 3 * batch + 4,
            Area::Victims(batch) => 3 * batch + 5,
        };
        Self { storage: Storage::Buffer(0), bytes: 100 * number..100 * (number + 1) }
    }
}

/// The checker over that made-up cache. The lists themselves are never read, so only rows can conflict.
#[derive(Clone)]
struct Model {
    order: Order,
    home: Region,
}

impl Model {
    fn new() -> Self {
        Self { order: Order::default(), home: Region::host_only() }
    }

    fn allows(&mut self, stream: Stream, accesses: Accesses) -> bool {
        self.order.apply(Call::Work(stream, "work", accesses)).is_ok()
    }

    fn follow(&mut self, stream: Stream, other: Stream) -> Outcome {
        let event = self.order.record(other)?;
        Ok(self.order.apply(Call::OrderAfter(stream, event))?)
    }

    fn has(&mut self, effect: Effect) {
        assert!(self.allows(Plan, Accesses::default().with(effect)));
    }

    fn plan(&mut self, number: usize) {
        let [cache, batch, misses, victims] =
            [Area::Tally, Area::Batch(number), Area::Misses(number), Area::Victims(number)].map(Region::from);
        self.has(Effect::Plan { cache, batch, misses, victims });
    }

    fn release(&mut self, number: usize, trained: bool) {
        self.has(Effect::Release { cache: Area::Tally.into(), batch: Area::Batch(number).into(), trained });
    }

    fn collect_dirty(&mut self, list: Area) {
        self.has(Effect::ListDirty { cache: Area::Tally.into(), list: list.into() });
    }

    fn may_fetch(&mut self, list: Area) -> bool {
        let reach = Reach::PlacesOfList(list.into());
        self.allows(Fetch, Accesses::default().touches(Mode::Read, reach, [self.home.clone()]))
    }

    fn may_write_back(&mut self, list: Area) -> bool {
        let reach = Reach::PlacesOfList(list.into());
        self.allows(Host, Accesses::default().touches(Mode::Write, reach, [self.home.clone()]))
    }

    fn may_move(&mut self, stream: Stream, mode: Mode, list: Area) -> bool {
        self.allows(stream, Accesses::default().touches(mode, Reach::SlotsOfList(list.into()), [Area::Slots]))
    }

    fn may_update(&mut self, number: usize) -> bool {
        let reach = Reach::SlotsOfBatch(Area::Batch(number).into());
        self.allows(Compute, Accesses::default().touches(Mode::Write, reach, [Area::Slots]))
    }
}

fn the_checker_follows_chains_of_events(_: &Rig) -> Outcome {
    let (mut model, write) = (Model::new(), || Accesses::default().writes([Area::Slots]));
    model.follow(Plan, Compute)?;
    assert!(model.allows(Compute, write()));
    assert!(!model.allows(Plan, write()), "the event came before the write");
    model.follow(Host, Plan)?;
    model.follow(Plan, Compute)?;
    assert!(!model.allows(Host, write()), "the two edges came in the wrong order");
    model.follow(Host, Plan)?;
    assert!(model.allows(Host, write()));
    Ok(())
}

fn the_checker_puts_a_fetch_after_other_plans_write_backs(_: &Rig) -> Outcome {
    let mut model = Model::new();
    model.plan(0);
    model.has(Effect::CopyList { from: Area::Victims(0).into(), to: Area::Published.into() });
    assert!(model.may_write_back(Area::Published));
    assert!(model.may_fetch(Area::Misses(0)), "one plan's misses and victims are different rows");
    let mut overwritten = model.clone();
    assert!(overwritten.allows(Plan, Accesses::default().writes([Area::Misses(0)])));
    assert!(!overwritten.may_fetch(Area::Misses(0)), "the list may now have any rows");

    model.plan(1);
    assert!(!model.may_fetch(Area::Misses(1)));
    model.follow(Fetch, Host)?;
    assert!(model.may_fetch(Area::Misses(1)));

    model.collect_dirty(Area::Published);
    assert!(model.may_write_back(Area::Published));
    model.plan(2);
    assert!(!model.may_fetch(Area::Misses(2)), "the flush's rows may have left the cache since");
    Ok(())
}

fn the_checker_puts_a_write_back_after_the_fetch_of_its_rows(_: &Rig) -> Outcome {
    for is_flush in [false, true] {
        // Batch 1's misses are being fetched. They can be dirty once it, or a later batch that shares them, has trained.
        for (released, trained, may_be_dirty) in [(0, true, false), (1, false, false), (1, true, true), (2, true, true)]
        {
            let mut model = Model::new();
            (0..3).for_each(|number| model.plan(number));
            assert!(model.may_fetch(Area::Misses(1)));
            model.release(released, trained);
            if is_flush {
                model.collect_dirty(Area::Victims(3))
            } else {
                model.plan(3)
            }
            assert_eq!(model.may_write_back(Area::Victims(3)), !may_be_dirty, "{released} {trained} {is_flush}");
            model.follow(Host, Fetch)?;
            assert!(model.may_write_back(Area::Victims(3)));
        }
    }
    Ok(())
}

fn the_checker_keeps_moves_out_of_slots_in_use(_: &Rig) -> Outcome {
    let mut model = Model::new();
    model.plan(0);
    assert!(model.may_move(Plan, Mode::Read, Area::Victims(0)));
    assert!(!model.may_move(Fetch, Mode::Write, Area::Misses(0)), "the victims have not left");
    model.follow(Fetch, Plan)?;
    assert!(model.may_move(Fetch, Mode::Write, Area::Misses(0)));
    assert!(!model.may_update(0), "its rows have not arrived");
    model.follow(Compute, Fetch)?;
    assert!(model.may_update(0));

    model.plan(1);
    assert!(model.may_move(Plan, Mode::Read, Area::Victims(1)), "batch 0 is pinned");
    model.follow(Fetch, Plan)?;
    assert!(model.may_move(Fetch, Mode::Write, Area::Misses(1)) && model.may_update(0), "batch 0 is pinned");
    model.collect_dirty(Area::Published);
    assert!(!model.may_move(Plan, Mode::Read, Area::Published), "a flush also takes pinned rows");

    model.release(0, true);
    model.plan(2);
    assert!(!model.may_move(Plan, Mode::Read, Area::Victims(2)), "batch 0 may still be updating");
    assert!(!model.may_move(Fetch, Mode::Write, Area::Misses(2)), "batch 0 may still be updating");
    Ok(())
}

fn the_checker_refuses_an_undeclared_host_job(rig: &Rig) -> Outcome {
    // SAFETY: no kernel or copy is queued through it.
    let launcher = unsafe { internals::launcher(&rig.device) };
    let lent = launcher.allocate("a staging buffer", 16, Memory::HostVisible)?;
    // SAFETY: no other work uses `lent`.
    let run =
        |accesses: JobAccesses<'_>| unsafe { launcher.run_on_host(vec![lent.clone()], accesses, Box::new(|_| Ok(()))) };
    assert_error(run(&Accesses::default), ErrorKind::Device, &["does not say"]);
    Ok(run(&|| Accesses::default().reads([&lent]))?)
}

const IDS: u64 = 20;

/// Steps that use every edge: a steady pipeline, several batches that finish at once, and a read of the cache's counts.
/// They are too few to fill the launcher's pipeline, whose waits depend on timing.
fn pipelined_steps(rig: &Rig, tables: &mut Tables) -> Outcome {
    let gradient = rig.ones(&[IDS as usize, 4])?;
    let (mut in_flight, mut first_id) = (VecDeque::<Prefetched>::new(), 0);
    for (prefetches, steps) in [(2, 1), (1, 1), (1, 1), (1, 1), (2, 2), (1, 2)] {
        for _ in 0..prefetches {
            in_flight.push_back(tables.prefetch(&rig.singles(first_id..first_id + IDS)?)?);
            first_id += IDS;
        }
        for batch in in_flight.drain(..steps) {
            tables.forward(&batch)?;
            tables.backward(batch, &gradient)?;
        }
    }
    let _unused = tables.prefetch(&rig.singles(0..IDS)?)?;
    Ok(tables.cache_stats().map(drop)?)
}

/// What each piece of work is ordered after, or the checker's refusal.
fn replay<'a>(mut order: Order, calls: impl Iterator<Item = &'a Call>) -> hotrow::Result<Vec<Clock>> {
    let mut clocks = Vec::new();
    for call in calls {
        if let Call::Work(stream, ..) = call {
            clocks.push(order.now(*stream));
        }
        order.apply(call.clone())?;
    }
    Ok(clocks)
}

/// Runs the steps once, and replays their calls to the checker with each edge left out in turn, so that no real race is
/// run. Either the checker must refuse, or all the work must be ordered exactly as it was, by the other edges.
fn the_checker_misses_no_dropped_edge(rig: &Rig) -> Outcome {
    for placement in [Placement::Host, Placement::Disk] {
        // With little room, a plan may have to write rows back early, and some rows take far entries.
        let builder = rig.tuned(Tuning { starts_empty: true, near_overflow_rows: Some(IDS), ..Tuning::default() });
        let builder =
            if placement == Placement::Disk { builder.store(rig.folder()?).host_cache_bytes(0) } else { builder };
        let builder = builder.cache_bytes(16 * ROW_BYTES).check_gradients(true);
        let mut tables = patterned(builder, placement, &[(10 * IDS, 4)])?;
        // The first round sizes the buffers, which waits for every stream.
        pipelined_steps(rig, &mut tables)?;
        tables.flush()?;
        let (start, calls) = rig.watched.keeping_calls(|| pipelined_steps(rig, &mut tables))?;
        let (whole, mut refusals) = (replay(start.clone(), calls.iter())?, Vec::new());
        for (dropped, edge) in calls.iter().enumerate().filter(|(_, call)| matches!(call, Call::OrderAfter(..))) {
            match replay(start.clone(), calls[..dropped].iter().chain(&calls[dropped + 1..])) {
                Ok(clocks) => assert!(clocks == whole, "{placement:?}: call {dropped}, {edge:?}, was not missed"),
                Err(refusal) => refusals.push(refusal.to_string()),
            }
        }
        let count = |text: &str| refusals.iter().filter(|refusal| refusal.contains(text)).count();
        assert!(count(UNORDERED) >= 40 && count(UNORDERED) == refusals.len(), "{placement:?}: {refusals:#?}");
    }
    Ok(())
}
