//! From WGSL files to pipelines, with naga saying which bindings each entry point uses.

use std::{collections::HashMap, sync::Arc};

use hotrow_backend::{Error, Result};
use hotrow_shaders::{File, wgsl};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use parking_lot::Mutex;

use crate::queue::scoped;

/// Some files, joined after those that every module starts with.
#[derive(Clone, Copy, Debug)]
pub struct Module {
    pub name: &'static str,
    pub files: &'static [File],
}

impl Module {
    pub fn text(self) -> String {
        [wgsl::RECORDS, wgsl::COMMON].iter().chain(self.files).map(|file| file.text).collect()
    }

    /// Parses the module and validates it for a device with no optional capability.
    pub fn analyze(self) -> Result<(naga::Module, ModuleInfo)> {
        let text = self.text();
        let invalid = |report: String| Error::Device(format!("shader `{}`: {report}", self.name));
        let module = naga::front::wgsl::parse_str(&text).map_err(|error| invalid(error.emit_to_string(&text)))?;
        let info = Validator::new(ValidationFlags::all(), Capabilities::empty()).validate(&module);
        Ok((module, info.map_err(|error| invalid(error.emit_to_string(&text)))?))
    }
}

/// One entry point, ready to launch.
pub struct Pipeline {
    pub pipeline: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
    /// The name and number of each binding that it uses.
    pub bindings: Vec<(String, u32)>,
}

/// Pipelines, made when first used.
#[derive(Default)]
pub struct Pipelines(Mutex<HashMap<(&'static str, &'static str), Arc<Pipeline>>>);

impl Pipelines {
    pub fn get(&self, device: &wgpu::Device, module: Module, entry: &'static str) -> Result<Arc<Pipeline>> {
        let mut pipelines = self.0.lock();
        if let Some(pipeline) = pipelines.get(&(module.name, entry)) {
            return Ok(pipeline.clone());
        }
        let pipeline = Arc::new(create(device, module, entry)?);
        pipelines.insert((module.name, entry), pipeline.clone());
        Ok(pipeline)
    }
}

fn create(device: &wgpu::Device, module: Module, entry: &str) -> Result<Pipeline> {
    let (parsed, info) = module.analyze()?;
    let number = parsed.entry_points.iter().position(|point| point.name == entry);
    let uses = info.get_entry_point(number.ok_or_else(|| Error::Device(format!("no entry point `{entry}`")))?);
    let used = parsed.global_variables.iter().filter(|(handle, _)| !uses[*handle].is_empty());
    let bindings = used.filter_map(|(_, global)| Some((global.name.clone()?, global.binding?.binding))).collect();
    let pipeline = scoped(device, || {
        let source = wgpu::ShaderSource::Wgsl(module.text().into());
        device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: Some(entry),
            layout: None,
            module: &device.create_shader_module(wgpu::ShaderModuleDescriptor { label: Some(module.name), source }),
            entry_point: Some(entry),
            // Every kernel writes its workgroup memory before it reads it.
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: None,
        })
    })?;
    Ok(Pipeline { layout: pipeline.get_bind_group_layout(0), pipeline, bindings })
}
