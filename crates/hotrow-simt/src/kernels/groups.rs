//! How groups of tables are handed to kernels.

use hotrow_backend::{
    Page, Result, Rows, Slots,
    kernel::{Group, Share},
    records,
};

use super::{MutPtr, pointer};

/// The most groups that one launch serves. They travel among its parameters, which are limited to 4 KiB.
pub const GROUPS_A_LAUNCH: usize = 32;

records! {
    /// Where a group's [`Slots`] have their weights and their state. Pitches count words.
    pub struct SlotsView {
        weights: MutPtr<u32>,
        near_weights: MutPtr<u32>,
        far_weights: MutPtr<u32>,
        state: MutPtr<f32>,
        near_state: MutPtr<f32>,
        far_state: MutPtr<f32>,
        first_near: u32,
        first_far: u32,
        pitch: u32,
        far_pitch: u32,
        state_pitch: u32,
        far_state_pitch: u32,
    }

    /// One group's live rows, and its tables.
    pub struct GroupView {
        slots: SlotsView,
        width: u32,
        first_table: u32,
        end_table: u32,
        padding: u32,
    }
}

impl SlotsView {
    /// Rows never take more than one page on this backend.
    pub fn of(Slots { main, near, far }: &Slots) -> Result<Self> {
        let starts = |rows: &Rows| -> Result<(MutPtr<u32>, MutPtr<f32>)> {
            let Some(page) = rows.pages.first() else { return Ok(Default::default()) };
            Ok((pointer(&page.buffer)?, pointer(&page.buffer)?.offset(page.state_start)))
        };
        let pitches = |page: Option<&Page>| page.map_or((0, 0), |page| (page.pitch as u32, page.state_pitch as u32));
        let ((weights, state), (near_weights, near_state), (far_weights, far_state)) =
            (starts(main)?, starts(near)?, starts(far)?);
        let ((pitch, state_pitch), (far_pitch, far_state_pitch)) =
            (pitches(main.pages.first().or(near.pages.first())), pitches(far.pages.first()));
        Ok(Self {
            weights,
            near_weights,
            far_weights,
            state,
            near_state,
            far_state,
            first_near: main.count() as u32,
            first_far: (main.count() + near.count()) as u32,
            pitch,
            far_pitch,
            state_pitch,
            far_state_pitch,
        })
    }
}

/// The groups of one launch, which share an encoding.
pub struct Part<'a> {
    /// The number of the first group.
    pub first: u32,
    pub groups: &'a [Group],
    pub encoding: u32,
}

pub fn parts(groups: &[Group], share: Share) -> impl Iterator<Item = Part<'_>> {
    let kind = move |group: &Group| (group.format().encoding, share.has(group));
    let alike = groups.chunk_by(move |one, next| kind(one) == kind(next));
    let parts = alike.flat_map(|groups| groups.chunks(GROUPS_A_LAUNCH)).scan(0, |next, groups| {
        let first = std::mem::replace(next, *next + groups.len() as u32);
        Some(Part { first, groups, encoding: groups[0].format().encoding as u32 })
    });
    parts.filter(move |part| share.has(&part.groups[0]))
}

impl Part<'_> {
    pub fn views(&self) -> Result<[GroupView; GROUPS_A_LAUNCH]> {
        let mut views = [GroupView::default(); GROUPS_A_LAUNCH];
        for (view, group) in views.iter_mut().zip(self.groups) {
            *view = GroupView {
                slots: SlotsView::of(&group.slots)?,
                width: group.format().width,
                padding: 0,
                first_table: group.tables.start as u32,
                end_table: group.tables.end as u32,
            };
        }
        Ok(views)
    }
}
