//! Launches `positions.wgsl`, whose kernels take each position's row by itself, once for each page of rows.

use hotrow_backend::{
    Buffer, Result, Row,
    kernel::{Located, WeightGradient},
    records,
};

use super::{Binding, ElementWindow, Enqueue, Queue, lanes_for, modules, part, whole};

modules! {
    POSITIONS(PositionParams) = [POSITIONS] on rows,
}

records! {
    pub struct PositionParams {
        first_row: Row,
        end_row: Row,
        width: u32,
        lanes: u32,
        first_slot: u32,
        end_slot: u32,
        first_element: u32,
        end_element: u32,
        id_count: u32,
        /// Always 0, which a shader compiler cannot know: see arithmetic.wgsl.
        zero: u32,
        /// The words from one row's weights to the next.
        pitch: u32,
        padding: u32,
    }
}

pub(super) fn sequence(queue: &mut Queue<'_, '_>, batch: &Located, output: &Buffer) -> Result<()> {
    for window in queue.element_windows(batch.index.elements, 4) {
        each_page(queue, "sequence", batch, &window, &[("output", window.of(output, 4)?)])?;
    }
    Ok(())
}

impl Enqueue for WeightGradient {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let WeightGradient { batch, gradient, results } = self;
        let mut windows = queue.element_windows(batch.index.elements, batch.widest());
        // A batch of padding alone has no elements, and gets its zeros all the same.
        windows.resize_with(windows.len().max(1), || ElementWindow { elements: 0..0, reach: 0..0 });
        for window in windows {
            let own = [("gradient", window.of(gradient, 4)?), ("results", part(results, 0..4 * batch.index.ids)?)];
            each_page(queue, "weight_gradient", batch, &window, &own)?;
        }
        Ok(())
    }
}

fn each_page(
    queue: &Queue<'_, '_>,
    entry: &'static str,
    batch: &Located,
    window: &ElementWindow,
    own: &[(&str, Binding<'_>)],
) -> Result<()> {
    let index = &batch.index;
    let shared = [
        ("verdict_kind", whole(&index.verdict)?),
        ("rows", whole(&index.rows)?),
        ("slots", whole(&index.slots)?),
        ("terms", whole(&index.terms)?),
    ];
    for group in batch.groups.iter() {
        for (first_slot, page) in group.slots.pages() {
            let params = PositionParams {
                first_row: group.rows.start,
                end_row: group.rows.end,
                width: group.format().width,
                lanes: lanes_for(group, 1),
                first_slot: first_slot as u32,
                end_slot: (first_slot + page.rows) as u32,
                first_element: window.elements.start,
                end_element: window.elements.end,
                id_count: index.ids as u32,
                pitch: page.pitch as u32,
                ..PositionParams::default()
            };
            let bindings = [own, &shared, &[("weights", part(&page.buffer, 0..4 * page.state_start)?)]].concat();
            queue.threads(
                (POSITIONS.with(queue.variant_of(batch, group, 1)), entry),
                index.ids * params.lanes as usize,
                &params,
                &bindings,
            )?;
        }
    }
    Ok(())
}
