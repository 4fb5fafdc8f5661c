//! Choosing an adapter and opening it.

use hotrow_backend::{Error, HostAccess, Info, Limits, Result};
use wgpu::{DeviceType, Features};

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
}

pub struct Opened {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub info: Info,
}

pub fn open(options: Options) -> Result<Opened> {
    let descriptor = wgpu::InstanceDescriptor::new_without_display_handle_from_env();
    let backends = descriptor.backends;
    let adapters = pollster::block_on(wgpu::Instance::new(descriptor).enumerate_adapters(backends));
    let ranks = [DeviceType::DiscreteGpu, DeviceType::IntegratedGpu, DeviceType::VirtualGpu, DeviceType::Other];
    let rank = |adapter: &wgpu::Adapter| ranks.iter().position(|&kind| kind == adapter.get_info().device_type);
    let adapter = adapters.into_iter().min_by_key(|adapter| rank(adapter).unwrap_or(ranks.len())).ok_or_else(|| {
        Error::Unavailable(
            "no Vulkan, Metal or DirectX 12 adapter was found; on Linux, install the Vulkan loader \
             (libvulkan.so.1) and the GPU's Vulkan driver"
                .into(),
        )
    })?;
    let about = adapter.get_info();
    let software = about.device_type == DeviceType::Cpu;
    if software && options.hardware_only {
        return Err(Error::Unavailable(format!("the only adapter is {}, which runs on the CPU", about.name)));
    }

    let (required_features, required_limits) = if options.baseline {
        (Features::empty(), wgpu::Limits::default())
    } else {
        // DirectX 12 cannot bind its readback heap as storage.
        let usable = if about.backend == wgpu::Backend::Dx12 { Features::empty() } else { adapter.features() };
        (usable & Features::MAPPABLE_PRIMARY_BUFFERS, adapter.limits())
    };
    let buffer_bytes = required_limits.max_buffer_size as usize / 256 * 256;
    let binding_bytes = (required_limits.max_storage_buffer_binding_size as usize).min(buffer_bytes);
    let info = Info {
        name: format!("{} through {:?}", about.name, about.backend),
        emulated: software,
        uses_host_memory: about.device_type != DeviceType::DiscreteGpu,
        host_access: if required_features.is_empty() { HostAccess::None } else { HostAccess::Kernels },
        limits: Limits {
            buffer_bytes,
            binding_bytes: binding_bytes.min(options.binding_bytes.unwrap_or(LARGEST_BINDING)) / 256 * 256,
            blocks: required_limits.max_compute_workgroups_per_dimension as usize,
            block_threads: required_limits.max_compute_invocations_per_workgroup as usize,
            ..Limits::NONE
        },
    };
    let descriptor =
        wgpu::DeviceDescriptor { label: Some("hotrow"), required_features, required_limits, ..Default::default() };
    let (device, queue) = pollster::block_on(adapter.request_device(&descriptor))
        .map_err(|error| Error::Unavailable(format!("{} cannot be opened: {error}", about.name)))?;
    Ok(Opened { device, queue, info })
}
