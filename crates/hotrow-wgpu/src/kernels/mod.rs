//! Runs each kernel as launches of `shaders/wgsl`. Each file here declares its shaders' parameters and constants.
//!
//! What does not fit one binding is split into pages or windows. wgpu puts a barrier between launches that write the
//! same buffer, so a launch takes as many pages, windows and groups as it can: see [`crate::pages`].

mod binding;
mod cache;
mod calibration;
mod gradient;
mod ids;
mod init_rows;
mod keys;
mod lookup;
mod pending;
mod pool;
mod positions;
mod runs;
mod select;
mod spans;
mod transfer;
mod update;

use std::ops::Range;

use hotrow_backend::{
    Buffer, Kernel, Launch, Result, error,
    kernel::{Group, Located},
    match_kernel, teams,
};

use self::binding::{
    ElementWindow, Paged, Params, SlotPages, WindowSet, Windows, bind_each, entries_of, fault_of, part, slots_of,
    weights_of, whole,
};
pub use self::{ids::TILE as SORT_TILE, transfer::LARGEST_BLOCK, update::UPDATE};
use crate::{
    WgpuBackend,
    bind_groups::{Binding, Handle},
    module::{Module, Variant},
    pages::{PageEntry, PageLimit},
    pipeline::Pipeline,
    queue::Gpu,
    shader::Source,
};

/// Threads in a block, unless its module says otherwise.
const BLOCK: usize = 128;
/// The most blocks in a launch whose threads loop over the items.
const MOST_BLOCKS: usize = 16384;
/// The largest alignment that a storage binding can demand.
const BINDING_ALIGNMENT: usize = 256;
/// Mesa's software Vulkan ends a thread's loops, silently, after 65,535 rounds in all. There, a batch with more ids
/// than this is gathered in windows of this many, which bounds every loop.
const SOFTWARE_WINDOW: usize = 16384;

/// The modules that each file of this folder launches, for the checks that compile them all.
pub const ALL_MODULES: &[&[Module]] = &[
    ids::MODULES,
    pool::MODULES,
    positions::MODULES,
    gradient::MODULES,
    update::MODULES,
    pending::MODULES,
    runs::MODULES,
    cache::MODULES,
    keys::MODULES,
    transfer::MODULES,
    init_rows::MODULES,
    calibration::MODULES,
    select::MODULES,
    select::pair::MODULES,
];

/// Declares a constant for each [`Module`] that a file launches, as `NAME(Records; CONSTANTS) = [FILES]`. One that
/// reads a group's rows ends with `on rows`, and is launched [`Module::with`] a variant. One that takes many
/// pages ends with `by` and its [`Module::page_lists`].
macro_rules! modules {
    (@variant) => { None };
    (@variant rows) => { Some($crate::module::Variant::PLAIN) };
    ($($name:ident($($declarations:tt)*) = [$($file:ident),*] $(on $rows:ident)? $(by [$($list:ident),*])?,)*) => {
        $(pub const $name: $crate::module::Module = $crate::module::Module {
            name: concat!(module_path!(), "::", stringify!($name)),
            files: &[$(hotrow_shaders::wgsl::$file),*],
            declarations: hotrow_backend::declarations!($($declarations)*),
            variant: modules!(@variant $($rows)?),
            page_lists: &[$($(stringify!($list)),*)?],
            pages: [1; 2],
            block: $crate::kernels::BLOCK,
        };)*
        pub const MODULES: &[$crate::module::Module] = &[$($name),*];
    };
}
use modules;

/// Whole rows of a tensor that one binding can hold.
struct Window {
    rows: Range<usize>,
    /// The bytes to bind, which may start before the first row.
    bytes: Range<usize>,
}

impl Window {
    fn of(rows: Range<usize>, row_bytes: usize) -> Self {
        Self { bytes: rows.start * row_bytes / BINDING_ALIGNMENT * BINDING_ALIGNMENT..rows.end * row_bytes, rows }
    }
}

/// The threads in a team for a group's rows, when each holds `held` chunks.
fn lanes_for(group: &Group, held: u32) -> u32 {
    teams::lanes(group.format().width, held).min(BLOCK as u32)
}

/// Queues the launches of one kernel.
struct Queue<'a, 'b> {
    backend: &'a WgpuBackend,
    launch: &'a mut Launch<'b>,
}

impl Queue<'_, '_> {
    fn gpu(&self) -> &Gpu {
        self.backend.gpu_of(self.launch.stream())
    }

    /// The buffer for a copy or a clear.
    fn handle_of<'c>(&self, buffer: &'c Buffer) -> Result<&'c Handle> {
        self.backend.seen_by(self.launch.stream(), Handle::of(buffer)?)
    }

    fn binding_bytes(&self) -> usize {
        self.backend.info.limits.binding_bytes
    }

    /// Binds the first `bytes` of a buffer, and as many more as fit, so that batches of all sizes share a bind group.
    fn at_least<'c>(&self, buffer: &'c Buffer, bytes: usize) -> Result<Binding<'c>> {
        part(buffer, 0..buffer.bytes().min(self.binding_bytes()).max(bytes))
    }

    /// The pages for a kernel that has `others` storage bindings, and `each` more for every page.
    fn page_limit(&self, others: usize, each: usize) -> PageLimit {
        PageLimit::new(self.backend.most_bindings, others, each)
    }

    fn variant_of(&self, batch: &Located, group: &Group, held: u32) -> Variant {
        let lanes = lanes_for(group, held);
        let (wide, in_waves) = (group.format().width > 4 * held * lanes, lanes <= *self.backend.wave_lanes.start());
        Variant { held, wide, in_waves, ..Variant::of(batch, std::slice::from_ref(group)) }
    }

    /// Starts a new compute pass, so that the next launches overlap as far as they write different buffers. wgpu puts
    /// the barrier for a buffer's first use in a pass before the pass, and any other barrier before the launch, where
    /// it holds up everything.
    fn start_pass(&self) {
        self.gpu().encode(|_| ());
    }

    /// Covers a tensor of `rows` with windows.
    fn windows(&self, rows: usize, row_bytes: usize) -> Vec<Window> {
        let fits = rows * row_bytes <= self.binding_bytes();
        let each = if fits { rows } else { (self.binding_bytes() - BINDING_ALIGNMENT) / row_bytes }.max(1);
        (0..rows).step_by(each).map(|first| Window::of(first..rows.min(first + each), row_bytes)).collect()
    }

    /// Covers `elements` with windows, for work that takes at most `together` of them at a time.
    fn element_windows(&self, elements: usize, together: usize) -> Vec<ElementWindow> {
        // Windows of 16-bit elements are aligned too.
        let (room, unit) = (self.binding_bytes() / 4, BINDING_ALIGNMENT / 2);
        let each =
            if elements <= room { elements.max(1) } else { (room.saturating_sub(together - 1) / unit).max(1) * unit };
        let window = |first: usize| ElementWindow {
            elements: first as u32..elements.min(first + each) as u32,
            reach: first..elements.min(first + each + together - 1),
        };
        (0..elements).step_by(each).map(window).collect()
    }

    /// [`Self::element_windows`], for kernels that bind several at once. The first counts among a kernel's own bindings,
    /// and the others take up to half of those that the device has beyond WebGPU's default.
    fn paged_windows(&self, elements: usize, together: usize) -> Windows {
        let spare = self.backend.most_bindings - wgpu::Limits::default().max_storage_buffers_per_shader_stage as usize;
        Windows { all: self.element_windows(elements, together), limit: PageLimit::new(1 + spare / 2, 0, 1) }
    }

    /// Whether a batch must be gathered because its loops could pass software Vulkan's limit: see [`SOFTWARE_WINDOW`].
    fn is_too_long(&self, ids: usize) -> bool {
        self.backend.info.emulated && ids > SOFTWARE_WINDOW
    }

    /// Splits `ids` into windows whose gathered rows fit a binding.
    fn id_windows(&self, ids: usize, row_bytes: usize) -> Vec<Range<usize>> {
        let most = if self.backend.info.emulated { SOFTWARE_WINDOW } else { usize::MAX };
        let each = (self.binding_bytes().min(128 << 20) / row_bytes).clamp(1, most);
        (0..ids.max(1)).step_by(each).map(|first| first..ids.min(first + each)).collect()
    }

    /// Launches `entry` with those of `bindings` that it uses. The first with a name is bound, except for pages, which are
    /// a run of bindings with one name.
    fn blocks(
        &self,
        (module, entry): (Module, &'static str),
        blocks: usize,
        params: &impl Params,
        bindings: &[(&str, Binding<'_>)],
    ) -> Result<()> {
        if !self.launch.admit(entry, blocks, module.block)? {
            return Ok(());
        }
        let gpu = self.gpu();
        let pipeline = gpu.pipelines.get(&gpu.device, module, entry)?;
        let mut bytes = params.fields().to_vec();
        for (number, (_, length)) in module.lists().enumerate() {
            let padded = params.page_list(number).iter().chain(std::iter::repeat(&PageEntry::UNUSED));
            padded.take(length).for_each(|entry| bytes.extend_from_slice(bytemuck::bytes_of(entry)));
        }
        gpu.dispatch(&pipeline, blocks as u32, &bytes, self.bind(&pipeline, bindings)?)
    }

    /// Finds the binding for each of a pipeline's resources. The last page stands in for those that are not in use.
    fn bind<'c>(&'c self, pipeline: &Pipeline, bindings: &[(&str, Binding<'c>)]) -> Result<Vec<Binding<'c>>> {
        let placeholder = (&self.backend.placeholder, 0..self.backend.placeholder.size() as usize);
        let (mut bound, mut last) = (Vec::with_capacity(pipeline.resources.len()), None);
        for resource in &pipeline.resources {
            if resource.source == Source::Params {
                bound.push(placeholder.clone());
                continue;
            }
            let (name, limit) = (&resource.name, self.binding_bytes());
            let is_named = |&at: &usize| bindings.get(at).is_some_and(|(given, _)| given == name);
            last = match last.filter(is_named) {
                Some(page) => Some(page + 1).filter(is_named).or(last),
                None => (0..bindings.len()).find(is_named),
            };
            let (_, binding) = &bindings[last.ok_or_else(|| error!(Device, "nothing is bound to `{name}`"))?];
            match binding.1.len() {
                0 => bound.push(placeholder.clone()),
                needed if needed <= limit => bound.push(binding.clone()),
                needed => {
                    return Err(error!(
                        Limit,
                        "`{name}` needs {needed} bytes, and this device allows {limit} a binding"
                    ));
                }
            }
        }
        bound
            .into_iter()
            .map(|(handle, bytes)| Ok((self.backend.seen_by(self.launch.stream(), handle)?, bytes)))
            .collect()
    }

    /// Launches a kernel whose threads loop over at most `threads` items.
    fn threads(
        &self,
        entry: (Module, &'static str),
        threads: usize,
        params: &impl Params,
        bindings: &[(&str, Binding<'_>)],
    ) -> Result<()> {
        self.blocks(entry, threads.div_ceil(entry.0.block).min(MOST_BLOCKS), params, bindings)
    }

    /// Zeroes the first `bytes` of a buffer.
    fn clear(&self, buffer: &Buffer, bytes: usize) -> Result<()> {
        self.launch.admit("clear", 1, 1)?;
        let buffer = self.handle_of(buffer)?;
        self.gpu().encode(|encoder| encoder.clear_buffer(buffer, 0, Some(bytes as u64)));
        Ok(())
    }
}

/// How a kernel runs on this backend. Every kernel of `hotrow_backend::kernel` must have an implementation.
trait Enqueue {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()>;
}

pub fn run(backend: &WgpuBackend, launch: &mut Launch<'_>, kernel: &Kernel) -> Result<()> {
    let queue = &mut Queue { backend, launch };
    match_kernel!(kernel, kernel => kernel.enqueue(queue))
}
