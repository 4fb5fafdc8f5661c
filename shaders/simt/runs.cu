// Kernels that take a thread for each run of one group.
//
// check_rows: reads the first word of each run's weights and state, if its slot is in this page. Notes in the verdict
//   the first run whose row is UNFETCHED.
// report_rows: one thread. Turns the note into the batch's verdict and fault, unless the batch had already failed.
#include "common.h"

KERNEL(check_rows, RunsParams) {
  FOR_EACH(run, p.group_runs[p.group], p.group_runs[p.group + 1]) {
    u64 index = p.runs[run].slot - p.first;
    if (index >= p.count) continue;
    bool lacks_state = p.state_pitch > 0 && p.page[p.state_start + index * p.state_pitch] == UNFETCHED;
    if (lacks_state || p.page[index * p.pitch] == UNFETCHED) note_first(&p.verdict->first_bad_item, run);
  }
}

KERNEL(report_rows, RunsParams) {
  if (thread_number() != 0) return;
  Verdict found = *p.verdict;
  if (found.first_bad_item == 0) return;
  *p.verdict = {found.kind == SOUND ? BAD_ROW : found.kind, 0, 0, 0};
  if (found.kind == SOUND) *p.fault = {p.runs[~found.first_bad_item].row, BAD_ROW};
}
