// Rows of 16-bit weights whose width is a multiple of 4: a chunk is one access.

alias Unit = vec2<u32>;

fn load_stored(page: u32, row: u32, chunk: u32) -> Stored { return unit_at(page, row * chunk_count() + chunk).xyxy; }
fn load_own(row: u32, chunk: u32) -> Stored { return weights[row * chunk_count() + chunk].xyxy; }
fn store_own(row: u32, chunk: u32, stored: Stored) { weights[row * chunk_count() + chunk] = stored.xy; }
