// Teams that add up within a wave, so that no team waits for another.

fn team_sum(thread: u32, lanes: u32, live: bool, values: vec2<f32>) -> vec2<f32> {
    var sum = values;
    for (var distance = 1u; distance < lanes; distance *= 2u) { sum = rounded2(sum + subgroupShuffleXor(sum, distance)); }
    return sum;
}
