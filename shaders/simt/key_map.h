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
