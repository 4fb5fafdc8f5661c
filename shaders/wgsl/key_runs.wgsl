// Kernels that visit the key of each run of a batch.
//
// fill_keys: a block takes a tile of one pool's runs. Each thread reads a run's record, and lists the run if its slot is in
//   this page and must be filled. All threads then write the listed slots, a word each.
// name_runs: one thread per run. Reads its record; writes its copy.
// train_keys: one thread per run of any pool. Reads and writes its record, and adds to its table's counters.
// advance_clock: one thread. Counts the step on the map's clock, if it is one.

@group(0) @binding(0) var<uniform> p: KeyRunsParams;
@group(0) @binding(8) var<storage> group_runs: array<u32>;
@group(0) @binding(9) var<storage> runs: array<Run>;
@group(0) @binding(10) var<storage, read_write> named: array<Run>;
@group(0) @binding(11) var<storage, read_write> page: array<u32>;
@group(0) @binding(12) var<storage, read_write> changed_clock: KeyClock;

// A row of the page to fill. With NONE for a table it gets zeros.
struct Filled { key: Key, row: u32, table: u32 }

var<workgroup> listed: atomic<u32>;
var<workgroup> filled: array<Filled, BLOCK>;

fn occurrences_of(run: u32) -> u32 { return runs[run + 1u].start - runs[run].start; }

fn list_if_unfilled(run: u32) {
    let row = runs[run].slot - p.first_slot;
    if row >= p.page_rows { return; }
    let record = records[record_of(runs[run].row)];
    let table = table_of(record);
    let count = count_now(record);
    let waits = tables[table].admit_after > 0u;
    var is_initial = p.filling == FILL_FOR_TRAINING && !waits;
    if p.filling == FILL_ADMITTED { is_initial = waits && raised(table, count, occurrences_of(run)) == ADMITTED_KEY; }
    if count != ADMITTED_KEY && (is_initial || p.filling != FILL_ADMITTED) {
        filled[atomicAdd(&listed, 1u)] = Filled(record.key, row, select(NONE, table, is_initial));
    }
}

fn fill_word(item: Filled, word: u32) {
    if word >= p.words {
        page[p.state_start + item.row * p.state_pitch + word - p.words] = 0u;
    } else if item.table == NONE {
        page[item.row * p.pitch + word] = 0u;
    } else {
        page[item.row * p.pitch + word] = initial_word(tables[item.table].initial, item.key, word);
    }
}

@compute @workgroup_size(BLOCK)
fn fill_keys(
    @builtin(workgroup_id) block: vec3<u32>,
    @builtin(num_workgroups) blocks: vec3<u32>,
    @builtin(local_invocation_index) lane: u32,
) {
    if p.filling == FILL_ADMITTED && verdict_kind != SOUND { return; }
    let end = group_runs[p.end_group];
    let each = p.words + select(p.state_words, 0u, p.filling == FILL_FOR_READING);
    let first = group_runs[p.first_group];
    let tiles = (end - first + BLOCK - 1u) / BLOCK;
    for (var tile = block.x; tile < tiles; tile += blocks.x) {
        if lane == 0u { atomicStore(&listed, 0u); }
        workgroupBarrier();
        // New keys have neighbouring rows. So that all blocks share them, a tile is strands of 4 runs from all over the pool.
        let run = first + (lane / 4u * tiles + tile) * 4u + lane % 4u;
        if run < end { list_if_unfilled(run); }
        workgroupBarrier();
        let words = atomicLoad(&listed) * each;
        for (var number = lane; number < words; number += BLOCK) { fill_word(filled[number / each], number % each); }
        workgroupBarrier();
    }
}

@compute @workgroup_size(BLOCK)
fn name_runs(thread: Thread) {
    let count = group_runs[p.end_group];
    // The run of the padding may follow the last group's, and another ends it.
    for (var number = thread.number.x; number < min(count + 2u, p.id_count + 1u); number += thread_count(thread.blocks)) {
        var run = runs[number];
        if number < count && !wide_below(run.row, p.map.first_row) {
            let record = records[record_of(run.row)];
            run.row = Wide(digest_of(record.key), ((p.first_table + table_of(record)) << 16u) | (record.key.y & 0xffffu));
            if tables[table_of(record)].admit_after > 0u && count_now(record) != ADMITTED_KEY { run.row = Wide(NONE); }
        }
        named[number] = run;
    }
}

@compute @workgroup_size(BLOCK)
fn train_keys(thread: Thread) {
    if verdict_kind != SOUND { return; }
    start_tallies(thread.number.x % BLOCK);
    for (var run = group_runs[p.first_group] + thread.number.x; run < group_runs[p.end_group]; run += thread_count(thread.blocks)) {
        let number = record_of(runs[run].row);
        let record = records[number];
        let table = table_of(record);
        let count = count_now(record);
        let next = raised(table, count, occurrences_of(run));
        if count != ADMITTED_KEY && record.count == ADMITTED_KEY { tally(tables[table].event_counters + EXPIRIES); }
        if count != ADMITTED_KEY && next == ADMITTED_KEY { tally(tables[table].event_counters + ADMISSIONS); }
        if record.count != ADMITTED_KEY && next == ADMITTED_KEY { tally(tables[table].census_counters + KEYS); }
        if record.count == ADMITTED_KEY && next != ADMITTED_KEY { atomicSub(&counters[2u * (tables[table].census_counters + KEYS)], 1u); }
        records[number] = KeyRecord(record.key, wide_add(clock.now, wide(1u)), next, record.state | CHANGED);
    }
    end_tallies(thread.number.x % BLOCK);
}

@compute @workgroup_size(1)
fn advance_clock() {
    let updates = verdict_kind == SOUND && p.id_count > 0u && group_runs[p.end_group] > 0u;
    if updates || (p.counts_idle != 0u && verdict_kind != SKIPPED) { changed_clock.now = wide_add(changed_clock.now, wide(1u)); }
}
