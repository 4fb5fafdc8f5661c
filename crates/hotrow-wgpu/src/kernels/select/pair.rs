//! Launches that take two members of a grouped select, which is what WebGPU's default number of bindings allows.
//!
//! The host's cost for each launch bounds a select of many members, so halving the launches pays for this second path.
//! On an H100 it takes 28 to 45% off the time of `select-small` and `select-wide`, forward and backward, and 13% off
//! `select-mixed/forward`. It adds 3% to `select-mixed/backward`, which the device bounds.

use hotrow_backend::{Buffer, Result, records};

use super::{MemberView, RowWindow, SelectParams};
use crate::kernels::{BLOCK, Binding, MOST_BLOCKS, Queue, modules, part, whole};

modules! {
    PAIR(PairParams; PAIR_TILE, RECIPROCAL_BITS) = [PICKS, SELECT_PAIR],
    SUMS(PairSumParams) = [FLOATS, ARITHMETIC, UNITS16_PAIR, PICKS, SELECT],
}

/// The most units that one block takes.
const PAIR_TILE: u32 = 4 * BLOCK as u32;
/// With this many bits, multiplying by a reciprocal divides any index of a tile exactly.
const RECIPROCAL_BITS: u32 = 2 * PAIR_TILE.ilog2();

records! {
    pub struct PairedMember {
        number: u32,
        rows: u32,
        picks: u32,
        wide_ids: u32,
        units: u32,
        reciprocal: u32,
        tile_rows: u32,
        tiles: u32,
        first_pick: u32,
        first_start: u32,
        padding: u64,
    }

    pub struct PairParams {
        one: PairedMember,
        other: PairedMember,
    }

    pub struct PairSumParams {
        one: SelectParams,
        other: SelectParams,
    }
}

impl PairedMember {
    fn untiled(view: &MemberView<'_>) -> Self {
        let SelectParams { member: number, rows, picks, wide_ids, units, first_pick, first_start, .. } = view.params;
        Self { number, rows, picks, wide_ids, units, first_pick, first_start, ..Self::default() }
    }

    fn tiled(view: &MemberView<'_>) -> Self {
        let member = Self::untiled(view);
        let (reciprocal, tile_rows) = ((1u32 << RECIPROCAL_BITS).div_ceil(member.units), PAIR_TILE / member.units);
        Self { reciprocal, tile_rows, tiles: member.picks.div_ceil(tile_rows), ..member }
    }
}

/// Whether a member's rows can be moved as one of a pair.
fn fits(queue: &Queue<'_, '_>, view: &MemberView<'_>) -> bool {
    let is_bound_whole = |rows: usize| (1..=queue.binding_bytes()).contains(&(rows * view.row_bytes));
    let SelectParams { unit_bytes, units, .. } = view.params;
    unit_bytes == 16 && units <= PAIR_TILE && is_bound_whole(view.member.rows) && is_bound_whole(view.member.picks)
}

/// The members in order, each with the next if they can share launches.
pub(super) fn up<'a, 'b>(
    queue: &Queue<'_, '_>,
    views: &'a [MemberView<'b>],
    sides: usize,
) -> Vec<(&'a MemberView<'b>, Option<&'a MemberView<'b>>)> {
    let mut left = views.iter().peekable();
    let next =
        || left.next().map(|view| (view, left.next_if(|next| sides == 2 && fits(queue, view) && fits(queue, next))));
    std::iter::from_fn(next).collect()
}

fn by_row<'a>(view: &MemberView<'a>) -> Result<Binding<'a>> {
    part(&view.member.by_row, 0..view.member.rows * view.row_bytes)
}

fn by_pick<'a>(view: &MemberView<'a>) -> Result<Binding<'a>> {
    part(&view.member.by_pick, 0..view.member.picks * view.row_bytes)
}

pub(super) fn copy_rows(queue: &Queue<'_, '_>, views: [&MemberView<'_>; 2], notes: &Buffer) -> Result<()> {
    let [one, other] = views.map(PairedMember::tiled);
    let bindings = [
        ("notes", whole(notes)?),
        ("ids", views[0].ids()?),
        ("input", by_row(views[0])?),
        ("output", by_pick(views[0])?),
        ("other_ids", views[1].ids()?),
        ("other_input", by_row(views[1])?),
        ("other_output", by_pick(views[1])?),
    ];
    let threads = (one.tiles + other.tiles) as usize * BLOCK;
    queue.threads((PAIR, "select_pair"), threads, &PairParams { one, other }, &bindings)
}

/// Readies the picks of one member or two for the sort.
pub(super) fn number_picks(
    queue: &Queue<'_, '_>,
    views: &[MemberView<'_>],
    notes: &Buffer,
    (sort_keys, positions): (&Buffer, &Buffer),
) -> Result<()> {
    let [one, other] = [0, 1].map(|side| views.get(side).map(PairedMember::untiled).unwrap_or_default());
    let bindings = [
        ("notes", whole(notes)?),
        ("ids", views[0].ids()?),
        ("other_ids", views[views.len() - 1].ids()?),
        ("sort_keys", whole(sort_keys)?),
        ("positions", whole(positions)?),
    ];
    queue.threads((PAIR, "number_picks"), one.picks.max(other.picks) as usize, &PairParams { one, other }, &bindings)
}

/// Launches an entry point of [`SUMS`] on two members. `threads` says how many items a member has.
pub(super) fn sum(
    queue: &Queue<'_, '_>,
    entry: &'static str,
    views: [&MemberView<'_>; 2],
    threads: fn(&MemberView<'_>) -> usize,
    sorted: &[(&str, Binding<'_>)],
) -> Result<()> {
    let all = |end| RowWindow { end, ..RowWindow::default() };
    let [one, other] = views.map(|&MemberView { params, .. }| SelectParams {
        reads: all(params.picks),
        writes: all(params.rows),
        ..params
    });
    let own = [
        ("input", by_pick(views[0])?),
        ("output", by_row(views[0])?),
        ("other_input", by_pick(views[1])?),
        ("other_output", by_row(views[1])?),
    ];
    let blocks = threads(views[0]).max(threads(views[1])).div_ceil(BLOCK).min(MOST_BLOCKS);
    queue.blocks((SUMS, entry), 2 * blocks, &PairSumParams { one, other }, &[sorted, &own].concat())
}
