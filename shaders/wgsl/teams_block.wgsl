// Teams that add up through the block's memory, which works for any size on any device.

var<workgroup> lane_values: array<vec2<f32>, BLOCK>;
var<workgroup> team_sums: array<vec2<f32>, BLOCK>;

// Sums `values` over a team of `lanes` neighbours. Every thread of the block must call it. A team whose first lane
// is not `live` does no work, and its sum is undefined.
fn team_sum(thread: u32, lanes: u32, live: bool, values: vec2<f32>) -> vec2<f32> {
    lane_values[thread] = values;
    workgroupBarrier();
    if live && thread % lanes == 0u {
        // Adds in pairs as a wave would, so that the bits do not depend on whether the device has subgroups.
        for (var distance = 1u; distance < lanes; distance *= 2u) {
            for (var at = thread; at < thread + lanes; at += 2u * distance) {
                lane_values[at] = rounded2(lane_values[at] + lane_values[at + distance]);
            }
        }
        team_sums[thread / lanes] = lane_values[thread];
    }
    workgroupBarrier();
    return team_sums[thread / lanes];
}
