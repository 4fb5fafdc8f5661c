// The cache's directory: how cache.cu finds a row's slot and its place, and the counts by which a set chooses its rows.
// hotrow-backend's kernel/cache.rs gives the design, and its records.rs explains the constants.
#pragma once
#include "common.h"

// Notes that a capacity was passed, unless an earlier overrun, which may have caused this one, has been noted. The note
// stays for good, since a row may have been lost.
DEVICE void note_overrun(const CacheParams& p, u32 kind) { atomicCAS(&p.tally->overrun, SOUND, kind); }

DEVICE GroupTally& tally_of(const CacheParams& p, u32 group) { return reinterpret_cast<GroupTally*>(p.tally + 1)[group]; }

DEVICE u32 group_of_row(const CacheParams& p, Row row) {
  return partition_point(1, p.group_count, [&](u32 group) { return p.groups[group].first_row <= row; }) - 1;
}

DEVICE u32 group_of_set(const CacheParams& p, u32 set) {
  return partition_point(1, p.group_count, [&](u32 group) { return p.groups[group].first_set <= set; }) - 1;
}

DEVICE u32 group_of_near_entry(const CacheParams& p, u32 entry) {
  return partition_point(1, p.group_count, [&](u32 group) { return p.groups[group].first_entry <= entry; }) - 1;
}

DEVICE u32 table_of(const CacheParams& p, const CacheGroup& group, Row row) {
  return partition_point(group.first_table + 1, group.end_table, [&](u32 table) { return p.tables[table].first_row <= row; }) - 1;
}

// Adds one to a count of the table that has the row at its own `place`.
DEVICE void note(const CacheParams& p, const CacheGroup& group, Place place, u32 which) {
  atomicAdd(&p.tables[table_of(p, group, group.first_row + place)].counts[which], 1ull);
}

// Adds one to a count of `table`, unless `which` is NONE. Every thread of the block must call it. Atomics on one address
// take turns, so the block first sums the counts of the tables from its first thread's `first_table` on.
DEVICE void note_together(const CacheParams& p, u32 first_table, u32 table, u32 which) {
  __shared__ u32 sums[BLOCK], first;
  sums[threadIdx.x] = 0;
  if (threadIdx.x == 0) first = first_table;
  __syncthreads();
  first_table = first;
  if (which != NONE && table - first_table < BLOCK / TABLE_COUNTS) atomicAdd(&sums[(table - first_table) * TABLE_COUNTS + which], 1u);
  else if (which != NONE) atomicAdd(&p.tables[table].counts[which], 1ull);
  __syncthreads();
  u64 sum = sums[threadIdx.x];
  if (sum > 0) atomicAdd(&p.tables[first_table + threadIdx.x / TABLE_COUNTS].counts[threadIdx.x % TABLE_COUNTS], sum);
}

DEVICE u32 hash_of(u64 number) { return mix(u32(number) ^ mix(u32(number >> 32))); }

// The row's set among its group's.
DEVICE u32 set_of(const CacheGroup& group, Place place) {
  u32 low = u32(place), turn = mix(low / group.sets ^ mix(u32(place >> 32)));
  return (low % group.sets + turn % group.sets) % group.sets;
}

// Whether this plan may take the slot that has this state word.
DEVICE bool is_free(const CacheParams& p, u32 state) { return state < PIN && !(p.is_forward_only && state & DIRTY); }

DEVICE Place place_in(const Set& set, u32 way) { return u64(set.high[way]) << 32 | set.low[way]; }

// The way that holds the row, or NONE.
DEVICE u32 find_way(const Set& set, Place place) {
  u32 low = u32(place), matches = 0;
#pragma unroll
  for (u32 way = 0; way < WAYS; way += 4) {
    uint4 lows = *reinterpret_cast<const uint4*>(set.low + way);
    matches |= ((lows.x == low) | (lows.y == low) << 1 | (lows.z == low) << 2 | (lows.w == low) << 3) << way;
  }
  for (u32 way = 0; matches >> way != 0; way++)
    if (matches >> way & 1 && set.high[way] == place >> 32 && set.state[way] & VALID) return way;
  return NONE;
}

DEVICE u32& chain_of(const CacheParams& p, Row row) { return p.chains[hash_of(row) & (p.chain_count - 1)]; }

// The overflow entry that holds the row, or NONE.
DEVICE u32 find_entry(const CacheParams& p, Row row) {
  u32 link = chain_of(p, row);
  while (link != 0 && p.overflow[link - 1].row != row) link = p.overflow[link - 1].next;
  return link - 1;
}

// Where the row whose own place is `own` now lies at home.
DEVICE Place present_place(const CacheParams& p, const CacheGroup& group, Place own) {
  return group.map_start == NONE ? own : own ^ p.map[group.map_start + u32(own)];
}

// Whether the row of an overflow entry is used where it lies at home.
DEVICE bool stays_home(const CacheParams& p, const CacheGroup& group, u32 entry) {
  return group.spills_home && entry >= p.near_entries;
}

DEVICE Slot slot_of_entry(const CacheParams& p, const CacheGroup& group, u32 entry, Place own) {
  if (entry < p.near_entries) return group.ways + entry - group.first_entry;
  return group.ways + group.near_entries + (group.spills_home ? u32(present_place(p, group, own)) : entry - p.near_entries);
}

// Where a row is in the cache. With no `state`, it is not there.
struct Found {
  u32* state;
  Slot slot;
  u32 way;
  bool stays_home;
};

DEVICE Found find_row(const CacheParams& p, const CacheGroup& group, Place own, u32 set_number) {
  Set& set = p.sets[group.first_set + set_number];
  u32 way = find_way(set, own);
  if (way != NONE) return {&set.state[way], way * group.sets + set_number, way, false};
  u32 entry = find_entry(p, group.first_row + own);
  if (entry == NONE) return {nullptr, NONE, NONE, false};
  return {&p.overflow[entry].state, slot_of_entry(p, group, entry, own), NONE, stays_home(p, group, entry)};
}

// The counter that hash number `which` gives the row in its set's sketch.
DEVICE u32 sketch_counter(u64 place, u32 which) { return (hash_of(place) >> (10 * which) & 1023) * (8 * SKETCH_WORDS) >> 10; }

DEVICE u32 sketch_count(const Set& set, u32 counter) { return set.sketch[counter / 8] >> (counter % 8 * 4) & COUNT_MASK; }

// How often a row that has no way has been used: the least of its counters.
DEVICE u32 estimate(const Set& set, u64 place) {
  u32 count = COUNT_MASK;
  for (u32 which = 0; which < SKETCH_HASHES; which++) count = min(count, sketch_count(set, sketch_counter(place, which)));
  return count;
}

// Raises the counters of a row that is refused or evicted to at least its count.
DEVICE void remember(Set& set, u64 place, u32 count) {
  for (u32 which = 0; which < SKETCH_HASHES; which++) {
    u32 counter = sketch_counter(place, which), known = sketch_count(set, counter);
    if (known < count) set.sketch[counter / 8] += (count - known) << (counter % 8 * 4);
  }
}

// Counts a bid, and looks for bidders that come back, which show that the set's counts are stale. A hot bidder that was
// also the set's last hot one makes the set age at once, and counts towards the end of the era.
DEVICE void watch(Set& set, GroupTally& tally, u64 place, u32 count) {
  if (set.watched == hash_of(place)) set.clock |= CAME_BACK;
  if (set.clock % WATCH_FOR == 0) set.watched = hash_of(place);
  set.clock++;
  if (count < HOT_COUNT) return;
  u32 tag = ~hash_of(place) & HOT_TAG;
  if ((set.clock & HOT_TAG) == tag) atomicAdd(&tally.returns, 1u);
  set.clock = tag | ((set.clock & HOT_TAG) == tag ? (set.clock & ERA) | CAME_BACK | AGE_AFTER : set.clock & ~HOT_TAG);
}

// After AGE_AFTER bids, halves the set's sketch, and its ways' counts too if a bidder has come back.
DEVICE void age_if_due(Set& set) {
  if ((set.clock & ~(CAME_BACK | HOT_TAG | ERA)) < AGE_AFTER) return;
  for (u32 word = 0; word < SKETCH_WORDS; word++) set.sketch[word] = set.sketch[word] >> 1 & 0x77777777u;
  for (u32 way = 0; way < WAYS && set.clock & CAME_BACK; way++)
    set.state[way] = (set.state[way] & ~COUNT_MASK) | (set.state[way] & COUNT_MASK) >> 1;
  set.clock &= ERA;
}

// Zeroes the set's sketch and its ways' counts if they date from an earlier era, when other rows were popular.
DEVICE void forget_if_due(Set& set, u32 era) {
  if ((set.clock & ERA) == era) return;
  for (u32 word = 0; word < SKETCH_WORDS; word++) set.sketch[word] = 0;
  for (u32 way = 0; way < WAYS; way++) set.state[way] &= ~COUNT_MASK;
  set.clock = era;
}

// Updates the hit rates with this plan's, and ends the era if popularity has shifted.
DEVICE void weigh_plan(GroupTally& tally, u32 sets, u32 runs) {
  u32 misses = tally.missed;
  // Dividing by `cut` and capping the returns keep every product within 32 bits.
  u32 cut = runs / ALL_HIT + 1, evidence = tally.evidence + MISSES_A_RETURN * min(tally.returns, 1u << 24);
  if (runs == 0) return;
  tally.returns = 0;
  tally.recent_rate = (7 * tally.recent_rate + (runs - misses) / cut * ALL_HIT / (runs / cut)) / 8;
  tally.evidence = evidence - min(evidence, misses);
  if (4 * tally.recent_rate >= 3 * tally.usual_rate) {
    tally.usual_rate = (63 * tally.usual_rate + tally.recent_rate) / 64, tally.evidence = 0;
  } else if (tally.evidence > sets + LEAST_EVIDENCE) {
    tally.usual_rate = tally.recent_rate, tally.evidence = 0, tally.era = (tally.era + ERA_STEP) & ERA;
  }
}
