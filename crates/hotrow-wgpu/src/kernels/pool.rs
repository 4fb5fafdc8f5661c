use std::ops::Range;

use hotrow_backend::{
    Buffer, Page, Result,
    kernel::{Group, Pool},
    records,
    records::{Feature, NONE},
};
use hotrow_shaders::wgsl;

use super::{Queue, chunk_columns, part, whole};
use crate::shader::Module;

pub const BY_ONES: Module = Module { name: "pool by ones", files: &[wgsl::CHUNK1, wgsl::POOL] };
pub const BY_FOURS: Module = Module { name: "pool by fours", files: &[wgsl::CHUNK4, wgsl::POOL] };

/// Pages that fit beside the other bindings, within WebGPU's default of eight.
const PAGES: usize = 4;

records! {
    pub struct PoolParams {
        page_starts: [u32; PAGES],
        chunks: u32,
        first_feature: u32,
        features: u32,
        samples: u32,
        first_sample: u32,
        window_samples: u32,
        window_skip: u32,
        output_width: u32,
        mean: u32,
        gathered: u32,
        first_position: u32,
        end_position: u32,
    }
}

/// Consecutive features, and the pages that they can reach.
struct Span {
    features: Range<usize>,
    pages: Range<usize>,
}

/// Splits a group's features so that each part needs as few pages as one launch can bind, if it can.
fn spans(features: &[Feature], group: &Group, pages: &[(u64, &Page)]) -> Vec<Span> {
    let page_of = |slot: u64| pages.partition_point(|&(first, _)| first <= slot) - 1;
    let mut spans = Vec::<Span>::new();
    for number in group.features.clone() {
        let Feature { first_slot, rows, .. } = features[number];
        let reach = match u64::from(first_slot) {
            _ if first_slot == NONE => 0..pages.len(),
            first => page_of(first)..page_of(first + rows - 1) + 1,
        };
        match spans.last_mut() {
            Some(span) if reach.end - span.pages.start <= PAGES || reach == span.pages => {
                (span.features.end, span.pages.end) = (number + 1, reach.end);
            }
            _ => spans.push(Span { features: number..number + 1, pages: reach }),
        }
    }
    spans
}

pub(super) fn pool(queue: &mut Queue<'_, '_>, step: &Pool) -> Result<()> {
    let (layout, index) = (&step.layout, &step.index);
    let columns = chunk_columns(layout);
    let module = if columns == 4 { BY_FOURS } else { BY_ONES };
    for group in step.groups.iter() {
        let (width, pages) = (group.slots.near.format.width as usize, group.slots.pages().collect::<Vec<_>>());
        for span in spans(&layout.grouped, group, &pages) {
            let pages = &pages[span.pages];
            let mut params = PoolParams {
                page_starts: std::array::from_fn(|number| pages.get(number).map_or(NONE, |&(first, _)| first as u32)),
                chunks: (width / columns) as u32,
                first_feature: span.features.start as u32,
                features: span.features.len() as u32,
                samples: index.samples as u32,
                output_width: layout.output_width as u32,
                mean: layout.mean.into(),
                end_position: index.ids as u32,
                ..PoolParams::default()
            };
            if pages.len() <= PAGES && !queue.is_too_long(index.ids) {
                // A cache with no slots has seen no ids, so any buffer will do for its pages.
                let bound = |number: usize| pages.get(number).map_or(&index.slots, |(_, page)| &page.buffer);
                sum_bags(queue, step, module, params, std::array::from_fn(bound))?;
                continue;
            }
            params.gathered = 1;
            for stretch in queue.stretches(index.ids, 4 * width) {
                let gathered = queue.launch.scratch(0, 4 * width * stretch.len())?;
                (params.first_position, params.end_position) = (stretch.start as u32, stretch.end as u32);
                for &(first, page) in pages {
                    params.page_starts = [first as u32, (first + page.rows) as u32, NONE, NONE];
                    let bindings = [
                        ("slots", whole(&index.slots)?),
                        ("page0", whole(&page.buffer)?),
                        ("gathered", whole(&gathered)?),
                    ];
                    queue.threads((module, "gather_rows"), stretch.len() * width / columns, &params, &bindings)?;
                }
                sum_bags(queue, step, module, params, [&gathered; PAGES])?;
            }
        }
    }
    Ok(())
}

fn sum_bags(
    queue: &Queue<'_, '_>,
    step: &Pool,
    module: Module,
    params: PoolParams,
    pages: [&Buffer; PAGES],
) -> Result<()> {
    let (layout, index) = (&step.layout, &step.index);
    for window in queue.windows(index.samples, 4 * layout.output_width) {
        let params = PoolParams {
            first_sample: window.rows.start as u32,
            window_samples: window.rows.len() as u32,
            window_skip: (window.rows.start * layout.output_width - window.bytes.start / 4) as u32,
            ..params
        };
        let bindings = [
            ("verdict_kind", whole(&index.verdict)?),
            ("features", whole(&layout.grouped_features)?),
            ("offsets", whole(&index.offsets)?),
            ("slots", whole(&index.slots)?),
            ("page0", whole(pages[0])?),
            ("page1", whole(pages[1])?),
            ("page2", whole(pages[2])?),
            ("page3", whole(pages[3])?),
            ("output", part(&step.output, window.bytes)?),
        ];
        let threads = (params.features * params.window_samples * params.chunks) as usize;
        queue.threads((module, "pool"), threads, &params, &bindings)?;
    }
    Ok(())
}
