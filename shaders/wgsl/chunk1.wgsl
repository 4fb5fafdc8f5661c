// A thread takes one column, for sets of tables with a width that is not a multiple of four.
alias Chunk = f32;
const CHUNK = 1u;
fn squares_of(chunk: Chunk) -> f32 { return chunk * chunk; }
