// The device cache's kernels. The cache is set-associative, and its policy is close to TinyLFU. A missed row *bids* for
// a way of its set with its estimated count of uses, and one that gets no way takes an entry of the *overflow area*
// while it is pinned. hotrow-backend's kernel/cache.rs gives the design and its reasons.
//
// A plan is these launches in order, for all groups at once. They read and write the directory, the runs' slots, and
// the lists of misses and of victims (rows that lose their slot, and that their home lacks).
//
// begin_lists: one thread per bucket and per group. Empties both lists, and zeroes the plan's counts.
// probe: one thread per run. Pins a hit, and notes if it lacks its optimizer state. Notes a miss, and bids for a way.
// admit: one thread per run. The thread whose miss has a set's best bid serves all of that set's bids.
// sweep: one thread per overflow entry. Frees the entries that have no pins, and lists the victims that cannot swap. A
//   forward-only plan keeps the dirty ones. Empties the hash index.
// place: one thread per run. Gives a miss an overflow entry if it has no way.
// index_overflow: one thread per overflow entry. Chains the entries in use into the hash index, and lists the victims
//   that no miss has swapped with.
// route_moves: one thread per run and per victim. Finds each move's place, changes the map for each swap, and counts
//   the moves of each bucket. `scan_counts` then turns the counts into starts.
// sort_moves: one thread per run and per victim. Writes each move to its bucket, which leaves the bucket's end.
// end_lists: one thread per table and per group. Counts the table's runs, and looks for a shift in the group's
//   popularity. The first thread refuses the batch if the cache has ever passed a capacity.
//
// collect_dirty: one thread per set and per overflow entry. Lists the wanted rows as victims, and marks them clean. It
//   runs between `begin_lists` and `route_moves`, with no batch.
// release: one thread per run. Unpins the run's row, and marks it dirty if its batch was trained on.
// find_rows: one thread per listed row. Writes the row's slot, or NONE, or its present place.
#include "directory.h"

// The overflow entries that earlier plans may have used.
DEVICE u32 used_entries(const CacheParams& p) { return min(p.near_entries + p.tally->high_water, p.overflow_entries); }

// How many far entries this plan has taken that were never used before.
DEVICE u32 new_entries(const CacheParams& p) { return p.tally->placed - min(p.tally->placed, p.tally->free); }

// Adds one to `counter` if the thread `takes` a ticket, and returns what it was. Every thread of the block must call
// it. Most have the same counter, and add to it together, since atomics on one address take turns.
DEVICE u32 take_ticket(u32* counter, bool takes) {
  __shared__ u32 *common, first;
  if (threadIdx.x == 0) common = counter;
  __syncthreads();
  bool joins = takes && counter == common;
  u32 total, earlier = block_scan(u32(joins), total);
  if (threadIdx.x == 0 && total > 0) first = atomicAdd(counter, total);
  __syncthreads();
  return joins ? first + earlier : takes ? atomicAdd(counter, 1u) : NONE;
}

// Shares the items up to `end` among all threads, which stay together in each block. So an item may be past `end`.
#define FOR_EACH_IN_STEP(item, end) for (u32 item = thread_number(); item - threadIdx.x < (end); item += thread_count())

DEVICE void list_victim(const CacheParams& p, u32 group, Place own, Slot slot) {
  u32 position = atomicAdd(&p.loose_victims->count, 1u);
  if (position < p.most_victims) moves_in(p.loose_victims)[position] = {own, slot, group * MOVE_KINDS + COPY};
  else note_overrun(p, VICTIMS_FULL);
}

DEVICE u32 victim_count(const CacheParams& p) { return min(p.loose_victims->count, p.most_victims); }

// Whether a row that loses its slot with this state word is to swap with the miss that takes the slot.
DEVICE bool swaps(const CacheParams& p, const CacheGroup& group, u32 state) {
  return state & (DIRTY | DISPLACED) && group.map_start != NONE && !p.is_forward_only;
}

KERNEL(begin_lists, CacheParams) {
  FOR_EACH(bucket, 0, p.buckets) {
    p.victim_ends[bucket] = 0;
    if (p.runs) p.miss_ends[bucket] = 0;
  }
  FOR_EACH(group, 0, p.group_count) {
    GroupTally& tally = tally_of(p, group);
    tally.placed = tally.free_to_swap = tally.free_empty = tally.missed = 0;
  }
  if (thread_number() != 0) return;
  p.loose_victims->count = p.victims->count = p.tally->placed = p.tally->free = 0;
  p.tally->runs = p.runs ? p.group_runs[p.group_count] : 0;
}

// Inserts a bid among a set's best. Each rank keeps the larger bid and passes the smaller on, so the best bids end in
// falling order however threads interleave.
DEVICE void place_bid(Set& set, u32 bid) {
  if (bid < *static_cast<volatile u32*>(&set.bids[WAYS - 1])) return;
  for (u32 rank = 0; rank < WAYS && bid != 0; rank++) bid = min(bid, atomicMax(&set.bids[rank], bid));
}

// The run that made a bid. It also turns a run into a bid's low bits, since it is its own inverse.
DEVICE u32 bidder(u32 bid) { return ~bid & ((1u << BID_SHIFT) - 1); }

KERNEL(probe, CacheParams) {
  FOR_EACH(run, 0, p.tally->runs) {
    u32 number = group_of_row(p, p.runs[run].row), kind = NONE;
    const CacheGroup group = p.groups[number];
    Place own = p.runs[run].row - group.first_row;
    if (group.sets > 0) {
      u32 uses = p.is_repeat ? 0 : p.runs[run + 1].start - p.runs[run].start, set_number = set_of(group, own);
      Set& set = p.sets[group.first_set + set_number];
      Found found = find_row(p, group, own, set_number);
      p.runs[run].slot = found.slot;
      if (found.state) {
        u32 state = *found.state, lacking = p.weights_only ? 0 : state & WEIGHTS_ONLY;
        *found.state = state + PIN + min(uses, COUNT_MASK - (state & COUNT_MASK)) - lacking;
        if (lacking) kind = STATE_ONLY;
        if (p.lru && found.way != NONE && !p.is_repeat) set.sketch[found.way] = p.number;
      } else {
        kind = COPY;
        u32 count = p.lru ? COUNT_MASK : min(estimate(set, own) + uses, COUNT_MASK);
        if (group.ways > 0 && !p.is_repeat) place_bid(set, count << BID_SHIFT | bidder(run));
      }
    }
    p.misses[run] = {own, NONE, kind == NONE ? NONE : number * MOVE_KINDS + kind};
  }
}

// The state word of a row that has just been given a slot, but for its count.
DEVICE u32 new_state(const CacheParams& p, bool has_swapped) {
  return PIN | VALID | (p.weights_only ? WEIGHTS_ONLY : 0) | (has_swapped ? DISPLACED : 0);
}

// Gives the bidder the coldest way that is free, unless that way's row has been used more often than the bidder.
DEVICE void serve_bid(const CacheParams& p, u32 number, u32 set_number, u32 bid) {
  const CacheGroup& group = p.groups[number];
  Set& set = p.sets[group.first_set + set_number];
  u32 run = bidder(bid), count = bid >> BID_SHIFT, coldest = NONE, lowest = NONE, sets = group.sets, ways = group.ways;
  Place own = p.misses[run].place;
  for (u32 way = 0, slot = set_number; way < WAYS && slot < ways; way++, slot += sets) {
    u32 state = set.state[way], heat = state & (VALID | COUNT_MASK);
    if (p.lru && state & VALID) heat = ~(p.number - set.sketch[way]);
    if (is_free(p, state) && heat < lowest) coldest = way, lowest = heat;
  }
  if (p.lru) {
    if (coldest == NONE) return;
    set.sketch[coldest] = p.number;
  } else {
    watch(set, tally_of(p, number), own, count);
    if (lowest > (VALID | count)) return remember(set, own, count);
  }
  u32 slot = coldest * sets + set_number, state = set.state[coldest];
  if (state & VALID) {
    Place victim = place_in(set, coldest);
    if (!p.lru) remember(set, victim, state & COUNT_MASK);
    note(p, group, victim, EVICTED);
    if (state & DIRTY) note(p, group, victim, WRITTEN_BACK);
    if (swaps(p, group, state)) p.misses[run].partner = u32(victim);
    else if (state & (DIRTY | DISPLACED)) list_victim(p, number, victim, slot);
  }
  set.low[coldest] = u32(own);
  set.high[coldest] = u32(own >> 32);
  set.state[coldest] = new_state(p, swaps(p, group, state)) | count;
  p.runs[run].slot = slot;
}

KERNEL(admit, CacheParams) {
  FOR_EACH(run, 0, p.tally->runs) {
    u32 tag = p.misses[run].tag, number = tag / MOVE_KINDS;
    if (tag % MOVE_KINDS != COPY) continue;
    u32 set_number = set_of(p.groups[number], p.misses[run].place);
    Set& set = p.sets[p.groups[number].first_set + set_number];
    u32 best = *static_cast<volatile u32*>(set.bids);
    if (best == 0 || bidder(best) != run) continue;
    forget_if_due(set, tally_of(p, number).era);
    for (u32 rank = 0; rank < WAYS && set.bids[rank] != 0; rank++) {
      serve_bid(p, number, set_number, set.bids[rank]);
      set.bids[rank] = 0;
    }
    age_if_due(set);
  }
}

KERNEL(sweep, CacheParams) {
  FOR_EACH(chain, 0, p.chain_count) p.chains[chain] = 0;
  u32 end = used_entries(p);
  FOR_EACH_IN_STEP(entry, end) {
    Overflow held = entry < end ? p.overflow[entry] : Overflow{};
    bool is_near = entry < p.near_entries, frees = entry < end && is_free(p, held.state), waits = false;
    u32 number = is_near ? group_of_near_entry(p, entry) : group_of_row(p, held.row);
    const CacheGroup& group = p.groups[number];
    if (frees && held.state != 0) {
      Place own = held.row - group.first_row;
      bool must_go = held.state & (DIRTY | DISPLACED) && !stays_home(p, group, entry);
      waits = is_near && swaps(p, group, held.state);
      if (must_go && !waits) list_victim(p, number, own, slot_of_entry(p, group, entry, own));
      // An entry that is DISPLACED and not VALID holds a victim that is waiting for a miss to swap with.
      p.overflow[entry].state = waits ? DISPLACED : 0;
    }
    bool counts = frees && held.state & DIRTY;
    note_together(p, group.first_table, counts ? table_of(p, group, held.row) : 0, counts ? WRITTEN_BACK : NONE);
    GroupTally& tally = tally_of(p, number);
    u32 to_swap = take_ticket(&tally.free_to_swap, waits);
    u32 empty = take_ticket(is_near ? &tally.free_empty : &p.tally->free, frees && !waits);
    if (waits) p.free[group.first_entry + to_swap] = entry;
    else if (frees) p.free[is_near ? group.first_entry + group.near_entries - 1 - empty : p.near_entries + empty] = entry;
  }
}

// The entry for a group's miss with this ticket: one whose victim it swaps with, else another near one, else a free far
// one, else one that was never used. The last kind may be past the area's end.
DEVICE u32 take_entry(const CacheParams& p, const CacheGroup& group, const GroupTally& tally, u32 ticket) {
  if (ticket < tally.free_to_swap) return p.free[group.first_entry + ticket];
  ticket -= tally.free_to_swap;
  if (ticket < tally.free_empty) return p.free[group.first_entry + group.near_entries - 1 - ticket];
  u32 far = atomicAdd(&p.tally->placed, 1u), free = p.tally->free;
  return far < free ? p.free[p.near_entries + far] : p.near_entries + p.tally->high_water + far - free;
}

KERNEL(place, CacheParams) {
  u32 runs = p.tally->runs;
  FOR_EACH_IN_STEP(run, runs) {
    Miss miss = run < runs ? p.misses[run] : Miss{0, NONE, NONE};
    Row row = p.runs[min(run, runs - 1)].row;
    u32 number = group_of_row(p, row);
    const CacheGroup& group = p.groups[number];
    GroupTally& tally = tally_of(p, number);
    bool overflows = miss.tag != NONE && p.runs[run].slot == NONE;
    take_ticket(&tally.missed, miss.tag != NONE);
    u32 ticket = take_ticket(&tally.placed, overflows);
    u32 which = miss.tag % MOVE_KINDS == STATE_ONLY ? COMPLETED : (overflows ? OVERFLOWED : ADMITTED) + p.weights_only;
    u32 table = table_of(p, group, row);
    note_together(p, table, table, miss.tag == NONE || p.is_repeat ? NONE : which);
    if (miss.tag == NONE) continue;
    if (overflows) {
      u32 entry = take_entry(p, group, tally, ticket);
      if (entry >= p.overflow_entries) {
        note_overrun(p, OVERFLOW_AREA_FULL);
        p.misses[run].tag = NONE;
        continue;
      }
      bool has_swapped = ticket < tally.free_to_swap;
      if (has_swapped) p.misses[run].partner = u32(p.overflow[entry].row - group.first_row);
      p.overflow[entry] = {row, new_state(p, has_swapped), 0};
      p.runs[run].slot = slot_of_entry(p, group, entry, miss.place);
    }
    if (group.spills_home && p.runs[run].slot >= group.ways + group.near_entries) p.misses[run].tag = NONE;
  }
}

KERNEL(index_overflow, CacheParams) {
  FOR_EACH(entry, 0, min(used_entries(p) + new_entries(p), p.overflow_entries)) {
    Overflow& held = p.overflow[entry];
    if (held.state & VALID) held.next = atomicExch(&chain_of(p, held.row), u32(entry) + 1);
    if (held.state != DISPLACED) continue;
    u32 number = group_of_row(p, held.row);
    Place own = held.row - p.groups[number].first_row;
    list_victim(p, number, own, slot_of_entry(p, p.groups[number], entry, own));
    held.state = 0;
  }
}

DEVICE u32 bucket_of(const CacheParams& p, u32 tag, Place place) {
  const CacheGroup& group = p.groups[tag / MOVE_KINDS];
  return group.first_bucket + u32(place >> group.bucket_bits);
}

// No row is in two moves, so no two threads touch one word of the map.
KERNEL(route_moves, CacheParams) {
  FOR_EACH(run, 0, p.tally->runs) {
    Miss miss = p.misses[run];
    if (miss.tag == NONE) continue;
    const CacheGroup& group = p.groups[miss.tag / MOVE_KINDS];
    Place place = present_place(p, group, miss.place);
    if (miss.partner != NONE) {
      p.map[group.map_start + u32(miss.place)] = u32(miss.place ^ present_place(p, group, miss.partner));
      p.map[group.map_start + miss.partner] = miss.partner ^ u32(place);
    }
    p.misses[run] = {place, miss.partner, miss.tag + (miss.partner == NONE ? 0 : SWAP)};
    atomicAdd(&p.miss_ends[bucket_of(p, miss.tag, place)], 1u);
  }
  FOR_EACH(position, 0, victim_count(p)) {
    Move& victim = moves_in(p.loose_victims)[position];
    victim.place = present_place(p, p.groups[victim.tag / MOVE_KINDS], victim.place);
    atomicAdd(&p.victim_ends[bucket_of(p, victim.tag, victim.place)], 1u);
  }
}

KERNEL(sort_moves, CacheParams) {
  FOR_EACH(run, 0, p.tally->runs) {
    Miss miss = p.misses[run];
    if (miss.tag == NONE) continue;
    u32 position = atomicAdd(&p.miss_ends[bucket_of(p, miss.tag, miss.place)], 1u);
    if (position < p.most_misses) moves_in(p.fetches)[position] = {miss.place, p.runs[run].slot, miss.tag};
  }
  FOR_EACH(position, 0, victim_count(p)) {
    Move victim = moves_in(p.loose_victims)[position];
    moves_in(p.victims)[atomicAdd(&p.victim_ends[bucket_of(p, victim.tag, victim.place)], 1u)] = victim;
  }
}

DEVICE u32 first_run_of(const CacheParams& p, u32 table) {
  if (table == p.table_count) return p.tally->runs;
  return partition_point(0, p.tally->runs, [&](u32 run) { return p.runs[run].row < p.tables[table].first_row; });
}

KERNEL(end_lists, CacheParams) {
  if (thread_number() == 0) {
    if (p.near_entries + p.tally->high_water > p.overflow_entries) note_overrun(p, OVERFLOW_AREA_FULL);
    p.tally->high_water += new_entries(p);
    if (p.runs && p.fetches->count > p.most_misses) {
      p.fetches->count = p.most_misses;
      note_overrun(p, MISSES_FULL);
    }
    u32 overrun = *static_cast<volatile u32*>(&p.tally->overrun);
    if (overrun != SOUND) p.fault->kind = overrun;
    // Later kernels stay in bounds by a verdict of BAD_OFFSET, so an earlier refusal must stand.
    if (p.runs && overrun != SOUND && p.verdict->kind == SOUND) p.verdict->kind = overrun;
  }
  if (!p.runs || p.is_repeat) return;
  FOR_EACH(group, 0, p.group_count) {
    if (p.groups[group].sets > 0) weigh_plan(tally_of(p, group), p.groups[group].sets, p.group_runs[group + 1] - p.group_runs[group]);
  }
  FOR_EACH(table, 0, p.table_count) p.tables[table].counts[REQUESTED] += first_run_of(p, table + 1) - first_run_of(p, table);
}

// Marks a wanted row clean, and lists it unless its home is its live copy.
DEVICE void collect(const CacheParams& p, u32 number, Place own, Slot slot, bool stays_home, u32& state) {
  if (state & p.wanted & DIRTY) note(p, p.groups[number], own, WRITTEN_BACK);
  state &= ~(DIRTY | DISPLACED);
  if (!stays_home) list_victim(p, number, own, slot);
}

KERNEL(collect_dirty, CacheParams) {
  FOR_EACH(item, u64(p.first_set) * WAYS, u64(p.end_set) * WAYS) {
    u32 set = item / WAYS, way = item % WAYS, &state = p.sets[set].state[way];
    if (!(state & p.wanted)) continue;
    u32 number = group_of_set(p, set);
    collect(p, number, place_in(p.sets[set], way), way * p.groups[number].sets + set - p.groups[number].first_set, false, state);
  }
  FOR_EACH(entry, p.first_entry, p.end_entry) {
    Overflow& held = p.overflow[entry];
    if (!(held.state & p.wanted)) continue;
    u32 number = group_of_row(p, held.row);
    const CacheGroup& group = p.groups[number];
    Place own = held.row - group.first_row;
    collect(p, number, own, slot_of_entry(p, group, entry, own), stays_home(p, group, entry), held.state);
  }
}

KERNEL(release, CacheParams) {
  u32 dirty = p.trained && p.verdict->kind == SOUND ? DIRTY : 0;
  FOR_EACH(number, 0, p.group_runs[p.group_count]) {
    Run run = p.runs[number];
    const CacheGroup& group = p.groups[group_of_row(p, run.row)];
    if (group.sets == 0) continue;
    u32 entry = run.slot < group.ways ? 0 : find_entry(p, run.row);
    if (entry == NONE) {
      note_overrun(p, OVERFLOW_AREA_FULL);
      continue;
    }
    u32& state = run.slot < group.ways ? p.sets[group.first_set + run.slot % group.sets].state[run.slot / group.sets]
                                       : p.overflow[entry].state;
    state = (state - PIN) | dirty;
  }
}

KERNEL(find_rows, CacheParams) {
  const CacheGroup& group = p.groups[p.group];
  FOR_EACH(position, 0, p.fetches->count) {
    Move& move = moves_in(p.fetches)[position];
    if (p.seeks_places) {
      move.place = present_place(p, group, move.place);
      continue;
    }
    Found found = find_row(p, group, move.place, set_of(group, move.place));
    bool serves = found.state && !found.stays_home && (p.weights_only || !(*found.state & WEIGHTS_ONLY));
    move.slot = serves ? found.slot : NONE;
  }
}
