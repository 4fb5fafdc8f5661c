// select_rows: a thread a few units of the outputs of all members. Reads ids and rows; notes the first bad id.
//   The last block to finish reports it, since a second launch would take a small group an eighth longer.
#include "select.h"

struct SelectParams {
  Members members;
  u32 tiles, padding;
};

template <class Unit> DEVICE void select_tile(const Members& members, const MemberView member, u32 tile) {
  Spot spots[SPOTS];
  u64 ids[SPOTS];
  Unit units[SPOTS];
#pragma unroll
  for (u32 k = 0; k < SPOTS; k++) {
    spots[k] = spot_of(member, tile, member.picks, k);
    ids[k] = integer_at(member.ids, member.wide_ids, min(spots[k].row, member.picks - 1));
  }
#pragma unroll
  for (u32 k = 0; k < SPOTS; k++) {
    bool is_there = ids[k] < member.rows && spots[k].row != NONE && spots[k].unit < member.units;
    units[k] = is_there ? static_cast<const Unit*>(member.by_row)[ids[k] * member.units + spots[k].unit] : Unit();
  }
#pragma unroll
  for (u32 k = 0; k < SPOTS; k++) {
    if (spots[k].row == NONE) continue;
    checked_row(members, member, spots[k].row, ids[k]);
    if (spots[k].unit >= member.units) continue;
    store_once(static_cast<Unit*>(member.by_pick) + u64(spots[k].row) * member.units + spots[k].unit, units[k]);
  }
}

KERNEL(select_rows, SelectParams) {
  for (u32 tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) {
    const MemberView& member = member_with(p.members, &MemberView::first_tile, tile);
    if (member.unit_bytes == 16) select_tile<uint4>(p.members, member, tile - member.first_tile);
    else if (member.unit_bytes == 4) select_tile<u32>(p.members, member, tile - member.first_tile);
    else select_tile<u16>(p.members, member, tile - member.first_tile);
  }
  __syncthreads();
  if (threadIdx.x != 0 || atomicAdd(p.members.finished_blocks, 1u) != gridDim.x - 1) return;
  __threadfence();
  report_pick(p.members);
}
