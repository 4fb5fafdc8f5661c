// init_rows: one thread per word. Writes the initial values of the part of a table that is in one page.

@group(0) @binding(0) var<uniform> p: InitParams;
@group(0) @binding(1) var<storage, read_write> page: array<u32>;

@compute @workgroup_size(BLOCK)
fn init_rows(thread: Thread) {
    for (var number = thread.number.x; number < p.rows * p.words; number += thread_count(thread.blocks)) {
        let key = wide_add(p.first_key, wide(number / p.words));
        let word = number % p.words;
        page[(p.first_in_page + number / p.words) * p.pitch + word] = initial_word(p.values, key, word);
    }
}
