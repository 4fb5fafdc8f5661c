// A plan is these launches in order. They read and write the directory, the runs' slots and the two lists.
//
// index_overflow: a thread an overflow entry. Chains those in use into buckets.
// probe: a thread a run, for each page. Pins a hit; lists a miss and bids for a way.
// admit: a thread a miss, for each page. The one with a set's best bid serves all of that set's bids.
// sweep: a thread an overflow entry. Frees those with no pins.
// place: a thread a miss. Gives it an overflow entry if it has no way.
//
// The others stand alone: release (a thread a run), collect_dirty (a thread a slot) and find_rows (a thread a move).

fn list_victim(row: Wide, slot: u32) { victims.moves[atomicAdd(&victims.count, 1u)] = Move(row, slot, 0u); }

@compute @workgroup_size(BLOCK)
fn index_overflow(thread: Thread) {
    if thread.number.x == 0u { tally.swept = tally.high_water; }
    for (var number = thread.number.x; number < tally.high_water; number += thread_count(thread)) {
        let entry = overflow[number];
        if (entry.state & VALID) != 0u {
            overflow[number].next = atomicExchange(&buckets[hash_of(entry.row) & (p.bucket_count - 1u)], number + 1u);
        }
    }
}

// Each cell keeps the larger and passes the smaller on, so the best bids end in order however threads interleave.
fn place_bid(home: u32, offered: u32) {
    if offered < atomicLoad(&sets[home].bids[WAYS - 1u]) { return; }
    var bid = offered;
    for (var cell = 0u; cell < WAYS && bid != 0u; cell++) { bid = min(bid, atomicMax(&sets[home].bids[cell], bid)); }
}

fn bidder(bid: u32) -> u32 { return ~bid & ((1u << BID_SHIFT) - 1u); }

@compute @workgroup_size(BLOCK)
fn probe(thread: Thread) {
    for (var run = group_runs[p.group] + thread.number.x; run < group_runs[p.group + 1u]; run += thread_count(thread)) {
        let row = wide_sub(runs[run].key, p.first_key);
        let home = home_of(row);
        if home == NONE { continue; }
        let uses = runs[run + 1u].start - runs[run].start;
        let slot = find_slot(row, home);
        runs[run].slot = slot;
        if slot != NONE {
            let state = state_of(slot);
            set_state(slot, state + PIN + min(uses, COUNT_MASK - (state & COUNT_MASK)));
            continue;
        }
        misses.moves[atomicAdd(&misses.count, 1u)] = Move(row, NONE, run);
        if p.ways > 0u { place_bid(home, (min(estimate(home, row) + uses, COUNT_MASK) << BID_SHIFT) | bidder(run)); }
    }
}

fn serve_bid(home: u32, bid: u32) {
    let run = bidder(bid);
    let count = bid >> BID_SHIFT;
    let row = wide_sub(runs[run].key, p.first_key);
    var coldest = NONE;
    var lowest = NONE;
    for (var way = 0u; way < WAYS && slot_of(home, way) < p.ways; way++) {
        let state = sets[home].state[way];
        let heat = state & (VALID | COUNT_MASK);
        if state < PIN && heat < lowest {
            coldest = way;
            lowest = heat;
        }
    }
    if lowest > (VALID | count) {
        remember(home, row, count);
        return;
    }
    let state = sets[home].state[coldest];
    if (state & VALID) != 0u {
        remember(home, row_in(home, coldest), state & COUNT_MASK);
        atomicAdd(&tally.evicted, 1u);
        if (state & DIRTY) != 0u { list_victim(row_in(home, coldest), slot_of(home, coldest)); }
    }
    sets[home].low[coldest] = row.x;
    sets[home].high[coldest] = row.y;
    sets[home].state[coldest] = PIN | VALID | count;
    runs[run].slot = slot_of(home, coldest);
}

@compute @workgroup_size(BLOCK)
fn admit(thread: Thread) {
    let count = atomicLoad(&misses.count);
    for (var number = thread.number.x; number < count; number += thread_count(thread)) {
        let miss = misses.moves[number];
        let home = home_of(miss.row);
        if home == NONE { continue; }
        let best = atomicLoad(&sets[home].bids[0]);
        if best == 0u || bidder(best) != miss.run { continue; }
        for (var cell = 0u; cell < WAYS; cell++) {
            let bid = atomicExchange(&sets[home].bids[cell], 0u);
            if bid == 0u { break; }
            serve_bid(home, bid);
            sets[home].clock++;
        }
        if sets[home].clock >= AGE_AFTER { age(home); }
    }
}

@compute @workgroup_size(BLOCK)
fn sweep(thread: Thread) {
    for (var number = thread.number.x; number < tally.swept; number += thread_count(thread)) {
        let entry = overflow[number];
        if entry.state >= PIN { continue; }
        if (entry.state & DIRTY) != 0u { list_victim(entry.row, p.ways + number); }
        overflow[number].state = 0u;
        if number < p.near_entries {
            free[atomicAdd(&tally.free_near, 1u)] = number;
        } else {
            free[p.near_entries + atomicAdd(&tally.free_spill, 1u)] = number;
        }
    }
}

// Free entries in device memory go first, then other free ones, then those never used.
fn take_entry() -> u32 {
    let ticket = atomicAdd(&tally.placed, 1u);
    let near = atomicLoad(&tally.free_near);
    let spill = atomicLoad(&tally.free_spill);
    if ticket < near { return free[ticket]; }
    if ticket < near + spill { return free[p.near_entries + ticket - near]; }
    return tally.swept + ticket - near - spill;
}

@compute @workgroup_size(BLOCK)
fn place(thread: Thread) {
    let count = atomicLoad(&misses.count);
    for (var number = thread.number.x; number < count; number += thread_count(thread)) {
        let miss = misses.moves[number];
        if runs[miss.run].slot == NONE {
            let entry = take_entry();
            overflow[entry] = Overflow(miss.row, PIN | VALID, 0u);
            runs[miss.run].slot = p.ways + entry;
        }
        misses.moves[number].slot = runs[miss.run].slot;
    }
}

// After a plan.
@compute @workgroup_size(1)
fn tally_plan() {
    let placed = atomicLoad(&tally.placed);
    let missed = atomicLoad(&misses.count);
    tally.high_water += placed - min(placed, atomicLoad(&tally.free_near) + atomicLoad(&tally.free_spill));
    tally.requests = wide_add(tally.requests, wide(group_runs[p.group + 1u] - group_runs[p.group]));
    tally.misses = wide_add(tally.misses, wide(missed));
    tally.admissions = wide_add(tally.admissions, wide(missed - placed));
    tally.evictions = wide_add(tally.evictions, wide(atomicLoad(&tally.evicted)));
    tally.write_backs = wide_add(tally.write_backs, wide(atomicLoad(&victims.count)));
}

@compute @workgroup_size(BLOCK)
fn release(thread: Thread) {
    let dirty = select(0u, DIRTY, p.trained != 0u && verdict_kind == SOUND);
    for (var run = group_runs[p.group] + thread.number.x; run < group_runs[p.group + 1u]; run += thread_count(thread)) {
        let slot = runs[run].slot;
        if owns(slot) { set_state(slot, (state_of(slot) - PIN) | dirty); }
    }
}

@compute @workgroup_size(BLOCK)
fn collect_dirty(thread: Thread) {
    for (var slot = p.first_slot + thread.number.x; slot < p.end_slot; slot += thread_count(thread)) {
        if !owns(slot) { continue; }
        let state = state_of(slot);
        if (state & DIRTY) == 0u { continue; }
        set_state(slot, state & ~DIRTY);
        if slot < p.ways {
            list_victim(row_in(slot % p.set_count - p.first_set, slot / p.set_count), slot);
        } else {
            list_victim(overflow[slot - p.ways].row, slot);
        }
    }
}

// After collect_dirty.
@compute @workgroup_size(1)
fn tally_dirty() { tally.write_backs = wide_add(tally.write_backs, wide(atomicLoad(&victims.count))); }

@compute @workgroup_size(BLOCK)
fn find_rows(thread: Thread) {
    let count = atomicLoad(&misses.count);
    for (var number = thread.number.x; number < count; number += thread_count(thread)) {
        let row = misses.moves[number].row;
        let home = home_of(row);
        if home != NONE { misses.moves[number].slot = find_slot(row, home); }
    }
}
