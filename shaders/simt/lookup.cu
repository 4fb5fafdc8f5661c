// Pools a request that check_lookup has checked, straight from the caller's ids. It changes no row, and nothing in the
// cache. Bags are summed in position order, so the bits are those of pool.cu.
//
// look_up: a team of lanes takes some columns of one bag, or of one position of a sequence. The lanes first find a few of
//   the bag's rows each, and then all add up all those rows. Reads the ids, offsets and weights, the rows, any patch, and
//   if it SEARCHES the map of keys and the cache's directory. Writes the output and the notes.
// look_up_long: takes the bags of at least `long_bag` ids, which `look_up` leaves out.
#include "directory.h"
#include "key_map.h"
#include "long_bags.h"

// A unit is the columns that one load brings. A lane holds several units of narrow weights, to spread the cost of each row.
constexpr u32 UNIT_CHUNKS = ENCODING == FORMAT_INT4 ? 2 : 1, UNIT_COLUMNS = 4 * UNIT_CHUNKS;
constexpr u32 UNIT_WORDS = ENCODING == FORMAT_F32 ? 4 : IS_QUANTIZED ? 1 : 2;
constexpr u32 CHUNKS = ENCODING == FORMAT_F32 ? 1 : IS_QUANTIZED ? QUANTIZED_CHUNKS : 2;
constexpr u32 UNITS = CHUNKS / UNIT_CHUNKS, ROWS_IN_FLIGHT = 4, FOUND_BY_LANE = 4;

DEVICE u32 offset(const LookupParams& p, u32 bag) { return p.offsets ? u32(integer_at(p.offsets, p.wide_offsets, bag)) : bag; }

DEVICE const u32* cached_row(const LookupParams& p, const LookupGroup& group, u32 number, Place place, u32 position) {
  if (!p.cache.groups) return group.home + place * group.home_pitch;
  const CacheGroup cache = p.cache.groups[number];
  if (p.notes && position % p.note_stride == 0) p.notes[position / p.note_stride] = cache.first_row + place;
  Slot slot = find_row(p.cache, cache, place, set_of(cache, place)).slot;
  return slot == NONE ? group.home + present_place(p.cache, cache, place) * group.home_pitch : weights_of(group.slots, slot);
}

// The patch's cell for an id, or else an empty one. hotrow-backend's `kernel/patch.rs` has the same search.
DEVICE PatchCell patch_cell(const LookupParams& p, u64 id, u32 owner) {
  for (u32 at = mix((mix(u32(id) ^ p.patch_salt) + u32(id >> 32)) ^ owner);; at++) {
    PatchCell cell = p.patch[at & p.last_patch_cell];
    if (cell.owner == 0 || (cell.id == id && cell.owner == owner)) return cell;
  }
}

DEVICE Addend addend_of(const LookupParams& p, const Feature& feature, u32 position, Key id) {
  const LookupGroup& group = p.groups[feature.group - p.first_group];
  bool is_keyed = SEARCHES && feature.rows == 0;
  if (!is_keyed && id >= feature.rows) return {nullptr, 0};
  float weight = WEIGHTED ? p.weights[position] : 1;
  if (is_keyed && p.has_padding && id == p.padding) return {nullptr, weight};
  if (p.patch) {
    PatchCell cell = patch_cell(p, is_keyed ? id : feature.first_row + id, is_keyed ? u32(feature.first_row) + 2 : 1);
    if (cell.owner != 0 && cell.row == NONE) return {nullptr, weight};
    if (cell.owner != 0) return {p.patch_rows + p.patch_starts[feature.group] + u64(cell.row) * group.home_pitch, weight};
  }
  Place place = feature.first_row - group.first_row + id;
  if (is_keyed) {
    u32 table = u32(feature.first_row), record = find_admitted(p.map, table, id);
    if (record == NONE) return {nullptr, weight};
    place = record - p.map.tables[table].first_record;
  }
  if (SEARCHES && group.home) return {cached_row(p, group, feature.group, place, position), weight};
  return {group.slots.weights + place * group.slots.pitch, weight};
}

DEVICE u32 teams_a_bag(const LookupGroup& group) { return ((group.width - 1) / (4 * CHUNKS) >> group.lane_bits) + 1; }

// What one team sums.
struct Task {
  const Feature* feature;
  u32 start, end, element, first_unit;
  // Whether it writes a result.
  bool is_live;
};

DEVICE Task task_of_bag(const LookupParams& p, const LookupGroup& group, bool is_refused) {
  u32 block = blockIdx.x - group.first_block, team = (block % group.blocks_a_feature * BLOCK + threadIdx.x) >> group.lane_bits;
  const Feature* feature = p.grouped_features + group.first_feature + block / group.blocks_a_feature;
  u32 sample = team / teams_a_bag(group), bag = feature->first_bag * p.samples + sample;
  if (sample >= p.samples) return {feature};
  u32 start = offset(p, bag), end = offset(p, bag + 1), first_unit = team % teams_a_bag(group) * UNITS << group.lane_bits;
  if (is_refused) start = end = 0;
  if (end - start >= p.long_bag) return {feature};
  return {feature, start, end, feature->first_element + sample * feature->pitch, first_unit, true};
}

// All the groups of a sequence have one width, so `group` is any of them.
DEVICE Task task_of_position(const LookupParams& p, const LookupGroup& group, bool is_refused) {
  u64 team = thread_number() >> group.lane_bits;
  if (team >= u64(p.id_count) * teams_a_bag(group)) return {p.features};
  u32 position = u32(team) / teams_a_bag(group), first_unit = u32(team) % teams_a_bag(group) * UNITS << group.lane_bits;
  auto is_past = [&](u32 feature) { return offset(p, (feature + 1) * p.samples) <= position; };
  u32 number = is_refused ? p.feature_count : partition_point(0, p.feature_count, is_past);
  if (number == p.feature_count) return {p.features, 0, 0, position * group.width, first_unit, true};
  bool is_ours = p.features[number].group - p.first_group < p.group_count;
  return {p.features + number, position, position + is_ours, position * group.width, first_unit, is_ours};
}

// Adds COUNT rows to a lane's sums, whose units start so many `words` into a row's weights or codes. The sums are shrunk
// unless they are WEIGHTED, since a product could then underflow.
template <bool ALIGNED, u32 COUNT>
DEVICE void add_rows(const u32* const* rows, const float* weights, const u32 (&words)[UNITS], u32 width, float4 (&sums)[CHUNKS]) {
  Stored stored[COUNT][UNITS];
#pragma unroll
  for (u32 k = 0; k < COUNT; k++) {
    auto load = [&, row = rows[k]](u32 word) {
      return row ? load_stored(in_global(row + word), 0, width - word / UNIT_WORDS * UNIT_COLUMNS, ALIGNED) : Stored{};
    };
    // The units of a row share its header, which is then loaded and decoded only once.
    Stored first = IS_QUANTIZED ? load(0) : Stored{};
#pragma unroll
    for (u32 unit = 0; unit < UNITS; unit++) stored[k][unit] = with_header_of(first, load(words[unit]));
  }
#pragma unroll
  for (u32 k = 0; k < COUNT; k++) {
#pragma unroll
    for (u32 chunk = 0; chunk < CHUNKS; chunk++) {
      float4 shrunk = decode_shrunk(stored[k][chunk / UNIT_CHUNKS], chunk % UNIT_CHUNKS * 4);
      sums[chunk] = add_scaled(sums[chunk], WEIGHTED ? weights[k] : 1, WEIGHTED ? restored(shrunk) : shrunk);
    }
  }
}

template <bool ALIGNED>
DEVICE void add_found(const u32* const* rows, const float* weights, u32 count, const u32 (&words)[UNITS], u32 width,
                      float4 (&sums)[CHUNKS]) {
  u32 done = 0;
  for (; done + ROWS_IN_FLIGHT <= count; done += ROWS_IN_FLIGHT)
    add_rows<ALIGNED, ROWS_IN_FLIGHT>(rows + done, weights + (WEIGHTED ? done : 0), words, width, sums);
#pragma unroll 1
  for (; done < count; done++) add_rows<ALIGNED, 1>(rows + done, weights + (WEIGHTED ? done : 0), words, width, sums);
}

KERNEL_FITTING(4, look_up, LookupParams) {
  __shared__ const u32* found_rows[BLOCK * FOUND_BY_LANE];
  __shared__ float found_weights[WEIGHTED ? BLOCK * FOUND_BY_LANE : 1];
  u32 verdict = p.verdict->kind;
  bool is_marked = p.marks_bad_output && verdict != SOUND, is_refused = is_marked || verdict == BAD_OFFSET;
  auto is_reached = [&](u32 group) { return p.groups[group].first_block <= blockIdx.x; };
  const LookupGroup& group = p.groups[p.sequence ? 0 : partition_point(1, p.group_count, is_reached) - 1];
  const Task task = p.sequence ? task_of_position(p, group, is_refused) : task_of_bag(p, group, is_refused);
  const u32 lanes = 1u << group.lane_bits, lane = threadIdx.x & (lanes - 1), width = group.width;
  const u32 room = lanes * FOUND_BY_LANE, shared = (threadIdx.x - lane) * FOUND_BY_LANE;

  // A unit past the row's end loads the last one again, and is not stored.
  u32 words[UNITS];
#pragma unroll
  for (u32 unit = 0; unit < UNITS; unit++) {
    words[unit] = min(task.first_unit + unit * lanes + lane, (width - 1) / UNIT_COLUMNS) * UNIT_WORDS;
    keep_in_register(words[unit]);
  }
  // Adding to -0 keeps the sign of a zero, as a copy of a row must.
  float first = is_marked ? __uint_as_float(UNFETCHED) : p.sequence && task.start < task.end ? -0.0f : 0.0f;
  float4 sums[CHUNKS];
#pragma unroll
  for (u32 chunk = 0; chunk < CHUNKS; chunk++) sums[chunk] = make_float4(first, first, first, first);

  // A whole wave leaves the loop together, because its lanes meet in it.
  for (u32 start = task.start; wave_ballot(start < task.end) != 0; start = min(start + room, task.end)) {
    u32 count = min(room, task.end - start);
    Key ids[FOUND_BY_LANE];
#pragma unroll
    for (u32 k = 0; k < FOUND_BY_LANE; k++)
      ids[k] = k * lanes + lane < count ? integer_at(p.ids, p.wide_ids, start + k * lanes + lane) : 0;
#pragma unroll
    for (u32 k = 0; k < FOUND_BY_LANE; k++) {
      u32 index = k * lanes + lane;
      if (index >= count) break;
      Addend addend = addend_of(p, *task.feature, start + index, ids[k]);
      found_rows[shared + index] = addend.row;
      if (WEIGHTED) found_weights[shared + index] = addend.weight;
    }
    wave_barrier();
    const float* weights = found_weights + (WEIGHTED ? shared : 0);
    if (IS_QUANTIZED || width % 4 == 0) add_found<true>(found_rows + shared, weights, count, words, width, sums);
    else add_found<false>(found_rows + shared, weights, count, words, width, sums);
    wave_barrier();
  }

#pragma unroll
  for (u32 chunk = 0; chunk < CHUNKS; chunk++) {
    u32 column = (task.first_unit + chunk / UNIT_CHUNKS * lanes + lane) * UNIT_COLUMNS + chunk % UNIT_CHUNKS * 4;
    float4 sum = WEIGHTED ? sums[chunk] : restored(sums[chunk]);
    if (task.is_live && column < width) store_sum(p, task.element + column, width, column, task.end - task.start, sum);
  }
}

KERNEL(look_up_long, LookupParams) {
  if (p.verdict->kind == BAD_OFFSET || (p.marks_bad_output && p.verdict->kind != SOUND)) return;
  u32 bag = own_long_bag(p, [&](u32 index) { return offset(p, index); });
  if (bag == NONE) return;
  const Feature feature = p.features[bag / p.samples];
  u32 start = offset(p, bag), end = offset(p, bag + 1), first_column = first_long_column(p.blocks_a_bag);
  if (feature.group - p.first_group >= p.group_count || first_column >= feature.width) return;
  auto find = [&](u32 position) { return addend_of(p, feature, position, integer_at(p.ids, p.wide_ids, position)); };
  sum_long_bag(start, end, first_column, feature.width, find, [&](u32 column, float4 sum) {
    store_sum(p, feature.first_element + bag % p.samples * feature.pitch + column, feature.width, column, end - start, sum);
  });
}
