//! A second queue, on which rows cross the link to the host while the first queue computes.
//!
//! A wgpu device has one queue. So two wgpu devices are made over one Vulkan device, and the second sees the first's
//! buffers through *mirrors*. wgpu knows of no order between the two. Each queue counts its submits on a timeline
//! semaphore, for the other to wait on.

use std::sync::Arc;

use ash::vk;
use hotrow_backend::{Result, error};
use parking_lot::Mutex;
use wgpu::hal::{api::Vulkan, vulkan as hal};

use super::{convert, version_of};
use crate::queue::{Opened, scoped};

/// Each queue's count of the submits that it has run.
struct Timelines {
    semaphores: [vk::Semaphore; 2],
    /// Held through a submit, since on software Vulkan the two queues are one.
    submitting: Mutex<()>,
    device: ash::Device,
    /// Owns the Vulkan device.
    _owner: wgpu::Device,
}

impl Drop for Timelines {
    fn drop(&mut self) {
        // SAFETY: each `Pairing` is dropped only once its queue is idle, and `_owner` keeps the device alive.
        self.semaphores.iter().for_each(|&semaphore| unsafe { self.device.destroy_semaphore(semaphore, None) });
    }
}

/// What ties one of the two queues to the other. Its queue must be idle when it is dropped.
pub struct Pairing {
    timelines: Arc<Timelines>,
    side: usize,
}

impl Pairing {
    /// Makes the queue's submit `number`, to run after the other queue's submit `after`, which must have been made.
    /// Submits count from 1.
    pub fn submit(
        &self,
        queue: &wgpu::Queue,
        commands: wgpu::CommandBuffer,
        number: u64,
        after: u64,
    ) -> Option<wgpu::SubmissionIndex> {
        let Timelines { semaphores, submitting, .. } = &*self.timelines;
        let _turn = submitting.lock();
        // SAFETY: nothing is destroyed through the handle.
        if let Some(vulkan) = unsafe { queue.as_hal::<Vulkan>() } {
            if after > 0 {
                vulkan.add_wait_semaphore(semaphores[1 - self.side], Some(after), vk::PipelineStageFlags::ALL_COMMANDS);
            }
            vulkan.add_signal_semaphore(semaphores[self.side], Some(number));
        }
        queue.submit([commands])
    }
}

/// A family with two queues for kernels, and the index of the second. Within one family, buffers need no handing over.
fn choose_queues(vulkan: &hal::Adapter, is_software: bool) -> Option<(u32, u32)> {
    // Software Vulkan has one queue. It takes this path all the same, so that tests without a GPU cover it.
    let second = u32::from(!is_software);
    let instance = vulkan.shared_instance().raw_instance();
    // SAFETY: this only reads a property of one of the instance's cards.
    let families = unsafe { instance.get_physical_device_queue_family_properties(vulkan.raw_physical_device()) };
    let usable = (0..).zip(families).filter(|(_, family)| {
        family.queue_flags.contains(vk::QueueFlags::COMPUTE)
            && family.queue_count > second
            && family.timestamp_valid_bits > 0
    });
    // On an H100, queues that can also draw take turns, and do not overlap.
    let (family, _) = usable.min_by_key(|(_, family)| family.queue_flags.contains(vk::QueueFlags::GRAPHICS))?;
    Some((family, second))
}

/// Opens an adapter with two queues. Nothing if it has no two that suit.
pub fn open_two_queues(adapter: &wgpu::Adapter, wanted: &wgpu::DeviceDescriptor<'_>) -> Option<Result<[Opened; 2]>> {
    // SAFETY: nothing of wgpu's is destroyed through the handle.
    let vulkan = unsafe { adapter.as_hal::<Vulkan>() }?;
    // Timeline semaphores came with this version.
    if version_of(vulkan.shared_instance(), vulkan.raw_physical_device()) < vk::API_VERSION_1_2 {
        return None;
    }
    let queues = choose_queues(&vulkan, adapter.get_info().device_type == wgpu::DeviceType::Cpu)?;
    Some(open(adapter, &vulkan, wanted, queues))
}

fn open(
    adapter: &wgpu::Adapter,
    vulkan: &hal::Adapter,
    wanted: &wgpu::DeviceDescriptor<'_>,
    (family, second): (u32, u32),
) -> Result<[Opened; 2]> {
    let refused = |why: &dyn std::fmt::Display| error!(Unavailable, "{why}");
    let (features, limits, hints) = (wanted.required_features, &wanted.required_limits, &wanted.memory_hints);
    let ask_for_both = Box::new(|arguments: hal::CreateDeviceCallbackArgs<'_, '_, '_>| {
        let priorities = &[1.0; 2][..=second as usize];
        arguments.queue_create_infos[0] =
            vk::DeviceQueueCreateInfo::default().queue_family_index(family).queue_priorities(priorities);
    });
    // SAFETY: both devices come from this adapter, with features and limits that it offers, and the family has both
    // queues. The second keeps the first alive, which owns the Vulkan device.
    unsafe {
        let first =
            vulkan.open_with_callback(features, limits, hints, Some(ask_for_both)).map_err(|why| refused(&why))?;
        let (device, extensions) =
            (first.device.raw_device().clone(), first.device.enabled_device_extensions().to_vec());
        let first = adapter.create_device_from_hal(first, wanted).map_err(|why| refused(&why))?;
        let owner = first.0.clone();
        let release: wgpu::hal::DropCallback = Box::new(move || drop(owner));
        let other =
            vulkan.device_from_raw(device.clone(), Some(release), &extensions, features, limits, hints, family, second);
        let other =
            adapter.create_device_from_hal(other.map_err(|why| refused(&why))?, wanted).map_err(|why| refused(&why))?;

        let (semaphores, submitting, _owner) = (Default::default(), Mutex::default(), first.0.clone());
        let mut timelines = Timelines { semaphores, submitting, device, _owner };
        for semaphore in &mut timelines.semaphores {
            let mut kind = vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
            let wanted = vk::SemaphoreCreateInfo::default().push_next(&mut kind);
            *semaphore = timelines.device.create_semaphore(&wanted, None).map_err(convert)?;
        }
        let timelines = Arc::new(timelines);
        let pairing = |side| Some(Pairing { timelines: timelines.clone(), side });
        Ok([(first, 0), (other, 1)].map(|((device, queue), side)| Opened { device, queue, pairing: pairing(side) }))
    }
}

/// A buffer of the first device as the second `device` sees it. It keeps the buffer alive.
///
/// wgpu zeroes a buffer when the first device first uses it. If its contents matter, that must have happened already.
pub fn mirror(buffer: &wgpu::Buffer, device: &wgpu::Device) -> Option<Result<wgpu::Buffer>> {
    let (size, usage, original) = (buffer.size(), crate::memory::USAGE, buffer.clone());
    let descriptor = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
    // SAFETY: both devices are one Vulkan device, the buffer has these usages, and it outlives its mirror.
    unsafe {
        let handle = buffer.as_hal::<Vulkan>()?.raw_handle();
        let borrowed = hal::Buffer::from_raw_externally_owned(handle, Box::new(move || drop(original)));
        Some(scoped(device, || device.create_buffer_from_hal::<Vulkan>(borrowed, &descriptor)))
    }
}
