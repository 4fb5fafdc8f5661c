// How a block's threads are numbered, on a device whose waves are full. WGSL calls a wave a subgroup. Only the files whose
// names end in `_wave` need that optional feature.

struct Invocation {
    @builtin(subgroup_id) wave: u32,
    @builtin(subgroup_size) lanes: u32,
    @builtin(subgroup_invocation_id) lane: u32,
}

fn index_in_block(invocation: Invocation) -> u32 { return invocation.wave * invocation.lanes + invocation.lane; }
