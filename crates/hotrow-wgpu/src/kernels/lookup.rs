//! Runs a lookup as the kernels of a forward pass, with each group's home as further pages of its slots. A launch binds too
//! few buffers to check, search and pool at once.

use std::sync::Arc;

use hotrow_backend::{
    Page, Result, Row, Rows, Slots,
    kernel::{BatchIndex, BatchShape, CheckIds, FindKeys, Group, Located, Lookup, Pool, Readable, Share},
    records::Term,
};

use super::{Enqueue, Queue, cache::find_positions};

/// The first of its scratch buffers. The kernels that it is made of use only lower ones.
const FIRST_SCRATCH: usize = 10;

impl Enqueue for Lookup {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let Readable { layout, groups, homes, directory, keys, padding_key, patch, .. } = &*self.tables;
        hotrow_backend::ensure!(patch.is_none(), Device, "wgpu takes no patch");
        let with_rows = layout.sequence || directory.is_some() || keys.is_some();
        let index = Arc::new(index_for(self, queue, with_rows)?);
        let Lookup { ids, offsets, weights, report, output, format, .. } = self.clone();
        CheckIds { layout: layout.clone(), ids, offsets, weights, index: index.clone(), with_rows, report }
            .enqueue(queue)?;
        if let Some(map) = keys.clone() {
            let (rows, slots, verdict) = (index.rows.clone(), index.slots.clone(), index.verdict.clone());
            FindKeys { map, rows, slots, verdict, ids: index.ids, takes_rows: false, padding: *padding_key }
                .enqueue(queue)?;
        }
        if let Some(directory) = directory {
            find_positions(queue, directory, &index, layout.end_row, self.notes.as_ref())?;
        }
        if index.elements == 0 {
            return Ok(());
        }
        let (groups, runs) = (groups.iter().zip(homes).map(with_home).collect(), index.runs.clone());
        let batch = Located { layout: layout.clone(), groups, index, runs };
        Pool { batch, output, format, share: Share::All }.enqueue(queue)
    }
}

/// An index in scratch space, which is never sorted.
fn index_for(lookup: &Lookup, queue: &mut Queue<'_, '_>, with_rows: bool) -> Result<BatchIndex> {
    let (ids, launch, weighted) = (lookup.id_count, &mut *queue.launch, lookup.weights.is_some());
    let features = lookup.tables.sample.features.iter().map(|feature| feature.with_samples(lookup.samples));
    let shape = Arc::new(BatchShape::new(features.collect(), lookup.tables.layout.sequence));
    let (row_count, unused) = (1 + if with_rows { ids } else { 0 }, &lookup.verdict);
    Ok(BatchIndex {
        features: launch.scratch_from(FIRST_SCRATCH, &shape.features)?,
        grouped_features: launch.scratch_from(FIRST_SCRATCH + 1, &shape.grouped)?,
        offsets: launch.scratch(FIRST_SCRATCH + 2, 4 * (shape.bags + 1))?,
        slots: launch.scratch(FIRST_SCRATCH + 3, 4 * ((ids << usize::from(weighted)) + 1))?,
        rows: launch.scratch(FIRST_SCRATCH + 4, row_count * size_of::<Row>())?,
        terms: launch.scratch(FIRST_SCRATCH + 5, row_count * size_of::<Term>())?,
        verdict: lookup.verdict.clone(),
        positions: unused.clone(),
        run_of: unused.clone(),
        sorted_terms: unused.clone(),
        runs: unused.clone(),
        group_runs: unused.clone(),
        elements: lookup.elements(),
        shape,
        ids,
        weighted,
    })
}

fn with_home((group, home): (&Group, &Rows)) -> Group {
    let far = &group.slots.far;
    let at_home = home.pages.iter().map(|page| Page { first: far.count() + page.first, ..page.clone() });
    let far = Rows { format: far.format, pages: far.pages.iter().cloned().chain(at_home).collect() };
    Group { slots: Slots { far, ..group.slots.clone() }, ..group.clone() }
}
