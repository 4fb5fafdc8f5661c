// What the kernels of keyed tables share. hotrow-backend's `key_map.rs` describes the map, and has the same functions.

@group(0) @binding(1) var<uniform> clock: KeyClock;
@group(0) @binding(2) var<uniform> verdict_kind: u32;
@group(0) @binding(3) var<storage> tables: array<KeyTable>;
@group(0) @binding(4) var<storage, read_write> records: array<KeyRecord>;
@group(0) @binding(5) var<storage, read_write> free: array<u32>;
@group(0) @binding(6) var<storage, read_write> index: array<atomic<u32>>;

fn table_of(record: KeyRecord) -> u32 { return (record.state & OWNER) - 1u; }

fn count_now(record: KeyRecord) -> u32 {
    return select(0u, record.count, wide_below(clock.now, wide_add(record.trained_at, tables[table_of(record)].expire_after)));
}

fn raised(table: u32, count: u32, occurrences: u32) -> u32 {
    return select(count + occurrences, ADMITTED_KEY, count == ADMITTED_KEY || count + occurrences >= tables[table].admit_after);
}

fn digest_of(key: Key) -> u32 { return mix_bits(key.x + mix_bits(key.y)); }

fn first_cell(table: u32, key: Key) -> u32 {
    return mix_bits(mix_bits(key.x ^ mix_bits(p.map.salt + table)) + key.y) & p.map.last_cell;
}

// The record of a pool's row.
fn record_of(row: Row) -> u32 { return row.x - p.map.first_row.x; }

fn forget(record: u32) {
    records[record].count = 0u;
    records[record].state |= CHANGED;
}

// Moves a key to a free record.
fn move_key(source: u32, destination: u32) {
    let moved = records[source];
    records[destination] = KeyRecord(moved.key, moved.trained_at, moved.count, moved.state | CHANGED);
    records[source].count = 0u;
    records[source].state = CHANGED;
}
