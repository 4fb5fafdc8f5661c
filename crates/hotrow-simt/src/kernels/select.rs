//! Grouped index select. A table of the members is uploaded, so that each launch serves them all.

use hotrow_backend::{
    Result,
    kernel::{Member, SelectRows, Selection, SumPicks},
    records,
    records::SEGMENT,
    sort,
};

use super::{
    Queue, address_of,
    ids::{self, GroupParams},
};
use crate::Address;

/// The most units that one block takes.
pub const TILE: usize = 1024;
/// With this many bits, multiplying by a reciprocal divides any index of a tile exactly.
pub const RECIPROCAL_BITS: u32 = 2 * TILE.ilog2();
/// Past this, a block takes several tiles.
const MOST_BLOCKS: u32 = 1 << 20;

/// The scratch buffers that follow those of the sort.
enum Scratch {
    Table = 5,
    Positions,
    Spans,
    Starts,
    Partials,
}

records! {
    pub struct MemberView {
        ids: Address,
        by_row: Address,
        by_pick: Address,
        /// Where the sums of its segments start, in floats.
        first_partial: u64,
        rows: u32,
        picks: u32,
        wide_ids: u32,
        unit_bytes: u32,
        /// Units in a row.
        units: u32,
        /// Units of one row in a tile.
        piece_units: u32,
        /// Tiles that one row takes.
        pieces: u32,
        /// Rows in a tile.
        tile_rows: u32,
        /// That of `piece_units`.
        reciprocal: u32,
        /// These count what the members before it have.
        first_pick: u32,
        first_start: u32,
        first_tile: u32,
        first_sort_tile: u32,
        first_segment_tile: u32,
    }

    pub struct Members {
        each: Address,
        first_bad_pick: Address,
        finished_blocks: Address,
        fault: Address,
        batch: u64,
        count: u32,
        source: u32,
    }

    pub struct SelectParams {
        members: Members,
        tiles: u32,
        padding: u32,
    }

    pub struct SumParams {
        members: Members,
        rows: Address,
        positions: Address,
        starts: Address,
        spans: Address,
        partials: Address,
        format: u32,
        start_count: u32,
        tiles: u32,
        segment_tiles: u32,
    }
}

/// Uploads the table, with tiles for `output_rows` of each member. The view that it returns is of a member after the
/// last, so its `first_` fields are the totals.
fn upload_members(
    queue: &mut Queue<'_, '_>,
    selection: &Selection,
    output_rows: impl Fn(&Member) -> usize,
) -> Result<(Members, MemberView)> {
    // The first entry is no member: it clears the note of the first bad pick, and the count of finished blocks.
    let (mut table, mut next) = (Vec::with_capacity(selection.members.len() + 1), MemberView::default());
    table.push(next);
    for member in &selection.members {
        let (unit_bytes, units) = selection.units_of(member);
        let pieces = units.div_ceil(TILE).max(1);
        let piece_units = units.clamp(1, TILE);
        let tiles = |rows: usize| (rows.div_ceil(TILE / piece_units) * pieces) as u32;
        table.push(MemberView {
            ids: address_of(&member.ids.buffer)?,
            by_row: address_of(&member.by_row)?,
            by_pick: address_of(&member.by_pick)?,
            rows: member.rows as u32,
            picks: member.picks as u32,
            wide_ids: member.ids.wide.into(),
            unit_bytes: unit_bytes as u32,
            units: units as u32,
            piece_units: piece_units as u32,
            pieces: pieces as u32,
            tile_rows: (TILE / piece_units) as u32,
            reciprocal: (1u32 << RECIPROCAL_BITS).div_ceil(piece_units as u32),
            ..next
        });
        let has_segments = member.picks > SEGMENT as usize && member.rows > 0;
        let segments = if has_segments { member.picks.div_ceil(SEGMENT as usize) } else { 0 };
        next.first_pick += member.picks as u32;
        next.first_start += member.rows as u32 + 1;
        next.first_tile += tiles(output_rows(member));
        next.first_sort_tile += member.picks.div_ceil(ids::TILE) as u32;
        next.first_segment_tile += tiles(segments);
        next.first_partial += (segments * member.width).next_multiple_of(4) as u64;
    }
    let address = address_of(&queue.launch.scratch_from(Scratch::Table as usize, &table)?)?;
    let members = Members {
        each: address + size_of::<MemberView>() as Address,
        first_bad_pick: address,
        finished_blocks: address + 4,
        fault: address_of(&selection.report.fault)?,
        batch: selection.report.batch,
        count: selection.members.len() as u32,
        source: selection.report.source,
    };
    Ok((members, next))
}

pub(super) fn select_rows(queue: &mut Queue<'_, '_>, SelectRows(selection): &SelectRows) -> Result<()> {
    let (members, totals) = upload_members(queue, selection, |member| member.picks)?;
    let params = SelectParams { members, tiles: totals.first_tile, padding: 0 };
    queue.blocks("select_rows", params.tiles.min(MOST_BLOCKS) as usize, &params)
}

pub(super) fn sum_picks(queue: &mut Queue<'_, '_>, SumPicks(selection): &SumPicks) -> Result<()> {
    let (members, totals) = upload_members(queue, selection, |member| member.rows)?;
    let (picks, sort_tiles) = (totals.first_pick as usize, totals.first_sort_tile as usize);
    let mut sorting = GroupParams {
        positions: queue.scratch(Scratch::Positions as usize, picks)?,
        spans: queue.scratch(Scratch::Spans as usize, 4 * sort_tiles)?,
        ..GroupParams::default().with_room(queue, picks, sort_tiles)?
    };
    let mut params = SumParams {
        members,
        rows: sorting.words,
        positions: sorting.positions,
        starts: queue.scratch(Scratch::Starts as usize, totals.first_start as usize)?,
        spans: sorting.spans,
        partials: queue.scratch(Scratch::Partials as usize, totals.first_partial as usize)?,
        format: selection.format as u32,
        start_count: totals.first_start,
        tiles: totals.first_tile,
        segment_tiles: totals.first_segment_tile,
    };
    queue.blocks("number_picks", sort_tiles, &params)?;
    let most = |size: fn(&Member) -> usize| selection.members.iter().map(size).max().unwrap_or(0);
    let (last_row, longest_list) = (most(|member| member.rows).saturating_sub(1), most(|member| member.picks));
    for pass in sort::passes_over_words(last_row as u32, ids::DIGIT_BITS) {
        sorting.sort(queue, pass, longest_list)?;
    }
    (params.rows, params.positions) = (sorting.words, sorting.positions);
    queue.threads("find_starts", params.start_count as usize, &params)?;
    queue.blocks("sum_long_picks", params.segment_tiles.min(MOST_BLOCKS) as usize, &params)?;
    queue.blocks("sum_picks", params.tiles.min(MOST_BLOCKS) as usize, &params)
}
