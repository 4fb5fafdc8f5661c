// Finds the norm of a batch's gradient. Each run's square goes to the position of its first id, and the squares are
// added up by position. So the norm's bits do not depend on the order of the runs, which follows from the placement.
//
// sum_segments: as in update.cu.
// square_runs: a team of lanes per run. Reads terms and the gradient, or the partial sums; writes the run's square,
//   or 0 for a key that waits.
// add_squares: reads `count` squares; writes each block's total. Given `norm`, its one block writes that instead.
constexpr bool WHOLE = false;
#include "run_sums.h"

constexpr u32 RUN_ROWS_IN_FLIGHT = 4;

KERNEL_FITTING(4, sum_segments, NormParams) {
  if (p.sums.verdict->kind == SOUND) sum_each_segment(p.sums);
}

KERNEL(square_runs, NormParams) {
  if (p.sums.verdict->kind != SOUND) return;
  Team team = join_team(p.sums, 1);
  u32 teams = p.sums.blocks_a_group * BLOCK / team.lanes, in_wave = threadIdx.x % WAVE / team.lanes;
  u32 number = team.first_run + (blockIdx.x % p.sums.blocks_a_group * BLOCK + threadIdx.x) / team.lanes;
  // A whole wave leaves the loop together, because teams add up their lanes with wave operations.
  for (; number - in_wave < team.end_run; number += teams) {
    bool live = number < team.end_run;
    u32 start = live ? p.sums.runs[number].start : 0, end = live ? p.sums.runs[number + 1].start : 0;
    float square = 0;
    for (u32 column = team.column; live && column < team.width; column += team.stride) {
      float4 sum[1] = {};
      sum_run<RUN_ROWS_IN_FLIGHT>(p.sums, team, start, end, column, sum);
      square = add_products(square, sum[0], sum[0]);
    }
    square = team_sum(square, team.lanes);
    if (live && team.column == 0) p.squares[p.positions[start]] = p.sums.runs[number].row == ~0ull ? 0 : square;
  }
}

KERNEL(add_squares, NormParams) {
  float sum = 0, total;
  FOR_EACH(index, 0, p.count) sum += p.squares[index];
  block_scan(sum, total);
  if (threadIdx.x != 0) return;
  if (!p.norm) p.totals[blockIdx.x] = total;
  else *p.norm = p.sums.verdict->kind == SKIPPED || !is_finite(total) ? __uint_as_float(0x7f800000u) : sqrtf(total);
}
