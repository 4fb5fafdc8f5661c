// Teams that add up through the block's memory, which works for any size on any device.

struct Member { @builtin(local_invocation_index) index: u32 }

var<workgroup> lane_values: array<vec2<f32>, BLOCK>;
var<workgroup> team_sums: array<vec2<f32>, BLOCK>;

fn place_in_block(member: Member) -> u32 { return member.index; }

// Sums `values` over a team of `lanes` neighbours. Every thread of the block must call it. A team whose first lane
// is not `live` does no work, and gets anything.
fn team_sum(thread: u32, lanes: u32, live: bool, values: vec2<f32>) -> vec2<f32> {
    lane_values[thread] = values;
    workgroupBarrier();
    if live && thread % lanes == 0u {
        var sum = values;
        for (var other = 1u; other < lanes; other++) { sum += lane_values[thread + other]; }
        team_sums[thread / lanes] = sum;
    }
    workgroupBarrier();
    return team_sums[thread / lanes];
}
