//! One entry point of a module, with all that it takes to compile it.

use std::fmt;

use hotrow_backend::{Result, error};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};

use crate::queue::scoped;

/// A module that naga has parsed and validated.
pub type Analyzed = (naga::Module, ModuleInfo);

/// Validates WGSL for a device with no optional capability, other than immediate parameters, and waves if `in_waves`.
pub fn analyze(name: &str, text: &str, in_waves: bool) -> Result<Analyzed> {
    let invalid = |report: String| error!(Device, "shader `{name}`: {report}");
    let module = naga::front::wgsl::parse_str(text).map_err(|error| invalid(error.emit_to_string(text)))?;
    let waves = if in_waves { Capabilities::SUBGROUP } else { Capabilities::empty() };
    let capabilities = waves | Capabilities::IMMEDIATES;
    let info = Validator::new(ValidationFlags::all(), capabilities).validate(&module);
    Ok((module, info.map_err(|error| invalid(error.emit_to_string(text)))?))
}

/// How every module declares its parameters.
const PARAMS_DECLARATION: &str = "@group(0) @binding(0) var<uniform>";

/// Where a binding comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Params,
    /// The call's record in the ring of faults.
    Fault,
    Kernel,
}

impl Source {
    /// Whether it is at another offset in each step. That is given with the launch, so that a bind group can be kept.
    pub fn is_movable(self) -> bool {
        self != Self::Kernel
    }
}

/// One binding of an entry point.
#[derive(Clone, Debug)]
pub struct Resource {
    /// Its name in the shader, without the number that a page's has.
    pub name: String,
    pub number: u32,
    pub kind: wgpu::BufferBindingType,
    pub source: Source,
}

impl Resource {
    /// Nothing if the variable is not bound.
    pub fn of(global: &naga::GlobalVariable) -> Option<Self> {
        let (name, number) = (global.name.as_ref()?.trim_end_matches(char::is_numeric), global.binding?.binding);
        let kind = match global.space {
            naga::AddressSpace::Storage { access } => {
                wgpu::BufferBindingType::Storage { read_only: !access.contains(naga::StorageAccess::STORE) }
            }
            _ => wgpu::BufferBindingType::Uniform,
        };
        let source = match (number, name) {
            (0, _) => Source::Params,
            (_, "fault") => Source::Fault,
            _ => Source::Kernel,
        };
        Some(Self { name: name.into(), number, kind, source })
    }

    fn layout(&self) -> wgpu::BindGroupLayoutEntry {
        let has_dynamic_offset = self.source.is_movable();
        let ty = wgpu::BindingType::Buffer { ty: self.kind, has_dynamic_offset, min_binding_size: None };
        wgpu::BindGroupLayoutEntry { binding: self.number, visibility: wgpu::ShaderStages::COMPUTE, ty, count: None }
    }
}

/// All that a compiler needs to make one pipeline.
#[derive(Clone, Debug)]
pub struct Shader {
    /// The module's name, and its variant if it has one.
    pub module: String,
    /// The entry point.
    pub entry: String,
    /// The whole module's WGSL.
    pub text: String,
    pub(crate) overrides: Vec<(&'static str, f64)>,
    pub(crate) in_waves: bool,
    /// The bindings that it uses, by rising number.
    pub(crate) resources: Vec<Resource>,
    /// The size of its parameters if they are immediate, and otherwise 0.
    pub(crate) immediate_bytes: u32,
    /// The size of its parameters, or 0 if it reads none.
    pub(crate) params_bytes: u32,
}

impl fmt::Display for Shader {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "`{}` ({})", self.entry, self.module)
    }
}

impl Shader {
    /// Makes its parameters immediate, which puts them in the launch's own command, if they fit `most_bytes`.
    pub fn with_immediates(mut self, most_bytes: u32) -> Self {
        if (1..=most_bytes).contains(&self.params_bytes) {
            self.text = self.text.replace(PARAMS_DECLARATION, "var<immediate>");
            self.resources.retain(|resource| resource.source != Source::Params);
            self.immediate_bytes = self.params_bytes;
        }
        self
    }

    /// The entry point alone, with its variant's constants filled in, as wgpu hands it to naga's writers.
    pub fn specialized(&self) -> Result<Analyzed> {
        let (module, info) = analyze(&self.module, &self.text, self.in_waves)?;
        let constants = self.overrides.iter().map(|&(name, value)| (name.into(), value)).collect();
        let entry = Some((naga::ShaderStage::Compute, self.entry.as_str()));
        let (module, info) = naga::back::pipeline_constants::process_overrides(&module, &info, entry, &constants)
            .map_err(|error| error!(Device, "shader {self}: {error}"))?;
        Ok((module.into_owned(), info.into_owned()))
    }

    /// Has the device's driver compile it. hotrow-budgets gives the vendors' compilers the same settings.
    pub(crate) fn compile(&self, device: &wgpu::Device) -> Result<(wgpu::ComputePipeline, wgpu::BindGroupLayout)> {
        scoped(device, || {
            let source = wgpu::ShaderSource::Wgsl(self.text.as_str().into());
            // The counter that wgpu would add to every loop keeps drivers from unrolling it. Accesses are still checked.
            let checks = wgpu::ShaderRuntimeChecks { force_loop_bounding: false, ..Default::default() };
            let descriptor = wgpu::ShaderModuleDescriptor { label: Some(&self.entry), source };
            // SAFETY: the text is this library's own, and each of its loops ends.
            let compiled = unsafe { device.create_shader_module_trusted(descriptor, checks) };
            let entries = &Vec::from_iter(self.resources.iter().map(Resource::layout));
            let bindings = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries });
            let layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                label: None,
                bind_group_layouts: &[Some(&bindings)],
                immediate_size: self.immediate_bytes,
            });
            let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: Some(&self.entry),
                layout: Some(&layout),
                module: &compiled,
                entry_point: Some(&self.entry),
                // Every kernel writes its workgroup memory before it reads it.
                compilation_options: wgpu::PipelineCompilationOptions {
                    zero_initialize_workgroup_memory: false,
                    constants: &self.overrides,
                },
                cache: None,
            });
            (pipeline, bindings)
        })
    }
}
