// The backward pass: sums each run's gradient, and applies the optimizer to its row. A run is summed in segments of
// SEGMENT terms from its own start, and then the segments in order, so its bits do not depend on where its row is.
//
// A team of lanes, at most a wave, takes a run or a segment. The kernel is bound by latency before bandwidth, so a row
// gets few lanes that hold several chunks each, and a wave has several rows in flight. HELD_CHUNKS is the chunks that a
// lane holds, or 0 for one at a time if any row is too wide or not aligned. Each group has `blocks_a_group` blocks.
//
// sum_segments: reads terms and the gradient; writes a partial sum for each segment of each run longer than SEGMENT.
//   Raises the step count.
// update: reads terms and the gradient, or the partial sums; reads and writes each run's row and optimizer state.
#include "rounding.h"
#include "rules.h"

constexpr bool WHOLE = HELD_CHUNKS > 0;
constexpr u32 HELD = WHOLE ? HELD_CHUNKS : 1;
constexpr u32 RUN_ROWS_IN_FLIGHT = WHOLE ? 8 / HELD : 4;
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

KERNEL_FITTING(4, sum_segments, UpdateParams) {
  if (p.verdict->kind != SOUND) return;
  if (thread_number() == 0 && p.first_group == 0 && p.group_runs[p.group_count] > 0) {
    u64 steps = ++p.progress->steps;
    if (IS_ADAM) p.progress->first_bias = bias_after(p.rule.beta1, steps);
    if (IS_ADAM) p.progress->second_bias = bias_after(p.rule.beta2, steps);
  }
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

// A run's items, and its row.
struct Target {
  u32 start, end;
  u32* weights;
  float* state;
};

DEVICE void load_chunks(const UpdateParams& p, const Team& team, const Target& target, u32 column, ChunkData (&held)[HELD]) {
  Stored stored[HELD] = {};
  float4 sums[HELD] = {};
#pragma unroll
  for (u32 k = 0; k < HELD; k++) {
    u32 at = column + k * team.stride;
    if (at >= team.width) continue;
    stored[k] = load_stored(target.weights, at, team.width - at, team.width % 4 == 0);
    load_moments(held[k], target.state, at, team.width);
  }
  // Most runs have one item, so the first is loaded by itself.
  bool segments = target.end - target.start > SEGMENT;
  u32 step = segments ? SEGMENT : 1;
  add_rows<1>(p, team, target.start, target.start, target.end, segments, column, sums);
  for (u32 item = target.start + step; item < target.end; item += RUN_ROWS_IN_FLIGHT * step)
    add_rows<RUN_ROWS_IN_FLIGHT>(p, team, target.start, item, target.end, segments, column, sums);
#pragma unroll
  for (u32 k = 0; k < HELD; k++) {
    held[k].weights = decode(stored[k], column + k * team.stride);
    held[k].gradient = saturate_to(RULE == REGULARIZED_ADAGRAD ? add_scaled(sums[k], p.rule.l2, held[k].weights) : sums[k], gradient_limit());
  }
}

KERNEL_FITTING(HELD == 4 || IS_ADAM || !WHOLE ? 3 : 4, update, UpdateParams) {
  if (p.verdict->kind != SOUND) return;
  const GroupView& group = p.groups[blockIdx.x / p.blocks_a_group];
  Team team = join_team(p, HELD);
  u32 width = team.width, teams = BLOCK / team.lanes, in_wave = threadIdx.x % WAVE / team.lanes;
  // A block takes consecutive runs, so the blocks that run together read one table's gradient, which then stays in the
  // GPU's cache.
  u32 share = ((team.end_run - team.first_run + teams - 1) / teams + p.blocks_a_group - 1) / p.blocks_a_group * teams;
  u32 first = team.first_run + blockIdx.x % p.blocks_a_group * share, end = min(first + share, team.end_run);
  u64 steps = p.progress->steps;
  // A whole wave leaves the loop together, because teams add up their lanes with wave operations.
  for (u32 number = first + threadIdx.x / team.lanes; number - in_wave < end; number += teams) {
    bool live = number < end && team.column < width;
    Target target = {};
    ChunkData held[HELD] = {};
    float rate = 0, moment = 0;
    u32 hash = 0;
    if (live) {
      Run run = p.runs[number];
      target = {run.start, p.runs[number + 1].start, weights_of(group.slots, run.slot), state_of(group.slots, run.slot)};
      if (IS_ROWWISE && team.column == 0) moment = target.state[second_start(width)];
      load_chunks(p, team, target, team.column, held);
      auto reached = [&](u32 table) { return p.tables[table].first_row <= run.row; };
      const TableEntry& table = p.tables[partition_point(group.first_table + 1, group.end_table, reached) - 1];
      rate = table.learning_rate;
      hash = hash_in(hash_in(table.noise_salt, steps), run.row - table.first_row);
    }
    // If a row is wider than its team holds, the gradient of the other chunks is summed again in each pass over the
    // row.
    auto each_chunk = [&](auto work) {
      if (!live) return;
#pragma unroll
      for (u32 k = 0; k < HELD; k++)
        if (team.column + k * team.stride < width) work(held[k], team.column + k * team.stride);
      for (u32 later = team.column + team.stride; !WHOLE && later < width; later += team.stride) {
        ChunkData again[HELD] = {};
        load_chunks(p, team, target, later, again);
        work(again[0], later);
      }
    };

    Factors factors = {1 - rate * p.rule.decay, rate, 1};
    if (IS_ADAM) factors = {factors.keep, rate / p.progress->first_bias, 1 / p.progress->second_bias};
    if (IS_ROWWISE) {
      float squares = 0;
      each_chunk([&](const ChunkData& data, u32) { squares = add_products(squares, data.gradient, data.gradient); });
      moment = team_sum(moment, team.lanes);
      factors.gain /= add_square(p.rule, factors.correction, moment, team_sum(squares, team.lanes) / width);
      if (live && team.column == 0) target.state[second_start(width)] = moment;
    }
    if (RULE == REGULARIZED_ADAGRAD && p.rule.max_norm > 0) {
      float squares = 0;
      each_chunk([&](const ChunkData& data, u32) {
        float4 weights = apply(p.rule, factors, data).weights;
        squares = add_products(squares, weights, weights);
      });
      float norm = sqrtf(team_sum(squares, team.lanes)), shrink = norm > p.rule.max_norm ? p.rule.max_norm / norm : 1;
      factors = {factors.keep * shrink, factors.gain * shrink, 1};
    }
    each_chunk([&](const ChunkData& data, u32 at) {
      ChunkData next = apply(p.rule, factors, data);
      store_weights(target.weights, at, width, saturate_to(next.weights, LARGEST_WEIGHT), p.rule.stochastic, hash);
      store_moments(next, target.state, at, width);
    });
  }
}
