// Kernels that take a thread for each run of one group.
//
// check_rows: reads the first word of each run's weights and state, if its slot is in this page. Notes in the verdict
//   the first run whose row is UNFETCHED.
// report_rows: one thread. Turns the note into the batch's verdict and fault, unless the batch had already failed.

@group(0) @binding(0) var<uniform> p: RunsParams;
@group(0) @binding(1) var<storage> group_runs: array<u32>;
@group(0) @binding(2) var<storage> runs: array<Run>;
@group(0) @binding(3) var<storage, read_write> verdict: Verdict;
@group(0) @binding(4) var<storage, read_write> fault: Fault;
@group(0) @binding(5) var<storage> page: array<u32>;

@compute @workgroup_size(BLOCK)
fn check_rows(thread: Thread) {
    for (var run = group_runs[p.group] + thread.number.x; run < group_runs[p.group + 1u]; run += thread_count(thread.blocks)) {
        let index = runs[run].slot - p.first.x;
        if index >= p.count { continue; }
        let lacks_state = p.state_pitch > 0u && page[p.state_start + index * p.state_pitch] == UNFETCHED;
        if lacks_state || page[index * p.pitch] == UNFETCHED { atomicMax(&verdict.first_bad_item, ~run); }
    }
}

@compute @workgroup_size(1)
fn report_rows() {
    let bad_run = atomicExchange(&verdict.first_bad_item, 0u);
    if verdict.kind != SOUND || bad_run == 0u { return; }
    verdict.kind = BAD_ROW;
    fault = Fault(runs[~bad_run].row, BAD_ROW, 0u, 0u, 0u, 0u, 0u, 0u, 0u);
}
