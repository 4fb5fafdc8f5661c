//! Compiles the WGSL with the first Vulkan driver, and prints the driver's statistics of each shader.
//!
//! wgpu cannot ask for statistics, so this makes the SPIR-V and the pipeline itself, with the settings that wgpu uses.

use std::ffi::CString;

use anyhow::{Context, Result};
use ash::{ext, khr, vk};
use hotrow_wgpu::Shader;
use naga::{
    AddressSpace,
    back::spv,
    proc::{BoundsCheckPolicies, BoundsCheckPolicy},
};
use serde_json::{Map, Value, json};

/// The most that wgpu puts in a launch's own command, which both of Mesa's drivers allow.
const IMMEDIATE_BYTES: u32 = 256;

/// Prints a line of JSON with the driver's release, and then one for each shader. It destroys nothing, since the
/// process is about to end.
pub fn print_statistics(shaders: &[Shader]) -> Result<()> {
    // SAFETY: the library is Vulkan's loader, and each call is given live handles and structures that outlive it.
    unsafe {
        let loader = Box::leak(Box::new(ash::Entry::load()?));
        let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_3);
        let instance =
            loader.create_instance(&vk::InstanceCreateInfo::default().application_info(&application), None)?;
        let card = *instance.enumerate_physical_devices()?.first().context("the driver finds no card")?;
        let version = instance.get_physical_device_properties(card).driver_version;
        println!("{}", json!(format!("Mesa {}.{}", vk::api_version_major(version), vk::api_version_minor(version))));

        let queues = [vk::DeviceQueueCreateInfo::default().queue_priorities(&[1.0])];
        let extensions = [khr::pipeline_executable_properties::NAME.as_ptr(), ext::robustness2::NAME.as_ptr()];
        let features = vk::PhysicalDeviceFeatures::default().robust_buffer_access(true);
        let mut robustness = vk::PhysicalDeviceRobustness2FeaturesEXT::default().robust_buffer_access2(true);
        let mut statistics =
            vk::PhysicalDevicePipelineExecutablePropertiesFeaturesKHR::default().pipeline_executable_info(true);
        let wanted = vk::DeviceCreateInfo::default().queue_create_infos(&queues).enabled_extension_names(&extensions);
        let wanted = wanted.enabled_features(&features).push_next(&mut robustness).push_next(&mut statistics);
        let device = instance.create_device(card, &wanted, None)?;
        let executables = khr::pipeline_executable_properties::Device::new(&instance, &device);
        for shader in shaders {
            let pipeline = compile(&device, shader).with_context(|| format!("compiling {shader}"))?;
            println!("{}", json!([shader.module, shader.entry, statistics_of(&executables, pipeline)?]));
        }
    }
    Ok(())
}

fn compile(device: &ash::Device, shader: &Shader) -> Result<vk::Pipeline> {
    let (module, info) = shader.clone().with_immediates(IMMEDIATE_BYTES).specialized()?;
    let options = spv::Options {
        lang_version: (1, 6),
        flags: spv::WriterFlags::empty(),
        // The device checks buffers' bounds itself.
        bounds_check_policies: BoundsCheckPolicies { index: BoundsCheckPolicy::Restrict, ..Default::default() },
        zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
        force_loop_bounding: false,
        ..Default::default()
    };
    let code = spv::write_vec(&module, &info, &options, None)?;
    let binding = |(_, global): (_, &naga::GlobalVariable)| {
        let is_uniform = global.space == AddressSpace::Uniform;
        let kind = if is_uniform { vk::DescriptorType::UNIFORM_BUFFER } else { vk::DescriptorType::STORAGE_BUFFER };
        let binding = vk::DescriptorSetLayoutBinding::default().binding(global.binding?.binding).descriptor_type(kind);
        Some(binding.descriptor_count(1).stage_flags(vk::ShaderStageFlags::COMPUTE))
    };
    let bindings: Vec<_> = module.global_variables.iter().filter_map(binding).collect();
    let entry = CString::new(shader.entry.as_str())?;
    // SAFETY: the code is naga's, from a valid module, and the layout has each of its bindings.
    unsafe {
        let set = device
            .create_descriptor_set_layout(&vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings), None)?;
        let (sets, immediates) = ([set], vk::PushConstantRange::default().size(IMMEDIATE_BYTES));
        let immediates = [immediates.stage_flags(vk::ShaderStageFlags::COMPUTE)];
        let layout = vk::PipelineLayoutCreateInfo::default().set_layouts(&sets).push_constant_ranges(&immediates);
        let layout = device.create_pipeline_layout(&layout, None)?;
        let module = device.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&code), None)?;
        let stage = vk::PipelineShaderStageCreateInfo::default().stage(vk::ShaderStageFlags::COMPUTE);
        let wanted = vk::ComputePipelineCreateInfo::default().stage(stage.module(module).name(&entry)).layout(layout);
        let wanted = [wanted.flags(vk::PipelineCreateFlags::CAPTURE_STATISTICS_KHR)];
        Ok(device.create_compute_pipelines(vk::PipelineCache::null(), &wanted, None).map_err(|(_, why)| why)?[0])
    }
}

/// The whole numbers that the driver reports, by their names, and `Lanes`.
///
/// # Safety
/// `pipeline` is from [`compile`], on the device of `executables`.
unsafe fn statistics_of(
    executables: &khr::pipeline_executable_properties::Device,
    pipeline: vk::Pipeline,
) -> Result<Map<String, Value>> {
    // SAFETY: the caller vouches for the pipeline, and a value is read as the format that it states.
    unsafe {
        let all = executables.get_pipeline_executable_properties(&vk::PipelineInfoKHR::default().pipeline(pipeline))?;
        // Intel's driver may compile several widths, and launches the widest.
        let widest = (0..).zip(all).map(|(index, executable)| (executable.subgroup_size, index)).max();
        let (lanes, index) = widest.context("the driver reports no code")?;
        let chosen = vk::PipelineExecutableInfoKHR::default().pipeline(pipeline).executable_index(index);
        let mut numbers = Map::from_iter([("Lanes".into(), lanes.into())]);
        for statistic in executables.get_pipeline_executable_statistics(&chosen)? {
            if statistic.format == vk::PipelineExecutableStatisticFormatKHR::UINT64 {
                numbers.insert(statistic.name_as_c_str()?.to_string_lossy().into(), statistic.value.u64.into());
            }
        }
        Ok(numbers)
    }
}
