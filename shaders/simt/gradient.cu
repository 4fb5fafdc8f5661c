// Checks, clips and widens a caller's gradient before an update.
//
// screen_gradient: a thread four elements, then one thread per per-sample weight. Reads the gradient and the batch's
//   weights. Given `screened`, writes the gradient there as clipped f32. Given `fault`, notes the first value that is
//   not finite.
// report_gradient: one thread. Turns the note into the batch's verdict and fault, unless the batch had already failed.
#include "chunk.h"

KERNEL(screen_gradient, ScreenParams) {
  with_format(p.format, [&](auto kind) {
    FOR_EACH(number, 0, (p.elements + 3) / 4) {
      u32 first = 4 * number;
      bool whole = first + 4 <= p.elements;
      auto pack = load_pack<typename decltype(kind)::Stored, 4>(p.gradient, first, p.elements, whole);
      float values[4];
#pragma unroll
      for (u32 k = 0; k < 4; k++) {
        float value = kind.widen(pack.each[k]);
        if (p.fault && !is_finite(value)) note_first(&p.verdict->first_bad_item, first + k);
        values[k] = value > p.limit ? p.limit : value < -p.limit ? -p.limit : value;
      }
      float4 chunk = make_float4(values[0], values[1], values[2], values[3]);
      if (p.screened) store_chunk(p.screened + first, chunk, p.elements - first, whole);
    }
  });
  FOR_EACH(position, 0, p.weight_count)
    if (!is_finite(p.weights[position])) note_first(&p.verdict->first_bad_offset, position);
}

KERNEL(report_gradient, ScreenParams) {
  if (thread_number() != 0) return;
  Verdict found = *p.verdict;
  u32 kind = found.first_bad_offset != 0 ? BAD_WEIGHT : found.first_bad_item != 0 ? BAD_GRADIENT : SOUND;
  if (kind == BAD_GRADIENT && p.may_overflow) kind = SKIPPED;
  *p.verdict = {found.kind == SOUND ? kind : found.kind, 0, 0, 0};
  if (found.kind != SOUND || kind == SOUND || kind == SKIPPED) return;
  *p.fault = {0, kind, ~(kind == BAD_WEIGHT ? found.first_bad_offset : found.first_bad_item)};
}
