//! Launches `runs.cu`, whose kernels visit each run of one group.

use hotrow_backend::{
    Result,
    kernel::CheckRows,
    records,
    records::{Fault, Run, Verdict},
};

use super::{ConstPtr, Enqueue, MutPtr, Queue, fault_of, modules, pointer};

records! {
    pub struct RunsParams {
        group_runs: ConstPtr<u32>,
        runs: ConstPtr<Run>,
        verdict: MutPtr<Verdict>,
        fault: MutPtr<Fault>,
        page: MutPtr<u32>,
        /// The page's first slot.
        first: u64,
        /// The slots in the page.
        count: u64,
        /// In words, as are the pitches.
        state_start: u64,
        pitch: u32,
        /// 0 if the state is not to be checked.
        state_pitch: u32,
        group: u32,
        padding: u32,
    }
}

modules! {
    RUNS(RunsParams),
}

impl Enqueue for CheckRows {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let params = RunsParams {
            group_runs: pointer(&self.index.group_runs)?,
            runs: pointer(&self.index.runs)?,
            verdict: pointer(&self.index.verdict)?,
            fault: fault_of(&self.report)?,
            group: self.group as u32,
            ..RunsParams::default()
        };
        for (first, page) in self.slots.pages() {
            let params = RunsParams {
                page: pointer(&page.buffer)?,
                first,
                count: page.rows,
                state_start: page.state_start as u64,
                pitch: page.pitch as u32,
                state_pitch: if self.with_state { page.state_pitch as u32 } else { 0 },
                ..params
            };
            queue.threads("check_rows", self.index.ids, &params)?;
        }
        queue.threads("report_rows", 1, &params)
    }
}
