//! The steps of a set of tables, and the handles of their batches in flight.

use std::sync::{Arc, Weak};

use dlpark::ffi::DLDataType;
use hotrow::{Batch, Samples};
use parking_lot::Mutex;
use pyo3::{prelude::*, types::PyInt};

use crate::{
    device::{Call, Owned},
    error::{Result, invalid},
    lender::Lender,
    lent::{Lent, with_float, with_integer},
    settings::OptimizerSettings,
    tables::Tables,
};

type Tensor<'py> = Bound<'py, PyAny>;

/// The samples as one count or a list, the ids, any offsets and any weights.
type GivenBatch<'py> = (Bound<'py, PyAny>, Tensor<'py>, Option<Tensor<'py>>, Option<Tensor<'py>>);

struct LentBatch {
    samples: Samples,
    ids: Lent,
    offsets: Option<Lent>,
    weights: Option<Lent>,
}

impl LentBatch {
    fn start<'py>((samples, ids, offsets, weights): &GivenBatch<'py>) -> Result<(Lender<'py>, Self)> {
        let (lender, ids) = Lender::start(ids)?;
        let samples = match samples.is_instance_of::<PyInt>() {
            true => samples.extract::<usize>()?.into(),
            false => Samples::from(&samples.extract::<Vec<usize>>()?),
        };
        let (offsets, weights) =
            (lender.lend_any(offsets.as_ref())?, weights.as_ref().map(|each| lender.lend_floats(each)));
        let weights = weights.transpose()?;
        Ok((lender, Self { samples, ids, offsets, weights }))
    }

    fn batch<'a>(&'a self, call: &mut Call<'_, 'a>) -> Result<Batch> {
        let Self { samples, ids, offsets, weights } = self;
        let batch = with_integer!(ids, "indices", I => {
            let ids = call.input::<I>(ids, "indices")?;
            match offsets {
                None => Ok(Batch::one_hot(samples.clone(), &ids)),
                Some(offsets) => with_integer!(offsets, "offsets", O => {
                    Ok(Batch::new(samples.clone(), &ids, &call.input::<O>(offsets, "offsets")?))
                }),
            }
        })?;
        let Some(weights) = weights else { return Ok(batch) };
        Ok(batch.weights(&call.input(weights, "per_sample_weights")?))
    }
}

/// A prefetched batch, until it is spent.
type Spendable = Mutex<Option<hotrow::Prefetched>>;

/// Python's handle to a prefetched batch. A backward pass spends it, and so does any call that replaces all the rows.
#[pyclass(frozen, module = "hotrow._native")]
pub struct Prefetched(Owned<Arc<Spendable>>);

#[pymethods]
impl Prefetched {
    #[getter]
    fn is_spent(&self) -> bool {
        self.0.lock().is_none()
    }

    /// Releases its rows, with no update.
    fn spend(&self) {
        *self.0.lock() = None;
    }
}

fn spent() -> crate::error::Error {
    invalid("another thread has just spent this batch".into())
}

/// The handles that a set of tables has given out.
#[derive(Default)]
pub struct InFlight(Mutex<Vec<Weak<Spendable>>>);

impl InFlight {
    fn add(&self, prefetched: hotrow::Prefetched) -> Prefetched {
        let (handle, mut handles) = (Arc::new(Mutex::new(Some(prefetched))), self.0.lock());
        // Pruning only a full list, and leaving it half empty, keeps a prefetch quick however many batches are alive.
        if handles.len() == handles.capacity() {
            handles.retain(|handle| handle.upgrade().is_some_and(|handle| handle.lock().is_some()));
            let alive = handles.len();
            handles.reserve_exact(alive + 1);
        }
        handles.push(Arc::downgrade(&handle));
        Prefetched(Owned::new(handle))
    }

    pub fn spend_all(&self) {
        self.0.lock().drain(..).filter_map(|handle| handle.upgrade()).for_each(|handle| *handle.lock() = None);
    }
}

/// The calls that make up a step of some tables. A tensor called `like` only says on which device a call is.
///
/// A gradient that is not finite changes no row. With `may_overflow`, as under a loss scale, it is no error.
#[pyclass(frozen, module = "hotrow._native")]
pub struct Steps(Py<Tables>);

#[pymethods]
impl Steps {
    #[new]
    fn new(tables: Py<Tables>) -> Self {
        Self(tables)
    }

    fn prefetch(&self, batch: GivenBatch<'_>, trainable: bool) -> Result<Prefetched> {
        let ((lender, batch), owner) = (LentBatch::start(&batch)?, self.0.get());
        owner.call(&lender, |call, tables| {
            let batch = batch.batch(call)?;
            Ok(owner.in_flight.add(if trainable {
                tables.prefetch(&batch)
            } else {
                tables.prefetch_forward_only(&batch)
            }?))
        })
    }

    fn forward<'py>(
        &self,
        batch: &Prefetched,
        like: Tensor<'py>,
        shape: Vec<usize>,
        dtype: Bound<'py, PyAny>,
    ) -> Result<Tensor<'py>> {
        let (lender, _) = Lender::start(&like)?;
        let (tensor, output) = lender.result(&shape, lender.dtype_of(&dtype)?)?;
        let mut output = output.into_rows();
        self.0.get().call(&lender, |call, tables| {
            let batch = batch.0.lock();
            let batch = batch.as_ref().ok_or_else(spent)?;
            with_float!(output, "output", T => Ok(tables.forward_into::<T>(batch, &call.result(&mut output)?)?))
        })?;
        Ok(tensor)
    }

    /// A forward pass with no earlier prefetch. Returns the output and, if it is `trainable`, the batch's handle.
    /// If it is not, and the module `is_evaluating`, a small batch does not wait for the cache's plan.
    fn lookup<'py>(
        &self,
        batch: GivenBatch<'py>,
        trainable: bool,
        is_evaluating: bool,
        shape: Vec<usize>,
        dtype: Bound<'py, PyAny>,
    ) -> Result<(Tensor<'py>, Option<Prefetched>)> {
        let ((lender, batch), owner) = (LentBatch::start(&batch)?, self.0.get());
        let (tensor, output) = lender.result(&shape, lender.dtype_of(&dtype)?)?;
        let mut output = output.into_rows();
        let handle = owner.call(&lender, |call, tables| {
            let batch = batch.batch(call)?;
            with_float!(output, "output", T => {
                let output = call.result::<T>(&mut output)?;
                if !trainable {
                    let look_up =
                        if is_evaluating { hotrow::Tables::lookup_lightly_into } else { hotrow::Tables::lookup_into };
                    return Ok(look_up(tables, &batch, &output).map(|()| None)?);
                }
                let prefetched = tables.prefetch(&batch)?;
                tables.forward_into(&prefetched, &output)?;
                Ok(Some(owner.in_flight.add(prefetched)))
            })
        })?;
        Ok((tensor, handle))
    }

    fn weights_gradient<'py>(&self, batch: &Prefetched, gradient: Tensor<'py>, ids: usize) -> Result<Tensor<'py>> {
        let (lender, gradient) = Lender::start(&gradient)?;
        let (tensor, mut result) = lender.result(&[ids], DLDataType::F32)?;
        self.0.get().call(&lender, |call, tables| {
            let batch = batch.0.lock();
            let batch = batch.as_ref().ok_or_else(spent)?;
            with_float!(gradient, "gradient", T => {
                let gradient = call.input::<T>(&gradient, "gradient")?;
                Ok(tables.weights_gradient_into(batch, &gradient, &call.result(&mut result)?)?)
            })
        })?;
        Ok(tensor)
    }

    /// Updates the batch's rows if it `is_fused`, and otherwise adds to the pending gradient.
    fn backward(&self, batch: &Prefetched, gradient: Tensor<'_>, is_fused: bool, may_overflow: bool) -> Result<()> {
        let (lender, gradient) = Lender::start(&gradient)?;
        let gradient = gradient.into_rows();
        self.0.get().call(&lender, |call, tables| {
            let batch = batch.0.lock().take().ok_or_else(spent)?;
            with_float!(gradient, "gradient", T => {
                let pass = if is_fused { hotrow::Tables::backward_scaled } else { hotrow::Tables::accumulate_scaled };
                Ok(pass(tables, batch, &call.input::<T>(&gradient, "gradient")?, may_overflow)?)
            })
        })
    }

    fn accumulate_batch(&self, batch: GivenBatch<'_>, gradient: Tensor<'_>, may_overflow: bool) -> Result<()> {
        let (lender, batch) = LentBatch::start(&batch)?;
        let gradient = lender.lend(&gradient)?.into_rows();
        self.0.get().call(&lender, |call, tables| {
            let batch = batch.batch(call)?;
            with_float!(gradient, "gradient", T => {
                Ok(tables.accumulate_batch_scaled(&batch, &call.input::<T>(&gradient, "gradient")?, may_overflow)?)
            })
        })
    }

    /// Unless it `measures`, the norm is 0 for any gradient whose update will not be skipped.
    fn gradient_norm<'py>(&self, like: Tensor<'py>, measures: bool) -> Result<Tensor<'py>> {
        let (lender, _) = Lender::start(&like)?;
        let (tensor, mut norm) = lender.result(&[], DLDataType::F32)?;
        self.0
            .get()
            .call(&lender, |call, tables| Ok(tables.gradient_norm_into(measures, &call.result(&mut norm)?)?))?;
        Ok(tensor)
    }

    fn scale_gradient(&self, factor: Tensor<'_>) -> Result<()> {
        let (lender, factor) = Lender::start(&factor)?;
        self.0.get().call(&lender, |call, tables| Ok(tables.scale_gradient_by(&call.input(&factor, "factor")?)?))
    }

    /// Applies the pending gradient with these settings. If it fails, the gradient is as it was.
    fn update(&self, like: Tensor<'_>, optimizer: OptimizerSettings, maximizes: bool) -> Result<()> {
        self.0.get().call(&Lender::start(&like)?.0, |_, tables| {
            tables.replace_optimizer(optimizer.build()?)?;
            let negate = |tables: &mut hotrow::Tables| if maximizes { tables.scale_gradient(-1.0) } else { Ok(()) };
            negate(tables)?;
            Ok(tables.update().or_else(|error| negate(tables).and(Err(error)))?)
        })
    }

    fn discard_gradient(&self, py: Python<'_>) -> Result<()> {
        self.0.get().with(py, |tables| {
            tables.discard_gradient();
            Ok(())
        })
    }
}
