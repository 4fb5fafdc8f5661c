//! Launches `positions.wgsl`, whose kernels take each position's row by itself.

use hotrow_backend::{
    Buffer, Result, Row,
    kernel::{Located, WeightGradient},
    records,
};

use super::{
    Binding, ElementWindow, Enqueue, Paged, Queue, Windows, bind_each, entries_of, lanes_for, modules, part, slots_of,
    weights_of, whole,
};

modules! {
    POSITIONS(PositionParams) = [POSITIONS] on rows by [page, window],
}

/// The most storage bindings of an entry point, except for its pages and windows.
const OTHER_BINDINGS: usize = 4;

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
    }
}

pub(super) fn sequence(queue: &mut Queue<'_, '_>, batch: &Located, output: &Buffer) -> Result<()> {
    each_group(queue, "sequence", batch, &queue.paged_windows(batch.index.elements, 4), ("output", output), &[])
}

impl Enqueue for WeightGradient {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let WeightGradient { batch, gradient, results } = self;
        let mut windows = queue.paged_windows(batch.index.elements, batch.widest());
        // A batch of padding alone has no elements, and gets its zeros all the same.
        windows.all.resize_with(windows.all.len().max(1), || ElementWindow { elements: 0..0, reach: 0..0 });
        let own = [("results", part(results, 0..4 * batch.index.ids)?)];
        each_group(queue, "weight_gradient", batch, &windows, ("gradient", gradient), &own)
    }
}

/// Launches `entry` for each group's pages and the `windows` of a tensor, which its shader knows by the given name.
fn each_group(
    queue: &Queue<'_, '_>,
    entry: &'static str,
    batch: &Located,
    windows: &Windows,
    (name, tensor): (&'static str, &Buffer),
    own: &[(&str, Binding<'_>)],
) -> Result<()> {
    let index = &batch.index;
    let shared = [
        ("verdict_kind", whole(&index.verdict)?),
        ("rows", whole(&index.rows)?),
        ("slots", whole(&index.slots)?),
        ("terms", whole(&index.terms)?),
    ];
    let (limit, sets) = (queue.page_limit(OTHER_BINDINGS + windows.size(), 1), windows.sets(name, tensor)?);
    for group in batch.groups.iter() {
        let all_pages = Vec::from_iter(group.slots.pages());
        let module = POSITIONS
            .with(queue.variant_of(batch, group, 1))
            .on_pages([limit.size_for(all_pages.len()), windows.size()]);
        for (pages, set) in all_pages.chunks(limit.pages()).flat_map(|pages| sets.iter().map(move |set| (pages, set))) {
            let params = PositionParams {
                first_row: group.rows.start,
                end_row: group.rows.end,
                width: group.format().width,
                lanes: lanes_for(group, 1),
                first_slot: slots_of(pages).start,
                end_slot: slots_of(pages).end,
                first_element: set.elements.start,
                end_element: set.elements.end,
                id_count: index.ids as u32,
                ..PositionParams::default()
            };
            let bindings = [own, &shared, &set.bindings, &bind_each("page", pages, weights_of)?].concat();
            let threads = index.ids * params.lanes as usize;
            queue.threads((module, entry), threads, &Paged(params, &[&entries_of(pages), &set.entries]), &bindings)?;
        }
    }
    Ok(())
}
