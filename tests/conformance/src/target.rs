//! The backends and paths that the cases run on.

use std::{path::PathBuf, sync::Arc};

use hotrow::{
    BackendKind, Batch, Device, Element, Reader, ReaderBuilder, Tables, TablesBuilder, Tensor,
    internals::{self, Path, Tuning},
};
use hotrow_backend::{Backend, HostAccess, Info, Memory};
use hotrow_cpu::{CpuBackend, Isa};
use hotrow_wgpu::{Options, WgpuBackend};

use crate::{Outcome, watch::Watched};

type Opened = hotrow_backend::Result<Arc<dyn Backend>>;

#[derive(Clone, Copy)]
pub struct Target {
    pub name: &'static str,
    pub kind: BackendKind,
    pub open: fn() -> Opened,
    /// The path of host tables, where the device has it.
    path: Path,
}

const SMALL_BINDING: usize = 64 << 10;

pub fn cpu(isa: Isa) -> Opened {
    // SAFETY: the suite hands it to a `hotrow::Device`, which orders its streams and makes its kernels' inputs.
    Ok(Arc::new(unsafe { CpuBackend::open(isa) }?))
}

fn wgpu(baseline: bool, binding_bytes: Option<usize>) -> Opened {
    // Small bindings come with few of them and one queue, as on Metal. Pipelines for many pages are slow to compile.
    let (storage_bindings, one_queue) = (binding_bytes.and(Some(12)), binding_bytes.is_some());
    let options = Options { baseline, binding_bytes, storage_bindings, one_queue, ..Options::default() };
    Ok(Arc::new(WgpuBackend::open(options)?))
}

/// Small bindings, of which a launch takes as many as the adapter allows.
pub fn wgpu_with_many_pages() -> Opened {
    Ok(Arc::new(WgpuBackend::open(Options { binding_bytes: Some(SMALL_BINDING), ..Options::default() })?))
}

fn cuda() -> Opened {
    Ok(Arc::new(hotrow_cuda::open()?))
}

fn hip() -> Opened {
    Ok(Arc::new(hotrow_hip::open()?))
}

pub const CPU: Target = Target { name: "cpu", kind: BackendKind::Cpu, open: || cpu(Isa::best()), path: Path::Direct };
pub const WGPU: Target =
    Target { name: "wgpu", kind: BackendKind::Wgpu, open: || wgpu(false, None), path: Path::Swapping };
const CUDA: Target = Target { name: "cuda", kind: BackendKind::Cuda, open: cuda, path: Path::Swapping };
const HIP: Target = Target { name: "hip", kind: BackendKind::Hip, open: hip, path: Path::Swapping };

/// Each backend as shipped, and then its variants, of which the last differs most.
pub const ALL: &[Target] = &[
    CPU,
    Target { name: "cpu-swapping", path: Path::Swapping, ..CPU },
    Target { name: "cpu-staged", path: Path::Staged, ..CPU },
    // Ahead of wgpu, whose drivers may load a C++ library that is too old for ROCm.
    HIP,
    Target { name: "hip-staged", path: Path::Staged, ..HIP },
    WGPU,
    Target { name: "wgpu-64k", open: || wgpu(false, Some(SMALL_BINDING)), ..WGPU },
    Target { name: "wgpu-baseline", open: || wgpu(true, None), ..WGPU },
    Target { name: "wgpu-baseline-64k", open: || wgpu(true, Some(SMALL_BINDING)), ..WGPU },
    CUDA,
    Target { name: "cuda-staged", path: Path::Staged, ..CUDA },
];

/// The properties of a target that decide which cases apply to it.
#[derive(Clone, Copy)]
pub struct Traits {
    pub kind: BackendKind,
    /// Kernels move host rows, and not worker threads.
    pub direct: bool,
    /// A victim takes the place of the miss that takes its slot.
    pub swaps: bool,
    /// The device itself waits for worker threads, so the caller does not have to.
    pub overlaps: bool,
    /// The path that the target asks for host tables.
    pub path: Path,
    /// A binding holds 64 KiB, so even small buffers span several.
    pub small_bindings: bool,
    /// The backend as users get it. A case that opens its own device runs only there.
    pub as_shipped: bool,
}

impl Traits {
    /// For a case that no backend bears on, and so runs once.
    pub fn is_the_cpu(self) -> bool {
        self.kind == BackendKind::Cpu && self.as_shipped
    }
}

impl Target {
    pub fn traits(&self, info: &Info) -> Traits {
        let direct = self.path != Path::Staged && info.host_access != HostAccess::None;
        Traits {
            kind: self.kind,
            direct,
            swaps: direct && self.path == Path::Swapping,
            overlaps: info.host_access == HostAccess::Shared,
            path: self.path,
            small_bindings: info.limits.binding_bytes <= SMALL_BINDING,
            as_shipped: self.name == self.kind.to_string(),
        }
    }
}

/// A device for one case.
pub struct Rig {
    pub device: Device,
    pub watched: Arc<Watched>,
    pub traits: Traits,
    folders: tempfile::TempDir,
}

impl Rig {
    pub fn new(target: Target, backend: Arc<dyn Backend>) -> Outcome<Self> {
        // A guard region hides a buffer's true end from a sanitizer. It would also hide it from the simulator, whose own
        // guard pages follow each device buffer and catch reads too.
        let guarded: &[Memory] = match target.kind {
            _ if std::env::var_os("HOTROW_NO_GUARDS").is_some() => &[],
            BackendKind::Hip if backend.info().emulated => &[Memory::HostVisible],
            _ => &[Memory::HostVisible, Memory::Device],
        };
        let (traits, watched) = (target.traits(backend.info()), Arc::new(Watched::new(backend, guarded)));
        Ok(Self {
            device: internals::device_over(target.kind, watched.clone())?,
            watched,
            traits,
            folders: tempfile::tempdir()?,
        })
    }

    /// Checks that the case left no error behind and wrote past no buffer.
    pub fn finish(self) -> Outcome {
        self.device.wait()?;
        self.watched.check_guards()
    }

    pub fn builder(&self) -> TablesBuilder {
        self.tuned(Tuning::default())
    }

    /// A target that is there for the staged path takes no other.
    pub fn tuned(&self, tuning: Tuning) -> TablesBuilder {
        let path = tuning.path.filter(|_| self.traits.path != Path::Staged).or(Some(self.traits.path));
        internals::tuned(Tables::builder(&self.device), Tuning { path, ..tuning })
    }

    pub fn reader(&self) -> ReaderBuilder {
        internals::tuned_reader(
            Reader::builder(&self.device),
            Tuning { path: Some(self.traits.path), ..Tuning::default() },
        )
    }

    /// A new, empty folder that lasts as long as the case.
    pub fn folder(&self) -> Outcome<PathBuf> {
        Ok(tempfile::tempdir_in(&self.folders)?.keep())
    }

    pub fn vector<T: Element>(&self, values: &[T]) -> Outcome<Tensor<T>> {
        Ok(Tensor::upload(&self.device, values, &[values.len()])?)
    }

    pub fn batch(&self, samples: usize, ids: &[i64], offsets: &[i64]) -> Outcome<Batch> {
        Ok(Batch::new(samples, &self.vector(ids)?, &self.vector(offsets)?))
    }

    /// A batch of one feature, in which each sample has one of `ids`.
    pub fn singles(&self, ids: impl IntoIterator<Item = u64>) -> Outcome<Batch> {
        let ids: Vec<_> = ids.into_iter().map(|id| id as i64).collect();
        self.batch(ids.len(), &ids, &(0..=ids.len() as i64).collect::<Vec<_>>())
    }

    pub fn ones(&self, shape: &[usize]) -> Outcome<Tensor<f32>> {
        Ok(Tensor::upload(&self.device, &vec![1.0; shape.iter().product()], shape)?)
    }
}
