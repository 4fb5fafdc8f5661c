//! Launches that take two members.

use hotrow_backend::{Buffer, Result, records};
use hotrow_shaders::wgsl;

use super::{SelectParams, Task};
use crate::{
    kernels::{BLOCK, Queue, part, whole},
    shader::Module,
};

pub const PAIR: Module = Module::new("select a pair", &[wgsl::PICKS, wgsl::SELECT_PAIR]);

/// The most units that one block takes.
pub const TILE: u32 = 4 * BLOCK as u32;
pub const RECIPROCAL_BITS: u32 = 2 * TILE.ilog2();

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
}

impl PairedMember {
    fn untiled(task: &Task<'_>) -> Self {
        let SelectParams { member: number, rows, picks, wide_ids, units, first_pick, first_start, .. } = task.params;
        Self { number, rows, picks, wide_ids, units, first_pick, first_start, ..Self::default() }
    }

    fn tiled(task: &Task<'_>) -> Self {
        let member = Self::untiled(task);
        let (reciprocal, tile_rows) = ((1u32 << RECIPROCAL_BITS).div_ceil(member.units), TILE / member.units);
        Self { reciprocal, tile_rows, tiles: member.picks.div_ceil(tile_rows), ..member }
    }
}

/// Whether a member's rows can be copied as one of a pair.
pub(super) fn fits(queue: &Queue<'_, '_>, task: &Task<'_>) -> bool {
    let is_bound_whole = |rows: usize| (1..=queue.binding_bytes()).contains(&(rows * task.row_bytes));
    let SelectParams { unit_bytes, units, .. } = task.params;
    unit_bytes == 16 && units <= TILE && is_bound_whole(task.member.rows) && is_bound_whole(task.member.picks)
}

pub(super) fn copy_rows(queue: &Queue<'_, '_>, tasks: [&Task<'_>; 2], notes: &Buffer) -> Result<()> {
    let [one, other] = tasks.map(PairedMember::tiled);
    let [input, other_input] = tasks.map(|task| part(&task.member.by_row, 0..task.member.rows * task.row_bytes));
    let [output, other_output] = tasks.map(|task| part(&task.member.by_pick, 0..task.member.picks * task.row_bytes));
    let bindings = [
        ("notes", whole(notes)?),
        ("ids", tasks[0].ids()?),
        ("input", input?),
        ("output", output?),
        ("other_ids", tasks[1].ids()?),
        ("other_input", other_input?),
        ("other_output", other_output?),
    ];
    let threads = (one.tiles + other.tiles) as usize * BLOCK;
    queue.threads((PAIR, "select_pair"), threads, &PairParams { one, other }, &bindings)
}

/// Readies the picks of one member or two for the sort.
pub(super) fn number_picks(
    queue: &Queue<'_, '_>,
    tasks: &[Task<'_>],
    notes: &Buffer,
    (keys, positions): (&Buffer, &Buffer),
) -> Result<()> {
    let [one, other] = [0, 1].map(|lane| tasks.get(lane).map(PairedMember::untiled).unwrap_or_default());
    let bindings = [
        ("notes", whole(notes)?),
        ("ids", tasks[0].ids()?),
        ("other_ids", tasks[tasks.len() - 1].ids()?),
        ("keys", whole(keys)?),
        ("positions", whole(positions)?),
    ];
    queue.threads((PAIR, "number_picks"), one.picks.max(other.picks) as usize, &PairParams { one, other }, &bindings)
}
