//! Where each feature is in a batch and in its output.

use std::sync::Arc;

use hotrow_backend::{Row, Slot, kernel::BatchShape, records::Feature};

use super::workspace::Needs;
use crate::{Batch, Placement, Pooling, Result, Samples, ensure, limits::MOST, tables::Catalog};

const MOST_OUTPUTS: u128 = MOST.output_elements as u128;

/// Lays out batches. It keeps the last layout, which the next batch usually shares.
pub struct Shapes {
    /// In batch order. The fields that depend on a batch's samples are 0.
    features: Vec<Feature>,
    sequence: bool,
    last: Option<(Samples, Arc<BatchShape>)>,
}

impl Shapes {
    pub fn new(catalog: &Catalog, pooling: Pooling) -> Self {
        let first_keyed = catalog.first_keyed();
        let features =
            catalog.features.iter().map(|&number| (number, &catalog.entries[number])).map(|(number, entry)| Feature {
                first_row: number.checked_sub(first_keyed).map_or(catalog.first_row(entry), |keyed| Row(keyed as u64)),
                rows: entry.table.rows,
                first_slot: if entry.table.placement == Placement::Device {
                    Slot::fixed(entry.places.start)
                } else {
                    Slot::NONE
                },
                width: entry.table.width as u32,
                group: entry.group as u32,
                ..Feature::default()
            });
        Self { features: features.collect(), sequence: pooling == Pooling::None, last: None }
    }

    /// Returns the shape of a batch's output, and what its workspace needs.
    pub fn lay_out(&mut self, batch: &Batch, with_rows: bool) -> Result<(Vec<usize>, Needs)> {
        let (ids, weighted) = (batch.id_count(), batch.is_weighted());
        let output = self.checked_output(batch.samples(), ids)?;
        let (shape, elements) = (self.features(batch.samples()), output.iter().product());
        Ok((output, Needs { shape, ids, elements, weighted, with_rows }))
    }

    /// The shape of a batch's output, unless that or the batch passes a limit.
    pub fn checked_output(&self, samples: &Samples, ids: usize) -> Result<Vec<usize>> {
        let all_bags = samples.bags(self.features.len())?;
        let widths = self.features.iter().map(|feature| u128::from(feature.width));
        let shape = match samples.shared() {
            _ if self.sequence => vec![ids as u128, self.features[0].width.into()],
            Some(samples) => vec![samples as u128, widths.sum()],
            None => vec![widths.zip(0..).map(|(width, feature)| width * samples.of(feature) as u128).sum()],
        };
        check_size(&shape, all_bags)?;
        Ok(shape.into_iter().map(|length| length as usize).collect())
    }

    /// The features of a batch that has passed [`Self::checked_output`].
    fn features(&mut self, samples: &Samples) -> Arc<BatchShape> {
        if let Some((_, shape)) = self.last.as_ref().filter(|(last, _)| last == samples) {
            return shape.clone();
        }
        let shape = Arc::new(self.shape_of(samples));
        self.last = Some((samples.clone(), shape.clone()));
        shape
    }

    pub fn of_one_sample(&self) -> BatchShape {
        self.shape_of(&1.into())
    }

    fn shape_of(&self, samples: &Samples) -> BatchShape {
        let row_pitch = samples.shared().map(|_| self.features.iter().map(|feature| feature.width).sum());
        let (mut features, mut bags, mut elements) = (self.features.clone(), 0, 0);
        for (number, feature) in features.iter_mut().enumerate() {
            (feature.first_bag, feature.samples) = (bags, samples.of(number) as u32);
            bags += feature.samples;
            if !self.sequence {
                (feature.first_element, feature.pitch) = (elements, row_pitch.unwrap_or(feature.width));
                elements += feature.width * if row_pitch.is_some() { 1 } else { feature.samples };
            }
        }
        BatchShape::new(features, self.sequence)
    }
}

/// Refuses a batch with too many bags, or too large an output.
#[inline]
pub fn check_size(output: &[u128], bags: u128) -> Result<()> {
    let fits = output.iter().product::<u128>() <= MOST_OUTPUTS;
    ensure!(fits, Limit, "the output has shape {output:?}, and the limit is {MOST_OUTPUTS} elements");
    ensure!(bags <= MOST_OUTPUTS, Limit, "the batch has {bags} bags, and the limit is {MOST_OUTPUTS}");
    Ok(())
}
