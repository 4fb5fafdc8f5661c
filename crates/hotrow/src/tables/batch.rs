//! A batch as the user gives it, and the checks that need no device.

use std::{fmt, sync::Arc};

use hotrow_backend::{
    Buffer,
    kernel::{Integers, Layout},
};

use crate::{
    Device, Integer, Result, Tensor, ensure,
    limits::MOST,
    tensor::{Shape, Storage},
};

/// How many samples a [`Batch`] has: a `usize` for all features, or a slice or array with a count for each.
///
/// With one count, a pooled output has a row for each sample, with the features side by side. With a count for each
/// feature it has one dimension, and holds the first feature's bags, then the second's, and so on.
#[derive(Clone, PartialEq, Eq)]
pub struct Samples(Counts);

#[derive(Clone, PartialEq, Eq)]
enum Counts {
    Shared(usize),
    Each(Arc<[usize]>),
}

impl From<usize> for Samples {
    fn from(samples: usize) -> Self {
        Self(Counts::Shared(samples))
    }
}

impl From<&[usize]> for Samples {
    fn from(samples: &[usize]) -> Self {
        Self(Counts::Each(samples.into()))
    }
}

impl From<&Vec<usize>> for Samples {
    fn from(samples: &Vec<usize>) -> Self {
        samples[..].into()
    }
}

impl<const FEATURES: usize> From<[usize; FEATURES]> for Samples {
    fn from(samples: [usize; FEATURES]) -> Self {
        samples[..].into()
    }
}

impl fmt::Debug for Samples {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Counts::Shared(samples) => samples.fmt(formatter),
            Counts::Each(samples) => samples.fmt(formatter),
        }
    }
}

impl Samples {
    pub(crate) fn shared(&self) -> Option<usize> {
        if let Counts::Shared(samples) = self.0 { Some(samples) } else { None }
    }

    pub(crate) fn of(&self, feature: usize) -> usize {
        match &self.0 {
            Counts::Shared(samples) => *samples,
            Counts::Each(samples) => samples[feature],
        }
    }

    pub(crate) fn bags(&self, features: usize) -> Result<u128> {
        match &self.0 {
            Counts::Shared(samples) => Ok(*samples as u128 * features as u128),
            Counts::Each(samples) => {
                let given = samples.len();
                ensure!(given == features, InvalidInput, "{features} features need as many sample counts, not {given}");
                Ok(samples.iter().map(|&samples| samples as u128).sum())
            }
        }
    }
}

/// The ids of every feature for some samples. There is one bag for each feature and sample, feature after feature.
/// A batch is checked when it is used.
///
/// ```
/// use hotrow::{Batch, Device, Table, Tables, Tensor};
///
/// let device = Device::best()?;
/// let mut tables = Tables::builder(&device).table(Table::new("user", 9, 4)).table(Table::new("item", 99, 8)).build()?;
/// // Two samples. Their users are [3] and [5], and their items [70, 42] and [].
/// let (ids, offsets) = (Tensor::vector(&device, &[3, 5, 70, 42])?, Tensor::vector(&device, &[0, 1, 2, 4, 4])?);
/// assert_eq!(tables.lookup(&Batch::new(2, &ids, &offsets))?.shape(), [2, 4 + 8]);
/// # Ok::<(), hotrow::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Batch {
    samples: Samples,
    ids: Arc<Storage>,
    offsets: Option<Arc<Storage>>,
    weights: Option<Arc<Storage>>,
}

/// A batch's buffers.
pub struct Inputs {
    pub ids: Integers,
    pub offsets: Option<Integers>,
    pub weights: Option<Buffer>,
}

impl Batch {
    /// A bag holds the ids from its offset up to the next one. So there is one more offset than there are bags, and
    /// the first is 0. Ids past the last offset are [padding](crate::TablesBuilder::allow_padding).
    pub fn new(samples: impl Into<Samples>, ids: &Tensor<impl Integer>, offsets: &Tensor<impl Integer>) -> Self {
        Self { offsets: Some(offsets.storage.clone()), ..Self::one_hot(samples, ids) }
    }

    /// Each bag holds one id, so there are no offsets. Ids in a matrix have a row for each feature.
    pub fn one_hot(samples: impl Into<Samples>, ids: &Tensor<impl Integer>) -> Self {
        Self { samples: samples.into(), ids: ids.storage.clone(), offsets: None, weights: None }
    }

    /// A weight for each id, which multiplies its row. [`crate::Pooling::Mean`] still divides by the bag's length.
    pub fn weights(self, weights: &Tensor<f32>) -> Self {
        Self { weights: Some(weights.storage.clone()), ..self }
    }

    pub(crate) fn samples(&self) -> &Samples {
        &self.samples
    }

    pub(crate) fn id_count(&self) -> usize {
        self.ids.len
    }

    pub(crate) fn is_weighted(&self) -> bool {
        self.weights.is_some()
    }

    /// How many offsets and weights it has.
    pub(crate) fn counts(&self) -> (Option<usize>, Option<usize>) {
        [&self.offsets, &self.weights].map(|tensor| tensor.as_ref().map(|tensor| tensor.len)).into()
    }

    /// Checks the shapes and devices of its tensors, and returns their buffers. Kernels check the values.
    pub(crate) fn inputs(&self, device: &Device, layout: &Layout, features: usize) -> Result<Inputs> {
        let (samples, ids) = (&self.samples, self.ids.len);
        check_counts(layout, features, samples, ids, self.counts())?;
        // A transposed matrix has the right number of values, so the count above would not catch it.
        if let (None, Some(samples), [first, _, ..]) =
            (&self.offsets, samples.shared(), &long_dimensions(&self.ids)[..])
        {
            let shape = &self.ids.shape;
            ensure!(
                ids == 0 || features == 1 || samples == 1 || *first == features,
                InvalidInput,
                "`ids` has shape {shape:?}, and must have a row for each feature: [{features}, {samples}]"
            );
        }
        if let Some(weights) = &self.weights {
            let [ours, theirs] = [&self.ids, weights].map(|tensor| long_dimensions(tensor));
            let is_alike = ids == 0 || ours.len() < 2 || theirs.len() < 2 || ours == theirs;
            ensure!(is_alike, InvalidInput, "`ids` has shape {:?}, and `weights` {:?}", self.ids.shape, weights.shape);
        }
        Ok(Inputs {
            ids: self.ids.integers_on(device, "ids")?,
            offsets: self.offsets.as_ref().map(|offsets| offsets.integers_on(device, "offsets")).transpose()?,
            weights: self.weights.as_ref().map(|weights| weights.buffer_on(device, "weights")).transpose()?,
        })
    }
}

/// Checks that a batch has the right numbers of ids, offsets and weights.
#[inline]
pub fn check_counts(
    layout: &Layout,
    features: usize,
    samples: &Samples,
    ids: usize,
    (offsets, weights): (Option<usize>, Option<usize>),
) -> Result<()> {
    let bags = samples.bags(features)?;
    let (what, given, needed) = offsets.map_or(("ids", ids, bags), |offsets| ("offsets", offsets, bags + 1));
    ensure!(
        given as u128 == needed,
        InvalidInput,
        "{features} features of {samples:?} samples need {needed} {what}, and the batch has {given}"
    );
    ensure!(ids <= MOST.ids_per_batch, Limit, "the batch has {ids} ids, and the limit is {}", MOST.ids_per_batch);
    if let Some(given) = weights {
        ensure!(!layout.sequence, InvalidInput, "`Pooling::None` takes no weights");
        ensure!(given == ids, InvalidInput, "{ids} ids need as many weights, and the batch has {given}");
    }
    Ok(())
}

/// A tensor's dimensions other than those of length 1, which do not affect the order of its values.
fn long_dimensions(tensor: &Storage) -> Shape {
    tensor.shape.iter().copied().filter(|&length| length != 1).collect()
}

impl fmt::Debug for Batch {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Batch").field("samples", &self.samples).field("ids", &self.ids.len).finish()
    }
}
