// Loads and stores chunks a word at a time, which suits rows of any encoding and width.

alias Unit = u32;

// The indices in its page of a Stored's words. Words past the end of the chunk or the row repeat the index of the last.
fn words_of(row: u32, chunk: u32, page: PageEntry) -> vec4<u32> {
    let start = (row - page.start) * page.pitch;
    if ENCODING == FORMAT_F32 { return chunk_indices(start + 4u * chunk, chunk); }
    if ENCODING == FORMAT_F16 || ENCODING == FORMAT_BF16 {
        let words = (row_width + 1u) / 2u;
        return (start + min(2u * chunk + vec2(0u, 1u), vec2(words - 1u))).xyyy;
    }
    let chunks_a_word = select(2u, 1u, ENCODING == FORMAT_INT8);
    return (start + vec2(0u, 1u + chunk / chunks_a_word)).xyyy;
}

#each page: fn load_from$(at: vec4<u32>) -> Stored { return Stored(page$[at.x], page$[at.y], page$[at.z], page$[at.w]); }
#each page: fn load_own_from$(at: vec4<u32>) -> Stored { return Stored(weights$[at.x], weights$[at.y], weights$[at.z], weights$[at.w]); }
// Indices past the row's end repeat its last word, so the true last word must be written last.
#each page: fn store_high_to$(at: vec4<u32>, stored: Stored) { weights$[at.w] = stored.w; weights$[at.z] = stored.z; }
#each page: fn store_low_to$(at: vec4<u32>, stored: Stored) { weights$[at.y] = stored.y; weights$[at.x] = stored.x; }
#each page: fn store_to$(at: vec4<u32>, stored: Stored) { if ENCODING == FORMAT_F32 { store_high_to$(at, stored); } store_low_to$(at, stored); }

fn load_two(row: u32, chunk: u32, apart: u32) -> StoredTwo {
    #find page(row): return StoredTwo(load_from$(words_of(row, chunk, p.page$)), load_from$(words_of(row, chunk + apart, p.page$)));
}

fn load_own(row: u32, chunk: u32) -> Stored {
    #find page(row): return load_own_from$(words_of(row, chunk, p.page$));
}

fn store_own(row: u32, chunk: u32, stored: Stored) {
    #find page(row): store_to$(words_of(row, chunk, p.page$), stored);
}
