// Reaches an output and its gradient four elements at a time, when every table's width is a multiple of 4.

#each window: @group(0) @binding(400 + $) var<storage> gradient$: array<Chunk>;
#each window: @group(0) @binding(500 + $) var<storage, read_write> output$: array<Chunk>;

fn load_gradient(element: u32, chunk: u32) -> Chunk {
    #find window(element): return gradient$[(element - p.window$.start) / 4u];
}

fn load_output(element: u32, chunk: u32) -> Chunk {
    #find window(element): return output$[(element - p.window$.start) / 4u];
}

fn store_output(element: u32, chunk: u32, values: Chunk) {
    #find window(element): output$[(element - p.window$.start) / 4u] = values;
}
