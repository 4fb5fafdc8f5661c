// Loads and stores chunks a word at a time, which suits rows of any encoding and width.

alias Unit = u32;

// The indices of a Stored's words. Words past the end of the chunk or the row repeat the index of the last.
fn word_indices(start: u32, chunk: u32) -> vec4<u32> {
    if ENCODING == FORMAT_F32 { return chunk_indices(start + 4u * chunk, chunk); }
    if ENCODING == FORMAT_F16 || ENCODING == FORMAT_BF16 {
        let words = (row_width + 1u) / 2u;
        return (start + min(2u * chunk + vec2(0u, 1u), vec2(words - 1u))).xyyy;
    }
    let chunks_a_word = select(2u, 1u, ENCODING == FORMAT_INT8);
    return (start + vec2(0u, 1u + chunk / chunks_a_word)).xyyy;
}

fn load_stored(page: u32, start: u32, chunk: u32) -> Stored {
    let at = word_indices(start, chunk);
    return Stored(unit_at(page, at.x), unit_at(page, at.y), unit_at(page, at.z), unit_at(page, at.w));
}

fn load_own(start: u32, chunk: u32) -> Stored {
    let at = word_indices(start, chunk);
    return Stored(weights[at.x], weights[at.y], weights[at.z], weights[at.w]);
}

fn store_own(start: u32, chunk: u32, stored: Stored) {
    let at = word_indices(start, chunk);
    // Indices past the row's end repeat its last word, so the true last word must be written last.
    if ENCODING == FORMAT_F32 {
        weights[at.w] = stored.w;
        weights[at.z] = stored.z;
    }
    weights[at.y] = stored.y;
    weights[at.x] = stored.x;
}
