// Gives the keys of a batch their rows. No thread reads what another writes in the same launch, but for the index's cells.
//
// find_keys: one thread per id. Searches the index, and writes the row and slot of a key that has a row. Any other key's
//   first thread, its leader, puts a claim with its position in the key's cell and takes a ticket for a free row. The
//   key's other threads know the claim by that position's key, and follow it.
// settle_keys: one thread per id. A leader writes its key's record and cell, and it and its followers their row and slot.

@group(0) @binding(0) var<uniform> p: FindParams;
@group(0) @binding(8) var<storage, read_write> rows: array<Row>;
@group(0) @binding(9) var<storage, read_write> slots: array<Slot>;
// Three arrays, by position. The first has NONE if the position has its row, a leader's ticket, or the claim that it
// follows. The others have the cell that a leader has claimed, and what was there.
@group(0) @binding(10) var<storage, read_write> outcomes: array<u32>;

// A cell's word from here up is a claim, plus the leader's position. So is an outcome that names a leader.
const CLAIM = 1u << 31u;
// A cell that searches pass over. It is left where a pool had no row for a claim.
const SPENT = NONE;

fn place(position: u32, table: u32, record: u32) {
    rows[position] = wide_add(p.map.first_row, wide(min(record, p.map.rows)));
    slots[position] = select(record - tables[table].first_record, NONE, record == NONE || tables[table].is_cached != 0u);
}

// Whether a search for a table's key ends at a cell with this word.
fn ends_search(word: u32, table: u32, key: Key) -> bool {
    if word == 0u || word == SPENT { return word == 0u; }
    if word >= CLAIM { return all(rows[word - CLAIM] == key) && slots[word - CLAIM] == KEYED_SLOT + table; }
    return all(records[word - 1u].key == key) && (records[word - 1u].state & OWNER) == table + 1u;
}

// Returns NONE if the position has its row now, or else a claim: its leader's, or its own.
fn search(position: u32, table: u32) -> u32 {
    let key = rows[position];
    var cell = first_cell(table, key);
    var record = NONE;
    var claim = NONE;
    var passed = 0u;
    let is_left_out = verdict_kind == BAD_OFFSET || (p.has_padding != 0u && all(key == p.padding));
    while passed <= p.map.last_cell && !is_left_out && claim == NONE {
        let word = atomicLoad(&index[cell]);
        if !ends_search(word, table, key) {
            passed++;
            cell = (cell + 1u) & p.map.last_cell;
        } else if word >= CLAIM {
            claim = word;
        } else if word - 1u < p.map.rows || p.takes_rows == 0u {
            record = select(NONE, word - 1u, word - 1u < p.map.rows);
            break;
        } else if atomicCompareExchangeWeak(&index[cell], word, CLAIM + position).exchanged {
            outcomes[p.id_count + position] = cell;
            outcomes[2u * p.id_count + position] = word;
            claim = CLAIM + position;
        }
    }
    if p.takes_rows == 0u && record != NONE && count_now(records[record]) != ADMITTED_KEY { record = NONE; }
    if claim == NONE { place(position, table, record); }
    return claim;
}

@compute @workgroup_size(BLOCK)
fn find_keys(
    @builtin(workgroup_id) block: vec3<u32>,
    @builtin(num_workgroups) blocks: vec3<u32>,
    @builtin(local_invocation_index) lane: u32,
) {
    for (var tile = block.x * BLOCK; tile < p.id_count; tile += thread_count(blocks)) {
        let position = tile + lane;
        var marker = 0u;
        var outcome = NONE;
        if position < p.id_count { marker = slots[position]; }
        if marker == NONE {
            if !wide_below(rows[position], p.map.first_row) { rows[position] = wide_add(p.map.first_row, wide(p.map.rows)); }
        } else if marker >= KEYED_SLOT {
            outcome = search(position, marker - KEYED_SLOT);
        }
        if p.takes_rows != 0u {
            let leads = outcome == CLAIM + position;
            var ticket = Ticket();
            start_tallies(lane);
            if leads { ticket = tally(tables[marker - KEYED_SLOT].pool_counters + TAKEN); }
            end_tallies(lane);
            if position < p.id_count { outcomes[position] = select(outcome, number_of(ticket), leads); }
        }
    }
}

fn settle_leader(position: u32, table: u32, record: u32) {
    let cell = outcomes[p.id_count + position];
    let old = outcomes[2u * p.id_count + position];
    atomicStore(&index[cell], select(select(SPENT, old, old != 0u), record + 1u, record != NONE));
    if record == NONE {
        add_to(0u, 1u);
    } else if old != 0u {
        move_key(old - 1u, record);
    } else {
        records[record] = KeyRecord(rows[position], Wide(), 0u, (table + 1u) | (records[record].state & CHANGED));
    }
}

@compute @workgroup_size(BLOCK)
fn settle_keys(thread: Thread) {
    for (var position = thread.number.x; position < p.id_count; position += thread_count(thread.blocks)) {
        let outcome = outcomes[position];
        if outcome == NONE { continue; }
        let table = slots[position] - KEYED_SLOT;
        let ticket = outcomes[select(position, outcome - CLAIM, outcome >= CLAIM)];
        var record = NONE;
        if ticket < low_word_of(tables[table].pool_counters + LISTED) { record = free[tables[table].first_record + ticket]; }
        if outcome < CLAIM { settle_leader(position, table, record); }
        place(position, table, record);
    }
}
