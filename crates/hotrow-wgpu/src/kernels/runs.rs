//! Launches `runs.wgsl`, whose kernels visit each run of one group.

use hotrow_backend::{
    Result,
    kernel::{BatchIndex, CheckRows},
    records,
};

use super::{Binding, Enqueue, Queue, fault_of, modules, whole};

modules! {
    RUNS(RunsParams) = [RUNS],
}

records! {
    pub struct RunsParams {
        /// The page's first slot.
        first: u64,
        /// The slots in the page.
        count: u32,
        /// In words, as are the pitches.
        state_start: u32,
        pitch: u32,
        /// 0 if the state is not to be checked.
        state_pitch: u32,
        group: u32,
        padding: u32,
    }
}

fn bindings<'a>(index: &'a BatchIndex, own: (&'static str, Binding<'a>)) -> Result<[(&'static str, Binding<'a>); 4]> {
    Ok([
        ("group_runs", whole(&index.group_runs)?),
        ("runs", whole(&index.runs)?),
        ("verdict", whole(&index.verdict)?),
        own,
    ])
}

impl Enqueue for CheckRows {
    fn enqueue(&self, queue: &mut Queue<'_, '_>) -> Result<()> {
        let (index, params) = (&self.index, RunsParams { group: self.group as u32, ..RunsParams::default() });
        for (first, page) in self.slots.pages() {
            let params = RunsParams {
                first,
                count: page.rows as u32,
                state_start: page.state_start as u32,
                pitch: page.pitch as u32,
                state_pitch: if self.with_state { page.state_pitch as u32 } else { 0 },
                ..params
            };
            queue.threads(
                (RUNS, "check_rows"),
                index.ids,
                &params,
                &bindings(index, ("page", whole(&page.buffer)?))?,
            )?;
        }
        queue.threads((RUNS, "report_rows"), 1, &params, &bindings(index, ("fault", fault_of(&self.report)?))?)
    }
}
