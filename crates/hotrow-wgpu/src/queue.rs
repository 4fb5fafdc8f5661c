//! One of the device's queues, and the commands being collected for it.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use hotrow_backend::{Counters, Error, Failure, Result, calls, ensure, error};
use parking_lot::Mutex;
use wgpu::{BufferSize, BufferUsages, util::StagingBelt};

use crate::{
    bind_groups::{BindGroups, Binding},
    params::{BLOCK_BYTES, ParamsBlocks},
    pipeline::{Pipeline, Pipelines},
    shader::Source,
    vulkan::Pairing,
};

/// Past this many launches, the next kernel starts a new submit.
const LAUNCHES_A_SUBMIT: usize = 256;
/// How long a wait keeps asking before it sleeps. A driver takes about 100 us to wake a thread.
const SPIN: Duration = Duration::from_millis(1);
/// An upload is staged in pieces of this size. It is just under wgpu's 4 MiB blocks of memory: a piece that filled one
/// exactly would make wgpu allocate and free another block for each submit's parameters.
const UPLOAD_PIECE_BYTES: usize = (4 << 20) - 4 * BLOCK_BYTES;
/// Uploads run at most twice this far ahead of the device, which bounds their staging memory.
const UPLOAD_ROUND_BYTES: usize = 64 << 20;

/// The commands of one submit, which may not have happened yet.
#[derive(Default)]
pub struct Submission {
    /// Counts the queue's submits from 1.
    number: u64,
    index: OnceLock<Option<wgpu::SubmissionIndex>>,
    done: AtomicBool,
}

/// A wgpu device with its queue.
pub struct Opened {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    /// Nothing unless it is one of two.
    pub pairing: Option<Pairing>,
}

pub struct Gpu {
    pub device: wgpu::Device,
    pub counters: Arc<Counters>,
    pub failure: Failure,
    pub pipelines: Pipelines,
    pub bind_groups: BindGroups,
    /// The mappable buffer that downloads are copied to. It grows with them.
    pub readback: Mutex<Option<wgpu::Buffer>>,
    /// Idle mappable buffers for [`Self::download_later`].
    pub landings: Mutex<Vec<wgpu::Buffer>>,
    /// How many times `readback` has been filled and mapped, each of which is a *round*.
    pub rounds: AtomicU64,
    queue: wgpu::Queue,
    pairing: Option<Pairing>,
    /// Whether the device is a caller's, whose handlers of errors are not ours to replace.
    adopted: bool,
    /// Whether a wait may keep a core busy. Software Vulkan needs them all.
    spins: bool,
    recording: Mutex<Recording>,
}

struct Recording {
    /// Declared before the encoder that it locks, so that it is dropped first.
    pass: Option<wgpu::ComputePass<'static>>,
    encoder: Option<wgpu::CommandEncoder>,
    launches: usize,
    params: ParamsBlocks,
    /// The submission that `encoder` will become, or the last one if there is no encoder.
    latest: Arc<Submission>,
    /// The other queue's latest submit that these commands must follow, or 0.
    after: u64,
    belt: StagingBelt,
    /// The bytes of tables that the commands so far initialize.
    bulk_bytes: usize,
    /// Bytes uploaded since the last [`UPLOAD_ROUND_BYTES`] were submitted.
    round_bytes: usize,
    /// The submission that ended the last such round of uploads.
    last_round: Option<Arc<Submission>>,
}

impl Recording {
    /// The encoder, outside any pass.
    fn encoder(&mut self, device: &wgpu::Device) -> (&mut wgpu::CommandEncoder, &mut StagingBelt) {
        self.pass = None;
        let start = || {
            self.latest = Arc::new(Submission { number: self.latest.number + 1, ..Submission::default() });
            device.create_command_encoder(&Default::default())
        };
        (self.encoder.get_or_insert_with(start), &mut self.belt)
    }
}

/// Runs `create` inside error scopes, so that an error is returned and does not fail the whole device.
pub fn scoped<T>(device: &wgpu::Device, create: impl FnOnce() -> T) -> Result<T> {
    use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
    let scopes = [Internal, Validation, OutOfMemory].map(|filter| device.push_error_scope(filter));
    let created = create();
    let errors: Vec<_> = scopes.into_iter().rev().filter_map(|scope| pollster::block_on(scope.pop())).collect();
    errors.into_iter().next().map_or(Ok(created), |error| Err(convert(&error)))
}

fn convert(error: &wgpu::Error) -> Error {
    match error {
        wgpu::Error::OutOfMemory { .. } => error!(OutOfMemory, "the adapter has no room"),
        other => error!(Device, "wgpu: {other}"),
    }
}

fn create_buffer(device: &wgpu::Device, bytes: usize, usage: BufferUsages) -> Result<wgpu::Buffer> {
    let descriptor = wgpu::BufferDescriptor { label: None, size: bytes as u64, usage, mapped_at_creation: false };
    scoped(device, || device.create_buffer(&descriptor)).map_err(|error| error.during(format_args!("{bytes} bytes")))
}

impl Gpu {
    pub fn new(
        Opened { device, queue, pairing }: Opened,
        adopted: bool,
        counters: Arc<Counters>,
        failure: Failure,
    ) -> Self {
        if !adopted {
            let (on_error, on_loss) = (failure.clone(), failure.clone());
            device.on_uncaptured_error(Arc::new(move |error| on_error.set(convert(&error))));
            device.set_device_lost_callback(move |_, why| on_loss.set(error!(Device, "the device was lost: {why}")));
        }
        let recording = Recording {
            pass: None,
            encoder: None,
            launches: 0,
            params: ParamsBlocks::default(),
            latest: Arc::new(Submission { number: 0, index: None.into(), done: true.into() }),
            after: 0,
            belt: StagingBelt::new(device.clone(), UPLOAD_PIECE_BYTES as u64),
            bulk_bytes: 0,
            round_bytes: 0,
            last_round: None,
        };
        let pipelines = Pipelines::new(crate::adapter::immediate_bytes(&device));
        let (bind_groups, readback, landings, rounds) = Default::default();
        let (recording, spins) = (Mutex::new(recording), device.adapter_info().device_type != wgpu::DeviceType::Cpu);
        Self {
            queue,
            pairing,
            device,
            counters,
            failure,
            pipelines,
            bind_groups,
            readback,
            landings,
            rounds,
            adopted,
            spins,
            recording,
        }
    }

    /// Runs `calls` so that any error from wgpu becomes this device's failure, and never reaches a caller's handler.
    pub fn watching(&self, calls: impl FnOnce()) {
        if !self.adopted {
            return calls();
        }
        if let Err(error) = scoped(&self.device, calls) {
            self.failure.set(error);
        }
    }

    pub fn nanos_a_tick(&self) -> f64 {
        self.queue.get_timestamp_period().into()
    }

    pub fn create_buffer(&self, bytes: usize, usage: BufferUsages) -> Result<wgpu::Buffer> {
        self.failure.check()?;
        create_buffer(&self.device, bytes, usage)
    }

    /// Runs `kernel`, which adds the commands of one kernel. They all go in one submit, unless it calls
    /// [`Self::make_room_for`].
    pub fn add_kernel(&self, kernel: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.recording.lock().launches >= LAUNCHES_A_SUBMIT {
            self.submit()?;
        }
        let mut outcome = Ok(());
        self.watching(|| outcome = kernel());
        self.failure.check().and(outcome)
    }

    /// Comes before a launch that initializes `bytes` of a table. It starts a new submit if this one would pass `most`.
    pub fn make_room_for(&self, bytes: usize, most: usize) -> Result<()> {
        let mut recording = self.recording.lock();
        if recording.bulk_bytes + bytes > most {
            self.submit_locked(&mut recording);
        }
        recording.bulk_bytes += bytes;
        self.failure.check()
    }

    /// Adds a copy or a clear.
    pub fn encode(&self, command: impl FnOnce(&mut wgpu::CommandEncoder)) {
        command(self.recording.lock().encoder(&self.device).0);
    }

    /// Adds a launch. `bindings` has one for each of the pipeline's resources, of which the parameters' is ignored.
    pub fn dispatch(&self, pipeline: &Pipeline, blocks: u32, params: &[u8], bindings: Vec<Binding<'_>>) -> Result<()> {
        let recording = &mut *self.recording.lock();
        let staged = (!pipeline.has_immediates).then(|| recording.params.stage(self, params)).transpose()?;
        let (mut bindings, mut offsets) = (bindings, Vec::new());
        for (resource, binding) in pipeline.resources.iter().zip(&mut bindings) {
            if let Some(staged) = staged.as_ref().filter(|_| resource.source == Source::Params) {
                *binding = staged.clone();
            }
            if resource.source.is_movable() {
                offsets.push(binding.1.start as u32);
                binding.1 = 0..binding.1.len();
            }
        }
        let group = self.bind_groups.get(&self.device, pipeline, &bindings);
        let begin = |encoder: &mut wgpu::CommandEncoder| {
            calls::note("pass");
            encoder.begin_compute_pass(&Default::default()).forget_lifetime()
        };
        let mut pass = recording.pass.take().unwrap_or_else(|| begin(recording.encoder(&self.device).0));
        pass.set_pipeline(&pipeline.pipeline);
        pass.set_bind_group(0, &group, &offsets);
        if pipeline.has_immediates {
            pass.set_immediates(0, params);
        }
        calls::note_grid(pipeline.entry, blocks, pipeline.block);
        pass.dispatch_workgroups(blocks, 1, 1);
        recording.pass = Some(pass);
        recording.launches += 1;
        self.failure.check()
    }

    /// Adds a copy from the host, in order with the commands around it.
    pub fn upload(&self, buffer: &wgpu::Buffer, offset: usize, data: &[u8]) -> Result<()> {
        for (piece, offset) in data.chunks(UPLOAD_PIECE_BYTES).zip((offset as u64..).step_by(UPLOAD_PIECE_BYTES)) {
            self.failure.check()?;
            let Some(size) = BufferSize::new(piece.len() as u64) else { continue };
            let mut recording = self.recording.lock();
            let (encoder, belt) = recording.encoder(&self.device);
            // The belt's own `write_buffer` would panic if the device is lost or has no room.
            let mut staged = Ok(());
            self.watching(|| {
                let slice = belt.allocate(size, BufferSize::MIN);
                encoder.copy_buffer_to_buffer(slice.buffer(), slice.offset(), buffer, offset, size.get());
                staged = slice.get_mapped_range_mut().map(|mut view| view.copy_from_slice(piece));
            });
            if let Err(error) = staged {
                self.failure.set(error!(Device, "the device was lost, or has no room for an upload: {error}"));
            }
            recording.round_bytes += piece.len();
            if recording.round_bytes < UPLOAD_ROUND_BYTES {
                continue;
            }
            recording.round_bytes = 0;
            let round = self.submit_locked(&mut recording);
            let earlier = recording.last_round.replace(round);
            drop(recording);
            if let Some(earlier) = earlier
                && !self.is_done(&earlier)?
            {
                self.counters.stalls.add(1);
                self.wait(&earlier)?;
            }
        }
        self.failure.check()
    }

    /// The submission that holds the last command so far.
    pub fn latest(&self) -> Arc<Submission> {
        self.recording.lock().latest.clone()
    }

    /// Makes later commands run after a submission of `other`, which may be this queue.
    pub fn follow(&self, other: &Self, submission: &Submission) -> Result<()> {
        if !std::ptr::eq(self, other) && submission.number > self.recording.lock().after {
            if submission.index.get().is_none() {
                other.submit()?;
            }
            // A wait for a submit that failed would never end.
            ensure!(matches!(submission.index.get(), Some(Some(_))), Device, "the device was lost");
            let recording = &mut *self.recording.lock();
            recording.after = recording.after.max(submission.number);
            // Even with no later command, the end of this queue is now behind the other's submission.
            recording.encoder(&self.device);
        }
        self.failure.check()
    }

    pub fn submit(&self) -> Result<Arc<Submission>> {
        let submission = self.submit_locked(&mut self.recording.lock());
        self.failure.check().map(|()| submission)
    }

    fn submit_locked(&self, recording: &mut Recording) -> Arc<Submission> {
        let Some(encoder) = recording.encoder.take() else { return recording.latest.clone() };
        self.counters.submits.add(1);
        calls::note("submit");
        (recording.launches, recording.bulk_bytes) = (0, 0);
        self.watching(|| {
            recording.pass = None;
            recording.params.write(&self.queue);
            recording.belt.finish_and_recall_on_submit(&encoder);
            let submission = recording.latest.clone();
            let index = match &self.pairing {
                // A submit may make a lost device free its buffers, which the other queue could still be using.
                Some(_) if self.failure.check().is_err() => None,
                Some(pairing) => pairing.submit(&self.queue, encoder.finish(), submission.number, recording.after),
                None => self.queue.submit([encoder.finish()]),
            };
            submission.index.get_or_init(|| index);
            self.queue.on_submitted_work_done(move || submission.done.store(true, Ordering::Release));
        });
        // wgpu tells only a device's owner that it is lost, and otherwise just takes no more work.
        if matches!(recording.latest.index.get(), Some(None)) {
            self.failure.set(error!(Device, "the device was lost"));
        }
        recording.latest.clone()
    }

    pub fn is_done(&self, submission: &Submission) -> Result<bool> {
        if !submission.done.load(Ordering::Acquire) {
            self.poll(wgpu::PollType::Poll)?;
        }
        Ok(submission.done.load(Ordering::Acquire))
    }

    pub fn wait(&self, submission: &Submission) -> Result<()> {
        if submission.index.get().is_none() {
            self.submit()?;
        }
        let start = Instant::now();
        while self.spins && start.elapsed() < SPIN && !self.is_done(submission)? {}
        // Even if it is done, this poll runs the callbacks of mappings that were asked for since.
        self.poll(wgpu::PollType::Wait { submission_index: submission.index.get().cloned().flatten(), timeout: None })
    }

    pub fn poll(&self, how: wgpu::PollType) -> Result<()> {
        // wgpu panics when it polls a device that is lost.
        self.failure.attempt(|| self.device.poll(how).map(drop).map_err(|error| error!(Device, "wgpu: {error}")));
        self.failure.check()
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        if self.pairing.is_some() {
            // Its work uses the pairing's semaphores. wgpu panics when it polls a device that is lost, which runs nothing.
            _ = catch_unwind(AssertUnwindSafe(|| self.device.poll(wgpu::PollType::wait_indefinitely())));
        }
    }
}
