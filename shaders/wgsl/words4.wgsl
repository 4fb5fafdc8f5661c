// Rows of f32 whose width is a multiple of 4: a chunk is one access.

alias Unit = vec4<u32>;

fn load_stored(page: u32, start: u32, chunk: u32) -> Stored { return unit_at(page, start / 4u + chunk); }
fn load_own(start: u32, chunk: u32) -> Stored { return weights[start / 4u + chunk]; }
fn store_own(start: u32, chunk: u32, stored: Stored) { weights[start / 4u + chunk] = stored; }
