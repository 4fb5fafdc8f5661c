// What the kernels of keyed tables share. hotrow-backend's `key_map.rs` describes the map, and has the same functions.
#pragma once
#include "tallies.h"

// Shares the items from `first` up to `end` among the blocks, BLOCK at a time, so that a block's threads loop together.
#define FOR_EACH_TILE(tile, first, end) for (u64 tile = (first) + u64(blockIdx.x) * BLOCK; tile < (end); tile += thread_count())

DEVICE u32 table_of(const KeyRecord& record) { return (record.state & OWNER) - 1; }

DEVICE u32 count_at(const KeyRecord& record, const KeyTable& table, u64 now) {
  return record.trained_at + table.expire_after > now ? record.count : 0;
}

DEVICE u32 raised(const KeyTable& table, u32 count, u32 occurrences) {
  return count == ADMITTED_KEY || count + occurrences >= table.admit_after ? ADMITTED_KEY : count + occurrences;
}

DEVICE u32 digest_of(Key key) { return mix(u32(key) + mix(u32(key >> 32))); }

DEVICE u32 first_cell(const MapView& map, u32 table, Key key) {
  return mix(mix(u32(key) ^ mix(map.salt + table)) + u32(key >> 32)) & map.last_cell;
}

// The record of a table's key if it is admitted, or else NONE. No `find_keys` may be running.
DEVICE u32 find_admitted(const MapView& map, u32 table, Key key) {
  for (u32 cell = first_cell(map, table, key), passed = 0; passed <= map.last_cell; cell = (cell + 1) & map.last_cell, passed++) {
    u32 word = map.index[cell];
    if (word == 0) break;
    if (word == NONE || map.records[word - 1].key != key || table_of(map.records[word - 1]) != table) continue;
    return word <= map.rows && count_at(map.records[word - 1], map.tables[table], map.clock->now) == ADMITTED_KEY ? word - 1 : NONE;
  }
  return NONE;
}

DEVICE void forget(KeyRecord& record) {
  record.count = 0;
  record.state |= CHANGED;
}

// Moves a key to a free record.
DEVICE void move_key(KeyRecord& from, KeyRecord& to) {
  to = {from.key, from.trained_at, from.count, from.state | CHANGED};
  from.count = 0;
  from.state = CHANGED;
}
