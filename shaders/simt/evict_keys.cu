// Finds the keys of lowest rank in each table that has too many, a byte of the rank at a time, and forgets them. A launch
// returns at once if no table's cut is open.
//
// open_cuts: one thread per table. Opens the cut of a table whose counter says that it may be over its limit.
// count_ranks: one thread per record. Counts the admitted keys that have the digits chosen so far, by their next digit.
// choose_digit: one thread per table. Reads and zeroes those counts, and writes the cut's next digit.
// evict_keys: one thread per record. Forgets its key if the rank is within its table's cut.
#include "key_map.h"

// Byte `digit` of a rank, counted from the highest, lies this far up its half.
DEVICE u32 shift_of(u32 digit) { return 56 - 8 * (digit % 8); }

DEVICE u64 order_of(Key key) { return u64(digest_of(key)) << 32 | key >> 32; }

KERNEL(open_cuts, EvictParams) {
  FOR_EACH(number, 0, p.table_count) {
    const KeyTable& table = p.map.tables[number];
    bool may_be_over = table.max_keys != NONE && p.map.counters[table.census_counters + KEYS] > table.max_keys;
    p.cuts[number] = {~0ull >> 8 * p.first_digit, ~0ull, may_be_over, 0};
    if (may_be_over) p.map.clock->open_digits = p.first_digit + 1;
  }
}

KERNEL(count_ranks, EvictParams) {
  __shared__ Tallies tallies;
  if (p.map.clock->open_digits <= p.digit) return;
  u64 open = ~0ull >> (56 - shift_of(p.digit));
  start_tallies(tallies);
  FOR_EACH(number, 0, p.map.rows) {
    KeyRecord record = p.map.records[number];
    if (record.count != ADMITTED_KEY) continue;
    const Cut& cut = p.cuts[table_of(record)];
    const KeyTable& table = p.map.tables[table_of(record)];
    u64 half = p.digit < 8 ? record.trained_at : order_of(record.key);
    bool is_within = p.digit < 8 ? (half | open) == cut.trained_at : record.trained_at == cut.trained_at && (half | open) == cut.order;
    if (cut.left > 0 && is_within && count_at(record, table, p.map.clock->now) == ADMITTED_KEY)
      tally(tallies, p.map.counters, table.digit_counters + (half >> shift_of(p.digit) & 255));
  }
  end_tallies(tallies, p.map.counters);
}

KERNEL(choose_digit, EvictParams) {
  FOR_EACH(number, 0, p.table_count) {
    Cut cut = p.cuts[number];
    if (cut.left == 0) continue;
    const KeyTable& table = p.map.tables[number];
    u64* counts = p.map.counters + table.digit_counters;
    if (p.digit == p.first_digit) {
      u32 keys = 0;
      for (u32 value = 0; value < 256; value++) keys += counts[value];
      cut.left = keys - min(keys, table.max_keys);
      cut.is_set = cut.left > 0;
      p.map.counters[table.event_counters + EVICTIONS] += cut.left;
      p.map.counters[table.census_counters + KEYS] = keys - cut.left;
    }
    u32 chosen = 0;
    while (chosen < 255 && counts[chosen] < cut.left) cut.left -= counts[chosen++];
    if (counts[chosen] == cut.left) cut.left = 0;
    for (u32 value = 0; value < 256; value++) counts[value] = 0;
    (p.digit < 8 ? cut.trained_at : cut.order) ^= u64(255 - chosen) << shift_of(p.digit);
    p.cuts[number] = cut;
    if (cut.left > 0) p.map.clock->open_digits = p.digit + 2;
  }
}

KERNEL(evict_keys, EvictParams) {
  if (p.map.clock->open_digits == 0) return;
  FOR_EACH(number, 0, p.map.rows) {
    KeyRecord& record = p.map.records[number];
    if (record.count != ADMITTED_KEY) continue;
    const Cut& cut = p.cuts[table_of(record)];
    bool is_within = record.trained_at < cut.trained_at || (record.trained_at == cut.trained_at && order_of(record.key) <= cut.order);
    if (cut.is_set && is_within && count_at(record, p.map.tables[table_of(record)], p.map.clock->now) == ADMITTED_KEY) forget(record);
  }
}
