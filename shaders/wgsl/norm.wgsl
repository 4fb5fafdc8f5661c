// square_runs: one team per run, with the parameters and bindings of update.wgsl. Sums the run's gradient with
// run_sums.wgsl; writes its square, or 0 for a key that waits, at the position of the run's first id. pending.wgsl adds the
// squares up by position, so the norm's bits do not depend on the order of the runs, which follows from the placement.

@group(0) @binding(12) var<storage> positions: array<u32>;
@group(0) @binding(13) var<storage, read_write> squares: array<f32>;

@compute @workgroup_size(BLOCK)
fn square_runs(
    @builtin(workgroup_id) block: vec3<u32>,
    @builtin(num_workgroups) blocks: vec3<u32>,
    invocation: Invocation,
) {
    row_width = p.width;
    let thread = index_in_block(invocation);
    if verdict_kind != SOUND { return; }
    let bounds = finished_runs();
    let teams = BLOCK / p.lanes;
    let lane = thread % p.lanes;
    // A whole block leaves the loop together, because teams may add up their lanes across barriers.
    for (var first = bounds.x + block.x * teams; first < bounds.y; first += blocks.x * teams) {
        let number = min(first + thread / p.lanes, bounds.y - 1u);
        let live = first + thread / p.lanes < bounds.y;
        var square = 0.0;
        for (var chunk = lane; live && chunk < chunk_count(); chunk += p.lanes) {
            let sum = sum_run(runs[number].start, runs[number + 1u].start, chunk).one;
            square = rounded(square + dot_product(sum, sum));
        }
        square = team_sum(thread, p.lanes, live, vec2(square)).x;
        if live && lane == 0u { squares[positions[runs[number].start]] = select(square, 0.0, runs[number].row.y == NONE); }
    }
}
