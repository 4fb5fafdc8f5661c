// Teams that fit in a wave, which WGSL calls a subgroup, so that none waits for another. This is an optional feature.

struct Member {
    @builtin(subgroup_id) wave: u32,
    @builtin(subgroup_size) lanes: u32,
    @builtin(subgroup_invocation_id) lane: u32,
}

fn place_in_block(member: Member) -> u32 { return member.wave * member.lanes + member.lane; }

fn team_sum(thread: u32, lanes: u32, live: bool, values: vec2<f32>) -> vec2<f32> {
    var sum = values;
    for (var distance = 1u; distance < lanes; distance *= 2u) { sum += subgroupShuffleXor(sum, distance); }
    return sum;
}
