// Gives the keys of a batch their rows. No thread reads what another writes in the same launch, but for the index's cells.
//
// find_keys: one thread per id. Searches the index, and writes the row and slot of a key that has a row. Any other key's
//   first thread, its leader, puts a claim with its position in the key's cell and takes a ticket for a free row. The
//   key's other threads know the claim by that position's key, and follow it.
// settle_keys: one thread per id. A leader writes its key's record and cell, and it and its followers their row and slot.
#include "key_map.h"

// A cell's word from here up is a claim, plus the leader's position. So is an outcome that names a leader.
constexpr u32 CLAIM = 1u << 31;
// A cell that searches pass over. It is left where a pool had no row for a claim.
constexpr u32 SPENT = NONE;

DEVICE void place(const FindParams& p, u32 position, const KeyTable& table, u32 record) {
  p.rows[position] = p.map.first_row + (record == NONE ? p.map.rows : record);
  p.slots[position] = record == NONE || table.is_cached ? NONE : record - table.first_record;
}

// Returns NONE if the position has its row now, or else a claim: its leader's, or its own.
DEVICE u32 search(const FindParams& p, u32 position, u32 marker) {
  const MapView& map = p.map;
  Key key = p.rows[position];
  u32 number = marker - KEYED_SLOT, record = NONE, cell = first_cell(map, number, key);
  bool is_left_out = p.verdict->kind == BAD_OFFSET || (p.has_padding && key == p.padding);
  u32 word = is_left_out ? 0 : map.index[cell];
  for (u32 passed = 0; passed <= map.last_cell && !is_left_out;) {
    bool is_ours = word == 0;
    if (word >= CLAIM) is_ours = word != SPENT && p.rows[word - CLAIM] == key && p.slots[word - CLAIM] == marker;
    else if (word != 0) is_ours = map.records[word - 1].key == key && table_of(map.records[word - 1]) == number;
    if (!is_ours) {
      passed++;
      cell = (cell + 1) & map.last_cell;
      word = map.index[cell];
      continue;
    }
    if (word >= CLAIM) return word;
    if (word - 1 < map.rows) record = word - 1;
    if (record != NONE || !p.takes_rows) break;
    u32 found = atomicCAS(&map.index[cell], word, CLAIM + position);
    if (found == word) {
      p.cells[position] = cell;
      p.old_words[position] = word;
      return CLAIM + position;
    }
    word = found;
  }
  const KeyTable& table = map.tables[number];
  if (!p.takes_rows && record != NONE && count_at(map.records[record], table, map.clock->now) != ADMITTED_KEY) record = NONE;
  place(p, position, table, record);
  return NONE;
}

KERNEL(find_keys, FindParams) {
  __shared__ Tallies tallies;
  FOR_EACH_TILE(tile, 0, p.id_count) {
    u32 position = tile + threadIdx.x, outcome = NONE, marker = position < p.id_count ? p.slots[position] : 0;
    if (marker >= KEYED_SLOT && marker != NONE) outcome = search(p, position, marker);
    else if (marker == NONE && p.rows[position] >= p.map.first_row) p.rows[position] = p.map.first_row + p.map.rows;
    if (!p.takes_rows) continue;
    bool leads = outcome == CLAIM + position;
    start_tallies(tallies);
    Ticket ticket = leads ? tally(tallies, p.map.counters, p.map.tables[marker - KEYED_SLOT].pool_counters + TAKEN) : Ticket{};
    end_tallies(tallies, p.map.counters);
    if (position < p.id_count) p.outcomes[position] = leads ? number_of(tallies, ticket) : outcome;
  }
}

KERNEL(settle_keys, FindParams) {
  const MapView& map = p.map;
  FOR_EACH(position, 0, p.id_count) {
    u32 outcome = p.outcomes[position];
    if (outcome == NONE) continue;
    u32 number = p.slots[position] - KEYED_SLOT, ticket = outcome < CLAIM ? outcome : p.outcomes[outcome - CLAIM];
    const KeyTable& table = map.tables[number];
    u32 record = ticket < map.counters[table.pool_counters + LISTED] ? map.free[table.first_record + ticket] : NONE;
    if (outcome < CLAIM) {
      u32 old = p.old_words[position];
      map.index[p.cells[position]] = record != NONE ? record + 1 : old != 0 ? old : SPENT;
      if (record == NONE) atomicAdd(&map.counters[0], 1ull);
      else if (old != 0) move_key(map.records[old - 1], map.records[record]);
      else map.records[record] = {p.rows[position], 0, 0, (number + 1) | (map.records[record].state & CHANGED)};
    }
    place(p, position, table, record);
  }
}
