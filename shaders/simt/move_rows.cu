// Copies the rows of some groups between their slots and `outside`, which is their home or a buffer of packed rows.
//
// move_rows: one thread per unit of a listed row, group after group. A unit is a chunk if the row is aligned for that,
//   and otherwise a word, so that the lanes of a wave always ask the link for consecutive bytes. Reads the move; copies
//   one way, or for a swap both ways.
#include "chunk.h"
#include "slots.h"

// The position after the moves of the first `buckets`.
DEVICE u32 end_of(const MoveParams& p, u32 buckets) { return buckets == 0 ? 0 : min(p.ends[buckets - 1], p.list->count); }

// Copies the unit at `word` of a row, whose packed copy is at `outside`.
template <bool IN_CHUNKS> DEVICE void move_unit(const MoveParams& p, const RouteView& route, Move move, float* outside, u32 word) {
  u32 kind = move.tag % MOVE_KINDS;
  bool is_weights = word < route.words;
  if (move.slot == NONE || (is_weights && kind == STATE_ONLY)) return;
  float* slot = is_weights ? reinterpret_cast<float*>(weights_of(route.slots, move.slot)) + word
                           : state_of(route.slots, move.slot) + (word - route.words);
  // A packed row is padded, so one request over the link carries both the end of its weights and its state.
  u32 left = IN_CHUNKS ? route.words + route.state - word : 1;
  bool slot_aligned = IN_CHUNKS && (is_weights || route.state % 4 == 0), leaves = !p.inward || kind == SWAP;
  float4 arriving = p.inward ? load_chunk(outside + word, left, IN_CHUNKS) : zero_chunk();
  float4 leaving = leaves ? load_chunk(slot, left, slot_aligned) : zero_chunk();
  if (p.inward) store_chunk(slot, arriving, left, slot_aligned);
  if (leaves) store_chunk(outside + word, leaving, left, IN_CHUNKS);
}

// Makes a route's moves from `first` up to `end`, beginning at item `turn`. Returns the thread's first item in the next
// route, so that a short route leaves most threads free to start on that one.
template <bool IN_CHUNKS> DEVICE u32 move_route(const MoveParams& p, const RouteView& route, u32 first, u32 end, u32 turn) {
  constexpr u32 UNIT = IN_CHUNKS ? 4 : 1;
  u32 units = (route.words + route.state + UNIT - 1) / UNIT, threads = thread_count();
  u32 position = first + turn / units, unit = turn % units;
  float* packed = route.outside + u64(first - p.first_position) * p.cell_words;
  // The next move is loaded while this one's row is crossing the link.
  Move next = position < end ? moves_in(p.list)[position] : Move{};
  while (position < end) {
    Move move = next;
    float* outside = p.is_packed ? packed + u64(position - first) * route.pitch : route.outside + move.place * route.pitch;
    u32 word = unit * UNIT;
    position += threads / units, unit += threads % units;
    if (unit >= units) position++, unit -= units;
    if (position < end) next = moves_in(p.list)[position];
    move_unit<IN_CHUNKS>(p, route, move, outside, word);
  }
  return (position - end) * units + unit;
}

KERNEL(move_rows, MoveParams) {
  u32 turn = thread_number();
  for (u32 number = 0; number < p.route_count; number++) {
    const RouteView& route = p.routes[number];
    u32 first = max(end_of(p, route.first_bucket), p.first_position), end = min(end_of(p, route.end_bucket), p.end_position);
    if (first >= end) continue;
    turn = route.words % 4 == 0 ? move_route<true>(p, route, first, end, turn) : move_route<false>(p, route, first, end, turn);
  }
}
