// init_rows: one thread per word. Writes the initial values of the part of a table that is in one page.

@group(0) @binding(0) var<uniform> p: InitParams;
@group(0) @binding(1) var<storage, read_write> page: array<u32>;

// hotrow-backend's `Distribution` has the rule.
fn normal_steps(bits: u32) -> i32 {
    let more = mix_bits(bits + 0x9e3779b9u);
    let fractions = mix_bits(more + 0x9e3779b9u);
    return i32(((countOneBits(bits) + countOneBits(more)) << 16u) + (fractions >> 16u) + (fractions & 0xffffu)) - 0x20ffff;
}

fn initial_bits(row_hash: u32, column: u32) -> u32 {
    let bits = mix_bits(row_hash ^ mix_bits(column + p.column_salt));
    var steps = bitcast<i32>(bits) >> 8u;
    if p.is_normal != 0u { steps = normal_steps(bits); }
    return select(bitcast<u32>(f32(steps) * p.step), 0u, p.step == 0.0 || column >= p.width);
}

@compute @workgroup_size(BLOCK)
fn init_rows(thread: Thread) {
    for (var number = thread.number.x; number < p.rows * p.words; number += thread_count(thread.blocks)) {
        let key = wide_add(p.first_key, wide(number / p.words));
        let word = number % p.words;
        let row_hash = mix_bits(mix_bits(key.x ^ p.row_salt) + key.y);
        var bits = 0u;
        if p.encoding == FORMAT_F32 { bits = initial_bits(row_hash, word); }
        if p.encoding == FORMAT_F16 || p.encoding == FORMAT_BF16 {
            let odd = narrow(p.encoding, initial_bits(row_hash, 2u * word + 1u));
            bits = narrow(p.encoding, initial_bits(row_hash, 2u * word)) | (odd << 16u);
        }
        page[(p.first_in_page + number / p.words) * p.pitch + word] = bits;
    }
}
