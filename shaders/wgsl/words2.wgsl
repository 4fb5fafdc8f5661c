// Rows of 16-bit weights whose width is a multiple of 4: a chunk is one access.

alias Unit = vec2<u32>;

fn load_stored(page: u32, start: u32, chunk: u32) -> Stored { return unit_at(page, start / 2u + chunk).xyxy; }
fn load_own(start: u32, chunk: u32) -> Stored { return weights[start / 2u + chunk].xyxy; }
fn store_own(start: u32, chunk: u32, stored: Stored) { weights[start / 2u + chunk] = stored.xy; }
