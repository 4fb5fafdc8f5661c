// Kernels that free the records of keys, and build the index anew. Each takes one thread per record, but for hold_keys.
//
// count_keys: forgets a key that has expired, and adds to its table's counters.
// hold_keys: one thread per id. Reads a batch's row; marks its record.
// free_keys: takes one pool. Moves a waiting key out of its row if it can, frees the record if it says nothing, and lists it
//   if it is free.
// index_keys: puts a record that is in use into the index, which has been emptied.
#include "key_map.h"

KERNEL(count_keys, SweepParams) {
  __shared__ Tallies tallies;
  start_tallies(tallies);
  FOR_EACH(number, 0, p.end) {
    KeyRecord& record = p.map.records[number];
    if (record.count == 0) continue;
    const KeyTable& table = p.map.tables[table_of(record)];
    u32 count = count_at(record, table, p.map.clock->now);
    if (count > 0) tally(tallies, p.map.counters, table.census_counters + (count == ADMITTED_KEY ? KEYS : WAITING));
    else if (record.count == ADMITTED_KEY) tally(tallies, p.map.counters, table.event_counters + EXPIRIES);
    if (count == 0) forget(record);
  }
  end_tallies(tallies, p.map.counters);
}

KERNEL(hold_keys, SweepParams) {
  FOR_EACH(position, 0, p.end) {
    u64 record = p.rows[position] - p.map.first_row;
    // The threads of one key all write the same word.
    if (record < p.map.rows) p.map.records[record].state |= HELD_BY_BATCH;
  }
}

KERNEL(free_keys, SweepParams) {
  __shared__ Tallies tallies;
  const MapView& map = p.map;
  FOR_EACH_TILE(tile, p.first, p.end) {
    u32 number = tile + threadIdx.x;
    KeyRecord& record = map.records[min(number, p.end - 1)];
    bool is_loose = number < p.end && !(record.state & HELD_BY_BATCH);
    if (number < p.end && !is_loose) record.state &= ~HELD_BY_BATCH;
    bool leaves_row = is_loose && number < map.rows && record.count > 0 && record.count != ADMITTED_KEY;
    start_tallies(tallies);
    Ticket ticket = leaves_row ? tally(tallies, map.counters, p.waiting_counters + TAKEN) : Ticket{};
    end_tallies(tallies, map.counters);
    if (leaves_row && number_of(tallies, ticket) < map.counters[p.waiting_counters + LISTED])
      move_key(record, map.records[map.free[map.rows + number_of(tallies, ticket)]]);

    bool is_free = is_loose && record.count == 0;
    start_tallies(tallies);
    if (is_free) ticket = tally(tallies, map.counters, p.pool_counters + LISTED);
    end_tallies(tallies, map.counters);
    if (!is_free) continue;
    record.state &= CHANGED;
    map.free[p.first + number_of(tallies, ticket)] = number;
  }
}

KERNEL(index_keys, SweepParams) {
  FOR_EACH(number, 0, p.end) {
    const KeyRecord& record = p.map.records[number];
    if (!(record.state & OWNER)) continue;
    u32 cell = first_cell(p.map, table_of(record), record.key);
    while (atomicCAS(&p.map.index[cell], 0u, u32(number) + 1) != 0) cell = (cell + 1) & p.map.last_cell;
  }
}
