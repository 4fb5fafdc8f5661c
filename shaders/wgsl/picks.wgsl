// Checks the ids of a grouped select. A launch sees one member or two, each in a lane of its own, and members come in order.

// The inverted number of a lane's first member with a bad id, and the inverted position of that id.
struct Note { member: atomic<u32>, position: atomic<u32>, rows: atomic<u32>, padding: u32 }

// Those members' bad ids are kept by position, the second lane's from the middle.
struct Notes { lanes: array<Note, 2>, ids: array<Wide> }

@group(0) @binding(2) var<storage, read_write> notes: Notes;

fn place_of_id(lane: u32, position: u32) -> u32 { return lane * (arrayLength(&notes.ids) / 2u) + position; }

fn id_from(low: u32, high: u32, is_wide: u32) -> Wide { return select(sign_extended(low), Wide(low, high), is_wide != 0u); }

// The row of a pick, or the row count for a bad id.
fn row_of(lane: u32, member: u32, rows: u32, position: u32, id: Wide) -> u32 {
    if wide_below(id, wide(rows)) { return id.x; }
    let note = &notes.lanes[lane];
    if atomicLoad(&note.member) <= ~member && atomicLoad(&note.position) < ~position {
        atomicStore(&note.member, ~member);
        atomicStore(&note.rows, rows);
        atomicMax(&note.position, ~position);
        notes.ids[place_of_id(lane, position)] = id;
    }
    return rows;
}
