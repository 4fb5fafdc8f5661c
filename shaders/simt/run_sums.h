// Sums each run's gradient. A run is summed in segments of SEGMENT terms from its own start, and then the segments in
// order, so its bits do not depend on where its row is.
//
// A team of lanes, at most a wave, takes a run or a segment. Each group has `blocks_a_group` blocks. The including file
// defines WHOLE, which says whether every chunk of four columns is whole and aligned.
#pragma once
#include "chunk.h"

constexpr u32 SEGMENT_ROWS_IN_FLIGHT = 6;

// A lane's chunks start at `column`, and are `stride` columns apart.
struct Team {
  u32 lanes, column, stride, width, first_run, end_run;
};

// The calling thread's team. It must get as many lanes as the host's `teams::lanes` gives.
DEVICE Team join_team(const UpdateParams& p, u32 held) {
  u32 lanes = 1, group = blockIdx.x / p.blocks_a_group, width = p.groups[group].width;
  while (lanes < WAVE && 4 * lanes * (lanes < LINE_LANES ? 1 : held) < width) lanes *= 2;
  const u32* runs = p.group_runs + p.first_group + group;
  // The mask tells the compiler that every chunk is whole.
  return {lanes, threadIdx.x % lanes * 4, lanes * 4, WHOLE ? width & ~3u : width, runs[0], runs[1]};
}

// Where a segment's sum is kept. Every SEGMENT items have room for two, because among them at most one long run begins
// and at most one other long run begins a later segment.
DEVICE float* partial_of(const UpdateParams& p, u32 segment_start, bool first_of_run) {
  return p.partials + u64(segment_start / SEGMENT * 2 + first_of_run) * p.partial_pitch;
}

// A row of the gradient or of the partial sums, and its factor.
struct Addend {
  const float* row;
  float scale;
};

// Adds N chunks of each of the next ROWS addends, from `item` up to `end`, with all their loads in flight together. The
// addends are terms or, with `segments`, the partial sums of the run that begins at `start`.
template <u32 ROWS, u32 N>
DEVICE void add_rows(const UpdateParams& p, const Team& team, u32 start, u32 item, u32 end, bool segments, u32 column, float4 (&sums)[N]) {
  Addend addends[ROWS];
  float4 chunks[ROWS][N];
  u32 step = segments ? SEGMENT : 1;
#pragma unroll
  for (u32 row = 0; row < ROWS; row++) {
    u32 at = item + row * step;
    Term term = at < end && !segments ? p.terms[at] : Term{0, 1};
    addends[row] = {segments ? partial_of(p, at, at == start) : p.gradient + term.element, term.scale};
  }
#pragma unroll
  for (u32 row = 0; row < ROWS; row++) {
#pragma unroll
    for (u32 k = 0; k < N; k++) {
      u32 at = column + k * team.stride;
      bool live = item + row * step < end && at < team.width;
      chunks[row][k] = live ? load_chunk(addends[row].row + at, team.width - at, WHOLE || p.aligned_gradient) : zero_chunk();
    }
  }
#pragma unroll
  for (u32 row = 0; row < ROWS; row++) {
#pragma unroll
    for (u32 k = 0; k < N; k++) sums[k] = add_scaled(sums[k], addends[row].scale, chunks[row][k]);
  }
}

// Adds N chunks of the gradient of the run from `start` to `end`. A long run needs `sum_each_segment` to have run.
template <u32 ROWS, u32 N>
DEVICE void sum_run(const UpdateParams& p, const Team& team, u32 start, u32 end, u32 column, float4 (&sums)[N]) {
  // Most runs have one item, so the first is loaded by itself.
  bool segments = end - start > SEGMENT;
  u32 step = segments ? SEGMENT : 1;
  add_rows<1>(p, team, start, start, end, segments, column, sums);
  for (u32 item = start + step; item < end; item += ROWS * step) add_rows<ROWS>(p, team, start, item, end, segments, column, sums);
}

// Writes a partial sum for each segment of each run that is longer than SEGMENT.
DEVICE void sum_each_segment(const UpdateParams& p) {
  Team team = join_team(p, 1);
  u32 first_item = p.runs[team.first_run].start, end_item = p.runs[team.end_run].start;
  u32 number = (blockIdx.x % p.blocks_a_group * BLOCK + threadIdx.x) / team.lanes, teams = p.blocks_a_group * BLOCK / team.lanes;
  for (u32 partial = first_item / SEGMENT * 2 + number; partial / 2 * SEGMENT < end_item; partial += teams) {
    // A long run that begins in the SEGMENT items from `base` covers the last of them. An earlier one covers the first.
    bool first_of_run = partial % 2;
    u32 base = partial / 2 * SEGMENT, anchor = first_of_run ? base + SEGMENT - 1 : base;
    if (anchor < first_item || anchor >= end_item) continue;
    u32 run = p.run_of[anchor], run_start = p.runs[run].start, run_end = p.runs[run + 1].start;
    u32 start = base + run_start % SEGMENT;
    if (run_end - run_start <= SEGMENT || (run_start >= base) != first_of_run || start >= run_end) continue;
    u32 end = min(start + SEGMENT, run_end);
    for (u32 column = team.column; column < team.width; column += team.stride) {
      float4 sum[1] = {};
      for (u32 item = start; item < end; item += SEGMENT_ROWS_IN_FLIGHT)
        add_rows<SEGMENT_ROWS_IN_FLIGHT>(p, team, start, item, end, false, column, sum);
      store_chunk(partial_of(p, start, first_of_run) + column, sum[0], 4, true);
    }
  }
}
