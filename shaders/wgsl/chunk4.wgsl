// A thread takes four columns, when every width of a set of tables allows it. Offsets then count fours.
alias Chunk = vec4<f32>;
const CHUNK = 4u;
fn squares_of(chunk: Chunk) -> f32 { return dot(chunk, chunk); }
