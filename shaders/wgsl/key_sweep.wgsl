// Kernels that free the records of keys, and build the index anew. Each takes one thread per record, but for hold_keys.
//
// count_keys: forgets a key that has expired, and adds to its table's counters.
// hold_keys: one thread per id. Reads a batch's row; marks its record.
// free_keys: takes one pool. Moves a waiting key out of its row if it can, frees the record if it says nothing, and lists it
//   if it is free.
// index_keys: puts a record that is in use into the index, which has been emptied.

@group(0) @binding(0) var<uniform> p: SweepParams;
@group(0) @binding(8) var<storage> rows: array<Row>;

@compute @workgroup_size(BLOCK)
fn count_keys(thread: Thread) {
    start_tallies(thread.number.x % BLOCK);
    for (var number = thread.number.x; number < p.end; number += thread_count(thread.blocks)) {
        let record = records[number];
        if record.count == 0u { continue; }
        let count = count_now(record);
        if count > 0u {
            tally(tables[table_of(record)].census_counters + select(WAITING, KEYS, count == ADMITTED_KEY));
        } else {
            if record.count == ADMITTED_KEY { tally(tables[table_of(record)].event_counters + EXPIRIES); }
            forget(number);
        }
    }
    end_tallies(thread.number.x % BLOCK);
}

@compute @workgroup_size(BLOCK)
fn hold_keys(thread: Thread) {
    for (var position = thread.number.x; position < p.end; position += thread_count(thread.blocks)) {
        let record = wide_sub(rows[position], p.map.first_row);
        // The threads of one key all write the same word.
        if wide_below(record, wide(p.map.rows)) { records[record.x].state |= HELD_BY_BATCH; }
    }
}

@compute @workgroup_size(BLOCK)
fn free_keys(
    @builtin(workgroup_id) block: vec3<u32>,
    @builtin(num_workgroups) blocks: vec3<u32>,
    @builtin(local_invocation_index) lane: u32,
) {
    for (var tile = p.first + block.x * BLOCK; tile < p.end; tile += thread_count(blocks)) {
        let number = tile + lane;
        var record = KeyRecord();
        if number < p.end { record = records[number]; }
        let is_held = (record.state & HELD_BY_BATCH) != 0u;
        if is_held { records[number].state &= ~HELD_BY_BATCH; }
        let leaves_row = !is_held && number < p.map.rows && record.count > 0u && record.count != ADMITTED_KEY;
        var ticket = Ticket();
        start_tallies(lane);
        if leaves_row { ticket = tally(p.waiting_counters + TAKEN); }
        end_tallies(lane);
        if leaves_row && number_of(ticket) < low_word_of(p.waiting_counters + LISTED) {
            move_key(number, free[p.map.rows + number_of(ticket)]);
            record.count = 0u;
        }

        let is_free = number < p.end && !is_held && record.count == 0u;
        start_tallies(lane);
        if is_free { ticket = tally(p.pool_counters + LISTED); }
        end_tallies(lane);
        if is_free {
            records[number].state &= CHANGED;
            free[p.first + number_of(ticket)] = number;
        }
    }
}

@compute @workgroup_size(BLOCK)
fn index_keys(thread: Thread) {
    for (var number = thread.number.x; number < p.end; number += thread_count(thread.blocks)) {
        let record = records[number];
        var is_indexed = (record.state & OWNER) == 0u;
        var cell = first_cell(table_of(record), record.key);
        while !is_indexed {
            let outcome = atomicCompareExchangeWeak(&index[cell], 0u, number + 1u);
            is_indexed = outcome.exchanged;
            cell = (cell + u32(outcome.old_value != 0u)) & p.map.last_cell;
        }
    }
}
