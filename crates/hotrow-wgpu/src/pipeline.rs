//! The pipelines of one device, each compiled when it is first launched.

use std::{collections::HashMap, sync::Arc};

use hotrow_backend::Result;
use parking_lot::Mutex;

use crate::{
    module::{Module, Variant},
    shader::Resource,
};

/// One entry point, ready to launch.
pub struct Pipeline {
    pub entry: &'static str,
    /// No other pipeline of its device has this.
    pub number: usize,
    pub pipeline: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
    pub resources: Vec<Resource>,
    pub has_immediates: bool,
    pub block: u32,
}

/// A module's name, variant, pages and block, and an entry point.
type PipelineKey = (&'static str, Option<Variant>, [usize; 2], usize, &'static str);

pub struct Pipelines {
    made: Mutex<HashMap<PipelineKey, Arc<Pipeline>>>,
    /// The most bytes of parameters that may be immediate.
    immediate_bytes: u32,
}

impl Pipelines {
    pub fn new(immediate_bytes: u32) -> Self {
        Self { made: Mutex::default(), immediate_bytes }
    }

    pub fn get(&self, device: &wgpu::Device, module: Module, entry: &'static str) -> Result<Arc<Pipeline>> {
        let (mut made, key) = (self.made.lock(), (module.name, module.variant, module.pages, module.block, entry));
        if let Some(pipeline) = made.get(&key) {
            return Ok(pipeline.clone());
        }
        let mut shader = module.shader(&module.analyze()?, entry)?.with_immediates(self.immediate_bytes);
        let is_software = device.adapter_info().device_type == wgpu::DeviceType::Cpu;
        shader.overrides.extend(module.variant.map(|_| ("SOFTWARE", f64::from(is_software))));
        let (pipeline, layout) = shader.compile(device)?;
        let (number, resources, has_immediates) = (made.len(), shader.resources, shader.immediate_bytes > 0);
        let pipeline = Arc::new(Pipeline {
            entry,
            number,
            pipeline,
            layout,
            resources,
            has_immediates,
            block: module.block as u32,
        });
        made.insert(key, pipeline.clone());
        Ok(pipeline)
    }
}
