// A stable radix sort of a batch's positions by row, which then finds the runs of equal rows. A block takes a tile of
// TILE items, and no block waits for another. A batch of up to FEW_TILES skips count_digits, scan_counts and
// count_runs: each block counts the whole batch, which takes less time than those launches would.
// Given `spans`, the three kernels of a pass sort many lists at once, which
// is how select's backward pass sorts its members.
//
// count_digits: reads words; writes how often each digit is in each tile, digit after digit.
// scan_counts: one block per digit. Turns the digit's counts into offsets, and writes their total.
// scatter_digits: reads words, positions and offsets; writes words and positions in digit order.
// count_runs: reads the sorted rows; writes how many runs start in each tile, for scan_counts to turn into offsets.
// write_runs: writes the runs, each item's run and term, and where each group's runs start. A batch with bad offsets
//   gives every group no runs.
// locate: one thread per item. Writes the slot of the item's run at the item's position.
#include "common.h"

constexpr u32 DIGITS = 1 << DIGIT_BITS, ITEMS = TILE / BLOCK;
static_assert(DIGITS == BLOCK, "one thread per digit");

DEVICE TileSpan own_span(const GroupParams& p) {
  if (p.spans) return p.spans[blockIdx.x];
  return {blockIdx.x * TILE, min((blockIdx.x + 1) * TILE, p.id_count), 0, p.tiles};
}

DEVICE u32 position_at(const GroupParams& p, u32 item) { return p.source == FROM_LOW_WORDS ? item : p.positions[item]; }

DEVICE u32 word_at(const GroupParams& p, u32 item) {
  if (p.source == FROM_LAST_PASS) return p.words[item];
  return p.source == FROM_LOW_WORDS ? u32(p.rows[item]) : u32(p.rows[p.positions[item]] >> 32);
}

DEVICE u32 digit_of(const GroupParams& p, u32 word) { return (word >> p.shift) & ((1u << p.bits) - 1); }

DEVICE bool counts_itself(const GroupParams& p) { return !p.spans && p.tiles <= FEW_TILES; }

// Adds the digits of a tile's items to `counts`, which are the block's own.
DEVICE void count_tile(const GroupParams& p, u32 start, u32 end, u32* counts) {
  u32 words[ITEMS], first = start + threadIdx.x;
#pragma unroll
  for (u32 k = 0; k < ITEMS; k++) words[k] = word_at(p, min(first + k * BLOCK, end - 1));
#pragma unroll
  for (u32 k = 0; k < ITEMS; k++)
    if (first + k * BLOCK < end) atomicAdd(&counts[digit_of(p, words[k])], 1u);
}

KERNEL(count_digits, GroupParams) {
  __shared__ u32 counts[DIGITS];
  counts[threadIdx.x] = 0;
  __syncthreads();
  TileSpan span = own_span(p);
  count_tile(p, span.first, span.end, counts);
  __syncthreads();
  if (threadIdx.x >> p.bits == 0) p.counts[threadIdx.x * p.tiles + blockIdx.x] = counts[threadIdx.x];
}

KERNEL(scan_counts, GroupParams) {
  u32* counts = p.counts + blockIdx.x * p.tiles;
  u32 share = (p.tiles + BLOCK - 1) / BLOCK, first = threadIdx.x * share, end = min(first + share, p.tiles);
  u32 sum = 0, total;
  for (u32 tile = first; tile < end; tile++) sum += counts[tile];
  u32 offset = block_scan(sum, total);
  for (u32 tile = first; tile < end; tile++) {
    u32 count = counts[tile];
    counts[tile] = offset;
    offset += count;
  }
  if (threadIdx.x == 0) p.totals[blockIdx.x] = total;
}

// The live lanes of this wave that hold the same digit.
DEVICE WaveMask lanes_with(u32 digit, bool live) {
  WaveMask lanes = wave_ballot(live);
#pragma unroll
  for (u32 bit = 0; bit < DIGIT_BITS; bit++) {
    bool set = digit >> bit & 1;
    WaveMask votes = wave_ballot(set);
    lanes &= set ? votes : ~votes;
  }
  return lanes;
}

KERNEL(scatter_digits, GroupParams) {
  __shared__ u32 wave_counts[WAVES][DIGITS], destinations[DIGITS], tile_words[TILE], tile_positions[TILE];
  u32 lane = threadIdx.x % WAVE, wave = threadIdx.x / WAVE;
  for (u32 other = 0; other < WAVES; other++) wave_counts[other][threadIdx.x] = 0;
  __syncthreads();

  // Each wave ranks its own part of the tile.
  TileSpan span = own_span(p);
  u32 words[ITEMS], positions[ITEMS], ranks[ITEMS], first = span.first + wave * WAVE * ITEMS + lane;
#pragma unroll
  for (u32 k = 0; k < ITEMS; k++) {
    u32 item = min(first + k * WAVE, span.end - 1);
    words[k] = word_at(p, item);
    positions[k] = position_at(p, item);
  }
#pragma unroll
  for (u32 k = 0; k < ITEMS; k++) {
    if (first - lane + k * WAVE >= span.end) break;
    bool live = first + k * WAVE < span.end;
    u32 digit = digit_of(p, words[k]);
    WaveMask peers = lanes_with(digit, live);
    u32 earlier_peers = wave_count(peers & ((WaveMask(1) << lane) - 1));
    ranks[k] = wave_counts[wave][digit] + earlier_peers;
    wave_barrier();
    if (live && earlier_peers == 0) wave_counts[wave][digit] += wave_count(peers);
    wave_barrier();
  }
  __syncthreads();

  // Each thread works out where its digit starts, in the tile and in its list.
  u32 in_tile = 0, unused;
  for (u32 other = 0; other < WAVES; other++) in_tile += wave_counts[other][threadIdx.x];
  u32 tile_start = block_scan(in_tile, unused);
  u32 destination = span.first - (blockIdx.x - span.first_tile) * TILE;
  if (span.end_tile - span.first_tile > 1) {
    u32 in_list = 0;
    if (counts_itself(p)) {
      u32 *before = tile_words, *after = tile_positions;
      before[threadIdx.x] = after[threadIdx.x] = 0;
      __syncthreads();
      for (u32 tile = 0; tile < p.tiles; tile++)
        if (tile != blockIdx.x) count_tile(p, tile * TILE, min((tile + 1) * TILE, p.id_count), tile < blockIdx.x ? before : after);
      __syncthreads();
      in_list = before[threadIdx.x] + in_tile + after[threadIdx.x];
      destination += before[threadIdx.x] - tile_start;
    } else if (threadIdx.x >> p.bits == 0) {
      const u32* offsets = p.counts + threadIdx.x * p.tiles;
      in_list = (span.end_tile < p.tiles ? offsets[span.end_tile] : p.totals[threadIdx.x]) - offsets[span.first_tile];
      destination += offsets[blockIdx.x] - offsets[span.first_tile] - tile_start;
    }
    destination += block_scan(in_list, unused);
  }
  destinations[threadIdx.x] = destination;
  for (u32 other = 0; other < WAVES; other++) {
    u32 count = wave_counts[other][threadIdx.x];
    wave_counts[other][threadIdx.x] = tile_start;
    tile_start += count;
  }
  __syncthreads();

  // Ordering the tile in shared memory first makes the writes consecutive.
#pragma unroll
  for (u32 k = 0; k < ITEMS; k++) {
    if (first + k * WAVE >= span.end) continue;
    u32 index = wave_counts[wave][digit_of(p, words[k])] + ranks[k];
    tile_words[index] = words[k];
    tile_positions[index] = positions[k];
  }
  __syncthreads();
  for (u32 index = threadIdx.x; index < span.end - span.first; index += BLOCK) {
    u32 word = tile_words[index], item = destinations[digit_of(p, word)] + index;
    p.next_words[item] = word;
    p.next_positions[item] = tile_positions[index];
  }
}

DEVICE Row sorted_row(const GroupParams& p, u32 item) { return p.wide_rows ? p.rows[p.positions[item]] : p.words[item]; }

DEVICE bool starts_run(const GroupParams& p, u32 item) {
  return item < p.id_count && (item == 0 || sorted_row(p, item) != sorted_row(p, item - 1));
}

// The runs that start in the tiles from `first` up to `end`. Every thread must call it.
DEVICE u32 runs_in(const GroupParams& p, u32 first, u32 end) {
  u32 starts = 0, total;
  for (u32 tile = first; tile < end; tile++) {
#pragma unroll
    for (u32 k = 0; k < ITEMS; k++) starts += starts_run(p, tile * TILE + k * BLOCK + threadIdx.x);
  }
  block_scan(starts, total);
  return total;
}

KERNEL(count_runs, GroupParams) {
  u32 total = runs_in(p, blockIdx.x, blockIdx.x + 1);
  if (threadIdx.x == 0) p.counts[blockIdx.x] = total;
}

// Makes `run` the first of each group that starts within the rows from `first_row` to `last_row`.
DEVICE void start_groups(const GroupParams& p, Row first_row, Row last_row, u32 run) {
  u32 group = partition_point(0, p.groups + 1, [&](u32 group) { return p.group_rows[group] < first_row; });
  for (; group <= p.groups && p.group_rows[group] <= last_row; group++)
    p.group_runs[group] = p.verdict->kind == BAD_OFFSET ? 0 : run;
}

KERNEL_FITTING(4, write_runs, GroupParams) {
  u32 earlier = counts_itself(p) ? runs_in(p, 0, blockIdx.x) : p.counts[blockIdx.x];
  u32 lane = threadIdx.x % WAVE, first = blockIdx.x * TILE + threadIdx.x / WAVE * WAVE * ITEMS + lane;
  u32 positions[ITEMS], starts = 0, in_wave = 0, unused;
#pragma unroll
  for (u32 k = 0; k < ITEMS; k++) {
    positions[k] = p.positions[min(first + k * WAVE, p.id_count - 1)];
    starts |= u32(starts_run(p, first + k * WAVE)) << k;
  }
  // All of a thread's gathers are in flight before its first store.
  Term terms[ITEMS];
  u32 slots[ITEMS];
#pragma unroll
  for (u32 k = 0; k < ITEMS; k++) {
    terms[k] = p.terms[positions[k]];
    if (p.weights_start) terms[k].scale *= __uint_as_float(p.slots[p.weights_start + positions[k]]);
    slots[k] = starts >> k & 1 ? p.slots[positions[k]] : NONE;
    in_wave += wave_count(wave_ballot(starts >> k & 1));
  }
  u32 started = earlier + block_scan(lane == WAVE - 1 ? in_wave : 0, unused);
#pragma unroll
  for (u32 k = 0; k < ITEMS; k++) {
    WaveMask starters = wave_ballot(starts >> k & 1);
    u32 item = first + k * WAVE, run = started + wave_count(starters << (WAVE - 1 - lane)) - 1;
    started += wave_count(starters);
    if (item >= p.id_count) continue;
    p.run_of[item] = run;
    p.sorted_terms[item] = terms[k];
    if (starts >> k & 1) {
      p.runs[run] = {sorted_row(p, item), item, slots[k]};
      start_groups(p, item == 0 ? 0 : sorted_row(p, item - 1) + 1, sorted_row(p, item), run);
    }
    if (item < p.id_count - 1) continue;
    p.runs[run + 1] = {~0ull, p.id_count, NONE};
    start_groups(p, sorted_row(p, item) + 1, ~0ull, run + 1);
  }
}

KERNEL(locate, GroupParams) {
  FOR_EACH(item, 0, p.id_count) p.slots[p.positions[item]] = p.runs[p.run_of[item]].slot;
}
