// The backward pass of a grouped select. Each member's picks are sorted by row, by group_ids.cu, between the first
// two kernels. A bad id sorts as row 0, with the position NONE.
//
// number_picks: a block a tile of the sort. Reads ids; writes rows, positions and the tile's span.
// find_starts: a thread a row, and one more a member. Writes where its picks start. Reports the first bad id.
// sum_long_picks: a thread a unit of every SEGMENT sorted picks. At most one segment that is not its row's first starts
//   among those: it writes that one's sum.
// sum_picks: a thread a unit of a row. Sums its first segment, adds the others' sums, and writes the result.
#include "select.h"

// Loads that a thread has in flight.
constexpr u32 AT_ONCE = 4;

struct SumParams {
  Members members;
  u32 *rows, *positions, *starts;
  TileSpan* spans;
  float* partials;
  u32 format, start_count, tiles, segment_tiles;
};

KERNEL(number_picks, SumParams) {
  const MemberView member = member_with(p.members, &MemberView::first_sort_tile, blockIdx.x);
  u32 first = (blockIdx.x - member.first_sort_tile) * TILE, end = min(first + TILE, member.picks);
  for (u32 position = first + threadIdx.x; position < end; position += BLOCK) {
    u32 row = checked_row(p.members, member, position, integer_at(member.ids, member.wide_ids, position));
    p.rows[member.first_pick + position] = row == NONE ? 0 : row;
    p.positions[member.first_pick + position] = row == NONE ? NONE : position;
  }
  if (threadIdx.x != 0) return;
  u32 end_tile = member.first_sort_tile + (member.picks + TILE - 1) / TILE;
  p.spans[blockIdx.x] = {member.first_pick + first, member.first_pick + end, member.first_sort_tile, end_tile};
}

KERNEL(find_starts, SumParams) {
  if (thread_number() == 0) report_pick(p.members);
  FOR_EACH(start, 0, p.start_count) {
    const MemberView& member = member_with(p.members, &MemberView::first_start, start);
    const u32 *rows = p.rows + member.first_pick, row = start - member.first_start;
    p.starts[start] = partition_point(0, member.picks, [&](u32 item) { return rows[item] < row; });
  }
}

// Sums units of N values of the format F.
template <class F, u32 N> struct Summer {
  typedef Pack<typename F::Stored, N> Unit;
  typedef Pack<float, N> Sums;

  DEVICE Sums* partial(const SumParams& p, const MemberView& member, u32 item, u32 unit) {
    return reinterpret_cast<Sums*>(p.partials + member.first_partial) + u64(item / SEGMENT) * member.units + unit;
  }

  // The segment that starts at the sorted pick `first`, of a row whose picks end at `end`.
  DEVICE Sums segment(const SumParams& p, const MemberView& member, u32 first, u32 end, u32 unit) {
    Sums sums = {};
    end = min(end, first + SEGMENT);
#pragma unroll 1
    for (u32 item = first; item < end; item += AT_ONCE) {
      u32 positions[AT_ONCE];
      Unit units[AT_ONCE] = {};
#pragma unroll
      for (u32 k = 0; k < AT_ONCE; k++) positions[k] = item + k < end ? p.positions[member.first_pick + item + k] : NONE;
#pragma unroll
      for (u32 k = 0; k < AT_ONCE; k++)
        if (positions[k] != NONE) units[k] = static_cast<const Unit*>(member.by_pick)[u64(positions[k]) * member.units + unit];
#pragma unroll
      for (u32 k = 0; k < AT_ONCE * N; k++) sums.each[k % N] += F::widen(units[k / N].each[k % N]);
    }
    return sums;
  }

  DEVICE void sum_segment(const SumParams& p, const MemberView& member, Spot spot) {
    u32 from = spot.row * SEGMENT;
    const u32* starts = p.starts + member.first_start + p.rows[member.first_pick + from];
    u32 first = from + starts[0] % SEGMENT;
    if (first <= starts[0] || first >= starts[1]) return;
    *partial(p, member, first, spot.unit) = segment(p, member, first, starts[1], spot.unit);
  }

  DEVICE void sum_row(const SumParams& p, const MemberView& member, Spot spot) {
    u32 first = p.starts[member.first_start + spot.row], end = p.starts[member.first_start + spot.row + 1];
    Sums sums = segment(p, member, first, end, spot.unit);
#pragma unroll 2
    for (u32 item = first + SEGMENT; item < end; item += SEGMENT) {
      Sums more = *partial(p, member, item, spot.unit);
#pragma unroll
      for (u32 k = 0; k < N; k++) sums.each[k] += more.each[k];
    }
    Unit unit;
#pragma unroll
    for (u32 k = 0; k < N; k++) unit.each[k] = F::narrow(sums.each[k]);
    static_cast<Unit*>(member.by_row)[u64(spot.row) * member.units + spot.unit] = unit;
  }
};

// Calls `work` with the member's Summer and each of the thread's units of a tile.
template <class Work> DEVICE void for_each_spot(const SumParams& p, const MemberView& member, u32 tile, u32 rows, Work work) {
  auto with = [&](auto summer) {
#pragma unroll 1
    for (u32 k = 0; k < SPOTS; k++) {
      Spot spot = spot_of(member, tile, rows, k);
      if (spot.row != NONE && spot.unit < member.units) work(summer, spot);
    }
  };
  with_format(p.format, [&](auto format) {
    typedef decltype(format) F;
    constexpr u32 BYTES = sizeof(typename F::Stored);
    if (member.unit_bytes == 16) with(Summer<F, 16 / BYTES>());
    else if (member.unit_bytes == 4 || BYTES == 4) with(Summer<F, 4 / BYTES>());
    else with(Summer<F, 1>());
  });
}

KERNEL(sum_long_picks, SumParams) {
  for (u32 tile = blockIdx.x; tile < p.segment_tiles; tile += gridDim.x) {
    const MemberView member = member_with(p.members, &MemberView::first_segment_tile, tile);
    for_each_spot(p, member, tile - member.first_segment_tile, (member.picks + SEGMENT - 1) / SEGMENT,
                  [&](auto summer, Spot spot) { summer.sum_segment(p, member, spot); });
  }
}

KERNEL(sum_picks, SumParams) {
  for (u32 tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) {
    const MemberView member = member_with(p.members, &MemberView::first_tile, tile);
    for_each_spot(p, member, tile - member.first_tile, member.rows,
                  [&](auto summer, Spot spot) { summer.sum_row(p, member, spot); });
  }
}
