// The device cache's kernels. The cache is set-associative, and its policy is close to TinyLFU. A missed row *bids* for
// a way of its set with its estimated count of uses, and one that gets no way takes an entry of the *overflow area*
// while it is pinned. hotrow-backend's kernel/cache.rs gives the design and its reasons.
//
// A plan is these launches in order, for all groups at once. They read and write the directory, the runs' slots, and
// the lists of misses and of victims (rows that lose their slot, and that their home lacks).
//
// begin_lists: one thread per bucket and per group. Empties both lists, and zeroes the plan's counts.
// probe: one thread per run, for each page of sets. Pins a hit, and notes if it lacks its optimizer state. Notes a
//   miss, and bids for a way.
// admit: one thread per run, for each page of sets. The thread whose miss has a set's best bid serves all of that set's
//   bids.
// sweep: one thread per overflow entry. Frees the entries that have no pins, and lists the victims that cannot swap. A
//   forward-only plan keeps the dirty ones. Empties the hash index.
// place: one thread per run. Gives a miss an overflow entry if it has no way.
// index_overflow: one thread per overflow entry. Chains the entries in use into the hash index, and lists the victims
//   that no miss has swapped with.
// route_moves: one thread per run and per victim. Finds each move's place, changes the map for each swap, and counts
//   the moves of each bucket. `scan_counts` then turns the counts into starts.
// sort_misses, sort_victims: one thread per run, or per victim. Writes each move to its bucket, which leaves the
//   bucket's end.
// end_lists: one thread per table and per group. Counts the table's runs, and looks for a shift in the group's
//   popularity. The first thread refuses the batch if the cache has ever passed a capacity.
//
// collect_dirty: one thread per way and per overflow entry, for each page of sets. Lists the wanted rows as victims,
//   and marks them clean. It runs between `begin_lists` and `route_moves`, with no batch.
// release: one thread per run, for each page of sets. Unpins the run's row, and marks it dirty if its batch was trained
//   on.
// find_rows: one thread per listed row, for each page of sets. Writes the row's slot, or NONE.
// find_places: one thread per listed row. Writes the row's present place.
// find_positions: one thread per id of a lookup, for each page of sets. Writes the slot of a cached table's row, or else
//   its place at home after the group's slots. Notes some of the rows.

// The overflow entries that earlier plans may have used.
fn used_entries() -> u32 { return min(p.near_entries + tally.far.high_water, p.overflow_entries); }

// How many far entries this plan has taken that were never used before.
fn new_entries() -> u32 {
    let placed = atomicLoad(&tally.far.placed);
    return placed - min(placed, atomicLoad(&tally.far.free));
}

fn list_victim(group: u32, own: Place, slot: Slot) {
    let position = atomicAdd(&loose_victims.count, 1u);
    if position < p.most_victims {
        loose_victims.moves[position] = Move(own, slot, group * MOVE_KINDS + COPY);
    } else {
        note_overrun(VICTIMS_FULL);
    }
}

fn victim_count() -> u32 { return min(atomicLoad(&loose_victims.count), p.most_victims); }

// Whether the home of a row with this state word lacks its newest value.
fn must_go_home(state: u32) -> bool { return (state & (DIRTY | DISPLACED)) != 0u; }

// Whether a row that loses its slot with this state word is to swap with the miss that takes the slot.
fn swaps(group: CacheGroup, state: u32) -> bool {
    return must_go_home(state) && group.map_start != NONE && p.is_forward_only == 0u;
}

@compute @workgroup_size(BLOCK)
fn begin_lists(thread: Thread) {
    for (var bucket = thread.number.x; bucket < p.buckets; bucket += thread_count(thread.blocks)) {
        atomicStore(&victim_ends[bucket], 0u);
        if p.has_batch != 0u { atomicStore(&miss_ends[bucket], 0u); }
    }
    for (var group = thread.number.x; group < p.group_count; group += thread_count(thread.blocks)) {
        atomicStore(&tally.groups[group].placed, 0u);
        atomicStore(&tally.groups[group].free_to_swap, 0u);
        atomicStore(&tally.groups[group].free_empty, 0u);
        atomicStore(&tally.groups[group].missed, 0u);
    }
    if thread.number.x != 0u { return; }
    atomicStore(&loose_victims.count, 0u);
    atomicStore(&victims.count, 0u);
    atomicStore(&tally.far.placed, 0u);
    atomicStore(&tally.far.free, 0u);
    tally.far.runs = select(0u, group_runs[p.group_count], p.has_batch != 0u);
}

// Inserts a bid among a set's best. Each rank keeps the larger bid and passes the smaller on, so the best bids end in
// falling order however threads interleave.
fn place_bid(set_index: u32, offered: u32) {
    if offered < atomicLoad(&sets[set_index].bids[WAYS - 1u]) { return; }
    var bid = offered;
    for (var rank = 0u; rank < WAYS && bid != 0u; rank++) {
        bid = min(bid, atomicMax(&sets[set_index].bids[rank], bid));
    }
}

// The run that made a bid. It also turns a run into a bid's low bits, since it is its own inverse.
fn bidder(bid: u32) -> u32 { return ~bid & ((1u << BID_SHIFT) - 1u); }

@compute @workgroup_size(BLOCK)
fn probe(thread: Thread) {
    for (var run = thread.number.x; run < tally.far.runs; run += thread_count(thread.blocks)) {
        let number = group_of(runs[run].row, BY_ROW);
        let group = groups[number];
        let own = wide_sub(runs[run].row, group.first_row);
        if group.sets == 0u {
            misses[run] = Miss(own, NONE, NONE);
            continue;
        }
        let set_index = set_index_of(group, own);
        if set_index == NONE { continue; }
        let is_first = p.is_repeat == 0u;
        let uses = select(0u, runs[run + 1u].start - runs[run].start, is_first);
        let found = find_row(group, own, set_index);
        runs[run].slot = found.slot;
        if found.slot == NONE {
            misses[run] = Miss(own, NONE, number * MOVE_KINDS + COPY);
            let count = select(min(estimate(set_index, own) + uses, COUNT_MASK), COUNT_MASK, p.lru != 0u);
            if group.ways > 0u && is_first { place_bid(set_index, (count << BID_SHIFT) | bidder(run)); }
            continue;
        }
        let lacking = select(found.state & WEIGHTS_ONLY, 0u, p.weights_only != 0u);
        let pinned = found.state + PIN + min(uses, COUNT_MASK - (found.state & COUNT_MASK)) - lacking;
        misses[run] = Miss(own, NONE, select(NONE, number * MOVE_KINDS + STATE_ONLY, lacking != 0u));
        if found.way == NONE {
            overflow[found.entry].state = pinned;
            continue;
        }
        sets[set_index].state[found.way] = pinned;
        if p.lru != 0u && is_first { sets[set_index].sketch[found.way] = p.number; }
    }
}

// The state word of a row that has just been given a slot, but for its count.
fn new_state(has_swapped: bool) -> u32 {
    return PIN | VALID | (p.weights_only * WEIGHTS_ONLY) | select(0u, DISPLACED, has_swapped);
}

// Gives the bidder the coldest way that is free, unless that way's row has been used more often than the bidder.
fn serve_bid(number: u32, set_index: u32, bid: u32) {
    let group = groups[number];
    let run = bidder(bid);
    let count = bid >> BID_SHIFT;
    let own = misses[run].place;
    var coldest = NONE;
    var lowest = NONE;
    for (var way = 0u; way < WAYS && slot_of(group, set_index, way) < group.ways; way++) {
        let state = sets[set_index].state[way];
        var heat = state & (VALID | COUNT_MASK);
        if p.lru != 0u && heat != 0u { heat = ~(p.number - sets[set_index].sketch[way]); }
        if is_free(state) && heat < lowest {
            coldest = way;
            lowest = heat;
        }
    }
    if p.lru != 0u {
        if coldest == NONE { return; }
        sets[set_index].sketch[coldest] = p.number;
    } else {
        watch(number, set_index, own, count);
        if lowest > (VALID | count) {
            remember(set_index, own, count);
            return;
        }
    }
    let state = sets[set_index].state[coldest];
    let slot = slot_of(group, set_index, coldest);
    if (state & VALID) != 0u {
        let victim = place_in(set_index, coldest);
        if p.lru == 0u { remember(set_index, victim, state & COUNT_MASK); }
        note(group, victim, EVICTED);
        if (state & DIRTY) != 0u { note(group, victim, WRITTEN_BACK); }
        if swaps(group, state) {
            misses[run].partner = victim.x;
        } else if must_go_home(state) {
            list_victim(number, victim, slot);
        }
    }
    sets[set_index].low[coldest] = own.x;
    sets[set_index].high[coldest] = own.y;
    sets[set_index].state[coldest] = new_state(swaps(group, state)) | count;
    runs[run].slot = slot;
}

@compute @workgroup_size(BLOCK)
fn admit(thread: Thread) {
    for (var run = thread.number.x; run < tally.far.runs; run += thread_count(thread.blocks)) {
        let tag = misses[run].tag;
        if tag % MOVE_KINDS != COPY { continue; }
        let number = tag / MOVE_KINDS;
        let set_index = set_index_of(groups[number], misses[run].place);
        if set_index == NONE { continue; }
        let best = atomicLoad(&sets[set_index].bids[0]);
        if best == 0u || bidder(best) != run { continue; }
        forget_if_due(set_index, tally.groups[number].era);
        for (var rank = 0u; rank < WAYS; rank++) {
            let bid = atomicExchange(&sets[set_index].bids[rank], 0u);
            if bid == 0u { break; }
            serve_bid(number, set_index, bid);
        }
        age_if_due(set_index);
    }
}

@compute @workgroup_size(BLOCK)
fn sweep(thread: Thread) {
    for (var chain = thread.number.x; chain < p.chain_count; chain += thread_count(thread.blocks)) {
        atomicStore(&chains[chain], 0u);
    }
    for (var entry = thread.number.x; entry < used_entries(); entry += thread_count(thread.blocks)) {
        let held = overflow[entry];
        if !is_free(held.state) { continue; }
        let is_near = entry < p.near_entries;
        let number = group_of(select(held.row, wide(entry), is_near), select(BY_ROW, BY_NEAR_ENTRY, is_near));
        let group = groups[number];
        let own = wide_sub(held.row, group.first_row);
        let waits = is_near && swaps(group, held.state);
        if (held.state & DIRTY) != 0u { note(group, own, WRITTEN_BACK); }
        if must_go_home(held.state) && !waits { list_victim(number, own, slot_of_entry(group, entry)); }
        // An entry that is DISPLACED and not VALID holds a victim that is waiting for a miss to swap with.
        overflow[entry].state = select(0u, DISPLACED, waits);
        if waits {
            free[group.first_entry + atomicAdd(&tally.groups[number].free_to_swap, 1u)] = entry;
        } else if is_near {
            free[group.first_entry + group.near_entries - 1u - atomicAdd(&tally.groups[number].free_empty, 1u)] = entry;
        } else {
            free[p.near_entries + atomicAdd(&tally.far.free, 1u)] = entry;
        }
    }
}

// The entry for a group's miss with this ticket: one whose victim it swaps with, else another near one, else a free far
// one, else one that was never used. The last kind may be past the area's end.
fn take_entry(number: u32, ticket: u32) -> u32 {
    let first = groups[number].first_entry;
    let to_swap = atomicLoad(&tally.groups[number].free_to_swap);
    if ticket < to_swap { return free[first + ticket]; }
    if ticket - to_swap < atomicLoad(&tally.groups[number].free_empty) {
        return free[first + groups[number].near_entries - 1u - (ticket - to_swap)];
    }
    let far = atomicAdd(&tally.far.placed, 1u);
    let free_far = atomicLoad(&tally.far.free);
    if far < free_far { return free[p.near_entries + far]; }
    return p.near_entries + tally.far.high_water + far - free_far;
}

@compute @workgroup_size(BLOCK)
fn place(thread: Thread) {
    for (var run = thread.number.x; run < tally.far.runs; run += thread_count(thread.blocks)) {
        let miss = misses[run];
        if miss.tag == NONE { continue; }
        let number = miss.tag / MOVE_KINDS;
        let group = groups[number];
        let overflows = runs[run].slot == NONE;
        atomicAdd(&tally.groups[number].missed, 1u);
        let which = select(select(ADMITTED, OVERFLOWED, overflows) + p.weights_only, COMPLETED, miss.tag % MOVE_KINDS == STATE_ONLY);
        if p.is_repeat == 0u { note(group, miss.place, which); }
        if !overflows { continue; }
        let ticket = atomicAdd(&tally.groups[number].placed, 1u);
        let entry = take_entry(number, ticket);
        if entry >= p.overflow_entries {
            note_overrun(OVERFLOW_AREA_FULL);
            misses[run].tag = NONE;
            continue;
        }
        let has_swapped = ticket < atomicLoad(&tally.groups[number].free_to_swap);
        if has_swapped { misses[run].partner = overflow[entry].row.x - group.first_row.x; }
        overflow[entry] = Overflow(runs[run].row, new_state(has_swapped), 0u);
        runs[run].slot = slot_of_entry(group, entry);
    }
}

@compute @workgroup_size(BLOCK)
fn index_overflow(thread: Thread) {
    let end = min(used_entries() + new_entries(), p.overflow_entries);
    for (var entry = thread.number.x; entry < end; entry += thread_count(thread.blocks)) {
        let held = overflow[entry];
        if (held.state & VALID) != 0u { overflow[entry].next = atomicExchange(&chains[chain_of(held.row)], entry + 1u); }
        if held.state != DISPLACED { continue; }
        let number = group_of(held.row, BY_ROW);
        list_victim(number, wide_sub(held.row, groups[number].first_row), slot_of_entry(groups[number], entry));
        overflow[entry].state = 0u;
    }
}

fn bucket_of(tag: u32, place: Place) -> u32 {
    let bits = groups[tag / MOVE_KINDS].bucket_bits;
    let shifted = select((place.x >> (bits % 32u)) | ((place.y << 1u) << (31u - bits % 32u)), place.y >> (bits % 32u), bits >= 32u);
    return groups[tag / MOVE_KINDS].first_bucket + shifted;
}

// No row is in two moves, so no two threads touch one word of the map.
@compute @workgroup_size(BLOCK)
fn route_moves(thread: Thread) {
    for (var run = thread.number.x; run < tally.far.runs; run += thread_count(thread.blocks)) {
        let miss = misses[run];
        if miss.tag == NONE { continue; }
        let group = groups[miss.tag / MOVE_KINDS];
        let place = present_place(group, miss.place);
        if miss.partner != NONE {
            map[group.map_start + miss.place.x] = miss.place.x ^ present_place(group, wide(miss.partner)).x;
            map[group.map_start + miss.partner] = miss.partner ^ place.x;
        }
        misses[run] = Miss(place, miss.partner, miss.tag + select(SWAP, 0u, miss.partner == NONE));
        atomicAdd(&miss_ends[bucket_of(miss.tag, place)], 1u);
    }
    for (var position = thread.number.x; position < victim_count(); position += thread_count(thread.blocks)) {
        let victim = loose_victims.moves[position];
        let place = present_place(groups[victim.tag / MOVE_KINDS], victim.place);
        loose_victims.moves[position].place = place;
        atomicAdd(&victim_ends[bucket_of(victim.tag, place)], 1u);
    }
}

@compute @workgroup_size(BLOCK)
fn sort_misses(thread: Thread) {
    for (var run = thread.number.x; run < tally.far.runs; run += thread_count(thread.blocks)) {
        let miss = misses[run];
        if miss.tag == NONE { continue; }
        let position = atomicAdd(&miss_ends[bucket_of(miss.tag, miss.place)], 1u);
        if position < p.most_misses { fetches.moves[position] = Move(miss.place, runs[run].slot, miss.tag); }
    }
}

@compute @workgroup_size(BLOCK)
fn sort_victims(thread: Thread) {
    for (var position = thread.number.x; position < victim_count(); position += thread_count(thread.blocks)) {
        let victim = loose_victims.moves[position];
        victims.moves[atomicAdd(&victim_ends[bucket_of(victim.tag, victim.place)], 1u)] = victim;
    }
}

fn first_run_of(table: u32) -> u32 {
    var first = 0u;
    var end = tally.far.runs;
    if table == p.table_count { return end; }
    while first < end {
        let middle = (first + end) / 2u;
        if wide_below(runs[middle].row, tables[table].first_row) { first = middle + 1u; } else { end = middle; }
    }
    return first;
}

@compute @workgroup_size(BLOCK)
fn end_lists(thread: Thread) {
    if thread.number.x == 0u {
        if p.near_entries + tally.far.high_water > p.overflow_entries { note_overrun(OVERFLOW_AREA_FULL); }
        tally.far.high_water += new_entries();
        if p.has_batch != 0u && atomicLoad(&fetches.count) > p.most_misses {
            atomicStore(&fetches.count, p.most_misses);
            note_overrun(MISSES_FULL);
        }
        let overrun = atomicLoad(&tally.far.overrun);
        if overrun != SOUND { fault.kind = overrun; }
        // Later kernels stay in bounds by a verdict of BAD_OFFSET, so an earlier refusal must stand.
        if p.has_batch != 0u && overrun != SOUND && verdict.kind == SOUND { verdict.kind = overrun; }
    }
    if p.has_batch == 0u || p.is_repeat != 0u { return; }
    for (var group = thread.number.x; group < p.group_count; group += thread_count(thread.blocks)) {
        if groups[group].sets > 0u { weigh_plan(group, group_runs[group + 1u] - group_runs[group]); }
    }
    for (var table = thread.number.x; table < p.table_count; table += thread_count(thread.blocks)) {
        add_count(table, REQUESTED, first_run_of(table + 1u) - first_run_of(table));
    }
}

// Lists a wanted row, and returns its state word, marked clean.
fn collect(number: u32, own: Place, slot: Slot, state: u32) -> u32 {
    if (state & p.wanted & DIRTY) != 0u { note(groups[number], own, WRITTEN_BACK); }
    list_victim(number, own, slot);
    return state & ~(DIRTY | DISPLACED);
}

@compute @workgroup_size(BLOCK)
fn collect_dirty(thread: Thread) {
    for (var item = p.first_way + thread.number.x; item < p.end_way; item += thread_count(thread.blocks)) {
        let set_index = item / WAYS;
        let way = item % WAYS;
        let state = sets[set_index].state[way];
        if (state & p.wanted) == 0u { continue; }
        let number = group_of(wide(p.first_set + set_index), BY_SET);
        sets[set_index].state[way] = collect(number, place_in(set_index, way), slot_of(groups[number], set_index, way), state);
    }
    for (var entry = p.first_entry + thread.number.x; entry < p.end_entry; entry += thread_count(thread.blocks)) {
        let held = overflow[entry];
        if (held.state & p.wanted) == 0u { continue; }
        let number = group_of(held.row, BY_ROW);
        let own = wide_sub(held.row, groups[number].first_row);
        overflow[entry].state = collect(number, own, slot_of_entry(groups[number], entry), held.state);
    }
}

@compute @workgroup_size(BLOCK)
fn release(thread: Thread) {
    let dirty = select(0u, DIRTY, p.trained != 0u && verdict.kind == SOUND);
    for (var number = thread.number.x; number < group_runs[p.group_count]; number += thread_count(thread.blocks)) {
        let run = runs[number];
        let group = groups[group_of(run.row, BY_ROW)];
        if run.slot < group.ways {
            let set_index = in_page(group, run.slot % group.sets);
            let way = run.slot / group.sets;
            if set_index != NONE { sets[set_index].state[way] = (sets[set_index].state[way] - PIN) | dirty; }
        } else if group.sets > 0u && p.first_set == 0u {
            let entry = find_entry(run.row);
            if entry == NONE { note_overrun(OVERFLOW_AREA_FULL); } else { overflow[entry].state = (overflow[entry].state - PIN) | dirty; }
        }
    }
}

@compute @workgroup_size(BLOCK)
fn find_rows(thread: Thread) {
    let group = groups[p.group];
    for (var position = thread.number.x; position < atomicLoad(&fetches.count); position += thread_count(thread.blocks)) {
        let own = fetches.moves[position].place;
        let set_index = set_index_of(group, own);
        if set_index == NONE { continue; }
        let found = find_row(group, own, set_index);
        fetches.moves[position].slot = select(found.slot, NONE, p.weights_only == 0u && (found.state & WEIGHTS_ONLY) != 0u);
    }
}

@compute @workgroup_size(BLOCK)
fn find_places(thread: Thread) {
    for (var position = thread.number.x; position < atomicLoad(&fetches.count); position += thread_count(thread.blocks)) {
        fetches.moves[position].place = present_place(groups[p.group], fetches.moves[position].place);
    }
}

@compute @workgroup_size(BLOCK)
fn find_positions(thread: Thread) {
    for (var position = thread.number.x; position < p.id_count; position += thread_count(thread.blocks)) {
        let row = position_rows[position];
        let group = groups[group_of(row, BY_ROW)];
        let is_cached = group.sets > 0u && wide_below(row, p.end_row);
        if p.note_stride > 0u && position % max(p.note_stride, 1u) == 0u {
            notes[p.first_note + position / p.note_stride] = select(p.end_row, row, is_cached);
        }
        if !is_cached { continue; }
        let own = wide_sub(row, group.first_row);
        let set_index = set_index_of(group, own);
        if set_index == NONE { continue; }
        let slot = find_row(group, own, set_index).slot;
        position_slots[position] = select(slot, group.end_slot + present_place(group, own).x, slot == NONE);
    }
}
