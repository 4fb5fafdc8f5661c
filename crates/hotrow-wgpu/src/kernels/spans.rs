//! Splits a batch's features into spans, each of which one launch of `pool` takes.

use std::ops::Range;

use hotrow_backend::{
    Page, Slot,
    kernel::{Group, Located},
    records::{Feature, NONE},
};

use crate::module::{GROUPS_A_LAUNCH, GroupWords};

/// A page, with its group's number and its first slot there.
#[derive(Clone, Copy)]
pub struct GroupPage<'a> {
    pub group: usize,
    pub first_slot: u32,
    pub page: &'a Page,
}

/// Consecutive features, and the pages that they can reach. A span with more pages than a launch takes is a whole group.
pub struct Span<'a> {
    pub groups: Range<usize>,
    pub features: Range<usize>,
    pub pages: Vec<GroupPage<'a>>,
}

/// Splits a batch's features into spans of at most `most_pages`, except for a group in which one feature reaches more.
/// Launches that write one output cannot overlap, so neighbouring groups of one encoding share a span.
pub fn spans(batch: &Located, most_pages: usize) -> Vec<Span<'_>> {
    let encoding_of = |span: &Span<'_>| batch.groups[span.groups.start].format().encoding;
    let mut spans = Vec::<Span<'_>>::new();
    for (number, group) in batch.groups.iter().enumerate() {
        for span in within_group(&batch.index.shape.grouped, number, group, most_pages) {
            match spans.last_mut() {
                Some(last) if encoding_of(last) == encoding_of(&span) && last.has_room_for(&span, most_pages) => {
                    (last.groups.end, last.features.end) = (span.groups.end, span.features.end);
                    last.pages.extend(span.pages);
                }
                _ => spans.push(span),
            }
        }
    }
    spans
}

fn within_group<'a>(features: &[Feature], number: usize, group: &'a Group, most_pages: usize) -> Vec<Span<'a>> {
    let pages: Vec<_> =
        group.slots.pages().map(|(first, page)| GroupPage { group: number, first_slot: first as u32, page }).collect();
    let page_of = |slot: u64| pages.partition_point(|page| u64::from(page.first_slot) <= slot) - 1;
    let span = |(features, reached): (_, Range<usize>)| Span {
        groups: number..number + 1,
        features,
        pages: pages[reached].to_vec(),
    };
    let mut parts = Vec::<(Range<usize>, Range<usize>)>::new();
    for feature in group.features.clone() {
        let feature_record @ Feature { first_slot, rows, .. } = features[feature];
        let reach = match u64::from(first_slot.0) {
            _ if first_slot == Slot::NONE || feature_record.is_keyed() => 0..pages.len(),
            first => page_of(first)..page_of(first + rows - 1) + 1,
        };
        match parts.last_mut() {
            _ if reach.len() > most_pages => return vec![span((group.features.clone(), 0..pages.len()))],
            Some((features, reached)) if reach.end - reached.start <= most_pages => {
                (features.end, reached.end) = (feature + 1, reach.end);
            }
            _ => parts.push((feature..feature + 1, reach)),
        }
    }
    parts.into_iter().map(span).collect()
}

impl<'a> Span<'a> {
    fn has_room_for(&self, next: &Self, most_pages: usize) -> bool {
        let rows: u64 = self.pages.iter().chain(&next.pages).map(|bound| bound.page.rows).sum();
        self.groups.end <= next.groups.start
            && next.groups.end - self.groups.start <= GROUPS_A_LAUNCH
            && self.pages.len() + next.pages.len() <= most_pages
            && rows < u64::from(NONE)
    }

    /// Numbers the rows of the span's pages one after another. Returns each page with the number at which it starts, and
    /// for each group what to add to a slot to get its number.
    pub fn numbering(&self) -> (Vec<(u64, &'a Page)>, GroupWords) {
        let (mut numbered, mut slot_shifts, mut rows) = (Vec::new(), [0; GROUPS_A_LAUNCH], 0);
        for bound in &self.pages {
            numbered.push((rows, bound.page));
            slot_shifts[bound.group - self.groups.start] = (rows as u32).wrapping_sub(bound.first_slot);
            rows += bound.page.rows;
        }
        (numbered, slot_shifts.into())
    }
}
