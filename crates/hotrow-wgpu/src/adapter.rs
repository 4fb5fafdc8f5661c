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

pub fn open(options: Options) -> Result<(wgpu::Device, wgpu::Queue)> {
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
    if about.device_type == DeviceType::Cpu && options.hardware_only {
        return Err(Error::Unavailable(format!("the only adapter is {}, which runs on the CPU", about.name)));
    }
    let (required_features, required_limits) = if options.baseline {
        (Features::empty(), wgpu::Limits::default())
    } else {
        (usable(&about, adapter.features()), adapter.limits())
    };
    let descriptor =
        wgpu::DeviceDescriptor { label: Some("hotrow"), required_features, required_limits, ..Default::default() };
    let opened = pollster::block_on(adapter.request_device(&descriptor));
    opened.map_err(|error| Error::Unavailable(format!("{} cannot be opened: {error}", about.name)))
}

/// Those of `features` that hotrow has a use for.
fn usable(about: &wgpu::AdapterInfo, features: Features) -> Features {
    // DirectX 12 cannot bind its readback heap as storage.
    if about.backend == wgpu::Backend::Dx12 { Features::empty() } else { features & Features::MAPPABLE_PRIMARY_BUFFERS }
}

/// What a device is, with bindings of at most `binding_bytes` if that is given.
pub fn describe(device: &wgpu::Device, binding_bytes: Option<usize>) -> Info {
    let (about, limits) = (device.adapter_info(), device.limits());
    let buffer_bytes = limits.max_buffer_size as usize / 256 * 256;
    let allowed = (limits.max_storage_buffer_binding_size as usize).min(buffer_bytes);
    Info {
        name: format!("{} through {:?}", about.name, about.backend),
        emulated: about.device_type == DeviceType::Cpu,
        uses_host_memory: about.device_type != DeviceType::DiscreteGpu,
        shared_queue: false,
        host_access: if usable(&about, device.features()).is_empty() { HostAccess::None } else { HostAccess::Kernels },
        limits: Limits {
            buffer_bytes,
            binding_bytes: allowed.min(binding_bytes.unwrap_or(LARGEST_BINDING)) / 256 * 256,
            blocks: limits.max_compute_workgroups_per_dimension as usize,
            block_threads: limits.max_compute_invocations_per_workgroup as usize,
            ..Limits::NONE
        },
    }
}
