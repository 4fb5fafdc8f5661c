// An output and its gradient, four cells at a time, when every width of a set of tables allows it.

@group(0) @binding(30) var<storage> gradient: array<Chunk>;
@group(0) @binding(31) var<storage, read_write> output: array<Chunk>;

fn load_gradient(cell: u32, chunk: u32) -> Chunk { return gradient[cell / 4u]; }
fn load_output(cell: u32, chunk: u32) -> Chunk { return output[cell / 4u]; }
fn store_output(cell: u32, chunk: u32, values: Chunk) { output[cell / 4u] = values; }
