// Kernels for gradients that are waiting for their update.
//
// append_batch: one thread per offset, then one thread per id. Reads a batch's offsets, rows, terms and weights; writes
//   them into a merged index. A bad batch becomes padding.
// scale_terms: one thread per id. Multiplies its term in both orders or, for a factor that is not finite, skips the batch.
// count_idle_step: one thread. Raises the step count if `update` will not, unless the batch is skipped.
#include "common.h"

KERNEL(append_batch, PendingParams) {
  bool is_sound = p.verdict->kind == SOUND;
  if (thread_number() == 0 && p.verdict->kind == SKIPPED) p.merged_verdict->kind = SKIPPED;
  FOR_EACH(index, 0, p.bags + 1) p.merged_offsets[index] = p.first_position + (is_sound ? p.offsets[index] : 0);
  FOR_EACH(position, 0, p.id_count) {
    Term term = p.terms[position];
    p.merged_rows[position] = is_sound ? p.rows[position] : p.end_row;
    p.merged_terms[position] = {p.first_element + term.element, p.weights ? term.scale * p.weights[position] : term.scale};
  }
}

KERNEL(scale_terms, PendingParams) {
  float value = p.factor_kind == FACTOR_NUMBER ? p.number : *p.factor;
  if (!is_finite(value)) {
    if (thread_number() == 0) p.verdict->kind = SKIPPED;
    return;
  }
  float factor = p.factor_kind == FACTOR_CLIPPING ? fminf(p.number / (value + 1e-6f), 1) : value;
  FOR_EACH(position, 0, p.id_count) {
    p.terms[position].scale *= factor;
    p.sorted_terms[position].scale *= factor;
  }
}

KERNEL(count_idle_step, PendingParams) {
  if (thread_number() != 0) return;
  bool updates = p.verdict->kind == SOUND && p.run_count && *p.run_count > 0;
  if (!updates && p.verdict->kind != SKIPPED) p.progress->steps++;
}
