// Forgets the keys of lowest rank in each table that has too many. hotrow-backend's `EvictKeys` describes the method. Until the
// shortlist runs out, the launches that make it anew return at once.
//
// count_shortlist: one thread per entry. Counts each table's keys that are still within its horizon.
// check_shortlist: one thread per table. Reads and zeroes that count. If it is too low, it empties the shortlist.
// open_cuts: one thread per table. Says how many keys its horizon, or else its eviction, must take in.
// count_ranks: one thread per record, or per entry. Counts the keys that have the digits chosen so far, by their next digit.
// choose_digit: one block per table. Reads and zeroes those counts, and writes the cut's next digit.
// shortlist_keys: one thread per record. Lists it if its key is within its table's horizon.
// evict_keys: one thread per entry. Forgets its key if that is within its table's cut.
#include "key_map.h"

static_assert(BLOCK == 256, "a block has a thread for each value of a digit");

// Byte `digit` of a rank, counted from the highest, lies this far up its half.
DEVICE u32 shift_of(u32 digit) { return 56 - 8 * (digit % 8); }

DEVICE u64 order_of(Key key) { return u64(digest_of(key)) << 32 | key >> 32; }

DEVICE Cut& cut_of(const EvictParams& p, u32 table) { return p.cuts[p.is_eviction * p.table_count + table]; }

DEVICE bool is_within(const EvictParams& p, const KeyRecord& record) {
  if (record.count != ADMITTED_KEY) return false;
  const Cut& cut = cut_of(p, table_of(record));
  return cut.is_set && (record.trained_at < cut.trained_at || (record.trained_at == cut.trained_at && order_of(record.key) <= cut.order));
}

DEVICE u32 excess_of(const EvictParams& p, const KeyTable& table, u32 more) {
  u32 keys = p.map.counters[table.census_counters + KEYS];
  return min(keys, max(keys + more, table.max_keys) - table.max_keys);
}

KERNEL(count_shortlist, EvictParams) {
  __shared__ Tallies tallies;
  start_tallies(tallies);
  FOR_EACH(entry, 0, p.map.counters[p.length_counter]) {
    KeyRecord record = p.map.records[p.shortlist[entry]];
    if (is_within(p, record)) tally(tallies, p.map.counters, p.map.tables[table_of(record)].digit_counters);
  }
  end_tallies(tallies, p.map.counters);
}

KERNEL(check_shortlist, EvictParams) {
  FOR_EACH(number, 0, p.table_count) {
    const KeyTable& table = p.map.tables[number];
    if (table.max_keys == NONE) continue;
    if (p.map.counters[table.digit_counters] < excess_of(p, table, 0)) {
      p.map.clock->open_digits = p.first_digit + 1;
      p.map.counters[p.length_counter] = 0;
    }
    p.map.counters[table.digit_counters] = 0;
  }
}

KERNEL(open_cuts, EvictParams) {
  if (!p.is_eviction && p.map.clock->open_digits == 0) return;
  FOR_EACH(number, 0, p.table_count) {
    const KeyTable& table = p.map.tables[number];
    u32 left = excess_of(p, table, 0);
    if (p.is_eviction) {
      p.map.counters[table.census_counters + KEYS] -= left;
      if (left > 0) p.map.clock->open_digits = p.first_digit + 1;
      // The digits that a horizon has left open must not take in the keys of later steps.
      if (p.cuts[number].trained_at > p.map.clock->now) p.cuts[number].trained_at = p.map.clock->now;
    } else {
      left = excess_of(p, table, u32(sqrtf(float(table.max_keys) * float(max(left, LEAST_EXCESS)))));
    }
    cut_of(p, number) = {~0ull >> 8 * p.first_digit, ~0ull, left, left > 0};
  }
}

KERNEL(count_ranks, EvictParams) {
  __shared__ Tallies tallies;
  if (p.map.clock->open_digits <= p.digit) return;
  u64 open = ~0ull >> (56 - shift_of(p.digit));
  start_tallies(tallies);
  FOR_EACH(number, 0, p.is_eviction ? p.map.counters[p.length_counter] : p.map.rows) {
    KeyRecord record = p.map.records[p.is_eviction ? p.shortlist[number] : number];
    if (record.count != ADMITTED_KEY) continue;
    const Cut& cut = cut_of(p, table_of(record));
    u64 half = p.digit < 8 ? record.trained_at : order_of(record.key);
    bool has_digits = p.digit < 8 ? (half | open) == cut.trained_at : record.trained_at == cut.trained_at && (half | open) == cut.order;
    if (cut.left > 0 && has_digits) tally(tallies, p.map.counters, p.map.tables[table_of(record)].digit_counters + (half >> shift_of(p.digit) & 255));
  }
  end_tallies(tallies, p.map.counters);
}

KERNEL(choose_digit, EvictParams) {
  __shared__ u32 counts[BLOCK];
  for (u32 number = blockIdx.x; number < p.table_count; number += gridDim.x) {
    Cut cut = cut_of(p, number);
    if (cut.left > 0) {
      u64& count = p.map.counters[p.map.tables[number].digit_counters + threadIdx.x];
      counts[threadIdx.x] = count;
      count = 0;
    }
    __syncthreads();
    if (cut.left > 0 && threadIdx.x == 0) {
      u32 chosen = 0;
      while (chosen < 255 && counts[chosen] < cut.left) cut.left -= counts[chosen++];
      if (counts[chosen] == cut.left || p.digit == p.last_digit) cut.left = 0;
      (p.digit < 8 ? cut.trained_at : cut.order) ^= u64(255 - chosen) << shift_of(p.digit);
      cut_of(p, number) = cut;
      if (cut.left > 0) p.map.clock->open_digits = p.digit + 2;
    }
    __syncthreads();
  }
}

KERNEL(shortlist_keys, EvictParams) {
  __shared__ Tallies tallies;
  if (p.map.clock->open_digits == 0) return;
  FOR_EACH_TILE(tile, 0, p.map.rows) {
    u32 number = tile + threadIdx.x;
    bool is_listed = number < p.map.rows && is_within(p, p.map.records[number]);
    start_tallies(tallies);
    Ticket ticket = is_listed ? tally(tallies, p.map.counters, p.length_counter) : Ticket{};
    end_tallies(tallies, p.map.counters);
    if (is_listed) p.shortlist[number_of(tallies, ticket)] = number;
  }
}

KERNEL(evict_keys, EvictParams) {
  __shared__ Tallies tallies;
  if (p.map.clock->open_digits == 0) return;
  start_tallies(tallies);
  FOR_EACH(entry, 0, p.map.counters[p.length_counter]) {
    KeyRecord& record = p.map.records[p.shortlist[entry]];
    if (!is_within(p, record)) continue;
    const KeyTable& table = p.map.tables[table_of(record)];
    tally(tallies, p.map.counters, table.event_counters + (count_at(record, table, p.map.clock->now) == 0 ? EXPIRIES : EVICTIONS));
    forget(record);
  }
  end_tallies(tallies, p.map.counters);
}
