// Rows of f32 whose width is a multiple of 4: a chunk is one access.

alias Unit = vec4<u32>;

fn unit_of(row: u32, chunk: u32, page: PageEntry) -> u32 { return (row - page.start) * (page.pitch / 4u) + chunk; }

fn load_two(row: u32, chunk: u32, apart: u32) -> StoredTwo {
    #find page(row): let at = unit_of(row, chunk, p.page$); return StoredTwo(page$[at], page$[at + apart]);
}

fn load_own(row: u32, chunk: u32) -> Stored {
    #find page(row): return weights$[unit_of(row, chunk, p.page$)];
}

fn store_own(row: u32, chunk: u32, stored: Stored) {
    #find page(row): weights$[unit_of(row, chunk, p.page$)] = stored;
}
