// A row's initial weights. hotrow-backend's `init.rs` has the rule.

fn normal_steps(bits: u32) -> i32 {
    let more = mix_bits(bits + 0x9e3779b9u);
    let fractions = mix_bits(more + 0x9e3779b9u);
    return i32(((countOneBits(bits) + countOneBits(more)) << 16u) + (fractions >> 16u) + (fractions & 0xffffu)) - 0x20ffff;
}

fn initial_bits(values: InitialValues, row_hash: u32, column: u32) -> u32 {
    let bits = mix_bits(row_hash ^ mix_bits(column + values.column_salt));
    var steps = bitcast<i32>(bits) >> 8u;
    if values.is_normal != 0u { steps = normal_steps(bits); }
    return select(bitcast<u32>(f32(steps) * values.step), 0u, values.step == 0.0 || column >= p.width);
}

fn initial_word(values: InitialValues, key: Key, word: u32) -> u32 {
    let row_hash = mix_bits(mix_bits(key.x ^ values.row_salt) + key.y);
    if p.encoding == FORMAT_F32 { return initial_bits(values, row_hash, word); }
    if p.encoding != FORMAT_F16 && p.encoding != FORMAT_BF16 { return 0u; }
    let odd = narrow(p.encoding, initial_bits(values, row_hash, 2u * word + 1u));
    return narrow(p.encoding, initial_bits(values, row_hash, 2u * word)) | (odd << 16u);
}
