// The backward pass. A team of lanes, as few as cover the row and at most a wave, takes a run or a segment.
// Each group of the launch has `blocks_a_group` blocks.
//
// sum_segments: reads the gradient; writes a partial sum for each segment of each run longer than SEGMENT. Counts the step.
// update: reads the gradient or the partial sums; writes the row and its state.
#include "rounding.h"
#include "rules.h"

struct UpdateParams {
  GroupView groups[GROUPS_A_LAUNCH];
  const TableEntry* tables;
  const Verdict* verdict;
  const u32 *group_runs, *run_of;
  const Run* runs;
  const Term* terms;
  const float* gradient;
  float* partials;
  Progress* progress;
  Rule rule;
  u32 first_group, group_count, blocks_a_group, partial_pitch, aligned_gradient, padding;
};

constexpr u32 ROWS_IN_FLIGHT = 4;

struct Team {
  u32 lanes, lane, number, count, first_run, end_run;
};

DEVICE Team join_team(const UpdateParams& p, u32 width) {
  u32 lanes = 1, group = p.first_group + blockIdx.x / p.blocks_a_group;
  while (lanes < WAVE && lanes * 4 < width) lanes *= 2;
  u32 thread = blockIdx.x % p.blocks_a_group * BLOCK + threadIdx.x;
  return {lanes, thread % lanes, thread / lanes, p.blocks_a_group * BLOCK / lanes,
          p.group_runs[group], p.group_runs[group + 1]};
}

// Within SEGMENT items, at most one long run begins and at most one other begins a later segment.
DEVICE float* partial_of(const UpdateParams& p, u32 segment_start, bool first_of_run) {
  return p.partials + u64(segment_start / SEGMENT * 2 + first_of_run) * p.partial_pitch;
}

template <bool ALIGNED> DEVICE float4 sum_terms(const UpdateParams& p, u32 start, u32 end, u32 column, u32 width) {
  float4 sum = zero_chunk();
  for (u32 item = start; item < end; item += ROWS_IN_FLIGHT) {
    Term terms[ROWS_IN_FLIGHT];
    float4 rows[ROWS_IN_FLIGHT];
#pragma unroll
    for (u32 k = 0; k < ROWS_IN_FLIGHT; k++) terms[k] = item + k < end ? p.terms[item + k] : Term{0, 0};
#pragma unroll
    for (u32 k = 0; k < ROWS_IN_FLIGHT; k++)
      rows[k] = item + k < end ? load_chunk(p.gradient + terms[k].cell + column, width - column, ALIGNED) : zero_chunk();
#pragma unroll
    for (u32 k = 0; k < ROWS_IN_FLIGHT; k++) sum = add_scaled(sum, terms[k].scale, rows[k]);
  }
  return sum;
}

DEVICE float4 sum_segment(const UpdateParams& p, u32 start, u32 end, u32 column, u32 width) {
  return p.aligned_gradient ? sum_terms<true>(p, start, end, column, width)
                            : sum_terms<false>(p, start, end, column, width);
}

DEVICE float4 sum_run(const UpdateParams& p, u32 start, u32 end, u32 column, u32 width) {
  if (end - start <= SEGMENT) return sum_segment(p, start, end, column, width);
  float4 sum = zero_chunk();
#pragma unroll 4
  for (u32 item = start; item < end; item += SEGMENT)
    sum = add_scaled(sum, 1, load_chunk(partial_of(p, item, item == start) + column, 4, true));
  return sum;
}

KERNEL(sum_segments, UpdateParams) {
  if (p.verdict->kind != SOUND) return;
  if (thread_number() == 0 && p.first_group == 0 && p.group_runs[p.group_count] > 0) {
    u64 steps = ++p.progress->steps;
    if (IS_ADAM) p.progress->first_bias = bias_after(p.rule.beta1, steps);
    if (IS_ADAM) p.progress->second_bias = bias_after(p.rule.beta2, steps);
  }
  u32 width = p.groups[blockIdx.x / p.blocks_a_group].width;
  Team team = join_team(p, width);
  u32 first_item = p.runs[team.first_run].start, end_item = p.runs[team.end_run].start;
  for (u32 partial = first_item / SEGMENT * 2 + team.number; partial / 2 * SEGMENT < end_item; partial += team.count) {
    // A long run that begins in this stretch covers its last item. Any other covers its first.
    bool first_of_run = partial % 2;
    u32 stretch = partial / 2 * SEGMENT, witness = first_of_run ? stretch + SEGMENT - 1 : stretch;
    if (witness < first_item || witness >= end_item) continue;
    u32 run = p.run_of[witness], run_start = p.runs[run].start, run_end = p.runs[run + 1].start;
    u32 start = stretch + run_start % SEGMENT;
    if (run_end - run_start <= SEGMENT || (run_start >= stretch) != first_of_run || start >= run_end) continue;
    for (u32 column = team.lane * 4; column < width; column += team.lanes * 4)
      store_chunk(partial_of(p, start, first_of_run) + column,
                  sum_segment(p, start, min(start + SEGMENT, run_end), column, width), 4, true);
  }
}

// A run's items, and its row.
struct Target {
  u32 start, end;
  u32* weights;
  float* state;
};

DEVICE Piece load_piece(const UpdateParams& p, const Target& target, u32 column, u32 width) {
  Piece piece = {load_weights(target.weights, column, width)};
  load_moments(piece, target.state, column, width);
  piece.gradient = sum_run(p, target.start, target.end, column, width);
  if (RULE == REGULARIZED_ADAGRAD) piece.gradient = add_scaled(piece.gradient, p.rule.l2, piece.weights);
  return piece;
}

KERNEL(update, UpdateParams) {
  if (p.verdict->kind != SOUND) return;
  const GroupView& group = p.groups[blockIdx.x / p.blocks_a_group];
  u32 width = group.width;
  Team team = join_team(p, width);
  u32 column = team.lane * 4, stride = team.lanes * 4, in_wave = threadIdx.x % WAVE / team.lanes;
  u64 steps = p.progress->steps;
  // The whole wave goes round together, because teams add up their lanes with wave operations.
  for (u32 number = team.first_run + team.number; number - in_wave < team.end_run; number += team.count) {
    bool live = number < team.end_run && column < width;
    Target target = {};
    Piece held = {};
    float rate = 0, moment = 0;
    u32 hash = 0;
    if (live) {
      Run run = p.runs[number];
      target = {run.start, p.runs[number + 1].start, weights_of(group, run.slot), state_of(group, run.slot)};
      if (IS_ROWWISE && team.lane == 0) moment = target.state[second_start(width)];
      held = load_piece(p, target, column, width);
      auto reached = [&](u32 table) { return p.tables[table].first_key <= run.key; };
      const TableEntry& table = p.tables[partition_point(group.first_table + 1, group.end_table, reached) - 1];
      rate = table.learning_rate;
      hash = hash_in(hash_in(table.noise_key, steps), run.key - table.first_key);
    }
    // Only the first chunk stays in registers. A wider row sums its others again for each pass.
    auto each_piece = [&](auto work) {
      if (!live) return;
      work(held, column);
      for (u32 later = column + stride; later < width; later += stride) work(load_piece(p, target, later, width), later);
    };

    Factors factors = {1 - rate * p.rule.decay, rate, 1};
    if (IS_ADAM) factors = {factors.keep, rate / p.progress->first_bias, 1 / p.progress->second_bias};
    if (IS_ROWWISE) {
      float squares = 0;
      each_piece([&](const Piece& piece, u32) { squares = add_products(squares, piece.gradient, piece.gradient); });
      moment = team_sum(moment, team.lanes);
      factors.gain /= add_square(p.rule, factors.correction, moment, team_sum(squares, team.lanes) / width);
      if (live && team.lane == 0) target.state[second_start(width)] = moment;
    }
    if (RULE == REGULARIZED_ADAGRAD && p.rule.max_norm > 0) {
      float squares = 0;
      each_piece([&](const Piece& piece, u32) {
        float4 weights = apply(p.rule, factors, piece).weights;
        squares = add_products(squares, weights, weights);
      });
      float norm = sqrtf(team_sum(squares, team.lanes)), shrink = norm > p.rule.max_norm ? p.rule.max_norm / norm : 1;
      factors = {factors.keep * shrink, factors.gain * shrink, 1};
    }
    each_piece([&](const Piece& piece, u32 at) {
      Piece next = apply(p.rule, factors, piece);
      store_weights(target.weights, at, width, next.weights, p.rule.stochastic, hash);
      store_moments(next, target.state, at, width);
    });
  }
}
