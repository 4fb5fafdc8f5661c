// Reaches an output and its gradient one element at a time, which suits any width. `element` is where `chunk` of a bag
// starts, which must be in one of the launch's windows.

#each window: @group(0) @binding(400 + $) var<storage> gradient$: array<f32>;
#each window: @group(0) @binding(500 + $) var<storage, read_write> output$: array<f32>;

#each window: fn load_gradient_from$(at: vec4<u32>) -> Chunk { return Chunk(gradient$[at.x], gradient$[at.y], gradient$[at.z], gradient$[at.w]); }
#each window: fn load_output_from$(at: vec4<u32>) -> Chunk { return Chunk(output$[at.x], output$[at.y], output$[at.z], output$[at.w]); }
// Indices past the row's end repeat its last column, so the true last column must be written last.
#each window: fn store_output_to$(at: vec4<u32>, values: Chunk) { output$[at.w] = values.w; output$[at.z] = values.z; output$[at.y] = values.y; output$[at.x] = values.x; }

fn load_gradient(element: u32, chunk: u32) -> Chunk {
    #find window(element): return within_row(load_gradient_from$(chunk_indices(element - p.window$.start, chunk)), chunk);
}

fn load_output(element: u32, chunk: u32) -> Chunk {
    #find window(element): return load_output_from$(chunk_indices(element - p.window$.start, chunk));
}

fn store_output(element: u32, chunk: u32, values: Chunk) {
    #find window(element): store_output_to$(chunk_indices(element - p.window$.start, chunk), values);
}
