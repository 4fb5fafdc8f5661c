// Forgets the keys of lowest rank in each table that has too many. hotrow-backend's `EvictKeys` describes the method. Until the
// shortlist runs out, the launches that make it anew return at once.
//
// count_shortlist: one thread per entry. Counts each table's keys that are still within its horizon.
// check_shortlist: one thread per table. Reads and zeroes that count. If it is too low, it empties the shortlist.
// open_cuts: one thread per table. Says how many keys its horizon, or else its eviction, must take in.
// count_ranks: one thread per record, or per entry. Counts the keys that have the digits chosen so far, by their next digit.
// choose_digit: one block per table. Reads and zeroes those counts, and writes the cut's next digit.
// shortlist_keys: one thread per record. Lists it if its key is within its table's horizon.
// evict_keys: one thread per entry. Forgets its key if that is within its table's cut.

@group(0) @binding(0) var<uniform> p: EvictParams;
@group(0) @binding(8) var<storage, read_write> cuts: array<Cut>;
@group(0) @binding(9) var<storage, read_write> changed_clock: KeyClock;
@group(0) @binding(10) var<storage, read_write> shortlist: array<u32>;

var<workgroup> counts: array<u32, 256>;

// A rank's words, from the highest.
alias Rank = vec4<u32>;

fn rank_of(record: KeyRecord) -> Rank { return Rank(record.trained_at.yx, digest_of(record.key), record.key.y); }
fn last_of(cut: Cut) -> Rank { return Rank(cut.trained_at.yx, cut.order.yx); }

fn is_word_of(digit: u32) -> vec4<bool> { return vec4(0u, 1u, 2u, 3u) == vec4(digit / 4u); }
fn shift_of(digit: u32) -> u32 { return 24u - 8u * (digit % 4u); }

// Ones in this digit and all after it.
fn ones_from(digit: u32) -> Rank {
    let later = select(Rank(), Rank(NONE), vec4(0u, 1u, 2u, 3u) > vec4(digit / 4u));
    return select(later, Rank(NONE >> (24u - shift_of(digit))), is_word_of(digit));
}

fn cut_of(table: u32) -> u32 { return p.is_eviction * p.table_count + table; }

fn is_within(record: KeyRecord) -> bool {
    if record.count != ADMITTED_KEY { return false; }
    let cut = cuts[cut_of(table_of(record))];
    let is_tie = all(record.trained_at == cut.trained_at);
    return cut.is_set != 0u && (wide_below(record.trained_at, cut.trained_at) || (is_tie && !wide_below(cut.order, rank_of(record).wz)));
}

fn excess_of(table: u32, more: u32) -> u32 {
    let keys = low_word_of(tables[table].census_counters + KEYS);
    return min(keys, max(keys + more, tables[table].max_keys) - tables[table].max_keys);
}

@compute @workgroup_size(BLOCK)
fn count_shortlist(thread: Thread) {
    start_tallies(thread.number.x % BLOCK);
    let entries = low_word_of(p.length_counter);
    for (var entry = thread.number.x; entry < entries; entry += thread_count(thread.blocks)) {
        let record = records[shortlist[entry]];
        if is_within(record) { tally(tables[table_of(record)].digit_counters); }
    }
    end_tallies(thread.number.x % BLOCK);
}

@compute @workgroup_size(BLOCK)
fn check_shortlist(thread: Thread) {
    for (var table = thread.number.x; table < p.table_count; table += thread_count(thread.blocks)) {
        if tables[table].max_keys == NONE { continue; }
        if atomicExchange(&counters[2u * tables[table].digit_counters], 0u) < excess_of(table, 0u) {
            changed_clock.open_digits = p.first_digit + 1u;
            atomicStore(&counters[2u * p.length_counter], 0u);
        }
    }
}

@compute @workgroup_size(BLOCK)
fn open_cuts(thread: Thread) {
    if p.is_eviction == 0u && changed_clock.open_digits == 0u { return; }
    for (var table = thread.number.x; table < p.table_count; table += thread_count(thread.blocks)) {
        var left = excess_of(table, 0u);
        if p.is_eviction != 0u {
            atomicSub(&counters[2u * (tables[table].census_counters + KEYS)], left);
            if left > 0u { changed_clock.open_digits = p.first_digit + 1u; }
            // The digits that a horizon has left open must not take in the keys of later steps.
            if wide_below(changed_clock.now, cuts[table].trained_at) { cuts[table].trained_at = changed_clock.now; }
        } else {
            left = excess_of(table, u32(sqrt(f32(tables[table].max_keys) * f32(max(left, LEAST_EXCESS)))));
        }
        cuts[cut_of(table)] = Cut(ones_from(p.first_digit).yx, Wide(NONE), left, u32(left > 0u));
    }
}

@compute @workgroup_size(BLOCK)
fn count_ranks(thread: Thread) {
    if clock.open_digits <= p.digit { return; }
    start_tallies(thread.number.x % BLOCK);
    let end = select(p.map.rows, low_word_of(p.length_counter), p.is_eviction != 0u);
    for (var number = thread.number.x; number < end; number += thread_count(thread.blocks)) {
        var listed = number;
        if p.is_eviction != 0u { listed = shortlist[number]; }
        let record = records[listed];
        if record.count != ADMITTED_KEY { continue; }
        let cut = cuts[cut_of(table_of(record))];
        if cut.left > 0u && all((rank_of(record) | ones_from(p.digit)) == last_of(cut)) {
            let words = select(Rank(), rank_of(record), is_word_of(p.digit));
            tally(tables[table_of(record)].digit_counters + (((words.x | words.y | words.z | words.w) >> shift_of(p.digit)) & 255u));
        }
    }
    end_tallies(thread.number.x % BLOCK);
}

@compute @workgroup_size(BLOCK)
fn choose_digit(
    @builtin(workgroup_id) block: vec3<u32>,
    @builtin(num_workgroups) blocks: vec3<u32>,
    @builtin(local_invocation_index) lane: u32,
) {
    for (var table = block.x; table < p.table_count; table += blocks.x) {
        var cut = cuts[cut_of(table)];
        for (var value = lane; value < 256u && cut.left > 0u; value += BLOCK) {
            counts[value] = atomicExchange(&counters[2u * (tables[table].digit_counters + value)], 0u);
        }
        workgroupBarrier();
        if cut.left > 0u && lane == 0u {
            var chosen = 0u;
            for (; chosen < 255u && counts[chosen] < cut.left; chosen++) { cut.left -= counts[chosen]; }
            if counts[chosen] == cut.left || p.digit == p.last_digit { cut.left = 0u; }
            let last = last_of(cut) ^ select(Rank(), Rank((255u - chosen) << shift_of(p.digit)), is_word_of(p.digit));
            cuts[cut_of(table)] = Cut(last.yx, last.wz, cut.left, cut.is_set);
            if cut.left > 0u { changed_clock.open_digits = p.digit + 2u; }
        }
        workgroupBarrier();
    }
}

@compute @workgroup_size(BLOCK)
fn shortlist_keys(
    @builtin(workgroup_id) block: vec3<u32>,
    @builtin(num_workgroups) blocks: vec3<u32>,
    @builtin(local_invocation_index) lane: u32,
) {
    if clock.open_digits == 0u { return; }
    for (var tile = block.x * BLOCK; tile < p.map.rows; tile += thread_count(blocks)) {
        var is_listed = false;
        if tile + lane < p.map.rows { is_listed = is_within(records[tile + lane]); }
        var ticket = Ticket();
        start_tallies(lane);
        if is_listed { ticket = tally(p.length_counter); }
        end_tallies(lane);
        if is_listed { shortlist[number_of(ticket)] = tile + lane; }
    }
}

@compute @workgroup_size(BLOCK)
fn evict_keys(thread: Thread) {
    if clock.open_digits == 0u { return; }
    start_tallies(thread.number.x % BLOCK);
    let entries = low_word_of(p.length_counter);
    for (var entry = thread.number.x; entry < entries; entry += thread_count(thread.blocks)) {
        let record = records[shortlist[entry]];
        if !is_within(record) { continue; }
        tally(tables[table_of(record)].event_counters + select(EVICTIONS, EXPIRIES, count_now(record) == 0u));
        forget(shortlist[entry]);
    }
    end_tallies(thread.number.x % BLOCK);
}
