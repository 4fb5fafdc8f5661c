// Kernels that visit the key of each run of a batch.
//
// fill_keys: a block takes a tile of one pool's runs. Each thread reads a run's record, and lists the run if its slot must
//   be filled. All threads then write the listed slots, a word each.
// name_runs: one thread per run. Reads its record; writes its copy.
// train_keys: one thread per run of any pool. Reads and writes its record, and adds to its table's counters.
// advance_clock: one thread. Counts the step on the map's clock, if it is one.
#include "initial.h"
#include "key_map.h"
#include "slots.h"

// New keys have neighbouring rows. So that all blocks share them, a tile is strands of this many runs from all over the pool.
constexpr u32 STRAND = 4;

KERNEL(fill_keys, KeyRunsParams) {
  __shared__ u32 listed, slots[BLOCK], tables[BLOCK];
  __shared__ Key keys[BLOCK];
  if (p.filling == FILL_ADMITTED && p.verdict->kind != SOUND) return;
  u32 end = p.group_runs[p.end_group], each = p.words + (p.filling == FILL_FOR_READING ? 0 : p.state_words);
  u32 first = p.group_runs[p.first_group], tiles = (end - first + BLOCK - 1) / BLOCK;
  for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    if (threadIdx.x == 0) listed = 0;
    __syncthreads();
    u32 run = first + (threadIdx.x / STRAND * tiles + tile) * STRAND + threadIdx.x % STRAND;
    if (run < end) {
      KeyRecord record = p.map.records[p.runs[run].row - p.map.first_row];
      const KeyTable& table = p.map.tables[table_of(record)];
      u32 count = count_at(record, table, p.map.clock->now);
      bool is_initial = p.filling == FILL_FOR_TRAINING && table.admit_after == 0;
      if (p.filling == FILL_ADMITTED)
        is_initial = table.admit_after > 0 && raised(table, count, p.runs[run + 1].start - p.runs[run].start) == ADMITTED_KEY;
      if (count != ADMITTED_KEY && (is_initial || p.filling != FILL_ADMITTED)) {
        u32 item = atomicAdd(&listed, 1u);
        slots[item] = p.runs[run].slot;
        keys[item] = record.key;
        tables[item] = is_initial ? table_of(record) : NONE;
      }
    }
    __syncthreads();
    for (u32 number = threadIdx.x; number < listed * each; number += BLOCK) {
      u32 item = number / each, word = number % each, table = tables[item];
      if (word >= p.words) state_of(p.slots, slots[item])[word - p.words] = 0;
      else weights_of(p.slots, slots[item])[word] = table == NONE ? 0 : initial_word(p.map.tables[table].initial, keys[item], word, p.width, p.encoding);
    }
    __syncthreads();
  }
}

KERNEL(name_runs, KeyRunsParams) {
  // The run of the padding may follow the last group's, and another ends it.
  FOR_EACH(number, 0, min(p.group_runs[p.end_group] + 2, p.id_count + 1)) {
    Run run = p.runs[number];
    if (number < p.group_runs[p.end_group] && run.row >= p.map.first_row) {
      KeyRecord record = p.map.records[run.row - p.map.first_row];
      const KeyTable& table = p.map.tables[table_of(record)];
      bool waits = table.admit_after > 0 && count_at(record, table, p.map.clock->now) != ADMITTED_KEY;
      run.row = waits ? ~0ull : u64(p.first_table + table_of(record)) << 48 | (record.key & 0xffffull << 32) | digest_of(record.key);
    }
    p.named[number] = run;
  }
}

KERNEL(train_keys, KeyRunsParams) {
  __shared__ Tallies tallies;
  if (p.verdict->kind != SOUND) return;
  u64 now = p.map.clock->now;
  start_tallies(tallies);
  FOR_EACH(run, p.group_runs[p.first_group], p.group_runs[p.end_group]) {
    KeyRecord& stored = p.map.records[p.runs[run].row - p.map.first_row];
    KeyRecord record = stored;
    const KeyTable& table = p.map.tables[table_of(record)];
    u32 count = count_at(record, table, now), next = raised(table, count, p.runs[run + 1].start - p.runs[run].start);
    if (count != ADMITTED_KEY && record.count == ADMITTED_KEY) tally(tallies, p.map.counters, table.event_counters + EXPIRIES);
    if (count != ADMITTED_KEY && next == ADMITTED_KEY) tally(tallies, p.map.counters, table.event_counters + ADMISSIONS);
    if (record.count != ADMITTED_KEY && next == ADMITTED_KEY) tally(tallies, p.map.counters, table.census_counters + KEYS);
    if (record.count == ADMITTED_KEY && next != ADMITTED_KEY) atomicAdd(&p.map.counters[table.census_counters + KEYS], ~0ull);
    stored = {record.key, now + 1, next, record.state | CHANGED};
  }
  end_tallies(tallies, p.map.counters);
}

KERNEL(advance_clock, KeyRunsParams) {
  if (thread_number() != 0) return;
  bool updates = p.verdict->kind == SOUND && p.id_count > 0 && p.group_runs[p.end_group] > 0;
  if (updates || (p.counts_idle && p.verdict->kind != SKIPPED)) p.map.clock->now++;
}
