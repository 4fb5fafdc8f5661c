// A plan is these launches in order. They read and write the directory, the runs' slots and the two lists.
//
// index_overflow: a thread an overflow entry. Chains those in use into buckets.
// probe: a thread a run. Pins a hit; lists a miss and bids for a way.
// admit: a thread a miss. The one with a set's best bid serves all of that set's bids.
// sweep: a thread an overflow entry. Frees those with no pins.
// place: a thread a miss. Gives it an overflow entry if it has no way.
//
// The others stand alone: release (a thread a run), collect_dirty (a thread a slot) and find_rows (a thread a move).
#include "directory.h"

DEVICE void list_victim(const CacheParams& p, u64 row, u32 slot) {
  MoveList::moves(p.victims)[atomicAdd(&p.victims->count, 1u)] = {row, slot, 0};
}

KERNEL(index_overflow, CacheParams) {
  if (thread_number() == 0) p.tally->swept = p.tally->high_water;
  FOR_EACH(number, 0, p.tally->high_water) {
    Overflow& entry = p.overflow[number];
    if (entry.state & VALID) entry.next = atomicExch(&p.buckets[hash_of(entry.row) & (p.bucket_count - 1)], u32(number) + 1);
  }
}

// Each cell keeps the larger and passes the smaller on, so the best bids end in order however threads interleave.
DEVICE void place_bid(Set& set, u32 bid) {
  if (bid < *static_cast<volatile u32*>(&set.bids[WAYS - 1])) return;
  for (u32 cell = 0; cell < WAYS && bid != 0; cell++) bid = min(bid, atomicMax(&set.bids[cell], bid));
}

DEVICE u32 bidder(u32 bid) { return ~bid & ((1u << BID_SHIFT) - 1); }

KERNEL(probe, CacheParams) {
  __shared__ u32 first_listed;
  u32 end_run = p.group_runs[p.group + 1];
  for (u32 first = p.group_runs[p.group] + blockIdx.x * BLOCK; first < end_run; first += gridDim.x * BLOCK) {
    u32 run = first + threadIdx.x;
    u64 row = 0;
    bool missed = false;
    if (run < end_run) {
      row = p.runs[run].key - p.first_key;
      u32 uses = p.runs[run + 1].start - p.runs[run].start, set = set_of(p, row), slot = find_slot(p, row, set);
      p.runs[run].slot = slot;
      missed = slot == NONE;
      if (!missed) {
        u32& state = state_of(p, slot);
        state += PIN + min(uses, COUNT_MASK - (state & COUNT_MASK));
      } else if (p.ways > 0) {
        place_bid(p.sets[set], min(estimate(p.sets[set], row) + uses, COUNT_MASK) << BID_SHIFT | bidder(run));
      }
    }
    // A block lists its misses together and in key order, which the fetch rewards.
    u32 total, earlier = block_scan(u32(missed), total);
    if (threadIdx.x == 0) first_listed = atomicAdd(&p.misses->count, total);
    __syncthreads();
    if (missed) MoveList::moves(p.misses)[first_listed + earlier] = {row, NONE, run};
  }
}

DEVICE void serve_bid(const CacheParams& p, u32 set_number, u32 bid) {
  Set& set = p.sets[set_number];
  u32 run = bidder(bid), count = bid >> BID_SHIFT, coldest = NONE, lowest = NONE;
  u64 row = p.runs[run].key - p.first_key;
  for (u32 way = 0; way < WAYS && way * p.set_count + set_number < p.ways; way++) {
    u32 state = set.state[way], heat = state & (VALID | COUNT_MASK);
    if (state < PIN && heat < lowest) coldest = way, lowest = heat;
  }
  if (lowest > (VALID | count)) return remember(set, row, count);
  u32 slot = coldest * p.set_count + set_number, state = set.state[coldest];
  if (state & VALID) {
    remember(set, row_in(set, coldest), state & COUNT_MASK);
    atomicAdd(&p.tally->evicted, 1u);
    if (state & DIRTY) list_victim(p, row_in(set, coldest), slot);
  }
  set.low[coldest] = u32(row);
  set.high[coldest] = u32(row >> 32);
  set.state[coldest] = PIN | VALID | count;
  p.runs[run].slot = slot;
}

KERNEL(admit, CacheParams) {
  FOR_EACH(place, 0, p.misses->count) {
    Move miss = MoveList::moves(p.misses)[place];
    u32 set_number = set_of(p, miss.row);
    Set& set = p.sets[set_number];
    u32 best = *static_cast<volatile u32*>(set.bids);
    if (best == 0 || bidder(best) != miss.run) continue;
    for (u32 cell = 0; cell < WAYS && set.bids[cell] != 0; cell++) {
      serve_bid(p, set_number, set.bids[cell]);
      set.bids[cell] = 0;
      set.clock++;
    }
    if (set.clock >= AGE_AFTER) age(set);
  }
}

KERNEL(sweep, CacheParams) {
  FOR_EACH(number, 0, p.tally->swept) {
    Overflow& entry = p.overflow[number];
    if (entry.state >= PIN) continue;
    if (entry.state & DIRTY) list_victim(p, entry.row, p.ways + number);
    entry.state = 0;
    if (number < p.near_entries) p.free[atomicAdd(&p.tally->free_near, 1u)] = number;
    else p.free[p.near_entries + atomicAdd(&p.tally->free_spill, 1u)] = number;
  }
}

// Free entries in device memory go first, then other free ones, then those never used.
DEVICE u32 take_entry(const CacheParams& p) {
  u32 ticket = atomicAdd(&p.tally->placed, 1u), near = p.tally->free_near, spill = p.tally->free_spill;
  if (ticket < near) return p.free[ticket];
  if (ticket < near + spill) return p.free[p.near_entries + ticket - near];
  return p.tally->swept + ticket - near - spill;
}

KERNEL(place, CacheParams) {
  FOR_EACH(place, 0, p.misses->count) {
    Move& miss = MoveList::moves(p.misses)[place];
    u32& slot = p.runs[miss.run].slot;
    if (slot == NONE) {
      u32 number = take_entry(p);
      p.overflow[number] = {miss.row, PIN | VALID, 0};
      slot = p.ways + number;
    }
    miss.slot = slot;
  }
}

// One thread, after a plan.
KERNEL(tally_plan, CacheParams) {
  if (thread_number() != 0) return;
  Tally& tally = *p.tally;
  tally.high_water += tally.placed - min(tally.placed, tally.free_near + tally.free_spill);
  tally.requests += p.group_runs[p.group + 1] - p.group_runs[p.group];
  tally.misses += p.misses->count;
  tally.admissions += p.misses->count - tally.placed;
  tally.evictions += tally.evicted;
  tally.write_backs += p.victims->count;
}

KERNEL(release, CacheParams) {
  u32 dirty = p.trained && p.verdict->kind == SOUND ? DIRTY : 0;
  FOR_EACH(run, p.group_runs[p.group], p.group_runs[p.group + 1]) {
    u32& state = state_of(p, p.runs[run].slot);
    state = (state - PIN) | dirty;
  }
}

KERNEL(collect_dirty, CacheParams) {
  FOR_EACH(number, p.first_slot, p.end_slot) {
    u32 slot = number, &state = state_of(p, slot);
    if (!(state & DIRTY)) continue;
    state &= ~DIRTY;
    list_victim(p, slot < p.ways ? row_in(p.sets[slot % p.set_count], slot / p.set_count) : p.overflow[slot - p.ways].row, slot);
  }
}

// One thread, after collect_dirty.
KERNEL(tally_dirty, CacheParams) {
  if (thread_number() == 0) p.tally->write_backs += p.victims->count;
}

KERNEL(find_rows, CacheParams) {
  FOR_EACH(place, 0, p.misses->count) {
    Move& move = MoveList::moves(p.misses)[place];
    move.slot = find_slot(p, move.row, set_of(p, move.row));
  }
}
