// The members of a grouped select, and how one launch shares them out. A block takes a tile of at most SELECT_TILE
// units of one member: as many whole rows as fit, or a piece of one row.
#pragma once
#include "floats.h"

constexpr u32 SPOTS = SELECT_TILE / BLOCK;

// select.rs explains each field.
struct MemberView {
  const void* ids;
  void *by_row, *by_pick;
  u64 first_partial;
  u32 rows, picks, wide_ids, unit_bytes, units, piece_units, pieces, tile_rows, reciprocal;
  u32 first_pick, first_start, first_tile, first_sort_tile, first_segment_tile;
};

struct Members {
  const MemberView* each;
  u32 *first_bad_pick, *finished_blocks;
  Fault* fault;
  u64 batch;
  u32 count, source;
};

// The member that `item` belongs to, where `first` says at which item each one starts.
DEVICE const MemberView& member_with(const Members& members, u32 MemberView::*first, u32 item) {
  return members.each[partition_point(1, members.count, [&](u32 number) { return members.each[number].*first <= item; }) - 1];
}

struct Spot { u32 row, unit; };

// The thread's `k`th unit of a member's tile. Its row is NONE past `rows`, and its unit may be past the row's end.
DEVICE Spot spot_of(const MemberView& member, u32 tile, u32 rows, u32 k) {
  u32 index = k * BLOCK + threadIdx.x, down = index * member.reciprocal >> RECIPROCAL_BITS;
  u32 row = tile / member.pieces * member.tile_rows + down;
  return {down < member.tile_rows && row < rows ? row : NONE, (tile % member.pieces - down) * member.piece_units + index};
}

// The row of an id, or NONE for a bad one, which is noted.
DEVICE u32 checked_row(const Members& members, const MemberView& member, u32 position, u64 id) {
  if (id < member.rows) return id;
  note_first(members.first_bad_pick, member.first_pick + position);
  // Another block of this launch may be the one to report it.
  __threadfence();
  return NONE;
}

// Makes the first bad pick the device's fault, unless it has one. For one thread.
DEVICE void report_pick(const Members& members) {
  if (*members.first_bad_pick == 0 || members.fault->kind != SOUND) return;
  const MemberView& member = member_with(members, &MemberView::first_pick, ~*members.first_bad_pick);
  u32 position = ~*members.first_bad_pick - member.first_pick, number = &member - members.each;
  u64 id = integer_at(member.ids, member.wide_ids, position);
  *members.fault = {members.batch, id, members.source, BAD_ID, position, number, member.rows, 0};
}
