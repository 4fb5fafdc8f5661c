// The backward pass: sums each run's gradient with run_sums.h, and applies the optimizer to its row.
//
// The kernel is bound by latency before bandwidth, so a row gets few lanes that hold several chunks each, and a wave has
// several rows in flight. HELD_CHUNKS is the chunks that a lane holds, or 0 for one at a time if any row is too wide or
// not aligned.
//
// sum_segments: reads terms and the gradient; writes a partial sum for each segment of each run longer than SEGMENT.
//   Raises the step count, and does the work of mark_rows, which saves a launch.
// mark_rows: reads the runs; sets the bit of each one whose row is in one of the pages of marks.
// update: reads terms and the gradient, or the partial sums; reads and writes each run's row and optimizer state.
constexpr bool WHOLE = HELD_CHUNKS > 0;
#include "rounding.h"
#include "rules.h"
#include "run_sums.h"

constexpr u32 HELD = WHOLE ? HELD_CHUNKS : 1;
constexpr u32 RUN_ROWS_IN_FLIGHT = WHOLE ? 8 / HELD : 4;

DEVICE void mark_each_row(const UpdateParams& p) {
  for (u32 number = 0; number < p.mark_count; number++) {
    const MarkView& page = p.marks[number];
    FOR_EACH(run, p.group_runs[page.group], p.group_runs[page.group + 1]) {
      u64 index = p.marked_runs[run].row - page.first;
      if (index < page.count) atomicOr(page.bits + index / 32, 1u << index % 32);
    }
  }
}

KERNEL(mark_rows, UpdateParams) {
  if (p.verdict->kind == SOUND) mark_each_row(p);
}

KERNEL_FITTING(4, sum_segments, UpdateParams) {
  if (p.verdict->kind != SOUND) return;
  mark_each_row(p);
  if (thread_number() == 0 && p.first_group == 0 && p.group_runs[p.group_count] > 0) {
    u64 steps = ++p.progress->steps;
    if (IS_ADAM) {
      float first = bias_after(p.rule.beta1, steps), second = bias_after(p.rule.beta2, steps);
      p.progress->first_bias = p.adds_epsilon_first ? first / sqrtf(second) : first;
      p.progress->second_bias = p.adds_epsilon_first ? 1 : second;
    }
  }
  sum_each_segment(p);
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
  sum_run<RUN_ROWS_IN_FLIGHT>(p, team, target.start, target.end, column, sums);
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
