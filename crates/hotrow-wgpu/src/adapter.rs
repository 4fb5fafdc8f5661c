//! Choosing an adapter and opening it.

use std::{ops::RangeInclusive, sync::LazyLock};

use hotrow_backend::{HostAccess, Info, Limits, Result, error, records::Run};
use wgpu::{DeviceType, Features};

use crate::{kernels::SORT_TILE, queue::Opened, stopwatch::CLOCK, vulkan};

/// Shaders index words with 32 bits, and some drivers mishandle a binding of exactly 2 GiB.
const LARGEST_BINDING: usize = (2 << 30) - 256;

/// What to ask of an adapter.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// Refuse an adapter that runs shaders on the CPU.
    pub hardware_only: bool,
    /// Use no optional feature and only WebGPU's default limits, as the least capable device would.
    pub baseline: bool,
    /// Keep bindings to this many bytes, so that small tables span several.
    pub binding_bytes: Option<usize>,
    /// Let a launch bind at most this many storage buffers, so that small tables take several launches.
    pub storage_bindings: Option<u32>,
    /// Use one queue, as under every API but Vulkan.
    pub one_queue: bool,
    /// Which adapter to open, counting from the most capable.
    pub ordinal: usize,
}

/// The process's one instance. It is never dropped, because NVIDIA's driver offers no adapter once it has been
/// unloaded and loaded a few dozen times.
static INSTANCE: LazyLock<wgpu::Instance> =
    LazyLock::new(|| wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env()));

/// All adapters, the most capable first. Having none is an error.
fn adapters() -> Result<Vec<wgpu::Adapter>> {
    let mut adapters = pollster::block_on(INSTANCE.enumerate_adapters(wgpu::Backends::all()));
    if adapters.is_empty() {
        return Err(error!(
            Unavailable,
            "no Vulkan, Metal or DirectX 12 adapter was found; on Linux, install the Vulkan loader \
             (libvulkan.so.1) and the GPU's Vulkan driver"
        ));
    }
    let ranks = [DeviceType::DiscreteGpu, DeviceType::IntegratedGpu, DeviceType::VirtualGpu, DeviceType::Other];
    let rank = |adapter: &wgpu::Adapter| ranks.iter().position(|&kind| kind == adapter.get_info().device_type);
    adapters.sort_by_key(|adapter| rank(adapter).unwrap_or(ranks.len()));
    Ok(adapters)
}

/// How many adapters there are. Having none is an error.
pub fn count_adapters() -> Result<usize> {
    Ok(adapters()?.len())
}

/// Returns the first queue, and a second if rows can move on one.
pub fn open(options: Options) -> Result<(Opened, Option<Opened>)> {
    let (adapters, ordinal) = (adapters()?, options.ordinal);
    let missing = || error!(Unavailable, "wgpu offers no adapter {ordinal}: it finds {}", adapters.len());
    let adapter = adapters.get(ordinal).ok_or_else(missing)?;
    let about = adapter.get_info();
    if about.device_type == DeviceType::Cpu && options.hardware_only {
        return Err(error!(Unavailable, "the only adapter is {}, which runs on the CPU", about.name));
    }
    let (required_features, required_limits) = if options.baseline {
        (Features::empty(), wgpu::Limits::default())
    } else {
        let wanted = CLOCK | Features::SUBGROUP | Features::IMMEDIATES;
        let mut limits = adapter.limits();
        let most = &mut limits.max_storage_buffers_per_shader_stage;
        *most = options.storage_bindings.map_or(*most, |wanted| wanted.min(*most));
        (mappable(&about, adapter.features()) | adapter.features() & wanted, limits)
    };
    // By default, uploads and downloads would each start with 64 MiB of the host's memory.
    let memory_hints = wgpu::MemoryHints::MemoryUsage;
    let descriptor = wgpu::DeviceDescriptor {
        label: Some("hotrow"),
        required_features,
        required_limits,
        memory_hints,
        ..Default::default()
    };
    let failed = |error: &dyn std::fmt::Display| error!(Unavailable, "{} cannot be opened: {error}", about.name);
    // An integrated GPU has no link to the host, and so no slow moves to hide.
    let is_of_use = about.device_type != DeviceType::IntegratedGpu && !mappable(&about, required_features).is_empty();
    if is_of_use
        && !options.one_queue
        && let Some(both) = vulkan::open_two_queues(adapter, &descriptor)
    {
        return both.map(|[first, second]| (first, Some(second))).map_err(|error| failed(&error));
    }
    let (device, queue) = pollster::block_on(adapter.request_device(&descriptor)).map_err(|error| failed(&error))?;
    Ok((Opened { device, queue, pairing: None }, None))
}

/// The feature that lets kernels reach host memory, if it is among `features` and works on this adapter.
fn mappable(about: &wgpu::AdapterInfo, features: Features) -> Features {
    // DirectX 12 cannot bind its readback heap as storage.
    if about.backend == wgpu::Backend::Dx12 { Features::empty() } else { features & Features::MAPPABLE_PRIMARY_BUFFERS }
}

/// The lanes that a wave may have, or only 0 if kernels may not rely on waves.
pub fn wave_lanes(device: &wgpu::Device) -> RangeInclusive<u32> {
    let about = device.adapter_info();
    // A driver that picks a narrow size for each kernel need not fill its waves.
    let is_full = about.subgroup_min_size == about.subgroup_max_size || about.subgroup_min_size >= 32;
    // For DirectX 12, naga cannot translate waves' built-in values inside a struct, which is where the shaders have them.
    let is_usable = is_full && about.backend != wgpu::Backend::Dx12;
    if is_usable && device.features().contains(Features::SUBGROUP) {
        about.subgroup_min_size..=about.subgroup_max_size
    } else {
        0..=0
    }
}

/// The storage buffers that one launch may bind.
pub fn storage_bindings(device: &wgpu::Device) -> usize {
    // Metal has one limit for storage and uniform buffers together, and an entry point has up to three uniform ones.
    let (limits, least) = (device.limits(), wgpu::Limits::default().max_storage_buffers_per_shader_stage);
    let beside_uniforms = limits.max_buffers_and_acceleration_structures_per_shader_stage.saturating_sub(3);
    limits.max_storage_buffers_per_shader_stage.min(beside_uniforms).max(least) as usize
}

/// The most bytes of parameters that can go in a launch's own command, which saves a copy in each submit.
pub fn immediate_bytes(device: &wgpu::Device) -> u32 {
    // DirectX 12 has room for few, and wgpu needs some of it for itself.
    let is_usable =
        device.features().contains(Features::IMMEDIATES) && device.adapter_info().backend != wgpu::Backend::Dx12;
    if is_usable { device.limits().max_immediate_size } else { 0 }
}

fn vendor_of(about: &wgpu::AdapterInfo) -> String {
    let known = [
        (0x10de, "NVIDIA"),
        (0x1002, "AMD"),
        (0x8086, "Intel"),
        (0x106b, "Apple"),
        (0x13b5, "Arm"),
        (0x5143, "Qualcomm"),
        (0x1_0005, "Mesa"),
        (0x1414, "Microsoft"),
        (0x1ae0, "Google"),
    ];
    // Metal gives no vendor id, but an adapter's name there begins with its vendor's.
    let found = known.into_iter().find(|&(number, name)| number == about.vendor || about.name.starts_with(name));
    found.map_or_else(|| format!("Vendor {:#06x}", about.vendor), |(_, name)| name.into())
}

/// What a device is, with bindings of at most `binding_bytes` if that is given.
pub fn describe(device: &wgpu::Device, binding_bytes: Option<usize>) -> Info {
    let (about, limits) = (device.adapter_info(), device.limits());
    let buffer_bytes = limits.max_buffer_size as usize / 256 * 256;
    let allowed = (limits.max_storage_buffer_binding_size as usize).min(buffer_bytes);
    let binding_bytes = allowed.min(binding_bytes.unwrap_or(LARGEST_BINDING)) / 256 * 256;
    let blocks = limits.max_compute_workgroups_per_dimension as usize;
    Info {
        name: format!("{} through {:?}", about.name, about.backend),
        vendor: vendor_of(&about),
        driver: format!("{} {}", about.driver, about.driver_info).trim().into(),
        wave: None,
        emulated: about.device_type == DeviceType::Cpu,
        uses_host_memory: about.device_type != DeviceType::DiscreteGpu,
        probe_bytes: 0,
        memory_bytes: vulkan::memory_bytes(device),
        shared_queue: false,
        host_access: if mappable(&about, device.features()).is_empty() {
            HostAccess::None
        } else {
            HostAccess::Kernels
        },
        limits: Limits {
            buffer_bytes,
            binding_bytes,
            blocks,
            sorted_ids: (binding_bytes / size_of::<Run>() - 1).min(blocks * SORT_TILE),
            block_threads: limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x)
                as usize,
            ..Limits::NONE
        },
    }
}
