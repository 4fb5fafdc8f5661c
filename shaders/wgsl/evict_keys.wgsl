// Finds the keys of lowest rank in each table that has too many, a byte of the rank at a time, and forgets them. A launch
// returns at once if no table's cut is open.
//
// open_cuts: one thread per table. Opens the cut of a table whose counter says that it may be over its limit.
// count_ranks: one thread per record. Counts the admitted keys that have the digits chosen so far, by their next digit.
// choose_digit: one thread per table. Reads and zeroes those counts, and writes the cut's next digit.
// evict_keys: one thread per record. Forgets its key if the rank is within its table's cut.

@group(0) @binding(0) var<uniform> p: EvictParams;
@group(0) @binding(8) var<storage, read_write> cuts: array<Cut>;
@group(0) @binding(9) var<storage, read_write> changed_clock: KeyClock;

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

@compute @workgroup_size(BLOCK)
fn open_cuts(thread: Thread) {
    for (var table = thread.number.x; table < p.table_count; table += thread_count(thread.blocks)) {
        let may_be_over = low_word_of(tables[table].census_counters + KEYS) > tables[table].max_keys;
        cuts[table] = Cut(ones_from(p.first_digit).yx, Wide(NONE), u32(may_be_over), 0u);
        if may_be_over { changed_clock.open_digits = p.first_digit + 1u; }
    }
}

@compute @workgroup_size(BLOCK)
fn count_ranks(thread: Thread) {
    if clock.open_digits <= p.digit { return; }
    start_tallies(thread.number.x % BLOCK);
    for (var number = thread.number.x; number < p.map.rows; number += thread_count(thread.blocks)) {
        let record = records[number];
        if record.count != ADMITTED_KEY { continue; }
        let cut = cuts[table_of(record)];
        if cut.left > 0u && all((rank_of(record) | ones_from(p.digit)) == last_of(cut)) && count_now(record) == ADMITTED_KEY {
            let words = select(Rank(), rank_of(record), is_word_of(p.digit));
            tally(tables[table_of(record)].digit_counters + (((words.x | words.y | words.z | words.w) >> shift_of(p.digit)) & 255u));
        }
    }
    end_tallies(thread.number.x % BLOCK);
}

@compute @workgroup_size(BLOCK)
fn choose_digit(thread: Thread) {
    for (var number = thread.number.x; number < p.table_count; number += thread_count(thread.blocks)) {
        var cut = cuts[number];
        if cut.left == 0u { continue; }
        let table = tables[number];
        if p.digit == p.first_digit {
            var keys = 0u;
            for (var value = 0u; value < 256u; value++) { keys += low_word_of(table.digit_counters + value); }
            cut.left = keys - min(keys, table.max_keys);
            cut.is_set = u32(cut.left > 0u);
            add_to(table.event_counters + EVICTIONS, cut.left);
            atomicStore(&counters[2u * (table.census_counters + KEYS)], keys - cut.left);
        }
        var chosen = NONE;
        for (var value = 0u; value < 256u; value++) {
            let count = atomicExchange(&counters[2u * (table.digit_counters + value)], 0u);
            if chosen == NONE && count >= cut.left { chosen = value; }
            if chosen == NONE || (chosen == value && count == cut.left) { cut.left -= count; }
        }
        let last = last_of(cut) ^ select(Rank(), Rank((255u - chosen) << shift_of(p.digit)), is_word_of(p.digit));
        cuts[number] = Cut(last.yx, last.wz, cut.left, cut.is_set);
        if cut.left > 0u { changed_clock.open_digits = p.digit + 2u; }
    }
}

@compute @workgroup_size(BLOCK)
fn evict_keys(thread: Thread) {
    if clock.open_digits == 0u { return; }
    for (var number = thread.number.x; number < p.map.rows; number += thread_count(thread.blocks)) {
        let record = records[number];
        if record.count != ADMITTED_KEY { continue; }
        let cut = cuts[table_of(record)];
        let is_tie = all(record.trained_at == cut.trained_at);
        let is_within = wide_below(record.trained_at, cut.trained_at) || (is_tie && !wide_below(cut.order, rank_of(record).wz));
        if cut.is_set != 0u && is_within && count_now(record) == ADMITTED_KEY { forget(number); }
    }
}
