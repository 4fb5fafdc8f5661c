//! Which kernels take less time than it does to pass them to another thread and wait for it.

use hotrow_backend::{
    Kernel,
    kernel::{BatchIndex, Located, Op, Selection},
};

/// Work is counted in the elements of rows. Waking threads and waiting for them costs about this much.
const HANDOVER_WORK: u64 = 1 << 17;
/// The work to check, sort or find one id, or to calibrate one logit.
const ID_WORK: u64 = 16;

/// Whether sharing the kernel among so many `threads` would save less than it costs.
pub fn is_brief(kernel: &Kernel, threads: usize) -> bool {
    work_of(kernel).is_some_and(|work| work - work / threads.max(2) as u64 <= HANDOVER_WORK)
}

/// Nothing for a kernel that follows the size of a table, a cache or a map.
fn work_of(kernel: &Kernel) -> Option<u64> {
    Some(match kernel {
        Kernel::CheckIds(kernel) => on_ids(&kernel.index),
        Kernel::GroupIds(kernel) => on_ids(&kernel.index),
        Kernel::Locate(kernel) => on_ids(&kernel.index),
        Kernel::AppendBatch(kernel) => on_ids(&kernel.from),
        Kernel::ScaleTerms(kernel) => on_ids(&kernel.index),
        Kernel::CountIdleStep(_) => 0,
        Kernel::CheckRows(kernel) => on_ids(&kernel.index),
        Kernel::PlanCache(kernel) => 4 * on_ids(&kernel.index),
        Kernel::Release(kernel) => on_ids(&kernel.index),
        Kernel::NameRuns(kernel) => on_ids(&kernel.index),
        Kernel::TrainKeys(kernel) => on_ids(&kernel.index),
        Kernel::HoldKeys(kernel) => on_ids(&kernel.index),
        Kernel::FindKeys(kernel) => 2 * on_rows(kernel.ids, 0),
        Kernel::FindRows(kernel) => on_rows(kernel.moves.capacity, 0),
        Kernel::FillKeys(kernel) => on_rows(kernel.index.ids, kernel.slots.main.format.width as usize),
        Kernel::Pool(kernel) => on_batch(&kernel.batch),
        Kernel::WeightGradient(kernel) => on_batch(&kernel.batch),
        Kernel::GradientNorm(kernel) => on_batch(&kernel.batch),
        Kernel::Update(kernel) => 2 * on_batch(&kernel.batch),
        Kernel::ScreenGradient(kernel) => kernel.index.elements as u64,
        Kernel::Lookup(kernel) => {
            let widest = kernel.tables.groups.iter().map(|group| group.format().width).max()?;
            on_rows(kernel.id_count, widest as usize) + kernel.elements() as u64
        }
        Kernel::MoveRows(kernel) => {
            let widest = kernel.routes.iter().map(|route| route.slots.main.format.bytes() / 4).max()?;
            on_rows(kernel.moves.capacity, widest)
        }
        Kernel::PublishMoves(kernel) => on_rows(kernel.positions.len(), 0),
        Kernel::CopyBytes(kernel) => kernel.bytes as u64 / 4,
        Kernel::Op(Op::CountBins(kernel)) => on_rows(kernel.logits.count, 0),
        Kernel::Op(Op::Calibrate(kernel)) => on_rows(kernel.logits.count, 0),
        Kernel::Op(Op::PrepareBins(kernel)) => on_rows(kernel.count as usize, 0),
        Kernel::Op(Op::ReadBins(kernel)) => on_rows(kernel.binning.all_bins(), 0),
        Kernel::Op(Op::SelectRows(kernel)) => on_selection(&kernel.0, false),
        Kernel::Op(Op::SumPicks(kernel)) => on_selection(&kernel.0, true),
        Kernel::InitRows(_)
        | Kernel::CollectDirty(_)
        | Kernel::EvictKeys(_)
        | Kernel::CountKeys(_)
        | Kernel::SweepKeys(_) => return None,
    })
}

fn on_rows(count: usize, width: usize) -> u64 {
    count as u64 * (ID_WORK + width as u64)
}

fn on_ids(index: &BatchIndex) -> u64 {
    on_rows(index.ids, 0) + index.shape.bags as u64
}

fn on_batch(batch: &Located) -> u64 {
    on_rows(batch.index.ids, batch.widest()) + batch.index.elements as u64
}

fn on_selection(selection: &Selection, writes_every_row: bool) -> u64 {
    let members = selection.members.iter();
    members.map(|member| on_rows(member.picks + usize::from(writes_every_row) * member.rows, member.width)).sum()
}
