// The cache's directory: how cache.wgsl finds a row's slot and its place, and the counts by which a set chooses its
// rows. A launch sees one page of the sets. hotrow-backend's kernel/cache.rs gives the design, and its records.rs
// explains the constants. On this backend no group spills to its home.

struct GrowingList { count: atomic<u32>, @align(16) moves: array<Move> }
struct Tallies { far: Tally, groups: array<GroupTally> }

@group(0) @binding(0) var<uniform> p: CacheParams;
@group(0) @binding(1) var<storage, read_write> verdict: Verdict;
@group(0) @binding(2) var<storage, read_write> sets: array<Set>;
@group(0) @binding(3) var<storage, read_write> overflow: array<Overflow>;
@group(0) @binding(4) var<storage, read_write> chains: array<atomic<u32>>;
@group(0) @binding(5) var<storage, read_write> free: array<u32>;
@group(0) @binding(6) var<storage, read_write> tally: Tallies;
@group(0) @binding(7) var<storage, read_write> runs: array<Run>;
@group(0) @binding(8) var<storage> group_runs: array<u32>;
@group(0) @binding(9) var<storage, read_write> misses: array<Miss>;
@group(0) @binding(10) var<storage, read_write> loose_victims: GrowingList;
@group(0) @binding(11) var<storage, read_write> fault: Fault;
@group(0) @binding(12) var<storage> groups: array<CacheGroup>;
@group(0) @binding(13) var<storage, read_write> tables: array<TableTally>;
@group(0) @binding(14) var<storage, read_write> map: array<u32>;
// The sorted misses, or the rows that `find_rows` looks up.
@group(0) @binding(15) var<storage, read_write> fetches: GrowingList;
@group(0) @binding(16) var<storage, read_write> miss_ends: array<atomic<u32>>;
@group(0) @binding(17) var<storage, read_write> victims: GrowingList;
@group(0) @binding(18) var<storage, read_write> victim_ends: array<atomic<u32>>;
@group(0) @binding(19) var<storage> position_rows: array<Row>;
@group(0) @binding(20) var<storage, read_write> position_slots: array<Slot>;
@group(0) @binding(21) var<storage, read_write> notes: array<Row>;

// Notes that a capacity was passed, unless an earlier overrun, which may have caused this one, has been noted. The note
// stays for good, since a row may have been lost.
fn note_overrun(kind: u32) {
    if atomicLoad(&tally.far.overrun) == SOUND { atomicMax(&tally.far.overrun, kind); }
}

const BY_ROW = 0u;
const BY_SET = 1u;
const BY_NEAR_ENTRY = 2u;

// The group that has a row, a set or a near entry.
fn group_of(number: Wide, by: u32) -> u32 {
    var first = 1u;
    var end = p.group_count;
    while first < end {
        let middle = (first + end) / 2u;
        var start = groups[middle].first_row;
        if by == BY_SET { start = wide(groups[middle].first_set); }
        if by == BY_NEAR_ENTRY { start = wide(groups[middle].first_entry); }
        if wide_below(number, start) { end = middle; } else { first = middle + 1u; }
    }
    return first - 1u;
}

fn add_count(table: u32, which: u32, amount: u32) {
    if atomicAdd(&tables[table].counts[which][0], amount) > ~amount {
        atomicAdd(&tables[table].counts[which][1], 1u);
    }
}

// Adds one to a count of the table that has the row at its own `place`.
fn note(group: CacheGroup, place: Place, which: u32) {
    let row = wide_add(group.first_row, place);
    var first = group.first_table + 1u;
    var end = group.end_table;
    while first < end {
        let middle = (first + end) / 2u;
        if wide_below(row, tables[middle].first_row) { end = middle; } else { first = middle + 1u; }
    }
    add_count(first - 1u, which, 1u);
}

fn hash_of(number: Wide) -> u32 { return mix_bits(number.x ^ mix_bits(number.y)); }

// The index within this page of one of a group's sets, or NONE. Every `set_index` is an index within the page.
fn in_page(group: CacheGroup, set_number: u32) -> u32 {
    let among_all = group.first_set + set_number;
    return select(NONE, among_all - p.first_set, among_all >= p.first_set && among_all < p.end_set);
}

fn set_index_of(group: CacheGroup, place: Place) -> u32 {
    let turn = mix_bits((place.x / group.sets) ^ mix_bits(place.y));
    return in_page(group, (place.x % group.sets + turn % group.sets) % group.sets);
}

fn slot_of(group: CacheGroup, set_index: u32, way: u32) -> Slot {
    return way * group.sets + p.first_set + set_index - group.first_set;
}

fn slot_of_entry(group: CacheGroup, entry: u32) -> Slot {
    return group.ways + select(group.near_entries + entry - p.near_entries, entry - group.first_entry, entry < p.near_entries);
}

fn place_in(set_index: u32, way: u32) -> Place { return Wide(sets[set_index].low[way], sets[set_index].high[way]); }

// Whether this plan may take the slot that has this state word.
fn is_free(state: u32) -> bool { return state < PIN && (p.is_forward_only == 0u || (state & DIRTY) == 0u); }

// The way that holds the row, or NONE.
fn find_way(set_index: u32, place: Place) -> u32 {
    for (var way = 0u; way < WAYS; way++) {
        if sets[set_index].low[way] == place.x {
            if sets[set_index].high[way] == place.y && (sets[set_index].state[way] & VALID) != 0u { return way; }
        }
    }
    return NONE;
}

fn chain_of(row: Row) -> u32 { return hash_of(row) & (p.chain_count - 1u); }

// The overflow entry that holds the row, or NONE.
fn find_entry(row: Row) -> u32 {
    for (var link = atomicLoad(&chains[chain_of(row)]); link != 0u; link = overflow[link - 1u].next) {
        if all(overflow[link - 1u].row == row) { return link - 1u; }
    }
    return NONE;
}

// Where a row is in the cache: in a way or in an entry, or with no slot in neither.
struct Found { slot: Slot, state: u32, way: u32, entry: u32 }

fn find_row(group: CacheGroup, own: Place, set_index: u32) -> Found {
    let way = find_way(set_index, own);
    if way != NONE { return Found(slot_of(group, set_index, way), sets[set_index].state[way], way, NONE); }
    let entry = find_entry(wide_add(group.first_row, own));
    if entry == NONE { return Found(NONE, 0u, NONE, NONE); }
    return Found(slot_of_entry(group, entry), overflow[entry].state, NONE, entry);
}

// Where the row whose own place is `own` now lies at home.
fn present_place(group: CacheGroup, own: Place) -> Place {
    if group.map_start == NONE { return own; }
    return wide(own.x ^ map[group.map_start + own.x]);
}

// The counter that hash number `which` gives the row in its set's sketch.
fn sketch_counter(place: Wide, which: u32) -> u32 {
    return (((hash_of(place) >> (10u * which)) & 1023u) * 8u * SKETCH_WORDS) >> 10u;
}

fn sketch_count(set_index: u32, counter: u32) -> u32 {
    return (sets[set_index].sketch[counter / 8u] >> (counter % 8u * 4u)) & COUNT_MASK;
}

// How often a row that has no way has been used: the least of its counters.
fn estimate(set_index: u32, place: Wide) -> u32 {
    var count = COUNT_MASK;
    for (var which = 0u; which < SKETCH_HASHES; which++) {
        count = min(count, sketch_count(set_index, sketch_counter(place, which)));
    }
    return count;
}

// Raises the counters of a row that is refused or evicted to at least its count.
fn remember(set_index: u32, place: Wide, count: u32) {
    for (var which = 0u; which < SKETCH_HASHES; which++) {
        let counter = sketch_counter(place, which);
        let known = sketch_count(set_index, counter);
        if known < count { sets[set_index].sketch[counter / 8u] += (count - known) << (counter % 8u * 4u); }
    }
}

// Counts a bid, and looks for bidders that come back, which show that the set's counts are stale. A hot bidder that was
// also the set's last hot one makes the set age at once, and counts towards the end of the era.
fn watch(group: u32, set_index: u32, place: Wide, count: u32) {
    if sets[set_index].watched == hash_of(place) { sets[set_index].clock |= CAME_BACK; }
    if sets[set_index].clock % WATCH_FOR == 0u { sets[set_index].watched = hash_of(place); }
    sets[set_index].clock++;
    if count < HOT_COUNT { return; }
    let clock = sets[set_index].clock;
    let tag = ~hash_of(place) & HOT_TAG;
    if (clock & HOT_TAG) == tag { atomicAdd(&tally.groups[group].returns, 1u); }
    sets[set_index].clock = tag | select(clock & ~HOT_TAG, (clock & ERA) | CAME_BACK | AGE_AFTER, (clock & HOT_TAG) == tag);
}

// After AGE_AFTER bids, halves the set's sketch, and its ways' counts too if a bidder has come back.
fn age_if_due(set_index: u32) {
    if (sets[set_index].clock & ~(CAME_BACK | HOT_TAG | ERA)) < AGE_AFTER { return; }
    for (var word = 0u; word < SKETCH_WORDS; word++) {
        sets[set_index].sketch[word] = (sets[set_index].sketch[word] >> 1u) & 0x77777777u;
    }
    for (var way = 0u; way < WAYS && sets[set_index].clock >= CAME_BACK; way++) {
        let state = sets[set_index].state[way];
        sets[set_index].state[way] = (state & ~COUNT_MASK) | ((state & COUNT_MASK) >> 1u);
    }
    sets[set_index].clock &= ERA;
}

// Zeroes the set's sketch and its ways' counts if they date from an earlier era, when other rows were popular.
fn forget_if_due(set_index: u32, era: u32) {
    if (sets[set_index].clock & ERA) == era { return; }
    for (var word = 0u; word < SKETCH_WORDS; word++) { sets[set_index].sketch[word] = 0u; }
    for (var way = 0u; way < WAYS; way++) { sets[set_index].state[way] &= ~COUNT_MASK; }
    sets[set_index].clock = era;
}

// Updates the hit rates with this plan's, and ends the era if popularity has shifted.
fn weigh_plan(group: u32, rows: u32) {
    let area = &tally.groups[group];
    let listed = atomicLoad(&area.missed);
    // Dividing by `cut` and capping the returns keep every product within 32 bits.
    let cut = rows / ALL_HIT + 1u;
    let evidence = area.evidence + MISSES_A_RETURN * min(atomicExchange(&area.returns, 0u), 1u << 24u);
    if rows == 0u { return; }
    area.recent_rate = (7u * area.recent_rate + (rows - listed) / cut * ALL_HIT / (rows / cut)) / 8u;
    area.evidence = evidence - min(evidence, listed);
    if 4u * area.recent_rate >= 3u * area.usual_rate {
        area.usual_rate = (63u * area.usual_rate + area.recent_rate) / 64u;
        area.evidence = 0u;
    } else if area.evidence > groups[group].sets + LEAST_EVIDENCE {
        area.usual_rate = area.recent_rate;
        area.evidence = 0u;
        area.era = (area.era + ERA_STEP) & ERA;
    }
}
