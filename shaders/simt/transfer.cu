// Hands moves to worker threads, and writes initial values.
//
// publish_moves: one thread per move. Copies some of a list's moves, and their count, to where workers can read them.
// init_rows: one thread per word. Writes one table's initial values.
#include "initial.h"

KERNEL(publish_moves, TransferParams) {
  u32 end = min(min(p.ends[p.buckets - 1], p.list->count), p.end_position), count = end - min(end, p.first_position);
  if (thread_number() == 0) p.published->count = count;
  FOR_EACH(number, 0, count) moves_in(p.published)[number] = moves_in(p.list)[p.first_position + number];
}

KERNEL(init_rows, TransferParams) {
  FOR_EACH(number, 0, p.rows * p.words) {
    u64 row = number / p.words;
    u32 word = number % p.words;
    p.weights[row * p.pitch + word] = initial_word(p.values, p.first_key + row, word, p.width, p.encoding);
  }
}
