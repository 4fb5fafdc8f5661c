//! Tables for serving. A reader has a device to itself, and its lookups take none of the locks of `device.rs`.

use std::{
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use dlpark::{DlpackElement, legacy};
use hotrow::{BackendKind, BadIds, Batch, Device, Element, Placement, Request, RowLayout, Table, Tensor, binding};
use pyo3::{exceptions::PyNotImplementedError, prelude::*};

use crate::{
    device::{Length, Owned, check_process, run},
    error::{Result, invalid},
    lender::Lender,
    lent::{Lent, with_float, with_integer},
    log,
    rows::Rows,
    settings::{PLACEMENTS, POOLINGS, PRECISIONS, choose, name_of},
    signals,
    state::export_vector,
    stats,
};

/// The CPU pools this many weights in less time than it takes to hand the GIL to another thread and get it back.
const MOST_WEIGHTS_UNDER_GIL: usize = 1 << 16;

type PyTensor<'py> = Bound<'py, PyAny>;
/// A table's name, rows, width, precision and placement.
type Described<Rows> = (String, Rows, usize, String, String);

/// The Python class `ReaderSettings`.
#[derive(FromPyObject)]
struct Settings {
    backend: String,
    ordinal: u16,
    features: Vec<String>,
    pooling: Option<String>,
    cache_bytes: Option<u64>,
    skips_bad_ids: bool,
    allows_padding: bool,
}

impl Settings {
    fn device(&self) -> Result<Device> {
        Ok(Device::open_nth(self.backend.parse()?, self.ordinal)?)
    }

    fn bad_ids(&self) -> BadIds {
        if self.skips_bad_ids { BadIds::Skip } else { BadIds::Refuse }
    }
}

#[pyclass(frozen, module = "hotrow._native")]
pub struct Reader {
    reader: Owned<hotrow::Reader>,
    ordinal: u16,
    features: usize,
    /// A request whose ids and output have up to this many elements keeps the GIL.
    brief: Option<(usize, usize)>,
    is_captured: AtomicBool,
}

struct LentRequest {
    samples: usize,
    ids: Lent,
    offsets: Option<Lent>,
    weights: Option<Lent>,
}

#[pymethods]
impl Reader {
    #[staticmethod]
    fn open(
        py: Python<'_>,
        path: PathBuf,
        settings: Settings,
        precision: Option<&str>,
        placement: Option<&str>,
        host_cache_bytes: Option<u64>,
    ) -> Result<Self> {
        use hotrow::ReaderBuilder as Builder;
        let precision = precision.map(|name| choose(name, PRECISIONS)).transpose()?;
        let placement = placement.map(|name| choose(name, PLACEMENTS)).transpose()?;
        let pooling = settings.pooling.as_ref().map(|name| choose(name, POOLINGS)).transpose()?;
        Self::start(py, &settings, |device| {
            let builder = hotrow::Reader::builder(device).interrupt_when(signals::should_stop);
            let builder = precision.into_iter().fold(builder, Builder::precision);
            let builder = placement.into_iter().fold(builder, Builder::placement);
            let builder = pooling.into_iter().fold(builder, Builder::pooling);
            let builder = settings.cache_bytes.into_iter().fold(builder, Builder::cache_bytes);
            let builder = host_cache_bytes.into_iter().fold(builder, Builder::host_cache_bytes);
            let builder = settings.features.iter().fold(builder, Builder::feature);
            Ok(builder.bad_ids(settings.bad_ids()).allow_padding(settings.allows_padding).open(path)?)
        })
    }

    /// Tables of zeros.
    #[staticmethod]
    fn build(py: Python<'_>, tables: Vec<Described<u64>>, settings: Settings) -> Result<Self> {
        use hotrow::TablesBuilder as Builder;
        let pooling = settings.pooling.as_ref().map(|name| choose(name, POOLINGS)).transpose()?;
        Self::start(py, &settings, |device| {
            let mut builder = hotrow::Tables::builder(device);
            for (name, rows, width, precision, placement) in tables {
                let table = Table::new(name, rows, width).initial_bound(0.0).precision(choose(&precision, PRECISIONS)?);
                builder = builder.table(table.placement(choose(&placement, PLACEMENTS)?));
            }
            let builder = pooling.into_iter().fold(builder, Builder::pooling);
            let builder = settings.cache_bytes.into_iter().fold(builder, Builder::cache_bytes);
            let builder = settings.features.iter().fold(builder, Builder::feature);
            Ok(builder.bad_ids(settings.bad_ids()).allow_padding(settings.allows_padding).build_reader()?)
        })
    }

    /// Without `offsets`, each id is a bag. The result is on the device of `ids`.
    fn lookup<'py>(
        &self,
        ids: &PyTensor<'py>,
        offsets: Option<&PyTensor<'py>>,
        weights: Option<&PyTensor<'py>>,
        dtype: &Bound<'py, PyAny>,
    ) -> Result<PyTensor<'py>> {
        check_process()?;
        let (lender, ids) = Lender::start_reading(ids)?;
        let (offsets, weights) = (lender.lend_any(offsets)?, weights.map(|each| lender.lend_floats(each)).transpose()?);
        let (id_count, offset_count) = (ids.len(), offsets.as_ref().map(Lent::len));
        // A transposed matrix has the right number of weights.
        if let Some(Lent { shape, .. }) = weights.as_ref().filter(|each| each.shape.len().min(ids.shape.len()) > 1)
            && *shape != ids.shape
        {
            return Err(invalid(format!("`indices` has shape {:?}, and `per_sample_weights` {shape:?}", ids.shape)));
        }
        // Rounding up, so that the error for a missing last offset asks for one more.
        let samples = offset_count.map_or(id_count, |count| count.saturating_sub(1)).div_ceil(self.features);
        let counts = (offset_count, weights.as_ref().map(Lent::len));
        let shape = self.reader.shape_of_counts(samples, id_count, counts)?;
        let (tensor, mut output) = lender.result(&shape, lender.dtype_of(dtype)?)?;
        let request = LentRequest { samples, ids, offsets, weights };
        let is_brief = self.brief.is_some_and(|(ids, elements)| id_count <= ids && output.len() <= elements);
        match lender.stream {
            None if is_brief => self.look_up_on_host(&request, &mut output),
            None => run(lender.py(), Length::Short, || self.look_up_on_host(&request, &mut output)),
            Some((backend, ordinal, stream)) => {
                self.check_gpu(backend, ordinal, lender.is_captured)?;
                let stream = (stream, lender.is_captured);
                run(lender.py(), Length::Short, || self.look_up_on_gpu(stream, &request, &output))
            }
        }
        .map(|()| tensor)
    }

    /// Whether it takes tensors on its GPU.
    fn has_lanes(&self) -> bool {
        self.reader.has_lanes()
    }

    fn is_captured(&self) -> bool {
        self.is_captured.load(Relaxed)
    }

    fn check_graphs(&self, py: Python<'_>) -> Result<()> {
        run(py, Length::Short, || Ok(self.reader.check_graphs()?))
    }

    fn features(&self) -> Vec<Described<Option<u64>>> {
        let describe = |feature: hotrow::Feature| {
            let (precision, placement) =
                (name_of(feature.precision, PRECISIONS), name_of(feature.placement, PLACEMENTS));
            (feature.table, feature.rows, feature.width, precision, placement)
        };
        self.reader.features().into_iter().map(describe).collect()
    }

    fn pooling(&self) -> String {
        name_of(self.reader.pooling(), POOLINGS)
    }

    fn steps(&self) -> u64 {
        self.reader.steps()
    }

    fn refresh(&self, py: Python<'_>) -> Result<bool> {
        run(py, Length::Long, || Ok(self.reader.refresh()?))
    }

    fn load_changes(&self, py: Python<'_>, path: PathBuf) -> Result<()> {
        run(py, Length::Long, || Ok(self.reader.load_changes(path)?))
    }

    fn catch_up(&self, py: Python<'_>, folder: PathBuf) -> Result<usize> {
        run(py, Length::Long, || Ok(self.reader.catch_up(folder)?))
    }

    fn stats(&self, py: Python<'_>) -> Result<stats::Fields> {
        run(py, Length::Short, || Ok(stats::fields(self.reader.stats()?)))
    }

    fn keys(&self, py: Python<'_>, table: &str) -> Result<legacy::Dlpack> {
        export_vector(run(py, Length::Long, || Ok(self.reader.keys(table)?))?)
    }

    /// The weights of these ids or keys, row after row.
    fn read_rows(&self, py: Python<'_>, table: &str, ids: Lent) -> Result<legacy::Dlpack> {
        let read =
            || Ok(self.reader.read_rows(table, ids.values::<i64>("ids")?.iter().map(|id| id.cast_unsigned()))?);
        export_vector(run(py, Length::Short, read)?)
    }

    fn take_skip_warning(&self) -> Option<String> {
        self.reader.take_skip_warning()
    }

    /// Device bytes and host bytes.
    fn memory_use(&self, py: Python<'_>) -> Result<(u64, u64)> {
        run(py, Length::Short, || Ok(self.reader.memory_use())).map(|used| (used.device_bytes, used.host_bytes))
    }

    /// Fills `into` with rows as they are stored, with no padding.
    fn export_rows(&self, py: Python<'_>, table: &str, rows: Rows, mut into: Lent) -> Result<()> {
        run(py, Length::Short, || {
            let (ids, into) = (rows.all()?, into.bytes_mut("result")?);
            Ok(self.reader.edit(|tables| tables.export_rows_into(table, ids, into))?)
        })
    }

    /// Replaces rows of tables with bytes in the layout of [`Self::export_rows`]. A lookup sees all of the `writes` or none.
    fn import_rows(&self, py: Python<'_>, writes: Vec<(String, Rows, Lent)>) -> Result<()> {
        run(py, Length::Short, || {
            let writes = writes.iter().map(|(table, rows, bytes)| Ok((table, rows.all()?, bytes.bytes("rows")?)));
            let (mut writes, layout) = (writes.collect::<Result<Vec<_>>>()?.into_iter(), RowLayout::scale_first(1));
            Ok(self.reader.edit(|tables| {
                writes.try_for_each(|(table, ids, bytes)| tables.import_rows(table, ids, bytes, layout))
            })?)
        })
    }
}

impl Reader {
    fn start(
        py: Python<'_>,
        settings: &Settings,
        make: impl FnOnce(&Device) -> Result<hotrow::Reader> + Send,
    ) -> Result<Self> {
        log::start();
        let reader = run(py, Length::Long, || make(&settings.device()?))?;
        let features = reader.features();
        let never_waits = reader.device().backend() == BackendKind::Cpu
            && features.iter().all(|feature| feature.placement != Placement::Disk);
        let widest = features.iter().map(|feature| feature.width).fold(1, usize::max);
        Ok(Self {
            reader: Owned::new(reader),
            ordinal: settings.ordinal,
            features: features.len(),
            brief: never_waits.then_some((MOST_WEIGHTS_UNDER_GIL / widest, MOST_WEIGHTS_UNDER_GIL)),
            is_captured: false.into(),
        })
    }

    fn look_up_on_host(&self, given: &LentRequest, output: &mut Lent) -> Result<()> {
        let LentRequest { samples, ids, offsets, weights } = given;
        let mut request = with_integer!(ids, "indices", I => match offsets {
            None => Ok(Request::one_hot(*samples, ids.values::<I>("indices")?)),
            Some(offsets) => with_integer!(offsets, "offsets", O => {
                Ok(Request::new(*samples, ids.values::<I>("indices")?, offsets.values::<O>("offsets")?))
            }),
        })?;
        if let Some(weights) = weights {
            request = request.weights(weights.values("per_sample_weights")?);
        }
        with_float!(output, "output", T => {
            Ok(self.reader.lookup_into::<T>(&request, bytemuck::cast_slice_mut(output.bytes_mut("output")?))?)
        })
    }

    fn check_gpu(&self, backend: BackendKind, ordinal: u16, is_captured: bool) -> Result<()> {
        let (ours, our_ordinal) = (self.reader.device().backend(), self.ordinal);
        if (backend, ordinal) != (ours, our_ordinal) {
            return Err(invalid(match ours {
                BackendKind::Cuda | BackendKind::Hip => {
                    format!("the tensors are on {backend}:{ordinal}, and the tables on {ours}:{our_ordinal}")
                }
                _ => format!("the tensors are on a GPU, which the {ours} backend cannot use; pass CPU tensors"),
            }));
        }
        if is_captured && !self.reader.has_lanes() {
            return Err(PyNotImplementedError::new_err("a CUDA graph cannot capture a lookup of a disk table").into());
        }
        self.is_captured.fetch_or(is_captured, Relaxed);
        Ok(())
    }

    fn look_up_on_gpu(&self, stream: (usize, bool), request: &LentRequest, output: &Lent) -> Result<()> {
        let LentRequest { samples, ids, offsets, weights } = request;
        let mut batch = with_integer!(ids, "indices", I => match offsets {
            None => Ok(Batch::one_hot(*samples, &self.adopt::<I>(ids, "indices")?)),
            Some(offsets) => with_integer!(offsets, "offsets", O => {
                Ok(Batch::new(*samples, &self.adopt::<I>(ids, "indices")?, &self.adopt::<O>(offsets, "offsets")?))
            }),
        })?;
        if let Some(weights) = weights {
            batch = batch.weights(&self.adopt(weights, "per_sample_weights")?);
        }
        with_float!(output, "output", T => {
            // SAFETY: the lender has made the result on this GPU, with room, and PyTorch reuses no tensor's memory before
            // the current stream is done with it. `check_gpu` has found that stream to be this GPU's.
            unsafe {
                let output = binding::adopt(self.reader.device(), output.pointer::<T>("output")?, &output.shape, true)?;
                Ok(self.reader.lookup_on(stream, &batch, &output)?)
            }
        })
    }

    fn adopt<T: Element + DlpackElement>(&self, lent: &Lent, name: &str) -> Result<Tensor<T>> {
        if lent.is_on_host() || lent.device.device_id != i32::from(self.ordinal) {
            return Err(invalid(format!("`{name}` is not on the same device as the call's other tensors")));
        }
        // SAFETY: the memory is on this reader's GPU, and PyTorch keeps it until the current stream is done with it.
        Ok(unsafe { binding::adopt(self.reader.device(), lent.pointer(name)?, &[lent.len()], false) }?)
    }
}
