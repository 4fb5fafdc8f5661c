//! A training step from start to end: its kernels, the stream of each, and every edge between two streams. No other
//! file of this crate orders one stream after another.
//!
//! | Call | Stream | Work, in order |
//! |---|---|---|
//! | `prefetch` | Plan | `release` unpins the rows of batches that have finished. |
//! | | Compute | `check_ids` checks the batch, and copies it into a workspace. `find_keys` gives the keys of keyed tables their rows, for which `keyed.rs` may first make room. |
//! | | Plan | `group_ids` sorts it by row. `plan_cache` pins each row in a slot, and lists the misses and the rows that lose their slot and must go home (the victims). `locate` gives each id its row's slot. |
//! | | Fetch | `move_rows` copies victims home, and then misses from home into their slots. Most victims leave in the second launch, by swapping with a miss. |
//! | | Host | For the staged path, a worker thread packs the misses and writes the victims home, a piece at a time. `publish_moves` gives it each piece's moves, and `move_rows` is at the other end of its staging buffers. |
//! | `forward` | Compute | `fill_keys` writes the slots of the keys that are not admitted. `check_rows` looks for disk rows that could not be read. `pool` sums the bags: those of device tables first, if the misses may still be on their way. |
//! | `backward` | Compute | `screen_gradient` checks and clips the gradient. `update` marks the rows for the next flush and the next change file, and applies the optimizer to them in their slots. For keyed tables `name_runs` comes before it, and `train_keys` and `evict_keys` after it. |
//! | `accumulate` | Compute | `screen_gradient` checks and clips the gradient, which then waits in `pending.rs`. |
//! | `update` | Compute | If several batches are pending, `append_batch` and `group_ids` merge them into one, which is then planned and fetched as above. `update` follows as for `backward`, and then `count_idle_step`. Before them, `gradient_norm` and `scale_terms` may measure and scale the gradient. |
//! | A lookup in place | Compute | `look_up` checks the batch, and pools each row from its slot or its home. `in_place.rs` says when, and how the cache then learns. |
//! | `weights_gradient` | Compute | `weight_gradient` finds the gradient of each id's weight. |
//! | A flush, or an early write-back | Plan | `collect_dirty` lists dirty rows that keep their slot. They then go home as victims do. |
//!
//! A stream runs its own work in order. A step has only the edges below between streams, and the code names each. The
//! launcher and the backends add edges of their own only to reset a fault's record and to follow a caller's stream.
//!
//! | Edge | This | Waits for | Or else |
//! |---|---|---|---|
//! | A | `check_ids` | The `release` of the batch that last had its workspace | It would overwrite runs that are still being read. |
//! | B | `group_ids` and the plan | All compute work so far | The ids might not be there yet, and a victim might leave before its update. |
//! | C | The plan | The moves that last read its lists | It would overwrite moves that are still being made. |
//! | D | The plan's moves | The plan | They would read an unfinished list. |
//! | E | A piece | The last piece in its staging buffer | It would overwrite rows that are still on their way. |
//! | F | A worker's job | Its published moves, and the staging of its victims | The worker would read an unfinished piece. |
//! | G | The fetch from a staging buffer | The worker that packs it | The rows might not be there yet. |
//! | H | The batch's first pass | Its `locate`, and for cached tables its fetch. With no cache, its sort. | It would read slots or runs that are not filled yet. |
//! | I | `release` | The checks of the batch's gradient and rows, and any lookup in place | It could mark rows dirty for a batch that is then refused, or change a directory that is being read. |
//! | J | Later compute work | An early write-back of overflow rows | An update could change a row while it is being copied out. |
//! | K | A read of the cache's counts, `close`, and work on a pending batch that has been parked | The plans so far | It would leave out their counts, miss an overrun, or race with the batch's release or its new plan. |
//! | L | A lookup in place | The plans and moves so far | It could find a slot that is not filled yet, or read a home that is not written yet. |
//!
//! So a miss is never stale. A row's newest value is in its slot for as long as it has one, and every batch that uses
//! the row shares that slot. Once the row has lost its slot, it is fetched only after its write-back, because one stream
//! makes both moves: the fetch stream if kernels reach the row's home, and otherwise the host stream. The fetch stream
//! also copies each victim out before a miss takes its slot. A plan's own victims are never among its misses, so a worker
//! may pack those first.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use hotrow_backend::{
    Buffer, Event, Format, Launcher, Stream,
    kernel::{
        BatchIndex, CheckIds, CheckRows, Direction, GroupIds, Locate, Located, Pool, ScreenGradient, Share, Update,
        WeightGradient,
    },
    records::{DIRTY, DISPLACED},
};

use super::{
    Overruns, Pipeline, Training,
    in_flight::{Checked, Prefetched, Purpose, Record, Stage},
    workspace::{MOST_IDLE, Needs},
};
use crate::{
    Batch, ErrorKind, Float, Result, Tensor,
    cache::{Area, Cache, Sweep, WorkerJob},
    ensure,
    tables::Inputs,
    tensor::Storage,
};

impl Pipeline {
    /// Queues everything that a batch needs before its passes.
    pub fn prefetch(&mut self, batch: &Batch, purpose: Purpose) -> Result<Prefetched> {
        self.start(batch, purpose, self.keys.is_some())
    }

    /// [`Self::prefetch`]. Unless it `takes_rows` for its keys, the batch must be pooled at once.
    fn start(&mut self, batch: &Batch, purpose: Purpose, takes_rows: bool) -> Result<Prefetched> {
        self.guarded(Self::catch_up)?;
        self.check_store()?;
        self.fetch_again()?;
        let may_train = purpose == Purpose::Train;
        let needs_sort = may_train && self.pending.is_empty() || self.cache.is_some() || takes_rows;
        let checked = self.check_ids(batch, needs_sort || may_train, takes_rows)?;
        self.sort_and_plan(checked, purpose, needs_sort)
    }

    /// Sorts a checked batch if it `needs_sort`, as it does with a cache, and starts to fetch its rows.
    pub(super) fn sort_and_plan(&mut self, checked: Checked, purpose: Purpose, needs_sort: bool) -> Result<Prefetched> {
        let (launcher, index) = (self.launcher(), checked.index.clone());
        if needs_sort {
            launcher.follow(Stream::Plan, Stream::Compute)?; // Edge B
            launcher.run(Stream::Plan, GroupIds { layout: self.layout.clone(), index: index.clone() })?;
        }
        let stage = match &self.cache {
            Some(_) => Stage::Parked,
            None if needs_sort => Stage::Sorting(launcher.record(Stream::Plan)?),
            None if purpose == Purpose::Train => Stage::Unsorted,
            None => Stage::Ready,
        };
        let prefetched = self.in_flight.add(checked, purpose, stage);
        self.with_room_for(&index, |this| this.plan_and_fetch(prefetched.number(), false))?;
        self.launcher().end_call()?;
        Ok(prefetched)
    }

    /// Pools a prefetched batch, into `into` if that is given.
    pub fn forward<T: Float>(&mut self, batch: &Prefetched, into: Option<&Tensor<T>>) -> Result<Tensor<T>> {
        self.await_slots(batch)?;
        let pooled = self.output_of(batch.checked(), into)?;
        // Once a later batch has been prefetched, this one's rows have probably arrived.
        let is_newest = self.in_flight.pinned.back() == Some(&batch.number());
        let is_fetching = is_newest && matches!(self.in_flight.get(batch.number()).stage, Stage::Fetching { .. });
        let must_fill = self.groups[self.catalog.first_pool()..].iter().any(|group| !group.is_cached);
        let pools_early = is_fetching && !must_fill && self.groups.iter().any(|group| !group.is_cached);
        if pools_early {
            self.pool(batch.checked(), &pooled, Share::DeviceTables)?;
        }
        self.await_rows(batch, Pass::Forward)?;
        self.pool(batch.checked(), &pooled, if pools_early { Share::Rest } else { Share::All })?;
        self.launcher().end_call()?;
        Ok(pooled)
    }

    /// Updates a batch's rows, and ends its step. With `may_overflow`, a gradient that is not finite only skips the step.
    pub fn backward<T: Float>(&mut self, batch: Prefetched, gradient: &Tensor<T>, may_overflow: bool) -> Result<()> {
        let screening = Screening { checks: self.training()?.checks_gradients, may_overflow, is_kept: false };
        let gradient = self.screen(&batch, gradient, screening)?;
        self.train(&batch, &gradient.buffer, self.setup.ages_keys_when_idle)?;
        self.launcher().end_step()
    }

    /// Applies a screened gradient to a batch's rows. They stay pinned until the next call releases them. If it
    /// `counts_idle` steps, keys age even if the batch has no rows.
    pub(super) fn train(&mut self, batch: &Prefetched, gradient: &Buffer, counts_idle: bool) -> Result<()> {
        let Training { rule, adds_epsilon_first, .. } = self.training()?;
        let Checked { index, outcome, .. } = batch.checked();
        self.sort_if_unsorted(batch)?;
        if !matches!(self.in_flight.get(batch.number()).stage, Stage::Ready) {
            self.await_slots(batch)?;
        }
        self.await_rows(batch, Pass::Backward)?;
        let located = self.with_named_runs(index)?;
        outcome.note_trained();
        let mut marks = Vec::from_iter(self.store.iter_mut().flat_map(|store| store.begin_step()));
        marks.extend(self.changes.iter_mut().flat_map(|changes| changes.begin_step()));
        let update = Update { batch: located, gradient: gradient.clone(), rule, adds_epsilon_first, marks };
        match self.launcher().run(Stream::Compute, update) {
            // Only some tables may have been updated. Errors of other kinds come before any is.
            Err(cause) if cause.kind() == ErrorKind::Device => self.guarded(|_| Err(cause))?,
            queued => queued?,
        }
        self.in_flight.set_stage(batch.number(), Stage::Trained);
        self.guarded(|this| this.train_keys(index, counts_idle))
    }

    /// Sorts a batch on the compute stream, if its prefetch has not.
    pub(super) fn sort_if_unsorted(&mut self, batch: &Prefetched) -> Result<()> {
        if matches!(self.in_flight.get(batch.number()).stage, Stage::Unsorted) {
            let index = &batch.checked().index;
            self.launcher().run(Stream::Compute, GroupIds { layout: self.layout.clone(), index: index.clone() })?;
            self.in_flight.set_stage(batch.number(), if self.cache.is_some() { Stage::Parked } else { Stage::Ready });
        }
        Ok(())
    }

    /// A whole step that has no backward pass.
    pub fn lookup<T: Float>(&mut self, batch: &Batch, into: Option<&Tensor<T>>) -> Result<Tensor<T>> {
        self.poll_faults()?;
        if self.is_quicker_in_place(batch) {
            return self.look_up_in_place(batch, into, None);
        }
        let pooled = if self.cache.is_none() {
            // Device tables need no sort and no pins, so the batch never leaves the compute stream.
            self.guarded(Self::catch_up)?;
            let checked = self.check_ids(batch, false, false)?;
            self.workspaces.give_back(&checked.index, None);
            self.shrink_without_cache(checked.index.ids);
            let pooled = self.output_of(&checked, into)?;
            self.pool(&checked, &pooled, Share::All)?;
            pooled
        } else {
            let prefetched = self.start(batch, Purpose::ForwardOnly, false)?;
            self.forward(&prefetched, into)?
        };
        self.launcher().end_step()?;
        Ok(pooled)
    }

    /// The gradient of a batch's per-sample weights, into `into` if that is given.
    pub fn weights_gradient<T: Float>(
        &mut self,
        batch: &Prefetched,
        gradient: &Tensor<T>,
        into: Option<&Tensor<f32>>,
    ) -> Result<Tensor<f32>> {
        let Checked { index, outcome, .. } = batch.checked();
        ensure!(index.weighted, InvalidInput, "the batch has no weights");
        let gradient = self.screen(batch, gradient, Screening::default())?;
        let results = Tensor::result(&self.device, &[index.ids], into)?;
        results.storage.result_of(outcome);
        let (batch, buffer) = (self.located(index), results.storage.buffer.clone());
        self.launcher()
            .run(Stream::Compute, WeightGradient { batch, gradient: gradient.buffer.clone(), results: buffer })?;
        self.launcher().end_call()?;
        Ok(results)
    }

    /// Queues what earlier calls put off: the fetch of packed rows, and the release of finished batches.
    pub(super) fn catch_up(&mut self) -> Result<()> {
        self.fetch_packed()?;
        let (launcher, finished) = (self.device.launcher(), self.in_flight.take_finished());
        let checks_gradients = self.training.is_some_and(|training| training.checks_gradients);
        let may_be_refused = |batch: &Record| {
            batch.was_trained() && checks_gradients || batch.is_pending || self.catalog.has_disk_tables()
        };
        let was_being_read = !finished.is_empty() && std::mem::take(&mut self.is_cache_being_read);
        if self.cache.is_some() && (was_being_read || finished.iter().any(may_be_refused)) {
            launcher.follow(Stream::Plan, Stream::Compute)?; // Edge I
        }
        if finished.len() > MOST_IDLE {
            // Their outputs have probably been dropped with them.
            self.device.0.buffers.empty();
        }
        for batch in finished {
            if let Some(cache) = self.cache.as_mut().filter(|_| !matches!(batch.stage, Stage::Unsorted | Stage::Parked))
            {
                launcher.run(Stream::Plan, cache.release(&batch.index, batch.purpose, batch.was_trained()))?;
            }
            self.workspaces.give_back(&batch.index, Some(launcher.record(Stream::Plan)?));
        }
        Ok(())
    }

    /// Takes a workspace for a batch, and queues its check and copy, and the search for its keys.
    pub(super) fn check_ids(&mut self, batch: &Batch, will_be_sorted: bool, takes_rows: bool) -> Result<Checked> {
        let with_rows = will_be_sorted || self.layout.sequence || self.keys.is_some();
        let launcher = self.device.launcher();
        let Inputs { ids, offsets, weights } = batch.inputs(&self.device, &self.layout, self.catalog.features.len())?;
        let (count, most) = (batch.id_count(), launcher.info().limits.sorted_ids);
        ensure!(
            !will_be_sorted || count <= most,
            Limit,
            "the batch has {count} ids, and this device's limit is {most}"
        );
        self.cache.iter().try_for_each(|cache| cache.check_held(launcher, cache.demand.pinned_ids + count))?;
        let (output, needs) = self.shapes.lay_out(batch, with_rows)?;
        let index = self.take_workspace(needs)?;
        let (launcher, layout, outcome) = (self.launcher(), self.layout.clone(), self.faults.next_batch());
        self.faults.check(launcher, &outcome, |report| {
            let kernel = CheckIds { layout, ids, offsets, weights, index: index.clone(), with_rows, report };
            launcher.run(Stream::Compute, kernel)
        })?;
        self.find_keys(&index, takes_rows)?;
        Ok(Checked { index, output, outcome, takes_rows: takes_rows && self.keys.is_some() })
    }

    pub(super) fn take_workspace(&mut self, needs: Needs) -> Result<Arc<BatchIndex>> {
        let launcher = self.device.launcher();
        launcher.order_after(Stream::Compute, self.workspaces.next_is_free_after(&needs))?; // Edge A
        self.workspaces.take(launcher, needs).map(Arc::new)
    }

    /// Puts the compute stream behind any release or new plan of batches that it has already screened a gradient for.
    pub(super) fn await_indices<'a>(&self, mut batches: impl Iterator<Item = &'a Prefetched>) -> Result<()> {
        let is_ours =
            |batch: &Prefetched| matches!(self.in_flight.get(batch.number()).stage, Stage::Unsorted | Stage::Ready);
        if batches.all(is_ours) { Ok(()) } else { self.await_plans() }
    }

    /// Unpins the `count` batches that were planned first. The plan stream must be behind all compute work so far.
    pub(super) fn park_oldest(&mut self, count: usize) -> Result<()> {
        // A parked batch's rows keep their ways, which must not be left unfilled.
        self.fetch_packed()?;
        let Some(cache) = &mut self.cache else { return Ok(()) };
        for number in Vec::from_iter(self.in_flight.pinned.drain(..count)) {
            self.is_cache_being_read = false;
            let Record { index, purpose, .. } = self.in_flight.get(number);
            self.device.launcher().run(Stream::Plan, cache.release(index, *purpose, false))?;
            self.in_flight.set_stage(number, Stage::Parked);
        }
        Ok(())
    }

    /// Sends the rows of the overflow area home, takes `area` in its place, and fetches the pinned batches' rows again.
    pub(super) fn replace_area(&mut self, area: Area) -> Result<()> {
        let pinned = self.leave_area()?;
        self.cache.as_mut().map_or(Ok(()), |cache| cache.replace_area(self.device.launcher(), area))?;
        self.enter_area(pinned)
    }

    /// Parks every batch, sends the rows of the overflow area home, and waits. Returns the batches that had pins.
    pub(super) fn leave_area(&mut self) -> Result<VecDeque<u64>> {
        let pinned = self.in_flight.pinned.clone();
        self.launcher().follow(Stream::Plan, Stream::Compute)?; // Edge B
        self.park_oldest(pinned.len())?;
        if let Some(mut mover) = self.mover() {
            mover.clean_overflow()?;
            mover.launcher.wait_idle()?;
        }
        Ok(pinned)
    }

    /// Fetches the rows of the batches that [`Self::leave_area`] parked, into the cache's new area.
    pub(super) fn enter_area(&mut self, pinned: VecDeque<u64>) -> Result<()> {
        self.take_cache_slots();
        self.launcher().follow(Stream::Plan, Stream::Compute)?; // Edge B
        pinned.into_iter().try_for_each(|number| self.plan_and_fetch(number, true))
    }

    /// Gives the rows of a parked batch their slots, and starts to move the victims out and the misses in.
    fn plan_and_fetch(&mut self, number: u64, is_repeat: bool) -> Result<()> {
        self.fetch_packed()?;
        let Record { index, purpose, outcome, .. } = self.in_flight.get(number);
        let (index, purpose, outcome) = (index.clone(), *purpose, outcome.upgrade().unwrap_or_default());
        let (overruns, layout) = (self.overruns.clone(), self.layout.clone());
        let listener = self.faults.listener(&outcome, move |fault| Some(overruns.note(fault)));
        self.keys.iter_mut().for_each(|keys| keys.filled = keys.filled.filter(|&filled| filled != number));
        let has_others_pinned = !self.in_flight.pinned.is_empty();
        let Some(mut mover) = self.mover() else { return Ok(()) };
        let launcher = mover.launcher;
        let mut packing = None;
        if index.ids > 0 {
            if !mover.cache.has_room_for(launcher, index.ids, purpose) {
                // Several batches were released at once, or training has ended. Their dirty overflow rows go home first.
                mover.clean_overflow()?;
                if has_others_pinned {
                    launcher.follow(Stream::Compute, Stream::Fetch)?; // Edge J
                }
            }
            mover.take_next_lists()?;
            launcher.checking_plans(listener, |report| {
                launcher.run(Stream::Plan, mover.cache.plan(&index, purpose, is_repeat, report))
            })?;
            // `locate` runs beside the moves, unless it would only compete with them for the host's memory and cores.
            let (locate, is_first) = (Locate { layout, index }, !launcher.info().has_link());
            is_first.then(|| launcher.run(Stream::Plan, locate.clone())).transpose()?;
            packing = mover.move_rows()?;
            (!is_first).then(|| launcher.run(Stream::Plan, locate)).transpose()?;
        }
        let located = launcher.record(Stream::Plan)?;
        let stage = match packing {
            Some(packed) => Stage::Packing { located, packed },
            None => Stage::Fetching { located, fetched: mover.end_moves()? },
        };
        self.in_flight.set_stage(number, stage);
        self.in_flight.pinned.push_back(number);
        Ok(())
    }

    /// Queues the copy of the last misses that a worker has packed into their slots. This is put off until the batch or
    /// the staging buffers are needed, because on wgpu edge G blocks the caller until the worker is done.
    pub(super) fn fetch_packed(&mut self) -> Result<()> {
        let Some(&number) = self.in_flight.pinned.back() else { return Ok(()) };
        let Stage::Packing { located, packed } = &self.in_flight.get(number).stage else { return Ok(()) };
        let (located, packed) = (located.clone(), packed.clone());
        let Some(mut mover) = self.mover() else { return Ok(()) };
        mover.unpack(&packed)?;
        let fetched = mover.end_moves()?;
        self.in_flight.set_stage(number, Stage::Fetching { located, fetched });
        Ok(())
    }

    /// Puts the compute stream behind the plan that gives a batch's ids their slots.
    fn await_slots(&mut self, batch: &Prefetched) -> Result<()> {
        self.in_flight.check_is_ours(batch)?;
        self.fetch_again()?;
        let (number, index) = (batch.number(), &batch.checked().index);
        if matches!(self.in_flight.get(number).stage, Stage::Parked) {
            self.guarded(Self::catch_up)?;
            self.cache
                .iter()
                .try_for_each(|cache| cache.check_held(self.launcher(), cache.demand.pinned_ids + index.ids))?;
            self.launcher().follow(Stream::Plan, Stream::Compute)?; // Edge B
            self.with_room_for(index, |this| this.plan_and_fetch(number, true))?;
        }
        self.guarded(|this| {
            if matches!(this.in_flight.get(number).stage, Stage::Packing { .. }) {
                this.fetch_packed()?;
            }
            let Stage::Fetching { located, .. } = &this.in_flight.get(number).stage else { return Ok(()) };
            // Edge H, on the batch's own event. The end of that stream may be behind later batches' work.
            this.launcher().order_after(Stream::Compute, located)
        })
    }

    /// After [`Self::await_slots`], puts the compute stream behind as much more of the prefetch as `pass` needs.
    fn await_rows(&mut self, batch: &Prefetched, pass: Pass) -> Result<()> {
        let number = batch.number();
        self.guarded(|this| {
            match &this.in_flight.get(number).stage {
                // `pool` reads no runs, so device tables are pooled while the batch is still being sorted.
                Stage::Sorting(_) if pass == Pass::Forward && !batch.checked().takes_rows => return Ok(()),
                // Edge H
                Stage::Sorting(done) | Stage::Fetching { fetched: done, .. } => {
                    this.launcher().order_after(Stream::Compute, done)?
                }
                Stage::Ready => return this.fill_keys(batch),
                Stage::Unsorted | Stage::Parked | Stage::Packing { .. } | Stage::Trained => return Ok(()),
            }
            // Filling comes first, because a key that is not admitted has no use for its stored row.
            this.fill_keys(batch)?;
            this.check_rows(batch)?;
            this.in_flight.set_stage(number, Stage::Ready);
            Ok(())
        })
    }

    /// Has the device refuse a batch if a worker could not read one of its rows from disk.
    fn check_rows(&self, batch: &Prefetched) -> Result<()> {
        if !self.catalog.has_disk_tables() {
            return Ok(());
        }
        let (Checked { index, outcome, .. }, with_state) = (batch.checked(), batch.purpose() == Purpose::Train);
        self.faults.check(self.launcher(), outcome, |report| {
            (0..self.groups.len()).filter(|&group| self.catalog.is_on_disk(group)).try_for_each(|group| {
                let (index, slots, report) = (index.clone(), self.groups[group].slots.clone(), report.clone());
                self.launcher().run(Stream::Compute, CheckRows { index, group, slots, with_state, report })
            })
        })
    }

    fn output_of<T: Float>(&self, batch: &Checked, into: Option<&Tensor<T>>) -> Result<Tensor<T>> {
        Tensor::result(&self.device, &batch.output, into).inspect(|pooled| pooled.storage.result_of(&batch.outcome))
    }

    fn pool<T: Float>(&self, batch: &Checked, pooled: &Tensor<T>, share: Share) -> Result<()> {
        let (batch, output) = (self.located(&batch.index), pooled.storage.buffer.clone());
        self.launcher().run(Stream::Compute, Pool { batch, output, format: T::FORMAT, share })
    }

    /// Returns a gradient as the backward kernels take it, in `f32`: widened and clipped if it needs that.
    pub(super) fn screen<T: Float>(
        &mut self,
        batch: &Prefetched,
        tensor: &Tensor<T>,
        Screening { checks, may_overflow, is_kept }: Screening,
    ) -> Result<Arc<Storage>> {
        let Checked { index, output: needed, outcome, .. } = batch.checked();
        ensure!(batch.purpose() == Purpose::Train, InvalidInput, "the batch came from `prefetch_forward_only`");
        let given = tensor.shape();
        ensure!(given == needed, InvalidInput, "`gradient` has shape {given:?}, and the batch needs {needed:?}");
        let gradient = tensor.storage.buffer_on(&self.device, "gradient")?;
        self.await_slots(batch)?;
        self.await_rows(batch, Pass::Backward)?;
        let limit = self.training.and_then(|training| training.max_gradient);
        let needs_copy = T::FORMAT != Format::F32 || limit.is_some() || is_kept && !tensor.storage.pooled;
        let copy = needs_copy.then(|| Tensor::<f32>::unwritten(&self.device, needed)).transpose()?;
        let screened = copy.as_ref().map(|copy| copy.storage.buffer.clone());
        let (launcher, index, limit) = (self.launcher(), index.clone(), limit.unwrap_or(f32::INFINITY));
        let screen = |report| {
            let kernel = ScreenGradient { index, gradient, format: T::FORMAT, screened, limit, report, may_overflow };
            launcher.run(Stream::Compute, kernel)
        };
        if checks { self.faults.check(launcher, outcome, |report| screen(Some(report))) } else { screen(None) }?;
        Ok(copy.map_or_else(|| tensor.storage.clone(), |copy| copy.storage))
    }

    /// Puts the compute stream behind the plans so far, so that a download sees their counts and their faults.
    pub(super) fn await_plans(&self) -> Result<()> {
        self.launcher().follow(Stream::Compute, Stream::Plan) // Edge K
    }

    /// Puts the compute stream behind all work on the cache, for a lookup in place.
    pub(super) fn await_cache(&mut self) -> Result<()> {
        if self.cache.is_some() && !self.is_cache_being_read {
            // Edge L
            [Stream::Plan, Stream::Fetch]
                .into_iter()
                .try_for_each(|other| self.launcher().follow(Stream::Compute, other))?;
            self.is_cache_being_read = true;
        }
        Ok(())
    }

    /// Nothing if there is no cache.
    pub(super) fn mover(&mut self) -> Option<Mover<'_>> {
        self.is_cache_being_read = false;
        Some(Mover { cache: self.cache.as_mut()?, launcher: self.device.launcher(), overruns: &self.overruns })
    }

    pub(super) fn located(&self, index: &Arc<BatchIndex>) -> Located {
        Located {
            layout: self.layout.clone(),
            groups: self.groups.clone(),
            index: index.clone(),
            runs: index.runs.clone(),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Pass {
    Forward,
    Backward,
}

/// What is done with a caller's gradient.
#[derive(Clone, Copy, Default)]
pub(super) struct Screening {
    /// Whether the device refuses the batch if the gradient is not finite.
    pub checks: bool,
    /// Whether such a batch is skipped instead, with no error.
    pub may_overflow: bool,
    /// Whether it is used after the call, by when the caller may have changed its own memory.
    pub is_kept: bool,
}

/// Queues the moves of the cache's rows.
pub(super) struct Mover<'a> {
    pub cache: &'a mut Cache,
    pub launcher: &'a Launcher,
    overruns: &'a Overruns,
}

impl Mover<'_> {
    fn take_next_lists(&mut self) -> Result<()> {
        self.launcher.order_after(Stream::Plan, &self.cache.next_lists().read_until.take()) // Edge C
    }

    /// Starts the moves that the last plan listed. Returns the end of the job that packs the last piece of staged misses,
    /// if there is one. That piece is left for [`Self::unpack`].
    fn move_rows(&mut self) -> Result<Option<Event>> {
        self.launcher.follow(Stream::Fetch, Stream::Plan)?; // Edge D
        let mut pieces = self.cache.pieces(Direction::In);
        // Where streams overlap, packing first gives the worker something to do while the victims are being staged.
        let first = self.cache.area.incoming.overlap().then(|| pieces.next()).flatten();
        let mut packing = first.map(|piece| self.pack(piece)).transpose()?;
        self.write_back()?;
        self.launcher.run(Stream::Fetch, self.cache.move_rows(Direction::In, None))?;
        for piece in pieces {
            packing.iter().try_for_each(|packed| self.unpack(packed))?;
            packing = Some(self.pack(piece)?);
        }
        Ok(packing)
    }

    /// Notes that all the moves of the last lists are queued, and returns their end.
    fn end_moves(&mut self) -> Result<Event> {
        Ok(self.cache.lists().read_until.insert(self.launcher.record(Stream::Fetch)?).clone())
    }

    /// Has a worker pack a piece of the misses. Returns the end of its job.
    fn pack(&mut self, piece: Range<u32>) -> Result<Event> {
        let (job, _, busy_until) = self.cache.stage(self.launcher, Direction::In, piece);
        self.launcher.order_after(Stream::Plan, &busy_until)?; // Edge E
        run_on_worker(self.launcher, Stream::Plan, job)
    }

    /// Copies the piece that was packed last into its slots.
    fn unpack(&mut self, packed: &Event) -> Result<()> {
        self.launcher.order_after(Stream::Fetch, packed)?; // Edge G
        let piece = self.cache.area.incoming.last().rows.clone();
        self.launcher.run(Stream::Fetch, self.cache.move_rows(Direction::In, Some(piece)))?;
        self.cache.area.incoming.last().busy_until = Some(self.launcher.record(Stream::Fetch)?);
        Ok(())
    }

    /// Sends the listed victims home. The fetch stream must be behind the list.
    fn write_back(&mut self) -> Result<()> {
        for piece in self.cache.pieces(Direction::Out) {
            let (job, piece, busy_until) = self.cache.stage(self.launcher, Direction::Out, piece);
            self.launcher.order_after(Stream::Fetch, &busy_until)?; // Edge E
            self.launcher.run(Stream::Fetch, self.cache.move_rows(Direction::Out, Some(piece)))?;
            self.cache.area.outgoing.last().busy_until = Some(run_on_worker(self.launcher, Stream::Fetch, job)?);
        }
        self.launcher.run(Stream::Fetch, self.cache.move_rows(Direction::Out, None))
    }

    /// Sends home the rows of a sweep whose state has one of the `wanted` bits. They keep their slots. No update may
    /// overlap this.
    pub fn clean(&mut self, sweep: Sweep, wanted: u32) -> Result<()> {
        self.take_next_lists()?;
        let (launcher, overruns) = (self.launcher, self.overruns.clone());
        let collect = |report| launcher.run(Stream::Plan, self.cache.collect_dirty(sweep, wanted, report));
        launcher.checking_plans(move |fault| drop(overruns.note(&fault)), collect)?;
        launcher.follow(Stream::Fetch, Stream::Plan)?; // Edge D
        self.write_back()?;
        self.end_moves().map(drop)
    }

    /// Sends home the overflow rows that their home lacks.
    fn clean_overflow(&mut self) -> Result<()> {
        self.cache.sweeps(false).into_iter().try_for_each(|sweep| self.clean(sweep, DIRTY | DISPLACED))?;
        self.cache.demand.note_overflow_clean();
        Ok(())
    }
}

/// Publishes a worker's moves on `stream`, and queues its job. Returns the end of the job.
#[expect(unsafe_code, reason = "only the edges between streams keep kernels off a job's buffers")]
fn run_on_worker(
    launcher: &Launcher,
    stream: Stream,
    WorkerJob { publish, buffers, accesses, job }: WorkerJob,
) -> Result<Event> {
    launcher.run(stream, publish)?;
    launcher.follow(Stream::Host, stream)?; // Edge F
    // SAFETY: the buffers are one staging buffer and its list. The kernels that fill them come before the job (edge F),
    // and the fetch that reads them (edge G) and the next piece to take them (edge E) come after it.
    unsafe { launcher.run_on_host(buffers, &accesses, job) }?;
    launcher.record(Stream::Host)
}
