//! Lookups on CUDA and HIP that wait for nothing but their own rows. Each has a *lane* to itself: a verdict, a record for
//! its fault and, if its ids are on the host, a stream and staging buffers. Lanes are kept for later requests.

#![expect(unsafe_code, reason = "only a lane's waits say when the device has let go of its host memory")]

use std::sync::Arc;

use bytemuck::cast_slice;
use hotrow_backend::{
    Buffer, Event, Format, Launcher, Memory, SideStream,
    kernel::{CopyBytes, Integers, Lookup, Notes, Readable, Report},
    records::{Fault, LookupVerdict, SOUND},
};
use hotrow_cpu::{HostRequest, IntegersView};
use parking_lot::Mutex;

use crate::{Device, Result, ensure, error, tables::Inputs};

/// Staging buffers start at this size, so that small requests never make them grow.
const LEAST_STAGING_BYTES: usize = 256 << 10;
/// Kernels read a request of up to this size in host memory. A copy would be another call of the driver, at which threads take
/// turns. On an H200, a request of 1 KiB is as quick either way, and one of 42 KiB is a third quicker with a copy.
const MOST_UNCOPIED_BYTES: usize = 2 << 10;
/// The ids, offsets and weights share a buffer, so that one copy moves them. Each starts at a multiple of this.
const PART_ALIGNMENT: usize = 16;
/// A request of up to this many ids is pooled about as soon as it is checked, and one event serves for both.
#[cfg(feature = "binding")]
const BRIEF_IDS: usize = 1 << 13;

pub struct Lanes {
    device: Device,
    idle: Mutex<Vec<Lane>>,
    /// The lanes that graphs have, for good.
    captured: Mutex<Vec<Lane>>,
}

struct Lane {
    verdict: Buffer,
    /// One [`Fault`], in host memory.
    fault: Buffer,
    staging: Option<Staging>,
    /// The tables that its last lookup may still be reading, and the end of that.
    busy: Option<(Arc<Readable>, Option<Event>)>,
}

struct Staging {
    stream: SideStream,
    /// In host memory: the ids, the offsets and the weights, in that order.
    inputs: Option<Buffer>,
    /// The device's copy of the inputs, unless the request is small.
    copy: Option<Buffer>,
    /// In host memory, where the kernel writes it.
    output: Option<Buffer>,
}

/// A request and its output, in memory that kernels reach.
pub struct OnDevice {
    pub samples: usize,
    pub id_count: usize,
    pub inputs: Inputs,
    pub output: Buffer,
    pub format: Format,
}

impl Lanes {
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), idle: Mutex::default(), captured: Mutex::default() }
    }

    /// Pools a request in host memory, and returns its fault.
    pub fn look_up(
        &self,
        tables: &Arc<Readable>,
        notes: Option<Notes>,
        request: HostRequest<'_>,
        (output, format): (&mut [u8], Format),
    ) -> Result<Option<Fault>> {
        let (launcher, mut lane) = (self.device.launcher(), self.take()?);
        let mut staging = lane.staging.take().map_or_else(|| Staging::new(launcher), Ok)?;
        let inputs = staging.upload(launcher, request)?;
        let result = fit(launcher, &mut staging.output, output.len(), Memory::HostVisible)?;
        let (samples, id_count) = (request.samples, request.ids.len());
        let on_device = OnDevice { samples, id_count, inputs, output: result.clone(), format };
        launcher.run_aside(&staging.stream, lane.kernel(tables, notes, on_device))?;
        launcher.wait_for_side_stream(&staging.stream)?;
        // SAFETY: only this lane's lookups write the buffer, and the last has run.
        output.copy_from_slice(unsafe { result.host()?.slice(0..output.len()) });
        lane.staging = Some(staging);
        self.give_back(lane)
    }

    /// Queues a lookup on the caller's stream, waits for its checks, and returns its fault.
    #[cfg(feature = "binding")]
    pub fn look_up_on(
        &self,
        stream: &SideStream,
        tables: &Arc<Readable>,
        notes: Option<Notes>,
        request: OnDevice,
    ) -> Result<Option<Fault>> {
        let (launcher, mut lane, marks_checks) = (self.device.launcher(), self.take()?, request.id_count > BRIEF_IDS);
        let queued = launcher.run_aside(stream, Lookup { marks_checks, ..lane.kernel(tables, notes, request) });
        let end = launcher.record_side_stream(stream)?;
        // Even after an error, the launches so far must have run before the lane's memory is freed.
        launcher.wait(queued.as_ref().ok().and_then(Option::as_ref).unwrap_or(&end))?;
        lane.busy = queued?.map(|_| (tables.clone(), Some(end)));
        self.give_back(lane)
    }

    /// Queues a lookup on a stream that is being captured in a graph.
    #[cfg(feature = "binding")]
    pub fn capture(&self, stream: &SideStream, tables: &Arc<Readable>, request: OnDevice) -> Result<()> {
        let lane = Lane { busy: Some((tables.clone(), None)), ..Lane::new(self.device.launcher())? };
        let kernel = Lookup { marks_bad_output: true, ..lane.kernel(tables, None, request) };
        self.captured.lock().push(lane);
        self.device.launcher().run_aside(stream, kernel).map(drop)
    }

    /// The faults that runs of graphs have left. Those runs must have ended.
    #[cfg(feature = "binding")]
    pub fn captured_faults(&self) -> Vec<Fault> {
        self.captured.lock().iter_mut().filter_map(|lane| lane.take_fault().ok()?).collect()
    }

    pub fn check_none_captured(&self) -> Result<()> {
        let advice = "open the path again, and capture the new reader";
        ensure!(self.captured.lock().is_empty(), InvalidInput, "a graph would go on reading the old rows; {advice}");
        Ok(())
    }

    /// Waits for the lookups that have returned to their callers before they were over.
    pub fn settle(&self) -> Result<()> {
        let ends = Vec::from_iter(self.idle.lock().iter().filter_map(|lane| lane.busy.as_ref()?.1.clone()));
        ends.iter().try_for_each(|end| self.device.launcher().wait(end))?;
        let is_over = |(_, end): &mut (_, Option<Event>)| {
            end.as_ref().is_some_and(|end| ends.iter().any(|waited| Arc::ptr_eq(&waited.0, &end.0)))
        };
        // Freeing old tables takes a while, so it is done after the lock is released.
        let over = Vec::from_iter(self.idle.lock().iter_mut().filter_map(|lane| lane.busy.take_if(is_over)));
        drop(over);
        Ok(())
    }

    /// A lane that no lookup is using.
    fn take(&self) -> Result<Lane> {
        let (launcher, mut idle) = (self.device.launcher(), self.idle.lock());
        let is_over = |lane: &Lane| {
            lane.busy
                .as_ref()
                .and_then(|(_, end)| end.as_ref())
                .is_some_and(|end| launcher.is_done(end).unwrap_or(false))
        };
        let free = idle.iter().rposition(|lane| lane.busy.is_none()).or_else(|| idle.iter().position(is_over));
        let lane = free.map(|position| idle.remove(position));
        drop(idle);
        lane.map_or_else(|| Lane::new(launcher), |lane| Ok(Lane { busy: None, ..lane }))
    }

    /// Returns the fault of a lane whose checks have run.
    fn give_back(&self, mut lane: Lane) -> Result<Option<Fault>> {
        let fault = lane.take_fault();
        self.idle.lock().push(lane);
        fault
    }
}

impl Lane {
    fn new(launcher: &Launcher) -> Result<Self> {
        Ok(Self {
            verdict: launcher.allocate("a lookup's verdict", size_of::<LookupVerdict>(), Memory::Device)?,
            fault: launcher.allocate("a lookup's fault", size_of::<Fault>(), Memory::HostVisible)?,
            staging: None,
            busy: None,
        })
    }

    fn kernel(&self, tables: &Arc<Readable>, notes: Option<Notes>, request: OnDevice) -> Lookup {
        let OnDevice { samples, id_count, inputs: Inputs { ids, offsets, weights }, output, format } = request;
        Lookup {
            tables: tables.clone(),
            samples,
            id_count,
            ids,
            offsets,
            weights,
            output,
            format,
            marks_bad_output: false,
            marks_checks: false,
            verdict: self.verdict.clone(),
            report: Report { faults: self.fault.clone(), offset: 0 },
            notes,
        }
    }

    fn take_fault(&mut self) -> Result<Option<Fault>> {
        // SAFETY: only a lookup's checks write the record, and the caller has waited for them.
        let fault = &mut unsafe { self.fault.host()?.slice_mut::<Fault>(0..1) }[0];
        Ok((fault.kind != SOUND).then(|| std::mem::take(fault)))
    }
}

impl Staging {
    fn new(launcher: &Launcher) -> Result<Self> {
        let stream = launcher.open_side_stream()?.ok_or_else(|| error!(Device, "this backend has no side streams"))?;
        Ok(Self { stream, inputs: None, copy: None, output: None })
    }

    /// Puts a request where kernels can read it.
    fn upload(&mut self, launcher: &Launcher, request: HostRequest<'_>) -> Result<Inputs> {
        let parts =
            [Some(request.ids.bytes()), request.offsets.map(IntegersView::bytes), request.weights.map(cast_slice)];
        let mut end = 0_usize;
        let ranges = parts.map(|part| {
            let start = end.next_multiple_of(PART_ALIGNMENT);
            end = start + part.map_or(0, <[u8]>::len);
            start..end
        });
        let mut inputs = fit(launcher, &mut self.inputs, end, Memory::HostVisible)?;
        for (part, range) in parts.iter().zip(ranges.clone()) {
            // SAFETY: only this lane's requests read the buffer, and the earlier ones have run.
            unsafe { inputs.host()?.slice_mut(range) }.copy_from_slice(part.unwrap_or_default());
        }
        if end > MOST_UNCOPIED_BYTES {
            let to = fit(launcher, &mut self.copy, end, Memory::Device)?;
            let from = std::mem::replace(&mut inputs, to.clone());
            launcher.run_aside(&self.stream, CopyBytes { from, from_offset: 0, to, to_offset: 0, bytes: end })?;
        }
        let [ids, offsets, weights] = ranges.map(|range| inputs.part(range));
        let is_wide = |values: IntegersView<'_>| matches!(values, IntegersView::Wide(_));
        Ok(Inputs {
            ids: Integers { buffer: ids, wide: is_wide(request.ids) },
            offsets: request.offsets.map(|given| Integers { buffer: offsets, wide: is_wide(given) }),
            weights: request.weights.map(|_| weights),
        })
    }
}

/// The `kept` buffer, which is first replaced if it has fewer than `bytes`.
fn fit(launcher: &Launcher, kept: &mut Option<Buffer>, bytes: usize, memory: Memory) -> Result<Buffer> {
    let room = (bytes + bytes / 2).max(LEAST_STAGING_BYTES);
    let buffer = kept.take().filter(|buffer| buffer.bytes() >= bytes);
    let buffer = buffer.map_or_else(|| launcher.allocate("a request's staging buffer", room, memory), Ok)?;
    Ok(kept.insert(buffer).clone())
}
